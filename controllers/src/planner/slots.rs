//! The cap, and who has to go to keep it.

use berth_specs::Name;

use super::Planner;
use crate::{Action, Container, ContainerState, Conversation, StopReason};

pub(super) enum Slot<'a> {
    Free,
    /// Free once a container has stopped.
    Freeing,
    /// Free once this idle container is evicted.
    HeldBy(&'a Name, &'a Container),
}

impl<'a> Planner<'a> {
    /// Reserves a slot for `claimant`.
    pub(super) fn claim_slot(&mut self, claimant: &Name) -> Option<Slot<'a>> {
        if self.free > 0 {
            self.free -= 1;
            Some(Slot::Free)
        } else if self.free + self.freeing > 0 {
            self.freeing -= 1;
            Some(Slot::Freeing)
        } else if self.free + self.freeing == 0 {
            let (owner, victim) = self.victim(Some(claimant))?;
            self.victims.insert(&victim.name, false);
            Some(Slot::HeldBy(owner, victim))
        } else {
            None
        }
    }

    pub(super) fn shrink_to_cap(&mut self) {
        while self.free + self.freeing < 0
            && let Some((owner, victim)) = self.victim(None)
        {
            self.stop(owner, victim, StopReason::OverCap);
            self.freeing += 1;
        }
    }

    /// The idle container that will be missed least.
    fn victim(&self, claimant: Option<&Name>) -> Option<(&'a Name, &'a Container)> {
        let evictable = |&(name, conversation, container): &(&Name, &Conversation, &Container)| {
            let outdated = conversation.is_outdated(container);
            self.is_idle(container)
                && self.can_operate(name, conversation)
                && (outdated || !self.served.contains(&(name, container.role)))
                // Nobody waits for a slot that they hold themselves, and a lowered cap outranks warmth.
                && (claimant.is_none_or(|claimant| claimant == name) || !self.is_kept_warm(name, conversation, container))
        };
        let cost = |&(name, conversation, container): &(&Name, &Conversation, &Container)| {
            let doomed = container.dismissed
                || (claimant == Some(name) && conversation.is_outdated(container));
            let has_leftovers = self.world.leftovers(container).processes > 0;
            (
                !doomed,
                self.is_kept_warm(name, conversation, container),
                has_leftovers,
                self.queued.contains(name),
                container.last_used,
            )
        };
        self.idle
            .get_or_init(|| {
                self.world
                    .containers()
                    .filter(|(.., it)| self.is_idle(it))
                    .collect()
            })
            .iter()
            .copied()
            .filter(evictable)
            .min_by_key(cost)
            .map(|(name, _, container)| (name, container))
    }

    pub(super) fn why_evict(
        &self,
        owner: &Name,
        victim: &Container,
        claimant: &Name,
    ) -> StopReason {
        let outdated = self
            .world
            .conversations
            .get(owner)
            .and_then(|it| outdated(it, victim));
        outdated
            .filter(|_| owner == claimant)
            .unwrap_or_else(|| StopReason::EvictedFor(claimant.clone()))
    }

    pub(super) fn is_idle(&self, container: &Container) -> bool {
        container.state == ContainerState::Up
            && !self.pinned.contains(&container.name)
            && !self.victims.contains_key(&container.name)
    }

    /// Warmth keeps one container of a conversation: the one that was used last, among the current ones.
    pub(super) fn is_kept_warm(
        &self,
        name: &Name,
        conversation: &Conversation,
        container: &Container,
    ) -> bool {
        let up = conversation
            .containers
            .iter()
            .filter(|it| it.state.holds_slot());
        let kept = || up.max_by_key(|it| (!conversation.is_outdated(it), it.last_used));
        self.warm.contains_key(name) && kept().is_some_and(|kept| kept.name == container.name)
    }

    pub(super) fn must_restart(&self, conversation: &Conversation, container: &Container) -> bool {
        !self.pinned.contains(&container.name)
            && conversation.is_crowded(self.world.leftovers(container))
    }

    pub(super) fn stop(&mut self, owner: &'a Name, container: &'a Container, reason: StopReason) {
        self.victims.insert(&container.name, true);
        self.operate(
            owner,
            Action::Stop(owner.clone(), container.name.clone(), reason),
        );
    }
}

/// What `container` differs in, if it is outdated.
pub(crate) fn outdated(conversation: &Conversation, container: &Container) -> Option<StopReason> {
    let blueprints = conversation
        .latest_blueprints()
        .filter(|_| conversation.is_outdated(container))?;
    let same_role = blueprints
        .iter()
        .find(|blueprint| blueprint.role == container.role);
    let fields = same_role.map_or("host-home access".into(), |it| {
        it.fingerprint.differences(&container.fingerprint)
    });
    Some(StopReason::Outdated(fields))
}
