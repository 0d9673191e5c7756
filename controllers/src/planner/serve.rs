//! Goes through those who need a container or a run permit, in order.

use berth_specs::{Name, Reason, Refusal, Role, State};

use super::{Planner, provide::Demand, wait::Progress};
use crate::{
    Action, Container, ContainerState, Conversation, Hold, Lease, LeaseId, Stage, StartReason,
    roles,
};

/// How much work may wait. More is refused at once.
const MAX_QUEUE: usize = 4096;

pub(crate) fn stopped() -> Refusal {
    Refusal::new(Reason::Stopped, "the conversation's state is Stopped")
        .remedy("Set its state to OnDemand")
}

impl<'a> Planner<'a> {
    pub(super) fn serve_all(&mut self) {
        let world = self.world;
        let queue = world.queue(self.now);
        let placed = queue.partition_point(|(_, lease)| lease.stage == Stage::Placed);
        for &(id, lease) in &queue[..placed] {
            self.serve_lease(id, lease);
        }
        // A warm conversation has had its turn, so it gets its slot back ahead of the queue.
        for (name, conversation) in &world.conversations {
            self.keep_warm(name, conversation);
        }
        for &(id, lease) in &queue[placed..] {
            self.serve_lease(id, lease);
        }
        for (name, conversation) in &world.conversations {
            self.replace(name, conversation);
        }
    }

    pub(super) fn serve_without_engine(&mut self) {
        for (id, lease) in self.world.queue(self.now) {
            if !lease.request.hold.needs_engine() {
                self.serve_lease(id, lease);
            }
        }
    }

    /// Only a plan with nothing else to do says who has to wait. So a warm turn gets through however long the
    /// queue is.
    pub(super) fn trim_queue(&mut self) {
        if !self.plan.actions.is_empty() || self.plan.waiting.len() <= MAX_QUEUE {
            return;
        }
        let message = format!("{MAX_QUEUE} requests are already waiting");
        let refusal = Refusal::new(Reason::NoCapacity, message).remedy("Try again later");
        for id in self
            .world
            .left_without_a_place(&self.plan.waiting, MAX_QUEUE)
        {
            self.act(Action::Refuse(id, refusal.clone()));
        }
    }

    fn serve_lease(&mut self, id: LeaseId, lease: &'a Lease) {
        let request = &lease.request;
        if request.hold.is_for_storage() {
            return self.serve_storage(id, lease);
        }
        match self.advance(id, lease) {
            Progress::Moving => {
                if request.hold.takes_permit() {
                    self.permits = self.permits.map(|left| left.saturating_sub(1));
                    *self.runs.entry(&request.conversation).or_default() += 1;
                }
            }
            Progress::Waiting(what) => {
                let timeout = request.wait.unwrap_or(self.world.policy.wait_timeout.0);
                if self.is_due(lease.arrived + timeout) {
                    self.act(Action::Refuse(id, what.refusal(timeout)));
                } else {
                    self.plan.waiting.push(id);
                }
            }
            Progress::Refused(refusal) => self.act(Action::Refuse(id, refusal)),
        }
    }

    /// Takes the next step towards granting a lease for work.
    fn advance(&mut self, id: LeaseId, lease: &'a Lease) -> Progress {
        let request = &lease.request;
        let name = &request.conversation;
        let Some((conversation, settings)) = self.world.declared(name) else {
            let message = format!("there is no conversation {name}");
            return Progress::Refused(Refusal::new(Reason::NotFound, message));
        };
        if settings.state == State::Stopped {
            return Progress::Refused(stopped());
        }
        if request.hold == Hold::Host {
            return self.serve_host(id, request);
        }
        self.provide(&Demand {
            name,
            conversation,
            settings,
            role: self.world.role(settings, request.claim.as_ref()),
            lease: Some((id, lease)),
            reason: StartReason::Work(request.name.clone()),
        })
    }

    fn keep_warm(&mut self, name: &'a Name, conversation: &'a Conversation) {
        let (Some(&claim), Some(settings)) = (self.warm.get(name), &conversation.settings) else {
            return;
        };
        let is_warm =
            |it: &Container| conversation.is_current(it) && it.state != ContainerState::Stopping;
        let is_served = |role: &Role| self.served.contains(&(name, *role));
        if conversation.containers.iter().any(is_warm) || roles(settings).iter().any(is_served) {
            return;
        }
        self.provide(&Demand {
            name,
            conversation,
            settings,
            role: self.world.role(settings, claim),
            lease: None,
            reason: StartReason::KeptWarm,
        });
    }

    /// Starts the successor of a container that was stopped only to be replaced, or gives that up.
    fn replace(&mut self, name: &'a Name, conversation: &'a Conversation) {
        let Some((role, _)) = conversation.successor else {
            return;
        };
        if !self.can_operate(name, conversation) {
            return;
        }
        let is_under_way = self.start_successor(name, conversation, role);
        let exists = conversation.current_containers(role).next().is_some();
        if exists || !is_under_way {
            self.act(Action::DropSuccessor(name.clone()));
        }
    }

    /// Says whether it is under way. A successor takes only a slot that is free.
    fn start_successor(
        &mut self,
        name: &'a Name,
        conversation: &'a Conversation,
        role: Role,
    ) -> bool {
        let Some(settings) = &conversation.settings else {
            return false;
        };
        if settings.state == State::Stopped || !roles(settings).contains(&role) || self.free <= 0 {
            return false;
        }
        let progress = self.provide(&Demand {
            name,
            conversation,
            settings,
            role,
            lease: None,
            reason: StartReason::Replacement,
        });
        matches!(progress, Progress::Moving)
    }
}
