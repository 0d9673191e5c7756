//! Writes trees into a tar archive.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, AtFlags, FileType, accessat, readlinkat},
    io::Errno,
};
use tar::{EntryType, Header};

use super::{Found, MAX_DEPTH, file_beneath, set_mode, walk};

pub struct Packer<W: Write> {
    pub archive: tar::Builder<W>,
    pub with_owners: bool,
    /// The first path of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
}

/// Puts a mode back.
struct Lent(OwnedFd, u32);

impl Drop for Lent {
    fn drop(&mut self) {
        set_mode(&self.0, self.1).ok();
    }
}

impl<W: Write> Packer<W> {
    pub fn new(to: W) -> Self {
        Self { archive: tar::Builder::new(to), with_owners: true, linked: HashMap::new() }
    }

    /// Adds `name` in `parent` and all under it, as `path`. Sockets and devices are left out.
    pub fn add(&mut self, parent: &OwnedFd, name: &OsStr, path: &Path) -> io::Result<()> {
        self.linked.clear();
        walk(parent, name, path, &mut |found| self.add_one(found).map(|()| true))
    }

    /// Like [`Self::add`], for a tree in which the caller's own files may lack permissions. Those are lent
    /// for as long as it takes. Returns a note for each thing that is left out.
    pub fn add_even_if_locked(
        &mut self,
        parent: &OwnedFd,
        name: &OsStr,
        path: &Path,
    ) -> io::Result<Vec<String>> {
        let (mut open_folders, mut closed) = (Vec::new(), Vec::new());
        self.linked.clear();
        walk(parent, name, path, &mut |found| {
            if found.is_too_deep() {
                closed.push(format!(
                    "{:.200}… is left out: it is {MAX_DEPTH} folders deep",
                    found.path.to_string_lossy()
                ));
                return Ok(false);
            }
            let needed = match found.kind() {
                FileType::Directory => Access::READ_OK | Access::EXEC_OK,
                FileType::RegularFile => Access::READ_OK,
                _ => return self.add_one(found).map(|()| true),
            };
            let is_locked =
                accessat(found.parent, found.name, needed, AtFlags::empty()) == Err(Errno::ACCESS);
            let Ok(lent) =
                is_locked.then(|| found.unlock().map(|pinned| Lent(pinned, found.stat.st_mode))).transpose()
            else {
                closed.push(format!("{} is left out: it belongs to another account", found.path.display()));
                return Ok(false);
            };
            self.add_one(found)?;
            open_folders.extend(lent.filter(|_| found.kind() == FileType::Directory));
            Ok(true)
        })?;
        Ok(closed)
    }

    fn add_one(&mut self, found: &Found) -> io::Result<()> {
        let Found { parent, name, path, stat } = *found;
        let mut header = Header::new_gnu();
        header.set_mode(stat.st_mode & if found.kind() == FileType::Directory { 0o3777 } else { 0o777 });
        header.set_uid(if self.with_owners { stat.st_uid.into() } else { 0 });
        header.set_gid(if self.with_owners { stat.st_gid.into() } else { 0 });
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        header.set_size(0);
        let inode = (stat.st_dev, stat.st_ino);
        match (found.kind(), self.linked.get(&inode)) {
            (kind @ (FileType::Directory | FileType::Fifo), _) => {
                header.set_entry_type(if kind == FileType::Fifo {
                    EntryType::Fifo
                } else {
                    EntryType::Directory
                });
                self.archive.append_data(&mut header, path, io::empty())
            }
            (FileType::Symlink, _) => append_symlink(
                &mut self.archive,
                &mut header,
                path,
                readlinkat(parent, name, Vec::new())?.as_bytes(),
            ),
            (FileType::RegularFile, Some(first)) => {
                header.set_entry_type(EntryType::Link);
                self.archive.append_link(&mut header, path, first)
            }
            (FileType::RegularFile, None) => {
                let file = file_beneath(parent, name.as_ref())?;
                let size = file.metadata()?.len();
                header.set_entry_type(EntryType::Regular);
                header.set_size(size);
                // A file that changes size while it is read must not put the archive out of step.
                self.archive.append_data(
                    &mut header,
                    path,
                    io::BufReader::with_capacity(
                        (size as usize).min(1 << 18),
                        file.chain(io::repeat(0)).take(size),
                    ),
                )?;
                if stat.st_nlink > 1 {
                    self.linked.insert(inode, path.to_owned());
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// Adds a link whose target comes back exactly as it is. `append_link` would tidy a short one.
pub fn append_symlink(
    archive: &mut tar::Builder<impl Write>,
    header: &mut Header,
    path: &Path,
    target: &[u8],
) -> io::Result<()> {
    header.set_entry_type(EntryType::Symlink);
    match header.set_link_name_literal(target) {
        Ok(()) => archive.append_data(header, path, io::empty()),
        Err(_) => archive.append_link(header, path, OsStr::from_bytes(target)),
    }
}
