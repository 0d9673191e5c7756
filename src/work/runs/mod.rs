//! Runs, from the request to the exit status.
//!
//! Each live run has a [`driver`] task that holds its lease and keeps its record. Its bytes do not pass
//! through that task: an [`Output`] reads them from the supervisor, for a client or for the run's log.

mod driver;
mod ending;
mod input;
mod live;
mod log;
mod output;
mod recover;
mod site;
mod sweep;
mod threads;
mod tool;

use std::{collections::HashMap, sync::Arc, time::Duration};

use berth_controllers::{ContainerName, Controller, Hold};
use berth_host::{hashing::digest, layout::Layout};
use berth_specs::{
    Metadata, Name, PlatformId, Principal, Priority, Refusal, Run, RunPhase, RunRequest, RunSpec,
    RunStatus, Settings, Text, Timestamp,
};
use berth_supervisor::install::Installed;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::{driver::Driver, threads::Locked};
use crate::{
    links::Links,
    state::{Body, Resource, Store},
    work::{locks::Locks, names::unique_name},
};

pub use self::{
    input::Input,
    live::{Live, signal_number},
    output::{Expired, Output, Piece},
    threads::{Route, Switch},
    tool::ToolOutput,
};

/// Where a run's output goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// To one client. The run ends when that client goes.
    Attached,
    /// The same, but the client cannot come back after a restart, so the run then goes on without it.
    Collected,
    /// To one client, for a copy, a forwarded port or SSH. It takes no run permit.
    Service,
    /// To a log, which any number of clients may follow.
    Detached,
}

impl Mode {
    fn hold(self) -> Hold {
        if self == Self::Service {
            Hold::Pin
        } else {
            Hold::Run
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("run/{0} has that idempotency key, and another command, thread or sender")]
    KeyReused(Name),
    #[error("run/{0} already has a client, and keeps no log. Only a detached run can have several")]
    Claimed(Name),
    #[error("run/{0} has ended")]
    Ended(Name),
    #[error("{}", .0.status.explanation().unwrap_or_default())]
    Failed(Arc<Run>),
    #[error("{why}")]
    Tool { why: String, code: Option<u8> },
    #[error(transparent)]
    Expired(#[from] Expired),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

pub struct Runs {
    layout: Layout,
    store: Arc<Store>,
    controller: Controller,
    links: Arc<Links>,
    supervisor: Installed,
    /// How long after a restart a run's client gets to come back.
    grace: Duration,
    live: Mutex<HashMap<Name, Arc<Live>>>,
    /// Held while a keyed run is looked for and stored, so that a retry cannot slip between the two.
    keying: tokio::sync::Mutex<()>,
    thread_locks: Locks,
}

impl Runs {
    pub fn new(
        layout: &Layout,
        store: Arc<Store>,
        controller: Controller,
        links: Arc<Links>,
        supervisor: Installed,
        grace: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            layout: layout.clone(),
            store,
            controller,
            links,
            grace,
            live: Mutex::default(),
            supervisor,
            keying: Default::default(),
            thread_locks: Locks::default(),
        })
    }

    /// Queues a run, and returns it before it has waited for a slot. A detached one is on disk by then.
    pub async fn start(
        self: &Arc<Self>,
        settings: &Settings,
        request: RunRequest,
        owner: Principal,
        mode: Mode,
        route: Route,
    ) -> Result<Arc<Run>, RunError> {
        let thread = match &request.thread {
            Some(id) => Some((self.lock_thread(settings, id).await, route)),
            None => None,
        };
        self.start_in(settings, request, owner, mode, thread).await
    }

    async fn start_in(
        self: &Arc<Self>,
        settings: &Settings,
        mut request: RunRequest,
        owner: Principal,
        mode: Mode,
        thread: Option<(Locked, Route)>,
    ) -> Result<Arc<Run>, RunError> {
        // A retry has to find the output again, so a keyed run keeps a log.
        let mode = if request.idempotency_key.is_some() {
            Mode::Detached
        } else {
            mode
        };
        let run = Arc::new(queued(
            settings,
            &self.store.kept.folder_of(&settings.name),
            &request,
            owner,
            mode,
        ));
        let (lock, thread) = match thread {
            Some(((lock, thread), route)) => (
                Some(lock),
                Some((
                    thread.metadata.name.clone(),
                    self.route(settings, thread, route, &run, &mut request)
                        .await?,
                )),
            ),
            None => {
                request.context = None;
                (None, None)
            }
        };
        if mode != Mode::Detached {
            self.store.history.show(Body::Run(run.clone()));
            Driver::new(self, run.clone(), mode).start(request, thread);
            return Ok(run);
        }
        // A task of its own, so that a caller who hangs up cannot leave a stored run that never starts.
        let runs = self.clone();
        let stored = tokio::spawn(async move {
            let _locks = (lock, runs.keying.lock().await);
            let asked = |RunSpec {
                             command,
                             thread,
                             sender,
                             ..
                         }: RunSpec| (command, thread, sender);
            // A refused run never ran, so a retry takes its place.
            let is_spent = |it: &Arc<Run>| {
                it.status.phase != RunPhase::Refused || runs.live(&it.metadata.name).is_ok()
            };
            match runs.get(&run.metadata.name).filter(is_spent) {
                Some(earlier) if asked(earlier.spec.clone()) == asked(run.spec.clone()) => {
                    return Ok(earlier);
                }
                Some(_) => return Err(RunError::KeyReused(run.metadata.name.clone())),
                // A key gives the same name each time, and a forgotten run's files must not pass for this one's.
                None if request.idempotency_key.is_some() => runs.remove_files_of(&run).await?,
                None => {}
            }
            runs.store
                .history
                .put_durably(Body::Run(run.clone()))
                .await?;
            Driver::new(&runs, run.clone(), mode).start(request, thread);
            Ok(run)
        });
        stored.await.map_err(berth_host::files::storage_failed)?
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Run>> {
        match &self.store.view.get(Resource::Runs, name)?.body {
            Body::Run(run) => Some(run.clone()),
            _ => None,
        }
    }

    pub fn live(&self, name: &Name) -> Result<Arc<Live>, RunError> {
        self.live
            .lock()
            .get(name)
            .cloned()
            .ok_or_else(|| RunError::Ended(name.clone()))
    }

    /// The runs that are going in any of the `containers`.
    pub fn live_in(&self, containers: &[ContainerName]) -> Vec<Arc<Live>> {
        let is_meant = |live: &&Arc<Live>| {
            live.run()
                .status
                .container
                .as_deref()
                .is_some_and(|name| containers.iter().any(|it| *it.0 == *name))
        };
        self.live
            .lock()
            .values()
            .filter(is_meant)
            .cloned()
            .collect()
    }

    /// Waits until `done` holds for the run, or it has ended.
    pub async fn wait(&self, run: Arc<Run>, done: impl Fn(&Run) -> bool) -> Arc<Run> {
        match self.live(&run.metadata.name) {
            Ok(live) => live.until(done).await,
            Err(_) => self.get(&run.metadata.name).unwrap_or(run),
        }
    }

    /// The offset of the last `bytes` that a detached run's log has.
    pub fn start_of_tail(&self, run: &Run, bytes: u64) -> Result<u64, RunError> {
        log::start_of_tail(&self.layout.run_log(&run.metadata.name), bytes)
    }

    /// A run's output from `offset` on. With none given, from the oldest byte that its log still has.
    pub fn output(&self, run: Arc<Run>, offset: Option<u64>) -> Result<Output, RunError> {
        let name = &run.metadata.name;
        match (self.live(name), run.spec.detached) {
            (live, true) => {
                Output::from_log(self.layout.run_log(name), run.clone(), live.ok(), offset)
            }
            (Ok(live), false) if live.claim() => {
                Ok(Output::from_supervisor(live, offset.unwrap_or(0)))
            }
            (Ok(_), false) => Err(RunError::Claimed(name.clone())),
            (Err(_), false) => Output::after_the_end(run.clone(), offset.unwrap_or(0)),
        }
    }
}

/// The record of a run that has just been asked for. A key gives the same name each time, also after a rename.
fn queued(
    settings: &Settings,
    folder: &Name,
    request: &RunRequest,
    owner: Principal,
    mode: Mode,
) -> Run {
    let conversation = &settings.name;
    let keyed = |key: &PlatformId| {
        Name::with_suffix(
            folder,
            &digest(&[&owner.to_string(), folder, &settings.identity.id, key])[..20],
        )
    };
    let name = request
        .idempotency_key
        .as_ref()
        .map_or_else(|| unique_name(conversation), keyed);
    Run {
        metadata: Metadata {
            labels: request.labels.clone(),
            creation_timestamp: Some(Timestamp::now()),
            ..Metadata::named(name)
        },
        spec: RunSpec {
            conversation: conversation.clone(),
            platform: settings.identity.platform.clone(),
            owner,
            command: shorten(&request.command),
            detached: mode == Mode::Detached,
            stdin: request.stdin.unwrap_or_default(),
            terminal: request.terminal.is_some(),
            priority: request.priority.unwrap_or(Priority::Interactive),
            timeout: request.timeout,
            sender: request.sender.clone(),
            thread: request.thread.clone(),
        },
        status: RunStatus::new(RunPhase::Queued),
    }
}

/// A command as its record keeps it. A long argument, such as a whole prompt, is cut and ends in its hash.
fn shorten(command: &[Text]) -> Vec<Text> {
    const KEPT: usize = 2048;
    let mut room = KEPT;
    let whole = command
        .iter()
        .take_while(|word| {
            room.checked_sub(word.len() + 1)
                .inspect(|left| room = *left)
                .is_some()
        })
        .count();
    let (kept, rest) = command.split_at(whole);
    let cut = rest.first().and_then(|first| {
        let hash = digest(&rest.iter().map(|word| &**word).collect::<Vec<_>>());
        format!(
            "{}… ({})",
            &first[..first.floor_char_boundary(room.min(256))],
            &hash[..12]
        )
        .parse()
        .ok()
    });
    kept.iter().cloned().chain(cut).collect()
}
