//! Puts what has been unpacked in place. Restoring again finishes it if it is cut short.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use berth_client::api::Restored;
use berth_engines::{Holds, Kept, Place, User, home};
use berth_host::files::unless_missing;
use berth_specs::{Event, History, Key, Kind, Severity, Thread, ThreadSpec, ThreadStatus};
use berth_supervisor::files::{self, Owner, Pass, TreeReader, TreeWriter};
use tokio::runtime::Handle;

use super::{has_content, restored_folder, stage::Staged, survey::Survey, unpack::StagedTree};
use crate::data::disk::{disks, own_folders};
use crate::{
    data::{
        Storage,
        archive::{Manifest, Part},
    },
    state::Body,
};

impl Storage {
    pub(super) fn commit(
        &self,
        manifest: Manifest,
        survey: Survey,
        staged: Staged,
    ) -> Result<Restored> {
        let daemon = Handle::current();
        let Survey {
            mut restored,
            records,
            targets,
            ..
        } = survey;
        restored.notes.extend(staged.notes);
        restored.lacks = staged.lacks;
        // What is about to be removed must not be the only copy that a power cut would leave.
        self.sync_disks()?;
        daemon.block_on(self.write_records(records, false))?;
        for (name, trees) in staged.conversations {
            let kept = self.put_on_record(&targets[&name])?;
            daemon.block_on(self.set_intent(&kept.folder, None))?;
            restored.notes.extend(self.place_trees(&kept, trees)?);
            self.store.history.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, &kept.name),
                "Restored",
                format!("from a backup of {}", manifest.created),
            ));
        }
        for thread in manifest.threads {
            let kept = self.put_on_record(&targets[&thread.spec.conversation])?;
            restored.notes.extend(self.put_thread(&kept, thread));
        }
        daemon.block_on(self.store.audit.merge(manifest.audit))?;
        daemon.block_on(self.store.history.flush())?;
        self.sync_disks()?;
        Ok(restored)
    }

    /// Has the database know of the storage, if it does not yet, and returns what it now says.
    pub(super) fn put_on_record(&self, kept: &Arc<Kept>) -> Result<Arc<Kept>> {
        Ok(Handle::current().block_on(self.store.kept.update(kept, |_| {}))?)
    }

    /// A shared workspace comes last, since it may go into the conversation's own. Returns a note if it has.
    fn place_trees(
        &self,
        kept: &Arc<Kept>,
        trees: BTreeMap<Part, StagedTree>,
    ) -> Result<Option<String>> {
        let mut note = None;
        for (part, tree) in trees {
            match (part, tree) {
                (Part::SharedWorkspace, StagedTree::Folder(folder)) => {
                    note = self.place_shared(kept, &folder)?
                }
                (_, tree) => self.place(kept, part.holds(), tree)?,
            }
        }
        Ok(note)
    }

    pub(super) fn sync_disks(&self) -> Result<()> {
        for disk in disks(own_folders(&self.layout, None)) {
            if let Some(folder) = disk
                .path
                .ancestors()
                .find_map(|path| fs::File::open(path).ok())
            {
                rustix::fs::syncfs(folder)?;
            }
        }
        Ok(())
    }

    pub(super) fn place(&self, kept: &Arc<Kept>, holds: Holds, tree: StagedTree) -> Result<()> {
        let daemon = Handle::current();
        let folder = self.folder(kept, holds);
        match tree {
            StagedTree::Claim(claim) => {
                let was_folder = kept.place(holds) == Some(&Place::Folder);
                daemon.block_on(self.set_place(kept, holds, Some(Place::Claim(claim))))?;
                if was_folder {
                    unless_missing(files::remove(&folder))?;
                }
            }
            StagedTree::Folder(staged) if holds == Holds::Workspace => {
                put_folder(&folder, &staged)?;
                daemon.block_on(self.set_place(kept, holds, None))?;
            }
            StagedTree::Folder(staged) => {
                home::claim_folder(&self.layout, kept)?;
                put_folder(&folder, &staged)?;
                daemon.block_on(self.set_place(kept, holds, Some(Place::Folder)))?;
            }
        }
        Ok(())
    }

    /// A shared folder is filled only if it is empty. Others may be working in it, so it is never replaced.
    /// Returns a note if the files have gone elsewhere.
    fn place_shared(&self, kept: &Kept, staged: &Path) -> Result<Option<String>> {
        let Err(why) = self.fill_shared(kept, staged) else {
            return Ok(None);
        };
        let aside = self.folder(kept, Holds::Workspace).join(restored_folder());
        put_folder(&aside, staged)?;
        Ok(Some(format!(
            "the workspace of {} is in {}, and not in the shared folder: {why}",
            kept.name,
            aside.display()
        )))
    }

    fn fill_shared(&self, kept: &Kept, staged: &Path) -> Result<()> {
        ensure!(
            self.shared_workspace(&kept.name).is_some(),
            "the spec names none"
        );
        let shared = self.provisioner.engine()?.checked_workspace(kept)?;
        ensure!(!has_content(&shared), "{} is not empty", shared.display());
        let User { uid, gid } = User::current();
        let mut writer = TreeWriter::exact(&shared, 0, Owner::User { uid, gid })?;
        writer.spare_top();
        TreeReader::default()
            .read(staged, ".".as_ref(), Pass::Paused, &mut writer)?
            .into_result()?;
        Ok(writer.finish()?.into_result()?)
    }

    /// Returns a note if the thread cannot be as it was.
    fn put_thread(&self, kept: &Kept, mut thread: Thread) -> Option<String> {
        thread.metadata.name = kept.thread_name(&thread.spec.id);
        thread.spec.conversation = kept.name.clone();
        let mut note = None;
        if thread.status.sudo && !self.provisioner.abilities().host_runs {
            let ThreadSpec {
                conversation, id, ..
            } = &thread.spec;
            note = Some(format!(
                "sudo is off in the thread {id} of {conversation}: a cluster has no sudo threads"
            ));
            let reason = Some("its history stayed on the host".into());
            thread.status = ThreadStatus {
                sudo: false,
                history: History::Fresh,
                reason,
            };
        }
        self.store.history.put(Body::Thread(Arc::new(thread)));
        note
    }
}

fn put_folder(path: &Path, staged: &Path) -> Result<()> {
    // A fork that is taken up again may have put it in place already.
    if path.try_exists()? && !staged.try_exists()? {
        return Ok(());
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    Ok(files::replace(path, staged)?)
}
