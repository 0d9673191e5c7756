//! Leases that need no container: a run on the host, and a conversation's storage held still.

use berth_specs::*;

use super::{Planner, serve::Progress};
use crate::*;

pub fn not_an_admin() -> Refusal {
    Refusal::new(
        Reason::Forbidden,
        "only a current admin on Slack may run work in a sudo thread, or switch one",
    )
}

impl<'a> Planner<'a> {
    /// The sender is checked each time that the run might start, so a change to `admins` applies in the queue.
    pub(super) fn serve_host(&mut self, id: LeaseId, request: &Request) -> Progress {
        if request.claim.as_ref().and_then(|claim| self.world.policy.sudoer(claim)).is_none() {
            Progress::Refused(not_an_admin())
        } else if self.permits == Some(0) {
            Progress::Waiting(super::serve::PERMIT)
        } else {
            self.act(Action::Permit(id));
            Progress::Moving
        }
    }

    /// Waits for a moment at which nothing works in the conversation. Work that comes later waits in turn.
    pub(super) fn serve_exclusive(&mut self, id: LeaseId, name: &'a Name) -> Progress {
        let is_still = |container: &Container| {
            let is_settled = matches!(
                container.state,
                ContainerState::Up | ContainerState::Stopped | ContainerState::Gone
            );
            is_settled && !self.pinned.contains(&container.name)
        };
        let is_quiet = |it: &Conversation| self.can_operate(name, it) && it.containers.iter().all(is_still);
        if self.world.conversations.get(name).is_none_or(is_quiet) && self.held_still.insert(name) {
            self.act(Action::Permit(id));
            Progress::Moving
        } else {
            Progress::Waiting("its work to end")
        }
    }
}
