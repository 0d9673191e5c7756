//! What a tree holds, and how much room it takes.

use std::{collections::HashSet, ffi::OsStr, io, path::Path};

use rustix::fs::{Access, AtFlags, FileType, accessat};
use serde::{Deserialize, Serialize};

use super::{
    beneath::{open_root, split},
    walk::{Found, walk},
};

/// How much of a disk a tree takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extent {
    pub bytes: u64,
    pub files: u64,
    /// Whether a folder in it could not be read, and was passed over.
    pub has_closed_folders: bool,
}

impl Extent {
    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.files += other.files;
        self.has_closed_folders |= other.has_closed_folders;
    }
}

/// Its path, its size, and when it was modified, in seconds and nanoseconds.
pub type ListedFile = (String, u64, (i64, i64));

/// How many bytes of disk a tree takes.
pub fn size(path: &Path) -> u64 {
    extent(path).bytes
}

/// What is mounted in the tree from another disk is left out.
pub fn extent(path: &Path) -> Extent {
    let mut device = None;
    let mut extent = Extent::default();
    let mut linked = HashSet::new();
    let mut add = |found: &Found| {
        let is_folder = found.kind() == FileType::Directory;
        if is_folder && *device.get_or_insert(found.stat.st_dev) != found.stat.st_dev {
            return Ok(false);
        }
        if is_folder || found.stat.st_nlink == 1 || linked.insert(found.stat.st_ino) {
            extent.bytes += found.stat.st_blocks as u64 * 512;
            extent.files += 1;
        }
        let needed = Access::READ_OK | Access::EXEC_OK;
        let is_open = is_folder
            && !found.is_too_deep()
            && accessat(found.parent, found.name, needed, AtFlags::empty()).is_ok();
        extent.has_closed_folders |= is_folder && !is_open;
        Ok(is_open)
    };
    split(path)
        .and_then(|(parent, name)| walk(&open_root(parent)?, name, "".as_ref(), &mut add))
        .ok();
    extent
}

/// The path, the size and the time of the first `most` plain files under the folder `name` in `parent`.
pub fn list(parent: &Path, name: &OsStr, most: usize) -> io::Result<Vec<ListedFile>> {
    let mut files = Vec::new();
    walk(&open_root(parent)?, name, "".as_ref(), &mut |found| {
        if found.kind() == FileType::RegularFile && files.len() < most {
            files.push((
                found.path.to_string_lossy().into_owned(),
                found.stat.st_size as u64,
                (found.stat.st_mtime, found.stat.st_mtime_nsec as i64),
            ));
        }
        Ok(files.len() < most)
    })?;
    Ok(files)
}
