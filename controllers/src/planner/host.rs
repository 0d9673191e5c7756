//! A sudo thread's runs, which need no container.

use berth_specs::{Reason, Refusal};

use super::{
    Planner,
    wait::{Progress, Wait},
};
use crate::{Action, LeaseId, Request};

pub fn not_an_admin() -> Refusal {
    Refusal::new(
        Reason::Forbidden,
        "only a current admin on Slack may run work in a sudo thread, or switch one",
    )
}

impl Planner<'_> {
    /// The sender is checked each time that the run might start, so a change to `admins` applies in the queue.
    pub(super) fn serve_host(&mut self, id: LeaseId, request: &Request) -> Progress {
        if request
            .claim
            .as_ref()
            .and_then(|claim| self.world.policy.sudoer(claim))
            .is_none()
        {
            Progress::Refused(not_an_admin())
        } else if self.permits == Some(0) {
            Progress::Waiting(Wait::Permit)
        } else {
            self.act(Action::Permit(id));
            Progress::Moving
        }
    }
}
