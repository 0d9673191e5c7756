//! Which moves are under way, done or have failed, and how the Runtime shows that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use berth_engines::Kept;
use berth_specs::{Condition, EngineChoice, Name, Truth};
use tokio::time::Instant;

/// The Runtime's condition that shows how far the move has come.
pub const HOMES_MOVED: &str = "HomesMoved";

/// An attempt removes the conversation's idle containers, so one that is bound to fail again is not made often.
const RETRY_AFTER: Duration = Duration::from_secs(15 * 60);

pub(super) struct Failure {
    why: String,
    time: Instant,
    /// In bytes, if there was too little.
    room_needed: Option<u64>,
    /// What the Runtime named.
    engine: EngineChoice,
    may_retry: bool,
}

impl Failure {
    pub fn new(why: String, room_needed: Option<u64>, engine: EngineChoice) -> Self {
        Self {
            why,
            time: Instant::now(),
            room_needed,
            engine,
            may_retry: false,
        }
    }
}

/// Conversations go by the name of their folder here.
#[derive(Default)]
pub struct Moves {
    under_way: BTreeSet<Name>,
    /// What is being copied, in words.
    copying: BTreeMap<Name, String>,
    failed: BTreeMap<Name, Failure>,
    done: usize,
}

impl Moves {
    /// Returns `false` if the conversation's move is under way, or has failed and is not to be tried again yet.
    pub(super) fn begin(&mut self, folder: &Name) -> bool {
        if self.failed.get(folder).is_some_and(|it| !it.may_retry) {
            return false;
        }
        self.under_way.insert(folder.clone())
    }

    pub(super) fn copy(&mut self, folder: &Name, what: String) {
        self.copying.insert(folder.clone(), what);
    }

    pub(super) fn succeed(&mut self, folder: &Name) {
        self.failed.remove(folder);
        self.done += 1;
    }

    /// Returns whether this is the conversation's first failure.
    pub(super) fn fail(&mut self, folder: &Name, failure: Failure) -> bool {
        self.failed.insert(folder.clone(), failure).is_none()
    }

    pub(super) fn end(&mut self, folder: &Name) {
        self.under_way.remove(folder);
        self.copying.remove(folder);
    }

    /// Lets the failed moves go again that have waited long enough, or whose cause may have gone.
    pub(super) fn allow_retries(&mut self, room: u64, engine: EngineChoice) {
        for failure in self.failed.values_mut() {
            failure.may_retry = failure.time.elapsed() > RETRY_AFTER
                || failure.room_needed.is_some_and(|needed| needed <= room)
                || failure.engine != engine;
        }
    }

    pub(super) fn condition(&self, unmoved: &[Arc<Kept>]) -> Condition {
        if unmoved.is_empty() {
            let message = "no HOME is left in a volume";
            return Condition::new(HOMES_MOVED, Truth::True, "Moved", message);
        }
        let count = format!(
            "{} of {} conversations have had their HOME moved to a folder",
            self.done,
            self.done + unmoved.len()
        );
        let Some(failure) = unmoved.iter().find_map(|it| self.failed.get(&it.folder)) else {
            let message = match self.copying.values().next() {
                Some(what) => format!("{count}; copying {what}"),
                None => format!("{count}; each of the others follows once it has no work"),
            };
            return Condition::new(HOMES_MOVED, Truth::False, "Moving", message);
        };
        let remedy = if failure.room_needed.is_some() {
            "Free some room, and the move goes on. Or stop the daemon, and run: berth storage move --homes DIR"
        } else {
            "Remove the cause. Berth tries again every 15 minutes, and when the daemon starts. \
             For another disk, stop the daemon, and run: berth storage move --homes DIR"
        };
        let message = format!("{count}; {}", failure.why);
        Condition {
            remedy: Some(remedy.into()),
            ..Condition::new(HOMES_MOVED, Truth::False, "MoveFailed", message)
        }
    }
}
