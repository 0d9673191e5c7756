//! `purge`, which forgets a deleted conversation, or resets the HOME of one that is declared.

use std::{path::PathBuf, sync::Arc, time::Duration};

use berth_client::api::{AUDIT_LOG, Removal};
use berth_controllers::Hold;
use berth_engines::{Holds, Kept, Place, home};
use berth_host::{
    blocking,
    files::{storage_failed, unless_missing},
};
use berth_specs::{Event, Key, Kind, Name, Reason, Refusal, Severity, counted};
use berth_supervisor::files;

use super::{Storage, disk, removal};
use crate::state::{Body, Discarded, Object, Resource, copies_of};

/// How long live work is waited for.
const WORK_TIMEOUT: Duration = Duration::from_secs(2);
const HISTORY: [Resource; 4] = [
    Resource::Runs,
    Resource::Leases,
    Resource::Threads,
    Resource::Events,
];

#[derive(Clone, Copy)]
enum Scope {
    Homes,
    Everything,
}

/// All that one purge removes.
#[derive(Default)]
struct Doomed {
    trees: Vec<Holds>,
    /// With what each holds.
    folders: Vec<(String, PathBuf)>,
    on_engines: Vec<Discarded>,
    history: Vec<Arc<Object>>,
}

impl Storage {
    /// Returns what is removed, or with `dry_run` would be, and what stays.
    pub async fn purge(
        self: Arc<Self>,
        name: Name,
        dry_run: bool,
    ) -> Result<Vec<Removal>, Refusal> {
        let _alone = self.rearranging.lock().await;
        disk::make_room(&self.layout);
        match self.conversation(&name)? {
            Some(kept) if self.store.catalog().conversation(&name).is_some() => {
                self.reset_home(kept, dry_run).await
            }
            Some(kept) => self.forget(kept, dry_run).await,
            None => self.forget_history(&name, dry_run).await,
        }
    }

    async fn reset_home(&self, kept: Arc<Kept>, dry_run: bool) -> Result<Vec<Removal>, Refusal> {
        let name = &kept.name;
        self.controller.publish().await;
        if !self.containers_up(&kept).is_empty() {
            return Err(Refusal::new(Reason::Busy, format!("{name} is up"))
                .remedy(format!("Run: berth stop {name}")));
        }
        let removals = self.clear(&kept, Scope::Homes, dry_run).await?;
        if !dry_run {
            self.store.history.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, name),
                "Purged",
                "its HOME is reset",
            ));
            self.store.history.flush().await?;
        }
        Ok(removals)
    }

    async fn forget(&self, kept: Arc<Kept>, dry_run: bool) -> Result<Vec<Removal>, Refusal> {
        let mut removals = self.clear(&kept, Scope::Everything, dry_run).await?;
        removals.push(self.audit_entries(|name| kept.goes_by(name)).await?);
        if !dry_run {
            // The record of the storage goes last, so that a purge that fails can be repeated.
            self.store.scrub().await?;
            self.store.kept.forget(&kept).await?;
            self.store.close().await?;
            tracing::info!(conversation = %kept.name, "purged");
        }
        Ok(removals)
    }

    /// A conversation whose work was always refused has no storage, but may have left runs and events.
    async fn forget_history(&self, name: &Name, dry_run: bool) -> Result<Vec<Removal>, Refusal> {
        let mut doomed = Doomed::default();
        self.add_history(&mut doomed, |other| *other == **name);
        if doomed.history.is_empty() {
            return Err(Refusal::new(
                Reason::NotFound,
                format!("Berth keeps nothing for {name}"),
            ));
        }
        let mut removals = self.describe(&mut doomed);
        removals.push(self.audit_entries(|other| *other == **name).await?);
        if !dry_run {
            self.remove_files_and_history(&doomed).await?;
            self.store.scrub().await?;
        }
        Ok(removals)
    }

    /// Has the conversation's containers removed, and then all that is in `scope`.
    async fn clear(
        &self,
        kept: &Arc<Kept>,
        scope: Scope,
        dry_run: bool,
    ) -> Result<Vec<Removal>, Refusal> {
        // This also refuses before a container has been touched.
        let mut doomed = self.list(kept, scope).await?;
        if dry_run {
            let mut removals = self.describe(&mut doomed);
            removals.extend(
                doomed
                    .on_engines
                    .iter()
                    .map(|thing| removal(thing.kind(), thing.name(), None)),
            );
            return Ok(removals);
        }
        let _in_use = self.in_use.of(&kept.folder).lock_owned().await;
        let mut leases = self.hold(kept, Hold::Exclusive, "purge", WORK_TIMEOUT);
        leases.granted().await?;
        // The store then no longer says when the containers were last used.
        self.controller.publish().await;
        let kept = self.current(kept);
        let mut doomed = self.list(&kept, scope).await?;
        let mut removals = self.describe(&mut doomed);

        // Files go first: on a full disk, the database can be written only afterwards.
        self.remove_files_and_history(&doomed).await?;
        for holds in doomed.trees {
            self.set_place(&kept, holds, None).await?;
        }
        for thing in &doomed.on_engines {
            removals.push(self.remove_discarded(thing).await);
        }
        for name in kept.names() {
            self.provisioner.engine()?.remove_network(name).await?;
        }
        *self.largest.lock().await = None;
        Ok(removals)
    }

    async fn list(&self, kept: &Kept, scope: Scope) -> Result<Doomed, Refusal> {
        match scope {
            Scope::Homes => self.homes_of(kept),
            Scope::Everything => self.everything_of(kept).await,
        }
    }

    fn homes_of(&self, kept: &Kept) -> Result<Doomed, Refusal> {
        let mut doomed = Doomed::default();
        for holds in Holds::HOMES {
            let Some(place) = kept.place(holds) else {
                continue;
            };
            if *place == Place::Folder {
                home::must_see_root(&self.layout)?;
            }
            doomed.trees.push(holds);
            doomed
                .folders
                .push((holds.to_string(), self.folder(kept, holds)));
            doomed.on_engines.extend(Discarded::of(place));
        }
        Ok(doomed)
    }

    async fn everything_of(&self, kept: &Kept) -> Result<Doomed, Refusal> {
        if self
            .store
            .catalog()
            .with_identity(&kept.identity)
            .is_some_and(|name| kept.goes_by(name))
        {
            return Err(Refusal::new(
                Reason::Busy,
                format!("{} has been declared again", kept.name),
            ));
        }
        let mut doomed = self.homes_of(kept)?;
        let workspace = self.folder(kept, Holds::Workspace);
        self.must_see_workspace(&workspace)?;
        if let Some(place) = kept.place(Holds::Workspace) {
            doomed.trees.push(Holds::Workspace);
            doomed.on_engines.extend(Discarded::of(place));
        }
        doomed
            .folders
            .push(("folder".into(), self.layout.homes_of(&kept.folder)));
        doomed.folders.push(("workspace".into(), workspace));
        doomed.folders.extend(
            self.layout
                .every_artifacts(&kept.folder)
                .map(|folder| ("artifacts".into(), folder)),
        );
        // What an interrupted restore has unpacked may be this conversation's.
        doomed.folders.extend(
            self.layout
                .staging()
                .map(|folder| ("unfinished restore".into(), folder)),
        );
        self.add_history(&mut doomed, |name| kept.goes_by(name));

        let mut things = Vec::new();
        for (conversation, thing) in self.store.discarded.all().await? {
            if conversation == kept.folder || kept.goes_by(&conversation) {
                things.push(thing);
            }
        }
        for volume in self.provisioner.engine()?.list_volumes().await? {
            if volume.folder == kept.folder {
                things.extend(Discarded::of(&volume.place));
            }
        }
        for thing in things {
            if !doomed.on_engines.contains(&thing) {
                doomed.on_engines.push(thing);
            }
        }
        Ok(doomed)
    }

    fn add_history(&self, doomed: &mut Doomed, is_theirs: impl Fn(&str) -> bool) {
        for object in HISTORY
            .into_iter()
            .flat_map(|resource| self.store.view.all(resource))
        {
            if object.body.conversation().is_some_and(&is_theirs) {
                if let Body::Thread(thread) = &object.body {
                    doomed.folders.push((
                        "thread's folder".into(),
                        self.layout.thread(&thread.metadata.name),
                    ));
                }
                doomed.history.push(object);
            }
        }
        // These hold the history too.
        doomed.folders.extend(
            copies_of(&self.layout.database)
                .into_iter()
                .map(|copy| ("old database".into(), copy)),
        );
    }

    /// Says what goes from this host, and spares the folders that are not Berth's alone.
    fn describe(&self, doomed: &mut Doomed) -> Vec<Removal> {
        let mut removals = Vec::new();
        doomed.folders.retain(|(kind, folder)| {
            if folder.symlink_metadata().is_err() {
                return false;
            }
            let kept = self
                .holds_shared(folder)
                .then(|| "a shared folder, or another disk, lies in it".to_owned());
            removals.push(Removal {
                kept: kept.clone(),
                ..removal(kind, folder.display(), None)
            });
            kept.is_none()
        });
        for resource in HISTORY {
            let count = doomed
                .history
                .iter()
                .filter(|object| object.body.resource() == resource)
                .count();
            if count > 0 {
                removals.push(removal(
                    "history",
                    counted(count, &resource.singular()),
                    None,
                ));
            }
        }
        removals
    }

    async fn remove_files_and_history(&self, doomed: &Doomed) -> Result<(), Refusal> {
        let mut paths: Vec<PathBuf> = doomed
            .folders
            .iter()
            .map(|(_, folder)| folder.clone())
            .collect();
        for object in &doomed.history {
            if let Body::Run(run) = &object.body {
                // A parked or a queued run holds no container, and so has not been waited for.
                if let Ok(live) = self.runs.live(&run.metadata.name) {
                    live.kill(None);
                    live.ended().await;
                }
            }
        }
        let runs = self.runs.clone();
        let names: Vec<Name> = doomed
            .history
            .iter()
            .map(|object| object.body.metadata().name.clone())
            .collect();
        paths.extend(
            names
                .iter()
                .filter(|name| runs.get(name).is_some())
                .map(|run| self.layout.run_log(run)),
        );
        let removed = blocking(move || {
            paths
                .iter()
                .try_for_each(|path| unless_missing(files::remove(path)))
        });
        removed.await.map_err(storage_failed)?;
        for (object, name) in doomed.history.iter().zip(&names) {
            if let Body::Lease(_) = object.body {
                self.leases.release(name).await?;
            }
            self.store.history.forget(object.body.resource(), name);
        }
        Ok(())
    }

    async fn audit_entries(&self, is_theirs: impl Fn(&str) -> bool) -> Result<Removal, Refusal> {
        let count = self
            .store
            .audit
            .entries(0, u32::MAX)
            .await?
            .iter()
            .filter(|entry| is_theirs(&entry.conversation))
            .count();
        let kept = Some("sudo entries are never deleted".into());
        Ok(Removal {
            kept,
            ..removal(AUDIT_LOG, format!("{count} of its entries"), None)
        })
    }
}
