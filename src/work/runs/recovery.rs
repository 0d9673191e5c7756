//! Picks runs up again after a restart. Nothing is ever run a second time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use berth_controllers::ContainerName;
use berth_specs::{
    Access, Event, Key, Kind, Metadata, Name, Place, Principal, Priority, Reason, Refusal, Run,
    RunPhase, RunSpec, RunStatus, Severity, Timestamp,
};
use berth_supervisor::protocol::Control;
use serde_json::Value;
use tokio::time::sleep;

use super::{
    context::Context,
    driver::Driver,
    ending::Ending,
    host,
    live::Live,
    note::{Mode, Note},
    output::Output,
};
use crate::state::Body;

#[derive(Clone)]
pub struct Recovery(pub Arc<Context>);

impl Recovery {
    /// Refuses the stored runs that were queued. Those that were running wait for their supervisor.
    pub fn refuse_queued(&self) {
        for run in self
            .unfinished()
            .filter(|run| run.status.phase == RunPhase::Queued)
        {
            let refusal = Refusal::new(
                Reason::Restarted,
                "the daemon restarted while the run was queued",
            );
            self.0
                .store
                .history
                .put(Body::Run(Ending::refused(refusal).close(&run, None)));
        }
    }

    /// Gives up on the stored runs that no supervisor has claimed. Call it once all have had their chance.
    pub fn lose_unclaimed(&self) {
        for run in self
            .unfinished()
            .filter(|run| self.0.runs.live(&run.metadata.name).is_err())
        {
            self.0.store.history.put(Body::Run(
                Ending::lost("its supervisor went while the daemon was away").close(&run, None),
            ));
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = Arc<Run>> {
        let runs = self.0.runs.all().into_iter();
        runs.filter(|run| !run.status.phase.is_final())
    }

    /// Takes over the runs that a supervisor reports, so that their leases stand before anything is planned.
    pub fn adopt(&self, container: &ContainerName, notes: BTreeMap<String, String>) {
        if container.is_on_host() && notes.is_empty() {
            let is_its_run = |run: &Run| ContainerName::on_host(&run.metadata.name) == *container;
            if self.0.runs.live_where(is_its_run).is_empty() {
                host::dismiss(&self.0, container);
            }
        }
        for (name, note) in notes {
            let is_adopted = name
                .parse()
                .is_ok_and(|name| self.adopt_run(container, &name, &note));
            if !is_adopted && let Some(link) = self.0.links.link(container) {
                link.send(Control::End {
                    run: name.clone(),
                    signal: 9,
                });
                link.send(Control::Release { run: name });
            }
        }
    }

    /// Returns `false` if the run must not go on: its end is on record, or was ordered and never confirmed.
    fn adopt_run(&self, container: &ContainerName, name: &Name, note: &str) -> bool {
        if self.0.runs.live(name).is_ok() {
            return true;
        }
        let known = self.0.runs.get(name);
        let phase = known.as_ref().map(|known| known.status.phase);
        if phase.is_some_and(|phase| phase.is_final() && phase != RunPhase::Lost) {
            return false;
        }
        let is_this_run = |run: &Run| {
            run.metadata.name == *name && run.status.container.as_deref() == Some(&*container.0)
        };
        let readable = serde_json::from_str::<Note>(note)
            .ok()
            .filter(|note| is_this_run(&note.run));
        let is_readable = readable.is_some();
        let Note { run, mode, env } = match (readable, known) {
            (Some(note), _) => note,
            (None, Some(known)) if is_this_run(&known) => note_from_record(&known),
            // The name belongs to a run in another container, whose record this one must not take.
            (None, Some(_)) => return false,
            (None, None) => note_from_record(&self.placeholder(container, name, note)),
        };
        if !is_readable {
            let message =
                format!("cannot read what {container} kept about run/{name}; the run goes on");
            let conversation = Key::new(Kind::Conversation, &run.spec.conversation);
            self.0.store.history.record(Event::new(
                Severity::Warning,
                &conversation,
                "NoteUnreadable",
                message,
            ));
        }
        self.0.store.history.show(Body::Run(run.clone()));
        let live = Driver::new(&self.0, run, mode).adopt(env);
        match mode {
            Mode::Detached => {}
            Mode::Collected => drop(tokio::spawn(discard_unless_claimed(
                live,
                Duration::ZERO,
                false,
            ))),
            // Without its note, nothing says that the run was to end with its client.
            Mode::Attached | Mode::Service => {
                tokio::spawn(discard_unless_claimed(live, self.0.grace, is_readable));
            }
        }
        true
    }

    /// A record for a run that was never stored, and whose note cannot be read.
    fn placeholder(&self, container: &ContainerName, name: &Name, note: &str) -> Run {
        // A run's name is its conversation's and a suffix, which is all that there is to go by on the host.
        let from_name = || name.rsplit_once('-')?.0.parse().ok();
        let conversation = container
            .conversation()
            .or_else(from_name)
            .unwrap_or_else(|| name.clone());
        let platform = match self.0.store.catalog().conversation(&conversation) {
            Some(spec) => spec.platform.clone(),
            None => Name::with_suffix("unknown", "platform"),
        };
        // A note from another version of Berth may still say whose client can come back.
        let note: Value = serde_json::from_str(note).unwrap_or_default();
        let owner = note["run"]["spec"]["owner"]
            .as_str()
            .and_then(|owner| owner.parse().ok());
        let runtime = if container.is_on_host() {
            Place::Host
        } else {
            Place::Container
        };
        Run {
            metadata: Metadata {
                creation_timestamp: Some(Timestamp::now()),
                ..Metadata::named(name.clone())
            },
            spec: RunSpec {
                conversation,
                platform,
                owner: owner.unwrap_or(Principal::Operator),
                command: Vec::new(),
                detached: false,
                stdin: true,
                terminal: false,
                priority: Priority::Interactive,
                timeout: None,
                sender: None,
                thread: None,
            },
            status: RunStatus {
                container: Some(container.to_string()),
                access: (runtime == Place::Host).then(|| {
                    Arc::new(Access {
                        runtime,
                        ..Access::default()
                    })
                }),
                started_at: Some(Timestamp::now()),
                ..RunStatus::new(RunPhase::Running)
            },
        }
    }
}

/// What stands in for a note that cannot be read. The run counts as running, and not as parked.
fn note_from_record(record: &Run) -> Note {
    let RunStatus {
        container,
        access,
        started_at,
        secrets,
        ..
    } = record.status.clone();
    let status = RunStatus {
        container,
        access,
        started_at,
        secrets,
        ..RunStatus::new(RunPhase::Running)
    };
    let mode = if record.spec.detached {
        Mode::Detached
    } else {
        Mode::Attached
    };
    Note {
        run: Arc::new(Run {
            status,
            ..record.clone()
        }),
        mode,
        env: String::new(),
    }
}

/// Gives a run's client time to come back. If none does, drops the output, and with `kill` ends the run.
async fn discard_unless_claimed(live: Arc<Live>, grace: Duration, kill: bool) {
    if !grace.is_zero() {
        sleep(grace).await;
    }
    if live.claim() {
        if kill {
            live.kill(None);
        }
        Output::from_supervisor(live, 0).discard().await;
    }
}
