//! Has the planner freeze a conversation while the last changes to its files are copied, and checks that it stayed so.

use std::{sync::Arc, time::Duration};

use berth_controllers::{ContainerName, Hold};
use berth_engines::Kept;
use berth_supervisor::protocol::Link;
use futures_util::future::OptionFuture;

use super::{Holding, Storage};
use crate::work::runs::PausedFor;
use crate::{links, work::runs::Live};

/// How long a supervisor gets to connect, and to answer.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(10);

/// Nothing runs in the conversation until this is dropped, unless there is `trouble`.
pub struct Pause {
    _leases: Holding,
    frozen: Vec<Link>,
    runs: Vec<Arc<Live>>,
    trouble: Option<String>,
}

impl Pause {
    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_deref()
    }

    /// Lets the conversation go on. Fails if something in it may have been running meanwhile.
    pub async fn end(mut self) -> Result<(), String> {
        for link in &self.frozen {
            // A supervisor that loses its connection lets the processes go on.
            if links::usage(link, SUPERVISOR_TIMEOUT).await.is_none() {
                self.trouble = Some("its container stopped answering".into());
            }
        }
        self.trouble.take().map_or(Ok(()), |why| {
            Err(format!(
                "its files may be from different moments, since it could not be paused: {why}"
            ))
        })
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        for run in &self.runs {
            run.show_paused(PausedFor::Copy, None);
        }
    }
}

impl Storage {
    /// The conversation's containers that are up.
    pub(super) fn containers_up(&self, kept: &Kept) -> Vec<ContainerName> {
        let is_theirs =
            |name: &ContainerName| name.conversation().is_some_and(|it| kept.goes_by(&it));
        self.links
            .alive(is_theirs)
            .unwrap_or_default()
            .into_iter()
            .collect()
    }

    /// Whether any process could be writing to the conversation's trees.
    pub(super) async fn has_processes(&self, kept: &Kept) -> bool {
        for container in self.containers_up(kept) {
            let usage = OptionFuture::from(
                self.links
                    .link(&container)
                    .map(async |link| links::usage(&link, SUPERVISOR_TIMEOUT).await),
            );
            if !usage.await.flatten().is_some_and(|usage| usage.is_alone) {
                return true;
            }
        }
        false
    }

    /// Live work gets `wait` to end, and is paused if it has not.
    pub(super) async fn pause(&self, kept: &Kept, purpose: &str, wait: Duration) -> Pause {
        let mut leases = self.hold(kept, Hold::Pause, purpose, wait);
        let trouble = leases.granted().await.err().map(|refusal| refusal.message);
        let containers = self.containers_up(kept);
        let mut pause = Pause {
            _leases: leases,
            frozen: Vec::new(),
            runs: self.runs.live_in(&containers),
            trouble,
        };
        for run in &pause.runs {
            run.show_paused(
                PausedFor::Copy,
                Some(format!("a {purpose} is copying the conversation's files")),
            );
        }
        for container in &containers {
            let Some(link) = self.connected(container).await else {
                pause.trouble = Some(format!("{container} does not answer"));
                continue;
            };
            if links::usage(&link, SUPERVISOR_TIMEOUT).await.is_none() {
                pause.trouble = Some(format!("{container} does not answer"));
            }
            pause.frozen.push(link);
        }
        pause
    }

    /// A container that is just starting has its supervisor connected in a moment.
    async fn connected(&self, container: &ContainerName) -> Option<Link> {
        tokio::time::timeout(SUPERVISOR_TIMEOUT, self.links.connected(container))
            .await
            .ok()?
    }
}
