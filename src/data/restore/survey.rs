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

impl Survey {
    /// Decides whether one of the backup's records is written. `is_partial` says that the backup, or what is
    /// restored of it, is not a whole install.
    fn add_record(&mut self, mut record: Record, current: &Catalog, is_partial: bool) {
        let notes = &mut self.restored.notes;
        if let Spec::Runtime(spec) = &mut record.spec {
            notes.extend(keep_this_engine(spec, current));
        }
        let key = record.key();
        if let Some(identity) = record.identity()
            && let Some(name_here) = current.with_identity(&identity)
            && *name_here != record.metadata.name
        {
            notes.push(format!(
                "{key} is called {name_here} here, and that record stays as it is"
            ));
            return;
        }
        if let Some(old) = current.get(&key) {
            // One conversation's backup must not change the others.
            let is_shared_with_others =
                is_partial && matches!(record.kind(), Kind::Profile | Kind::Secret);
            if is_shared_with_others || old.says_the_same(&record) {
                return;
            }
            if Manager::Folder.manages(old) {
                notes.push(format!("{key} is left as the spec folder has it"));
                return;
            }
            self.restored.overwrites.push(key.to_string());
        }
        self.records.push(record);
    }
}

impl Storage {
    /// Narrows a manifest to `only` one conversation, and says what restoring it would write and overwrite.
    /// It blocks.
    pub fn survey(&self, manifest: &mut Manifest, only: Option<&Name>) -> Result<Survey> {
        if let Some(only) = only {
            narrow_to(manifest, only)?;
        }
        let conversations = &manifest.conversations;
        manifest
            .threads
            .retain(|thread| conversations.contains_key(&thread.spec.conversation));

        let mut survey = Survey::default();
        survey.restored.conversations = manifest.conversations.keys().cloned().collect();
        self.survey_records(manifest, only, &mut survey)?;
        self.survey_files(manifest, &mut survey)?;
        survey.restored.notes.extend(manifest.note_on_secrets());
        Handle::current().block_on(self.write_records(survey.records.clone(), true))?;
        Ok(survey)
    }

    fn survey_records(
        &self,
        manifest: &Manifest,
        only: Option<&Name>,
        survey: &mut Survey,
    ) -> Result<()> {
        let archived = archived_records(manifest)?;
        let current = self.store.catalog();
        let needed = only.map(|name| archived.needed_by(name));
        let is_partial = only.is_some() || archived.runtime().is_none();
        for record in archived.iter() {
            if needed
                .as_ref()
                .is_none_or(|keys| keys.contains(&record.key()))
            {
                survey.add_record(Record::clone(record), &current, is_partial);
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
            for holds in Holds::ALL {
                if kept.place(holds).is_some() || has_content(&self.folder(&kept, holds)) {
                    survey
                        .restored
                        .overwrites
                        .push(format!("the {holds} of {}", kept.name));
                    survey.replaces_files = true;
                }
            }
            survey.targets.insert(name.clone(), kept);
        }
        Ok(())
    }

    /// The storage that has the platform and id here, under whatever name.
    fn target(&self, manifest: &Manifest, name: &Name, identity: &Identity) -> Arc<Kept> {
        let catalog = self.store.catalog();
        let folder = manifest.folders.get(name).unwrap_or(name);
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

fn narrow_to(manifest: &mut Manifest, only: &Name) -> Result<()> {
    if !manifest.conversations.contains_key(only) {
        let names: Vec<&str> = manifest
            .conversations
            .keys()
            .map(|name| &**name)
            .take(20)
            .collect();
        anyhow::bail!(
            "the backup does not hold that conversation under the name {only}. Its names include: {}",
            names.join(", ")
        );
    }
    manifest.conversations.retain(|name, _| name == only);
    manifest.audit.retain(|entry| entry.conversation == *only);
    Ok(())
}

fn archived_records(manifest: &Manifest) -> Result<Catalog> {
    let mut records = Vec::new();
    for raw in &manifest.records {
        let value = serde_json::from_str(raw.get())?;
        records.push(Record::from_value(value, None)?.into_declared());
    }
    Ok(records.into_iter().collect())
}

/// This host's engine stays, whichever the backup was taken from. Returns a note for each field that it rules out.
fn keep_this_engine(spec: &mut RuntimeSpec, current: &Catalog) -> Vec<String> {
    let RuntimeSpec {
        engine, cluster, ..
    } = current.runtime().cloned().unwrap_or_default();
    (spec.engine, spec.cluster) = (engine, cluster);
    if berth_engines::Abilities::of(&current.policy()).host_folders {
        return Vec::new();
    }
    let note =
        |(field, what)| format!("the Runtime's {field} is left out: a cluster cannot give {what}");
    spec.take_host_only().into_iter().map(note).collect()
}
