//! Takes in how calls have ended.

use berth_specs::{Event, ImageRef, Key, Name, Reason, Refusal, Severity, Timestamp};

use super::Executor;
use crate::disk::{Disk, Footprint};
use crate::{Blueprint, ContainerName, ContainerState, Engine, ImageId, Listed, Store};

/// How a call ended.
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
    /// With why the container died.
    Examined(Name, ContainerName, String),
    /// With whether the supervisor confirmed it.
    Froze(ContainerName, bool),
    /// With when they were asked.
    Disks(Timestamp, Vec<Disk>),
    Measured(Name, Footprint),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Start,
    Stop,
    Unpause,
    Remove,
}

impl<E: Engine, S: Store> Executor<E, S> {
    /// Waits for a call to end, and takes in its outcome. With no call under way it waits for ever. Safe to cancel.
    pub async fn finish_a_call(&mut self) {
        match self.calls.join_next().await {
            Some(Ok(outcome)) => self.take_outcome(outcome),
            Some(Err(error)) => std::panic::resume_unwind(error.into_panic()),
            None => std::future::pending().await,
        }
    }

    fn take_outcome(&mut self, outcome: Outcome) {
        let now = self.clock.now();
        match outcome {
            Outcome::Disks(asked, disks) => self.take_disks(asked, disks),
            Outcome::Measured(name, footprint) => self.take_footprint(&name, footprint, now),
            Outcome::Listed(Ok(listing)) => self.take_listing(listing, now),
            Outcome::Listed(Err(refusal)) => self.take_failed_listing(refusal, now),
            Outcome::Resolved(reference, result) => self.take_image(&reference, result, now),
            Outcome::Designed(name, result) => self.activate(&name).set_blueprints(now, result),
            Outcome::Operated(name, container, operation, result) => {
                self.take_operation(&name, &container, operation, result, now);
            }
            Outcome::Examined(name, container, cause) => self.take_death(&name, &container, &cause),
            Outcome::Froze(container, is_confirmed) => {
                self.world.take_freeze(container, is_confirmed)
            }
        }
    }

    fn take_image(
        &mut self,
        reference: &ImageRef,
        result: Result<ImageId, Refusal>,
        now: Timestamp,
    ) {
        if let Err(refusal) = &result
            && refusal.reason == Reason::EngineUnavailable
        {
            self.world.engine.invalidate();
        }
        if let Some(probe) = self.world.images.get_mut(reference) {
            probe.answer(now, result);
        }
    }

    fn take_death(&mut self, name: &Name, container: &ContainerName, cause: &str) {
        let message = format!("{container} died: {cause}");
        self.record(Severity::Warning, name, "Died", message);
        if let Some(trouble) = &mut self.activate(name).trouble
            && !trouble.refuses
        {
            let count = trouble.count;
            trouble.refusal.message =
                format!("its container has died {count} time(s) in a row: {cause}");
        }
    }

    fn take_failed_listing(&mut self, refusal: Refusal, now: Timestamp) {
        if self.world.engine.refusal().is_none() {
            let reason = refusal.reason.as_str();
            let event = Event::new(Severity::Warning, &Key::runtime(), reason, &refusal.message);
            self.store.record(event);
        }
        self.world.engine.answer(now, Err(refusal));
    }

    fn take_listing(&mut self, listing: Vec<Listed>, now: Timestamp) {
        if self.world.engine.refusal().is_some() {
            let message = "the engine answers again";
            let event = Event::new(
                Severity::Normal,
                &Key::runtime(),
                "EngineAvailable",
                message,
            );
            self.store.record(event);
            self.world.invalidate_images();
            for conversation in self.world.conversations.values_mut() {
                conversation.blueprints.invalidate();
            }
        }
        self.world.engine.answer(now, Ok(()));
        self.world.unheard_until = None;
        for listed in &listing {
            self.activate(&listed.conversation);
        }
        let last_used = |name: &Name| self.store.last_active(name).unwrap_or(now).min(now);
        let dead = self
            .world
            .take_listing(listing, now + self.grace, last_used);
        for (name, container) in dead {
            self.examine_death(name, container, now);
        }
    }

    fn examine_death(&mut self, name: Name, container: ContainerName, now: Timestamp) {
        let refusal = Refusal::new(Reason::CrashLoop, "its container died")
            .remedy("See why in: berth events");
        self.activate(&name).fail(now, refusal, false);
        let engine = self.engine.clone();
        self.calls.spawn(async move {
            let cause = engine.post_mortem(&container).await;
            let cause = cause.unwrap_or_else(|refusal| refusal.message);
            Outcome::Examined(name, container, cause)
        });
    }

    fn take_operation(
        &mut self,
        name: &Name,
        container: &ContainerName,
        operation: Operation,
        result: Result<Option<ContainerState>, Refusal>,
        now: Timestamp,
    ) {
        if operation == Operation::Stop && result.is_ok() {
            self.world.forget_supervisor(container);
        }
        let state = match result {
            Ok(Some(state)) => state,
            Ok(None) if self.world.supervisors.contains_key(container) => ContainerState::Up,
            Ok(None) => ContainerState::Silent(now + self.grace),
            // A paused container may hold runs that nobody has heard of yet, so it must not pass for idle.
            Err(_) if operation == Operation::Unpause => ContainerState::Paused,
            Err(_) => ContainerState::Unknown,
        };
        let conversation = self.activate(name);
        conversation.operating = false;
        conversation.newer_than_listing = true;
        if state == ContainerState::Gone {
            conversation.containers.retain(|it| it.name != *container);
        } else if let Some(container) = conversation.container_mut(container) {
            container.state = state;
            container.dismissed &= state.holds_slot();
        }
        if let Err(refusal) = result {
            conversation.fail(now, refusal.clone(), operation == Operation::Start);
            self.world.engine.invalidate();
            let message = format!("{container}: {}", refusal.message);
            self.record(Severity::Warning, name, refusal.reason.as_str(), message);
        } else if operation == Operation::Start {
            conversation.trouble.take_if(|trouble| trouble.refuses);
        }
    }
}
