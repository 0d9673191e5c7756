//! Tells the loop how full the disks are, and what a conversation keeps on them.

use std::{os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use berth_client::api;
use berth_controllers::{
    ContainerName,
    disk::{Amount, Disk, DiskId, Footprint},
};
use berth_engines::{Holds, Kept};
use berth_host::blocking;
use berth_specs::Name;
use berth_supervisor::{
    files::{self, Extent},
    protocol::{Finish, Purpose, Scratch},
};

use super::Provisioner;
use crate::{
    data::disk::{SHARED, own_folders},
    links,
};

/// How long a supervisor gets to walk its `/tmp`.
const SCRATCH_TIMEOUT: Duration = Duration::from_secs(20);

pub fn for_the_planner(disk: api::Disk) -> Disk {
    Disk {
        id: DiskId(disk.device),
        size: Amount {
            bytes: disk.size,
            files: disk.inodes,
        },
        free: Amount {
            bytes: disk.free,
            files: disk.free_inodes,
        },
        is_own: disk.holds != [SHARED],
        path: disk.path,
    }
}

impl Provisioner {
    /// Every disk that Berth or a conversation can write to.
    pub async fn all_disks(&self) -> Vec<api::Disk> {
        let engine = self
            .engine()
            .ok()
            .and_then(|engine| engine.storage_folder());
        let mut folders = Vec::new();
        for (holds, path) in own_folders(&self.layout, engine.as_deref()) {
            folders.push((holds, path.to_owned()));
        }
        for shared in self.store.catalog().policy().shared_folders {
            folders.push((SHARED, shared.expand(&self.layout.home)));
        }
        self.disks.look(folders).await
    }

    pub async fn footprint(&self, name: &Name) -> Footprint {
        let Some(kept) = self.store.kept.named(name) else {
            return Footprint::default();
        };
        let trees = self.trees_on_host(&kept);
        let engine = self
            .engine()
            .ok()
            .and_then(|engine| engine.storage_folder());
        let scratch = self.scratch_of(&kept).await;
        blocking(move || {
            let mut footprint = Footprint {
                written: scratch.written,
                ..Footprint::default()
            };
            let mut add = |path: &PathBuf, extent: Extent| {
                if let Some(found) = path.ancestors().find_map(|path| path.metadata().ok()) {
                    let amount = footprint.by_disk.entry(DiskId(found.dev())).or_default();
                    amount.bytes += extent.bytes;
                    amount.files += extent.files;
                    footprint.has_closed_folders |= extent.has_closed_folders;
                }
            };
            if let Some(engine) = &engine {
                add(engine, scratch.extent);
            }
            for tree in &trees {
                // A shared workspace may be named through a link, which a mount follows too.
                if let Ok(tree) = tree.canonicalize() {
                    add(&tree, files::extent(&tree));
                }
            }
            footprint
        })
        .await
    }

    fn trees_on_host(&self, kept: &Kept) -> Vec<PathBuf> {
        let layout = &self.layout;
        let mut trees = vec![layout.own_workspace(&kept.folder, &kept.identity)];
        trees.extend(Holds::HOMES.map(|holds| layout.home_folder(&kept.folder, holds.word())));
        trees.extend(layout.every_artifacts(&kept.folder));
        trees.push(layout.snapshots(&kept.folder));
        let catalog = self.store.catalog();
        if let Some(shared) = catalog
            .conversation(&kept.name)
            .and_then(|spec| spec.workspace.as_ref())
        {
            trees.push(shared.expand(&layout.home));
        }
        for run in self.runs.all() {
            if run.spec.detached && kept.goes_by(&run.spec.conversation) {
                trees.push(layout.run_log(&run.metadata.name));
            }
        }
        trees
    }

    /// The `/tmp` of all its containers. One that is stopped counts as it was last seen.
    pub async fn scratch_of(&self, kept: &Kept) -> Scratch {
        let known = self.links.known();
        self.scratch
            .lock()
            .retain(|container, _| known.contains(container));
        let is_theirs =
            |it: &&ContainerName| it.conversation().is_some_and(|name| kept.goes_by(&name));
        let mut all = Scratch::default();
        for container in known.iter().filter(is_theirs) {
            if let Some(link) = self.links.link(container)
                && let Some(Finish::Scratch(scratch)) =
                    links::ask(&link, Purpose::Scratch, SCRATCH_TIMEOUT).await
            {
                self.scratch.lock().insert(container.clone(), scratch);
            }
            if let Some(scratch) = self.scratch.lock().get(container) {
                all.extent.add(scratch.extent);
                all.written += scratch.written;
            }
        }
        all
    }
}
