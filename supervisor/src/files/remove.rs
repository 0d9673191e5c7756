//! Removes and replaces whole trees, also ones whose folders are read-only, as package caches are.

use std::{ffi::OsStr, io, os::fd::OwnedFd, path::Path};

use rustix::{
    fs::{AtFlags, FileType, RenameFlags, renameat, renameat_with, unlinkat},
    io::Errno,
};

use super::{
    beneath::{open_folder, open_root, split},
    walk::{Found, at},
};

/// Removes a file or a whole tree. If something in it cannot be removed, all the rest is.
pub fn remove(path: &Path) -> io::Result<()> {
    let (parent, name) = split(path)?;
    remove_in(&open_root(parent)?, name, path)
}

/// Removes `name` in `parent`, which errors call `path`.
pub(super) fn remove_in(parent: &OwnedFd, name: &OsStr, path: &Path) -> io::Result<()> {
    loop {
        let top = Found::top(parent, name, path)?;
        if remove_found(&top, &top)? {
            return Ok(());
        }
    }
}

/// Says whether `found` is gone. A folder that lies too deep is moved into `top`, for another round.
fn remove_found(found: &Found, top: &Found) -> io::Result<bool> {
    let failed = |error: io::Error| at(found.path, error);
    if found.kind() != FileType::Directory {
        return unlink(found, AtFlags::empty())
            .map(|()| true)
            .map_err(failed);
    }
    if found.stat.st_mode & 0o700 != 0o700 {
        found.permit(0o700).map_err(failed)?;
    }
    if found.is_too_deep() {
        let new_name = fastrand::u128(..).to_string();
        renameat(
            found.parent,
            found.name,
            open_folder(top.parent, top.name)?,
            new_name,
        )?;
        return Ok(false);
    }
    let folder = found.open_folder().map_err(failed)?;
    let mut is_empty = true;
    let mut first_failure = None;
    for name in &folder.names {
        let path = found.path.join(name);
        if let Some(child) = folder.find(name, &path).map_err(failed)? {
            match remove_found(&child, top) {
                Ok(is_gone) => is_empty &= is_gone,
                Err(error) => first_failure = first_failure.or(Some(error)),
            }
        }
    }
    if let Some(error) = first_failure {
        return Err(error);
    }
    if is_empty {
        unlink(found, AtFlags::REMOVEDIR).map_err(failed)?;
    }
    Ok(is_empty)
}

fn unlink(found: &Found, flags: AtFlags) -> io::Result<()> {
    match unlinkat(found.parent, found.name, flags) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Puts the folder `new` at `path` in one step. Whatever was at `path` ends up at `new`.
pub fn replace(path: &Path, new: &Path) -> io::Result<()> {
    let ((parent, name), (new_parent, new_name)) = (split(path)?, split(new)?);
    let (parent, new_parent) = (open_root(parent)?, open_root(new_parent)?);
    // A folder has to be writable to get another parent.
    let unlock_if_read_only = |found: Found| {
        let is_read_only = found.kind() == FileType::Directory && found.stat.st_mode & 0o200 == 0;
        is_read_only.then(|| found.unlock(0o200)).transpose()
    };
    let _new = unlock_if_read_only(Found::top(&new_parent, new_name, new)?)?;
    match Found::top(&parent, name, path) {
        Ok(old) => {
            let _old = unlock_if_read_only(old)?;
            Ok(renameat_with(
                &new_parent,
                new_name,
                &parent,
                name,
                RenameFlags::EXCHANGE,
            )?)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(renameat(&new_parent, new_name, &parent, name)?)
        }
        Err(error) => Err(error),
    }
}
