//! Keeps one conversation from filling a disk: when to look at the disks, whom to measure, and whom to pause.

use std::time::Duration;

use berth_specs::Policy;
use berth_specs::{Name, Reason, Refusal, Timestamp, human_size};

use super::Planner;
use crate::{
    Action, Conversation, World,
    disk::{Account, Cause, Disk, Moment, Pause, Resource},
};

/// The fastest that a disk is expected to fill, in bytes and in files a second.
const FASTEST_BYTES: f64 = 4e9;
const FASTEST_FILES: f64 = 4e5;
/// The least and the most time between two looks at the disks while something runs.
const SHORTEST_LOOK: Duration = Duration::from_millis(5);
const LONGEST_LOOK: Duration = Duration::from_secs(1);
/// A conversation may grow by this fraction of what a tight disk has left.
const ALLOWANCE: u64 = 16;
/// It is measured again whenever that disk has lost this fraction.
const STEP: u64 = 32;
/// How soon after its work a conversation is measured in any case, if it has `limits.disk` and if it has not.
const MEASURE_LIMITED: Duration = Duration::from_secs(2);
const MEASURE_UNLIMITED: Duration = Duration::from_secs(60);
/// What the disks must lose before that is a reason to measure.
const NOTICEABLE: u64 = 1 << 20;

const WAY_OUT: &str = "Delete files in a new turn, or delete finished runs. Paused runs then go on by themselves. \
    A deleted file takes room while a paused run has it open: find that with `berth get runs`, and `berth kill` it";

fn limit_of(conversation: &Conversation) -> Option<u64> {
    Some(conversation.settings.as_ref()?.disk_limit?.0)
}

/// The size past which the conversation is paused.
fn ceiling_of(conversation: &Conversation) -> Option<u64> {
    Some(limit_of(conversation)?.max(conversation.account.tolerated))
}

/// Whether a tight disk has lost a step since the conversation was last measured, or while it is being measured.
fn is_suspect(account: &Account, tight: &[(&Disk, Resource)]) -> bool {
    let latest = account.latest.as_ref().map(|latest| &latest.began);
    let has_lost = |since: &Moment| {
        tight.iter().any(|&(disk, resource)| {
            since.taken_since(disk, resource) > disk.free.of(resource) / STEP
        })
    };
    latest.is_some_and(has_lost) || account.measuring.as_ref().is_some_and(has_lost)
}

fn pause(cause: Cause, message: String) -> Pause {
    let refusal = Refusal::new(Reason::DiskLimit, message).remedy(WAY_OUT);
    Pause { cause, refusal }
}

fn lack(policy: &Policy, resource: Resource) -> String {
    match resource {
        Resource::Bytes => format!(
            "space above minFreeDisk ({})",
            human_size(policy.min_free_disk.0)
        ),
        Resource::Files => "inodes".into(),
    }
}

/// The first of Berth's own disks that is below its minimum, in words that name no conversation.
pub fn shortage(world: &World) -> Option<Refusal> {
    let (disk, resource) = below_minimum(world).next()?;
    let (path, free) = (disk.path.display(), disk.free.of(resource));
    let message = match resource {
        Resource::Bytes => format!(
            "{path} has {} free, below minFreeDisk ({})",
            human_size(free),
            human_size(world.policy.min_free_disk.0)
        ),
        Resource::Files => format!("{path} has only {free} inodes free"),
    };
    let remedy = "Run: berth storage usage, then berth storage prune or purge";
    Some(Refusal::new(Reason::DiskLow, message).remedy(remedy))
}

fn below_minimum(world: &World) -> impl Iterator<Item = (&Disk, Resource)> {
    let tight = world.disks.tight(&world.policy).into_iter();
    tight.filter(|(disk, resource)| disk.is_own && disk.is_below_minimum(&world.policy, *resource))
}

impl<'a> Planner<'a> {
    pub(super) fn watch_disks(&mut self) {
        let world = self.world;
        let tight = world.disks.tight(&world.policy);
        for (name, conversation) in &world.conversations {
            let account = &conversation.account;
            if let Some(pause) = self.why_pause(name, conversation, &tight) {
                self.act(Action::Pause(name.clone(), pause));
            } else if self.has_room_again(conversation, &tight) {
                self.act(Action::Resume(name.clone()));
            } else if account.measuring.is_some() {
                // A large tree takes long to walk, and a fast writer must not have that time.
                if is_suspect(account, &tight) {
                    self.suspects.push(name);
                }
            } else if let Some(time) = self.next_measuring(conversation, &tight)
                && self.is_due(time)
            {
                self.act(Action::Measure(name.clone()));
            }
        }
        if !world.disks.is_asking
            && let Some(time) = self.next_look()
            && self.is_due(time)
        {
            self.act(Action::LookAtDisks);
        }
    }

    /// Before the fastest writer could have used up the room that is left.
    fn next_look(&self) -> Option<Timestamp> {
        let world = self.world;
        if world.disks.is_stale {
            return Some(self.now);
        }
        let Some(busy_since) = world.disks.busy_since else {
            let mut accounts = world.conversations.values().map(|it| &it.account);
            let awaits_room = accounts.any(|account| account.pause.is_some());
            return awaits_room.then_some(world.disks.seen_at? + LONGEST_LOOK);
        };
        let mut seconds = LONGEST_LOOK.as_secs_f64();
        for disk in &world.disks.all {
            for (resource, speed) in [
                (Resource::Bytes, FASTEST_BYTES),
                (Resource::Files, FASTEST_FILES),
            ] {
                let line = disk.tight_below(&world.policy, resource);
                if line > 0 {
                    let free = disk.free.of(resource);
                    let room = free.saturating_sub(line).max(free / STEP);
                    seconds = seconds.min(room as f64 / speed);
                }
            }
        }
        for conversation in world.conversations.values() {
            let account = &conversation.account;
            if let (Some(ceiling), Some(_)) = (ceiling_of(conversation), account.worked_at) {
                let most = account.bytes().unwrap_or(0) + account.disks_lost;
                seconds = seconds.min(ceiling.saturating_sub(most) as f64 / FASTEST_BYTES);
            }
        }
        Some(busy_since + SHORTEST_LOOK.max(Duration::from_secs_f64(seconds)))
    }

    fn next_measuring(
        &self,
        conversation: &Conversation,
        tight: &[(&Disk, Resource)],
    ) -> Option<Timestamp> {
        let account = &conversation.account;
        let ceiling = ceiling_of(conversation);
        // Its runs' logs can be deleted with no turn.
        let awaits_room = ceiling.is_some() && account.pause.is_some();
        let Some(latest) = &account.latest else {
            if awaits_room {
                return Some(self.now);
            }
            let is_urgent = ceiling.is_some() || !tight.is_empty();
            let delay = if is_urgent {
                Duration::ZERO
            } else {
                MEASURE_UNLIMITED
            };
            return Some(account.worked_at? + delay);
        };
        let ended = latest.began.time + latest.took;
        let routine = if ceiling.is_some() {
            MEASURE_LIMITED
        } else {
            MEASURE_UNLIMITED
        };
        // However large the trees are, routine walks take a small part of the time.
        let routine = routine.max(20 * latest.took);
        let Some(worked_at) = account.worked_at else {
            return awaits_room.then(|| ended + routine);
        };
        if !tight.is_empty() && (account.baseline.is_none() || is_suspect(account, tight)) {
            return Some(self.now);
        }
        let most = latest.footprint.bytes() + account.disks_lost;
        if account.disks_lost > NOTICEABLE && ceiling.is_some_and(|ceiling| most > ceiling) {
            return Some(ended + latest.took);
        }
        Some(worked_at.max(ended) + routine)
    }

    /// A conversation that is paused already can be paused again, for what its later turns have written.
    fn why_pause(
        &self,
        name: &Name,
        conversation: &Conversation,
        tight: &[(&Disk, Resource)],
    ) -> Option<Pause> {
        let account = &conversation.account;
        if let (Some(used), Some(limit)) = (account.bytes(), limit_of(conversation))
            && used > limit
            && (used > account.tolerated || account.pause.is_none())
        {
            let (used, limit) = (human_size(used), human_size(limit));
            let message = format!("{name} keeps {used}, which is more than limits.disk ({limit})");
            return Some(pause(Cause::Limit, message));
        }
        for &(disk, resource) in tight {
            let free = disk.free.of(resource);
            let growth = self.growth(account, disk, resource);
            // On a disk that is all but full, a few stray files are still no cause.
            let least = disk.minimum(&self.world.policy, resource) / 256;
            if growth > least.max(free / ALLOWANCE) {
                let line = disk.tight_below(&self.world.policy, resource);
                let cause = Cause::TightDisk {
                    disk: disk.id,
                    resource,
                    until_free: line.min(free + growth),
                };
                let message = format!(
                    "{name} was using up the last of the disk's {}",
                    lack(&self.world.policy, resource)
                );
                return Some(pause(cause, message));
            }
        }
        let supervisors = &self.world.supervisors;
        let mut containers = conversation.containers.iter();
        let is_held =
            containers.any(|it| supervisors.get(&it.name).is_some_and(|it| it.are_paused));
        (is_held && account.pause.is_none()).then(|| {
            pause(
                Cause::Earlier,
                format!("{name} was taking too much of the disk"),
            )
        })
    }

    /// What it was seen to grow by, or what it may have hidden of a loss that nobody's files explain.
    fn growth(&self, account: &Account, disk: &Disk, resource: Resource) -> u64 {
        let (Some(before), Some(after)) = (&account.baseline, &account.latest) else {
            return 0;
        };
        let could_hide = match resource {
            Resource::Bytes => after
                .footprint
                .written
                .saturating_sub(before.footprint.written),
            Resource::Files if after.footprint.has_closed_folders => u64::MAX,
            Resource::Files => 0,
        };
        let seen = account.growth(disk.id, resource);
        if could_hide <= seen {
            return seen;
        }
        let lost = before.began.taken_since(disk, resource);
        let lost_since = after.began.taken_since(disk, resource);
        let everyone = self.world.conversations.values();
        let explained: u64 = everyone
            .map(|it| it.account.growth(disk.id, resource))
            .sum();
        could_hide.min(seen + lost.saturating_sub(lost_since + explained))
    }

    fn has_room_again(&self, conversation: &Conversation, tight: &[(&Disk, Resource)]) -> bool {
        let (world, account) = (self.world, &conversation.account);
        let Some(pause) = &account.pause else {
            return false;
        };
        let is_within_limit = limit_of(conversation)
            .is_none_or(|limit| account.bytes().is_some_and(|used| used <= limit));
        let disk_has_room = match pause.cause {
            Cause::Limit => true,
            Cause::Earlier => world.disks.seen_at.is_some() && tight.is_empty(),
            Cause::TightDisk {
                disk,
                resource,
                until_free,
            } => world.disks.get(disk).is_none_or(|disk| {
                disk.free.of(resource) >= until_free.min(disk.tight_below(&world.policy, resource))
            }),
        };
        is_within_limit && disk_has_room
    }
}

/// Why a connector's work cannot be taken. A shortage that a conversation has caused is that conversation's alone,
/// and even it may try to clean up for as long as a quarter of the minimum is left.
pub fn refusal_for_disks(world: &World, name: &Name) -> Option<Refusal> {
    let shortage = shortage(world)?;
    let account = world.conversations.get(name).map(|it| &it.account);
    if let Some(pause) = account.and_then(|account| account.pause.as_ref()) {
        let is_nearly_gone = below_minimum(world).any(|(disk, resource)| {
            disk.free.of(resource) < disk.minimum(&world.policy, resource) / 4
        });
        let remedy = "Kill its paused runs, or have the operator clean up";
        return is_nearly_gone.then(|| pause.refusal.clone().remedy(remedy));
    }
    let tight = world.disks.tight(&world.policy);
    let is_caused = world.conversations.values().any(|it| {
        let account = &it.account;
        account.pause.is_some() || (account.measuring.is_some() && is_suspect(account, &tight))
    });
    (!is_caused).then_some(shortage)
}
