//! What readers see: every object as it stands, and the recent changes that watches resume from.
//!
//! Watchers read the shared journal at their own pace, so a slow one costs nothing and holds up nobody.
//! One that falls off its end is told to list again.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use berth_specs::{Name, Timestamp, json::json_size};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Body, Object, Resource};

/// How many changes a journal keeps, and how many bytes of replaced records at most.
const KEPT: usize = 1024;
const MAX_WEIGHT: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct Change {
    pub version: u64,
    pub before: Option<Arc<Object>>,
    pub after: Option<Arc<Object>>,
}

impl Change {
    /// The size of the record that only the journal still holds.
    fn weight(&self) -> usize {
        let [before, after] = [&self.before, &self.after].map(|side| match &side.as_ref()?.body {
            Body::Record(record, _) => Some(record),
            _ => None,
        });
        before
            .filter(|before| after.is_none_or(|after| !Arc::ptr_eq(before, after)))
            .map_or(0, json_size)
    }
}

struct Shelf {
    objects: BTreeMap<Name, Arc<Object>>,
    /// Each change with its weight, and the sum of those.
    journal: VecDeque<(Change, usize)>,
    weight: usize,
    /// Every change after this version is in the journal.
    complete_after: u64,
    changed: watch::Sender<()>,
}

struct Shelves {
    version: u64,
    shelves: BTreeMap<Resource, Shelf>,
}

pub struct View(Mutex<Shelves>);

/// The version that a watch asked for is no longer in the journal.
#[derive(Debug)]
pub struct TooOld;

impl View {
    /// Versions go on from the clock in microseconds, and never below `floor`, so that none is used
    /// twice although status changes are not stored.
    pub fn new(floor: u64) -> Self {
        let version = floor.max(Timestamp::now().since(Timestamp::EPOCH).as_micros() as u64);
        let shelf = || Shelf {
            objects: BTreeMap::new(),
            journal: VecDeque::new(),
            weight: 0,
            complete_after: version,
            changed: watch::Sender::new(()),
        };
        Self(Mutex::new(Shelves {
            version,
            shelves: Resource::all()
                .map(|resource| (resource, shelf()))
                .collect(),
        }))
    }

    /// A version that is later than any so far.
    pub fn next_version(&self) -> u64 {
        let mut all = self.0.lock();
        all.version += 1;
        all.version
    }

    pub fn get(&self, resource: Resource, name: &Name) -> Option<Arc<Object>> {
        self.0.lock().shelves[&resource].objects.get(name).cloned()
    }

    /// The objects whose names come `after` the given one, and the version that they stand at.
    pub fn list(
        &self,
        resource: Resource,
        after: Option<&Name>,
        limit: usize,
        keep: impl Fn(&Object) -> bool,
    ) -> (Vec<Arc<Object>>, u64) {
        let all = self.0.lock();
        let range = all.shelves[&resource].objects.range((
            after.map_or(Bound::Unbounded, Bound::Excluded),
            Bound::Unbounded,
        ));
        (
            range
                .map(|(_, object)| object)
                .filter(|object| keep(object))
                .take(limit)
                .cloned()
                .collect(),
            all.version,
        )
    }

    pub fn all(&self, resource: Resource) -> Vec<Arc<Object>> {
        self.list(resource, None, usize::MAX, |_| true).0
    }

    /// Up to `limit` changes that came after `version`.
    pub fn changes(
        &self,
        resource: Resource,
        version: u64,
        limit: usize,
    ) -> Result<Vec<Change>, TooOld> {
        let all = self.0.lock();
        let Shelf {
            journal,
            complete_after,
            ..
        } = &all.shelves[&resource];
        if !(*complete_after..=all.version).contains(&version) {
            return Err(TooOld);
        }
        Ok(journal
            .range(journal.partition_point(|(change, _)| change.version <= version)..)
            .take(limit)
            .map(|(change, _)| change.clone())
            .collect())
    }

    pub fn subscribe(&self, resource: Resource) -> watch::Receiver<()> {
        self.0.lock().shelves[&resource].changed.subscribe()
    }

    /// Empties the journals. A watcher that has not read all of its own is told to list again.
    pub(super) fn forget_changes(&self) {
        for shelf in self.0.lock().shelves.values_mut() {
            if let Some((last, _)) = shelf.journal.back() {
                shelf.complete_after = last.version;
            }
            (shelf.journal, shelf.weight) = (VecDeque::new(), 0);
        }
    }

    pub(super) fn put(&self, body: Body) {
        let (resource, name) = (body.resource(), body.metadata().name.clone());
        let mut all = self.0.lock();
        if all.shelves[&resource]
            .objects
            .get(&name)
            .is_none_or(|object| object.body != body)
        {
            let object = Arc::new(Object {
                version: all.version + 1,
                body,
            });
            all.change(resource, name, Some(object));
        }
    }

    pub(super) fn remove(&self, resource: Resource, name: &Name) {
        let mut all = self.0.lock();
        if all.shelves[&resource].objects.contains_key(name) {
            all.change(resource, name.clone(), None);
        }
    }
}

impl Shelves {
    fn change(&mut self, resource: Resource, name: Name, after: Option<Arc<Object>>) {
        self.version += 1;
        let Some(shelf) = self.shelves.get_mut(&resource) else {
            return;
        };
        let before = match &after {
            Some(object) => shelf.objects.insert(name, object.clone()),
            None => shelf.objects.remove(&name),
        };
        let change = Change {
            version: self.version,
            before,
            after,
        };
        let weight = change.weight();
        shelf.weight += weight;
        shelf.journal.push_back((change, weight));
        // One apply may change every conversation at once, and watchers should live through that.
        let keep = KEPT
            + if matches!(resource, Resource::Records(_)) {
                shelf.objects.len()
            } else {
                0
            };
        while (shelf.journal.len() > keep || shelf.weight > MAX_WEIGHT)
            && let Some((oldest, weight)) = shelf.journal.pop_front()
        {
            (shelf.complete_after, shelf.weight) = (oldest.version, shelf.weight - weight);
        }
        shelf.changed.send_replace(());
    }
}
