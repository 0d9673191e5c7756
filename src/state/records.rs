//! Writing records: who may, all or nothing, and on disk before anyone is told.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
};

use berth_host::{blocking, files::storage_failed};
use berth_specs::{
    Catalog, Clash, Fault, Identity, Key, Kind, Metadata, Principal, Record, Text, Timestamp,
    json::to_json,
};
use rusqlite::Connection;
use tokio::sync::watch;

use super::{
    Resource, View, WriteLock,
    database::Database,
    history::History,
    kept::{KeptChange, KeptStorage},
    statuses::Statuses,
    tables::{bodies, save},
    tokens::Tokens,
    write::{Edit, Manager, Outcome, Write, WriteError},
};

pub(super) fn load(connection: &Connection) -> anyhow::Result<Catalog> {
    let mut catalog = Catalog::default();
    for kind in Kind::ALL {
        for body in bodies(connection, Resource::Records(*kind))? {
            catalog.insert(Arc::new(Record::from_value(
                serde_json::from_str(&body)?,
                None,
            )?));
        }
    }
    Ok(catalog)
}

/// The version at which a record was last written. Status changes come after it, and conflict with nothing.
pub(super) fn written_at(record: &Record) -> u64 {
    record
        .metadata
        .resource_version
        .as_deref()
        .and_then(|version| version.parse().ok())
        .unwrap_or_default()
}

/// Whether `copy` carries a version from before `current` was written.
fn is_stale(copy: &Record, current: &Record) -> bool {
    copy.metadata.resource_version.is_some() && written_at(copy) < written_at(current)
}

type Listener = Box<dyn Fn(&[Key]) + Send + Sync>;

/// Owns the catalog. A write of records also moves storage to a new name, and revokes a deleted connector's tokens.
pub struct Records {
    pub(super) install: String,
    pub(super) database: Database,
    pub(super) catalog: watch::Sender<Catalog>,
    pub(super) writing: WriteLock,
    pub(super) listener: OnceLock<Listener>,
    pub(super) view: Arc<View>,
    pub(super) statuses: Arc<Statuses>,
    pub(super) history: Arc<History>,
    pub(super) kept: Arc<KeptStorage>,
    pub(super) tokens: Arc<Tokens>,
}

impl Records {
    pub fn catalog(&self) -> Catalog {
        self.catalog.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Catalog> {
        self.catalog.subscribe()
    }

    /// The first `listener` that is given hears of each write before the writer does.
    pub fn on_write(&self, listener: impl Fn(&[Key]) + Send + Sync + 'static) {
        self.listener.get_or_init(|| Box::new(listener));
    }

    /// Makes all of the edits that `decide` asks for, or none. No other write comes between the two.
    ///
    /// A record that carries a `resourceVersion` is written only if it has not been written since.
    pub async fn write<E: From<WriteError> + Send + 'static>(
        self: &Arc<Self>,
        write: Write,
        decide: impl FnOnce(&Catalog) -> Result<Vec<Edit>, E> + Send + 'static,
    ) -> Result<Outcome, E> {
        let records = self.clone();
        // A task of its own, so that a caller who hangs up cannot leave memory behind the disk.
        let task = tokio::spawn(async move {
            let _writing = records.writing.lock().await;
            let (stager, dry_run) = (records.clone(), write.dry_run);
            let outcome = blocking(move || {
                let before = stager.catalog();
                let edits = decide(&before)?;
                Ok::<_, E>(stager.stage(&write, before, edits)?)
            })
            .await?;
            if !dry_run && !outcome.changed.is_empty() {
                records.commit(&outcome).await?;
            }
            Ok(outcome)
        });
        task.await
            .map_err(|error| WriteError::Refused(storage_failed(error)))?
    }

    /// Whether writing `declared`, which comes from a file, would undo a change to `current` that was made
    /// after the file was exported.
    pub fn would_undo_a_change(
        &self,
        manager: &Manager,
        declared: &Record,
        current: &Record,
    ) -> bool {
        // Only the folder's own files have written such a record, and editing them is how it is changed.
        if *manager == Manager::Folder && manager.manages(current) {
            return false;
        }
        // Another install's versions say nothing about this one's records.
        let is_from_here = match &declared.metadata.uid {
            Some(uid) => current.metadata.uid.as_ref() == Some(uid) || uid.ends_with(&self.install),
            None => true,
        };
        is_from_here && is_stale(declared, current) && !declared.says_the_same(current)
    }

    /// A random UUID whose last group is the install's id. That tells an export of a record that has since
    /// been deleted and made anew from another install's export.
    fn new_uid(&self) -> Option<Text> {
        let random = uuid::Uuid::new_v4().to_string();
        let (start, _) = random.rsplit_once('-')?;
        format!("{start}-{}", self.install).parse().ok()
    }

    fn stage(
        &self,
        write: &Write,
        before: Catalog,
        edits: Vec<Edit>,
    ) -> Result<Outcome, WriteError> {
        let (mut after, mut changed, mut clashes) = (before.clone(), Vec::new(), Vec::new());
        let mut seen = HashSet::new();
        for edit in edits {
            let key = match &edit {
                Edit::Put(record) => record.key(),
                Edit::Delete(key) => key.clone(),
            };
            let old = before.get(&key);
            if let Some(conflict) = old
                .and_then(|old| write.manager.conflict(old))
                .filter(|_| !write.force)
            {
                return Err(conflict);
            }
            if !seen.insert(key.clone()) {
                clashes.push(Clash {
                    key,
                    fault: Fault::at("metadata.name", "is given twice"),
                });
                continue;
            }
            match (edit, old) {
                (Edit::Delete(_), None) => return Err(WriteError::NotFound(key)),
                (Edit::Delete(_), Some(_)) => drop(after.remove(&key)),
                (Edit::Put(new), Some(old)) if is_stale(&new, old) => {
                    return Err(WriteError::Stale(key));
                }
                (Edit::Put(new), Some(old))
                    if new.says_the_same(old) && write.manager.manages(old) =>
                {
                    continue;
                }
                (Edit::Put(new), old) => {
                    let old = old.map(AsRef::as_ref);
                    clashes.extend(self.identity_fault(&new, old).map(|fault| Clash {
                        key: key.clone(),
                        fault,
                    }));
                    after.insert(Arc::new(self.stamp(*new, old, &write.manager)));
                }
            }
            changed.push(key);
        }
        clashes.extend(after.check(&changed));
        // A backup may be older than this rule, and cannot be edited to meet it.
        if write.manager != Manager::Restore {
            clashes.extend(after.newly_ignored_allow_lists(&before, &changed));
        }
        if clashes.is_empty() {
            Ok(Outcome {
                before,
                after,
                changed,
            })
        } else {
            Err(WriteError::Invalid(clashes))
        }
    }

    /// A name stands for one platform and id until its storage is purged, or has followed a rename.
    fn identity_fault(&self, new: &Record, old: Option<&Record>) -> Option<Fault> {
        let (name, identity) = (&new.metadata.name, new.identity()?);
        let kept = self
            .kept
            .named(name)
            .filter(|kept| kept.identity != identity);
        if let Some(renamed) = kept.as_ref().filter(|kept| kept.name != *name) {
            let why = || {
                format!(
                    "{} still has a container under this former name; try again once it has gone",
                    renamed.name
                )
            };
            return self
                .statuses
                .is_active(name)
                .then(|| Fault::at("metadata.name", why()));
        }
        let other = old
            .and_then(Record::identity)
            .or(kept.map(|kept| kept.identity.clone()));
        let Identity { platform, id } = other.filter(|other| *other != identity)?;
        let field = if platform == identity.platform {
            "spec.id"
        } else {
            "spec.platform"
        };
        Some(Fault::at(
            field,
            match old {
                Some(_) => {
                    format!("platform and id cannot be changed; they are `{platform}` and `{id}`")
                }
                None => format!(
                    "the storage of an earlier {name}, with another id, is still kept. Choose another name, or run: berth storage purge {name}"
                ),
            },
        ))
    }

    /// Moves the finished runs, the threads and the events of renamed storage to the name that it has now.
    fn gather_history(&self, renames: &[KeptChange]) {
        let mut new_names = HashMap::new();
        for kept in renames
            .iter()
            .filter_map(|change| self.kept.named(&change.name))
        {
            new_names.extend(
                kept.former_names
                    .iter()
                    .map(|former| (former.to_string(), kept.name.clone())),
            );
        }
        if new_names.is_empty() {
            return;
        }
        for resource in [Resource::Runs, Resource::Threads, Resource::Events] {
            for object in self.view.all(resource) {
                let new_name = object
                    .body
                    .conversation()
                    .and_then(|name| new_names.get(name));
                if let Some(moved) = new_name.and_then(|name| object.body.moved_to(name)) {
                    self.history.put(moved);
                }
            }
        }
    }

    /// Fills in what the daemon sets.
    fn stamp(&self, new: Record, old: Option<&Record>, manager: &Manager) -> Record {
        let generation = old.map_or(1, |old| {
            old.metadata.generation.unwrap_or(1) + u64::from(old.spec != new.spec)
        });
        let metadata = Metadata {
            uid: old.map_or_else(|| self.new_uid(), |old| old.metadata.uid.clone()),
            creation_timestamp: old.map_or_else(
                || Some(Timestamp::now()),
                |old| old.metadata.creation_timestamp,
            ),
            generation: Some(generation),
            resource_version: self.view.next_version().to_string().parse().ok(),
            manager: new
                .metadata
                .manager
                .clone()
                .filter(|_| *manager == Manager::Restore)
                .or(manager.to_string().parse().ok()),
            ..new.metadata
        };
        Record {
            metadata,
            spec: new.spec,
        }
    }

    async fn commit(&self, Outcome { after, changed, .. }: &Outcome) -> Result<(), WriteError> {
        let (records, keys) = (after.clone(), changed.clone());
        let gone = |key: &&Key| key.kind == Kind::Connector && after.get(key).is_none();
        let revoked: Vec<_> = changed
            .iter()
            .filter(gone)
            .map(|key| Principal::Connector(key.name.clone()))
            .collect();
        let principals = revoked.clone();
        let renames = self.kept.renames(after, changed);
        if !renames.is_empty() {
            // Nothing may be left under a name that is about to be another conversation's.
            self.gather_history(&renames);
            self.history.flush().await?;
        }
        let saved_renames = renames.clone();
        let saved = self.database.commit(move |db| {
            for principal in &principals {
                super::tokens::delete(db, principal)?;
            }
            for change in &saved_renames {
                change.save(db)?;
            }
            for key in &keys {
                save(
                    db,
                    Resource::Records(key.kind),
                    &key.name,
                    records.get(key).map(to_json),
                )?;
            }
            Ok(())
        });
        saved.await.map_err(storage_failed)?;

        // Storage takes its new name first, so that whoever sees the new record finds it.
        self.kept.apply(&renames);
        self.catalog.send_replace(after.clone());
        self.gather_history(&renames);
        self.tokens.forget(&revoked);
        if let Some(listener) = self.listener.get() {
            listener(changed);
        }
        self.statuses.show(changed);
        tracing::info!(records = changed.len(), "wrote records");
        Ok(())
    }
}
