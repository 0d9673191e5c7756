//! Carries out actions and takes in their outcomes. The world is marked before any call begins.

use std::sync::Arc;

use berth_specs::{Event, ImageRef, Key, Kind, Name, Reason, Refusal, Severity, Timestamp};

use crate::{
    Action, Blueprint, Container, ContainerName, ContainerState, Engine, Halted, Hold, ImageId,
    Lease, Listed, Measure, Probe, Stage, Standing, StartReason, StopReason, Store,
    reconciler::Reconciler, roles,
};

/// How an engine call ended.
pub(crate) enum Outcome {
    Listed(Result<Vec<Listed>, Refusal>),
    Resolved(ImageRef, Result<ImageId, Refusal>),
    Designed(Name, Result<Vec<Blueprint>, Refusal>),
    /// With the state in which the call leaves the container, unless that depends on its supervisor.
    Operated(
        Name,
        ContainerName,
        Operation,
        Result<Option<ContainerState>, Refusal>,
    ),
    Examined(Name, ContainerName, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Start,
    Stop,
    Unpause,
    Remove,
}

impl<E: Engine, S: Store> Reconciler<E, S> {
    pub fn execute(&mut self, action: Action, now: Timestamp) {
        let engine = self.engine.clone();
        match action {
            Action::List => {
                self.world.engine.ask(now);
                self.world
                    .conversations
                    .values_mut()
                    .for_each(|it| it.newer_than_listing = false);
                self.calls
                    .spawn(async move { Outcome::Listed(engine.list().await) });
            }
            Action::Resolve(reference) => {
                self.world
                    .images
                    .entry(reference.clone())
                    .or_default()
                    .ask(now);
                self.calls.spawn(async move {
                    Outcome::Resolved(reference.clone(), engine.resolve(&reference).await)
                });
            }
            Action::Design(name, image) => {
                let conversation = self.activate(&name);
                let aged = conversation.blueprints_in_use(&image);
                conversation.blueprints.ask(now);
                let Some(settings) = conversation.settings.clone() else {
                    return;
                };
                let roles = roles(&settings);
                self.calls.spawn(async move {
                    let designed =
                        match aged.filter(|all| all.iter().all(|it| engine.still_holds(it))) {
                            Some(all) => Ok(all),
                            None => engine.design(settings, image, roles).await,
                        };
                    Outcome::Designed(name, designed)
                });
            }
            Action::Admit(id, blueprint) => {
                let Some(lease) = self.world.leases.get_mut(&id) else {
                    return;
                };
                lease.stage = Stage::Granted(
                    (lease.request.hold != Hold::Warm).then(|| blueprint.name.clone()),
                );
                self.store.measure(Measure::Waited(
                    lease.request.priority,
                    now.since(lease.arrived),
                ));
                tracing::debug!(lease = lease.request.name, container = %blueprint.name, "admitted");
                self.tell(id, Standing::Granted(blueprint));
            }
            Action::Permit(id) => {
                self.world
                    .leases
                    .entry(id)
                    .and_modify(|lease| lease.stage = Stage::Granted(None));
                self.tell(id, Standing::Permitted);
            }
            Action::Place(id) => self
                .world
                .leases
                .get_mut(&id)
                .into_iter()
                .for_each(|it| it.stage = Stage::Placed),
            Action::Refuse(id, refusal) => {
                let Some(Lease { request, .. }) =
                    self.end_lease(id, Some(Standing::Refused(refusal.clone())))
                else {
                    return;
                };
                // That is no work, and whoever asked for it reports what becomes of it.
                if request.hold.is_for_storage() {
                    return;
                }
                self.store.measure(Measure::Refused(refusal.reason));
                let remedy = refusal
                    .remedy
                    .map(|remedy| format!(". {remedy}"))
                    .unwrap_or_default();
                let message = format!("refused {}: {}{remedy}", request.name, refusal.message);
                self.record(
                    Severity::Warning,
                    &request.conversation,
                    refusal.reason.as_str(),
                    message,
                );
            }
            Action::Lose(id, why) => {
                let Some(Lease { request, .. }) =
                    self.end_lease(id, Some(Standing::Lost(why.into())))
                else {
                    return;
                };
                self.record(
                    Severity::Warning,
                    &request.conversation,
                    "Lost",
                    format!("lost {}: {why}", request.name),
                );
            }
            Action::Start(blueprint, reason) => self.start(blueprint, &reason, now),
            Action::Stop(name, container, reason) => {
                let ended = match self
                    .world
                    .supervisors
                    .get(&container)
                    .map_or(0, |it| it.processes)
                {
                    0 => String::new(),
                    count => format!("; this ends {count} process(es) that runs left behind"),
                };
                self.record(
                    Severity::Normal,
                    &name,
                    reason.word(),
                    format!("stopping {container}: {reason}{ended}"),
                );
                if matches!(reason, StopReason::EvictedFor(_) | StopReason::OverCap) {
                    self.store.measure(Measure::Evicted);
                }
                let conversation = self.activate(&name);
                if let Some(stopping) = conversation.container_mut(&container) {
                    stopping.state = ContainerState::Stopping;
                    conversation.successor = reason
                        .wants_successor()
                        .then_some((stopping.role, stopping.last_used));
                }
                self.operate(name, container.clone(), Operation::Stop, async move {
                    Ok(Some(match engine.stop(&container).await? {
                        Halted::Kept => ContainerState::Stopped,
                        Halted::Removed => ContainerState::Gone,
                    }))
                });
            }
            Action::Unpause(name, container) => {
                self.record(
                    Severity::Warning,
                    &name,
                    "Unpaused",
                    format!("unpausing {container}: it was paused from outside"),
                );
                self.operate(name, container.clone(), Operation::Unpause, async move {
                    engine.unpause(&container).await.map(|()| None)
                });
            }
            Action::Remove(name, container, why) => {
                self.record(
                    Severity::Normal,
                    &name,
                    "Removed",
                    format!("removing {container}: {why}"),
                );
                self.operate(name, container.clone(), Operation::Remove, async move {
                    engine
                        .remove(&container)
                        .await
                        .map(|()| Some(ContainerState::Gone))
                });
            }
            Action::DropSuccessor(name) => self.activate(&name).successor = None,
        }
    }

    fn start(&mut self, blueprint: Arc<Blueprint>, reason: &StartReason, now: Timestamp) {
        let Blueprint {
            name: container,
            role,
            fingerprint,
            settings,
            ..
        } = Blueprint::clone(&blueprint);
        self.record(
            Severity::Normal,
            &settings.name,
            "Started",
            format!("starting {container}: {reason}"),
        );
        let conversation = self.activate(&settings.name);
        let inherited = conversation
            .successor
            .take()
            .filter(|_| *reason == StartReason::Replacement);
        conversation.containers.retain(|it| it.name != container);
        conversation.containers.push(Container {
            name: container.clone(),
            role,
            fingerprint,
            state: ContainerState::Starting,
            last_used: inherited.map_or(now, |(_, last_used)| last_used),
            dismissed: false,
        });
        let (engine, store, began) = (
            self.engine.clone(),
            self.store.clone(),
            tokio::time::Instant::now(),
        );
        let start = async move {
            engine
                .start(&blueprint)
                .await
                .inspect(|()| store.measure(Measure::Woke(began.elapsed())))
                .map(|()| None)
        };
        self.operate(settings.name.clone(), container, Operation::Start, start);
    }

    fn operate(
        &mut self,
        name: Name,
        container: ContainerName,
        operation: Operation,
        call: impl Future<Output = Result<Option<ContainerState>, Refusal>> + Send + 'static,
    ) {
        self.activate(&name).operating = true;
        self.calls
            .spawn(async move { Outcome::Operated(name, container, operation, call.await) });
    }

    pub fn take_outcome(&mut self, outcome: Outcome) {
        let now = self.now();
        match outcome {
            Outcome::Listed(result) => self.take_listing(result, now),
            Outcome::Resolved(reference, result) => {
                if result
                    .as_ref()
                    .is_err_and(|refusal| refusal.reason == Reason::EngineUnavailable)
                {
                    self.world.engine.invalidate();
                }
                self.world
                    .images
                    .get_mut(&reference)
                    .into_iter()
                    .for_each(|probe| probe.answer(now, result.clone()));
            }
            Outcome::Designed(name, result) => self.activate(&name).set_blueprints(now, result),
            Outcome::Operated(name, container, operation, result) => {
                self.finish(&name, &container, operation, result, now)
            }
            Outcome::Examined(name, container, cause) => {
                self.record(
                    Severity::Warning,
                    &name,
                    "Died",
                    format!("{container} died: {cause}"),
                );
                if let Some(trouble) = self
                    .activate(&name)
                    .trouble
                    .as_mut()
                    .filter(|trouble| !trouble.refuses)
                {
                    trouble.refusal.message = format!(
                        "its container has died {} time(s) in a row: {cause}",
                        trouble.count
                    );
                }
            }
        }
    }

    fn take_listing(&mut self, result: Result<Vec<Listed>, Refusal>, now: Timestamp) {
        let was_down = self.world.engine.refusal().is_some();
        self.world
            .engine
            .answer(now, result.as_ref().map(drop).map_err(Refusal::clone));
        let runtime = Key::runtime();
        let listing = match result {
            Ok(listing) => listing,
            Err(_) if was_down => return,
            Err(refusal) => {
                return self.store.record(Event::new(
                    Severity::Warning,
                    &runtime,
                    refusal.reason.as_str(),
                    &refusal.message,
                ));
            }
        };
        if was_down {
            self.store.record(Event::new(
                Severity::Normal,
                &runtime,
                "EngineAvailable",
                "the engine answers again",
            ));
            self.world.images.values_mut().for_each(Probe::invalidate);
            self.world
                .conversations
                .values_mut()
                .for_each(|it| it.blueprints.invalidate());
        }
        for listed in &listing {
            self.activate(&listed.conversation);
        }
        let last_used = |name: &Name| {
            self.store
                .last_active(name)
                .map_or(now, |time| time.min(now))
        };
        for (name, container) in
            self.world
                .take_listing(listing, now + self.timing.grace, last_used)
        {
            let refusal = Refusal::new(Reason::CrashLoop, "its container died")
                .remedy("See why in: berth events");
            self.activate(&name).fail(now, refusal, false);
            let engine = self.engine.clone();
            self.calls.spawn(async move {
                let cause = engine
                    .post_mortem(&container)
                    .await
                    .unwrap_or_else(|refusal| refusal.message);
                Outcome::Examined(name, container, cause)
            });
        }
    }

    fn finish(
        &mut self,
        name: &Name,
        container: &ContainerName,
        operation: Operation,
        result: Result<Option<ContainerState>, Refusal>,
        now: Timestamp,
    ) {
        if operation == Operation::Stop && result.is_ok() {
            self.world.supervisors.remove(container);
        }
        let running = match self.world.supervisors.contains_key(container) {
            true => ContainerState::Up,
            false => ContainerState::Silent(now + self.timing.grace),
        };
        let conversation = self.activate(name);
        (conversation.operating, conversation.newer_than_listing) = (false, true);
        // A paused container may hold runs that nobody has heard of yet, so it must not pass for idle.
        let unsure = if operation == Operation::Unpause {
            ContainerState::Paused
        } else {
            ContainerState::Unknown
        };
        let state = result
            .as_ref()
            .map_or(unsure, |state| state.unwrap_or(running));
        if state == ContainerState::Gone {
            return conversation.containers.retain(|it| it.name != *container);
        }
        if let Some(container) = conversation.container_mut(container) {
            container.state = state;
            container.dismissed &= state.holds_slot();
        }
        match result {
            Ok(_) if operation == Operation::Start => {
                drop(conversation.trouble.take_if(|trouble| trouble.refuses))
            }
            Ok(_) => {}
            Err(refusal) => {
                conversation.fail(now, refusal.clone(), operation == Operation::Start);
                self.world.engine.invalidate();
                self.record(
                    Severity::Warning,
                    name,
                    refusal.reason.as_str(),
                    format!("{container}: {}", refusal.message),
                );
            }
        }
    }

    fn record(&self, severity: Severity, conversation: &Name, reason: &str, message: String) {
        self.store.record(Event::new(
            severity,
            &Key::new(Kind::Conversation, conversation),
            reason,
            message,
        ));
    }
}
