//! One run's life: it queues, is launched, follows orders, and ends with a status.

use std::collections::BTreeMap;
use std::{sync::Arc, time::Duration};

use berth_controllers::disk::tight_below;
use berth_controllers::{Blueprint, ContainerName, Held, Hold, Request, Standing, not_an_admin};
use berth_engines::Abilities;
use berth_specs::{
    Audited, Claim, Name, Place, Reason, Refusal, Run, RunPhase, RunRequest, RunStatus,
    TerminalSize, Timestamp, json::to_json,
};
use berth_specs::{Event, Key, Kind, Sender, Severity};
use berth_supervisor::protocol::{Control, Finish, KILL_GRACE};
use berth_supervisor::protocol::{DiskBounds, Launch};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    context::Context,
    ending::Ending,
    host,
    live::{Live, Order, Reply},
    logger,
    note::{Mode, Note},
    site::Site,
};
use super::{live::PausedFor, sweeper};
use crate::secrets::Placeholders;
use crate::{
    state::{Body, Resource},
    work::threads::Routed,
};

/// How long a killed run gets to report its status. A client that has stopped reading would hold it back.
const KILL_TIMEOUT: Duration = KILL_GRACE.saturating_add(Duration::from_secs(3));

/// A log of this size is no reason to look for older ones to remove.
const SMALL_LOG: u64 = 64 << 10;

pub(super) struct Driver {
    context: Arc<Context>,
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
    pauses: BTreeMap<PausedFor, String>,
    placeholders: Option<Placeholders>,
    /// Whose turn the `renewal` is for.
    next_sender: Option<Sender>,
    /// When to stop waiting for the status of a run that is being killed.
    give_up: Option<Instant>,
    /// How much output there was, and a channel that closes once its reader has passed the end on.
    output: Option<(u64, oneshot::Receiver<()>)>,
}

impl Driver {
    pub fn new(context: &Arc<Context>, run: Arc<Run>, mode: Mode) -> Self {
        let (live, orders) = Live::new(run, context.links.clone());
        context.runs.insert(live.clone());
        Self {
            context: context.clone(),
            live,
            orders,
            mode,
            place: Place::Container,
            env: String::new(),
            lease: None,
            renewal: None,
            resumer: None,
            pauses: BTreeMap::new(),
            placeholders: None,
            next_sender: None,
            give_up: None,
            output: None,
        }
    }

    /// Queues the run. Its thread stays locked until then.
    pub fn start(mut self, request: RunRequest, thread: Option<Routed>) -> Arc<Live> {
        if let Some(thread) = &thread {
            self.place = thread.place;
        }
        self.lease = Some(self.context.controller.request(Request {
            wait: request.wait_timeout.map(|span| span.0),
            ..self.lease_request()
        }));
        let live = self.live.clone();
        let thread = thread.map(|thread| thread.name);
        tokio::spawn(async move {
            let ending = match self.queue_and_launch(request, thread.as_ref()).await {
                Ok(()) => self.follow().await,
                Err(ending) => ending,
            };
            self.conclude(ending).await;
        });
        live
    }

    async fn queue_and_launch(
        &mut self,
        mut request: RunRequest,
        thread: Option<&Name>,
    ) -> Result<(), Ending> {
        let site = match self.queue(&mut request).await? {
            Some(blueprint) => Site::in_container(&blueprint),
            None => self.on_host(thread).await.map_err(Ending::refused)?,
        };
        self.launch(site, request).await?;
        if let Some(thread) = thread {
            self.context.threads.note_run(thread);
        }
        Ok(())
    }

    async fn on_host(&self, thread: Option<&Name>) -> Result<Site, Refusal> {
        let (policy, claim) = (
            self.context.store.catalog().policy(),
            self.lease_request().claim,
        );
        let (admin, thread) = claim
            .as_ref()
            .and_then(|claim| policy.sudoer(claim))
            .zip(thread)
            .ok_or_else(not_an_admin)?;
        host::site(&self.context, admin, &self.live.run(), thread).await
    }

    /// Takes over a run that an earlier daemon launched.
    pub fn adopt(mut self, env: String) -> Arc<Live> {
        let live = self.live.clone();
        self.env = env;
        self.placeholders = Some(
            self.context
                .secrets
                .placeholders
                .grant(&live.run(), live.subscribe()),
        );
        if let Some(access) = &live.run().status.access {
            self.place = access.runtime;
        }
        if live.run().status.parked.is_none() {
            self.lease = Some(self.context.controller.adopt(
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
        let hold = match (self.place, self.mode) {
            (Place::Host, _) => Hold::Host,
            (_, Mode::Service) => Hold::Pin,
            _ => Hold::Run,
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
            .and_then(|container| self.context.links.link(&container))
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
        self.context.store.history.show(Body::Run(run.clone()));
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
                    Order::Park(_, reply) | Order::Resume(_, reply) => drop(reply.send(Err(Refusal::new(Reason::Busy, "the run is still queued")))),
                    Order::Signal { .. } | Order::Paused(..) | Order::Finished(..) => {}
                },
            }
        }
    }

    async fn launch(&mut self, mut site: Site, request: RunRequest) -> Result<(), Ending> {
        let authority = self.prepare_secrets(&site).await.map_err(Ending::refused)?;
        self.env.clone_from(&site.env_digest);
        let run = self.changed(|status| {
            let (container, access) =
                (Some(site.supervisor.to_string()), Some(site.access.clone()));
            *status = RunStatus {
                container,
                access,
                started_at: Some(Timestamp::now()),
                secrets: (!site.secrets.is_empty()).then(|| site.secrets.clone()),
                ..RunStatus::new(RunPhase::Running)
            };
        });
        if self.mode == Mode::Detached {
            self.context
                .store
                .history
                .put_durably(Body::Run(run.clone()))
                .await
                .map_err(Ending::refused)?;
        }
        let link = self
            .context
            .links
            .link(&site.supervisor)
            .ok_or_else(|| Ending::lost("its container stopped"))?;
        self.give_placeholders(&run, &mut site);
        let disk = self.disk_bounds();
        let launch = Launch {
            disk,
            authority,
            ..site.launch(&run, request, self.note(&run))
        };
        link.send(Control::Launch(Box::new(launch)));
        self.show(run);
        self.keep_log();
        Ok(())
    }

    /// Returns the certificate that the run has to trust, if any. A copy or a login works with a value missing.
    async fn prepare_secrets(&self, site: &Site) -> Result<Option<String>, Refusal> {
        let secrets = &self.context.secrets;
        if !site.needs_authority {
            return Ok(None);
        }
        if self.mode != Mode::Service {
            secrets
                .must_have(&site.secrets, self.live.run().spec.sender.as_ref())
                .await?;
        }
        Ok(Some(secrets.authority().await?.certificate.clone()))
    }

    fn give_placeholders(&mut self, run: &Run, site: &mut Site) {
        let placeholders = self
            .context
            .secrets
            .placeholders
            .grant(run, self.live.subscribe());
        for (name, placeholder) in &placeholders.by_secret {
            if let Some(secret) = self.context.store.catalog().secret(name) {
                site.env.insert(secret.env.to_string(), placeholder.clone());
            }
        }
        self.placeholders = Some(placeholders);
    }

    /// A claim has a size of its own, which the host's minimum says nothing about.
    fn disk_bounds(&self) -> DiskBounds {
        let catalog = self.context.store.catalog();
        let policy = catalog.policy();
        if !Abilities::of(&policy).host_folders {
            return DiskBounds::default();
        }
        let settings = catalog.settings(&self.live.run().spec.conversation);
        DiskBounds {
            keep_free: tight_below(policy.min_free_disk.0),
            limit: settings.and_then(|it| it.disk_limit).map(|size| size.0),
        }
    }

    fn keep_log(&self) {
        if self.mode == Mode::Detached && self.live.claim() {
            tokio::spawn(logger::keep(
                self.context.layout.run_log(&self.live.run().metadata.name),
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
            self.context.grace
        };
        Instant::now().checked_add(left.max(returning).checked_add(KILL_TIMEOUT)?)
    }

    /// A run that is being resumed does not expire.
    fn parked_expiry(&self) -> Option<Instant> {
        let until = self
            .live
            .run()
            .status
            .parked_until
            .filter(|_| self.renewal.is_none())?;
        Instant::now().checked_add(until.since(Timestamp::now()))
    }

    async fn follow(&mut self) -> Ending {
        let overdue = self.overdue_at();
        loop {
            let parked = self.live.run().status.parked.is_some();
            let expiry = self.parked_expiry();
            let container_gone = container_gone(self.context.clone(), self.container());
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
                    Standing::Granted(blueprint) => {
                        let site = Site::in_container(&blueprint);
                        let has_values = self.context.secrets.must_have(&site.secrets, self.next_sender.as_ref()).await;
                        self.finish_resuming(has_values.map(|()| site));
                    }
                    Standing::Refused(refusal) => self.finish_resuming(Err(refusal)),
                    other => self.show(self.changed(|status| status.queue_position = other.place())),
                },
                () = reach(self.give_up) => {
                    return Ending::killed(9, "it was killed, and the rest of its output was not read in time");
                }
                () = reach(expiry) => return Ending::killed(9, "it was not resumed within its ttl"),
                () = reach(overdue) => return Ending::timed_out(),
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let run = self.name();
        match order {
            Order::Kill(signal) => {
                self.send(Control::End { run, signal });
                self.give_up.get_or_insert(Instant::now() + KILL_TIMEOUT);
            }
            Order::Signal { signal, tree } => self.send(Control::Signal { run, signal, tree }),
            Order::Resize(TerminalSize { columns, rows }) => {
                self.send(Control::Resize { run, columns, rows })
            }
            Order::Paused(cause, why) => {
                match why {
                    Some(why) => self.pauses.insert(cause, why),
                    None => self.pauses.remove(&cause),
                };
                let why = self.pauses.values().next().cloned();
                self.show(self.changed(|status| status.paused = why));
            }
            // Nothing would ever end a parked run on the host, not even the loss of its admin.
            Order::Park(_, reply) | Order::Resume(_, reply) if self.place == Place::Host => {
                let refusal =
                    Refusal::new(Reason::NewRunNeeded, "a run on the host serves one turn");
                reply
                    .send(Err(
                        refusal.remedy("Kill it, and start a new run for the next")
                    ))
                    .ok();
            }
            Order::Park(_, reply) | Order::Resume(_, reply)
                if self.resumer.as_ref().is_some_and(|it| !it.is_closed()) =>
            {
                reply
                    .send(Err(Refusal::new(Reason::Busy, "the run is being resumed")))
                    .ok();
            }
            Order::Park(until, reply) => {
                self.live
                    .state
                    .send_replace(self.changed(|status| status.parked_until = until));
                (self.lease, self.renewal, self.resumer) = (None, None, None);
                self.annotate();
                self.context.runs.note_rest(&self.live.run());
                reply.send(Ok(())).ok();
            }
            // The lease that a run has stands for an admission that is over, so this always asks anew.
            Order::Resume(sender, reply) => {
                let mut request = self.lease_request();
                request.claim = Claim::of(sender.as_ref(), &self.live.run().spec.owner);
                if self.lease.is_some() {
                    request.hold = Hold::Pin;
                }
                self.next_sender = sender;
                (self.renewal, self.resumer) =
                    (Some(self.context.controller.request(request)), Some(reply));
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
        let resumed = admitted.and_then(|site| if fits(site) { Ok(()) } else { Err(outdated()) });
        if resumed.is_ok() && !reply.is_closed() {
            self.lease = self.lease.take().or(renewal);
            self.switch_sender();
        }
        self.annotate();
        reply.send(resumed).ok();
    }

    /// From here on the run is the new sender's, and uses their credentials.
    fn switch_sender(&mut self) {
        let mut run = Run::clone(&self.live.run());
        let earlier = std::mem::replace(&mut run.spec.sender, self.next_sender.take());
        if earlier != run.spec.sender {
            let [from, to] =
                [&earlier, &run.spec.sender].map(|sender| sender.as_deref().unwrap_or("no sender"));
            let message = format!("run/{} goes on for {to}, after {from}", run.metadata.name);
            let about = Key::new(Kind::Conversation, &run.spec.conversation);
            self.context.store.history.record(Event::new(
                Severity::Normal,
                &about,
                "SenderChanged",
                message,
            ));
            self.show(Arc::new(run));
        }
    }

    /// Shows whether the run is parked, and has its supervisor remember that.
    fn annotate(&self) {
        let parked = self.lease.is_none().then_some(true);
        let run = self.changed(|status| {
            (status.parked, status.queue_position) = (parked, None);
            status.parked_until = parked.and(status.parked_until);
        });
        self.send(Control::Annotate {
            run: self.name(),
            note: self.note(&run),
        });
        self.show(run);
    }

    /// Records the end, and only then lets the supervisor and the container go.
    async fn conclude(mut self, ending: Ending) {
        let output_bytes = self.output.as_ref().map(|(size, _)| *size);
        let run = ending.close(&self.live.run(), output_bytes);
        let (name, status) = (&run.metadata.name, &run.status);
        self.audit_if_forbidden(&run).await;
        self.store_end(&run).await;
        self.account_for(&run);
        tracing::debug!(run = %name, phase = %status.phase, code = status.exit_code, "ended");
        // In this order, so that whoever hears of the end finds the run no longer live.
        self.context.runs.remove(name);
        self.context.runs.note_rest(&run);
        self.live.state.send_replace(run.clone());
        match self.output.take() {
            Some((_, passed_on)) => drop(tokio::time::timeout(KILL_TIMEOUT, passed_on).await),
            // No exit was seen, and the order to end may have fallen into a gap in the link.
            None => self.send(Control::End {
                run: self.name(),
                signal: 9,
            }),
        }
        self.send(Control::Release { run: self.name() });
        if self.place == Place::Host {
            host::dismiss(&self.context, &ContainerName::on_host(name));
        }
    }

    fn account_for(&self, run: &Run) {
        let Context {
            store,
            layout,
            runs,
            metrics,
            ..
        } = &*self.context;
        let conversation = &run.spec.conversation;
        if let Some(usage) = run.status.usage
            && self.mode != Mode::Service
        {
            store.totals.add(store.kept.folder_of(conversation), usage);
            metrics.count_run(usage);
        }
        if self.mode == Mode::Detached && run.status.output_bytes > Some(SMALL_LOG) {
            tokio::spawn(sweeper::trim_logs(
                layout.clone(),
                runs.clone(),
                conversation.clone(),
            ));
        }
    }

    async fn audit_if_forbidden(&self, run: &Run) {
        let RunStatus {
            reason, message, ..
        } = &run.status;
        if self.place == Place::Host && reason.as_deref() == Some(Reason::Forbidden.as_str()) {
            let refusal = Refusal::new(Reason::Forbidden, message.as_deref().unwrap_or_default());
            let entry = Audited::of(run, "", String::new());
            self.context.store.audit.add_refusal(entry, refusal).await;
        }
    }

    async fn store_end(&self, run: &Arc<Run>) {
        let history = &self.context.store.history;
        let body = Body::Run(run.clone());
        match self.mode {
            Mode::Service => history.forget(Resource::Runs, &run.metadata.name),
            Mode::Attached | Mode::Collected => history.put(body),
            Mode::Detached => {
                if history.put_durably(body.clone()).await.is_err() {
                    history.put(body);
                }
            }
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
async fn container_gone(context: Arc<Context>, container: Option<ContainerName>) {
    if let Some(container) = container {
        context.links.gone(&container).await;
    }
}
