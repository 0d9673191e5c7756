//! Opens what lies under a folder, one name at a time.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Component, Path},
};

use rustix::fs::{Mode, OFlags, mkdirat, openat};

/// The folder that holds `path`, and its name there.
pub fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent()
        .zip(path.file_name())
        .ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

/// Opens a folder that the caller trusts, following links.
pub fn open_root(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        path,
        OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

pub(super) fn open_folder(parent: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat(
        parent,
        name,
        OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Opens whatever is there for reading. It does not wait if that has just become a FIFO.
pub(super) fn open_file(parent: impl AsFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?.into())
}

/// A descriptor that stands for one entry, so that a change to the entry cannot be led elsewhere.
pub(super) fn pin(parent: impl AsFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat(
        parent,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

pub(super) fn set_mode(pinned: &OwnedFd, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::chmod(
        format!("/proc/self/fd/{}", pinned.as_raw_fd()),
        Mode::from_raw_mode(mode),
    )?)
}

/// The names in `relative`, which may neither be absolute nor climb.
pub(super) fn steps(relative: &Path) -> io::Result<Vec<&OsStr>> {
    let mut names = Vec::new();
    for part in relative.components() {
        match part {
            Component::Normal(name) => names.push(name),
            Component::CurDir => {}
            _ => {
                let message = format!("{} leads out of its folder", relative.display());
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        }
    }
    Ok(names)
}

/// Opens the folder at `relative` under `root`.
pub fn folder_beneath(root: impl AsFd, relative: &Path) -> io::Result<OwnedFd> {
    let mut folder = root.as_fd().try_clone_to_owned()?;
    for name in steps(relative)? {
        folder = open_folder(&folder, name)?;
    }
    Ok(folder)
}

/// Like [`folder_beneath`], and makes the folders that are missing, for their owner alone.
pub fn make_beneath(root: impl AsFd, relative: &Path) -> io::Result<OwnedFd> {
    let mut folder = root.as_fd().try_clone_to_owned()?;
    for name in steps(relative)? {
        mkdirat(&folder, name, Mode::RWXU).ok();
        folder = open_folder(&folder, name)?;
    }
    Ok(folder)
}

/// Opens the plain file at `relative` under `root`, for reading.
pub fn file_beneath(root: impl AsFd, relative: &Path) -> io::Result<File> {
    steps(relative)?;
    let (parent, name) = split(relative)?;
    let file = open_file(folder_beneath(root, parent)?, name)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "not a plain file",
        ));
    }
    Ok(file)
}

/// The plain file at `relative` under the folder `name` in `parent`.
pub fn file_in(parent: &Path, name: &Path, relative: &Path) -> io::Result<File> {
    file_beneath(folder_beneath(open_root(parent)?, name)?, relative)
}
