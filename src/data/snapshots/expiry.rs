//! Removes the snapshots that Berth has taken by itself, once they are old or in the way.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use anyhow::Result;
use berth_engines::Kept;
use berth_host::blocking;
use berth_specs::{
    Event, Key, Kind, Name, Reason, Refusal, Settings, Severity, SnapshotPolicy, Timestamp,
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify};

use super::{Album, MANUAL};
use crate::{data::Storage, repository::Snapshot};

/// Past this many, the older half goes. Each costs every later one a little time.
const MOST_EXPIRABLE: usize = 200;
/// While this file is in a repository, a prune is owed.
const OWED: &str = "prune-owed";

/// For each folder with snapshots that can expire: when the oldest was taken, and how many there are.
#[derive(Default)]
pub struct Oldest {
    by_folder: Mutex<BTreeMap<Name, (Timestamp, usize)>>,
    changed: Notify,
}

impl Album {
    /// Oldest first.
    fn expirable(&self) -> Vec<Snapshot> {
        let but_the_latest = &self.all[..self.all.len().saturating_sub(1)];
        but_the_latest
            .iter()
            .filter(|it| it.details.cause != MANUAL)
            .cloned()
            .collect()
    }
}

impl Oldest {
    pub(super) fn note(&self, album: &Album) {
        let (expirable, mut all) = (album.expirable(), self.by_folder.lock());
        let before = all.remove(&album.kept.folder);
        all.extend(
            expirable
                .first()
                .map(|oldest| (album.kept.folder.clone(), (oldest.time(), expirable.len()))),
        );
        if before.is_none() || expirable.len() > MOST_EXPIRABLE {
            self.changed.notify_one();
        }
    }
}

impl Storage {
    /// Never returns.
    pub async fn keep_expiring_snapshots(self: Arc<Self>) {
        let (storage, mut catalog) = (self.clone(), self.store.records.subscribe());
        tokio::time::sleep(Duration::from_secs(1)).await;
        let has_some = move |kept: &Arc<Kept>| storage.layout.snapshots(&kept.folder).exists();
        let mut all = self.store.kept.all();
        for kept in blocking(move || {
            all.retain(has_some);
            all
        })
        .await
        {
            self.expire(&kept.name).await;
        }
        loop {
            let folders: Vec<Name> = self
                .snapshots
                .expiring
                .by_folder
                .lock()
                .keys()
                .cloned()
                .collect();
            let mut sleep = Duration::MAX;
            for kept in folders
                .iter()
                .filter_map(|folder| self.store.kept.in_folder(folder))
            {
                if self.time_left(&kept) == Duration::ZERO {
                    self.expire(&kept.name).await;
                }
                sleep = sleep.min(self.time_left(&kept));
            }
            tokio::select! {
                () = tokio::time::sleep(sleep) => {}
                () = self.snapshots.expiring.changed.notified() => {}
                _ = catalog.changed() => {}
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// A deleted conversation has none.
    fn settings_of(&self, kept: &Kept) -> Option<Settings> {
        self.store
            .catalog()
            .settings(&kept.name)
            .filter(|settings| settings.identity == kept.identity)
    }

    fn retention(&self, kept: &Kept) -> Duration {
        self.settings_of(kept)
            .map_or_else(SnapshotPolicy::default, |it| it.snapshots)
            .keep
            .0
    }

    /// A prune takes a while, so the oldest waits a little for others to expire with it.
    fn time_left(&self, kept: &Kept) -> Duration {
        let keep = self.retention(kept);
        match self.snapshots.expiring.by_folder.lock().get(&kept.folder) {
            Some((_, count)) if *count > MOST_EXPIRABLE => Duration::ZERO,
            Some((oldest, _)) => (*oldest + keep + keep / 20).since(Timestamp::now()),
            None => Duration::MAX,
        }
    }

    /// Snapshots count against `limits.disk`, and must not be what keeps a conversation over it.
    pub(super) async fn expire_if_due(self: &Arc<Self>, name: &Name) {
        if self.is_over_its_limit(name).await {
            self.expire(name).await;
        }
    }

    async fn is_over_its_limit(&self, name: &Name) -> bool {
        match self
            .store
            .catalog()
            .settings(name)
            .and_then(|settings| settings.disk_limit)
        {
            Some(limit) => self.provisioner.footprint(name).await.bytes() > limit.0,
            None => false,
        }
    }

    async fn expire(self: &Arc<Self>, name: &Name) {
        self.snapshots
            .expiring
            .by_folder
            .lock()
            .remove(&self.store.kept.folder_of(name));
        if let Err(refusal) = self.with_files(name, Self::remove_expired).await {
            let about = Key::new(Kind::Conversation, name);
            self.store.history.record(Event::new(
                Severity::Warning,
                &about,
                "SnapshotsNotExpired",
                refusal.message,
            ));
        }
    }

    fn remove_expired(&self, kept: &Arc<Kept>) -> Result<()> {
        let folder = self.layout.snapshots(&kept.folder);
        if !folder.exists() {
            return Ok(());
        }
        let mut album = self.album(kept, 0)?;
        let (mut old, keep) = (album.expirable(), self.retention(kept));
        let surplus = if old.len() > MOST_EXPIRABLE {
            old.len() / 2
        } else {
            0
        };
        old.truncate(
            old.partition_point(|it| Timestamp::now().since(it.time()) >= keep)
                .max(surplus),
        );
        if !old.is_empty() || folder.join(OWED).exists() {
            self.remove_snapshots(&mut album, &old)?;
        }
        while Handle::current().block_on(self.is_over_its_limit(&kept.name)) {
            let mut own: Vec<Snapshot> = album
                .all
                .iter()
                .filter(|it| it.details.cause != MANUAL)
                .cloned()
                .collect();
            if own.is_empty() {
                break;
            }
            own.truncate(own.len().div_ceil(2));
            self.remove_snapshots(&mut album, &own)?;
            let message = format!(
                "removed the {} oldest, to keep within limits.disk",
                own.len()
            );
            self.store.history.record(Event::new(
                Severity::Warning,
                &Key::new(Kind::Conversation, &kept.name),
                "SnapshotsRemoved",
                message,
            ));
        }
        self.snapshots.expiring.note(&album);
        Ok(())
    }

    /// Frees their space too.
    pub(super) fn remove_snapshots(&self, album: &mut Album, snapshots: &[Snapshot]) -> Result<()> {
        if self.has_intent(&album.kept.folder) {
            return Err(Refusal::new(Reason::Busy, "a restore of its files is unfinished").into());
        }
        let owed = self.layout.snapshots(&album.kept.folder).join(OWED);
        fs::write(&owed, "").ok();
        album.repository.forget(snapshots)?;
        album
            .all
            .retain(|it| snapshots.iter().all(|gone| gone.id() != it.id()));
        self.snapshots.expiring.note(album);
        album.repository.prune(false)?;
        fs::remove_file(owed).ok();
        Ok(())
    }
}
