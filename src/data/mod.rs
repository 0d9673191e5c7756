//! What conversations keep on disk: measuring it, clearing it, and copying it.

pub mod archive;
mod backup;
pub mod disk;
mod intents;
pub mod markers;
mod offsite;
mod old_homes;
mod pause;
pub mod provisioner;
mod prune;
mod purge;
pub mod recovery;
pub mod relocate;
mod restore;
mod schedule;
pub mod snapshots;
mod tree;
mod usage;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_client::api::Removal;
use berth_controllers::{Controller, Held, Hold, Request};
use berth_engines::{Holds, Kept, Place};
use berth_host::{
    files::mount_points,
    layout::{Layout, MARKER},
};
use berth_specs::{Kind, Name, Reason, Refusal};

use self::provisioner::Provisioner;
use crate::{
    links::Links,
    state::{Discarded, Store},
    work::{leases::Leases, locks::Locks, runs::Runs},
};

pub use self::{offsite::read_password, old_homes::HOMES_MOVED, restore::RestoreOptions};

pub struct Storage {
    pub layout: Layout,
    pub store: Arc<Store>,
    pub controller: Controller,
    pub provisioner: Arc<Provisioner>,
    pub metrics: Arc<crate::metrics::Metrics>,
    pub links: Arc<Links>,
    pub runs: Arc<Runs>,
    pub leases: Arc<Leases>,

    /// Held by a restore, a purge or a prune. Each must be the only one that stages or discards trees. Forks share it.
    pub rearranging: tokio::sync::RwLock<()>,
    /// By folder. Held while a conversation's trees are copied or replaced. Whoever waits for one holds no lease
    /// on that conversation.
    pub in_use: Locks,
    pub moves: parking_lot::Mutex<old_homes::Moves>,
    pub snapshots: snapshots::Snapshots,
    /// Held while the list of unfinished changes is rewritten.
    pub noting: tokio::sync::Mutex<()>,
    /// Held while a repository of backups is open, since a prune must not cross a backup.
    pub offsite: parking_lot::Mutex<()>,
}

fn removal(kind: &str, name: impl ToString, size: Option<u64>) -> Removal {
    Removal {
        kind: kind.into(),
        name: name.to_string(),
        size,
        kept: None,
    }
}

/// Removes a file or a tree if it is there, and says what to do if that fails. It blocks.
fn remove_tree(path: &Path) -> Result<(), Refusal> {
    berth_host::files::unless_missing(berth_supervisor::files::remove(path)).map_err(|error| {
        let advice = match error.kind() {
            std::io::ErrorKind::PermissionDenied => {
                ". It may be another account's: remove it as root, and try again"
            }
            _ => "",
        };
        Refusal::new(
            Reason::StorageFailed,
            format!("cannot remove {error}{advice}"),
        )
    })
}

/// Leases on every name under which a conversation has containers.
struct Holding(Vec<Held>);

impl Holding {
    async fn granted(&mut self) -> Result<(), Refusal> {
        for lease in &mut self.0 {
            lease.granted().await?;
        }
        Ok(())
    }
}

impl Storage {
    /// Asks for `hold` at once. A renamed conversation may still be draining under a former name.
    fn hold(&self, kept: &Kept, hold: Hold, purpose: &str, wait: Duration) -> Holding {
        let is_up = |name: &Name| {
            let containers = self.containers_up(kept);
            containers
                .iter()
                .any(|it| it.conversation().as_ref() == Some(name))
        };
        let names = kept.names().filter(|name| {
            **name == kept.name || self.store.statuses.is_active(name) || is_up(name)
        });
        let request = |name| Request {
            wait: Some(wait),
            ..Request::new(purpose, name, hold)
        };
        Holding(
            names
                .map(|name| self.controller.request(request(name)))
                .collect(),
        )
    }

    /// Every conversation that is declared or has storage, by name.
    fn conversations(&self) -> BTreeMap<Name, Arc<Kept>> {
        let mut all: BTreeMap<_, _> = self
            .store
            .kept
            .all()
            .into_iter()
            .map(|kept| (kept.name.clone(), kept))
            .collect();
        for record in self.store.catalog().of_kind(Kind::Conversation) {
            if let Some(identity) = record.identity() {
                let name = &record.metadata.name;
                all.entry(name.clone())
                    .or_insert_with(|| self.store.kept.of(name, &identity));
            }
        }
        all
    }

    /// The conversation that is declared or has storage under this name.
    fn conversation(&self, name: &Name) -> Result<Option<Arc<Kept>>, Refusal> {
        if let Some(settings) = self.store.catalog().settings(name) {
            return Ok(Some(self.store.kept.of(name, &settings.identity)));
        }
        match self.store.kept.named(name) {
            Some(kept) if kept.name != *name => Err(Refusal::new(
                Reason::NotFound,
                format!("{name} has been renamed to {}", kept.name),
            )),
            kept => Ok(kept),
        }
    }

    /// The same storage, as it is by now.
    fn current(&self, kept: &Arc<Kept>) -> Arc<Kept> {
        let stored = self
            .store
            .kept
            .in_folder(&kept.folder)
            .filter(|stored| stored.identity == kept.identity);
        stored.unwrap_or_else(|| {
            Arc::new(Kept {
                trees: Vec::new(),
                ..Kept::clone(kept)
            })
        })
    }

    /// Where one of a conversation's trees is when it is a folder on this host.
    fn folder(&self, kept: &Kept, holds: Holds) -> PathBuf {
        match holds {
            Holds::Workspace => self.layout.own_workspace(&kept.folder, &kept.identity),
            _ => self.layout.home_folder(&kept.folder, holds.word()),
        }
    }

    /// Puts a tree's place on record. The volume that it was in is discarded, and returned.
    async fn set_place(
        &self,
        kept: &Arc<Kept>,
        holds: Holds,
        place: Option<Place>,
    ) -> Result<Option<Discarded>, Refusal> {
        let left = self.current(kept).place(holds).and_then(Discarded::of);
        if let Some(volume) = &left {
            self.store.discarded.add(&kept.folder, volume).await?;
        }
        self.store
            .kept
            .update(kept, |kept| kept.set_place(holds, place))
            .await?;
        Ok(left)
    }

    /// Removes one thing from its engine, and says how that went.
    async fn remove_discarded(&self, thing: &Discarded) -> Removal {
        let kept = self
            .provisioner
            .remove_discarded(thing)
            .await
            .err()
            .map(|refusal| refusal.message);
        Removal {
            kept,
            ..removal(thing.kind(), thing.name(), None)
        }
    }

    /// Whether removing `folder` would reach into something that is not Berth's.
    fn holds_shared(&self, folder: &Path) -> bool {
        let Ok(folder) = folder.canonicalize() else {
            return false;
        };
        let policy = self.store.catalog().policy();
        let shared = policy
            .shared_folders
            .iter()
            .filter_map(|it| it.expand(&self.layout.home).canonicalize().ok());
        mount_points().map_or(true, |points| {
            shared.chain(points).any(|other| other.starts_with(&folder))
        })
    }

    /// Fails if `own` may lie on a disk that is not mounted, where it would pass for a workspace never made.
    fn must_see_workspace(&self, own: &Path) -> Result<(), Refusal> {
        let root = &self.layout.workspaces;
        if !self.provisioner.abilities().host_folders || own.exists() || root.join(MARKER).exists()
        {
            return Ok(());
        }
        Err(Refusal::new(
            Reason::StorageFailed,
            format!("the workspace root {} is gone", root.display()),
        )
        .remedy("Mount its disk again. If it is lost, restart the daemon with --new-install"))
    }

    /// The workspace that the conversation's spec names. It may still have files in Berth's own too.
    fn shared_workspace(&self, name: &Name) -> Option<PathBuf> {
        Some(
            self.store
                .catalog()
                .conversation(name)?
                .workspace
                .as_ref()?
                .expand(&self.layout.home),
        )
    }
}
