//! Folders and files that are Berth's own.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, Metadata, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use berth_specs::{Reason, Refusal, Timestamp};

/// The refusal for work that needed a write which failed.
pub fn storage_failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(
        Reason::StorageFailed,
        format!("cannot write Berth's state: {error}"),
    )
    .remedy("Check the free space and the permissions of BERTH_DIR")
}

/// Makes a folder and its missing parents, for the daemon account alone.
pub fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes a folder that a container's user can read, whatever the umask. Its parent keeps others out.
pub fn readable_folder(path: &Path) -> io::Result<()> {
    private_folder(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// Puts a whole file in place in one step.
pub fn replace_file(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(content)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(())
}

/// The same for a file that only its owner may read, which is on disk when this returns.
pub fn store_file(path: &Path, mut content: impl io::Read) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut content, file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs::File::open(folder)?.sync_all()
}

/// Takes a missing file for a success, as when it was to be removed anyway.
pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

pub fn mount_points() -> io::Result<BTreeSet<PathBuf>> {
    let mountinfo = fs::read_to_string("/proc/self/mountinfo")?;
    let unescape = |text: &str| {
        text.replace("\\040", " ")
            .replace("\\011", "\t")
            .replace("\\012", "\n")
            .replace("\\134", "\\")
    };
    Ok(mountinfo
        .lines()
        .filter_map(|line| Some(unescape(line.split(' ').nth(4)?).into()))
        .collect())
}

/// What tells one version of a file from the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp(u64, u64, u64, Timestamp);

impl Stamp {
    /// `None` if the file has changed within `tick`, and so could change again without its clock moving on.
    pub fn of(found: &Metadata, tick: Duration) -> Option<Self> {
        let changed = Timestamp::EPOCH
            + Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec() as u32);
        (Timestamp::now().since(changed) > tick)
            .then(|| Self(found.dev(), found.ino(), found.size(), changed))
    }
}
