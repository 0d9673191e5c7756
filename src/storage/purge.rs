//! `purge`, which removes one conversation's data.

use std::{sync::Arc, time::Duration};

use berth_image::files;
use berth_specs::*;

use super::{Storage, disk, removal};
use crate::{
    engine::Volumes,
    layout::unless_missing,
    store::{Body, Holds, Resource, storage_failed},
    util::blocking,
    wire::Removal,
};

impl Storage {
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

        let own = self.layout.own_workspace(&name, &identity);
        if is_deleted {
            self.must_see_workspace(&own)?;
        }
        let mut folders: Vec<_> = [own]
            .into_iter()
            .chain(self.layout.every_artifacts(&name))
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
        // What an interrupted restore has left could otherwise be taken for the next HOME.
        let left = self
            .unfinished_volumes()
            .await?
            .into_iter()
            .filter(|it| it.starts_with(&format!("berth-{name}-")));
        for volume in doomed.into_iter().map(|volume| volume.name).chain(left) {
            self.engine.remove_volume(&volume).await?;
        }
        if let Some(local) = self.engine.on_host() {
            local.remove_network(&*local.client().await?, &name).await;
        }
        threads.iter().for_each(|thread| self.store.forget(Resource::Threads, thread));
        if is_deleted { self.store.disown(&name).await } else { self.store.set_volumes(&name, kept).await }?;
        self.store.record(Event::new(
            Severity::Normal,
            &Key::new(Kind::Conversation, &name),
            "Purged",
            if is_deleted { "its storage is deleted" } else { "its HOME is reset" },
        ));
        *self.largest.lock().await = None;
        self.store.flush().await.map(|()| removals)
    }
}
