//! One mount that has passed the policy.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use berth_host::files::mount_points;
use berth_supervisor::protocol::Inode;

/// A host path that has passed the policy, with links resolved. Only this module makes one.
#[derive(Clone, Debug)]
pub struct Checked {
    source: PathBuf,
    read_only: bool,
    /// Where it appears, and what the supervisor must find there.
    expected: Inode,
    /// The inode that it hides, if it is a mask, and when that was made. A mount keeps its source's inode number
    /// taken, but a hidden folder's is free for the one that replaces it.
    hides: Option<(u64, Option<Duration>)>,
}

impl Checked {
    pub(super) fn new(source: PathBuf, target: PathBuf, read_only: bool) -> io::Result<Self> {
        let found = fs::symlink_metadata(&source)?;
        if !(found.is_dir() || found.is_file()) || source.to_str().is_none() {
            return Err(io::Error::other("it is neither a folder nor a plain file"));
        }
        Ok(Self {
            source,
            read_only,
            expected: Inode {
                target,
                device: found.dev(),
                inode: found.ino(),
            },
            hides: None,
        })
    }

    /// Mounts the `empty` folder over `hidden`.
    pub(super) fn mask(empty: PathBuf, hidden: PathBuf) -> io::Result<Self> {
        let found = fs::metadata(&hidden)?;
        let made = found
            .created()
            .ok()
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(Self {
            hides: Some((found.ino(), made)),
            ..Self::new(empty, hidden, true)?
        })
    }

    pub fn source(&self) -> &Path {
        &self.source
    }

    pub fn target(&self) -> &Path {
        &self.expected.target
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    pub fn expected(&self) -> &Inode {
        &self.expected
    }

    /// Changes when the folder is replaced, which a running container would not see, and a mask not survive.
    pub fn identity(&self) -> (u64, Option<Duration>) {
        self.hides.unwrap_or((self.expected.inode, None))
    }

    /// This mount and, if it is read-only, each one below it: engines make only the top one read-only.
    pub(super) fn with_submounts(self, masks: &[Self]) -> io::Result<Vec<Self>> {
        let mut all = vec![self.clone()];
        if !self.read_only {
            return Ok(all);
        }
        for point in mount_points()? {
            let is_hidden = masks.iter().any(|mask| point.starts_with(mask.target()));
            if let Ok(inner) = point.strip_prefix(&self.source)
                && point != self.source
                && !is_hidden
            {
                all.push(Self::new(point.clone(), self.target().join(inner), true)?);
            }
        }
        Ok(all)
    }
}
