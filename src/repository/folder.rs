//! A repository in a folder on this host.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use berth_host::files::{private_folder, store_file, unless_missing};
use berth_specs::human_size;
use bytes::Bytes;
use rustic_core::{FileType, Id};

use super::Shelf;

pub struct Folder {
    pub path: PathBuf,
    /// How many bytes of its disk a write has to leave free.
    pub keep_free: u64,
}

impl Folder {
    fn file(&self, kind: FileType, id: &Id) -> PathBuf {
        let (name, folder) = (id.to_hex(), self.path.join(kind.dirname()));
        match kind {
            FileType::Config => folder,
            FileType::Pack => folder.join(&name[..2]).join(&*name),
            _ => folder.join(&*name),
        }
    }

    fn store(&self, file: &Path, content: &[u8]) -> io::Result<()> {
        make_durably(file.parent().unwrap_or(file))?;
        let disk = rustix::fs::statvfs(&self.path)?;
        if disk.f_bavail * disk.f_frsize < self.keep_free + content.len() as u64 {
            return Err(io::Error::other(format!(
                "its disk would have less than {} free",
                human_size(self.keep_free)
            )));
        }
        store_file(file, content)
    }
}

fn make_durably(folder: &Path) -> io::Result<()> {
    if let Some(parent) = folder.parent().filter(|_| !folder.exists()) {
        make_durably(parent)?;
        private_folder(folder)?;
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn add_files(folder: &Path, files: &mut Vec<(Id, u32)>) -> io::Result<()> {
    if !folder.try_exists()? {
        return Ok(());
    }
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let found = entry.metadata()?;
        if found.is_dir() {
            add_files(&entry.path(), files)?;
        } else if let Some(name) = entry.file_name().to_str().filter(|name| name.len() == 64) {
            files.extend(name.parse().ok().map(|id| (id, found.len() as u32)));
        }
    }
    Ok(())
}

impl Shelf for Folder {
    fn has_config(&self) -> io::Result<bool> {
        self.path
            .join("config")
            .try_exists()
            .map_err(at(&self.path))
    }

    fn list(&self, kind: FileType) -> io::Result<Vec<(Id, u32)>> {
        let (folder, mut files) = (self.path.join(kind.dirname()), Vec::new());
        add_files(&folder, &mut files).map_err(at(&folder))?;
        Ok(files)
    }

    fn read(&self, kind: FileType, id: &Id, range: Option<Range<usize>>) -> io::Result<Bytes> {
        let file = self.file(kind, id);
        let Some(range) = range else {
            return Ok(fs::read(&file).map_err(at(&file))?.into());
        };
        let mut content = vec![0; range.len()];
        File::open(&file)
            .and_then(|it| it.read_exact_at(&mut content, range.start as u64))
            .map_err(at(&file))?;
        Ok(content.into())
    }

    fn write(&self, kind: FileType, id: &Id, content: Bytes) -> io::Result<()> {
        self.store(&self.file(kind, id), &content)
            .map_err(at(&self.path))
    }

    /// Durably, since an index or a snapshot that came back would name data that has gone.
    fn remove(&self, kind: FileType, id: &Id) -> io::Result<()> {
        let file = self.file(kind, id);
        unless_missing(fs::remove_file(&file)).map_err(at(&file))?;
        if kind == FileType::Pack {
            Ok(())
        } else {
            File::open(self.path.join(kind.dirname()))?.sync_all()
        }
    }
}
