//! Lets a sink that has an earlier copy pass over what has not changed, whole folders included.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use super::walk::Found;

/// How far the time that a file system gives a change can lag behind the clock.
pub const FINE_TICK: Duration = Duration::from_millis(11);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// What a reader says of an entry before it reads it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    /// Changes whenever the entry does, or anything under it. `None` if a change might not show.
    pub stamp: Option<u64>,
    /// The same for all the names of one file.
    pub inode: u64,
    pub links: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The sink has it as it is, so it is not read.
    Unchanged,
    Changed,
    /// The sink has nothing at or under this path.
    New,
}

/// Whether the entry's last change was surely before `time`. Any later one then gives it another time.
pub(super) fn changed_before(stat: &Stat, time: SystemTime) -> bool {
    let tick = if stat.st_ctime_nsec == 0 {
        COARSE_TICK
    } else {
        FINE_TICK
    };
    let changed = Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32);
    time.duration_since(UNIX_EPOCH)
        .is_ok_and(|time| changed + tick <= time)
}

/// The stamps of a tree.
pub(super) struct Stamps {
    /// `None` on a file system where changes can go unnoticed.
    settled_before: Option<SystemTime>,
    /// By device and inode.
    folders: HashMap<(u64, u64), u64>,
}

impl Stamps {
    /// Looks at every entry, and opens only folders.
    pub fn of(top: &Found, settled_before: Option<SystemTime>) -> Self {
        let mut stamps = Self {
            settled_before,
            folders: HashMap::new(),
        };
        if settled_before.is_some() {
            stamps.add(top);
        }
        stamps
    }

    pub fn offer(&self, found: &Found) -> Offer {
        let stamp = match found.kind() {
            FileType::Directory => self
                .folders
                .get(&(found.stat.st_dev, found.stat.st_ino))
                .copied(),
            _ => self.own_stamp(&found.stat),
        };
        Offer {
            stamp,
            inode: found.stat.st_ino,
            links: found.stat.st_nlink as _,
        }
    }

    /// The device is left out, since its number can change at a reboot.
    fn own_stamp(&self, stat: &Stat) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        (stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec).hash(&mut hasher);
        changed_before(stat, self.settled_before?).then(|| hasher.finish())
    }

    fn add(&mut self, found: &Found) -> Option<u64> {
        let own = self.own_stamp(&found.stat);
        if found.kind() != FileType::Directory {
            return own;
        }
        let folder = found.open_folder().ok()?;
        let (mut hasher, mut is_settled) = (DefaultHasher::new(), own.is_some());
        own.hash(&mut hasher);
        for name in &folder.names {
            let stamp = folder
                .find(name, found.path)
                .ok()
                .flatten()
                .and_then(|child| self.add(&child));
            is_settled &= stamp.is_some();
            (name, stamp).hash(&mut hasher);
        }
        let stamp = is_settled.then(|| hasher.finish())?;
        self.folders
            .insert((found.stat.st_dev, found.stat.st_ino), stamp);
        Some(stamp)
    }
}
