//! Puts what has been unpacked in place. Restoring again finishes it if it is cut short.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufReader},
    path::Path,
    sync::Arc,
};

use anyhow::{Result, ensure};
use berth_image::files::{self, Unpacker, open_root};
use berth_specs::*;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tokio::runtime::Handle;

use super::{Staged, has_content, restored_folder};
use crate::{
    engine::{User, Volumes},
    storage::{REPLACED, Storage, archive::*},
    store::{Body, Volume},
    util::to_json,
};

impl Storage {
    pub(super) fn commit(
        &self,
        manifest: Manifest,
        records: Vec<Record>,
        staged: &BTreeMap<Name, Staged>,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let daemon = Handle::current();
        // What is about to be removed must not be the only copy that a power cut would leave.
        for disk in self.disks() {
            disk.path
                .ancestors()
                .find_map(|path| fs::File::open(path).ok())
                .map(rustix::fs::syncfs)
                .transpose()?;
        }
        daemon.block_on(self.write_records(records, false))?;
        let mut doomed = self.replaced_volumes();
        for (name, Staged { volumes, workspaces }) in staged {
            daemon.block_on(self.remove_containers(name))?;
            let is_replaced = |old: &Volume| {
                volumes.iter().any(|new| new.holds == old.holds) || workspaces.contains_key(&old.holds.into())
            };
            let (replaced, kept): (Vec<_>, Vec<_>) =
                self.store.volumes_of(name).into_iter().partition(is_replaced);
            // They are removed once all is in place, or by a prune if that is never reached.
            doomed.extend(replaced.into_iter().map(|old| old.name));
            daemon.block_on(self.store.set_fact(REPLACED, to_json(&doomed)))?;
            daemon.block_on(self.engine.adopt(name, [kept, volumes.clone()].concat(), volumes))?;
            for (part, staged) in workspaces {
                let identity = &manifest.conversations[name];
                match part {
                    Part::SharedWorkspace => notes.extend(self.place_shared(name, identity, staged)?),
                    _ => self.place_own(&self.layout.own_workspace(name, identity), staged)?,
                }
            }
            self.store.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, name),
                "Restored",
                format!("from a backup of {}", manifest.created),
            ));
        }
        for mut thread in manifest.threads {
            if thread.status.sudo && self.engine.is_cluster() {
                let ThreadSpec { conversation, id, .. } = &thread.spec;
                notes.push(format!(
                    "sudo is off in the thread {id} of {conversation}: a cluster has no sudo threads"
                ));
                let reason = Some("its history stayed on the host".into());
                thread.status = ThreadStatus { sudo: false, history: History::Fresh, reason };
            }
            self.store.put(Body::Thread(Arc::new(thread)));
        }
        daemon.block_on(self.store.merge_audit(manifest.audit))?;
        Ok(daemon.block_on(self.store.flush())?)
    }

    fn place_own(&self, own: &Path, staged: &Path) -> Result<()> {
        fs::create_dir_all(own.parent().unwrap_or(own))?;
        let how = if own.exists() { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        Ok(renameat_with(CWD, staged, CWD, own, how)?)
    }

    /// A shared folder is filled only if it is empty. Others may be working in it, so it is never replaced.
    fn place_shared(&self, name: &Name, identity: &Identity, staged: &Path) -> Result<Option<String>> {
        let fill = || {
            ensure!(self.shared_workspace(name).is_some(), "the spec names none");
            let checked = self.engine.local.checked_workspace(name, identity)?;
            ensure!(!has_content(&checked), "{} is not empty", checked.display());
            let mut packer = files::Packer::new(tempfile::tempfile_in(self.layout.staging())?);
            packer.add_even_if_locked(&open_root(staged)?, ".".as_ref(), "top".as_ref())?;
            let (mut archive, User { uid, gid }) = (packer.archive.into_inner()?, User::current());
            io::Seek::rewind(&mut archive)?;
            let (parent, folder) = files::split(&checked)?;
            Ok(Unpacker::new(open_root(parent)?, folder, 1)
                .owned_by(uid, gid)
                .unpack(BufReader::new(archive))?)
        };
        let Err(why): Result<()> = fill() else { return Ok(None) };
        let aside = self.layout.own_workspace(name, identity).join(restored_folder());
        self.place_own(&aside, staged)?;
        Ok(Some(format!(
            "the workspace of {name} is in {}, and not in the shared folder: {why}",
            aside.display()
        )))
    }
}
