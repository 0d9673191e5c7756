//! A conversation's snapshots. They lie in a repository of its own, beside its HOME, and never hold an admin's HOME.
//!
//! This file takes, lists and deletes them. [`automatic`] takes one after each turn, [`expiry`] removes old ones,
//! [`compare`] says what has changed, and [`rewind`] brings one back.

mod automatic;
mod compare;
mod expiry;
mod rewind;

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_client::api;
use berth_engines::{Kept, home};
use berth_host::{
    blocking,
    files::{private_folder, storage_failed, store_file},
};
use berth_specs::{Name, Reason, Refusal, Timestamp};
use berth_supervisor::files::Pass;
use tokio::{runtime::Handle, sync::Semaphore};

pub use self::{
    compare::{Selection, workspace_of},
    rewind::Goal,
};
use super::{
    Storage,
    archive::Part,
    tree::{Trees, read_all},
};
use crate::repository::{Folder, Index, Repository, Snapshot, Unlock};

const MANUAL: &str = "Manual";
const AUTOMATIC: &str = "Automatic";
const BEFORE_RESTORE: &str = "BeforeRestore";
const INTERRUPTED: &str = "Interrupted";

const MOST_MANUAL: usize = 500;
/// Each takes threads and memory. One conversation never has more than one under way.
const AT_ONCE: usize = 4;

/// What the daemon keeps in memory about all conversations' snapshots.
pub struct Snapshots {
    permits: Semaphore,
    automatic: automatic::Slots,
    expiring: expiry::Oldest,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            permits: Semaphore::new(AT_ONCE),
            automatic: Default::default(),
            expiring: Default::default(),
        }
    }
}

/// One conversation's repository, open, with what it holds.
pub(super) struct Album {
    kept: Arc<Kept>,
    pub repository: Repository,
    /// Oldest first.
    all: Vec<Snapshot>,
}

impl Album {
    pub fn find(&self, id: &str) -> Result<&Snapshot, Refusal> {
        let name = &self.kept.name;
        let none = || {
            Refusal::new(Reason::NotFound, format!("{name} has no snapshot {id:.64}"))
                .remedy(format!("Run: berth snapshot list {name}"))
        };
        self.all
            .iter()
            .rfind(|it| it.is_called(id))
            .ok_or_else(none)
    }
}

pub fn describe(snapshot: &Snapshot) -> api::Snapshot {
    let details = snapshot.details.clone();
    api::Snapshot {
        id: snapshot.id(),
        time: snapshot.time(),
        cause: details.cause,
        message: details.message,
        lacks: details.lacks,
    }
}

fn top_of(part: Part) -> Option<PathBuf> {
    (part != Part::AdminHome).then(|| part.word().into())
}

pub(super) fn as_refusal(error: anyhow::Error) -> Refusal {
    error
        .downcast()
        .unwrap_or_else(|error| Refusal::new(Reason::StorageFailed, format!("{error:#}")))
}

impl Storage {
    /// Does `work` on a thread, while nothing else uses the conversation's files. It goes on if the caller hangs up.
    async fn with_files<T: Send + 'static>(
        self: &Arc<Self>,
        name: &Name,
        work: impl FnOnce(&Self, &Arc<Kept>) -> Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let nothing = || Refusal::new(Reason::NotFound, format!("Berth keeps nothing for {name}"));
        let (storage, kept) = (self.clone(), self.conversation(name)?.ok_or_else(nothing)?);
        let task = tokio::spawn(async move {
            let _in_use = storage.in_use.of(&kept.folder).lock_owned().await;
            let _permit = storage.snapshots.permits.acquire().await;
            let storage = storage.clone();
            blocking(move || work(&storage, &storage.current(&kept))).await
        });
        task.await.map_err(storage_failed)?.map_err(as_refusal)
    }

    /// It is made if need be. Its key lies beside it, as the files themselves do. Writes leave `keep_free` bytes.
    pub(super) fn album(&self, kept: &Arc<Kept>, keep_free: u64) -> Result<Album> {
        let path = self.layout.snapshots(&kept.folder);
        let key = path.join("key.json");
        if !key.try_exists()? && !path.join("config").try_exists()? {
            // With no record of the storage, a purge would not find it.
            Handle::current().block_on(self.store.kept.update(kept, |_| {}))?;
            home::claim_folder(&self.layout, kept)?;
            private_folder(&path)?;
            store_file(&key, &Unlock::new_key()[..])?;
        }
        let open = || {
            let unlock = Unlock::Key(fs::read(&key)?);
            let repository = Repository::open_or_create(
                Box::new(Folder {
                    path: path.clone(),
                    keep_free,
                }),
                unlock,
            )?;
            anyhow::Ok(Album {
                all: repository.snapshots()?,
                kept: kept.clone(),
                repository,
            })
        };
        open().with_context(|| format!("cannot open the snapshots of {}", kept.name))
    }

    /// A draft from one pass over `trees`. It is based on `earlier`, so only what has changed since is read.
    fn draft(
        &self,
        album: &Album,
        index: &Index,
        earlier: Option<&Snapshot>,
        trees: &mut Trees,
        pass: Pass,
        time: Timestamp,
    ) -> Result<Snapshot> {
        let trusts_stamps =
            pass != Pass::Paused || !Handle::current().block_on(self.has_processes(&album.kept));
        let mut draft = album.repository.record(index, earlier, time, |recorder| {
            recorder.trusts_stamps = trusts_stamps;
            Ok(read_all(trees, pass, recorder)?)
        })?;
        draft.details.subject = self
            .shared_workspace(&album.kept.name)
            .map(|path| path.display().to_string());
        Ok(draft)
    }

    /// A draft of the files as of `time`, taken while work goes on. It lacks something if that has changed them.
    fn live_draft(&self, album: &Album, trees: &mut Trees, time: Timestamp) -> Result<Snapshot> {
        let pass = self.live_pass(&album.kept, time.0);
        self.draft(
            album,
            &album.repository.index()?,
            album.all.last(),
            trees,
            pass,
            time,
        )
    }

    fn save(
        &self,
        album: &mut Album,
        mut draft: Snapshot,
        cause: &str,
        message: String,
    ) -> Result<Snapshot> {
        (draft.details.cause, draft.details.message) = (cause.into(), message);
        let saved = album.repository.save(draft, &self.store.install)?;
        album.all.push(saved.clone());
        self.snapshots.expiring.note(album);
        Ok(saved)
    }

    /// Work goes on meanwhile. Only if it changes something is it paused, while those changes are read.
    pub async fn create_snapshot(
        self: &Arc<Self>,
        name: &Name,
        message: String,
    ) -> Result<api::Snapshot, Refusal> {
        self.with_files(name, move |storage, kept| {
            let mut album = storage.album(kept, storage.keep_free())?;
            if album
                .all
                .iter()
                .filter(|it| it.details.cause == MANUAL)
                .count()
                >= MOST_MANUAL
            {
                let message = format!(
                    "{} has {MOST_MANUAL} snapshots that were taken by hand",
                    kept.name
                );
                return Err(Refusal::new(Reason::NoCapacity, message)
                    .remedy("Delete some")
                    .into());
            }
            let (mut trees, unopened) = storage.open_trees(kept, top_of);
            let mut draft = storage.live_draft(&album, &mut trees, Timestamp::now())?;
            if !draft.details.lacks.is_empty() {
                let index = album.repository.index()?;
                let pause =
                    Handle::current().block_on(storage.pause(kept, "snapshot", Duration::ZERO));
                draft = storage.draft(
                    &album,
                    &index,
                    Some(&draft),
                    &mut trees,
                    Pass::Paused,
                    Timestamp::now(),
                )?;
                draft
                    .details
                    .lacks
                    .extend(Handle::current().block_on(pause.end()).err());
            }
            draft.details.lacks.extend(unopened);
            Ok(describe(&storage.save(&mut album, draft, MANUAL, message)?))
        })
        .await
    }

    pub async fn list_snapshots(
        self: &Arc<Self>,
        name: &Name,
    ) -> Result<Vec<api::Snapshot>, Refusal> {
        self.wait_for_automatic(name).await;
        self.with_files(name, |storage, kept| {
            if !storage.layout.snapshots(&kept.folder).try_exists()? {
                return Ok(Vec::new());
            }
            Ok(storage.album(kept, 0)?.all.iter().map(describe).collect())
        })
        .await
    }

    pub async fn delete_snapshot(
        self: &Arc<Self>,
        name: &Name,
        id: String,
    ) -> Result<api::Snapshot, Refusal> {
        self.with_files(name, move |storage, kept| {
            let mut album = storage.album(kept, 0)?;
            let snapshot = album.find(&id)?.clone();
            storage.remove_snapshots(&mut album, std::slice::from_ref(&snapshot))?;
            Ok(describe(&snapshot))
        })
        .await
    }
}
