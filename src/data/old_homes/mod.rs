//! Moves HOMEs out of the volumes in which version 0.1 kept them.
//!
//! This file decides when each conversation's turn has come, [`copy`] moves one, and [`progress`] keeps count.
//! A conversation works on its volume until the copy has been verified and is on record, so a crash at any step
//! loses nothing and the next attempt starts afresh. The volume is removed last.

mod copy;
mod progress;

use std::{sync::Arc, time::Duration};

use berth_controllers::Hold;
use berth_engines::{Kept, Place};
use berth_host::blocking;
use berth_specs::{Event, Key, Kind, Name, Refusal, Severity};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{sleep, timeout},
};

use self::{copy::NoRoom, progress::Failure};
pub use self::{
    copy::partial_copy,
    progress::{HOMES_MOVED, Moves},
};
use super::{Holding, Storage};
use crate::state::Discarded;

/// How long one attempt waits for a conversation's live work.
const WORK_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// After this long, the moves go on with the next conversation while one waits.
const WAIT_BEFORE_NEXT: Duration = Duration::from_secs(2);

/// A move that has been asked for.
struct Attempt {
    /// Fires once the conversation's work has ended.
    began: oneshot::Receiver<()>,
    task: JoinHandle<()>,
}

impl Storage {
    /// Moves every HOME that is still in a volume, and removes what engines have that is discarded. Never returns.
    pub async fn keep_moving_homes(self: Arc<Self>, period: Duration) {
        // A crash may have come between the removal of the last volume and that of the keepers.
        let mut is_finished = !self.provisioner.has_had_volumes();
        loop {
            // Whatever fails here is tried again in the next round.
            self.provisioner.adopt_lost_volumes().await.ok();
            if self.has_homes_in_volumes() {
                is_finished = false;
                self.move_all().await;
            }
            self.remove_all_discarded().await;
            if !is_finished && !self.has_homes_in_volumes() {
                self.show_progress();
                is_finished = self.remove_keepers().await.unwrap_or(false);
            }
            sleep(period).await;
        }
    }

    /// Has the conversation's HOME moved before the work that is about to be asked for, unless it is busy.
    pub fn move_first(self: &Arc<Self>, name: &Name) {
        if let Some(kept) = self.store.kept.named(name) {
            self.begin_move(&kept);
        }
    }

    fn has_homes_in_volumes(&self) -> bool {
        self.store
            .kept
            .has_tree(|place| matches!(place, Place::Volume(_)))
    }

    async fn remove_all_discarded(&self) {
        // A restore's claims count as discarded until it has put them to use.
        let Ok(_alone) = self.rearranging.try_write() else {
            return;
        };
        for (_, thing) in self.store.discarded.all().await.unwrap_or_default() {
            self.remove_discarded(&thing).await;
        }
    }

    /// Returns `false` while a volume is still to be removed, since its keeper goes with it.
    async fn remove_keepers(&self) -> Result<bool, Refusal> {
        let discarded = self.store.discarded.all().await?;
        if discarded
            .iter()
            .any(|(_, thing)| matches!(thing, Discarded::Volume(_)))
        {
            return Ok(false);
        }
        self.provisioner.engine()?.remove_keepers().await?;
        Ok(true)
    }

    async fn move_all(self: &Arc<Self>) {
        let storage = self.clone();
        let room = blocking(move || storage.room_for_homes()).await;
        let engine = self.store.catalog().policy().engine;
        self.moves.lock().allow_retries(room.usable(), engine);
        self.show_progress();

        for kept in self.store.kept.all() {
            let Some(Attempt { began, task }) = self.begin_move(&self.current(&kept)) else {
                continue;
            };
            if timeout(WAIT_BEFORE_NEXT, began).await.is_ok() {
                task.await.ok();
            }
        }
    }

    /// The lease is asked for before this returns, so later work comes after it.
    fn begin_move(self: &Arc<Self>, kept: &Arc<Kept>) -> Option<Attempt> {
        if !kept.has_old_volume() || !self.moves.lock().begin(&kept.folder) {
            return None;
        }
        let leases = self.hold(kept, Hold::Exclusive, "move of its HOME", WORK_TIMEOUT);
        let (begin, began) = oneshot::channel();
        let task = tokio::spawn(self.clone().attempt(kept.clone(), leases, begin));
        Some(Attempt { began, task })
    }

    async fn attempt(
        self: Arc<Self>,
        kept: Arc<Kept>,
        mut leases: Holding,
        begin: oneshot::Sender<()>,
    ) {
        let is_idle = leases.granted().await.is_ok();
        begin.send(()).ok();
        // Without the engine, or during a backup, it is simply tried again in the next round.
        if is_idle && let Ok(_in_use) = self.in_use.of(&kept.folder).try_lock_owned() {
            // A purge or a restore may have come first.
            let kept = self.current(&kept);
            if kept.has_old_volume() {
                let (storage, moving) = (self.clone(), kept.clone());
                match blocking(move || storage.move_homes(&moving)).await {
                    Ok(()) => self.moves.lock().succeed(&kept.folder),
                    Err(error) => self.note_failure(&kept, &error),
                }
            }
        }
        self.moves.lock().end(&kept.folder);
        self.show_progress();
    }

    fn note_failure(&self, kept: &Kept, error: &anyhow::Error) {
        let why = format!(
            "the HOME of {} stays in its volume for now: {error:#}",
            kept.name
        );
        let room_needed = error.downcast_ref::<NoRoom>().map(|it| it.needed);
        let engine = self.store.catalog().policy().engine;
        let failure = Failure::new(why.clone(), room_needed, engine);
        let is_first = self.moves.lock().fail(&kept.folder, failure);
        if is_first {
            self.tell(kept, Severity::Warning, "HomeNotMoved", why);
        }
    }

    fn show_progress(&self) {
        let mut unmoved = self.store.kept.all();
        unmoved.retain(|kept| kept.has_old_volume());
        let condition = self.moves.lock().condition(&unmoved);
        self.store.statuses.set_condition(condition);
    }

    fn tell(&self, kept: &Kept, severity: Severity, reason: &str, message: String) {
        let conversation = Key::new(Kind::Conversation, &kept.name);
        self.store
            .history
            .record(Event::new(severity, &conversation, reason, message));
    }
}
