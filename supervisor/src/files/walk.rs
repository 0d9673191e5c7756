//! The one way down a tree.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use rustix::fs::{AtFlags, FileType, RawDir, Stat, fstat, statat};

use super::beneath::{open_folder, pin, set_mode};

/// How deep a tree may be. Each level holds a descriptor.
pub(super) const MAX_DEPTH: usize = 512;

/// One thing that a walk has found.
pub struct Found<'a> {
    pub parent: &'a OwnedFd,
    pub name: &'a OsStr,
    /// What the walk calls it. Nothing is ever opened by this path.
    pub path: &'a Path,
    pub stat: Stat,
    depth: usize,
}

/// An open folder, and the names that were in it, in order.
pub(super) struct Folder {
    pub descriptor: OwnedFd,
    pub names: Vec<OsString>,
    depth: usize,
}

/// An entry whose owner has been given permissions. Dropping this takes them away again.
pub(super) struct Unlocked {
    pinned: OwnedFd,
    mode: u32,
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        set_mode(&self.pinned, self.mode).ok();
    }
}

impl<'a> Found<'a> {
    pub(super) fn top(parent: &'a OwnedFd, name: &'a OsStr, path: &'a Path) -> io::Result<Self> {
        let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(Self {
            parent,
            name,
            path,
            stat,
            depth: 0,
        })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// Whether it is a folder that a walk cannot go into.
    pub(super) fn is_too_deep(&self) -> bool {
        self.kind() == FileType::Directory && self.depth >= MAX_DEPTH
    }

    pub(super) fn open_folder(&self) -> io::Result<Folder> {
        if self.is_too_deep() {
            return Err(io::Error::other(format!(
                "it lies {MAX_DEPTH} folders deep"
            )));
        }
        let descriptor = open_folder(self.parent, self.name)?;
        // A folder that can be listed but not entered fails here, and not at each of its entries.
        statat(&descriptor, ".", AtFlags::empty())?;
        Ok(Folder {
            names: names(&descriptor)?,
            descriptor,
            depth: self.depth,
        })
    }

    /// Adds `permissions` to its mode, and returns a descriptor that stands for it.
    pub(super) fn permit(&self, permissions: u32) -> io::Result<OwnedFd> {
        let pinned = pin(self.parent, self.name)?;
        if fstat(&pinned)?.st_mode != self.stat.st_mode {
            return Err(io::Error::other("it was swapped"));
        }
        set_mode(&pinned, self.stat.st_mode | permissions)?;
        Ok(pinned)
    }

    /// Adds `permissions` to its mode for a while.
    pub(super) fn unlock(&self, permissions: u32) -> io::Result<Unlocked> {
        Ok(Unlocked {
            pinned: self.permit(permissions)?,
            mode: self.stat.st_mode,
        })
    }
}

impl Folder {
    /// Looks at one of its [`names`](Self::names). `None` if that has vanished.
    pub fn find<'a>(&'a self, name: &'a OsStr, path: &'a Path) -> io::Result<Option<Found<'a>>> {
        match Found::top(&self.descriptor, name, path) {
            Ok(found) => Ok(Some(Found {
                depth: self.depth + 1,
                ..found
            })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub(super) fn names(folder: &OwnedFd) -> io::Result<Vec<OsString>> {
    let mut buffer = Vec::with_capacity(32 << 10);
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    let mut names = Vec::new();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            names.push(name.to_owned());
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// Visits `name` in `parent`, calling it `path`, and then in name order all that lies under it. `visit`
/// says whether to go into a folder. What vanishes or is swapped on the way is passed over.
pub fn walk(
    parent: &OwnedFd,
    name: &OsStr,
    path: &Path,
    visit: &mut dyn FnMut(&Found) -> io::Result<bool>,
) -> io::Result<()> {
    let top = Found::top(parent, name, path).map_err(|error| at(path, error))?;
    descend(&top, visit)
}

fn descend(found: &Found, visit: &mut dyn FnMut(&Found) -> io::Result<bool>) -> io::Result<()> {
    let goes_in = visit(found).map_err(|error| at(found.path, error))?;
    if !goes_in || found.kind() != FileType::Directory {
        return Ok(());
    }
    let folder = found.open_folder().map_err(|error| at(found.path, error))?;
    for name in &folder.names {
        let path = found.path.join(name);
        let Some(child) = folder.find(name, &path).map_err(|error| at(&path, error))? else {
            continue;
        };
        match descend(&child, visit) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) => {}
            walked => walked?,
        }
    }
    Ok(())
}

/// The error, with the path at which it happened.
pub(super) fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
