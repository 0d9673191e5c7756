//! Picks runs up again after a restart. Nothing is ever run a second time.

use std::{collections::BTreeMap, sync::Arc};

use berth_controllers::ContainerName;
use berth_image::protocol::Control;
use berth_specs::*;
use tokio::time::sleep;

use super::{
    Live, Mode, Output, Runs,
    driver::{Driver, Note},
    ending::Ending,
};
use crate::store::{Body, Resource};

impl Runs {
    /// Refuses the stored runs that were queued. Those that were running wait for their supervisor.
    pub fn refuse_queued(&self) {
        for run in self.unfinished().filter(|run| run.status.phase == RunPhase::Queued) {
            let refusal = Refusal::new(Reason::Restarted, "the daemon restarted while the run was queued");
            self.store.put(Body::Run(Ending::refused(refusal).close(&run, None)));
        }
    }

    /// Gives up on the stored runs that no supervisor has claimed. Call it once all have had their chance.
    pub fn lose_unclaimed(&self) {
        for run in self.unfinished().filter(|run| self.live(&run.metadata.name).is_err()) {
            self.store.put(Body::Run(
                Ending::lost("its supervisor went while the daemon was away").close(&run, None),
            ));
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = Arc<Run>> {
        let runs = self
            .store
            .view
            .all(Resource::Runs)
            .into_iter()
            .filter_map(|object| self.get(&object.body.metadata().name));
        runs.filter(|run| !run.status.phase.is_final())
    }

    /// Takes over the runs that a supervisor reports, so that their leases stand before anything is planned.
    pub fn adopt(self: &Arc<Self>, container: &ContainerName, notes: BTreeMap<String, String>) {
        if container.is_on_host()
            && notes.is_empty()
            && self.live.lock().keys().all(|run| ContainerName::on_host(run) != *container)
        {
            self.dismiss_host_supervisor(container);
        }
        for (name, note) in notes {
            let note = serde_json::from_str::<Note>(&note).ok();
            let note = note.filter(|note| {
                *note.run.metadata.name == name && note.run.status.container.as_deref() == Some(&*container.0)
            });
            let known = note.as_ref().and_then(|note| self.get(&note.run.metadata.name));
            match note {
                Some(note) if self.live(&note.run.metadata.name).is_ok() => {}
                Some(Note { run, mode, env })
                    if known.is_none_or(|known| {
                        !known.status.phase.is_final() || known.status.phase == RunPhase::Lost
                    }) =>
                {
                    self.store.show_history(Body::Run(run.clone()));
                    let live = Driver::new(self, run, mode).adopt(env);
                    if mode != Mode::Detached {
                        tokio::spawn(self.clone().await_client(live, mode));
                    }
                }
                // Its end is on record, or was ordered and never confirmed.
                _ => self.links.link(container).into_iter().for_each(|link| {
                    link.send(Control::End { run: name.clone(), signal: 9 });
                    link.send(Control::Release { run: name.clone() });
                }),
            }
        }
    }

    /// A supervisor on the host exits once its folder has gone and its run has ended.
    pub(super) fn dismiss_host_supervisor(&self, supervisor: &ContainerName) {
        self.links.close(supervisor).ok();
    }

    async fn await_client(self: Arc<Self>, live: Arc<Live>, mode: Mode) {
        if mode != Mode::Collected {
            sleep(self.grace).await;
        }
        if live.claim() {
            if mode != Mode::Collected {
                live.kill(None);
            }
            Output::from_supervisor(live, 0).discard().await;
        }
    }
}
