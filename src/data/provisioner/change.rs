//! Follows the engine: its events, and a change from one engine to another.

use std::{collections::BTreeMap, time::Duration};

use berth_controllers::{ContainerName, Controller, EngineState, Fingerprint, ImageId, Listed};
use berth_engines::{Changed, Earlier, Known, Place};
use berth_specs::{EngineInfo, Refusal, Role, json::to_json};
use tokio::time::{Instant, sleep};

use super::Provisioner;
use crate::state::{Discarded, Store};

/// The facts that name the engine which holds version 0.1's HOME volumes, and the last one used.
pub const HOME_ENGINE: &str = "home-engine";
const LAST_ENGINE: &str = "last-engine";

/// The pauses between attempts to follow an engine's events.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(10);

/// The engine that the daemon used last, for a command that has read the `facts` by itself.
pub fn last_engine(facts: &BTreeMap<String, String>) -> Option<Known> {
    serde_json::from_str(facts.get(LAST_ENGINE)?).ok()
}

/// An install that keeps nothing yet is tied to no engine.
pub fn earlier_engines(store: &Store) -> Earlier {
    let has_volumes = store
        .kept
        .has_tree(|place| matches!(place, Place::Volume(_)));
    Earlier {
        has_claims: store
            .kept
            .has_tree(|place| matches!(place, Place::Claim(_))),
        has_volumes: store.facts.get(HOME_ENGINE).filter(|_| has_volumes),
        last: store
            .facts
            .get(LAST_ENGINE)
            .filter(|_| store.kept.has_tree(|_| true)),
    }
}

impl Provisioner {
    /// Passes the engine's events on to the loop. Never returns.
    pub async fn follow_events(&self, controller: &Controller) {
        let mut retry = FIRST_RETRY;
        let mut listed_on = self.listed_on.subscribe();
        loop {
            let read_and_wait = async {
                let began = Instant::now();
                if let Err(refusal) = self.read_events(controller).await {
                    tracing::debug!("no engine events: {}", refusal.message);
                }
                controller.containers_changed();
                retry = if began.elapsed() > LAST_RETRY {
                    FIRST_RETRY
                } else {
                    LAST_RETRY.min(retry * 2)
                };
                sleep(retry).await;
            };
            tokio::select! {
                () = read_and_wait => {}
                _ = listed_on.changed() => {}
            }
        }
    }

    async fn read_events(&self, controller: &Controller) -> Result<(), Refusal> {
        let notify = |changed| match changed {
            Changed::Containers => controller.containers_changed(),
            Changed::Images => controller.images_changed(),
        };
        self.engine()?.read_events(&notify).await
    }

    /// Remembers which engine is in use. After a change, what is left on the last one is to be removed.
    pub(super) async fn note_engine(
        &self,
        current: &EngineInfo,
        listed: &[Listed],
    ) -> Result<(), Refusal> {
        let last: Option<Known> = self.store.facts.get(LAST_ENGINE);
        if *self.listed_on.borrow() != current.name {
            self.listed_on.send_replace(current.name);
        }
        if let Some(last) = last
            && last.name != current.name
            && last.keeps_stopped_containers()
        {
            for container in self.links.known() {
                if let Some(conversation) = container.conversation()
                    && listed.iter().all(|it| it.name != container)
                {
                    let left = Discarded::Container {
                        name: container.to_string(),
                        engine: last.name,
                        socket: last.socket.clone(),
                    };
                    self.store.discarded.add(&conversation, &left).await?;
                }
            }
        }
        self.store
            .facts
            .set(LAST_ENGINE, to_json(&Known::from(current)))
            .await
    }

    /// The containers that are up on an engine which the Runtime no longer names. Their supervisors can still stop
    /// them, so the loop looks after them like any other, though only their names are known.
    pub(super) fn left_behind(&self, listed: &[Listed]) -> Vec<Listed> {
        let is_unlisted = |name: &ContainerName| {
            name.0.ends_with(&self.store.install) && listed.iter().all(|it| it.name != *name)
        };
        let mut left = Vec::new();
        for name in self.links.alive(is_unlisted).unwrap_or_default() {
            let Some(conversation) = name.conversation() else {
                continue;
            };
            let fingerprint = Fingerprint {
                hash: String::new(),
                image: ImageId(String::new()),
                fields: [].into(),
            };
            left.push(Listed {
                conversation,
                name,
                role: Role::Standard,
                fingerprint,
                state: EngineState::Running,
            });
        }
        left
    }
}
