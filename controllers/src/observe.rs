//! How what is observed changes the world.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use berth_specs::{Name, Refusal, Settings, Timestamp};

use crate::{
    Blueprint, Container, ContainerName, ContainerState, Conversation, EngineState, Freeze, Hold,
    Lease, LeaseId, Leftovers, Listed, Trouble, World,
};

/// Failures further apart than this are not in a row.
const CALM: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);

impl Conversation {
    pub(crate) fn set_settings(&mut self, settings: Option<Settings>) {
        if self.settings.as_deref() != settings.as_ref() {
            self.settings = settings.map(Arc::new);
            self.blueprints.invalidate();
        }
    }

    pub(crate) fn set_blueprints(
        &mut self,
        now: Timestamp,
        result: Result<Vec<Blueprint>, Refusal>,
    ) {
        let names =
            |all: &[Arc<Blueprint>]| all.iter().map(|it| it.name.clone()).collect::<Vec<_>>();
        let before = self.latest_blueprints().map(names);
        self.blueprints.answer(
            now,
            result.map(|all| all.into_iter().map(Arc::new).collect()),
        );
        if self.latest_blueprints().map(names) != before {
            self.trouble = None;
        }
    }

    pub(crate) fn fail(&mut self, now: Timestamp, refusal: Refusal, refuses: bool) {
        let earlier = self
            .trouble
            .as_ref()
            .filter(|trouble| now.since(trouble.retry_at) < CALM);
        let count = earlier.map_or(1, |trouble| trouble.count + 1);
        let delay = FIRST_RETRY
            .saturating_mul(1 << (count - 1).min(16))
            .min(LAST_RETRY);
        self.trouble = Some(Trouble {
            refusal,
            count,
            at: now,
            retry_at: now + delay,
            refuses,
        });
    }
}

impl World {
    /// Takes in a listing, and returns the containers that it shows to have died.
    ///
    /// Every listed conversation must be in the world. A connected supervisor outranks a listing, which
    /// may be stale. `silent_until` is how long a supervisor that is not connected gets to dial in.
    pub(crate) fn take_listing(
        &mut self,
        listing: Vec<Listed>,
        silent_until: Timestamp,
        last_used: impl Fn(&Name) -> Timestamp,
    ) -> Vec<(Name, ContainerName)> {
        let mut by_conversation = BTreeMap::<Name, Vec<Listed>>::new();
        for listed in listing {
            by_conversation
                .entry(listed.conversation.clone())
                .or_default()
                .push(listed);
        }
        let mut dead = Vec::new();
        for (name, conversation) in self
            .conversations
            .iter_mut()
            .filter(|(_, it)| !it.operating && !it.newer_than_listing)
        {
            let listed = by_conversation.remove(name).unwrap_or_default();
            for Listed {
                name: container,
                role,
                fingerprint,
                ..
            } in listed.iter().cloned()
            {
                if conversation.container(&container).is_none() {
                    let (state, last_used) = (ContainerState::Unknown, last_used(name));
                    conversation.containers.push(Container {
                        name: container,
                        role,
                        fingerprint,
                        state,
                        last_used,
                        dismissed: false,
                    });
                }
            }
            for container in &mut conversation.containers {
                let engine = listed
                    .iter()
                    .find(|listed| listed.name == container.name)
                    .map(|listed| listed.state);
                let before = container.state;
                container.state = match (engine, before) {
                    (Some(EngineState::Paused), _) => ContainerState::Paused,
                    _ if self.supervisors.contains_key(&container.name) => ContainerState::Up,
                    (Some(EngineState::Running), ContainerState::Silent(_)) => before,
                    (Some(EngineState::Running), _) => ContainerState::Silent(silent_until),
                    (Some(EngineState::Stopped), _) => ContainerState::Stopped,
                    (Some(EngineState::Unknown), _) => ContainerState::Unknown,
                    (None, _) => ContainerState::Gone,
                };
                if !container.state.holds_slot() {
                    container.dismissed = false;
                    if matches!(before, ContainerState::Silent(_) | ContainerState::Paused) {
                        dead.push((name.clone(), container.name.clone()));
                    }
                }
            }
        }
        dead
    }

    /// Notes that a supervisor has dialled in, counted its leftovers, or with `None` hung up.
    pub(crate) fn take_supervisor(
        &mut self,
        name: ContainerName,
        leftovers: Option<Leftovers>,
        silent_until: Timestamp,
    ) {
        let container = self
            .conversations
            .values_mut()
            .find_map(|conversation| conversation.container_mut(&name));
        match (container, leftovers) {
            (
                Some(Container {
                    state:
                        ContainerState::Starting | ContainerState::Stopping | ContainerState::Paused,
                    ..
                }),
                _,
            )
            | (None, _) => {}
            (Some(container), Some(_)) => container.state = ContainerState::Up,
            (Some(container), None) if container.state == ContainerState::Up => {
                container.state = ContainerState::Silent(silent_until)
            }
            (Some(_), None) => {}
        }
        match leftovers {
            Some(leftovers) => {
                self.supervisors.insert(name, leftovers);
            }
            None => self.forget_supervisor(&name),
        }
    }

    /// A supervisor that hangs up lets its processes go on.
    pub(crate) fn forget_supervisor(&mut self, name: &ContainerName) {
        self.supervisors.remove(name);
        if let Some(Freeze::Asked | Freeze::Interrupted) = self.freezes.remove(name) {
            self.freezes.insert(name.clone(), Freeze::Interrupted);
        }
    }

    pub(crate) fn take_freeze(&mut self, name: ContainerName, is_confirmed: bool) {
        let was_interrupted = self.freezes.get(&name) == Some(&Freeze::Interrupted);
        if was_interrupted && !self.supervisors.contains_key(&name) {
            self.freezes.remove(&name);
        } else if is_confirmed && !was_interrupted {
            self.freezes.insert(name, Freeze::Confirmed);
        } else {
            self.freezes.insert(name, Freeze::Unconfirmed);
        }
    }

    pub(crate) fn invalidate_images(&mut self) {
        for probe in self.images.values_mut() {
            probe.invalidate();
        }
    }

    /// Removes a lease. Idleness counts from here for the containers that it held.
    pub(crate) fn end_lease(&mut self, id: LeaseId, now: Timestamp) -> Option<Lease> {
        let lease = self.leases.remove(&id)?;
        let containers = self
            .conversations
            .get_mut(&lease.request.conversation)
            .map(|it| &mut it.containers);
        for container in containers
            .into_iter()
            .flatten()
            .filter(|it| lease.is_granted() && it.state.holds_slot())
        {
            if lease.request.hold == Hold::Warm || lease.pins() == Some(&container.name) {
                container.last_used = now;
            }
        }
        Some(lease)
    }

    /// Whether only another listing can say what has become of a container.
    pub(crate) fn is_unsure(&self) -> bool {
        self.containers()
            .any(|(_, conversation, container)| match container.state {
                ContainerState::Silent(_) => true,
                ContainerState::Unknown => conversation.newer_than_listing,
                _ => false,
            })
    }
}
