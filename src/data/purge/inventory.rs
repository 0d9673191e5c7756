//! Finds all that one purge is to remove.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_client::api::Removal;
use berth_engines::{Holds, Kept, Place, home};
use berth_host::blocking;
use berth_specs::{Name, Reason, Refusal, counted};

use crate::data::remove_tree;
use crate::{
    data::{Storage, old_homes::partial_copy, removal},
    state::{Body, Discarded, Object, Resource, copies_of},
};

const HISTORY: [Resource; 4] = [
    Resource::Runs,
    Resource::Leases,
    Resource::Threads,
    Resource::Events,
];

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Homes,
    Everything,
}

/// A file or a folder on this host.
struct OnHost {
    /// What it holds, in words.
    kind: String,
    path: PathBuf,
    /// Why it stays.
    kept: Option<String>,
}

#[derive(Default)]
pub struct Inventory {
    /// The trees that are on record.
    pub trees: Vec<Holds>,
    on_host: Vec<OnHost>,
    pub on_engines: Vec<Discarded>,
    pub history: Vec<Arc<Object>>,
    /// Whether a removal on this host has failed.
    pub has_failed: bool,
}

impl Inventory {
    /// Removes all the files that it can, and notes why any stay. It blocks.
    pub fn remove_files(&mut self) {
        for found in self.on_host.iter_mut().filter(|it| it.kept.is_none()) {
            if let Err(error) = remove_tree(&found.path) {
                found.kept = Some(error.message);
                self.has_failed = true;
            }
        }
    }

    pub fn describe(&self) -> Vec<Removal> {
        let mut removals = self.describe_host();
        for thing in &self.on_engines {
            removals.push(removal(thing.kind(), thing.name(), None));
        }
        removals
    }

    /// The files and the history.
    pub fn describe_host(&self) -> Vec<Removal> {
        let mut removals = Vec::new();
        for found in &self.on_host {
            let mut removal = removal(&found.kind, found.path.display(), None);
            removal.kept.clone_from(&found.kept);
            removals.push(removal);
        }
        for resource in HISTORY {
            let objects = self.history.iter();
            let count = objects.filter(|it| it.body.resource() == resource).count();
            if count > 0 {
                let what = counted(count, &resource.singular());
                removals.push(removal("history", what, None));
            }
        }
        removals
    }

    fn add_on_engine(&mut self, thing: Option<Discarded>) {
        if let Some(thing) = thing
            && !self.on_engines.contains(&thing)
        {
            self.on_engines.push(thing);
        }
    }
}

/// Whether `name` is one that Berth makes for a run or a thread of `conversation`.
fn is_named_after(name: &Name, conversation: &Name) -> bool {
    name.rsplit_once('-')
        .is_some_and(|(_, suffix)| Name::with_suffix(conversation, suffix) == *name)
}

fn names_in(folder: &Path) -> Vec<Name> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        names.extend(entry.file_name().to_string_lossy().parse::<Name>());
    }
    names
}

impl Storage {
    pub(super) async fn inventory(
        self: &Arc<Self>,
        kept: &Arc<Kept>,
        scope: Scope,
    ) -> Result<Inventory, Refusal> {
        let (storage, own) = (self.clone(), kept.clone());
        let mut inventory = blocking(move || {
            let mut inventory = Inventory::default();
            storage.add_homes(&mut inventory, &own)?;
            if scope == Scope::Everything {
                storage.add_the_rest(&mut inventory, &own)?;
            }
            Ok::<_, Refusal>(inventory)
        })
        .await?;
        if scope == Scope::Homes {
            return Ok(inventory);
        }

        for (conversation, thing) in self.store.discarded.all().await? {
            if conversation == kept.folder || kept.goes_by(&conversation) {
                inventory.add_on_engine(Some(thing));
            }
        }
        for volume in self.provisioner.engine()?.list_volumes().await? {
            if volume.folder == kept.folder {
                inventory.add_on_engine(Discarded::of(&volume.place));
            }
        }
        Ok(inventory)
    }

    /// What is left under a name that has no storage. Fails if that is nothing.
    pub(super) async fn remains_of(self: &Arc<Self>, name: &Name) -> Result<Inventory, Refusal> {
        self.refuse_unadopted_volumes(name).await?;
        let (storage, own) = (self.clone(), name.clone());
        let mut inventory = blocking(move || {
            let mut inventory = Inventory::default();
            storage.add_history(&mut inventory, &[&own]);
            inventory
        })
        .await;
        for (conversation, thing) in self.store.discarded.all().await? {
            if conversation == *name {
                inventory.add_on_engine(Some(thing));
            }
        }
        if inventory.history.is_empty() && inventory.on_engines.is_empty() {
            let message = format!("Berth keeps nothing for {name}");
            return Err(Refusal::new(Reason::NotFound, message));
        }
        Ok(inventory)
    }

    /// After a lost database, nothing says where the workspace of such a volume's conversation is.
    async fn refuse_unadopted_volumes(&self, name: &Name) -> Result<(), Refusal> {
        if !self.store.facts.is_recovered() || self.store.kept.in_folder(name).is_some() {
            return Ok(());
        }
        let discarded = self.store.discarded.all().await?;
        for volume in self.provisioner.engine()?.list_volumes().await? {
            if volume.folder == *name && discarded.iter().all(|(_, it)| it.name() != volume.name())
            {
                let message = format!("{} is from before the database was lost", volume.name());
                return Err(Refusal::new(Reason::Unsupported, message).remedy(format!(
                    "Declare {name} again and wake it, so that it adopts its files. Then delete and purge it"
                )));
            }
        }
        Ok(())
    }

    /// Adds the path if something is there. It blocks, as do the other `add_` methods.
    fn add_path(&self, inventory: &mut Inventory, kind: &str, path: PathBuf) {
        if path.symlink_metadata().is_ok() {
            inventory.on_host.push(OnHost {
                kind: kind.into(),
                kept: self
                    .holds_shared(&path)
                    .then(|| "a shared folder, or another disk, lies in it".into()),
                path,
            });
        }
    }

    fn add_homes(&self, inventory: &mut Inventory, kept: &Kept) -> Result<(), Refusal> {
        for holds in Holds::HOMES {
            let Some(place) = kept.place(holds) else {
                continue;
            };
            if *place == Place::Folder {
                home::must_see_root(&self.layout)?;
            }
            let folder = self.folder(kept, holds);
            inventory.trees.push(holds);
            inventory.add_on_engine(Discarded::of(place));
            self.add_path(inventory, "unfinished move", partial_copy(&folder));
            self.add_path(inventory, &holds.to_string(), folder);
        }
        Ok(())
    }

    fn add_the_rest(&self, inventory: &mut Inventory, kept: &Kept) -> Result<(), Refusal> {
        let catalog = self.store.catalog();
        let declared = catalog.with_identity(&kept.identity);
        if declared.is_some_and(|name| kept.goes_by(name)) {
            let message = format!("{} has been declared again", kept.name);
            return Err(Refusal::new(Reason::Busy, message));
        }
        let workspace = self.folder(kept, Holds::Workspace);
        self.must_see_workspace(&workspace)?;
        if let Some(place) = kept.place(Holds::Workspace) {
            inventory.trees.push(Holds::Workspace);
            inventory.add_on_engine(Discarded::of(place));
        }
        self.add_path(inventory, "folder", self.layout.homes_of(&kept.folder));
        self.add_path(inventory, "workspace", workspace);
        for folder in self.layout.every_artifacts(&kept.folder) {
            self.add_path(inventory, "artifacts", folder);
        }
        // What an interrupted restore has unpacked may be this conversation's.
        for folder in self.layout.staging() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                let owner = name.split('.').next().unwrap_or_default();
                if *kept.folder == *owner || kept.goes_by(owner) {
                    self.add_path(inventory, "unfinished restore", entry.path());
                }
            }
        }
        self.add_history(inventory, &kept.names().collect::<Vec<_>>());
        self.add_files_without_a_record(inventory, kept);
        Ok(())
    }

    fn add_history(&self, inventory: &mut Inventory, names: &[&Name]) {
        for resource in HISTORY {
            for object in self.store.view.all(resource) {
                let conversation = object.body.conversation();
                if !names.iter().any(|name| conversation == Some(&***name)) {
                    continue;
                }
                if let Body::Thread(thread) = &object.body {
                    let folder = self.layout.thread(&thread.metadata.name);
                    self.add_path(inventory, "thread's folder", folder);
                }
                inventory.history.push(object);
            }
        }
        // These hold the history too.
        for copy in copies_of(&self.layout.database) {
            self.add_path(inventory, "old database", copy);
        }
    }

    /// A run's log outlasts its record for a while, and a thread's folder outlasts a lost database.
    fn add_files_without_a_record(&self, inventory: &mut Inventory, kept: &Kept) {
        for run in names_in(&self.layout.run_logs()) {
            if self.runs.get(&run).is_none() && kept.names().any(|it| is_named_after(&run, it)) {
                self.add_path(inventory, "log", self.layout.run_log(&run));
            }
        }
        let mut others = self.store.kept.all();
        others.retain(|other| other.folder != kept.folder);
        for thread in names_in(&self.layout.threads()) {
            // Long names are cut short, so two conversations' threads can be named alike.
            if is_named_after(&thread, &kept.folder)
                && self.store.view.get(Resource::Threads, &thread).is_none()
                && !others.iter().any(|it| is_named_after(&thread, &it.folder))
            {
                self.add_path(inventory, "thread's folder", self.layout.thread(&thread));
            }
        }
    }
}
