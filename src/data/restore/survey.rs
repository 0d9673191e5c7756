//! What a restore would write and overwrite. It changes nothing.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, ensure};
use berth_client::api::Restored;
use berth_engines::{Holds, Kept};
use berth_specs::{Catalog, Identity, Kind, Name, Record, RuntimeSpec, Spec};
use tokio::runtime::Handle;

use super::has_content;
use crate::{
    data::{Storage, archive::Manifest},
    state::{Manager, Write, WriteError},
};

#[derive(Default)]
pub struct Survey {
    pub restored: Restored,
    pub(super) records: Vec<Record>,
    /// The storage that each of the backup's conversations goes to, by the name that it has in the backup.
    pub(super) targets: BTreeMap<Name, Arc<Kept>>,
    pub(super) replaces_files: bool,
}

impl Storage {
    /// Narrows a manifest to `only` one conversation, and says what restoring it would write and overwrite.
    /// It blocks.
    pub fn survey(&self, manifest: &mut Manifest, only: Option<&Name>) -> Result<Survey> {
        manifest
            .conversations
            .retain(|name, _| only.is_none_or(|only| only == name));
        ensure!(
            only.is_none() || !manifest.conversations.is_empty(),
            "the backup does not hold that conversation"
        );
        manifest.threads.retain(|thread| {
            manifest
                .conversations
                .contains_key(&thread.spec.conversation)
        });
        manifest
            .audit
            .retain(|entry| only.is_none_or(|only| *only == entry.conversation));

        let mut survey = Survey::default();
        survey.restored.conversations = manifest.conversations.keys().cloned().collect();
        self.survey_records(manifest, only, &mut survey)?;
        self.survey_files(manifest, &mut survey)?;
        Handle::current().block_on(self.write_records(survey.records.clone(), true))?;
        Ok(survey)
    }

    fn survey_records(
        &self,
        manifest: &Manifest,
        only: Option<&Name>,
        survey: &mut Survey,
    ) -> Result<()> {
        let read = |raw: &serde_json::value::RawValue| {
            Ok(Record::from_value(serde_json::from_str(raw.get())?, None)?.into_declared())
        };
        let archived: Catalog = manifest
            .records
            .iter()
            .map(|raw| read(raw))
            .collect::<Result<_>>()?;
        let (current, needed) = (
            self.store.catalog(),
            only.map(|name| archived.needed_by(name)),
        );
        let is_partial = only.is_some() || archived.runtime().is_none();
        let Restored {
            overwrites, notes, ..
        } = &mut survey.restored;
        for record in archived
            .iter()
            .filter(|it| needed.as_ref().is_none_or(|keys| keys.contains(&it.key())))
        {
            let mut record = Record::clone(record);
            if let Spec::Runtime(spec) = &mut record.spec {
                notes.extend(keep_this_engine(spec, &current));
            }
            let name_here = record
                .identity()
                .and_then(|identity| current.with_identity(&identity));
            if let Some(name_here) = name_here.filter(|name| **name != record.metadata.name) {
                notes.push(format!(
                    "{} is called {name_here} here, and that record stays as it is",
                    record.key()
                ));
                continue;
            }
            match current.get(&record.key()) {
                // One conversation's backup must not change the others.
                Some(old)
                    if old.says_the_same(&record)
                        || (is_partial && record.kind() == Kind::Profile) => {}
                Some(old) if Manager::Folder.manages(old) => {
                    notes.push(format!("{} is left as the spec folder has it", old.key()));
                }
                old => {
                    overwrites.extend(old.map(|old| old.key().to_string()));
                    survey.records.push(record);
                }
            }
        }
        Ok(())
    }

    fn survey_files(&self, manifest: &Manifest, survey: &mut Survey) -> Result<()> {
        let mut folders = BTreeMap::new();
        for (name, identity) in &manifest.conversations {
            let kept = self.target(manifest, name, identity);
            let namesake = self.conversation(&kept.name).ok().flatten();
            ensure!(
                namesake.is_none_or(|other| other.identity == *identity),
                "{name} is another conversation here. Delete and purge it, or restore others one by one"
            );
            ensure!(
                folders.insert(kept.folder.clone(), name).is_none(),
                "it gives two conversations the folder {}",
                kept.folder
            );

            let own = self.folder(&kept, Holds::Workspace);
            ensure!(
                !self.holds_shared(&own),
                "a shared folder, or another disk, lies in {}",
                own.display()
            );
            let is_there = |holds: &Holds| {
                kept.place(*holds).is_some() || has_content(&self.folder(&kept, *holds))
            };
            for holds in Holds::ALL.into_iter().filter(is_there) {
                survey
                    .restored
                    .overwrites
                    .push(format!("the {holds} of {}", kept.name));
                survey.replaces_files = true;
            }
            survey.targets.insert(name.clone(), kept);
        }
        Ok(())
    }

    /// The storage that has the platform and id here, under whatever name.
    fn target(&self, manifest: &Manifest, name: &Name, identity: &Identity) -> Arc<Kept> {
        let (catalog, folder) = (
            self.store.catalog(),
            manifest.folders.get(name).unwrap_or(name),
        );
        let namesake = self
            .store
            .kept
            .named(name)
            .filter(|kept| kept.name == *name && kept.identity == *identity);
        let name_here = catalog.with_identity(identity).unwrap_or(name);
        let kept = namesake.unwrap_or_else(|| {
            self.store
                .kept
                .preferring_folder(name_here, identity, folder)
        });
        // Version 0.1 gave a renamed record new storage, so a backup can hold two for one id.
        let is_its_twin =
            kept.name != *name && manifest.conversations.get(&kept.name) == Some(identity);
        if is_its_twin {
            self.store.kept.unrecorded(name, identity, folder)
        } else {
            kept
        }
    }

    pub(super) async fn write_records(
        &self,
        records: Vec<Record>,
        dry_run: bool,
    ) -> Result<(), WriteError> {
        let write = Write {
            manager: Manager::Restore,
            force: true,
            dry_run,
        };
        self.store
            .records
            .write(write, |_| Ok(records.into_iter().map(Into::into).collect()))
            .await
            .map(drop)
    }
}

/// This host's engine stays, whichever the backup was taken from. Returns a note for each field that it rules out.
fn keep_this_engine(spec: &mut RuntimeSpec, current: &Catalog) -> Vec<String> {
    let RuntimeSpec {
        engine, cluster, ..
    } = current.runtime().cloned().unwrap_or_default();
    (spec.engine, spec.cluster) = (engine, cluster);
    if !spec.is_on_cluster() {
        return Vec::new();
    }
    let note =
        |(field, what)| format!("the Runtime's {field} is left out: a cluster cannot give {what}");
    spec.take_host_only().into_iter().map(note).collect()
}
