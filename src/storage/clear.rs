//! `prune`, which removes only what can be made again, and `purge`, which removes one conversation's data.

use std::{sync::Arc, time::Duration};

use berth_controllers::{ContainerName, Engine};
use berth_image::files;
use berth_specs::*;

use super::{Storage, disk};
use crate::{
    engine::{Volumes, local::mount_points},
    layout::unless_missing,
    store::{Body, Holds, Resource, storage_failed},
    util::blocking,
    wire::Removal,
};

fn removal(kind: &str, name: impl ToString, size: Option<u64>) -> Removal {
    Removal { kind: kind.into(), name: name.to_string(), size, kept: None }
}

impl Storage {
    /// Lists what is no longer needed, and unless this is a `dry_run`, removes it.
    pub async fn prune(self: Arc<Self>, dry_run: bool) -> Result<Vec<Removal>, Refusal> {
        let _alone = self.rearranging.lock().await;
        disk::make_room(&self.layout);
        self.controller.publish().await;
        let (report, mut found) = (self.store.report(), Vec::new());
        let mut note = |removal: Removal, outcome: Result<(), Refusal>| {
            found.push(Removal { kept: outcome.err().map(|it| it.message), ..removal })
        };

        let mut in_use: Vec<&String> = report.images.values().flatten().map(|id| &id.0).collect();
        for (name, container) in report.containers() {
            if container.outdated && container.state == "Stopped" {
                note(
                    removal("container", &container.name, None),
                    if dry_run { Ok(()) } else { self.remove_if_outdated(name, &container.name).await },
                );
            } else {
                in_use.push(&container.image_id);
            }
        }
        // While an image is stale, going back to the last inputs may be the quickest way out.
        let awaited: Vec<&str> = report
            .images
            .iter()
            .filter(|(_, state)| state.is_err())
            .map(|(reference, _)| reference.repository())
            .collect();
        if let Some(local) = self.engine.on_host() {
            for image in local.images().await?.iter().filter(|image| !in_use.contains(&&image.id.0)) {
                if let Some(repository) = local.repository_of(image).filter(|it| !awaited.contains(it)) {
                    let name = format!("{repository} {:.19}", image.id.0);
                    note(
                        removal("image", name, Some(image.size)),
                        if dry_run { Ok(()) } else { local.release_build(image).await },
                    );
                }
            }
        }
        for volume in self.unfinished_volumes().await? {
            note(
                removal("unfinished restore", &volume, None),
                if dry_run { Ok(()) } else { self.engine.remove_volume(&volume).await },
            );
        }
        let (runs, layout) = (self.runs.clone(), self.layout.clone());
        let removed = blocking(move || {
            let remove = |path: std::path::PathBuf| {
                (
                    removal("files", path.display(), Some(files::size(&path))),
                    if dry_run { Ok(()) } else { files::remove(&path) },
                )
            };
            runs.expired_files()
                .into_iter()
                .chain(Some(layout.staging()).filter(|it| it.exists()))
                .map(remove)
                .collect::<Vec<_>>()
        });
        removed
            .await
            .into_iter()
            .for_each(|(removal, outcome)| note(removal, outcome.map_err(storage_failed)));
        Ok(found)
    }

    /// The spec may have changed back since the container was listed, so it is looked at again.
    async fn remove_if_outdated(&self, conversation: &Name, container: &str) -> Result<(), Refusal> {
        let _still = self.hold_still(conversation, "prune", Duration::from_secs(1)).await?;
        let is_doomed =
            |(_, it): &(_, ContainerStatus)| it.name == container && it.outdated && it.state == "Stopped";
        if self.containers(conversation).await.iter().any(is_doomed) {
            self.engine.remove(&ContainerName(container.into())).await?;
            self.controller.containers_changed();
        }
        Ok(())
    }

    /// Deletes a deleted conversation's storage, or resets a stopped one's HOME.
    pub async fn purge(self: Arc<Self>, name: Name, dry_run: bool) -> Result<Vec<Removal>, Refusal> {
        let _alone = self.rearranging.lock().await;
        disk::make_room(&self.layout);
        let identity = self
            .owners()
            .remove(&name)
            .ok_or_else(|| Refusal::new(Reason::NotFound, format!("Berth keeps nothing for {name}")))?;
        let _still = self.hold_still(&name, "purge", Duration::from_secs(2)).await?;
        let is_deleted = self.store.catalog().conversation(&name).is_none();
        if !is_deleted
            && self.containers(&name).await.iter().any(|(_, container)| container.state != "Stopped")
        {
            return Err(
                Refusal::new(Reason::Busy, format!("{name} is up")).remedy(format!("Run: berth stop {name}"))
            );
        }
        let (doomed, kept): (Vec<_>, Vec<_>) = self
            .store
            .volumes_of(&name)
            .into_iter()
            .partition(|it| is_deleted || it.holds != Holds::Workspace);
        let mut removals: Vec<Removal> =
            doomed.iter().map(|it| removal(&it.holds.to_string(), &it.name, None)).collect();
        let is_theirs = |thread: &Thread| is_deleted && thread.spec.conversation == name;
        let threads = self
            .store
            .view
            .all(Resource::Threads)
            .into_iter()
            .filter(|it| matches!(&it.body, Body::Thread(thread) if is_theirs(thread)));
        let threads: Vec<Name> = threads.map(|object| object.body.metadata().name.clone()).collect();

        let own = [self.layout.own_workspace(&name, &identity)]
            .into_iter()
            .chain(self.layout.every_artifacts(&name));
        let mut folders: Vec<_> = own
            .chain(threads.iter().map(|thread| self.layout.thread(thread)))
            .filter(|it| is_deleted && it.exists())
            .collect();
        folders.retain(|folder| {
            let kept =
                self.holds_shared(folder).then(|| "a shared folder, or another disk, lies in it".to_owned());
            removals.push(Removal { kept: kept.clone(), ..removal("folder", folder.display(), None) });
            kept.is_none()
        });
        if dry_run {
            return Ok(removals);
        }
        // Files go first: on a full disk, the database can be written only afterwards.
        blocking(move || folders.iter().try_for_each(|folder| unless_missing(files::remove(folder))))
            .await
            .map_err(storage_failed)?;
        self.remove_containers(&name).await?;
        for volume in doomed {
            self.engine.remove_volume(&volume.name).await?;
        }
        if let Some(local) = self.engine.on_host() {
            local.remove_network(&*local.client().await?, &name).await;
        }
        threads.iter().for_each(|thread| self.store.forget(Resource::Threads, thread));
        self.store.set_volumes(&name, kept).await?;
        self.store.record(Event::new(
            Severity::Normal,
            &Key::new(Kind::Conversation, &name),
            "Purged",
            if is_deleted { "its storage is deleted" } else { "its HOME is reset" },
        ));
        *self.largest.lock().await = None;
        self.store.flush().await.map(|()| removals)
    }

    /// Whether removing `folder` would reach into something that is not Berth's.
    pub(super) fn holds_shared(&self, folder: &std::path::Path) -> bool {
        let Ok(folder) = folder.canonicalize() else { return false };
        let shared = self
            .store
            .catalog()
            .policy()
            .shared_folders
            .into_iter()
            .filter_map(|it| it.expand(&self.layout.home).canonicalize().ok());
        mount_points().map_or(true, |points| shared.chain(points).any(|other| other.starts_with(&folder)))
    }
}
