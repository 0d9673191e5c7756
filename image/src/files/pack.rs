//! Writes trees into a tar archive.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::fs::{FileType, readlinkat};
use tar::{EntryType, Header};

use super::{Found, file_beneath, walk};

pub struct Packer<W: Write> {
    pub archive: tar::Builder<W>,
    pub with_owners: bool,
    /// The first path of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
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
