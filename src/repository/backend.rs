//! What rustic reads and writes a repository's files through.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustic_core::{
    BytesList, ErrorKind, FileType, Id, ReadBackend, RusticError, RusticResult, WriteBackend,
};

/// Where a repository's files lie. rustic's own local backend takes a folder that it cannot list for an empty one,
/// after which a prune would delete what is in use.
pub trait Shelf: Send + Sync + 'static {
    fn has_config(&self) -> io::Result<bool>;
    /// With their sizes.
    fn list(&self, kind: FileType) -> io::Result<Vec<(Id, u32)>>;
    fn read(&self, kind: FileType, id: &Id, range: Option<Range<usize>>) -> io::Result<Bytes>;
    /// The file is whole and durable when this returns, and is never seen before it is whole.
    fn write(&self, kind: FileType, id: &Id, content: Bytes) -> io::Result<()>;
    fn remove(&self, kind: FileType, id: &Id) -> io::Result<()>;
}

/// rustic saves a snapshot as soon as its source ends, for whatever reason. This keeps those in memory, as drafts.
pub struct Backend {
    shelf: Box<dyn Shelf>,
    is_drafting: AtomicBool,
    drafts: Mutex<HashMap<Id, Bytes>>,
    last_saved: Mutex<Id>,
}

impl Backend {
    pub fn new(shelf: Box<dyn Shelf>) -> Self {
        Self {
            shelf,
            is_drafting: false.into(),
            drafts: Mutex::default(),
            last_saved: Mutex::default(),
        }
    }

    pub fn while_drafting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_drafting.store(true, Relaxed);
        let outcome = work();
        self.is_drafting.store(false, Relaxed);
        outcome
    }

    pub fn drop_drafts(&self) {
        self.drafts.lock().clear();
    }

    pub fn last_saved(&self) -> Id {
        *self.last_saved.lock()
    }
}

fn failed(error: io::Error) -> Box<RusticError> {
    RusticError::new(ErrorKind::InputOutput, error.to_string())
}

impl ReadBackend for Backend {
    fn location(&self) -> String {
        "the repository".into()
    }

    fn list_with_size(&self, kind: FileType) -> RusticResult<Vec<(Id, u32)>> {
        if kind == FileType::Config {
            let has_config = self.shelf.has_config().map_err(failed)?;
            return Ok(Vec::from_iter(has_config.then_some((Id::default(), 0))));
        }
        let mut files = self.shelf.list(kind).map_err(failed)?;
        if kind == FileType::Snapshot {
            files.extend(
                self.drafts
                    .lock()
                    .iter()
                    .map(|(id, draft)| (*id, draft.len() as u32)),
            );
        }
        Ok(files)
    }

    fn read_full(&self, kind: FileType, id: &Id) -> RusticResult<Bytes> {
        let draft = self.drafts.lock().get(id).cloned();
        draft.map_or_else(|| self.shelf.read(kind, id, None).map_err(failed), Ok)
    }

    fn read_partial(
        &self,
        kind: FileType,
        id: &Id,
        _: bool,
        offset: u32,
        length: u32,
    ) -> RusticResult<Bytes> {
        let start = offset as usize;
        self.shelf
            .read(kind, id, Some(start..start + length as usize))
            .map_err(failed)
    }

    fn warmup_path(&self, _: FileType, id: &Id) -> String {
        id.to_string()
    }
}

impl WriteBackend for Backend {
    fn write_bytes(
        &self,
        kind: FileType,
        id: &Id,
        _: bool,
        content: BytesList,
    ) -> RusticResult<()> {
        let content = Bytes::from(content.slice().concat());
        if kind == FileType::Snapshot && self.is_drafting.load(Relaxed) {
            self.drafts.lock().insert(*id, content);
            return Ok(());
        } else if kind == FileType::Snapshot {
            *self.last_saved.lock() = *id;
        }
        self.shelf.write(kind, id, content).map_err(failed)
    }

    fn remove(&self, kind: FileType, id: &Id, _: bool) -> RusticResult<()> {
        self.shelf.remove(kind, id).map_err(failed)
    }
}
