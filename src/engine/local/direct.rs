//! The engine, for a command that works without the daemon.

use std::{collections::BTreeMap, time::Duration};

use berth_host::{files::storage_failed, layout::Layout};
use berth_specs::{EngineChoice, Refusal};

use super::{Chooser, Client};
use crate::engine::{Known, LAST_ENGINE};

pub struct Direct {
    pub client: Client,
    /// Podman's service, if it had to be started, lasts as long as these.
    _service: Option<(Chooser, tempfile::TempDir)>,
}

impl Direct {
    /// A running daemon's engine, whatever this process's environment says. Else the one that it would take.
    pub async fn connect(
        layout: &Layout,
        choice: EngineChoice,
        facts: &BTreeMap<String, String>,
        timeout: Duration,
    ) -> Result<Self, Refusal> {
        // A cluster builds no images, so that takes whichever engine this host has.
        let is_local = |engine: &EngineChoice| *engine != EngineChoice::Kubernetes;
        let choice = Some(choice).filter(is_local).unwrap_or(EngineChoice::Auto);
        let known = |fact| {
            serde_json::from_str::<Known>(facts.get(fact)?)
                .ok()
                .filter(|it| is_local(&it.name))
        };
        if let Some(last) =
            known(LAST_ENGINE).filter(|last| [EngineChoice::Auto, last.name].contains(&choice))
            && tokio::net::UnixStream::connect(layout.socket())
                .await
                .is_ok()
            && let Ok(client) = Client::connect(&last.socket, timeout).await
        {
            return Ok(Self {
                client,
                _service: None,
            });
        }
        let folder = tempfile::tempdir().map_err(storage_failed)?;
        let mut chooser = Chooser::new(folder.path().join("podman.sock"), timeout);
        Ok(Self {
            client: chooser.connect(choice, None, known(LAST_ENGINE)).await?,
            _service: Some((chooser, folder)),
        })
    }
}
