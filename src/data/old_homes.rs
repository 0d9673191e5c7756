//! Moves HOMEs out of the volumes in which version 0.1 kept them.
//!
//! A conversation works on its volume until the copy has been verified and is on record, so a crash at any step
//! loses nothing and the next attempt starts afresh. The volume is removed last.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use berth_controllers::Hold;
use berth_engines::{Kept, Place, Tree, User, home};
use berth_host::{
    blocking,
    files::{human_size, unless_missing},
    hashing::secret,
};
use berth_specs::{Condition, Event, Key, Kind, Name, Reason, Refusal, Severity, Truth};
use berth_supervisor::files::{self, Owner};
use tokio::{
    runtime::Handle,
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use super::{Holding, Storage, disk::disks, tree::OpenTree};
use crate::state::with_suffix;

/// The Runtime's condition that shows how far the move has come.
pub const HOMES_MOVED: &str = "HomesMoved";
/// How long one attempt waits for a conversation's live work.
const WORK_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// After this long, the moves go on with the next conversation while one waits.
const WAIT_BEFORE_NEXT: Duration = Duration::from_secs(2);
/// How long a conversation whose move has failed is left in peace.
const RETRY: Duration = Duration::from_secs(60);

/// Conversations, by folder.
#[derive(Default)]
pub struct Moves {
    under_way: BTreeSet<Name>,
    failed: BTreeMap<Name, (Instant, String)>,
    done: usize,
}

/// A move that has been asked for.
struct Attempt {
    /// Fires once the conversation's work has ended.
    began: oneshot::Receiver<()>,
    task: JoinHandle<()>,
}

impl Storage {
    /// Moves every HOME that is still in a volume, and removes what engines have that is discarded. Never returns.
    pub async fn keep_moving_homes(self: Arc<Self>, period: Duration) {
        let mut has_keepers = false;
        loop {
            self.provisioner.adopt_lost_volumes().await.ok();
            if self
                .store
                .kept
                .has_tree(|place| matches!(place, Place::Volume(_)))
            {
                has_keepers = true;
                self.move_all().await;
            } else if has_keepers {
                has_keepers = self.remove_keepers().await.is_err();
            }
            // A restore's claims count as discarded until it has put them to use.
            if let Ok(_alone) = self.rearranging.try_lock() {
                for (_, thing) in self.store.discarded.all().await.unwrap_or_default() {
                    self.remove_discarded(&thing).await;
                }
            }
            sleep(period).await;
        }
    }

    async fn remove_keepers(&self) -> Result<(), Refusal> {
        self.provisioner.engine()?.remove_keepers().await
    }

    async fn move_all(self: &Arc<Self>) {
        self.show_moves(None);
        for kept in self.store.kept.all() {
            let Some(Attempt { began, task }) = self.begin_move(&self.current(&kept)) else {
                continue;
            };
            if timeout(WAIT_BEFORE_NEXT, began).await.is_ok() {
                task.await.ok();
            }
        }
    }

    /// Has the conversation's HOME moved before the work that is about to be asked for, unless it is busy.
    pub fn move_first(self: &Arc<Self>, name: &Name) {
        if let Some(kept) = self.store.kept.named(name) {
            self.begin_move(&kept);
        }
    }

    /// The lease is asked for before this returns, so later work comes after it.
    fn begin_move(self: &Arc<Self>, kept: &Arc<Kept>) -> Option<Attempt> {
        if !kept.has_old_volume() {
            return None;
        }
        let mut moves = self.moves.lock();
        let has_just_failed = moves
            .failed
            .get(&kept.folder)
            .is_some_and(|(time, _)| time.elapsed() < RETRY);
        if has_just_failed || !moves.under_way.insert(kept.folder.clone()) {
            return None;
        }
        let leases = self.hold(kept, Hold::Exclusive, "move of its HOME", WORK_TIMEOUT);
        let (begin, began) = oneshot::channel();
        Some(Attempt {
            began,
            task: tokio::spawn(self.clone().attempt(kept.clone(), leases, begin)),
        })
    }

    async fn attempt(
        self: Arc<Self>,
        kept: Arc<Kept>,
        mut leases: Holding,
        begin: oneshot::Sender<()>,
    ) {
        // Without the engine, or during a backup, it is simply tried again later.
        let in_use = leases
            .granted()
            .await
            .ok()
            .and_then(|()| self.in_use.of(&kept.folder).try_lock_owned().ok());
        begin.send(()).ok();
        if in_use.is_some() {
            let (storage, moving) = (self.clone(), self.current(&kept));
            let moved = blocking(move || storage.move_homes(&moving)).await;
            let key = Key::new(Kind::Conversation, &kept.name);
            let mut moves = self.moves.lock();
            match moved {
                Ok(()) => {
                    moves.failed.remove(&kept.folder);
                    moves.done += 1;
                }
                Err(error) => {
                    let why = format!(
                        "the HOME of {} stays in its volume for now: {error:#}",
                        kept.name
                    );
                    let earlier = moves
                        .failed
                        .insert(kept.folder.clone(), (Instant::now(), why.clone()));
                    if earlier.is_none() {
                        self.store.history.record(Event::new(
                            Severity::Warning,
                            &key,
                            "HomeNotMoved",
                            why,
                        ));
                    }
                }
            }
        }
        self.moves.lock().under_way.remove(&kept.folder);
        self.show_moves(None);
    }

    fn move_homes(&self, kept: &Arc<Kept>) -> Result<()> {
        let daemon = Handle::current();
        for tree in kept
            .trees
            .iter()
            .filter(|tree| matches!(tree.place, Place::Volume(_)))
        {
            let folder = self.folder(kept, tree.holds);
            match self.open_tree(kept, tree) {
                Ok(volume) => self.copy_home(kept, tree, volume, &folder)?,
                // The database is an older copy, from before the move.
                Err(refusal) if refusal.reason == Reason::HomeMissing && folder.is_dir() => {}
                Err(refusal) => return Err(refusal.into()),
            }
            let volume = daemon.block_on(self.set_place(kept, tree.holds, Some(Place::Folder)))?;
            let message = format!("its {} is now the folder {}", tree.holds, folder.display());
            self.store.history.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, &kept.name),
                "HomeMoved",
                message,
            ));
            if let Some(volume) = volume {
                daemon.block_on(self.remove_discarded(&volume));
            }
        }
        Ok(())
    }

    fn copy_home(
        &self,
        kept: &Kept,
        tree: &Tree,
        mut volume: OpenTree,
        folder: &Path,
    ) -> Result<()> {
        home::claim_folder(&self.layout, kept)?;
        let partial = with_suffix(folder, ".partial");
        unless_missing(files::remove(&partial))?;
        let size = volume.size()?;
        self.must_have_room(size)?;
        self.show_moves(Some(format!(
            "copying the {} of {} ({})",
            tree.holds,
            kept.name,
            human_size(size)
        )));

        let User { uid, gid } = User::current();
        let copied = volume.copy_and_verify(&partial, Owner::User { uid, gid });
        let digest = copied.inspect_err(|_| drop(files::remove(&partial)))?;
        // An attempt that was cut short leaves the same files there. Any others are someone's work.
        if folder.exists() && OpenTree::at(folder.to_owned()).digest().ok() != Some(digest) {
            let aside = with_suffix(folder, &format!(".earlier-{:.8}", secret()));
            std::fs::rename(folder, &aside)?;
            let message = format!(
                "other files were in the place of its {}, and are now in {}",
                tree.holds,
                aside.display()
            );
            self.store.history.record(Event::new(
                Severity::Warning,
                &Key::new(Kind::Conversation, &kept.name),
                "HomeSetAside",
                message,
            ));
        }
        files::replace(folder, &partial)?;
        unless_missing(files::remove(&partial))?;
        Ok(File::open(self.layout.homes_of(&kept.folder))?.sync_all()?)
    }

    fn must_have_room(&self, size: u64) -> Result<()> {
        let spare = self.store.catalog().policy().min_free_disk.0;
        for disk in disks([("", &*self.layout.homes)]) {
            ensure!(
                disk.free >= size.saturating_add(spare),
                "it takes {}, and {} has {} free, of which minFreeDisk keeps {}",
                human_size(size),
                disk.path.display(),
                human_size(disk.free),
                human_size(spare)
            );
        }
        Ok(())
    }

    fn show_moves(&self, now: Option<String>) {
        let left: Vec<Arc<Kept>> = self
            .store
            .kept
            .all()
            .into_iter()
            .filter(|kept| kept.has_old_volume())
            .collect();
        let moves = self.moves.lock();
        let progress = format!(
            "{} of {} conversations have had their HOME moved to a folder",
            moves.done,
            moves.done + left.len()
        );
        let failure = left.iter().find_map(|kept| moves.failed.get(&kept.folder));
        let condition = match (failure, now) {
            _ if left.is_empty() => {
                Condition::new(HOMES_MOVED, Truth::True, "Moved", "no HOME is left in a volume")
            }
            (Some((_, why)), _) => Condition {
                remedy: Some(
                    "Berth tries again each minute. For more room, run: berth storage move --homes DIR"
                        .into(),
                ),
                ..Condition::new(HOMES_MOVED, Truth::False, "MoveFailed", format!("{progress}; {why}"))
            },
            (None, now) => {
                let now = now.unwrap_or_else(|| "each of the others follows once it has no work".into());
                Condition::new(HOMES_MOVED, Truth::False, "Moving", format!("{progress}; {now}"))
            }
        };
        self.store.statuses.set_condition(condition);
    }
}
