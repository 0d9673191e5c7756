//! What is known of the disks, and of what each conversation keeps on them. [`crate::planner`] acts on it.
//!
//! Asking a disk for its free space is cheap, and walking a conversation's files is not. So the disks are watched
//! while anything runs, and a conversation is measured only when they show that it may have grown too far.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use berth_specs::{Policy, Refusal, Timestamp};

/// Berth keeps a sixteenth of a disk's inodes free, and no more than this.
const MOST_SPARE_FILES: u64 = 100_000;

/// Tells the host's disks apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskId(pub u64);

/// The two things that a disk can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Bytes,
    Files,
}

impl Resource {
    pub const BOTH: [Self; 2] = [Self::Bytes, Self::Files];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub bytes: u64,
    pub files: u64,
}

impl Amount {
    pub fn of(self, resource: Resource) -> u64 {
        match resource {
            Resource::Bytes => self.bytes,
            Resource::Files => self.files,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    pub id: DiskId,
    pub path: PathBuf,
    pub size: Amount,
    pub free: Amount,
    /// Whether Berth itself needs it. If not, it holds only shared folders.
    pub is_own: bool,
}

impl Disk {
    /// What is to stay free.
    pub fn minimum(&self, policy: &Policy, resource: Resource) -> u64 {
        match resource {
            Resource::Bytes => policy.min_free_disk.0,
            Resource::Files => minimum_files(self.size.files),
        }
    }

    pub fn is_below_minimum(&self, policy: &Policy, resource: Resource) -> bool {
        self.free.of(resource) < self.minimum(policy, resource)
    }

    /// With less than this free, the disk is *tight*, and conversations that grow on it are paused. It lies above
    /// the minimum because finding the writer takes a moment.
    pub fn tight_below(&self, policy: &Policy, resource: Resource) -> u64 {
        let minimum = self.minimum(policy, resource);
        match resource {
            Resource::Bytes => tight_below(minimum),
            // A small disk's inodes go in a second.
            Resource::Files => 3 * minimum,
        }
    }
}

/// How many inodes are to stay free on a disk that has `files` in all.
pub fn minimum_files(files: u64) -> u64 {
    MOST_SPARE_FILES.min(files / 16)
}

/// [`Disk::tight_below`], for bytes.
pub fn tight_below(minimum: u64) -> u64 {
    minimum.saturating_add(minimum / 4)
}

/// The last look at the disks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Disks {
    pub all: Vec<Disk>,
    /// When it was asked for.
    pub seen_at: Option<Timestamp>,
    pub is_asking: bool,
    /// Whether the next look is due at once, as at a resync.
    pub is_stale: bool,
    /// Since when, after that look, something may have been writing.
    pub busy_since: Option<Timestamp>,
}

impl Disks {
    pub fn get(&self, id: DiskId) -> Option<&Disk> {
        self.all.iter().find(|disk| disk.id == id)
    }

    pub fn free(&self) -> BTreeMap<DiskId, Amount> {
        self.all.iter().map(|disk| (disk.id, disk.free)).collect()
    }

    /// Each disk that is tight, with what it lacks.
    pub fn tight(&self, policy: &Policy) -> Vec<(&Disk, Resource)> {
        let mut tight = Vec::new();
        for disk in &self.all {
            for resource in Resource::BOTH {
                if disk.free.of(resource) < disk.tight_below(policy, resource) {
                    tight.push((disk, resource));
                }
            }
        }
        tight
    }
}

/// What one conversation keeps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Footprint {
    pub by_disk: BTreeMap<DiskId, Amount>,
    /// A counter of the bytes that its processes have written to any disk. It shows the growth that no walk can
    /// see, such as that of a deleted file which is still open.
    pub written: u64,
    /// Whether it has folders that could not be read.
    pub has_closed_folders: bool,
}

impl Footprint {
    pub fn bytes(&self) -> u64 {
        self.by_disk.values().map(|amount| amount.bytes).sum()
    }

    pub fn on(&self, disk: DiskId, resource: Resource) -> u64 {
        self.by_disk.get(&disk).map_or(0, |it| it.of(resource))
    }
}

/// The moment at which a measuring began.
#[derive(Clone, Debug, PartialEq)]
pub struct Moment {
    pub time: Timestamp,
    pub free: BTreeMap<DiskId, Amount>,
}

impl Moment {
    /// How much of the disk has been taken since, by anyone.
    pub fn taken_since(&self, disk: &Disk, resource: Resource) -> u64 {
        let then = self.free.get(&disk.id).map_or(0, |it| it.of(resource));
        then.saturating_sub(disk.free.of(resource))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Measurement {
    pub footprint: Footprint,
    pub began: Moment,
    pub took: Duration,
}

/// One conversation's standing with the disks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    pub latest: Option<Measurement>,
    /// Growth on a tight disk counts from here: the first measurement since it became tight, or since a pause.
    pub baseline: Option<Measurement>,
    /// The size above which it is paused, if that is more than `limits.disk`. A conversation that is over its limit
    /// already must be able to take a turn that cleans up.
    pub tolerated: u64,
    pub measuring: Option<Moment>,
    /// When it first worked after the latest measuring began.
    pub worked_at: Option<Timestamp>,
    /// The bytes that all disks have lost since then. It cannot have grown by more.
    pub disks_lost: u64,
    pub pause: Option<Pause>,
}

impl Account {
    /// The measured growth since the baseline.
    pub fn growth(&self, disk: DiskId, resource: Resource) -> u64 {
        let (Some(before), Some(after)) = (&self.baseline, &self.latest) else {
            return 0;
        };
        let before = before.footprint.on(disk, resource);
        after.footprint.on(disk, resource).saturating_sub(before)
    }

    pub fn bytes(&self) -> Option<u64> {
        Some(self.latest.as_ref()?.footprint.bytes())
    }
}

/// Why a conversation's runs are paused.
#[derive(Clone, Debug, PartialEq)]
pub struct Pause {
    pub cause: Cause,
    /// What its owner is told. It names no other conversation.
    pub refusal: Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// It keeps more than `limits.disk`.
    Limit,
    /// It grew on a tight disk, and goes on once that has `until_free`.
    TightDisk {
        disk: DiskId,
        resource: Resource,
        until_free: u64,
    },
    /// An earlier daemon paused it.
    Earlier,
}
