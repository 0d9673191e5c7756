//! A disk that runs can fill, and what must stay true while they try.

use std::{collections::BTreeMap, time::Duration};

use berth_controllers::{
    ContainerName, Hold, Request,
    disk::{Amount, Disk, DiskId, Footprint},
};
use berth_specs::{Name, Policy};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    host::{Host, Machine},
    simulate,
    specs::{CONVERSATIONS, name},
};

const MIB: u64 = 1 << 20;
const DISK: DiskId = DiskId(1);
const TICK: Duration = Duration::from_millis(2);

pub struct SimulatedDisk {
    size: u64,
    kept: BTreeMap<Name, u64>,
    /// How long a walk of anyone's files takes.
    pub walk: Duration,
}

impl Default for SimulatedDisk {
    fn default() -> Self {
        Self {
            size: 1 << 40,
            kept: BTreeMap::new(),
            walk: TICK,
        }
    }
}

impl SimulatedDisk {
    fn free(&self) -> u64 {
        self.size.saturating_sub(self.kept.values().sum())
    }

    pub fn look(&self) -> Disk {
        Disk {
            id: DISK,
            path: "/disk".into(),
            size: Amount {
                bytes: self.size,
                files: 0,
            },
            free: Amount {
                bytes: self.free(),
                files: 0,
            },
            is_own: true,
        }
    }

    pub fn footprint(&self, conversation: &Name) -> Footprint {
        let bytes = self.kept.get(conversation).copied().unwrap_or(0);
        Footprint {
            by_disk: [(DISK, Amount { bytes, files: 0 })].into(),
            ..Footprint::default()
        }
    }
}

impl Host {
    pub fn pause_runs(&mut self, container: &ContainerName, paused: bool) {
        self.note(format_args!("  pause the runs of {container}: {paused}"));
        if let Some(instance) = self.containers.get_mut(container) {
            instance.leftovers.are_paused = paused;
        }
        for work in self.work.values_mut() {
            if work.container.as_ref() == Some(container) {
                work.is_paused = paused;
            }
        }
    }

    /// Has the run write for one tick, if it can. Says whether it did.
    fn write_for(&mut self, run: &str, bytes: u64) -> bool {
        let Some(work) = self.work.get(run) else {
            return false;
        };
        let is_frozen = work
            .container
            .as_ref()
            .is_some_and(|it| self.containers[it].frozen);
        if work.is_paused || is_frozen {
            return false;
        }
        *self
            .disk
            .kept
            .entry(work.request.conversation.clone())
            .or_default() += bytes;
        true
    }

    /// Rule 11: the disk keeps its minimum, and nobody but the `writer` is paused.
    fn check_disk(&mut self, writer: &Name) {
        let has_minimum = self.disk.free() >= Policy::MIN_FREE_DISK.0;
        self.require(has_minimum, "the disk is below minFreeDisk");
        let is_wronged = self
            .work
            .values()
            .any(|it| it.is_paused && it.request.conversation != *writer);
        self.require(!is_wronged, "a neighbour is paused");
    }

    fn is_paused(&self, run: &str) -> bool {
        self.work.get(run).is_some_and(|work| work.is_paused)
    }
}

/// Starts a run, and requires that it gets going.
async fn start(machine: &Machine, run: &str, conversation: &Name, seconds: u64) {
    machine.request(
        Request::new(run, conversation, Hold::Run),
        Duration::from_secs(seconds),
    );
    sleep(Duration::from_millis(500)).await;
    let mut host = machine.host();
    let is_going = host.work.get(run).is_some_and(|work| !work.is_paused);
    host.require(is_going, format_args!("{run} is not served"));
}

/// One conversation writes without end at up to 1 GB a second, while a neighbour writes a little.
async fn fill(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let machine = Machine::new(seed);
    let [writer, neighbour] = [0, 1].map(|index| name(CONVERSATIONS[index]));
    let has_limit = rng.bool();
    {
        let mut host = machine.host();
        host.disk.size = rng.u64(1500..3000) * MIB;
        host.disk.walk = Duration::from_millis(rng.u64(1..if has_limit { 20 } else { 1000 }));
        host.write("default", json!({"maxConcurrentRuns": 2}));
        let limit = if has_limit { "100m" } else { "unlimited" };
        host.write(&writer, json!({"limits": {"disk": limit}}));
        host.write(&neighbour, json!({}));
    }
    machine.boot();
    start(&machine, "flood", &writer, 600).await;
    start(&machine, "trickle", &neighbour, 600).await;
    let (speed, began) = (rng.u64(MIB / 2..2 * MIB), Instant::now());
    while !machine.host().is_paused("flood") && began.elapsed() < Duration::from_secs(60) {
        sleep(TICK).await;
        let mut host = machine.host();
        host.write_for("flood", speed);
        host.write_for("trickle", 100);
        host.check_disk(&writer);
    }
    if rng.bool() {
        machine.crash();
    }
    sleep(Duration::from_secs(10)).await;
    {
        let mut host = machine.host();
        let (writes, neighbour_writes) = (host.write_for("flood", 0), host.write_for("trickle", 0));
        host.require(
            !writes && neighbour_writes,
            "the writer, and only it, has to stay paused",
        );
        let is_near_limit = host.disk.kept[&writer] < 250 * MIB;
        host.require(
            is_near_limit || !has_limit,
            "the writer is far past its limit",
        );
    }
    start(&machine, "clean-up", &writer, 1).await;
    machine.host().disk.kept.remove(&writer);
    sleep(Duration::from_secs(10)).await;
    let mut host = machine.host();
    let goes_on = host.write_for("flood", 0);
    host.require(goes_on, "the writer stays paused though there is room");
    host.verdict();
}

#[test]
fn only_the_writer_is_paused_and_only_until_there_is_room() {
    for seed in 0..200 {
        simulate(fill(seed));
    }
}
