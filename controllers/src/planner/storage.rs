//! Leases that Berth takes to copy, replace or remove a conversation's files.

use std::time::Duration;

use berth_specs::{Name, Reason, Refusal};

use super::Planner;
use crate::{
    Action, Container, ContainerState, Conversation, Freeze, Hold, Lease, LeaseId, Stage,
    StopReason,
};

/// How long a pause waits for a container that is stopping, or whose supervisor is not connected.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(20);

fn has_work(name: &Name) -> Refusal {
    Refusal::new(Reason::Busy, format!("{name} has work"))
        .remedy(format!("Wait for it, or run: berth stop {name} --force"))
}

/// Whether it is known that the container has stopped, or what runs in it.
fn is_settled(container: &Container) -> bool {
    matches!(
        container.state,
        ContainerState::Up | ContainerState::Stopped | ContainerState::Gone
    )
}

impl<'a> Planner<'a> {
    pub(super) fn serve_storage(&mut self, id: LeaseId, lease: &'a Lease) {
        let name = &lease.request.conversation;
        let Some(conversation) = self.world.conversations.get(name) else {
            return;
        };
        let wait = lease
            .request
            .wait
            .unwrap_or(self.world.policy.wait_timeout.0);
        match lease.request.hold {
            Hold::Pause => self.pause(id, lease, conversation, wait),
            Hold::Exclusive => self.vacate(id, lease, conversation, wait),
            _ => self.prune(id, lease, conversation),
        }
    }

    fn has_live_work(&self, conversation: &Conversation) -> bool {
        conversation
            .containers
            .iter()
            .any(|container| self.pinned.contains(&container.name))
    }

    fn pause(
        &mut self,
        id: LeaseId,
        lease: &'a Lease,
        conversation: &Conversation,
        wait: Duration,
    ) {
        let name = &lease.request.conversation;
        if lease.stage == Stage::Placed {
            return self.grant_once_frozen(id, name);
        }
        // Before the first listing, a container may be up that nobody has heard of.
        if self.world.engine.latest().is_none() || self.is_held_for_storage(name) {
            return;
        }
        if self.has_live_work(conversation) && !self.is_due(lease.arrived + wait) {
            return;
        }
        // A container that is starting has no process yet, and gets none during the pause.
        let can_be_paused = |it: &Container| is_settled(it) || it.state == ContainerState::Starting;
        if conversation.containers.iter().all(can_be_paused) && !self.operating.contains(name) {
            self.paused.insert(name);
            self.act(Action::Place(id));
        } else if self.is_due(lease.arrived + wait + SETTLE_TIMEOUT) {
            self.act(Action::Refuse(
                id,
                Refusal::new(Reason::Busy, "its container does not answer"),
            ));
        }
    }

    fn grant_once_frozen(&mut self, id: LeaseId, name: &Name) {
        let world = self.world;
        let mut is_frozen = true;
        for container in world.connected(name) {
            match world.freezes.get(container) {
                Some(Freeze::Confirmed) => {}
                Some(Freeze::Unconfirmed) => {
                    let message = format!("{container} does not answer");
                    return self.act(Action::Refuse(id, Refusal::new(Reason::Busy, message)));
                }
                Some(Freeze::Asked | Freeze::Interrupted) | None => is_frozen = false,
            }
        }
        if is_frozen {
            self.act(Action::Permit(id));
        }
    }

    /// Waits for a moment at which nothing works in the conversation. From then on, later work waits in turn.
    fn vacate(
        &mut self,
        id: LeaseId,
        lease: &'a Lease,
        conversation: &'a Conversation,
        wait: Duration,
    ) {
        let name = &lease.request.conversation;
        let is_quiet =
            !self.has_live_work(conversation) && conversation.containers.iter().all(is_settled);
        if lease.stage == Stage::Queued {
            if is_quiet && !self.is_held_for_storage(name) {
                self.vacated.insert(name);
                self.act(Action::Place(id));
            } else if self.is_due(lease.arrived + wait) {
                self.act(Action::Refuse(id, has_work(name)));
            }
            return;
        }
        // Blueprints that are being made would make the folders again.
        if !self.is_free_for_storage(id, lease, conversation) || conversation.blueprints.is_asking()
        {
            return;
        }
        match conversation.containers.first() {
            None => self.act(Action::Permit(id)),
            Some(container) if !is_quiet => {
                if self.is_due(lease.arrived + wait + SETTLE_TIMEOUT) {
                    let message = format!("{} does not answer", container.name);
                    self.act(Action::Refuse(
                        id,
                        Refusal::new(Reason::Busy, message).remedy("Try again"),
                    ));
                }
            }
            Some(container) if container.state == ContainerState::Up => {
                self.stop(
                    name,
                    container,
                    StopReason::Vacated(lease.request.name.clone()),
                );
            }
            Some(container) => {
                let why = "its files are to be replaced or removed";
                self.operate(
                    name,
                    Action::Remove(name.clone(), container.name.clone(), why),
                );
            }
        }
    }

    fn prune(&mut self, id: LeaseId, lease: &'a Lease, conversation: &Conversation) {
        let name = &lease.request.conversation;
        if !self.is_free_for_storage(id, lease, conversation) {
            return;
        }
        let is_needless =
            |it: &&Container| it.state == ContainerState::Stopped && conversation.is_outdated(it);
        match conversation.containers.iter().find(is_needless) {
            Some(container) => {
                self.operate(
                    name,
                    Action::Remove(name.clone(), container.name.clone(), "it is outdated"),
                );
            }
            None => self.act(Action::Permit(id)),
        }
    }

    /// Whether an engine call can be made for the lease now. If one has failed since it came, it is refused.
    fn is_free_for_storage(
        &mut self,
        id: LeaseId,
        lease: &Lease,
        conversation: &Conversation,
    ) -> bool {
        if !self.can_operate(&lease.request.conversation, conversation) {
            return false;
        }
        let failure = conversation.trouble.as_ref().filter(|it| {
            it.at > lease.arrived && !it.refuses && it.refusal.reason != Reason::CrashLoop
        });
        if let Some(trouble) = failure.filter(|_| !conversation.containers.is_empty()) {
            self.act(Action::Refuse(id, trouble.refusal.clone()));
            return false;
        }
        true
    }
}
