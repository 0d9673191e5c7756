//! Looks at the disks, measures conversations, and pauses those that the planner names.

use std::collections::HashSet;

use berth_specs::{Event, Key, Name, Severity, Timestamp};

use super::{Executor, outcomes::Outcome};
use crate::{
    ContainerName, Engine, Store,
    disk::{Cause, Disk, Footprint, Measurement, Moment, Pause},
    planner::shortage,
};

/// How much a conversation that is over its limit may add, such as an agent's history while it cleans up.
const CLEANING_ROOM: u64 = 4 << 20;

impl<E: Engine, S: Store> Executor<E, S> {
    pub(super) fn look_at_disks(&mut self, now: Timestamp) {
        self.world.disks.is_asking = true;
        self.world.disks.is_stale = false;
        self.world.disks.busy_since = None;
        let engine = self.engine.clone();
        self.calls
            .spawn(async move { Outcome::Disks(now, engine.disks().await) });
    }

    pub(super) fn take_disks(&mut self, asked: Timestamp, all: Vec<Disk>) {
        let was_short = shortage(&self.world).is_some();
        let disks = &mut self.world.disks;
        let mut lost = 0;
        for disk in &all {
            let before = disks.get(disk.id).map_or(0, |before| before.free.bytes);
            lost += before.saturating_sub(disk.free.bytes);
        }
        disks.all = all;
        disks.seen_at = Some(asked);
        disks.is_asking = false;
        let is_tight = !disks.tight(&self.world.policy).is_empty();
        for name in self.working() {
            self.note_work(&name, asked);
        }
        for conversation in self.world.conversations.values_mut() {
            conversation.account.disks_lost += lost;
            if !is_tight {
                conversation.account.baseline = None;
            }
        }
        if !was_short && let Some(refusal) = shortage(&self.world) {
            let reason = refusal.reason.as_str();
            self.store.record(Event::new(
                Severity::Warning,
                &Key::runtime(),
                reason,
                refusal.message,
            ));
        }
    }

    /// The conversations in which a process may be writing.
    fn working(&self) -> HashSet<Name> {
        let mut working = HashSet::new();
        for lease in self.world.leases.values() {
            if lease.pins().is_some() && !lease.is_paused {
                working.insert(lease.request.conversation.clone());
            }
        }
        for (name, _, container) in self.world.containers() {
            if self.world.leftovers(container).processes > 0 {
                working.insert(name.clone());
            }
        }
        working
    }

    pub(super) fn note_work(&mut self, name: &Name, now: Timestamp) {
        self.world.disks.busy_since.get_or_insert(now);
        if let Some(conversation) = self.world.conversations.get_mut(name) {
            conversation.account.worked_at.get_or_insert(now);
        }
    }

    pub(super) fn measure(&mut self, name: Name, now: Timestamp) {
        let free = self.world.disks.free();
        let account = &mut self.activate(&name).account;
        account.measuring = Some(Moment { time: now, free });
        account.worked_at = None;
        account.disks_lost = 0;
        let engine = self.engine.clone();
        self.calls.spawn(async move {
            let footprint = engine.measure(&name).await;
            Outcome::Measured(name, footprint)
        });
    }

    pub(super) fn take_footprint(&mut self, name: &Name, footprint: Footprint, now: Timestamp) {
        let is_tight = !self.world.disks.tight(&self.world.policy).is_empty();
        tracing::debug!(conversation = %name, ?footprint, free = ?self.world.disks.free(), "measured");
        let account = &mut self.activate(name).account;
        let Some(began) = account.measuring.take() else {
            return;
        };
        account.tolerated = account.tolerated.min(footprint.bytes() + CLEANING_ROOM);
        let measurement = Measurement {
            took: now.since(began.time),
            footprint,
            began,
        };
        if is_tight && account.baseline.is_none() {
            account.baseline = Some(measurement.clone());
        }
        account.latest = Some(measurement);
        if self.working().contains(name) {
            self.note_work(name, now);
        }
    }

    pub(super) fn pause(&mut self, name: &Name, pause: Pause) {
        let account = &mut self.activate(name).account;
        account.baseline = account.latest.clone();
        if pause.cause == Cause::Limit {
            account.tolerated = account.bytes().unwrap_or(0) + CLEANING_ROOM;
        }
        let refusal = pause.refusal.clone();
        if account.pause.replace(pause).is_none() {
            let message = format!("pausing its runs: {}", refusal.message);
            self.record(Severity::Warning, name, refusal.reason.as_str(), message);
        }
        self.set_paused(name, Some(&refusal.to_string()));
    }

    pub(super) fn resume(&mut self, name: &Name, now: Timestamp) {
        let account = &mut self.activate(name).account;
        account.pause = None;
        account.baseline = None;
        account.tolerated = 0;
        let message = "there is room again, so its runs go on".into();
        self.record(Severity::Normal, name, "Resumed", message);
        self.set_paused(name, None);
        self.note_work(name, now);
    }

    fn set_paused(&mut self, name: &Name, why: Option<&str>) {
        let containers: Vec<ContainerName> = self.world.connected(name).cloned().collect();
        for container in &containers {
            self.engine.pause_runs(container, why);
            if let Some(leftovers) = self.world.supervisors.get_mut(container) {
                leftovers.are_paused = why.is_some();
            }
        }
        for lease in self.world.leases.values_mut() {
            if lease.request.conversation == *name && lease.pins().is_some() {
                lease.is_paused = why.is_some();
            }
        }
    }
}
