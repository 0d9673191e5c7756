//! Writes the entries of a tar archive under one name in one folder, and nowhere else.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, BufWriter, Read, Seek, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid},
    io::Errno,
};
use tar::EntryType;

use super::{folder_beneath, open_folder, pin, set_mode, split, steps};

pub struct Unpacker {
    parent: OwnedFd,
    name: OsString,
    /// How many leading parts of each entry's path stand for `name`.
    strip: usize,
    /// Who is to own what is made, if not the caller.
    owner: Option<(Uid, Gid)>,
    keeps_owners: bool,
    /// Folders get their modes and times last, so that read-only ones can be filled.
    folders: Vec<(PathBuf, Mode, Timestamps)>,
    last_folder: Option<(PathBuf, OwnedFd)>,
}

impl Unpacker {
    pub fn new(parent: OwnedFd, name: impl Into<OsString>, strip: usize) -> Self {
        Self {
            parent,
            name: name.into(),
            strip,
            owner: None,
            keeps_owners: false,
            folders: Vec::new(),
            last_folder: None,
        }
    }

    pub fn owned_by(self, uid: u32, gid: u32) -> Self {
        Self { owner: Some((Uid::from_raw(uid), Gid::from_raw(gid))), ..self }
    }

    /// Gives each entry the owner that the archive names, if the caller is root.
    pub fn keeping_owners(self) -> Self {
        Self { keeps_owners: rustix::process::geteuid().is_root(), ..self }
    }

    /// Unpacks a whole archive. One that lacks its closing blocks has been cut short.
    pub fn unpack(mut self, archive: impl Read) -> io::Result<()> {
        let mut archive = tar::Archive::new(archive);
        for entry in archive.entries()? {
            self.add(&mut entry?)?;
        }
        let closed = archive.into_inner().read_exact(&mut [0; 512]);
        closed.map_err(|error| io::Error::new(error.kind(), format!("the archive is cut short: {error}")))?;
        self.finish()
    }

    fn place(&self, path: &Path) -> io::Result<PathBuf> {
        let parts = if path.as_os_str() == "./" { Vec::new() } else { steps(path)? };
        Ok([self.name.as_os_str()].into_iter().chain(parts.into_iter().skip(self.strip)).collect())
    }

    /// Opens the folder that holds `path`, making those that the archive does not list.
    fn holder(&mut self, path: &Path) -> io::Result<OwnedFd> {
        let wanted = path.parent().unwrap_or(Path::new(""));
        if let Some((_, folder)) = self.last_folder.as_ref().filter(|(last, _)| last == wanted) {
            return folder.try_clone();
        }
        let mut folder = self.parent.try_clone()?;
        for step in steps(wanted)? {
            if fs::mkdirat(&folder, step, Mode::from_raw_mode(0o755)).is_ok() {
                self.give(&folder, step)?;
            }
            folder = open_folder(&folder, step)?;
        }
        self.last_folder = Some((wanted.to_owned(), folder.try_clone()?));
        Ok(folder)
    }

    fn give(&self, folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let Some((uid, gid)) = self.owner else { return Ok(()) };
        Ok(fs::chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn add(&mut self, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let path = self.place(&entry.path()?)?;
        if self.keeps_owners {
            self.owner = Some((
                Uid::from_raw(entry.header().uid()? as u32),
                Gid::from_raw(entry.header().gid()? as u32),
            ));
        }
        self.make(&path, entry)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }

    fn make(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let (folder, name) = (self.holder(path)?, path.file_name().ok_or(io::ErrorKind::InvalidInput)?);
        let kind = entry.header().entry_type();
        // A file from a container never becomes setuid or setgid.
        let mode = Mode::from_raw_mode(entry.header().mode()? & if kind.is_dir() { 0o3777 } else { 0o777 });
        let time = Timespec { tv_sec: entry.header().mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let replacing = |make: &dyn Fn() -> rustix::io::Result<()>| match make() {
            Err(Errno::EXIST) => fs::unlinkat(&folder, name, AtFlags::empty()).and_then(|()| make()),
            made => made,
        };
        match kind {
            EntryType::Directory => {
                match fs::mkdirat(&folder, name, Mode::RWXU) {
                    // A folder that was there keeps its mode and its owner.
                    Err(Errno::EXIST) => return open_folder(&folder, name).map(drop),
                    made => made?,
                }
                self.folders.push((path.to_owned(), mode, times));
                return self.give(&folder, name);
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut write = |name: &OsStr| {
                    let file = File::from(fs::openat(&folder, name, flags, Mode::RUSR)?);
                    fill(&file, entry, mode)
                        .inspect_err(|_| _ = fs::unlinkat(&folder, name, AtFlags::empty()))
                };
                match write(name) {
                    // The file that is there stays until all of the new one has arrived.
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                        let whole = OsString::from(format!(".berth-{}", fastrand::u64(..)));
                        write(&whole)?;
                        fs::renameat(&folder, &whole, &folder, name)
                            .inspect_err(|_| _ = fs::unlinkat(&folder, &whole, AtFlags::empty()))?;
                    }
                    written => written?,
                }
            }
            EntryType::Symlink => replacing(&|| fs::symlinkat(&target, &folder, name))?,
            EntryType::Fifo => {
                replacing(&|| fs::mknodat(&folder, name, FileType::Fifo, mode, 0))?;
                // The umask has narrowed its mode.
                let pinned = pin(&folder, name)?;
                if FileType::from_raw_mode(fs::fstat(&pinned)?.st_mode) == FileType::Fifo {
                    set_mode(&pinned, mode.as_raw_mode())?;
                }
            }
            EntryType::Link => {
                let first = self.place(&target)?;
                let (holder, first_name) = split(&first)?;
                let holder = folder_beneath(&self.parent, holder)?;
                return Ok(replacing(&|| fs::linkat(&holder, first_name, &folder, name, AtFlags::empty()))?);
            }
            _ => return Ok(()),
        }
        self.give(&folder, name)?;
        Ok(fs::utimensat(&folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn finish(self) -> io::Result<()> {
        for (path, mode, times) in self.folders.iter().rev() {
            let folder = folder_beneath(&self.parent, path)?;
            fs::fchmod(&folder, *mode)?;
            fs::futimens(&folder, times)?;
        }
        Ok(())
    }
}

/// Leaves a hole for a long run of zeros, so that a sparse file does not fill the disk.
struct Sparse<'a>(&'a File);

impl Write for Sparse<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        match data.len() >= 4096 && data.iter().all(|byte| *byte == 0) {
            true => self.0.seek_relative(data.len() as i64).map(|()| data.len()),
            false => self.0.write(data),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn fill(file: &File, entry: &mut tar::Entry<impl Read>, mode: Mode) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity((entry.size() as usize).clamp(8192, 1 << 18), Sparse(file));
    if io::copy(entry, &mut writer)? != entry.size() {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the archive is cut short"));
    }
    writer.flush()?;
    file.set_len(entry.size())?;
    Ok(fs::fchmod(file, mode)?)
}
