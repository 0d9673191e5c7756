//! Changes to a conversation's files that must not be left half done. Each is noted before it begins, and one that a
//! crash has cut short is finished before the conversation takes work.

use std::{collections::BTreeMap, sync::Arc};

use berth_engines::Kept;
use berth_host::blocking;
use berth_specs::{Event, Identity, Key, Kind, Name, Reason, Refusal, Severity, json::to_json};
use serde::{Deserialize, Serialize};

use super::{Storage, archive::Part, restore::StagedTree, snapshots::Selection};

/// The fact that holds them, by folder.
const INTENTS: &str = "unfinished-changes";

#[derive(Clone, Serialize, Deserialize)]
pub enum Intent {
    Restore {
        snapshot: String,
        selection: Selection,
    },
    Fork {
        name: Name,
        identity: Identity,
        trees: BTreeMap<Part, StagedTree>,
    },
}

impl Storage {
    fn intents(&self) -> BTreeMap<Name, Intent> {
        self.store.facts.get(INTENTS).unwrap_or_default()
    }

    pub(super) fn has_intent(&self, folder: &Name) -> bool {
        self.intents().contains_key(folder)
    }

    pub(super) async fn set_intent(
        &self,
        folder: &Name,
        intent: Option<Intent>,
    ) -> Result<(), Refusal> {
        let _in_order = self.noting.lock().await;
        let mut all = self.intents();
        let had_one = all.remove(folder).is_some();
        if !had_one && intent.is_none() {
            return Ok(());
        }
        all.extend(intent.map(|intent| (folder.clone(), intent)));
        self.store.facts.set(INTENTS, to_json(&all)).await
    }

    /// For the daemon's start.
    pub fn finish_all(self: &Arc<Self>) {
        for folder in self.intents().into_keys() {
            let storage = self.clone();
            tokio::task::spawn_blocking(move || storage.finish(&folder));
        }
    }

    pub(super) async fn finish_first(self: &Arc<Self>, conversation: &Name) -> Result<(), Refusal> {
        let (storage, folder) = (self.clone(), self.store.kept.folder_of(conversation));
        if self.has_intent(&folder) {
            blocking(move || storage.finish(&folder)).await
        } else {
            Ok(())
        }
    }

    /// A change that is under way holds the lock, and has dropped its intent by the time that this gets it.
    fn finish(&self, folder: &Name) -> Result<(), Refusal> {
        let _staged_trees_stay = self.rearranging.blocking_read();
        let _in_use = self.in_use.of(folder).blocking_lock_owned();
        let finished = match (
            self.intents().remove(folder),
            self.store.kept.in_folder(folder),
        ) {
            (
                Some(Intent::Fork {
                    name,
                    identity,
                    trees,
                }),
                _,
            ) => {
                let kept: Arc<Kept> = self.store.kept.preferring_folder(&name, &identity, folder);
                self.finish_fork(&kept, trees)
            }
            (
                Some(Intent::Restore {
                    snapshot,
                    selection,
                }),
                Some(kept),
            ) => self.finish_restore(&kept, &snapshot, &selection),
            _ => Ok(()),
        };
        finished.map_err(|error| {
            let message =
                format!("a change to its files was cut short, and cannot be finished: {error:#}");
            let about = Key::new(Kind::Conversation, folder);
            self.store.history.record(Event::new(
                Severity::Warning,
                &about,
                "RestoreUnfinished",
                &message,
            ));
            Refusal::new(Reason::StorageFailed, message)
                .remedy("Remove the cause, or restore another snapshot")
        })
    }
}
