//! Free space, and a reserve that lets an operator dig out of a full disk.

use std::{fs, os::unix::fs::MetadataExt, path::Path, sync::Arc, time::Duration};

use berth_client::api::Disk;
use berth_controllers::{is_below_minimum, is_refused_by_low_disk};
use berth_host::{files::human_size, layout::Layout};
use berth_specs::{Condition, Event, Key, Name, Principal, Reason, Refusal, Severity, Truth};

use super::{Storage, usage};

const RESERVE: u64 = 32 << 20;

/// Each disk that one of `paths` lies on, once.
pub fn disks<'a>(paths: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Vec<Disk> {
    let mut disks: Vec<(u64, Disk)> = Vec::new();
    for (holds, path) in paths {
        // A folder that is still to be made, or that is closed to us, lies on its parent's disk.
        let found = path
            .ancestors()
            .find_map(|path| fs::metadata(path).ok().zip(rustix::fs::statvfs(path).ok()));
        let Some((found, space)) = found else {
            continue;
        };
        match disks.iter_mut().find(|(device, _)| *device == found.dev()) {
            Some((_, disk)) => disk.holds.push(holds.into()),
            None => {
                let (size, free) = (
                    space.f_blocks * space.f_frsize,
                    space.f_bavail * space.f_frsize,
                );
                disks.push((
                    found.dev(),
                    Disk {
                        path: path.into(),
                        holds: vec![holds.into()],
                        size,
                        free,
                    },
                ));
            }
        }
    }
    disks.into_iter().map(|(_, disk)| disk).collect()
}

/// The disks that Berth writes to, with the engine's if it is on this host.
pub fn of_install(
    Layout {
        state,
        database,
        workspaces,
        homes,
        ..
    }: &Layout,
    engine: Option<&Path>,
) -> Vec<Disk> {
    let own = [
        ("state", &**state),
        ("database", database),
        ("workspaces", workspaces),
        ("homes", homes),
    ];
    disks(own.into_iter().chain(engine.map(|path| ("engine", path))))
}

fn free(layout: &Layout) -> u64 {
    disks([("", &*layout.state)])
        .first()
        .map_or(u64::MAX, |disk| disk.free)
}

/// Sets the reserve aside, or on a small disk half of what is free.
fn keep_reserve(layout: &Layout) {
    let path = layout.state.join("reserve");
    let size = RESERVE.min(free(layout) / 2);
    if !path.exists() && size > RESERVE / 4 {
        fs::File::create(path)
            .map(|file| rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size))
            .ok();
    }
}

/// Gives the reserve up if the disk is all but full. Starting a container or storing a purge needs a little.
pub fn make_room(layout: &Layout) {
    if free(layout) < RESERVE / 4 && fs::remove_file(layout.state.join("reserve")).is_ok() {
        tracing::warn!("the disk is full; gave up the reserve");
    }
}

impl Storage {
    pub fn disks(&self) -> Vec<Disk> {
        of_install(
            &self.layout,
            self.provisioner
                .engine()
                .ok()
                .and_then(|engine| engine.storage_folder())
                .as_deref(),
        )
    }

    /// Why a connector's work is refused, if a disk is below `minFreeDisk`.
    pub async fn shortage(self: &Arc<Self>) -> Option<Refusal> {
        let policy = self.store.catalog().policy();
        let least = policy.min_free_disk.0;
        let Disk { path, free, .. } = self
            .disks()
            .into_iter()
            .find(|disk| is_below_minimum(&policy, disk.free))?;
        // Measuring goes on if it takes longer, and the next refusal has the names.
        let largest = tokio::time::timeout(
            Duration::from_secs(5),
            tokio::spawn(self.clone().largest_users()),
        )
        .await;
        let largest = largest
            .ok()
            .and_then(Result::ok)
            .unwrap_or_else(|| usage::MEASURING.into());
        let message = format!(
            "{} has {} free, below minFreeDisk ({}). Largest: {largest}",
            path.display(),
            human_size(free),
            human_size(least)
        );
        Some(
            Refusal::new(Reason::DiskLow, message)
                .remedy("Run: berth storage usage, then berth storage prune or purge"),
        )
    }

    /// Only an operator gets the reserve.
    pub fn make_room_for(&self, who: &Principal) {
        if *who == Principal::Operator {
            make_room(&self.layout);
        }
    }

    /// Gets ready for new work, unless the planner refuses it.
    pub async fn admit(
        self: &Arc<Self>,
        who: &Principal,
        conversation: &Name,
    ) -> Result<(), Refusal> {
        self.move_first(conversation);
        self.make_room_for(who);
        if !is_refused_by_low_disk(who) {
            return Ok(());
        }
        let Some(refusal) = self.shortage().await else {
            return Ok(());
        };
        self.metrics
            .take(berth_controllers::Measure::Refused(refusal.reason));
        Err(refusal)
    }

    /// Keeps the Runtime's `DiskSpace` condition, and the reserve.
    pub async fn watch_disks(self: Arc<Self>, period: Duration) {
        const CONDITION: &str = "DiskSpace";
        loop {
            keep_reserve(&self.layout);
            let (was_low, shortage) = (
                self.store.statuses.is_failing(CONDITION),
                self.shortage().await,
            );
            if let Some(refusal) = shortage.as_ref().filter(|_| !was_low) {
                self.store.history.record(Event::new(
                    Severity::Warning,
                    &Key::runtime(),
                    "DiskLow",
                    &refusal.message,
                ));
            }
            let enough = || {
                Condition::new(
                    CONDITION,
                    Truth::True,
                    "Enough",
                    "every disk is above minFreeDisk",
                )
            };
            self.store.statuses.set_condition(
                shortage.map_or_else(enough, |refusal| Condition::refused(CONDITION, &refusal)),
            );
            tokio::time::sleep(period).await;
        }
    }
}
