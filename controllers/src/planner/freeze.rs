//! Keeps a conversation's processes stopped for as long as its files must not change.

use std::collections::BTreeSet;

use super::Planner;
use crate::{Action, ContainerName, Freeze};

impl Planner<'_> {
    /// This needs no engine, since supervisors do it.
    pub(super) fn freeze_and_thaw(&mut self) {
        let world = self.world;
        let mut wanted = BTreeSet::<&ContainerName>::new();
        for name in self.paused.iter().chain(&self.suspects) {
            wanted.extend(world.connected(name));
        }
        for container in &wanted {
            if !world.freezes.contains_key(container) {
                self.act(Action::Freeze((*container).clone()));
            }
        }
        for (container, freeze) in &world.freezes {
            // A thaw must not overtake the request that it undoes.
            let is_answered = matches!(freeze, Freeze::Confirmed | Freeze::Unconfirmed);
            if is_answered && !wanted.contains(container) {
                self.act(Action::Thaw(container.clone()));
            }
        }
    }
}
