//! Takes a snapshot each time that a run ends or is parked, and never holds the next turn up for long.

use std::time::Instant;
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use berth_engines::Kept;
use berth_specs::{Event, Key, Kind, Name, RunPhase, Severity, Timestamp};
use berth_supervisor::files::{FINE_TICK, Pass};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{broadcast::error::RecvError, watch},
};

use super::{AUTOMATIC, top_of};
use crate::data::{Storage, pause::Pause};

/// The longest that new work waits for one. After that it goes ahead, and the snapshot holds only if what is still
/// to be read has not changed.
const HEAD_START: Duration = Duration::from_millis(40);

/// After this long with no snapshot, files may have been changed on the host, so new work asks for one first.
const FRESH_FOR: Duration = Duration::from_millis(500);

/// By folder.
#[derive(Default)]
pub struct Slots(Mutex<HashMap<Name, Arc<Slot>>>);

#[derive(Default)]
struct Slot {
    is_taking: watch::Sender<bool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// While one is wanted: the runs that were going when that came about.
    wanted: Option<BTreeSet<Name>>,
    /// Whether new work has come since.
    has_new_work: bool,
    /// New work drops this, and so spoils the snapshot instead of waiting for it.
    pause: Option<Pause>,
    has_failed: bool,
    last_ended: Option<Instant>,
}

impl Storage {
    /// Never returns.
    pub async fn keep_taking_snapshots(self: Arc<Self>) {
        let mut rests = self.runs.rests();
        loop {
            match rests.recv().await {
                Ok(conversation) => self.want_automatic(&conversation),
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return,
            }
        }
    }

    /// For new work.
    pub(in crate::data) async fn make_way(self: &Arc<Self>, conversation: &Name) {
        if self.slot(conversation).is_none_or(|slot| slot.is_stale()) {
            self.want_automatic(conversation);
        }
        let Some(slot) = self.slot(conversation) else {
            return;
        };
        {
            let mut state = slot.state.lock();
            (state.has_new_work, state.pause) = (true, None);
        }
        tokio::time::timeout(HEAD_START, self.wait_for_automatic(conversation))
            .await
            .ok();
    }

    pub(super) async fn wait_for_automatic(&self, conversation: &Name) {
        if let Some(slot) = self.slot(conversation) {
            slot.is_taking
                .subscribe()
                .wait_for(|is_taking| !is_taking)
                .await
                .ok();
        }
    }

    fn slot(&self, conversation: &Name) -> Option<Arc<Slot>> {
        self.snapshots
            .automatic
            .0
            .lock()
            .get(&self.store.kept.folder_of(conversation))
            .cloned()
    }

    /// The conversation's runs that are going, and not parked.
    pub(super) fn working(&self, kept: &Kept) -> BTreeSet<Name> {
        let live = self.runs.live_where(|run| {
            run.status.phase == RunPhase::Running
                && run.status.parked.is_none()
                && kept.goes_by(&run.spec.conversation)
        });
        live.iter()
            .map(|live| live.run().metadata.name.clone())
            .collect()
    }

    fn want_automatic(self: &Arc<Self>, conversation: &Name) {
        if self
            .store
            .catalog()
            .settings(conversation)
            .is_some_and(|it| it.snapshots.auto)
        {
            self.want_snapshot(conversation);
        }
    }

    /// It is taken in the background.
    pub(super) fn want_snapshot(self: &Arc<Self>, conversation: &Name) {
        let Ok(Some(kept)) = self.conversation(conversation) else {
            return;
        };
        let slot = self
            .snapshots
            .automatic
            .0
            .lock()
            .entry(kept.folder.clone())
            .or_default()
            .clone();
        let mut state = slot.state.lock();
        (state.wanted, state.has_new_work) = (Some(self.working(&kept)), false);
        if !slot.is_taking.send_replace(true) {
            tokio::spawn(
                self.clone()
                    .take_while_wanted(conversation.clone(), slot.clone()),
            );
        }
    }

    async fn take_while_wanted(self: Arc<Self>, name: Name, slot: Arc<Slot>) {
        while let Some(going) = slot.next_wanted() {
            // The last writes then lie clearly before the snapshot's moment.
            tokio::time::sleep(FINE_TICK).await;
            let own = slot.clone();
            let taken = self
                .with_files(&name, move |storage, kept| {
                    storage.take_automatic(kept, &own, &going)
                })
                .await;
            let had_failed = std::mem::replace(&mut slot.state.lock().has_failed, taken.is_err());
            if let (Err(refusal), false) = (taken, had_failed) {
                let message = format!("its latest work cannot be undone: {}", refusal.message);
                self.store.history.record(Event::new(
                    Severity::Warning,
                    &Key::new(Kind::Conversation, &name),
                    "SnapshotFailed",
                    message,
                ));
            }
        }
        self.expire_if_due(&name).await;
    }

    fn take_automatic(&self, kept: &Arc<Kept>, slot: &Slot, going: &BTreeSet<Name>) -> Result<()> {
        let time = Timestamp::now();
        // The middle of a turn is no state to go back to. That turn's end will ask again.
        if !self.working(kept).is_subset(going) || self.has_intent(&kept.folder) {
            return Ok(());
        }
        let mut album = self.album(kept, self.keep_free())?;
        let (mut trees, unopened) = self.open_trees(kept, top_of);
        let mut draft = self.live_draft(&album, &mut trees, time)?;
        if !draft.details.lacks.is_empty() {
            let index = album.repository.index()?;
            if !self.pause_unless_in_the_way(kept, slot) {
                return Ok(());
            }
            let paused = self.draft(
                &album,
                &index,
                Some(&draft),
                &mut trees,
                Pass::Paused,
                Timestamp::now(),
            );
            let pause = slot.state.lock().pause.take();
            draft = paused?;
            if pause.is_none_or(|pause| Handle::current().block_on(pause.end()).is_err()) {
                return Ok(());
            }
        }
        draft.details.lacks.extend(unopened);
        if !album
            .all
            .last()
            .is_some_and(|latest| latest.has_the_files_of(&draft))
        {
            self.save(&mut album, draft, AUTOMATIC, String::new())?;
        }
        Ok(())
    }

    /// Only parked runs and leftover processes are ever paused for an automatic snapshot.
    fn pause_unless_in_the_way(&self, kept: &Kept, slot: &Slot) -> bool {
        if slot.state.lock().has_new_work || !self.working(kept).is_empty() {
            return false;
        }
        let pause = Handle::current().block_on(self.pause(kept, "snapshot", Duration::ZERO));
        let mut state = slot.state.lock();
        state.pause = (!state.has_new_work).then_some(pause);
        state.pause.is_some()
    }
}

impl Slot {
    fn is_stale(&self) -> bool {
        !*self.is_taking.borrow()
            && self
                .state
                .lock()
                .last_ended
                .is_none_or(|time| time.elapsed() > FRESH_FOR)
    }

    fn next_wanted(&self) -> Option<BTreeSet<Name>> {
        let mut state = self.state.lock();
        self.is_taking.send_replace(state.wanted.is_some());
        state.last_ended = Some(Instant::now());
        state.wanted.take()
    }
}
