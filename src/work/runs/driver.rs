//! One run's life: it queues, is launched, follows orders, and ends with a status.

use std::{sync::Arc, time::Duration};

use berth_controllers::{Blueprint, ContainerName, Held, Hold, Request, Standing, not_an_admin};
use berth_specs::{
    Audited, Claim, Name, Place, Reason, Refusal, Run, RunPhase, RunRequest, RunStatus,
    TerminalSize, Timestamp, json::to_json,
};
use berth_supervisor::protocol::{Control, Finish, KILL_GRACE};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    Live, Mode, Runs,
    ending::Ending,
    live::{Order, Reply},
    log,
    site::Site,
};
use crate::state::Body;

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

pub(super) struct Driver {
    runs: Arc<Runs>,
    live: Arc<Live>,
    orders: mpsc::UnboundedReceiver<Order>,
    mode: Mode,
    place: Place,
    env: String,
    /// `None` while the run is parked.
    lease: Option<Held>,
    /// The request to be admitted anew, and whoever waits for its answer.
    renewal: Option<Held>,
    resumer: Option<Reply>,
    /// When to stop waiting for the status of a run that is being killed.
    give_up: Option<Instant>,
    /// How much output there was, and a channel that closes once its reader has passed the end on.
    output: Option<(u64, oneshot::Receiver<()>)>,
}

impl Driver {
    pub fn new(runs: &Arc<Runs>, run: Arc<Run>, mode: Mode) -> Self {
        let (live, orders) = Live::new(run.clone(), runs.links.clone());
        runs.live
            .lock()
            .insert(run.metadata.name.clone(), live.clone());
        Self {
            runs: runs.clone(),
            live,
            orders,
            mode,
            place: Place::Container,
            env: String::new(),
            lease: None,
            renewal: None,
            resumer: None,
            give_up: None,
            output: None,
        }
    }

    /// `thread` is the name of the run's thread, and where that sends it.
    pub fn start(mut self, mut request: RunRequest, thread: Option<(Name, Place)>) {
        let (thread, place) = thread.unzip();
        self.place = place.unwrap_or_default();
        let wait = request.wait_timeout.map(|span| span.0);
        self.lease = Some(self.runs.controller.request(Request {
            wait,
            ..self.lease_request()
        }));
        tokio::spawn(async move {
            let launched = async {
                let site = match self.queue(&mut request).await? {
                    Some(blueprint) => Site::in_container(&blueprint),
                    None => self
                        .on_host(thread.as_ref())
                        .await
                        .map_err(Ending::refused)?,
                };
                self.launch(site, request).await
            };
            let ending = match launched.await {
                Ok(()) => {
                    thread
                        .iter()
                        .for_each(|thread| self.runs.thread_has_run(thread));
                    self.follow().await
                }
                Err(ending) => ending,
            };
            self.conclude(ending).await;
        });
    }

    async fn on_host(&self, thread: Option<&Name>) -> Result<Site, Refusal> {
        let (policy, claim) = (
            self.runs.store.catalog().policy(),
            self.lease_request().claim,
        );
        let (admin, thread) = claim
            .as_ref()
            .and_then(|claim| policy.sudoer(claim))
            .zip(thread)
            .ok_or_else(not_an_admin)?;
        self.runs.host_site(admin, &self.live.run(), thread).await
    }

    /// Takes over a run that an earlier daemon launched.
    pub fn adopt(mut self, env: String) -> Arc<Live> {
        let live = self.live.clone();
        (self.env, self.place) = (
            env,
            live.run()
                .status
                .access
                .as_ref()
                .map(|it| it.runtime)
                .unwrap_or_default(),
        );
        if live.run().status.parked.is_none() {
            self.lease = Some(self.runs.controller.adopt(
                self.lease_request(),
                self.container().filter(|it| !it.is_on_host()),
            ));
        }
        self.keep_log();
        tokio::spawn(async move {
            let ending = self.follow().await;
            self.conclude(ending).await;
        });
        live
    }

    fn lease_request(&self) -> Request {
        let Run { metadata, spec, .. } = &*self.live.run();
        let hold = if self.place == Place::Host {
            Hold::Host
        } else {
            self.mode.hold()
        };
        Request {
            claim: Claim::of(spec.sender.as_ref(), &spec.owner),
            priority: spec.priority,
            ..Request::new(format!("run/{}", metadata.name), &spec.conversation, hold)
        }
    }

    fn name(&self) -> String {
        self.live.run().metadata.name.to_string()
    }

    fn container(&self) -> Option<ContainerName> {
        self.live
            .run()
            .status
            .container
            .as_deref()
            .map(|name| ContainerName(name.into()))
    }

    fn send(&self, control: Control) {
        if let Some(link) = self
            .container()
            .and_then(|container| self.runs.links.link(&container))
        {
            link.send(control);
        }
    }

    fn changed(&self, change: impl FnOnce(&mut RunStatus)) -> Arc<Run> {
        let mut run = Run::clone(&self.live.run());
        change(&mut run.status);
        Arc::new(run)
    }

    fn show(&self, run: Arc<Run>) {
        self.runs.store.history.show(Body::Run(run.clone()));
        self.live.state.send_replace(run);
    }

    fn note(&self, run: &Arc<Run>) -> String {
        // A pause ends with the daemon.
        let mut run = run.clone();
        if run.status.paused.is_some() {
            Arc::make_mut(&mut run).status.paused = None;
        }
        to_json(&Note {
            run,
            mode: self.mode,
            env: self.env.clone(),
        })
    }

    /// Waits to be admitted: to a container, or with `None` to the host.
    async fn queue(&mut self, request: &mut RunRequest) -> Result<Option<Arc<Blueprint>>, Ending> {
        loop {
            tokio::select! {
                standing = standing(&mut self.lease) => match standing {
                    Standing::Granted(blueprint) => return Ok(Some(blueprint)),
                    Standing::Permitted => return Ok(None),
                    Standing::Refused(refusal) => return Err(Ending::refused(refusal)),
                    Standing::Revoked => return Err(Ending::killed(15, "the conversation was stopped by force")),
                    Standing::Lost(why) => return Err(Ending::lost(why)),
                    other => self.show(self.changed(|status| status.queue_position = other.place())),
                },
                Some(order) = self.orders.recv() => match order {
                    Order::Kill(signal) => return Err(Ending::killed(signal, "cancelled while it was queued")),
                    Order::Resize(size) => request.terminal = request.terminal.and(Some(size)),
                    Order::Park(reply) | Order::Resume(_, reply) => drop(reply.send(Err(Refusal::new(Reason::Busy, "the run is still queued")))),
                    Order::Signal { .. } | Order::Paused(_) | Order::Finished(..) => {}
                },
            }
        }
    }

    async fn launch(&mut self, site: Site, request: RunRequest) -> Result<(), Ending> {
        self.env.clone_from(&site.env_digest);
        let run = self.changed(|status| {
            let (container, access) =
                (Some(site.supervisor.to_string()), Some(site.access.clone()));
            *status = RunStatus {
                container,
                access,
                started_at: Some(Timestamp::now()),
                ..RunStatus::new(RunPhase::Running)
            };
        });
        if self.mode == Mode::Detached {
            self.runs
                .store
                .history
                .put_durably(Body::Run(run.clone()))
                .await
                .map_err(Ending::refused)?;
        }
        let link = self
            .runs
            .links
            .link(&site.supervisor)
            .ok_or_else(|| Ending::lost("its container stopped"))?;
        link.send(Control::Launch(Box::new(site.launch(
            &run,
            request,
            self.note(&run),
        ))));
        self.show(run);
        self.keep_log();
        Ok(())
    }

    fn keep_log(&self) {
        if self.mode == Mode::Detached && self.live.claim() {
            tokio::spawn(log::keep(
                self.runs.layout.run_log(&self.live.run().metadata.name),
                self.live.clone(),
            ));
        }
    }

    /// When to stop waiting for a run that has a timeout. Its supervisor ends it, but a client that has
    /// stopped reading would keep the status, and so the slot, from ever coming back.
    fn overdue_at(&self) -> Option<Instant> {
        let Run { spec, status, .. } = &*self.live.run();
        let left = spec
            .timeout?
            .0
            .saturating_sub(Timestamp::now().since(status.started_at?));
        let returning = if self.live.is_claimed() {
            Duration::ZERO
        } else {
            self.runs.grace
        };
        Instant::now().checked_add(left.max(returning).checked_add(KILL_PATIENCE)?)
    }

    async fn follow(&mut self) -> Ending {
        let overdue = self.overdue_at();
        loop {
            let parked = self.live.run().status.parked.is_some();
            let container_gone = container_gone(self.runs.clone(), self.container());
            tokio::select! {
                biased;
                Some(order) = self.orders.recv() => match order {
                    Order::Finished(finish, size, passed_on) => {
                        self.output = Some((size, passed_on));
                        return match finish {
                            Finish::Exit(exit) => Ending::of(exit, &self.live.run()),
                            _ => Ending::lost("its supervisor no longer has it"),
                        };
                    }
                    order => self.obey(order),
                },
                () = container_gone, if parked || self.place == Place::Host => return match parked {
                    true => Ending::killed(15, "its container stopped while it was parked"),
                    false => Ending::lost("its supervisor on the host has gone"),
                },
                standing = standing(&mut self.lease) => match standing {
                    Standing::Lost(why) => return Ending::lost(why),
                    Standing::Revoked => self.obey(Order::Kill(15)),
                    _ => {}
                },
                standing = standing(&mut self.renewal) => match standing {
                    Standing::Lost(why) => return Ending::lost(why),
                    Standing::Revoked => self.obey(Order::Kill(15)),
                    Standing::Granted(blueprint) => self.finish_resuming(Ok(Site::in_container(&blueprint))),
                    Standing::Refused(refusal) => self.finish_resuming(Err(refusal)),
                    other => self.show(self.changed(|status| status.queue_position = other.place())),
                },
                () = reach(self.give_up) => {
                    return Ending::killed(9, "it was killed, and the rest of its output was not read in time");
                }
                () = reach(overdue) => return Ending::timed_out(),
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let run = self.name();
        match order {
            Order::Kill(signal) => {
                self.send(Control::End { run, signal });
                self.give_up.get_or_insert(Instant::now() + KILL_PATIENCE);
            }
            Order::Signal { signal, tree } => self.send(Control::Signal { run, signal, tree }),
            Order::Resize(TerminalSize { columns, rows }) => {
                self.send(Control::Resize { run, columns, rows })
            }
            Order::Paused(why) => self.show(self.changed(|status| status.paused = why)),
            // Nothing would ever end a parked run on the host, not even the loss of its admin.
            Order::Park(reply) | Order::Resume(_, reply) if self.place == Place::Host => {
                let refusal =
                    Refusal::new(Reason::NewRunNeeded, "a run on the host serves one turn");
                reply
                    .send(Err(
                        refusal.remedy("Kill it, and start a new run for the next")
                    ))
                    .ok();
            }
            Order::Park(reply) | Order::Resume(_, reply)
                if self.resumer.as_ref().is_some_and(|it| !it.is_closed()) =>
            {
                reply
                    .send(Err(Refusal::new(Reason::Busy, "the run is being resumed")))
                    .ok();
            }
            Order::Park(reply) => {
                (self.lease, self.renewal, self.resumer) = (None, None, None);
                self.annotate();
                reply.send(Ok(())).ok();
            }
            // The lease that a run has stands for an admission that is over, so this always asks anew.
            Order::Resume(sender, reply) => {
                let mut request = self.lease_request();
                request.claim = Claim::of(sender.as_ref(), &self.live.run().spec.owner);
                if self.lease.is_some() {
                    request.hold = Hold::Pin;
                }
                (self.renewal, self.resumer) =
                    (Some(self.runs.controller.request(request)), Some(reply));
            }
            Order::Finished(..) => {}
        }
    }

    /// A run that is not resumed stays as it was.
    fn finish_resuming(&mut self, admitted: Result<Site, Refusal>) {
        let (renewal, Some(reply)) = (self.renewal.take(), self.resumer.take()) else {
            return;
        };
        let fits =
            |site: Site| Some(site.supervisor) == self.container() && site.env_digest == self.env;
        let outdated = || {
            Refusal::new(
                Reason::NewRunNeeded,
                "the spec, the image or the sender's access has changed",
            )
            .remedy("Start a new run")
        };
        let resumed = admitted.and_then(|site| fits(site).then_some(()).ok_or_else(outdated));
        if resumed.is_ok() && !reply.is_closed() {
            self.lease = self.lease.take().or(renewal);
        }
        self.annotate();
        reply.send(resumed).ok();
    }

    /// Shows whether the run is parked, and has its supervisor remember that.
    fn annotate(&self) {
        let parked = self.lease.is_none().then_some(true);
        let run = self.changed(|status| (status.parked, status.queue_position) = (parked, None));
        self.send(Control::Annotate {
            run: self.name(),
            note: self.note(&run),
        });
        self.show(run);
    }

    /// Records the end, and only then lets the supervisor and the container go.
    async fn conclude(mut self, ending: Ending) {
        let run = ending.close(
            &self.live.run(),
            self.output.as_ref().map(|(size, _)| *size),
        );
        let RunStatus {
            phase,
            exit_code: code,
            reason,
            message,
            ..
        } = &run.status;
        if self.place == Place::Host && reason.as_deref() == Some(Reason::Forbidden.as_str()) {
            let refusal = Refusal::new(Reason::Forbidden, message.as_deref().unwrap_or_default());
            self.runs
                .store
                .audit
                .add_refusal(Audited::of(&run, "", String::new()), refusal)
                .await;
        }
        let body = Body::Run(run.clone());
        if self.mode != Mode::Detached
            || self
                .runs
                .store
                .history
                .put_durably(body.clone())
                .await
                .is_err()
        {
            self.runs.store.history.put(body);
        }
        tracing::debug!(run = %run.metadata.name, %phase, code, "ended");
        self.live.state.send_replace(run.clone());
        self.runs.live.lock().remove(&run.metadata.name);
        match self.output.take() {
            Some((_, passed_on)) => drop(tokio::time::timeout(KILL_PATIENCE, passed_on).await),
            // No exit was seen, and the order to end may have fallen into a gap in the link.
            None => self.send(Control::End {
                run: self.name(),
                signal: 9,
            }),
        }
        self.send(Control::Release { run: self.name() });
        if self.place == Place::Host {
            self.runs
                .dismiss_host_supervisor(&ContainerName::on_host(&run.metadata.name));
        }
    }
}

async fn reach(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

async fn standing(lease: &mut Option<Held>) -> Standing {
    match lease {
        Some(lease) => lease.changed().await,
        None => std::future::pending().await,
    }
}

/// Waits until the container's supervisor is not connected. No lease tells a parked or a host run so.
async fn container_gone(runs: Arc<Runs>, container: Option<ContainerName>) {
    if let Some(container) = container {
        runs.links.gone(&container).await;
    }
}
