//! What is kept for each platform and id, and where. Without this, a HOME that has vanished would look like one
//! not yet made.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use berth_engines::{Kept, Place};
use berth_host::{files::storage_failed, hashing::digest};
use berth_specs::{Catalog, Identity, Key, Kind, Name, Refusal, json::to_json};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::watch;

use super::{WriteLock, database::Database, tables::rows};

#[derive(Default)]
struct KeptIndex {
    by_name: BTreeMap<Name, Arc<Kept>>,
    by_identity: BTreeMap<Identity, Name>,
    /// The few that have a folder or a former name other than their name.
    renamed: BTreeSet<Name>,
}

impl KeptIndex {
    pub fn load(connection: &Connection) -> anyhow::Result<Self> {
        let parse = |text: String| text.parse::<Name>().map_err(anyhow::Error::msg);
        let query = "SELECT conversation, platform, id, folder, former_names, trees FROM owners";
        let mut index = Self::default();
        for [name, platform, id, folder, former_names, trees] in rows(connection, query)? {
            index.insert(Arc::new(Kept {
                name: parse(name)?,
                identity: Identity {
                    platform: parse(platform)?,
                    id,
                },
                folder: parse(folder)?,
                former_names: serde_json::from_str(&former_names)?,
                trees: serde_json::from_str(&trees)?,
            }));
        }
        Ok(index)
    }

    fn insert(&mut self, kept: Arc<Kept>) {
        if kept.folder != kept.name || !kept.former_names.is_empty() {
            self.renamed.insert(kept.name.clone());
        }
        self.by_identity
            .insert(kept.identity.clone(), kept.name.clone());
        self.by_name.insert(kept.name.clone(), kept);
    }

    fn remove(&mut self, name: &Name) {
        self.renamed.remove(name);
        let Some(kept) = self.by_name.remove(name) else {
            return;
        };
        self.by_identity.remove(&kept.identity);
        // Version 0.1 gave a renamed record new storage, so one id can have two.
        if let Some(twin) = self
            .by_name
            .values()
            .find(|other| other.identity == kept.identity)
        {
            self.by_identity
                .insert(kept.identity.clone(), twin.name.clone());
        }
    }

    pub fn apply(&mut self, change: &KeptChange) {
        if change
            .after
            .as_ref()
            .is_none_or(|after| after.name != change.name)
        {
            self.remove(&change.name);
        }
        if let Some(after) = &change.after {
            self.insert(after.clone());
        }
    }

    fn renamed(&self) -> impl Iterator<Item = &Arc<Kept>> {
        self.renamed
            .iter()
            .filter_map(|name| self.by_name.get(name))
    }

    fn in_folder(&self, folder: &Name) -> Option<&Arc<Kept>> {
        self.by_name
            .get(folder)
            .into_iter()
            .chain(self.renamed())
            .find(|kept| kept.folder == *folder)
    }

    fn of(&self, name: &Name, identity: &Identity) -> Option<&Arc<Kept>> {
        let namesake = self
            .by_name
            .get(name)
            .filter(|kept| kept.identity == *identity);
        namesake.or_else(|| self.by_name.get(self.by_identity.get(identity)?))
    }
}

/// What becomes of the storage that is kept under `name`.
#[derive(Clone)]
pub(super) struct KeptChange {
    pub name: Name,
    pub after: Option<Arc<Kept>>,
}

impl KeptChange {
    pub fn save(&self, connection: &Connection) -> rusqlite::Result<()> {
        connection
            .prepare_cached("DELETE FROM owners WHERE conversation = ?1")?
            .execute([&*self.name])?;
        let Some(kept) = &self.after else {
            return Ok(());
        };
        let Kept {
            name,
            identity,
            folder,
            former_names,
            trees,
        } = &**kept;
        let (former_names, trees) = (to_json(former_names), to_json(trees));
        let row: [&str; 6] = [
            name,
            &identity.platform,
            &identity.id,
            folder,
            &former_names,
            &trees,
        ];
        connection
            .prepare_cached("INSERT INTO owners VALUES (?1, ?2, ?3, ?4, ?5, ?6)")?
            .execute(row)?;
        Ok(())
    }
}

/// A name that reads like `name`, for when that is taken.
pub fn other_name(name: &Name, identity: &Identity) -> Name {
    Name::with_suffix(name, &digest(&[&identity.platform, &identity.id])[..8])
}

pub struct KeptStorage {
    database: Database,
    writing: WriteLock,
    catalog: watch::Receiver<Catalog>,
    index: Mutex<KeptIndex>,
}

impl KeptStorage {
    pub(super) fn load(
        database: &Database,
        connection: &Connection,
        writing: WriteLock,
        catalog: watch::Receiver<Catalog>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            database: database.clone(),
            writing,
            catalog,
            index: Mutex::new(KeptIndex::load(connection)?),
        })
    }

    /// The storage of the conversation with this name and identity, or if it has none yet, how that will start.
    pub fn of(&self, name: &Name, identity: &Identity) -> Arc<Kept> {
        self.preferring_folder(name, identity, name)
    }

    /// The same, where new storage is to get `folder` if that is free.
    pub fn preferring_folder(&self, name: &Name, identity: &Identity, folder: &Name) -> Arc<Kept> {
        let stored = self.index.lock().of(name, identity).cloned();
        stored.unwrap_or_else(|| self.unrecorded(name, identity, folder))
    }

    /// Storage that is not on record yet.
    pub fn unrecorded(&self, name: &Name, identity: &Identity, folder: &Name) -> Arc<Kept> {
        let folder = if self.in_folder(folder).is_some() {
            other_name(folder, identity)
        } else {
            folder.clone()
        };
        let (name, identity) = (name.clone(), identity.clone());
        Arc::new(Kept {
            name,
            identity,
            folder,
            former_names: Vec::new(),
            trees: Vec::new(),
        })
    }

    /// The storage that goes by this name, also if its record has been renamed or deleted.
    pub fn named(&self, name: &Name) -> Option<Arc<Kept>> {
        let index = self.index.lock();
        index
            .by_name
            .get(name)
            .or_else(|| index.renamed().find(|kept| kept.goes_by(name)))
            .cloned()
    }

    pub fn in_folder(&self, folder: &Name) -> Option<Arc<Kept>> {
        self.index.lock().in_folder(folder).cloned()
    }

    /// What the folders of the conversation that goes by this name are called.
    pub fn folder_of(&self, name: &Name) -> Name {
        self.named(name)
            .map_or_else(|| name.clone(), |kept| kept.folder.clone())
    }

    /// The name under which a platform and id has storage.
    pub fn name_of(&self, identity: &Identity) -> Option<Name> {
        self.index.lock().by_identity.get(identity).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Kept>> {
        self.index.lock().by_name.values().cloned().collect()
    }

    pub fn has_tree(&self, is_meant: impl Fn(&Place) -> bool) -> bool {
        self.index
            .lock()
            .by_name
            .values()
            .flat_map(|kept| &kept.trees)
            .any(|tree| is_meant(&tree.place))
    }

    /// Stores a change to the storage that `kept` stands for, as that is by now, and returns the result.
    pub async fn update(
        &self,
        kept: &Kept,
        change: impl FnOnce(&mut Kept),
    ) -> Result<Arc<Kept>, Refusal> {
        let _writing = self.writing.lock().await;
        let stored = self.in_folder(&kept.folder);
        let mut after = match &stored {
            Some(stored) if stored.identity != kept.identity => {
                return Err(storage_failed(format!(
                    "the folder {} is another conversation's",
                    kept.folder
                )));
            }
            Some(stored) => Kept::clone(stored),
            None => {
                // The record may have been renamed meanwhile.
                let declared = self.catalog.borrow().with_identity(&kept.identity).cloned();
                let name = declared
                    .filter(|name| self.named(name).is_none())
                    .unwrap_or(kept.name.clone());
                Kept {
                    name,
                    trees: Vec::new(),
                    ..kept.clone()
                }
            }
        };
        change(&mut after);
        let after = Arc::new(after);
        if stored.as_ref() != Some(&after) {
            self.commit(vec![KeptChange {
                name: after.name.clone(),
                after: Some(after.clone()),
            }])
            .await?;
        }
        Ok(after)
    }

    /// Adds storage that was found on disk, all in one step.
    pub async fn adopt(&self, found: Vec<Kept>) -> Result<(), Refusal> {
        let change = |kept: Kept| KeptChange {
            name: kept.name.clone(),
            after: Some(Arc::new(kept)),
        };
        let _writing = self.writing.lock().await;
        self.commit(found.into_iter().map(change).collect()).await
    }

    /// Frees its names for any platform and id.
    pub async fn forget(&self, kept: &Kept) -> Result<(), Refusal> {
        let _writing = self.writing.lock().await;
        let Some(stored) = self.in_folder(&kept.folder) else {
            return Ok(());
        };
        self.commit(vec![KeptChange {
            name: stored.name.clone(),
            after: None,
        }])
        .await
    }

    async fn commit(&self, changes: Vec<KeptChange>) -> Result<(), Refusal> {
        let saved = changes.clone();
        let committed = self
            .database
            .commit(move |db| saved.iter().try_for_each(|change| change.save(db)));
        committed.await.map_err(storage_failed)?;
        self.apply(&changes);
        Ok(())
    }

    /// Shows changes that have been committed.
    pub(super) fn apply(&self, changes: &[KeptChange]) {
        let mut index = self.index.lock();
        for change in changes {
            index.apply(change);
        }
    }

    /// How storage follows the records that a write has `changed`: it takes the new name of its platform and id,
    /// and gives up a former name that another has taken.
    pub(super) fn renames(&self, after: &Catalog, changed: &[Key]) -> Vec<KeptChange> {
        let index = self.index.lock();
        let mut changes: BTreeMap<Name, Kept> = BTreeMap::new();
        for key in changed.iter().filter(|key| key.kind == Kind::Conversation) {
            let Some(identity) = after.get(key).and_then(|record| record.identity()) else {
                continue;
            };
            if index.by_name.contains_key(&key.name) {
                continue;
            }
            for other in index.renamed().filter(|kept| kept.goes_by(&key.name)) {
                let other = changes
                    .entry(other.name.clone())
                    .or_insert_with(|| Kept::clone(other));
                other.former_names.retain(|name| *name != key.name);
            }
            if let Some(own) = index.of(&key.name, &identity) {
                let own = changes
                    .entry(own.name.clone())
                    .or_insert_with(|| Kept::clone(own));
                own.former_names
                    .push(std::mem::replace(&mut own.name, key.name.clone()));
            }
        }
        changes
            .into_iter()
            .map(|(name, after)| KeptChange {
                name,
                after: Some(Arc::new(after)),
            })
            .collect()
    }
}
