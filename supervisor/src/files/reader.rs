//! Reads a tree into a [`Sink`].
//!
//! A tree that is in use is read twice. The early pass takes what has not changed lately, while work goes
//! on. The paused pass then takes only what the early one lacks, so the pause is short and the two together
//! hold the files of one instant.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use rustix::fs::{FileType, Stat, Timespec, fstat, readlinkat};
use serde::{Deserialize, Serialize};

use super::{
    beneath::{open_file, open_root, split},
    changes::{EarlyCopy, Version, expose_mapped_writes, is_on_disk},
    content::{Extents, attributes, extents},
    entry::{Entry, Kind, Padded, Problems, Sink},
    stamps::{Answer, Stamps, changed_before},
    walk::{Found, Unlocked},
};

/// A file that changed within this many seconds could change again without its clock moving on.
const CLOCK_TICK: i64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pass {
    /// The only one, as `cp` makes it: with the caller's permissions, and each file as it then is.
    Plain,
    /// Takes what has not changed lately, and leaves all trouble to the pass that follows.
    Early { has_processes: bool },
    /// Takes everything while work may go on. If anything has changed `since` then, that is one of its problems.
    Live {
        since: SystemTime,
        has_processes: bool,
    },
    /// Takes all that an early pass has not. Nothing may be writing. The caller's own files are read even if
    /// their modes forbid that.
    Paused,
}

/// Remembers what its early pass took.
#[derive(Default)]
pub struct TreeReader {
    early: EarlyCopy,
}

impl TreeReader {
    /// Like [`Self::read_in`], for the tree at a path whose parent the caller trusts.
    pub fn read(
        &mut self,
        tree: &Path,
        top: &Path,
        pass: Pass,
        sink: &mut dyn Sink,
    ) -> io::Result<Problems> {
        match split(tree).and_then(|(parent, name)| Ok((open_root(parent)?, name))) {
            Ok((parent, name)) => self.read_in(&parent, name, top, pass, sink),
            Err(error) => {
                let mut problems = Problems::default();
                problems.add(top, format_args!("is left out: {error}"));
                Ok(problems)
            }
        }
    }

    /// Gives `sink` the tree `name` in `parent`, with `top` for its path. Only the sink's failures are errors.
    /// Sockets hold nothing, and are passed over.
    pub fn read_in(
        &mut self,
        parent: &OwnedFd,
        name: &OsStr,
        top: &Path,
        pass: Pass,
        sink: &mut dyn Sink,
    ) -> io::Result<Problems> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        if let Pass::Early { has_processes } = pass
            && has_processes
            && !expose_mapped_writes(parent, name)
        {
            // Changes could go unnoticed, so the paused pass has to take everything.
            return Ok(Problems::default());
        }
        let mut visitor = Visitor {
            early: &mut self.early,
            pass,
            sink,
            settled_before: now - CLOCK_TICK,
            linked: HashMap::new(),
            problems: Problems::default(),
            stamps: None,
            is_disturbed: false,
        };
        match Found::top(parent, name, top) {
            Ok(found) => visitor.tree(&found)?,
            Err(error) => visitor
                .problems
                .add(top, format_args!("is left out: {error}")),
        }
        if visitor.is_early() {
            return Ok(Problems::default());
        }
        Ok(visitor.problems)
    }
}

/// The first name that a pass found for a file with several.
struct FirstName {
    path: PathBuf,
    /// Whether this pass took it, and not an earlier one.
    is_new: bool,
}

/// One pass over a tree.
struct Visitor<'a> {
    early: &'a mut EarlyCopy,
    pass: Pass,
    sink: &'a mut dyn Sink,
    settled_before: i64,
    linked: HashMap<Version, FirstName>,
    problems: Problems,
    /// Only for a sink that takes offers.
    stamps: Option<Stamps>,
    /// Whether a live pass has met a change.
    is_disturbed: bool,
}

impl Visitor<'_> {
    fn tree(&mut self, top: &Found) -> io::Result<()> {
        let mut settled_before = SystemTime::now();
        if let Pass::Live {
            since,
            has_processes,
        } = self.pass
        {
            settled_before = since;
            self.is_disturbed = has_processes && !expose_mapped_writes(top.parent, top.name);
        }
        if self.sink.takes_offers() {
            let shows_changes = !self.is_disturbed && is_on_disk(top.parent, top.name);
            self.stamps = Some(Stamps::of(top, shows_changes.then_some(settled_before)));
        }
        self.entry(top)?;
        if self.is_disturbed {
            self.problems.add(top.path, "changed while it was read");
        }
        Ok(())
    }

    /// Looks again at what a live pass has just read.
    fn check_for_change(&mut self, opened: impl AsFd) {
        if let Pass::Live { since, .. } = self.pass {
            self.is_disturbed |= !fstat(opened).is_ok_and(|stat| changed_before(&stat, since));
        }
    }

    /// Says whether the sink got the entry.
    fn entry(&mut self, found: &Found) -> io::Result<bool> {
        if let Pass::Live { since, .. } = self.pass {
            self.is_disturbed |= !changed_before(&found.stat, since);
        }
        if let Some(stamps) = &self.stamps
            && self.sink.offer(found.path, stamps.offer(found))? == Answer::Unchanged
        {
            return Ok(true);
        }
        match found.kind() {
            FileType::Directory => self.folder(found),
            FileType::RegularFile | FileType::Symlink | FileType::Fifo => self.leaf(found),
            FileType::Socket => Ok(false),
            _ => Ok(self.leave_out(found.path, io::Error::other("it is a device"))),
        }
    }

    /// Names what cannot be taken, unless it has simply vanished.
    fn leave_out(&mut self, path: &Path, error: io::Error) -> bool {
        if error.kind() != io::ErrorKind::NotFound {
            self.problems
                .add(path, format_args!("is left out: {error}"));
        }
        false
    }

    fn is_early(&self) -> bool {
        matches!(self.pass, Pass::Early { .. })
    }

    /// Whether the entry has been unchanged for so long that any further change will show.
    fn is_settled(&self, found: &Found) -> bool {
        found.stat.st_ctime < self.settled_before
    }

    fn remember(&mut self, found: &Found, is_whole: bool, children: u32) {
        if self.is_early() {
            let is_final = is_whole && self.is_settled(found);
            self.early.add(found, is_final, children);
        }
    }

    /// Opens an entry. In a paused pass, its owner is lent the `permissions` for that if need be.
    fn open<T>(
        &self,
        found: &Found,
        permissions: u32,
        open: impl Fn() -> io::Result<T>,
    ) -> io::Result<(T, Option<Unlocked>)> {
        match open() {
            Err(denied)
                if denied.kind() == io::ErrorKind::PermissionDenied
                    && self.pass == Pass::Paused =>
            {
                let Ok(unlocked) = found.unlock(permissions) else {
                    return Err(io::Error::other("it belongs to another account"));
                };
                Ok((open()?, Some(unlocked)))
            }
            opened => Ok((opened?, None)),
        }
    }

    fn folder(&mut self, found: &Found) -> io::Result<bool> {
        let (folder, _unlocked) = match self.open(found, 0o500, || found.open_folder()) {
            Ok(opened) => opened,
            Err(error) => return Ok(self.leave_out(found.path, error)),
        };
        let mut is_whole = true;
        if !self.early.is_up_to_date(found) {
            let has_lost_entries = self.early.has_more_than(found.path, &folder.names);
            let only = has_lost_entries.then(|| folder.names.clone());
            let mut entry = describe(found.path, &found.stat, Kind::Folder { only });
            is_whole = self.add_attributes(&mut entry, &folder.descriptor);
            self.sink.add(&entry, &mut io::empty())?;
        }
        let mut children = 0;
        for name in &folder.names {
            let path = found.path.join(name);
            let is_taken = match folder.find(name, &path) {
                Ok(Some(child)) => self.entry(&child)?,
                Ok(None) => false,
                Err(error) => self.leave_out(&path, error),
            };
            children += u32::from(is_taken);
        }
        self.check_for_change(&folder.descriptor);
        self.remember(found, is_whole, children);
        Ok(true)
    }

    /// Anything but a folder.
    fn leaf(&mut self, found: &Found) -> io::Result<bool> {
        if self.is_early() && !self.is_settled(found) {
            return Ok(false);
        }
        let is_up_to_date = self.early.is_up_to_date(found);
        if let Some(first) = self.linked.get(&Version::of(&found.stat)) {
            if first.is_new || !is_up_to_date {
                let kind = Kind::HardLink {
                    first: first.path.clone(),
                };
                self.sink
                    .add(&describe(found.path, &found.stat, kind), &mut io::empty())?;
            }
            self.remember(found, true, 0);
            return Ok(true);
        }
        if !is_up_to_date && !self.take(found)? {
            return Ok(false);
        }
        if found.stat.st_nlink > 1 && self.stamps.is_none() {
            self.note_first_name(found, !is_up_to_date);
        }
        Ok(true)
    }

    fn note_first_name(&mut self, found: &Found, is_new: bool) {
        let mut version = Version::of(&found.stat);
        // Lending permissions has changed the version under which its other names will be found.
        if self.pass == Pass::Paused
            && let Ok(after) = Found::top(found.parent, found.name, found.path)
            && after.stat.st_ino == found.stat.st_ino
        {
            version = Version::of(&after.stat);
        }
        let path = found.path.to_owned();
        self.linked.insert(version, FirstName { path, is_new });
    }

    fn take(&mut self, found: &Found) -> io::Result<bool> {
        let kind = match found.kind() {
            FileType::RegularFile => return self.file(found),
            FileType::Symlink => match readlinkat(found.parent, found.name, Vec::new()) {
                Ok(target) => Kind::Symlink {
                    target: OsString::from_vec(target.into_bytes()).into(),
                },
                Err(error) => return Ok(self.leave_out(found.path, error.into())),
            },
            _ => Kind::Fifo,
        };
        self.sink
            .add(&describe(found.path, &found.stat, kind), &mut io::empty())?;
        self.remember(found, true, 0);
        Ok(true)
    }

    fn file(&mut self, found: &Found) -> io::Result<bool> {
        let ((file, opened), _unlocked) = match self.open(found, 0o400, || open_plain_file(found)) {
            Ok(opened) => opened,
            Err(error) => return Ok(self.leave_out(found.path, error)),
        };
        let extents = extents(&file, &opened);
        let kind = Kind::File {
            size: opened.st_size as u64,
            extents: extents.clone(),
        };
        let mut entry = Entry {
            mode: found.stat.st_mode & 0o7777,
            ..describe(found.path, &opened, kind)
        };
        let has_attributes = self.add_attributes(&mut entry, &file);

        let mut content = Padded::new(Extents::new(&file, extents), entry.content_size());
        self.sink.add_file(&entry, &mut content, &file)?;
        self.check_for_change(&file);
        if let Some(error) = &content.failure {
            self.problems
                .add(found.path, format_args!("is not whole: {error}"));
        } else if self.pass == Pass::Paused
            && !fstat(&file).is_ok_and(|it| Version::of(&it) == Version::of(&opened))
        {
            self.problems.add(
                found.path,
                "may not be whole: something that was not paused wrote to it",
            );
        }
        let is_as_found = Version::of(&opened) == Version::of(&found.stat);
        let is_whole = has_attributes && content.failure.is_none() && is_as_found;
        self.remember(found, is_whole, 0);
        Ok(true)
    }

    /// Says whether they could be read.
    fn add_attributes(&mut self, entry: &mut Entry, file: impl AsFd) -> bool {
        match attributes(file) {
            Ok(attributes) => {
                entry.attributes = attributes;
                true
            }
            Err(error) => {
                self.problems.add(
                    &entry.path,
                    format_args!("lacks its extended attributes: {error}"),
                );
                false
            }
        }
    }
}

fn describe(path: &Path, stat: &Stat, kind: Kind) -> Entry {
    Entry {
        path: path.to_owned(),
        kind,
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid,
        gid: stat.st_gid,
        modified: Timespec {
            tv_sec: stat.st_mtime,
            tv_nsec: stat.st_mtime_nsec as i64,
        },
        attributes: Vec::new(),
    }
}

fn open_plain_file(found: &Found) -> io::Result<(File, Stat)> {
    let file = open_file(found.parent, found.name)?;
    let stat = fstat(&file)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
        return Err(io::Error::other("it was swapped"));
    }
    Ok((file, stat))
}
