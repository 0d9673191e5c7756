//! What a restore would write and overwrite. It changes nothing.

use anyhow::{Result, ensure};
use berth_specs::*;
use tokio::runtime::Handle;

use super::has_content;
use crate::{
    storage::{Storage, archive::*},
    store::{Manager, Write as WriteOptions, WriteError},
    wire::Restored,
};

impl Storage {
    /// Narrows a manifest to `only` one conversation, and says what restoring it would write and overwrite.
    /// It blocks.
    pub fn survey(&self, manifest: &mut Manifest, only: Option<&Name>) -> Result<(Vec<Record>, Restored)> {
        let read = |raw: &serde_json::value::RawValue| {
            Ok(Record::from_value(serde_json::from_str(raw.get())?, None)?.into_declared())
        };
        let archived: Catalog = manifest.records.iter().map(|raw| read(raw)).collect::<Result<_>>()?;
        manifest.conversations.retain(|name, _| only.is_none_or(|only| only == name));
        ensure!(
            only.is_none() || !manifest.conversations.is_empty(),
            "the backup does not hold that conversation"
        );
        manifest.threads.retain(|thread| manifest.conversations.contains_key(&thread.spec.conversation));
        manifest.audit.retain(|entry| only.is_none_or(|only| *only == entry.conversation));

        let (current, needed) = (self.store.catalog(), only.map(|name| archived.needed_by(name)));
        let is_partial = only.is_some() || archived.runtime().is_none();
        let mut restored = Restored {
            conversations: manifest.conversations.keys().cloned().collect(),
            ..Restored::default()
        };
        let mut records = Vec::new();
        for record in archived.iter().filter(|it| needed.as_ref().is_none_or(|keys| keys.contains(&it.key())))
        {
            let mut record = Record::clone(record);
            // This host's engine stays, whichever the backup was taken from.
            if let Spec::Runtime(spec) = &mut record.spec {
                let RuntimeSpec { engine, cluster, .. } = current.runtime().cloned().unwrap_or_default();
                (spec.engine, spec.cluster) = (engine, cluster);
                if spec.is_on_cluster() {
                    let note = |(field, what)| {
                        format!("the Runtime's {field} is left out: a cluster cannot give {what}")
                    };
                    restored.notes.extend(spec.take_host_only().into_iter().map(note));
                }
            }
            match current.get(&record.key()) {
                // One conversation's backup must not change the others.
                Some(old) if old.says_the_same(&record) || (is_partial && record.kind() == Kind::Profile) => {
                }
                Some(old) if Manager::Folder.manages(old) => {
                    restored.notes.push(format!("{} is left as the spec folder has it", old.key()))
                }
                old => {
                    restored.overwrites.extend(old.map(|old| old.key().to_string()));
                    records.push(record);
                }
            }
        }
        let owners = self.owners();
        for (name, identity) in &manifest.conversations {
            ensure!(
                owners.get(name).is_none_or(|it| it == identity),
                "{name} is another conversation here. Delete and purge it, or restore others one by one"
            );
            restored.overwrites.extend(
                self.store.volumes_of(name).iter().map(|volume| format!("the {} of {name}", volume.holds)),
            );
            let own = self.layout.own_workspace(name, identity);
            ensure!(!self.holds_shared(&own), "a shared folder, or another disk, lies in {}", own.display());
            restored.overwrites.extend(has_content(&own).then(|| format!("the workspace of {name}")));
        }
        restored.overwrites.dedup();
        Handle::current().block_on(self.write_records(records.clone(), true))?;
        Ok((records, restored))
    }

    pub(super) async fn write_records(&self, records: Vec<Record>, dry_run: bool) -> Result<(), WriteError> {
        let write = WriteOptions { manager: Manager::Restore, force: true, dry_run };
        self.store.write(write, |_| Ok(records.into_iter().map(Into::into).collect())).await.map(drop)
    }
}
