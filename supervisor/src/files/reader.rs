//! Reads a tree into a [`Sink`].
//!
//! A tree that is in use is read twice. The early pass takes what has not changed lately, while work goes
//! on. The paused pass then takes only what the early one lacks, so the pause is short and the two together
//! hold the files of one instant.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, Read},
    ops::Range,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            ffi::{OsStrExt, OsStringExt},
            fs::FileExt,
        },
    },
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use rustix::{
    fs::{
        FileType, SeekFrom, Stat, Timespec, fgetxattr, flistxattr, flistxattr_query, fstat,
        readlinkat, seek,
    },
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{
    beneath::{open_file, open_folder, open_root, split},
    entry::{Entry, Kind, MAX_ATTRIBUTES, MAX_EXTENTS, Padded, Problems, Sink, USER_ATTRIBUTE},
    walk::{Folder, Found, Unlocked},
};

/// A file that changed within this many seconds could change again without its clock moving on.
const CLOCK_TICK: i64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pass {
    /// The only one, as `cp` makes it: with the caller's permissions, and each file as it then is.
    Plain,
    /// Takes what has not changed lately, and leaves all trouble to the pass that follows.
    Early { has_processes: bool },
    /// Takes all that an early pass has not. Nothing may be writing. The caller's own files are read even if
    /// their modes forbid that.
    Paused,
}

/// Remembers what its early pass took.
#[derive(Default)]
pub struct TreeReader {
    /// By a hash of the path, which keeps a tree of millions of files small in memory.
    taken: HashMap<u64, Taken>,
    hasher: RandomState,
}

struct Taken {
    /// A hash of what the entry was, unless it has to be taken again anyway.
    version: Option<u64>,
    /// How many entries of a folder were taken.
    children: u32,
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
        if pass
            == (Pass::Early {
                has_processes: true,
            })
            && !expose_mapped_writes(parent, name)
        {
            return Ok(Problems::default());
        }
        let mut visit = Visit {
            reader: self,
            pass,
            sink,
            settled_before: now - CLOCK_TICK,
            linked: HashMap::new(),
            problems: Problems::default(),
        };
        match Found::top(parent, name, top) {
            Ok(found) => drop(visit.entry(&found)?),
            Err(error) => visit
                .problems
                .add(top, format_args!("is left out: {error}")),
        }
        Ok(if matches!(pass, Pass::Early { .. }) {
            Problems::default()
        } else {
            visit.problems
        })
    }
}

/// A write through a memory map changes the file's times only if its page was clean, so this makes all pages
/// clean. It says whether that worked. Pages of a file system in memory are never clean.
fn expose_mapped_writes(parent: &OwnedFd, name: &OsStr) -> bool {
    let Ok(tree) = open_folder(parent, name) else {
        return false;
    };
    let is_on_disk =
        rustix::fs::fstatfs(&tree).is_ok_and(|found| found.f_type != libc::TMPFS_MAGIC);
    is_on_disk && rustix::fs::syncfs(&tree).is_ok()
}

/// Changes whenever the entry does.
type Version = (u64, u64, i64, i64, i64);

fn version(stat: &Stat) -> Version {
    (
        stat.st_dev,
        stat.st_ino,
        stat.st_size,
        stat.st_ctime,
        stat.st_ctime_nsec as i64,
    )
}

/// The first name that a pass found for a file with several.
struct FirstName {
    path: PathBuf,
    /// Whether this pass took it, and not an earlier one.
    is_new: bool,
}

/// One pass over a tree.
struct Visit<'a> {
    reader: &'a mut TreeReader,
    pass: Pass,
    sink: &'a mut dyn Sink,
    settled_before: i64,
    linked: HashMap<Version, FirstName>,
    problems: Problems,
}

impl Visit<'_> {
    /// Says whether the sink got the entry.
    fn entry(&mut self, found: &Found) -> io::Result<bool> {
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

    fn taken(&self, path: &Path) -> Option<&Taken> {
        self.reader
            .taken
            .get(&self.reader.hasher.hash_one(path.as_os_str()))
    }

    /// Whether the early pass took the entry as it now is.
    fn is_up_to_date(&self, found: &Found) -> bool {
        let current = || self.reader.hasher.hash_one(version(&found.stat));
        !self.is_early()
            && self
                .taken(found.path)
                .is_some_and(|taken| taken.version == Some(current()))
    }

    fn remember(&mut self, found: &Found, is_whole: bool, children: u32) {
        if self.is_early() {
            let hasher = &self.reader.hasher;
            let is_final = is_whole && found.stat.st_ctime < self.settled_before;
            let version = is_final.then(|| hasher.hash_one(version(&found.stat)));
            self.reader.taken.insert(
                hasher.hash_one(found.path.as_os_str()),
                Taken { version, children },
            );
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
        if !self.is_up_to_date(found) {
            let only = self
                .has_lost_entries(found, &folder)
                .then(|| folder.names.clone());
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
        self.remember(found, is_whole, children);
        Ok(true)
    }

    /// Whether the early pass took entries of the folder that are no longer in it.
    fn has_lost_entries(&self, found: &Found, folder: &Folder) -> bool {
        let Some(before) = self.taken(found.path) else {
            return false;
        };
        let still_there = folder
            .names
            .iter()
            .filter(|name| self.taken(&found.path.join(name)).is_some());
        still_there.count() < before.children as usize
    }

    /// Anything but a folder.
    fn leaf(&mut self, found: &Found) -> io::Result<bool> {
        if self.is_early() && found.stat.st_ctime >= self.settled_before {
            return Ok(false);
        }
        let is_up_to_date = self.is_up_to_date(found);
        if let Some(first) = self.linked.get(&version(&found.stat)) {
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
        if found.stat.st_nlink > 1 {
            // Lending permissions has changed the version under which its other names will be found.
            let after =
                Found::top(found.parent, found.name, found.path).map_or(found.stat, |it| it.stat);
            let is_same = self.pass == Pass::Paused && after.st_ino == found.stat.st_ino;
            let first = FirstName {
                path: found.path.to_owned(),
                is_new: !is_up_to_date,
            };
            self.linked
                .insert(version(if is_same { &after } else { &found.stat }), first);
        }
        Ok(true)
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

        let data = Extents {
            file: &file,
            current: 0..0,
            rest: extents.into_iter(),
        };
        let mut content = Padded::new(data, entry.content_size());
        self.sink.add(&entry, &mut content)?;
        if let Some(error) = &content.failure {
            self.problems
                .add(found.path, format_args!("is not whole: {error}"));
        } else if self.pass == Pass::Paused
            && !fstat(&file).is_ok_and(|it| version(&it) == version(&opened))
        {
            self.problems.add(
                found.path,
                "may not be whole: something that was not paused wrote to it",
            );
        }
        let is_as_found = version(&opened) == version(&found.stat);
        self.remember(
            found,
            has_attributes && content.failure.is_none() && is_as_found,
            0,
        );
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

fn attributes(file: impl AsFd) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    match flistxattr_query(&file) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(Vec::new()),
        listed => listed?,
    };
    // Linux allows no longer list of names, and no larger value.
    let (mut names, mut value) = (vec![0; 64 << 10], vec![0; 64 << 10]);
    let length = flistxattr(&file, &mut names[..])?;
    let (mut attributes, mut total) = (Vec::new(), 0);
    for name in names[..length]
        .split(|byte| *byte == 0)
        .filter(|name| name.starts_with(USER_ATTRIBUTE))
    {
        let size = fgetxattr(&file, name, &mut value[..])?;
        total += name.len() + size;
        if total > MAX_ATTRIBUTES {
            return Err(io::Error::other(format!(
                "they take more than {} MiB",
                MAX_ATTRIBUTES >> 20
            )));
        }
        attributes.push((OsStr::from_bytes(name).to_owned(), value[..size].to_vec()));
    }
    attributes.sort();
    Ok(attributes)
}

/// The stretches of a file that hold data.
fn extents(file: &File, stat: &Stat) -> Vec<Range<u64>> {
    let size = stat.st_size as u64;
    let may_have_holes = (stat.st_blocks as u64) * 512 < size;
    let (mut extents, mut position) = (Vec::new(), 0);
    while may_have_holes && position < size && extents.len() + 1 < MAX_EXTENTS {
        let start = match seek(file, SeekFrom::Data(position)) {
            Ok(start) if start < size => start,
            Ok(_) | Err(Errno::NXIO) => return extents,
            Err(_) => break,
        };
        let Some(end) = seek(file, SeekFrom::Hole(start))
            .ok()
            .filter(|end| *end > start)
        else {
            break;
        };
        position = end.min(size);
        extents.push(start..position);
    }
    if position < size {
        extents.push(position..size);
    }
    extents
}

/// Reads a file's extents, one after another.
struct Extents<'a> {
    file: &'a File,
    current: Range<u64>,
    rest: std::vec::IntoIter<Range<u64>>,
}

impl Read for Extents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.rest.next().unwrap_or_default();
        }
        let wanted = (self.current.end - self.current.start).min(buffer.len() as u64) as usize;
        let count = self
            .file
            .read_at(&mut buffer[..wanted], self.current.start)?;
        self.current.start += count as u64;
        Ok(count)
    }
}
