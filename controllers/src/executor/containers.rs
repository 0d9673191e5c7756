//! The calls that change a container.

use std::sync::Arc;

use berth_specs::{Name, Refusal, Severity, Timestamp};
use tokio::time::Instant;

use super::{
    Executor,
    outcomes::{Operation, Outcome},
};
use crate::{
    Blueprint, Container, ContainerName, ContainerState, Engine, Freeze, Halted, Measure,
    StartReason, StopReason, Store,
};

impl<E: Engine, S: Store> Executor<E, S> {
    pub(super) fn start(
        &mut self,
        blueprint: Arc<Blueprint>,
        reason: &StartReason,
        now: Timestamp,
    ) {
        let name = blueprint.settings.name.clone();
        let container = blueprint.name.clone();
        let message = format!("starting {container}: {reason}");
        self.record(Severity::Normal, &name, "Started", message);

        let conversation = self.activate(&name);
        let last_used = match conversation.successor.take() {
            Some((_, inherited)) if *reason == StartReason::Replacement => inherited,
            _ => now,
        };
        conversation.containers.retain(|it| it.name != container);
        conversation.containers.push(Container {
            name: container.clone(),
            role: blueprint.role,
            fingerprint: blueprint.fingerprint.clone(),
            state: ContainerState::Starting,
            last_used,
            dismissed: false,
        });

        let (engine, store) = (self.engine.clone(), self.store.clone());
        let began = Instant::now();
        self.operate(name, container, Operation::Start, async move {
            engine.start(&blueprint).await?;
            store.measure(Measure::Woke(began.elapsed()));
            Ok(None)
        });
    }

    pub(super) fn stop(&mut self, name: Name, container: ContainerName, reason: &StopReason) {
        let mut message = format!("stopping {container}: {reason}");
        if let Some(leftovers) = self.world.supervisors.get(&container)
            && leftovers.processes > 0
        {
            let count = leftovers.processes;
            message = format!("{message}; this ends {count} process(es) that runs left behind");
        }
        self.record(Severity::Normal, &name, reason.word(), message);
        if matches!(reason, StopReason::EvictedFor(_) | StopReason::OverCap) {
            self.store.measure(Measure::Evicted);
        }

        let conversation = self.activate(&name);
        if let Some(stopping) = conversation.container_mut(&container) {
            stopping.state = ContainerState::Stopping;
            let successor = (stopping.role, stopping.last_used);
            conversation.successor = reason.wants_successor().then_some(successor);
        }

        let engine = self.engine.clone();
        self.operate(name, container.clone(), Operation::Stop, async move {
            match engine.stop(&container).await? {
                Halted::Kept => Ok(Some(ContainerState::Stopped)),
                Halted::Removed => Ok(Some(ContainerState::Gone)),
            }
        });
    }

    pub(super) fn unpause(&mut self, name: Name, container: ContainerName) {
        let message = format!("unpausing {container}: it was paused from outside");
        self.record(Severity::Warning, &name, "Unpaused", message);
        let engine = self.engine.clone();
        self.operate(name, container.clone(), Operation::Unpause, async move {
            engine.unpause(&container).await?;
            Ok(None)
        });
    }

    pub(super) fn remove(&mut self, name: Name, container: ContainerName, why: &str) {
        let message = format!("removing {container}: {why}");
        self.record(Severity::Normal, &name, "Removed", message);
        let engine = self.engine.clone();
        self.operate(name, container.clone(), Operation::Remove, async move {
            engine.remove(&container).await?;
            Ok(Some(ContainerState::Gone))
        });
    }

    pub(super) fn freeze(&mut self, container: ContainerName) {
        self.world.freezes.insert(container.clone(), Freeze::Asked);
        let engine = self.engine.clone();
        self.calls.spawn(async move {
            let is_confirmed = engine.freeze(&container).await;
            Outcome::Froze(container, is_confirmed)
        });
    }

    pub(super) fn thaw(&mut self, container: &ContainerName) {
        self.world.freezes.remove(container);
        self.engine.thaw(container);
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
}
