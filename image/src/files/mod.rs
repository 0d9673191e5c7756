//! Copies trees that someone else may be changing, as tar archives, and never follows a link in them.
//!
//! Every step starts from an open folder and names one entry, so no swap can lead it out of the tree.

mod pack;
mod unpack;

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Component, Path},
};

use rustix::fs::{Access, AtFlags, Dir, FileType, Mode, OFlags, Stat, accessat, openat, statat};

pub use self::{
    pack::{Packer, append_symlink},
    unpack::Unpacker,
};

/// How deep a tree may be. Each level holds a descriptor.
const MAX_DEPTH: usize = 512;

/// The name of an entry in a volume's archive that is no file of it, but says what is left out.
pub const NOTE: &str = "note";

/// The folder that holds `path`, and its name there.
pub fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

/// Opens a folder that the caller trusts, following links.
pub fn open_root(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn open_folder(parent: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

/// The names in `relative`, which may neither be absolute nor climb.
fn steps(relative: &Path) -> io::Result<Vec<&OsStr>> {
    let step = |part| match part {
        Component::Normal(name) => Ok(name),
        _ => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("{} leads out of its folder", relative.display()),
        )),
    };
    relative.components().filter(|part| *part != Component::CurDir).map(step).collect()
}

/// Opens the folder at `relative` under `root`.
pub fn folder_beneath(root: impl AsFd, relative: &Path) -> io::Result<OwnedFd> {
    steps(relative)?.into_iter().try_fold(root.as_fd().try_clone_to_owned()?, open_folder)
}

/// Like [`folder_beneath`], and makes the folders that are missing, for their owner alone.
pub fn make_beneath(root: impl AsFd, relative: &Path) -> io::Result<OwnedFd> {
    steps(relative)?.into_iter().try_fold(root.as_fd().try_clone_to_owned()?, |parent, name| {
        rustix::fs::mkdirat(&parent, name, Mode::RWXU).ok();
        open_folder(parent, name)
    })
}

/// Opens the plain file at `relative` under `root`, for reading.
pub fn file_beneath(root: impl AsFd, relative: &Path) -> io::Result<File> {
    steps(relative)?;
    let (parent, name) = split(relative)?;
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(openat(folder_beneath(root, parent)?, name, flags, Mode::empty())?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidInput, "not a plain file"))
    }
}

/// One thing that a [`walk`] has found.
pub struct Found<'a> {
    pub parent: &'a OwnedFd,
    pub name: &'a OsStr,
    pub path: &'a Path,
    pub stat: &'a Stat,
}

impl Found<'_> {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// Whether it is a folder that a walk cannot go into.
    fn is_too_deep(&self) -> bool {
        self.kind() == FileType::Directory && self.path.components().count() >= MAX_DEPTH
    }

    /// Gives its owner every permission.
    fn unlock(&self) -> io::Result<OwnedFd> {
        let pinned = pin(self.parent, self.name)?;
        if rustix::fs::fstat(&pinned)?.st_mode != self.stat.st_mode {
            return Err(io::Error::other("it was swapped"));
        }
        set_mode(&pinned, self.stat.st_mode | 0o700).map(|()| pinned)
    }
}

/// A descriptor that stands for one entry, so that a change to it cannot be led elsewhere.
fn pin(parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

fn set_mode(pinned: &OwnedFd, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::chmod(format!("/proc/self/fd/{}", pinned.as_raw_fd()), Mode::from_raw_mode(mode))?)
}

/// Visits `name` in `parent`, calling it `path`, and then in name order all that lies under it. `visit`
/// says whether to go into a folder. What vanishes on the way is passed over.
pub fn walk(
    parent: &OwnedFd,
    name: &OsStr,
    path: &Path,
    visit: &mut dyn FnMut(&Found) -> io::Result<bool>,
) -> io::Result<()> {
    let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    if path.components().count() > MAX_DEPTH {
        return Err(named(io::Error::other(format!("more than {MAX_DEPTH} folders deep"))));
    }
    let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map_err(|error| named(error.into()))?;
    let found = Found { parent, name, path, stat: &stat };
    if !visit(&found).map_err(named)? || found.kind() != FileType::Directory {
        return Ok(());
    }
    let folder = open_folder(parent, name).map_err(named)?;
    for name in names(&folder).map_err(named)? {
        match walk(&folder, &name, &path.join(&name), visit) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            walked => walked?,
        }
    }
    Ok(())
}

fn names(folder: &OwnedFd) -> io::Result<Vec<std::ffi::OsString>> {
    use std::os::unix::ffi::OsStrExt;
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
    }
    names.retain(|name| name != "." && name != "..");
    names.sort_unstable();
    Ok(names)
}

/// How many bytes of disk a tree takes. What cannot be read is passed over.
pub fn size(path: &Path) -> u64 {
    let (mut size, mut linked) = (0, std::collections::HashSet::new());
    let mut add = |found: &Found| {
        if found.stat.st_nlink == 1 || found.kind() == FileType::Directory || linked.insert(found.stat.st_ino)
        {
            size += found.stat.st_blocks as u64 * 512;
        }
        Ok(found.kind() == FileType::Directory
            && !found.is_too_deep()
            && accessat(found.parent, found.name, Access::READ_OK | Access::EXEC_OK, AtFlags::empty())
                .is_ok())
    };
    split(path).and_then(|(parent, name)| walk(&open_root(parent)?, name, "".as_ref(), &mut add)).ok();
    size
}

/// The plain file at `relative` under the folder `name` in `parent`.
pub fn file_in(parent: &Path, name: &Path, relative: &Path) -> io::Result<File> {
    file_beneath(folder_beneath(open_root(parent)?, name)?, relative)
}

/// The path and the size of the first `most` plain files under the folder `name` in `parent`.
pub fn list(parent: &Path, name: &OsStr, most: usize) -> io::Result<Vec<(String, u64)>> {
    let mut files = Vec::new();
    walk(&open_root(parent)?, name, "".as_ref(), &mut |found| {
        if found.kind() == FileType::RegularFile && files.len() < most {
            files.push((found.path.to_string_lossy().into_owned(), found.stat.st_size as u64));
        }
        Ok(files.len() < most)
    })?;
    Ok(files)
}

/// Removes a file or a whole tree, also one whose folders are read-only, as package caches are.
pub fn remove(path: &Path) -> io::Result<()> {
    let (parent, name) = split(path)?;
    if !std::fs::symlink_metadata(path)?.is_dir() {
        return std::fs::remove_file(path);
    }
    let (parent, mut is_flat) = (open_root(parent)?, false);
    while !std::mem::replace(&mut is_flat, true) {
        walk(&parent, name, name.as_ref(), &mut |found| {
            if found.kind() == FileType::Directory && found.stat.st_mode & 0o700 != 0o700 {
                found.unlock()?;
            }
            // What is too deep is moved to the top, for the next round.
            if found.is_too_deep() {
                rustix::fs::renameat(
                    found.parent,
                    found.name,
                    open_folder(&parent, name)?,
                    fastrand::u128(..).to_string(),
                )?;
                is_flat = false;
            }
            Ok(!found.is_too_deep())
        })?;
    }
    std::fs::remove_dir_all(path)
}

#[cfg(test)]
mod tests;
