//! Meets one need for a container: with one that is up, or by starting one in a slot.

use std::sync::Arc;

use berth_specs::{Name, Refusal, Role, Settings, Timestamp};

use super::{
    Planner,
    facts::Facts,
    slots::Slot,
    wait::{Progress, Wait},
};
use crate::{
    Action, Blueprint, Container, ContainerState, Conversation, Hold, Lease, LeaseId, Stage,
    StartReason,
};

/// How much of `limits.pids` is set aside for each run.
const PROCESSES_FOR_A_RUN: usize = 4;

/// Someone's need for a running container.
pub(super) struct Demand<'a> {
    pub name: &'a Name,
    pub conversation: &'a Conversation,
    pub settings: &'a Settings,
    pub role: Role,
    /// `None` for a conversation that is kept warm, or whose container is being replaced.
    pub lease: Option<(LeaseId, &'a Lease)>,
    pub reason: StartReason,
}

/// The blueprint, if it is recent enough to act on. Without one, the demand only reserves its share.
type Fresh<'a> = Option<&'a Arc<Blueprint>>;

impl<'a> Planner<'a> {
    pub(super) fn provide(&mut self, demand: &Demand<'a>) -> Progress {
        if self.is_held_for_storage(demand.name) {
            return Progress::Waiting(Wait::Storage);
        }
        let fresh = match self.fresh_blueprint(demand) {
            Ok(fresh) => fresh,
            Err(refusal) => return Progress::Refused(refusal.clone()),
        };
        if let Some((_, lease)) = demand.lease
            && lease.request.hold == Hold::Run
        {
            if self.permits == Some(0) {
                return Progress::Waiting(Wait::Permit);
            }
            if self.has_too_many_runs(demand) {
                return Progress::Waiting(Wait::Processes);
            }
        }
        let progress = self.find_container(demand, fresh);
        if matches!(progress, Progress::Moving) {
            self.served.insert((demand.name, demand.role));
            if fresh.is_none() {
                self.renew(demand.name, demand.conversation, demand.settings);
            }
        }
        progress
    }

    /// One more run could fail to start, or make another fail, for lack of processes.
    fn has_too_many_runs(&self, demand: &Demand) -> bool {
        let runs = self.runs.get(demand.name).copied().unwrap_or(0);
        let limit = demand.settings.limits.pids;
        runs > 0 && limit.is_some_and(|limit| (runs + 1) * PROCESSES_FOR_A_RUN > limit.0 as usize)
    }

    fn fresh_blueprint(&mut self, demand: &Demand<'a>) -> Result<Fresh<'a>, &'a Refusal> {
        let since = match demand.lease {
            Some((_, lease)) => lease.arrived,
            None => Timestamp::EPOCH,
        };
        match self.facts(demand.conversation, demand.settings, since) {
            Facts::Refused(refusal) => Err(refusal),
            Facts::Known(blueprints, at) if self.is_fresh(at) => {
                Ok(blueprints.iter().find(|it| it.role == demand.role))
            }
            Facts::Known(..) => Ok(None),
            Facts::Unknown => {
                self.renew(demand.name, demand.conversation, demand.settings);
                Ok(None)
            }
        }
    }

    fn find_container(&mut self, demand: &Demand<'a>, fresh: Fresh<'a>) -> Progress {
        let conversation = demand.conversation;
        if let Some(container) = conversation.current_containers(demand.role).next() {
            let is_being_stopped = self.victims.get(&container.name) == Some(&true);
            if container.state == ContainerState::Up && !is_being_stopped {
                return self.admit_to(container, demand, fresh);
            }
            if container.state == ContainerState::Starting {
                return Progress::Moving;
            }
        }
        if let Some(progress) = self.back_off(demand, fresh) {
            return progress;
        }
        let is_unsettled =
            |it: &Container| !matches!(it.state, ContainerState::Up | ContainerState::Stopping);
        if conversation
            .current_containers(demand.role)
            .any(is_unsettled)
        {
            return Progress::Waiting(Wait::Supervisor);
        }
        if self.served.contains(&(demand.name, demand.role)) {
            return Progress::Moving;
        }
        // What a member left running could tamper with the workspace under an admin's turn.
        let is_standard = |it: &Container| it.role == Role::Standard && it.state.holds_slot();
        if demand.role == Role::Admin && conversation.containers.iter().any(is_standard) {
            return Progress::Waiting(Wait::Drain);
        }
        self.start_in_a_slot(demand, fresh)
    }

    fn admit_to(
        &mut self,
        container: &'a Container,
        demand: &Demand<'a>,
        fresh: Fresh<'a>,
    ) -> Progress {
        if container.dismissed || self.must_restart(demand.conversation, container) {
            return Progress::Waiting(Wait::Restart);
        }
        if let (Some((id, _)), Some(blueprint)) = (demand.lease, fresh) {
            self.pinned.insert(&container.name);
            self.act(Action::Admit(id, blueprint.clone()));
        }
        Progress::Moving
    }

    /// What becomes of the demand after a failed start or a death. `None` if a new start may be tried.
    fn back_off(&mut self, demand: &Demand<'a>, fresh: Fresh<'a>) -> Option<Progress> {
        let trouble = demand.conversation.trouble.as_ref()?;
        let is_backing_off = !self.is_due(trouble.retry_at);
        let was_tried = demand
            .lease
            .is_some_and(|(_, lease)| lease.arrived <= trouble.at);
        if trouble.refuses && (is_backing_off || was_tried) {
            // The spec may have been mended since, which only a fresh blueprint can show.
            return Some(match fresh {
                Some(_) => Progress::Refused(trouble.refusal.clone()),
                None => Progress::Moving,
            });
        }
        is_backing_off.then_some(Progress::Waiting(Wait::CrashLoop))
    }

    fn start_in_a_slot(&mut self, demand: &Demand<'a>, fresh: Fresh<'a>) -> Progress {
        let name = demand.name;
        let Some(slot) = self.claim_slot(name) else {
            return Progress::Waiting(Wait::Slot);
        };
        let Some(blueprint) = fresh else {
            return Progress::Moving;
        };
        match slot {
            Slot::Free if self.can_operate(name, demand.conversation) => {
                let start = Action::Start(blueprint.clone(), demand.reason.clone());
                self.operate(name, start);
            }
            Slot::Free | Slot::Freeing => {}
            Slot::HeldBy(owner, victim) => {
                self.stop(owner, victim, self.why_evict(owner, victim, name));
            }
        }
        if let Some((id, lease)) = demand.lease
            && lease.stage == Stage::Queued
        {
            self.act(Action::Place(id));
        }
        Progress::Moving
    }
}
