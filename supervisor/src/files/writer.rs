//! Writes entries under one name in one folder, and nowhere else.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    ops::Range,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::FileExt,
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timestamps, Uid, XattrFlags},
    io::Errno,
};

use super::{
    BUFFER,
    beneath::{folder_beneath, open_folder, open_root, pin, set_mode, split, steps},
    entry::{Entry, Kind, Problems, Sink},
    remove::remove_in,
    walk::{Found, at, names},
};

/// Who owns what is written. Only root can give files away, so for anyone else it is always the caller.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Caller,
    User {
        uid: u32,
        gid: u32,
    },
    /// Whoever each entry names.
    Original,
}

pub struct TreeWriter {
    parent: Rc<OwnedFd>,
    name: OsString,
    /// How many leading parts of each entry's path stand for `name`.
    strip: usize,
    owner: Owner,
    is_exact: bool,
    finds_holes: bool,
    spares_top: bool,
    /// Until the file system has refused that once.
    shares_blocks: bool,
    /// The file that is being copied, while its blocks can be shared.
    original: Option<File>,
    /// Folders get their modes and times last, so that read-only ones can be filled.
    folders: BTreeMap<PathBuf, Entry>,
    last_folder: Option<(PathBuf, Rc<OwnedFd>)>,
    buffer: Vec<u8>,
    problems: Problems,
}

impl TreeWriter {
    /// Writes as `cp` does: it removes no folder, leaves those that exist as they are, and makes no file
    /// setuid or setgid.
    pub fn merging(parent: OwnedFd, name: impl Into<OsString>, strip: usize) -> Self {
        Self {
            parent: Rc::new(parent),
            name: name.into(),
            strip,
            owner: Owner::Caller,
            is_exact: false,
            finds_holes: false,
            spares_top: false,
            shares_blocks: true,
            original: None,
            folders: BTreeMap::new(),
            last_folder: None,
            buffer: Vec::new(),
            problems: Problems::default(),
        }
    }

    /// Makes `tree` exactly what the entries say. A later entry replaces whatever is at its path.
    pub fn exact(tree: &Path, strip: usize, owner: Owner) -> io::Result<Self> {
        let (parent, name) = split(tree)?;
        let owner = if rustix::process::geteuid().is_root() {
            owner
        } else {
            Owner::Caller
        };
        Ok(Self {
            owner,
            is_exact: true,
            ..Self::merging(open_root(parent)?, name, strip)
        })
    }

    /// Makes holes of long runs of zeros, for a source that does not say where its holes are.
    pub fn find_holes(&mut self) {
        self.finds_holes = true;
    }

    /// Leaves the owner, the mode and the times of the top folder as they are.
    pub fn spare_top(&mut self) {
        self.spares_top = true;
    }

    /// Returns what could not be written.
    pub fn finish(mut self) -> io::Result<Problems> {
        if self.spares_top {
            self.folders.remove(Path::new(&self.name));
        }
        for (path, entry) in std::mem::take(&mut self.folders).iter().rev() {
            match folder_beneath(&self.parent, path) {
                Ok(folder) => self
                    .set_metadata(folder, entry)
                    .map_err(|error| at(path, error))?,
                // A later entry has removed or replaced it.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                    ) => {}
                Err(error) => return Err(at(path, error)),
            }
        }
        Ok(self.problems)
    }

    /// Where an entry's path leads, from `parent`.
    fn place(&self, path: &Path) -> io::Result<PathBuf> {
        let mut place = PathBuf::from(&self.name);
        place.extend(steps(path)?.into_iter().skip(self.strip));
        Ok(place)
    }

    /// Opens a folder, making those on the way that no entry has named.
    fn open(&mut self, path: &Path, entry: &Entry) -> io::Result<Rc<OwnedFd>> {
        let (mut folder, rest) = match &self.last_folder {
            Some((last, folder)) if let Ok(rest) = path.strip_prefix(last) => {
                (folder.clone(), rest)
            }
            _ => (self.parent.clone(), path),
        };
        for step in steps(rest)? {
            let next = match open_folder(&folder, step) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    fs::mkdirat(&folder, step, Mode::from_raw_mode(0o755))?;
                    self.set_owner(&folder, step, entry)?;
                    open_folder(&folder, step)?
                }
                opened => opened?,
            };
            folder = Rc::new(next);
        }
        self.last_folder = Some((path.to_owned(), folder.clone()));
        Ok(folder)
    }

    fn make(&mut self, path: &Path, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        let (holder, name) = split(path)?;
        let folder = self.open(holder, entry)?;
        match &entry.kind {
            Kind::Folder { only } => self.make_folder(&folder, path, entry, only.as_deref()),
            Kind::File { .. } => self.make_file(&folder, name, entry, content),
            Kind::Symlink { target } => {
                self.replacing(&folder, name, || fs::symlinkat(target, &folder, name))?;
                self.set_owner(&folder, name, entry)?;
                Ok(fs::utimensat(
                    &folder,
                    name,
                    &times(entry),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?)
            }
            Kind::Fifo => {
                self.replacing(&folder, name, || {
                    fs::mknodat(&folder, name, FileType::Fifo, Mode::RUSR, 0)
                })?;
                self.set_owner(&folder, name, entry)?;
                let pinned = pin(&folder, name)?;
                if FileType::from_raw_mode(fs::fstat(&pinned)?.st_mode) == FileType::Fifo {
                    set_mode(&pinned, self.mode(entry))?;
                }
                Ok(fs::utimensat(
                    &folder,
                    name,
                    &times(entry),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?)
            }
            Kind::HardLink { first } => {
                let first = self.place(first)?;
                // GNU tar writes this for a file that it was given twice.
                if first == path {
                    return Ok(());
                }
                let (first_holder, first_name) = split(&first)?;
                let first_folder = folder_beneath(&self.parent, first_holder)?;
                let link =
                    || fs::linkat(&first_folder, first_name, &folder, name, AtFlags::empty());
                self.replacing(&folder, name, link)
            }
            Kind::Unsupported => {
                self.problems.add(
                    &entry.path,
                    "is left out: Berth cannot make this kind of file",
                );
                Ok(())
            }
        }
    }

    /// Makes an entry, in place of what has its name.
    fn replacing(
        &self,
        folder: &OwnedFd,
        name: &OsStr,
        make: impl Fn() -> Result<(), Errno>,
    ) -> io::Result<()> {
        match make() {
            Err(Errno::EXIST) if self.is_exact => remove_in(folder, name, name.as_ref())?,
            Err(Errno::EXIST) => fs::unlinkat(folder, name, AtFlags::empty())?,
            made => return Ok(made?),
        }
        Ok(make()?)
    }

    fn make_folder(
        &mut self,
        holder: &OwnedFd,
        path: &Path,
        entry: &Entry,
        only: Option<&[OsString]>,
    ) -> io::Result<()> {
        let (_, name) = split(path)?;
        match fs::mkdirat(holder, name, Mode::RWXU) {
            Err(Errno::EXIST) if !self.is_exact => return open_folder(holder, name).map(drop),
            Err(Errno::EXIST) => match open_for_changes(holder, name) {
                Ok(folder) => keep_only(&folder, only)?,
                Err(_) => self.replacing(holder, name, || fs::mkdirat(holder, name, Mode::RWXU))?,
            },
            made => made?,
        }
        let pending = Entry {
            kind: Kind::Folder { only: None },
            ..entry.clone()
        };
        self.folders.insert(path.to_owned(), pending);
        Ok(())
    }

    fn make_file(
        &mut self,
        folder: &OwnedFd,
        name: &OsStr,
        entry: &Entry,
        content: &mut dyn Read,
    ) -> io::Result<()> {
        match self.write_new_file(folder, name, entry, content) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            written => return written,
        }
        if self.is_exact {
            remove_in(folder, name, name.as_ref())?;
            return self.write_new_file(folder, name, entry, content);
        }
        // The file that is there stays until all of the new one has arrived.
        let whole = OsString::from(format!(".berth-{}", fastrand::u64(..)));
        self.write_new_file(folder, &whole, entry, content)?;
        let renamed = fs::renameat(folder, &whole, folder, name);
        if renamed.is_err() {
            fs::unlinkat(folder, &whole, AtFlags::empty()).ok();
        }
        Ok(renamed?)
    }

    fn write_new_file(
        &mut self,
        folder: &OwnedFd,
        name: &OsStr,
        entry: &Entry,
        content: &mut dyn Read,
    ) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?);
        let written = self
            .fill(&file, entry, content)
            .and_then(|()| self.set_metadata(&file, entry));
        if written.is_err() {
            fs::unlinkat(folder, name, AtFlags::empty()).ok();
        }
        written
    }

    fn fill(&mut self, file: &File, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        let Kind::File { size, extents } = &entry.kind else {
            return Ok(());
        };
        if let Some(original) = self.original.take() {
            self.shares_blocks = fs::ioctl_ficlone(file, original).is_ok();
            if self.shares_blocks {
                return file.set_len(*size);
            }
        }
        self.buffer.resize(BUFFER, 0);
        let mut written_to = 0;
        for Range { start, end } in extents {
            for position in (*start..*end).step_by(BUFFER) {
                let data = &mut self.buffer[..(end - position).min(BUFFER as u64) as usize];
                content.read_exact(data)?;
                if !(self.finds_holes && data.len() >= 4096 && data.iter().all(|byte| *byte == 0)) {
                    file.write_all_at(data, position)?;
                    written_to = position + data.len() as u64;
                }
            }
        }
        if written_to < *size {
            file.set_len(*size)?;
        }
        Ok(())
    }

    fn mode(&self, entry: &Entry) -> u32 {
        match entry.kind {
            _ if self.is_exact => entry.mode,
            Kind::Folder { .. } => entry.mode & 0o3777,
            _ => entry.mode & 0o777,
        }
    }

    fn owner(&self, entry: &Entry) -> Option<(Uid, Gid)> {
        let (uid, gid) = match self.owner {
            Owner::Caller => return None,
            Owner::User { uid, gid } => (uid, gid),
            Owner::Original => (entry.uid, entry.gid),
        };
        Some((Uid::from_raw(uid), Gid::from_raw(gid)))
    }

    fn set_owner(&self, folder: &OwnedFd, name: &OsStr, entry: &Entry) -> io::Result<()> {
        if let Some((uid, gid)) = self.owner(entry) {
            fs::chownat(
                folder,
                name,
                Some(uid),
                Some(gid),
                AtFlags::SYMLINK_NOFOLLOW,
            )?;
        }
        Ok(())
    }

    /// The owner comes before the mode, since a change of owner clears setuid.
    fn set_metadata(&mut self, file: impl AsFd, entry: &Entry) -> io::Result<()> {
        for (name, value) in &entry.attributes {
            if let Err(error) = fs::fsetxattr(&file, name, value, XattrFlags::empty()) {
                self.problems.add(
                    &entry.path,
                    format_args!("lacks its attribute {}: {error}", name.display()),
                );
            }
        }
        if let Some((uid, gid)) = self.owner(entry) {
            fs::fchown(&file, Some(uid), Some(gid))?;
        }
        fs::fchmod(&file, Mode::from_raw_mode(self.mode(entry)))?;
        Ok(fs::futimens(&file, &times(entry))?)
    }
}

impl Sink for TreeWriter {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        let path = self.place(&entry.path)?;
        self.make(&path, entry, content)
            .map_err(|error| at(&path, error))
    }

    fn add_file(
        &mut self,
        entry: &Entry,
        content: &mut dyn Read,
        original: &File,
    ) -> io::Result<()> {
        if self.shares_blocks {
            self.original = Some(original.try_clone()?);
        }
        let added = self.add(entry, content);
        self.original = None;
        added
    }
}

/// Opens a folder that is there, although it may be read-only. It gets its mode when the writer finishes.
fn open_for_changes(holder: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let found = Found::top(holder, name, name.as_ref())?;
    if found.kind() == FileType::Directory && found.stat.st_mode & 0o700 != 0o700 {
        found.permit(0o700)?;
    }
    open_folder(holder, name)
}

fn times(entry: &Entry) -> Timestamps {
    Timestamps {
        last_access: entry.modified,
        last_modification: entry.modified,
    }
}

/// Removes from a folder what `only` does not name.
fn keep_only(folder: &OwnedFd, only: Option<&[OsString]>) -> io::Result<()> {
    let Some(only) = only else { return Ok(()) };
    let kept: HashSet<&OsString> = only.iter().collect();
    for name in names(folder)?.iter().filter(|name| !kept.contains(name)) {
        remove_in(folder, name, name.as_ref())?;
    }
    Ok(())
}
