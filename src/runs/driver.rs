//! One run's life: it queues, is launched, follows orders, and ends with a status.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use berth_controllers::{Blueprint, ContainerName, Held, Request, Standing};
use berth_image::protocol::{Cause, Control, Exit, Finish, KILL_GRACE, Launch};
use berth_specs::*;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    Live, Mode, Runs,
    live::{Order, Reply},
    log,
};
use crate::{
    engine::ARTIFACTS,
    links::Presence,
    store::Body,
    util::{digest, to_json},
};

/// How long a killed run gets to report its status. A client that has stopped reading would hold it back.
const KILL_PATIENCE: Duration = KILL_GRACE.saturating_add(Duration::from_secs(3));

/// What the supervisor keeps for the daemon, so that a warm turn need not be stored.
#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub run: Arc<Run>,
    pub mode: Mode,
    /// A digest of the spec's variables, as the run got them.
    pub env: String,
}

/// How a run ended.
struct Ending {
    phase: RunPhase,
    code: u8,
    why: Option<(String, String)>,
    remedy: Option<String>,
}

impl Ending {
    fn new(phase: RunPhase, code: u8, reason: &str, message: impl Into<String>) -> Self {
        Self { phase, code, why: Some((reason.into(), message.into())), remedy: None }
    }

    fn refused(Refusal { reason, message, remedy }: Refusal) -> Self {
        Self { remedy, ..Self::new(RunPhase::Refused, RunStatus::FAILED, reason.as_str(), message) }
    }

    fn lost(why: impl Into<String>) -> Self {
        Self::new(RunPhase::Lost, RunStatus::FAILED, "Lost", why)
    }

    fn killed(signal: i32, why: &str) -> Self {
        Self::new(RunPhase::Killed, 128 + signal as u8, "Killed", why)
    }

    fn of(Exit { code, cause }: Exit) -> Self {
        match cause {
            Cause::Itself => Self { phase: RunPhase::Exited, code, why: None, remedy: None },
            Cause::Ended => Self { phase: RunPhase::Killed, code, why: None, remedy: None },
            Cause::TimedOut => {
                Self::new(RunPhase::TimedOut, RunStatus::TIMED_OUT, "TimedOut", "the run reached its timeout")
            }
            Cause::OutOfMemory => {
                Self::new(RunPhase::Exited, code, "OutOfMemory", "the container has reached limits.memory")
            }
            Cause::OutOfProcesses => {
                Self::new(RunPhase::Exited, code, "OutOfProcesses", "the container has reached limits.pids")
            }
        }
    }
}

pub(super) struct Driver {
    runs: Arc<Runs>,
    live: Arc<Live>,
    orders: mpsc::UnboundedReceiver<Order>,
    mode: Mode,
    env: String,
    /// `None` while the run is parked.
    lease: Option<Held>,
    /// Whoever waits for the run to be admitted anew.
    resumer: Option<Reply>,
    /// The signal that is ending the run, and when to stop waiting for its status.
    killed: Option<(i32, Instant)>,
    /// How much output there was, and a channel that closes once its reader has passed the end on.
    output: Option<(u64, oneshot::Receiver<()>)>,
}

impl Driver {
    pub fn new(runs: &Arc<Runs>, run: Arc<Run>, mode: Mode) -> Self {
        let (live, orders) = Live::new(run.clone(), runs.links.clone());
        runs.live.lock().insert(run.metadata.name.clone(), live.clone());
        Self {
            runs: runs.clone(),
            live,
            orders,
            mode,
            env: String::new(),
            lease: None,
            resumer: None,
            killed: None,
            output: None,
        }
    }

    pub fn start(mut self, mut request: RunRequest) {
        let wait = request.wait_timeout.map(|span| span.0);
        self.lease = Some(self.runs.controller.request(Request { wait, ..self.lease_request(None) }));
        tokio::spawn(async move {
            let ending = match self.queue(&mut request).await {
                Ok(blueprint) => match self.launch(&blueprint, request).await {
                    Ok(()) => self.follow().await,
                    Err(ending) => ending,
                },
                Err(ending) => ending,
            };
            self.conclude(ending).await;
        });
    }

    /// Takes over a run that an earlier daemon launched.
    pub fn adopt(mut self, env: String) -> Arc<Live> {
        let live = self.live.clone();
        self.env = env;
        if live.run().status.parked.is_none() {
            self.lease = Some(self.runs.controller.adopt(self.lease_request(None), self.container()));
        }
        self.keep_log();
        tokio::spawn(async move {
            let ending = self.follow().await;
            self.conclude(ending).await;
        });
        live
    }

    fn lease_request(&self, sender: Option<&Sender>) -> Request {
        let Run { metadata, spec, .. } = &*self.live.run();
        Request {
            claim: Claim::of(sender.or(spec.sender.as_ref()), &spec.owner),
            priority: spec.priority,
            ..Request::new(format!("run/{}", metadata.name), &spec.conversation, self.mode.hold())
        }
    }

    fn name(&self) -> String {
        self.live.run().metadata.name.to_string()
    }

    fn container(&self) -> Option<ContainerName> {
        self.live.run().status.container.as_deref().map(|name| ContainerName(name.into()))
    }

    fn send(&self, control: Control) {
        if let Some(link) = self.container().and_then(|container| self.runs.links.link(&container)) {
            link.send(control);
        }
    }

    fn changed(&self, change: impl FnOnce(&mut RunStatus)) -> Arc<Run> {
        let mut run = Run::clone(&self.live.run());
        change(&mut run.status);
        Arc::new(run)
    }

    fn show(&self, run: Arc<Run>) {
        self.runs.store.show_history(Body::Run(run.clone()));
        self.live.state.send_replace(run);
    }

    fn note(&self, run: &Arc<Run>) -> String {
        to_json(&Note { run: run.clone(), mode: self.mode, env: self.env.clone() })
    }

    async fn queue(&mut self, request: &mut RunRequest) -> Result<Arc<Blueprint>, Ending> {
        loop {
            tokio::select! {
                standing = standing(&mut self.lease) => match standing {
                    Standing::Granted(blueprint) => return Ok(blueprint),
                    Standing::Refused(refusal) => return Err(Ending::refused(refusal)),
                    Standing::Revoked => return Err(Ending::killed(15, "the conversation was stopped by force")),
                    Standing::Lost(why) => return Err(Ending::lost(why)),
                    other => self.show(self.changed(|status| status.queue_position = other.place())),
                },
                Some(order) = self.orders.recv() => match order {
                    Order::Kill(signal) => return Err(Ending::killed(signal, "cancelled while it was queued")),
                    Order::Resize(size) => request.terminal = request.terminal.and(Some(size)),
                    Order::Park(reply) | Order::Resume(_, reply) => drop(reply.send(Err(Refusal::new(Reason::Forbidden, "the run is still queued")))),
                    Order::Signal { .. } | Order::Finished(..) => {}
                },
            }
        }
    }

    async fn launch(&mut self, blueprint: &Blueprint, request: RunRequest) -> Result<(), Ending> {
        self.env = env_digest(blueprint);
        let run = self.changed(|status| {
            *status = RunStatus::new(RunPhase::Running);
            (status.container, status.started_at) =
                (Some(blueprint.name.to_string()), Some(Timestamp::now()));
        });
        if self.mode == Mode::Detached {
            self.runs.store.put_durably(Body::Run(run.clone())).await.map_err(Ending::refused)?;
        }
        let artifacts = Path::new(ARTIFACTS).join(self.name());
        let own = [
            ("BERTH_CONVERSATION", run.spec.conversation.to_string()),
            ("BERTH_RUN", self.name()),
            ("BERTH_WORKSPACE", blueprint.workspace.display().to_string()),
            ("BERTH_ARTIFACTS", artifacts.display().to_string()),
        ];
        let mut env = BTreeMap::from(own.map(|(name, value)| (name.to_owned(), value)));
        env.extend(request.terminal.map(|_| ("TERM".into(), "xterm-256color".into())));
        let given = blueprint.settings.env.iter().chain(request.env.iter().flatten());
        env.extend(given.map(|(name, value)| (name.to_string(), value.to_string())));

        let link =
            self.runs.links.link(&blueprint.name).ok_or_else(|| Ending::lost("its container stopped"))?;
        link.send(Control::Launch(Box::new(Launch {
            run: self.name(),
            note: self.note(&run),
            command: request.command.iter().map(ToString::to_string).collect(),
            env,
            directory: blueprint.workspace.clone(),
            artifacts: Some(artifacts),
            stdin: run.spec.stdin,
            terminal: request.terminal.map(|size| (size.columns, size.rows)),
            timeout: request.timeout.map(|span| span.0),
        })));
        self.show(run);
        self.keep_log();
        Ok(())
    }

    fn keep_log(&self) {
        if self.mode == Mode::Detached && self.live.claim() {
            tokio::spawn(log::keep(
                log::folder(&self.runs.layout, &self.live.run().metadata.name),
                self.live.clone(),
            ));
        }
    }

    async fn follow(&mut self) -> Ending {
        loop {
            let (parked, give_up) = (self.live.run().status.parked.is_some(), self.killed);
            let container_gone = container_gone(self.runs.clone(), self.container());
            tokio::select! {
                biased;
                Some(order) = self.orders.recv() => match order {
                    Order::Finished(finish, size, passed_on) => {
                        self.output = Some((size, passed_on));
                        return match finish {
                            Finish::Exit(exit) => Ending::of(exit),
                            _ => Ending::lost("its supervisor no longer has it"),
                        };
                    }
                    order => self.obey(order),
                },
                () = container_gone, if parked => return Ending::killed(15, "its container stopped while it was parked"),
                standing = standing(&mut self.lease) => match standing {
                    Standing::Lost(why) => return Ending::lost(why),
                    Standing::Revoked => self.obey(Order::Kill(15)),
                    Standing::Granted(blueprint) => self.finish_resuming(Ok(blueprint)),
                    Standing::Refused(refusal) => self.finish_resuming(Err(refusal)),
                    other => self.show(self.changed(|status| status.queue_position = other.place())),
                },
                () = sleep_until(give_up.map_or_else(Instant::now, |(_, at)| at)), if give_up.is_some() => {
                    return Ending::killed(9, "it was killed, and the rest of its output was not read in time");
                }
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let run = self.name();
        match order {
            Order::Kill(signal) => {
                self.send(Control::End { run, signal });
                self.killed.get_or_insert((signal, Instant::now() + KILL_PATIENCE));
            }
            Order::Signal { signal, tree } => self.send(Control::Signal { run, signal, tree }),
            Order::Resize(TerminalSize { columns, rows }) => {
                self.send(Control::Resize { run, columns, rows })
            }
            Order::Park(reply) => {
                self.set_parked(true);
                (self.lease, self.resumer) = (None, None);
                reply.send(Ok(())).ok();
            }
            // The lease that a run has stands for an admission that is over, so this always asks anew.
            Order::Resume(sender, reply) => {
                self.set_parked(true);
                let lease = self.runs.controller.request(self.lease_request(sender.as_ref()));
                (self.lease, self.resumer) = (Some(lease), Some(reply));
            }
            Order::Finished(..) => {}
        }
    }

    fn finish_resuming(&mut self, admitted: Result<Arc<Blueprint>, Refusal>) {
        let Some(reply) = self.resumer.take() else { return };
        let fits = |blueprint: &Blueprint| {
            Some(&blueprint.name) == self.container().as_ref() && env_digest(blueprint) == self.env
        };
        let resumed = admitted.and_then(|blueprint| match fits(&blueprint) {
            true => Ok(()),
            false => Err(Refusal::new(
                Reason::NewRunNeeded,
                "the spec, the image or the sender's access has changed",
            )
            .remedy("Start a new run")),
        });
        let resumes = resumed.is_ok() && !reply.is_closed();
        self.set_parked(!resumes);
        self.lease.take_if(|_| !resumes);
        reply.send(resumed).ok();
    }

    fn set_parked(&self, parked: bool) {
        let run =
            self.changed(|status| (status.parked, status.queue_position) = (parked.then_some(true), None));
        self.send(Control::Annotate { run: self.name(), note: self.note(&run) });
        self.show(run);
    }

    /// Records the end, and only then lets the supervisor and the container go.
    async fn conclude(mut self, Ending { phase, code, why, remedy }: Ending) {
        let size = self.output.as_ref().map(|(size, _)| *size);
        let run = self.changed(|status| {
            (status.phase, status.exit_code, status.finished_at) =
                (phase, Some(code), Some(Timestamp::now()));
            (status.reason, status.message) = why.unzip();
            (status.remedy, status.output_bytes, status.queue_position, status.parked) =
                (remedy, size, None, None);
        });
        let body = Body::Run(run.clone());
        if self.mode != Mode::Detached || self.runs.store.put_durably(body.clone()).await.is_err() {
            self.runs.store.put(body);
        }
        tracing::debug!(run = %run.metadata.name, %phase, code, "ended");
        self.live.state.send_replace(run.clone());
        self.runs.live.lock().remove(&run.metadata.name);
        if let Some((_, passed_on)) = self.output.take() {
            tokio::time::timeout(KILL_PATIENCE, passed_on).await.ok();
        }
        self.send(Control::Release { run: self.name() });
    }
}

fn env_digest(blueprint: &Blueprint) -> String {
    digest(&[&to_json(&blueprint.settings.env)])[..16].to_owned()
}

async fn standing(lease: &mut Option<Held>) -> Standing {
    match lease {
        Some(lease) => lease.changed().await,
        None => std::future::pending().await,
    }
}

/// Waits until the container's supervisor is not connected. A parked run has no lease to tell it so.
async fn container_gone(runs: Arc<Runs>, container: Option<ContainerName>) {
    if let Some(container) = container {
        runs.links
            .presence(&container)
            .wait_for(|it| !matches!(it, Presence::Connected(_)))
            .await
            .map(drop)
            .ok();
    }
}
