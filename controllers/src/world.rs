//! Everything that the planner looks at: desired state, observed state and leases.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use berth_specs::{
    Claim, ImageRef, Name, Policy, Reason, Refusal, Role, Settings, State, Timestamp,
};

use crate::disk::{Account, Disks};
use crate::{
    Blueprint, ContainerName, Fingerprint, Hold, ImageId, Lease, LeaseId, Probe, Seen, Stage,
};

/// How many stopped containers are kept for a quick wake. The least recently used go first.
pub const KEEP_STOPPED: usize = 64;
/// How old an observation may be when work is admitted on it. A change must apply within a second.
pub const FRESH: Duration = Duration::from_millis(800);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct World {
    pub policy: Policy,
    /// The last listing. Nothing is planned before the first.
    pub engine: Probe<()>,
    pub images: BTreeMap<ImageRef, Probe<ImageId>>,
    /// Only those with a container, a lease or `state: Running`, so the others cost nothing.
    pub conversations: BTreeMap<Name, Conversation>,
    pub leases: BTreeMap<LeaseId, Lease>,
    /// The containers whose supervisor is connected.
    pub supervisors: BTreeMap<ContainerName, Leftovers>,
    /// The containers whose supervisor has been asked to stop every process.
    pub freezes: BTreeMap<ContainerName, Freeze>,
    /// Until the first listing has succeeded: the time by which every supervisor will have dialled in.
    pub unheard_until: Option<Timestamp>,
    pub disks: Disks,
    /// How many leases have been granted.
    pub grants: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freeze {
    Asked,
    /// The supervisor has hung up since it was asked, so its answer says nothing.
    Interrupted,
    Confirmed,
    /// No answer came in time. The processes may have stopped all the same.
    Unconfirmed,
}

/// What finished runs have left behind in a container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leftovers {
    pub processes: u32,
    pub tasks: u32,
    /// Whether the supervisor has paused processes for lack of disk. That outlasts a daemon.
    pub are_paused: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// `None` once the record is deleted.
    pub settings: Option<Arc<Settings>>,
    /// One for each role.
    pub blueprints: Probe<Vec<Arc<Blueprint>>>,
    pub containers: Vec<Container>,
    /// Whether an engine call on one of its containers is under way.
    pub operating: bool,
    /// Whether a call has ended since the open listing was asked for, which then says nothing about it.
    pub newer_than_listing: bool,
    pub trouble: Option<Trouble>,
    /// A container that was stopped only to be replaced, and when it was last used.
    pub successor: Option<(Role, Timestamp)>,
    /// When it was last granted a lease, and the count of [`World::grants`] then.
    pub last_served: Option<(Timestamp, u64)>,
    pub account: Account,
}

/// Failures in a row, and when to try again.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub refusal: Refusal,
    pub count: u32,
    pub at: Timestamp,
    pub retry_at: Timestamp,
    /// Whether new work is refused until then, as after a failed start, or waits, as after a death.
    pub refuses: bool,
}

impl Trouble {
    /// Whether the cause stays until someone mends it. Others may have passed, which only a new start would show.
    pub(crate) fn needs_mending(&self) -> bool {
        let reason = self.refusal.reason;
        self.refuses
            && matches!(
                reason,
                Reason::LimitUnenforceable | Reason::Unsupported | Reason::HomeMissing
            )
    }

    pub(crate) fn blames_the_engine(&self) -> bool {
        self.refusal.reason == Reason::EngineUnavailable
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: ContainerName,
    pub role: Role,
    pub fingerprint: Fingerprint,
    pub state: ContainerState,
    /// When its last lease ended.
    pub last_used: Timestamp,
    /// Whether someone has asked for it to be stopped.
    pub dismissed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerState {
    Stopped,
    Starting,
    /// Running, with its supervisor connected.
    Up,
    /// Running with no supervisor connected. It counts as busy until the given time, and then as dead.
    Silent(Timestamp),
    Paused,
    Stopping,
    /// A call failed half way, or the engine reports a state that Berth does not know.
    Unknown,
    /// No longer listed. What Berth kept for it is still to be cleared away.
    Gone,
}

impl ContainerState {
    pub fn holds_slot(self) -> bool {
        !matches!(self, Self::Stopped | Self::Gone)
    }
}

impl Conversation {
    pub fn container(&self, name: &ContainerName) -> Option<&Container> {
        self.containers
            .iter()
            .find(|container| container.name == *name)
    }

    pub fn container_mut(&mut self, name: &ContainerName) -> Option<&mut Container> {
        self.containers
            .iter_mut()
            .find(|container| container.name == *name)
    }

    /// The blueprints as last seen, if they were in order.
    pub fn latest_blueprints(&self) -> Option<&[Arc<Blueprint>]> {
        self.blueprints.latest()?.result.as_deref().ok()
    }

    /// The blueprints, if only their age speaks against them, they are for `image`, and their containers are up.
    pub(crate) fn blueprints_in_use(&self, image: &ImageId) -> Option<Vec<Blueprint>> {
        let is_up = |name: &ContainerName| {
            self.containers
                .iter()
                .any(|it| it.name == *name && it.state == ContainerState::Up)
        };
        let all = self.blueprints.valid()?.result.as_ref().ok()?.iter();
        all.map(|it| {
            (it.fingerprint.image == *image && is_up(&it.name)).then(|| Blueprint::clone(it))
        })
        .collect()
    }

    /// Whether `container` is known to match no blueprint.
    pub fn is_outdated(&self, container: &Container) -> bool {
        self.latest_blueprints()
            .is_some_and(|all| all.iter().all(|blueprint| blueprint.name != container.name))
    }

    /// Whether `container` holds a slot, and is not known to be outdated.
    pub fn is_current(&self, container: &Container) -> bool {
        container.state.holds_slot() && !self.is_outdated(container)
    }

    pub fn current_containers(&self, role: Role) -> impl Iterator<Item = &Container> {
        let all = self.containers.iter();
        all.filter(move |it| it.role == role && self.is_current(it))
    }

    /// Whether the loop would learn nothing by keeping it in the world, leases aside.
    pub(crate) fn is_at_rest(&self) -> bool {
        let is_blocked = self.settings.is_some()
            && (self.trouble.is_some() || self.blueprints.refusal().is_some());
        let is_always_up = self
            .settings
            .as_ref()
            .is_some_and(|settings| settings.state == State::Running);
        let is_in_a_call =
            self.operating || self.blueprints.is_asking() || self.account.measuring.is_some();
        self.containers.is_empty()
            && !is_in_a_call
            && !self.newer_than_listing
            && !is_blocked
            && !is_always_up
            && self.account.pause.is_none()
    }

    pub fn idle_deadline(&self, container: &Container) -> Option<Timestamp> {
        Some(container.last_used + self.settings.as_ref()?.idle_timeout?.0)
    }

    /// Whether leftover processes hold nine tenths of the process limit, less the few that a run needs.
    pub fn is_crowded(&self, leftovers: Leftovers) -> bool {
        let limit = self
            .settings
            .as_ref()
            .and_then(|settings| settings.limits.pids);
        limit.is_some_and(|limit| u64::from(leftovers.tasks) * 10 >= u64::from(limit.0) * 9 - 40)
    }
}

/// The roles that a conversation's containers can have.
pub fn roles(settings: &Settings) -> &'static [Role] {
    if settings.host_home {
        &[Role::Reader, Role::Admin]
    } else {
        &[Role::Standard]
    }
}

impl World {
    /// The role whose container serves `claim` at this moment.
    pub fn role(&self, settings: &Settings, claim: Option<&Claim>) -> Role {
        if !settings.host_home {
            Role::Standard
        } else if claim.is_some_and(|claim| self.policy.admin(claim).is_some()) {
            Role::Admin
        } else {
            Role::Reader
        }
    }

    /// The conversation, unless its record is deleted.
    pub fn declared(&self, name: &Name) -> Option<(&Conversation, &Settings)> {
        let conversation = self.conversations.get(name)?;
        Some((conversation, conversation.settings.as_deref()?))
    }

    /// Whether the last listing succeeded, so that no container is unknown.
    pub fn is_listed(&self) -> bool {
        self.engine.latest().is_some_and(|seen| seen.result.is_ok())
    }

    /// The conversation's trouble, unless it was the engine's and is over: the backoff has passed, and the
    /// engine has answered since. The planner still counts it, so that further failures back off further.
    pub(crate) fn current_trouble<'a>(
        &self,
        conversation: &'a Conversation,
    ) -> Option<&'a Trouble> {
        let trouble = conversation.trouble.as_ref()?;
        let has_answered =
            |seen: &Seen<()>| seen.result.is_ok() && seen.answered >= trouble.retry_at;
        if trouble.blames_the_engine() && self.engine.latest().is_some_and(has_answered) {
            return None;
        }
        Some(trouble)
    }

    /// Whether the last listing failed, or a conversation's trouble would end with one that succeeds.
    pub(crate) fn awaits_the_engine(&self) -> bool {
        let mut troubles = self
            .conversations
            .values()
            .filter_map(|it| self.current_trouble(it));
        self.engine.refusal().is_some() || troubles.any(Trouble::blames_the_engine)
    }

    pub fn containers(&self) -> impl Iterator<Item = (&Name, &Conversation, &Container)> {
        self.conversations.iter().flat_map(|(name, it)| {
            it.containers
                .iter()
                .map(move |container| (name, it, container))
        })
    }

    pub fn leftovers(&self, container: &Container) -> Leftovers {
        self.supervisors
            .get(&container.name)
            .copied()
            .unwrap_or_default()
    }

    pub fn slots_in_use(&self) -> usize {
        self.containers()
            .filter(|(.., container)| container.state.holds_slot())
            .count()
    }

    pub fn runs(&self) -> usize {
        self.leases
            .values()
            .filter(|lease| lease.holds_permit())
            .count()
    }

    pub fn leases_of(&self, name: &Name) -> impl Iterator<Item = (LeaseId, &Lease)> {
        let all = self.leases.iter().map(|(id, lease)| (*id, lease));
        all.filter(move |(_, lease)| lease.request.conversation == *name)
    }

    /// The conversation's containers whose supervisor is connected, even if the engine could not list them.
    pub fn connected(&self, name: &Name) -> impl Iterator<Item = &ContainerName> {
        let conversation = self.conversations.get(name);
        self.supervisors.keys().filter(move |container| {
            conversation.is_some_and(|it| it.container(container).is_some())
                || container.conversation().as_ref() == Some(name)
        })
    }

    /// The conversations in which someone has `hold`, or is having room made for it.
    pub fn held(&self, hold: Hold) -> impl Iterator<Item = &Name> {
        let holders = self
            .leases
            .values()
            .filter(move |it| it.request.hold == hold && it.stage != Stage::Queued);
        holders.map(|lease| &lease.request.conversation)
    }
}
