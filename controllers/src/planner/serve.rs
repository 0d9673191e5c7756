//! Gives containers and run permits to those who ask, in order.

use std::{collections::HashSet, sync::Arc, time::Duration};

use berth_specs::{Name, Reason, Refusal, Role, Settings, Span, State, Timestamp};

use super::{Planner, facts::Facts, slots::Slot};
use crate::{
    Action, Blueprint, Container, ContainerState, Conversation, Hold, Lease, LeaseId, Request,
    Stage, StartReason, roles,
};

/// Someone's need for a running container.
struct Demand<'a> {
    name: &'a Name,
    conversation: &'a Conversation,
    settings: &'a Settings,
    role: Role,
    /// `None` for a conversation that is kept warm, or whose container is being replaced.
    lease: Option<(LeaseId, &'a Lease)>,
    reason: StartReason,
}

pub(super) enum Progress {
    /// It has what it needs, or will have without waiting for other work.
    Moving,
    Waiting(Wait),
    Refused(Refusal),
}

/// What work waits for.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    Slot,
    Permit,
    Storage,
    Restart,
    CrashLoop,
    Supervisor,
    Drain,
}

impl Wait {
    fn refusal(self, waited: Duration) -> Refusal {
        let what = match self {
            Self::Slot => "a slot",
            Self::Permit => "a run permit",
            Self::Storage => "its files to be copied",
            Self::Restart => "its container to restart",
            Self::CrashLoop => "its container to stop dying",
            Self::Supervisor => "its container to answer",
            Self::Drain => "its standard container to drain",
        };
        let remedy = match self {
            Self::Slot => "Try again later, or raise maxRunning or waitTimeout in the Runtime",
            Self::Permit => {
                "Try again later, or raise maxConcurrentRuns or waitTimeout in the Runtime"
            }
            _ => "Try again later",
        };
        Refusal::new(
            Reason::NoCapacity,
            format!("waited {} for {what}", Span(waited)),
        )
        .remedy(remedy)
    }
}

impl<'a> Planner<'a> {
    pub(super) fn serve_all(&mut self) {
        let queue = self.world.queue();
        let wanted: HashSet<&Name> = queue
            .iter()
            .map(|(_, lease)| &lease.request.conversation)
            .collect();
        let (placed, rest) =
            queue.split_at(queue.partition_point(|(_, lease)| lease.stage == Stage::Placed));

        placed
            .iter()
            .for_each(|&(id, lease)| self.serve_lease(id, lease, &wanted));
        // A warm conversation has had its turn, so it gets its slot back ahead of the queue.
        for (name, conversation) in &self.world.conversations {
            self.keep_warm(name, conversation, &wanted);
        }
        rest.iter()
            .for_each(|&(id, lease)| self.serve_lease(id, lease, &wanted));
        for (name, conversation) in &self.world.conversations {
            self.replace(name, conversation, &wanted);
        }
    }

    pub(super) fn serve_without_engine(&mut self) {
        for (id, lease) in self
            .world
            .queue()
            .into_iter()
            .filter(|(_, it)| !it.request.hold.needs_engine())
        {
            self.serve_lease(id, lease, &HashSet::new());
        }
    }

    fn serve_lease(&mut self, id: LeaseId, lease: &'a Lease, wanted: &HashSet<&Name>) {
        let Request {
            conversation: name,
            hold,
            claim,
            wait,
            ..
        } = &lease.request;
        if hold.is_for_storage() {
            return self.serve_storage(id, lease);
        }
        let conversation = self.world.conversations.get(name);
        let progress = match conversation.and_then(|it| Some((it, it.settings.as_deref()?))) {
            None => Progress::Refused(Refusal::new(
                Reason::NotFound,
                format!("there is no conversation {name}"),
            )),
            Some((
                _,
                Settings {
                    state: State::Stopped,
                    ..
                },
            )) => Progress::Refused(stopped()),
            Some(_) if *hold == Hold::Host => self.serve_host(id, &lease.request),
            Some((conversation, settings)) => {
                let (role, reason) = (
                    self.world.role(settings, claim.as_ref()),
                    StartReason::Work(lease.request.name.clone()),
                );
                self.serve(
                    &Demand {
                        name,
                        conversation,
                        settings,
                        role,
                        lease: Some((id, lease)),
                        reason,
                    },
                    wanted,
                )
            }
        };
        let wait = wait.unwrap_or(self.world.policy.wait_timeout.0);
        match progress {
            Progress::Moving if hold.takes_permit() => {
                self.permits = self.permits.map(|left| left.saturating_sub(1))
            }
            Progress::Moving => {}
            Progress::Waiting(what) if self.is_due(lease.arrived + wait) => {
                self.act(Action::Refuse(id, what.refusal(wait)));
            }
            Progress::Waiting(_) => self.plan.waiting.push(id),
            Progress::Refused(refusal) => self.act(Action::Refuse(id, refusal)),
        }
    }

    fn keep_warm(
        &mut self,
        name: &'a Name,
        conversation: &'a Conversation,
        wanted: &HashSet<&Name>,
    ) {
        let (Some(&claim), Some(settings)) =
            (self.warm.get(name), conversation.settings.as_deref())
        else {
            return;
        };
        let is_warm = |container: &Container| {
            container.state.holds_slot()
                && container.state != ContainerState::Stopping
                && !conversation.is_outdated(container)
        };
        if !conversation.containers.iter().any(is_warm)
            && !roles(settings)
                .iter()
                .any(|role| self.served.contains(&(name, *role)))
        {
            let role = self.world.role(settings, claim);
            self.serve(
                &Demand {
                    name,
                    conversation,
                    settings,
                    role,
                    lease: None,
                    reason: StartReason::KeptWarm,
                },
                wanted,
            );
        }
    }

    fn replace(&mut self, name: &'a Name, conversation: &'a Conversation, wanted: &HashSet<&Name>) {
        let Some((role, _)) = conversation
            .successor
            .filter(|_| self.can_operate(name, conversation))
        else {
            return;
        };
        let settings = conversation
            .settings
            .as_deref()
            .filter(|it| it.state != State::Stopped && roles(it).contains(&role));
        let progress = settings.filter(|_| self.free > 0).map(|settings| {
            self.serve(
                &Demand {
                    name,
                    conversation,
                    settings,
                    role,
                    lease: None,
                    reason: StartReason::Replacement,
                },
                wanted,
            )
        });
        let has_one = |it: &Container| {
            it.role == role && it.state.holds_slot() && !conversation.is_outdated(it)
        };
        if !matches!(progress, Some(Progress::Moving))
            || conversation.containers.iter().any(has_one)
        {
            self.act(Action::DropSuccessor(name.clone()));
        }
    }

    fn serve(&mut self, demand: &Demand<'a>, wanted: &HashSet<&Name>) -> Progress {
        let &Demand {
            name,
            conversation,
            settings,
            role,
            lease,
            ..
        } = demand;
        if self.is_held_for_storage(name) {
            return Progress::Waiting(Wait::Storage);
        }
        let since = lease.map_or(Timestamp::EPOCH, |(_, lease)| lease.arrived);
        let fresh = match self.facts(conversation, settings, since) {
            Facts::Refused(refusal) => return Progress::Refused(refusal.clone()),
            Facts::Known(blueprints, at) if self.is_fresh(at) => {
                blueprints.iter().find(|it| it.role == role)
            }
            Facts::Known(..) => None,
            Facts::Unknown => {
                self.renew(name, conversation, settings);
                None
            }
        };
        if self.permits == Some(0)
            && lease.is_some_and(|(_, lease)| lease.request.hold == Hold::Run)
        {
            return Progress::Waiting(Wait::Permit);
        }
        let progress = self.provide(demand, fresh, wanted);
        if matches!(progress, Progress::Moving) {
            self.served.insert((name, role));
            if fresh.is_none() {
                self.renew(name, conversation, settings);
            }
        }
        progress
    }

    /// Admits the demand, or finds it a slot. Without a `fresh` blueprint, it only reserves.
    fn provide(
        &mut self,
        demand: &Demand<'a>,
        fresh: Option<&Arc<Blueprint>>,
        wanted: &HashSet<&Name>,
    ) -> Progress {
        let &Demand {
            name,
            conversation,
            role,
            lease,
            ..
        } = demand;
        let current = |it: &&Container| {
            it.role == role && !conversation.is_outdated(it) && it.state.holds_slot()
        };
        match conversation
            .containers
            .iter()
            .find(current)
            .map(|container| (container, container.state))
        {
            Some((container, ContainerState::Up))
                if self.victims.get(&container.name) != Some(&true) =>
            {
                if container.dismissed || self.must_restart(conversation, container) {
                    return Progress::Waiting(Wait::Restart);
                }
                if let Some(((id, _), blueprint)) = lease.zip(fresh) {
                    self.pinned.insert(&container.name);
                    self.act(Action::Admit(id, blueprint.clone()));
                }
                return Progress::Moving;
            }
            Some((_, ContainerState::Starting)) => return Progress::Moving,
            _ => {}
        }
        if let Some(trouble) = &conversation.trouble {
            let backing_off = !self.is_due(trouble.retry_at);
            if trouble.refuses
                && (backing_off || lease.is_some_and(|(_, lease)| lease.arrived <= trouble.at))
            {
                // The spec may have been mended since, which only a fresh blueprint can show.
                return fresh.map_or(Progress::Moving, |_| {
                    Progress::Refused(trouble.refusal.clone())
                });
            } else if backing_off {
                return Progress::Waiting(Wait::CrashLoop);
            }
        }
        let is_settling =
            |it: &Container| !matches!(it.state, ContainerState::Up | ContainerState::Stopping);
        if conversation
            .containers
            .iter()
            .filter(current)
            .any(is_settling)
        {
            return Progress::Waiting(Wait::Supervisor);
        }
        if self.served.contains(&(name, role)) {
            return Progress::Moving;
        }
        // What a member left running could tamper with the workspace under an admin's turn.
        if role == Role::Admin
            && conversation
                .containers
                .iter()
                .any(|it| it.role == Role::Standard && it.state.holds_slot())
        {
            return Progress::Waiting(Wait::Drain);
        }
        let Some(slot) = self.claim_slot(name, wanted) else {
            return Progress::Waiting(Wait::Slot);
        };
        let Some(blueprint) = fresh else {
            return Progress::Moving;
        };
        match slot {
            Slot::Free if self.can_operate(name, conversation) => {
                self.operate(
                    name,
                    Action::Start(blueprint.clone(), demand.reason.clone()),
                );
            }
            Slot::Free | Slot::Freeing => {}
            Slot::HeldBy(owner, victim) => {
                self.stop(owner, victim, self.why_evict(owner, victim, name))
            }
        }
        if let Some((id, _)) = lease.filter(|(_, lease)| lease.stage == Stage::Queued) {
            self.act(Action::Place(id));
        }
        Progress::Moving
    }
}

pub(crate) fn stopped() -> Refusal {
    Refusal::new(Reason::Stopped, "the conversation's state is Stopped")
        .remedy("Set its state to OnDemand")
}
