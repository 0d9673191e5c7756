//! The tools that describe and rearrange files in a container.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

/// The most entries in a listing.
const MOST_LISTED: usize = 100_000;

#[derive(Serialize, Deserialize)]
pub struct Described {
    pub name: String,
    /// With the bits for its kind.
    pub mode: u32,
    pub size: u64,
    /// In seconds and nanoseconds since 1970.
    pub modified: (i64, i64),
}

fn describe(path: &Path, found: &Metadata) -> Described {
    let name = path
        .file_name()
        .unwrap_or(path.as_os_str())
        .to_string_lossy()
        .into_owned();
    Described {
        name,
        mode: found.mode(),
        size: found.len(),
        modified: (found.mtime(), found.mtime_nsec()),
    }
}

pub fn stat(path: &Path) -> io::Result<Described> {
    Ok(describe(path, &path.symlink_metadata()?))
}

/// In name order. What vanishes meanwhile is passed over.
pub fn list(path: &Path) -> io::Result<Vec<Described>> {
    let mut all = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => all.push(describe(&entry.path(), &found?)),
        }
        if all.len() > MOST_LISTED {
            return Err(io::Error::other(format!(
                "it holds more than {MOST_LISTED} entries"
            )));
        }
    }
    all.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(all)
}

pub fn rename(from: &Path, to: &Path, overwrite: bool) -> io::Result<()> {
    let flags = if overwrite {
        RenameFlags::empty()
    } else {
        RenameFlags::NOREPLACE
    };
    Ok(renameat_with(CWD, from, CWD, to, flags)?)
}

/// A link is removed, and not what it leads to.
pub fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    if path.file_name().is_none() || std::env::home_dir().is_some_and(|home| home == path) {
        return Err(io::Error::other(
            "name what to remove, and not a whole workspace or HOME",
        ));
    }
    // This drops a `/` at the end, behind which a link would be followed.
    let path: std::path::PathBuf = std::path::absolute(path)?.components().collect();
    match (path.symlink_metadata()?.is_dir(), recursive) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) => crate::files::remove(&path),
    }
}
