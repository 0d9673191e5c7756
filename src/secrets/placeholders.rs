//! What a run has in place of each value, and when that counts.

use std::{collections::HashMap, sync::Arc};

use berth_controllers::ContainerName;
use berth_host::hashing::digest;
use berth_specs::{Name, Run, Sender};
use parking_lot::Mutex;
use tokio::sync::watch;

pub const PLACEHOLDER_PREFIX: &str = "berth_placeholder_";
pub const PLACEHOLDER_LENGTH: usize = PLACEHOLDER_PREFIX.len() + 32;

/// The placeholders of all live runs.
pub struct Registry {
    /// The install's own secret. Placeholders are derived from it, so a new daemon finds them again with none stored.
    seed: String,
    grants: Mutex<HashMap<String, Grant>>,
}

struct Grant {
    secret: Name,
    container: String,
    run: watch::Receiver<Arc<Run>>,
}

/// One run's placeholders. They are forgotten when this is dropped.
pub struct Placeholders {
    registry: Arc<Registry>,
    pub by_secret: Vec<(Name, String)>,
}

impl Registry {
    pub fn new(seed: &str) -> Arc<Self> {
        Arc::new(Self {
            seed: seed.to_owned(),
            grants: Mutex::default(),
        })
    }

    /// `run` is as it was launched, and `changes` follows it from there.
    pub fn grant(self: &Arc<Self>, run: &Run, changes: watch::Receiver<Arc<Run>>) -> Placeholders {
        let container = run.status.container.clone().unwrap_or_default();
        // A key gives the same name again, to a run that must not have the same placeholders.
        let started = run
            .status
            .started_at
            .map(|time| time.to_string())
            .unwrap_or_default();
        let mut by_secret = Vec::new();
        for secret in run.status.secrets.iter().flatten() {
            let hash = digest(&[
                &self.seed,
                "placeholder",
                &run.metadata.name,
                &started,
                secret,
            ]);
            let placeholder = format!("{PLACEHOLDER_PREFIX}{hash:.32}");
            let grant = Grant {
                secret: secret.clone(),
                container: container.clone(),
                run: changes.clone(),
            };
            self.grants.lock().insert(placeholder.clone(), grant);
            by_secret.push((secret.clone(), placeholder));
        }
        Placeholders {
            registry: self.clone(),
            by_secret,
        }
    }

    /// The Secret that `placeholder` stands for, and whose turn it is. `None` unless it comes from its own
    /// container, while its run is going and not parked.
    pub fn redeem(
        &self,
        placeholder: &str,
        from: &ContainerName,
    ) -> Option<(Name, Option<Sender>)> {
        let grants = self.grants.lock();
        let grant = grants.get(placeholder)?;
        let run = grant.run.borrow();
        let counts = *grant.container == *from.0
            && !run.status.phase.is_final()
            && run.status.parked.is_none();
        counts.then(|| (grant.secret.clone(), run.spec.sender.clone()))
    }
}

impl Drop for Placeholders {
    fn drop(&mut self) {
        let mut grants = self.registry.grants.lock();
        for (_, placeholder) in &self.by_secret {
            grants.remove(placeholder);
        }
    }
}
