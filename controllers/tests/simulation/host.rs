//! What is true on the simulated machine. It outlives every daemon.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
    time::Duration,
};

use berth_controllers::*;
use berth_specs::*;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::time::Instant;

use crate::disk::SimulatedDisk;
use crate::{daemon::Daemon, specs::*};

pub type Images = BTreeMap<ImageRef, ImageId>;

/// The fake engine and the fake store.
#[derive(Clone)]
pub struct Machine(Arc<Mutex<Host>>);

pub struct Host {
    pub rng: fastrand::Rng,
    pub began: Instant,
    pub specs: Versions<Specs>,
    pub images: Versions<Images>,
    pub containers: BTreeMap<ContainerName, Instance>,
    /// The conversations with a start under way.
    pub starting: BTreeMap<Name, ContainerName>,
    pub work: BTreeMap<String, Work>,
    /// The conversations whose files are being copied or replaced.
    pub files_held: BTreeSet<Name>,
    pub unanswered: Vec<String>,
    /// Every request that has been admitted to a container, in order.
    pub admitted: Vec<Request>,
    pub disk: SimulatedDisk,
    pub last_active: BTreeMap<Name, Timestamp>,
    /// What the loop last published.
    pub report: Report,
    pub daemon: Option<Daemon>,
    pub faults: Faults,
    /// Every engine call that has reached the engine.
    pub calls: Vec<&'static str>,
    /// How often a container has been created, and how often one has been removed.
    pub turnover: (usize, usize),
    /// Whether a stop removes the container, as on Kubernetes.
    pub removes_on_stop: bool,
    pub last_listing: Vec<Listed>,
    pub listing_failed_at: Option<Instant>,
    pub last_killed_at: Option<Instant>,
    pub violations: Vec<String>,
    pub log: Vec<String>,
}

#[derive(Default)]
pub struct Faults {
    /// The share of calls that are slow, of calls that fail, and of events that are dropped.
    pub rate: f64,
    /// Added to every call.
    pub lag: Duration,
    /// Whether no container can be created.
    pub starts_fail: bool,
    pub outage_until: Option<Instant>,
    /// One fault, and the occasion on which it comes.
    pub planned: Option<(Mishap, usize)>,
    /// How often that fault could have come so far.
    pub occasions: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// After a call to the engine, or a write to the store.
    Crash,
    DroppedEvent,
    /// A listing shows what the one before it did.
    StaleRead,
}

impl Faults {
    pub fn is_due(&mut self, fault: Mishap) -> bool {
        let Some((_, occasion)) = self.planned.filter(|(planned, _)| *planned == fault) else {
            return false;
        };
        self.occasions += 1;
        self.occasions == occasion
    }
}

/// A container.
pub struct Instance {
    pub listed: Listed,
    /// Whether it is up with a ticket. Without one, its supervisor exits by itself.
    pub live: bool,
    pub connected: bool,
    pub connected_at: Instant,
    pub frozen: bool,
    pub leftovers: Leftovers,
}

/// A granted lease, and what its holder does.
#[derive(Clone)]
pub struct Work {
    pub request: Request,
    pub container: Option<ContainerName>,
    pub ends: Instant,
    pub is_paused: bool,
}

/// Every value that something has had, each with the time at which it was set.
pub struct Versions<T>(Vec<(Instant, T)>);

impl<T: Clone> Versions<T> {
    pub fn current(&self) -> &T {
        &self.0[self.version()].1
    }

    pub fn version(&self) -> usize {
        self.0.len() - 1
    }

    pub fn change(&mut self, change: impl FnOnce(&mut T)) {
        let mut value = self.current().clone();
        change(&mut value);
        self.0.push((Instant::now(), value));
    }

    /// The values from version `first` on that were in force at most `age` ago.
    pub fn recent(&self, first: usize, age: Duration) -> impl Iterator<Item = &T> {
        let oldest = self
            .0
            .iter()
            .rposition(|(set, _)| set.elapsed() > age)
            .unwrap_or(0);
        self.0[oldest.max(first)..].iter().map(|(_, value)| value)
    }
}

impl Machine {
    pub fn new(seed: u64) -> Self {
        let began = Instant::now();
        let images = IMAGES
            .iter()
            .zip(["x", "y"])
            .map(|(it, id)| (image(it), ImageId(id.into())))
            .collect();
        Self(Arc::new(Mutex::new(Host {
            rng: fastrand::Rng::with_seed(seed),
            began,
            specs: Versions(vec![(began, Specs::default())]),
            images: Versions(vec![(began, images)]),
            containers: BTreeMap::new(),
            starting: BTreeMap::new(),
            work: BTreeMap::new(),
            files_held: BTreeSet::new(),
            unanswered: Vec::new(),
            admitted: Vec::new(),
            disk: SimulatedDisk::default(),
            last_active: BTreeMap::new(),
            report: Report::default(),
            daemon: None,
            faults: Faults::default(),
            calls: Vec::new(),
            turnover: (0, 0),
            removes_on_stop: false,
            last_listing: Vec::new(),
            listing_failed_at: None,
            last_killed_at: None,
            violations: Vec::new(),
            log: Vec::new(),
        })))
    }

    pub fn host(&self) -> MutexGuard<'_, Host> {
        self.0.lock()
    }
}

impl Host {
    pub fn note(&mut self, what: impl Display) {
        self.log
            .push(format!("{:>7} {what}", self.began.elapsed().as_millis()));
    }

    pub fn catalog(&self) -> &Catalog {
        &self.specs.current().catalog
    }

    pub fn controller(&self) -> Option<&Controller> {
        self.daemon.as_ref().map(|daemon| &daemon.controller)
    }

    pub fn is_unlucky(&mut self) -> bool {
        self.rng.f64() < self.faults.rate
    }

    pub fn millis(&mut self, most: u64) -> Duration {
        Duration::from_millis(self.rng.u64(1..=most))
    }

    /// Patches a conversation, or with the name `default` the Runtime. `null` deletes it.
    pub fn write(&mut self, record: &str, fields: Value) {
        self.note(format_args!("write {record} {fields}"));
        let key = Key::new(
            if record == "default" {
                Kind::Runtime
            } else {
                Kind::Conversation
            },
            &name(record),
        );
        self.specs.change(|specs| {
            if fields.is_null() {
                specs.delete(&key)
            } else {
                specs.patch(&key, fields)
            }
        });
        if let Some(controller) = self.controller() {
            controller.records_changed(vec![key]);
        }
    }

    /// Sends an engine event, unless it is dropped.
    pub fn announce(&mut self, event: fn(&Controller)) {
        if !self.is_unlucky() && !self.faults.is_due(Mishap::DroppedEvent) {
            self.controller().map(event);
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Listed> {
        self.containers
            .values()
            .filter(|it| it.live)
            .map(|it| &it.listed)
    }

    pub fn is_live(&self, container: &ContainerName) -> bool {
        self.containers.get(container).is_some_and(|it| it.live)
    }

    pub fn live_work(&self) -> impl Iterator<Item = &Work> {
        self.work.values().filter(|work| work.ends > Instant::now())
    }

    pub fn set_state(&mut self, container: &ContainerName, state: EngineState) {
        if let Some(instance) = self.containers.get_mut(container) {
            instance.listed.state = state;
            self.announce(Controller::containers_changed);
        }
    }

    /// Ends a container and all that runs in it.
    pub fn halt(&mut self, container: &ContainerName) {
        let Some(instance) = self.containers.get_mut(container) else {
            return;
        };
        (instance.live, instance.leftovers) = (false, Leftovers::default());
        instance.frozen = false;
        if std::mem::take(&mut instance.connected)
            && let Some(controller) = self.controller()
        {
            controller.supervisor(container, None);
        }
        self.work
            .retain(|_, work| work.container.as_ref() != Some(container));
        self.set_state(container, EngineState::Stopped);
    }
}
