//! The planner: a pure function from the world and the time to what should happen next.
//!
//! One pass hands out slots and run permits in queue order ([`serve`], [`provide`]), then looks after the
//! containers that nobody is waiting for ([`tidy`]). Work whose turn has come but whose facts are too old keeps its
//! share in reserve while they are renewed ([`facts`]), so renewing never changes the order.

mod disk;
mod facts;
mod freeze;
mod host;
mod provide;
mod serve;
mod slots;
mod storage;
#[cfg(test)]
mod tests;
mod tidy;
mod wait;

use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
};

use berth_specs::{Claim, ImageRef, Name, Role, State, Timestamp};

pub use self::host::not_an_admin;
pub(crate) use self::{
    disk::{refusal_for_disks, shortage},
    serve::stopped,
    slots::outdated,
};
use crate::{
    Action, Container, ContainerName, ContainerState, Conversation, Hold, Lease, Plan, Seen, Stage,
    World,
};

pub fn plan(world: &World, now: Timestamp) -> Plan {
    let mut planner = Planner::new(world, now);
    planner.withhold_permits_after_a_restart();
    planner.report_losses();
    if planner.engine_is_up() {
        planner.shrink_to_cap();
        planner.serve_all();
        planner.tidy_all();
    } else {
        planner.serve_without_engine();
    }
    planner.watch_disks();
    planner.freeze_and_thaw();
    planner.trim_queue();
    planner.plan
}

struct Planner<'a> {
    world: &'a World,
    now: Timestamp,
    plan: Plan,
    /// Slots that nothing holds. Negative after the cap has been lowered.
    free: isize,
    /// Slots whose container is stopping.
    freeing: isize,
    /// Run permits that are left, if they are limited.
    permits: Option<usize>,
    pinned: HashSet<&'a ContainerName>,
    /// How many runs each conversation has going, or is being given.
    runs: HashMap<&'a Name, usize>,

    /// The conversations that are frozen until they have been measured.
    suspects: Vec<&'a Name>,
    /// The conversations with work in the queue.
    queued: HashSet<&'a Name>,
    /// The conversations that take no new work, because someone copies or replaces their files.
    paused: HashSet<&'a Name>,
    vacated: HashSet<&'a Name>,
    /// The same, and those for which someone waits to do so.
    wanted_for_storage: HashSet<&'a Name>,
    /// The conversations to keep warm, each with the claim of its latest warm lease.
    warm: HashMap<&'a Name, Option<&'a Claim>>,
    /// Those that have a container or a slot in this pass. It cannot be taken from them.
    served: HashSet<(&'a Name, Role)>,
    /// Containers that this pass stops, or will once the facts are renewed, which is `false`.
    victims: HashMap<&'a ContainerName, bool>,
    /// The containers that were idle when a victim was first sought. None becomes idle during a pass.
    idle: OnceCell<Vec<(&'a Name, &'a Conversation, &'a Container)>>,
    /// Conversations that this pass has given their one engine call.
    operating: HashSet<&'a Name>,
    designing: HashSet<&'a Name>,
    resolving: HashSet<&'a ImageRef>,
}

impl<'a> Planner<'a> {
    fn new(world: &'a World, now: Timestamp) -> Self {
        Self {
            world,
            now,
            plan: Plan::default(),
            free: world.policy.max_running as isize - world.slots_in_use() as isize,
            freeing: world
                .containers()
                .filter(|(.., it)| it.state == ContainerState::Stopping)
                .count() as isize,
            permits: permits(world),
            runs: runs_by_conversation(world),
            suspects: Vec::new(),
            pinned: world.leases.values().filter_map(Lease::pins).collect(),
            queued: world
                .leases
                .values()
                .filter(|it| !it.is_granted())
                .map(|it| &it.request.conversation)
                .collect(),
            warm: kept_warm(world),
            paused: world.held(Hold::Pause).collect(),
            vacated: world.held(Hold::Exclusive).collect(),
            wanted_for_storage: world
                .leases
                .values()
                .filter(|it| it.request.hold.is_for_storage())
                .map(|it| &it.request.conversation)
                .collect(),
            served: HashSet::new(),
            victims: HashMap::new(),
            idle: OnceCell::new(),
            operating: HashSet::new(),
            designing: HashSet::new(),
            resolving: HashSet::new(),
        }
    }

    fn act(&mut self, action: Action) {
        self.plan.actions.push(action);
    }

    /// Whether `time` has come. If not, the loop is woken when it does.
    fn is_due(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.plan.wake_at = Some(self.plan.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
        time <= self.now
    }

    fn can_operate(&self, name: &Name, conversation: &Conversation) -> bool {
        !conversation.operating && !self.operating.contains(name) && !self.paused.contains(name)
    }

    fn is_held_for_storage(&self, name: &Name) -> bool {
        self.paused.contains(name) || self.vacated.contains(name)
    }

    fn operate(&mut self, name: &'a Name, action: Action) {
        self.operating.insert(name);
        self.act(action);
    }

    /// With no listing, only time shows that every supervisor has reported its runs.
    fn withhold_permits_after_a_restart(&mut self) {
        if self.permits.is_some()
            && let Some(time) = self.world.unheard_until
            && !self.is_due(time)
        {
            self.permits = Some(0);
        }
    }

    /// Tells work whose container has died. This needs no engine, so that nobody waits for ever.
    fn report_losses(&mut self) {
        let world = self.world;
        for (id, lease) in &world.leases {
            let Some(pinned) = lease
                .pins()
                .filter(|it| !world.supervisors.contains_key(it))
            else {
                continue;
            };
            let container = world
                .conversations
                .get(&lease.request.conversation)
                .and_then(|it| it.container(pinned));
            let why = match container.map(|container| container.state) {
                Some(ContainerState::Stopped) => "its container stopped",
                Some(ContainerState::Gone) => "its container was removed",
                None if world.is_listed() => "its container was removed",
                Some(ContainerState::Silent(until)) if self.is_due(until) => {
                    "its container stopped answering"
                }
                _ => continue,
            };
            self.act(Action::Lose(*id, why));
        }
    }

    /// Work that finds the engine down is refused only after it has been tried again.
    fn engine_is_up(&mut self) -> bool {
        let engine = &self.world.engine;
        let mut ask = engine.valid().is_none();
        if let Some(Seen {
            asked,
            result: Err(refusal),
            ..
        }) = engine.latest()
        {
            for (id, lease) in self
                .world
                .queue(self.now)
                .into_iter()
                .filter(|(_, it)| it.request.hold.needs_engine())
            {
                if *asked >= lease.arrived {
                    self.act(Action::Refuse(id, refusal.clone()));
                } else {
                    ask = true;
                }
            }
        }
        if ask && !engine.is_asking() {
            self.act(Action::List);
        }
        self.world.is_listed()
    }
}

/// The conversations to keep warm, each with the claim of its latest warm lease.
fn kept_warm(world: &World) -> HashMap<&Name, Option<&Claim>> {
    let mut warm = HashMap::new();
    for (name, conversation) in &world.conversations {
        if let Some(settings) = &conversation.settings
            && settings.state == State::Running
        {
            warm.insert(name, None);
        }
    }
    for Lease { request, stage, .. } in world.leases.values() {
        if request.hold == Hold::Warm
            && *stage == Stage::Granted(None)
            && let Some((_, settings)) = world.declared(&request.conversation)
            && settings.state != State::Stopped
        {
            warm.insert(&request.conversation, request.claim.as_ref());
        }
    }
    warm
}

fn runs_by_conversation(world: &World) -> HashMap<&Name, usize> {
    let mut runs = HashMap::new();
    for lease in world.leases.values().filter(|it| it.holds_permit()) {
        *runs.entry(&lease.request.conversation).or_default() += 1;
    }
    runs
}

/// The run permits that are left: none while a supervisor may still report runs, as after a restart.
fn permits(world: &World) -> Option<usize> {
    let most = world.policy.max_concurrent_runs?;
    let is_unheard = |container: &Container| {
        matches!(
            container.state,
            ContainerState::Silent(_) | ContainerState::Paused
        ) && !world.supervisors.contains_key(&container.name)
    };
    Some(if world.containers().any(|(.., it)| is_unheard(it)) {
        0
    } else {
        most.saturating_sub(world.runs())
    })
}
