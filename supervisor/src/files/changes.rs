//! Tells what has changed in a tree since the early pass over it.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    hash::{BuildHasher, RandomState},
    os::fd::OwnedFd,
    path::Path,
};

use rustix::fs::{Stat, fstatfs, syncfs};

use super::{beneath::open_folder, walk::Found};

/// Changes whenever the entry does.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Version {
    device: u64,
    inode: u64,
    size: i64,
    changed: (i64, i64),
}

impl Version {
    pub fn of(stat: &Stat) -> Self {
        Self {
            device: stat.st_dev,
            inode: stat.st_ino,
            size: stat.st_size,
            changed: (stat.st_ctime, stat.st_ctime_nsec as i64),
        }
    }
}

pub(super) fn expose_mapped_writes(parent: &OwnedFd, name: &OsStr) -> bool {
    is_on_disk(parent, name) && open_folder(parent, name).is_ok_and(|tree| syncfs(tree).is_ok())
}

pub(super) fn is_on_disk(parent: &OwnedFd, name: &OsStr) -> bool {
    open_folder(parent, name)
        .is_ok_and(|tree| fstatfs(tree).is_ok_and(|found| found.f_type != libc::TMPFS_MAGIC))
}

/// What an early pass has copied. It holds only hashes, which keeps a tree of millions of files small in memory.
#[derive(Default)]
pub(super) struct EarlyCopy {
    by_path: HashMap<u64, Copied>,
    hasher: RandomState,
}

struct Copied {
    /// `None` if the entry has to be copied again, whether or not it changes.
    version: Option<u64>,
    /// How many entries of a folder were copied.
    children: u32,
}

impl EarlyCopy {
    /// `is_final` says that the copy can be kept for as long as the entry's version stays the same.
    pub fn add(&mut self, found: &Found, is_final: bool, children: u32) {
        let version = is_final.then(|| self.version_of(found));
        self.by_path
            .insert(self.key(found.path), Copied { version, children });
    }

    /// Whether the entry was copied as it now is.
    pub fn is_up_to_date(&self, found: &Found) -> bool {
        self.get(found.path)
            .is_some_and(|copied| copied.version == Some(self.version_of(found)))
    }

    /// Whether entries of `folder` were copied that are not among the `names` that it now has.
    pub fn has_more_than(&self, folder: &Path, names: &[OsString]) -> bool {
        let Some(copied) = self.get(folder) else {
            return false;
        };
        let still_there = names
            .iter()
            .filter(|name| self.get(&folder.join(name)).is_some());
        still_there.count() < copied.children as usize
    }

    fn get(&self, path: &Path) -> Option<&Copied> {
        self.by_path.get(&self.key(path))
    }

    fn key(&self, path: &Path) -> u64 {
        self.hasher.hash_one(path.as_os_str())
    }

    fn version_of(&self, found: &Found) -> u64 {
        self.hasher.hash_one(Version::of(&found.stat))
    }
}
