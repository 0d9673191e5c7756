//! Moves one idle conversation's HOMEs from their volumes to folders. Everything here blocks.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use berth_engines::{Kept, Place, Tree, User, home};
use berth_host::{files::unless_missing, hashing::secret};
use berth_specs::Severity;
use berth_specs::human_size;
use berth_supervisor::files::{self, Owner};
use tokio::runtime::Handle;

use crate::{
    data::{Storage, disk::disks, tree::OpenTree},
    state::with_suffix,
};

/// On the disk that holds the HOMEs, in bytes.
#[derive(Debug)]
pub(super) struct Room {
    free: u64,
    /// The Runtime's `minFreeDisk`.
    spare: u64,
}

impl Room {
    pub fn usable(&self) -> u64 {
        self.free.saturating_sub(self.spare)
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it takes {}, and {} has {} free, of which minFreeDisk keeps {}",
    human_size(*needed), homes.display(), human_size(room.free), human_size(room.spare)
)]
pub(super) struct NoRoom {
    pub needed: u64,
    homes: PathBuf,
    room: Room,
}

/// Where the copy of a HOME lies until it has been verified.
pub fn partial_copy(home: &Path) -> PathBuf {
    with_suffix(home, ".partial")
}

impl Storage {
    pub(super) fn room_for_homes(&self) -> Room {
        let disk = disks([("homes", &*self.layout.homes)]).pop();
        Room {
            free: disk.map_or(u64::MAX, |disk| disk.free),
            spare: self.store.catalog().policy().min_free_disk.0,
        }
    }

    pub(super) fn move_homes(&self, kept: &Arc<Kept>) -> Result<()> {
        for tree in &kept.trees {
            if matches!(tree.place, Place::Volume(_)) {
                self.move_home(kept, tree)?;
            }
        }
        Ok(())
    }

    fn move_home(&self, kept: &Arc<Kept>, tree: &Tree) -> Result<()> {
        let daemon = Handle::current();
        let folder = self.folder(kept, tree.holds);
        // A copy of the database from before the move may have been put back.
        let was_moved =
            folder.is_dir() && daemon.block_on(self.provisioner.has_vanished(&tree.place))?;
        if !was_moved {
            let digest = self.copy_beside(kept, tree, &folder)?;
            self.put_copy_in_place(kept, tree, &folder, digest)?;
        }
        let volume = daemon.block_on(self.set_place(kept, tree.holds, Some(Place::Folder)))?;
        let message = format!("its {} is now the folder {}", tree.holds, folder.display());
        self.tell(kept, Severity::Normal, "HomeMoved", message);
        if let Some(volume) = volume {
            // If this fails, the volume stays on the list of what is discarded.
            daemon.block_on(self.remove_discarded(&volume));
        }
        Ok(())
    }

    /// Makes the [`partial_copy`] of `folder`, verifies it, and returns its digest.
    fn copy_beside(&self, kept: &Kept, tree: &Tree, folder: &Path) -> Result<[u8; 32]> {
        let mut volume = self.open_tree(kept, tree)?;
        home::claim_folder(&self.layout, kept)?;
        let copy = partial_copy(folder);
        unless_missing(files::remove(&copy))?;

        let (needed, room) = (volume.size()?, self.room_for_homes());
        if needed > room.usable() {
            let homes = self.layout.homes.clone();
            return Err(NoRoom {
                needed,
                homes,
                room,
            }
            .into());
        }
        let what = format!(
            "the {} of {} ({})",
            tree.holds,
            kept.name,
            human_size(needed)
        );
        self.moves.lock().copy(&kept.folder, what);
        self.show_progress();

        let User { uid, gid } = User::current();
        let copied = volume.copy_and_verify(&copy, Owner::User { uid, gid });
        if copied.is_err() {
            files::remove(&copy).ok();
        }
        copied
    }

    fn put_copy_in_place(
        &self,
        kept: &Kept,
        tree: &Tree,
        folder: &Path,
        digest: [u8; 32],
    ) -> Result<()> {
        // An attempt that was cut short leaves the same files there. Any others are someone's work.
        if folder.exists() && OpenTree::at(folder.to_owned()).digest().ok() != Some(digest) {
            let aside = with_suffix(folder, &format!(".earlier-{:.8}", secret()));
            fs::rename(folder, &aside)?;
            let message = format!(
                "other files were in the place of its {}, and are now in {}",
                tree.holds,
                aside.display()
            );
            self.tell(kept, Severity::Warning, "HomeSetAside", message);
        }
        let copy = partial_copy(folder);
        files::replace(folder, &copy)?;
        unless_missing(files::remove(&copy))?;
        File::open(self.layout.homes_of(&kept.folder))?.sync_all()?;
        Ok(())
    }
}
