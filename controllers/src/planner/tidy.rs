//! Looks after the containers that nobody is waiting for: stops, heals and removes them.

use berth_specs::{Name, State, Timestamp};

use super::{Planner, facts::Facts, slots::outdated};
use crate::{Action, Container, ContainerState, Conversation, KEEP_STOPPED, StopReason, roles};

impl<'a> Planner<'a> {
    pub(super) fn tidy_all(&mut self) {
        let world = self.world;
        for (image, _) in world
            .images
            .iter()
            .filter(|(_, probe)| probe.valid().is_none())
        {
            self.resolve(image);
        }
        for (name, conversation) in &world.conversations {
            let confirmed = self.confirm(name, conversation);
            for container in &conversation.containers {
                self.tidy(name, conversation, container, confirmed);
            }
        }
        self.trim_stopped();
    }

    /// Whether the conversation's blueprints are known to be in order. Nothing is replaced before then.
    fn confirm(&mut self, name: &'a Name, conversation: &'a Conversation) -> bool {
        let Some(settings) = conversation.settings.as_deref() else {
            return false;
        };
        // Designing makes the conversation's folders, which a backup must not bring about, nor a purge meet.
        if self.is_held_for_storage(name)
            || (conversation.containers.is_empty() && self.wanted_for_storage.contains(name))
        {
            return false;
        }
        match self.facts(conversation, settings, Timestamp::EPOCH) {
            Facts::Known(..) => true,
            Facts::Refused(_) => false,
            Facts::Unknown => {
                self.renew(name, conversation, settings);
                false
            }
        }
    }

    fn tidy(
        &mut self,
        name: &'a Name,
        conversation: &'a Conversation,
        container: &'a Container,
        confirmed: bool,
    ) {
        let backing_off = conversation
            .trouble
            .as_ref()
            .is_some_and(|trouble| !self.is_due(trouble.retry_at));
        if backing_off
            || !self.can_operate(name, conversation)
            || self.pinned.contains(&container.name) && container.state != ContainerState::Paused
        {
            return;
        }
        let remove = |why| Action::Remove(name.clone(), container.name.clone(), why);
        let is_current =
            |it: &Container| it.state == ContainerState::Up && !conversation.is_outdated(it);
        let is_replaced = || {
            confirmed
                && conversation.is_outdated(container)
                && conversation.containers.iter().any(is_current)
        };
        match container.state {
            ContainerState::Up => {
                if let Some(reason) = self.why_stop(name, conversation, container, confirmed) {
                    self.stop(name, container, reason);
                }
            }
            ContainerState::Silent(until) if self.is_due(until) => {
                self.stop(name, container, StopReason::Unresponsive)
            }
            ContainerState::Unknown if container.dismissed && !conversation.newer_than_listing => {
                self.stop(name, container, StopReason::Dismissed);
            }
            ContainerState::Paused => {
                self.operate(name, Action::Unpause(name.clone(), container.name.clone()))
            }
            ContainerState::Gone => self.operate(name, remove("the engine no longer has it")),
            ContainerState::Stopped if conversation.settings.is_none() => {
                self.operate(name, remove("the conversation is deleted"))
            }
            ContainerState::Stopped if is_replaced() => {
                self.operate(name, remove("it has been replaced"))
            }
            _ => {}
        }
    }

    fn why_stop(
        &mut self,
        name: &'a Name,
        conversation: &Conversation,
        container: &Container,
        confirmed: bool,
    ) -> Option<StopReason> {
        let Some(settings) = &conversation.settings else {
            return Some(StopReason::Deleted);
        };
        let wanted =
            self.served.contains(&(name, container.role)) && !conversation.is_outdated(container);
        let deadline = conversation
            .idle_deadline(container)
            .filter(|_| !wanted && !self.is_kept_warm(name, conversation, container));
        // The host home is not left mounted for want of an image to replace it with.
        let revoked = !roles(settings).contains(&container.role);
        if settings.state == State::Stopped {
            Some(StopReason::StateStopped)
        } else if container.dismissed {
            Some(StopReason::Dismissed)
        } else if deadline.is_some_and(|deadline| self.is_due(deadline)) {
            Some(StopReason::Idle)
        } else if revoked {
            Some(StopReason::Outdated("host-home access".into()))
        } else if self.must_restart(conversation, container) {
            Some(StopReason::Crowded)
        } else {
            outdated(conversation, container).filter(|_| confirmed)
        }
    }

    fn trim_stopped(&mut self) {
        let mut stopped: Vec<_> = self
            .world
            .containers()
            .filter(|(.., it)| it.state == ContainerState::Stopped)
            .collect();
        let excess = stopped.len().saturating_sub(KEEP_STOPPED);
        stopped.sort_by_key(|(.., container)| container.last_used);
        for &(name, conversation, container) in &stopped[..excess] {
            if self.can_operate(name, conversation)
                && conversation
                    .trouble
                    .as_ref()
                    .is_none_or(|it| it.retry_at <= self.now)
                && !self.served.contains(&(name, container.role))
            {
                self.operate(
                    name,
                    Action::Remove(
                        name.clone(),
                        container.name.clone(),
                        "too many stopped containers are kept",
                    ),
                );
            }
        }
    }
}
