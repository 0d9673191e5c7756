//! Restores a backup. Everything is unpacked beside what is there, and takes its place only once the whole
//! archive has been read and its checksum holds.

mod commit;
mod fork;
mod stage;
mod survey;
mod unpack;

use std::{
    fs,
    io::{self, BufReader, Read},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use berth_client::api::Restored;
use berth_controllers::Hold;
use berth_engines::Kept;
use berth_host::hashing::{Hashed, secret};
use berth_specs::Name;
use berth_supervisor::files::{ArchiveReader, BUFFER};
use tokio::{runtime::Handle, sync::OwnedMutexGuard};

pub(super) use self::unpack::StagedTree;
use self::{stage::Staged, survey::Survey};
use super::{
    Holding, Storage,
    archive::{CHECKSUM, Manifest},
};
use crate::state::Discarded;

/// How long a conversation's work is waited for before its storage is replaced.
const WORK_TIMEOUT: Duration = Duration::from_secs(60);

/// What the caller of a restore has asked for and allowed.
pub struct RestoreOptions {
    pub only: Option<Name>,
    pub overwrite: bool,
    /// Whether an archive that lacks something may replace what is there.
    pub allow_incomplete: bool,
}

impl Storage {
    pub fn restore(&self, from: impl Read, options: &RestoreOptions) -> Result<Restored> {
        let _alone = self.rearranging.blocking_write();
        let mut restored = self.stage_and_commit(from, options);
        if let (Err(error), Ok(restored)) = (self.clear_away(), &mut restored) {
            restored.notes.push(format!(
                "something is left over ({error:#}). Run: berth storage prune --yes"
            ));
        }
        restored
    }

    fn stage_and_commit(&self, from: impl Read, options: &RestoreOptions) -> Result<Restored> {
        let mut archive = ArchiveReader::new(Hashed::new(BufReader::with_capacity(BUFFER, from)));
        let mut manifest = Manifest::read(&mut archive)?;
        let survey = self.allowed_survey(&mut manifest, options)?;
        let staged = self.stage(
            &mut archive,
            &manifest,
            &survey.targets,
            options.only.as_ref(),
        )?;
        check_the_end(archive)?;
        must_allow_lacks(&staged, &survey, options)?;

        let targets: Vec<_> = staged
            .conversations
            .keys()
            .map(|name| &survey.targets[name])
            .collect();
        let _in_use = self.lock_storage(&targets);
        let _leases = self.stop_work(&targets)?;
        // Unpacking takes a while, so what is there is looked at again.
        let latest = self.allowed_survey(&mut manifest, options)?;
        must_allow_lacks(&staged, &latest, options)?;
        let is_same = |name| latest.targets[name].folder == survey.targets[name].folder;
        ensure!(
            staged.conversations.keys().all(is_same),
            "conversations changed meanwhile; restore again"
        );
        self.commit(manifest, latest, staged)
            .context("it was cut short while it put things in place; restore again")
    }

    /// Keeps other operations away from the storage of `targets`.
    fn lock_storage(&self, targets: &[&Arc<Kept>]) -> Vec<OwnedMutexGuard<()>> {
        targets
            .iter()
            .map(|kept| self.in_use.of(&kept.folder).blocking_lock_owned())
            .collect()
    }

    /// Asks for all leases before it waits for any, so that the conversations wind down together.
    fn stop_work(&self, targets: &[&Arc<Kept>]) -> Result<Vec<Holding>> {
        let mut leases = Vec::new();
        for kept in targets {
            leases.push(self.hold(kept, Hold::Exclusive, "restore", WORK_TIMEOUT));
        }
        for lease in &mut leases {
            Handle::current().block_on(lease.granted())?;
        }
        Ok(leases)
    }

    fn allowed_survey(&self, manifest: &mut Manifest, options: &RestoreOptions) -> Result<Survey> {
        let survey = self.survey(manifest, options.only.as_ref())?;
        let overwrites = &survey.restored.overwrites;
        ensure!(
            options.overwrite || overwrites.is_empty(),
            "it would overwrite {}",
            overwrites.join(", ")
        );
        Ok(survey)
    }

    /// Removes what was replaced, or was unpacked and not used.
    fn clear_away(&self) -> Result<()> {
        let daemon = Handle::current();
        let removed = self
            .layout
            .staging()
            .map(|folder| super::remove_tree(&folder));
        for (_, thing) in daemon.block_on(self.store.discarded.all())? {
            if !matches!(thing, Discarded::Container { .. }) {
                daemon
                    .block_on(self.provisioner.remove_discarded(&thing))
                    .with_context(|| thing.name().to_owned())?;
            }
        }
        for outcome in removed {
            outcome?;
        }
        Ok(())
    }
}

fn check_the_end(mut archive: ArchiveReader<Hashed<impl Read>>) -> Result<()> {
    let last = archive
        .next_entry()
        .context("it ends before its checksum")?;
    ensure!(
        last.is_some_and(|entry| entry.path == Path::new(CHECKSUM)),
        "it ends before its checksum"
    );
    let expected = archive.get_mut().checksum();
    ensure!(
        archive.read_content(1024)? == expected.as_bytes() && archive.next_entry()?.is_none(),
        "its checksum does not match, so it has been altered or damaged"
    );
    // Whoever sends it may only find it damaged at the very end.
    io::copy(archive.get_mut(), &mut io::sink())?;
    Ok(())
}

fn must_allow_lacks(staged: &Staged, survey: &Survey, options: &RestoreOptions) -> Result<()> {
    ensure!(
        staged.lacks.is_empty() || !survey.replaces_files || options.allow_incomplete,
        "it is not whole, and would replace files that may be:\n  {}\nNothing was changed. Restore each whole conversation with -c NAME, \
         or everything all the same with --allow-incomplete",
        staged.lacks.join("\n  ")
    );
    Ok(())
}

/// Where in a conversation's own workspace a shared one goes that cannot be put back.
fn restored_folder() -> String {
    format!("restored-{:.8}", secret())
}

fn has_content(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}
