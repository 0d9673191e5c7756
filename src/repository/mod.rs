//! Repositories in restic's format, which hold both snapshots and backups. Everything here blocks.
//!
//! ```text
//! a tree's reader ──▶ Recorder ──▶ draft ──▶ saved snapshot ──▶ Index ──▶ changes, or a replay ──▶ a tree's writer
//! ```
//!
//! rustic_core knows the format. A [`Shelf`] holds the repository's files: a [`folder`], or a remote behind [`rclone`].

mod backend;
mod changes;
mod folder;
mod index;
mod nodes;
mod rclone;
mod recorder;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use berth_specs::{Timestamp, json::to_json};
use rustic_core::{
    ConfigOptions, Credentials, FileType, KeyOptions, LimitOption, OpenStatus, PruneOptions,
    RepositoryBackends, RepositoryOptions, RusticError, jiff,
    repofile::{Chunker, MasterKey, SnapshotFile},
};
use serde::{Deserialize, Serialize};

use self::backend::Backend;
pub use self::{
    backend::Shelf,
    changes::{Change, Step},
    folder::Folder,
    index::{Index, Node},
    rclone::Rclone,
    recorder::Recorder,
};

/// Marks the snapshots that are Berth's. Others in the same repository are left alone.
const TAG: &str = "berth";
/// Files are cut at fixed places, which is several times as fast as cutting them by content.
const CHUNK: usize = 1 << 20;

pub struct Repository {
    backend: Arc<Backend>,
    key: MasterKey,
}

/// What Berth notes beside a snapshot's files.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// Why it was taken.
    pub cause: String,
    pub message: String,
    /// What it lacks, a line each.
    pub lacks: Vec<String>,
    /// What it is of: for a conversation's snapshot the shared workspace, and for a backup its one conversation.
    pub subject: Option<String>,
}

/// A snapshot is a draft, which only this process sees, until it has been [saved](Repository::save).
#[derive(Clone)]
pub struct Snapshot {
    file: SnapshotFile,
    pub details: Details,
}

impl Snapshot {
    pub fn id(&self) -> String {
        self.file.id.to_hex()[..8].to_owned()
    }

    pub fn is_called(&self, id: &str) -> bool {
        id.len() >= 4 && self.file.id.to_hex().starts_with(id)
    }

    pub fn time(&self) -> Timestamp {
        Timestamp(self.file.time.timestamp().into())
    }

    /// The install that took it.
    pub fn install(&self) -> &str {
        &self.file.hostname
    }

    pub fn has_the_files_of(&self, other: &Self) -> bool {
        self.file.tree == other.file.tree
    }
}

/// rustic's own text runs over many lines, and speaks to its developers.
#[expect(clippy::boxed_local, reason = "rustic boxes its errors")]
fn failed(error: Box<RusticError>) -> anyhow::Error {
    if error.is_incorrect_password() {
        return anyhow!("the password is wrong");
    }
    let line = error.display_log().replace('\n', " ");
    anyhow!(
        "the repository is damaged, or cannot be used: {}",
        line.trim_start_matches("Error: ")
    )
}

fn closed(backend: &Arc<Backend>) -> Result<rustic_core::Repository<()>> {
    let backends = RepositoryBackends::new(backend.clone(), None);
    rustic_core::Repository::new(&RepositoryOptions::default().no_cache(true), &backends)
        .map_err(failed)
}

/// What opens a repository.
pub enum Unlock {
    Password(String),
    /// From [`Unlock::new_key`]. It saves the time that a password is meant to take.
    Key(Vec<u8>),
}

impl Unlock {
    pub fn new_key() -> Vec<u8> {
        to_json(&MasterKey::default()).into_bytes()
    }

    fn credentials(self) -> Result<Credentials> {
        Ok(match self {
            Self::Password(password) => Credentials::Password(password),
            Self::Key(key) => Credentials::Masterkey(
                serde_json::from_slice(&key).context("the repository's key is damaged")?,
            ),
        })
    }
}

impl Repository {
    pub fn open(shelf: Box<dyn Shelf>, unlock: Unlock) -> Result<Self> {
        ensure!(shelf.has_config()?, "there is no repository");
        let backend = Arc::new(Backend::new(shelf));
        let key = closed(&backend)?
            .open(&unlock.credentials()?)
            .map_err(failed)?
            .key();
        Ok(Self { backend, key })
    }

    pub fn open_or_create(shelf: Box<dyn Shelf>, unlock: Unlock) -> Result<Self> {
        if shelf.has_config()? {
            return Self::open(shelf, unlock);
        }
        for kind in [FileType::Snapshot, FileType::Index, FileType::Pack] {
            ensure!(
                shelf.list(kind)?.is_empty(),
                "the repository is damaged: it has data, and no file `config`"
            );
        }
        // An attempt that was cut short may have left one, which would open nothing.
        for (id, _) in shelf.list(FileType::Key)? {
            shelf.remove(FileType::Key, &id)?;
        }
        let backend = Arc::new(Backend::new(shelf));
        let mut options = ConfigOptions::default()
            .set_chunker(Chunker::FixedSize)
            .set_compression(1)
            .set_extra_verify(false);
        options.set_chunk_size = format!("{CHUNK}").parse().ok();
        options.set_datapack_size = "8 MiB".parse().ok();
        let made = closed(&backend)?.init(&unlock.credentials()?, &KeyOptions::default(), &options);
        Ok(Self {
            key: made.map_err(failed)?.key(),
            backend,
        })
    }

    fn opened(&self) -> Result<rustic_core::Repository<OpenStatus>> {
        closed(&self.backend)?
            .open(&Credentials::Masterkey(self.key.clone()))
            .map_err(failed)
    }

    /// It knows only what the repository holds by now.
    pub fn index(&self) -> Result<Index> {
        Ok(Index(self.opened()?.to_indexed().map_err(failed)?))
    }

    /// Berth's saved snapshots, oldest first.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let mut all = Vec::new();
        for file in self
            .opened()?
            .get_matching_snapshots(|file| file.tags.contains(TAG))
            .map_err(failed)?
        {
            let details = serde_json::from_str(file.description.as_deref().unwrap_or("{}"))?;
            all.push(Snapshot { file, details });
        }
        all.sort_by_key(Snapshot::time);
        Ok(all)
    }

    /// Makes a draft of what `fill` gives its recorder. `fill` returns what that lacks.
    pub fn record(
        &self,
        index: &Index,
        earlier: Option<&Snapshot>,
        time: Timestamp,
        fill: impl FnOnce(&mut Recorder) -> Result<Vec<String>>,
    ) -> Result<Snapshot> {
        let (mut file, lacks) = self
            .backend
            .while_drafting(|| recorder::record(index, earlier, fill))?;
        file.time = jiff::Timestamp::try_from(time.0)?.to_zoned(jiff::tz::TimeZone::UTC);
        Ok(Snapshot {
            file,
            details: Details {
                lacks,
                ..Details::default()
            },
        })
    }

    pub fn save(&self, mut draft: Snapshot, install: &str) -> Result<Snapshot> {
        let file = &mut draft.file;
        file.tags.add(TAG.into());
        file.description = Some(to_json(&draft.details));
        (file.hostname, file.parent, file.parents) = (install.into(), None, Vec::new());
        self.opened()?
            .save_snapshots(vec![file.clone()])
            .map_err(failed)?;
        file.id = self.backend.last_saved().into();
        Ok(draft)
    }

    pub fn forget(&self, snapshots: &[Snapshot]) -> Result<()> {
        let ids: Vec<_> = snapshots.iter().map(|it| it.file.id).collect();
        self.opened()?.delete_snapshots(&ids).map_err(failed)
    }

    /// Frees what no saved snapshot needs. If the repository `is_shared`, another program may be about to use that
    /// again, so it goes only in a prune that comes a day later.
    pub fn prune(&self, is_shared: bool) -> Result<()> {
        self.backend.drop_drafts();
        let mut options = PruneOptions::default();
        if !is_shared {
            options = options
                .instant_delete(true)
                .fast_repack(true)
                .max_repack(LimitOption::Unlimited);
        }
        let opened = self.opened()?;
        opened
            .prune(&options, opened.prune_plan(&options).map_err(failed)?)
            .map_err(failed)
    }
}
