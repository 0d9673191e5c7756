//! Free space, and a reserve that lets an operator dig out of a full disk.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_client::api::Disk;
use berth_controllers::disk::tight_below;
use berth_host::{blocking, layout::Layout};
use berth_specs::{Name, Principal, Refusal};
use berth_specs::{Reason, human_size};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Storage;

const RESERVE: u64 = 32 << 20;
/// How long a look waits for one disk.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);
/// What a disk holds if Berth itself does not need it.
pub const SHARED: &str = "shared";

/// The disk that `path` lies on. It blocks.
fn disk_of(holds: &str, path: &Path) -> Option<Disk> {
    // A folder that is still to be made, or that is closed to us, lies on its parent's disk.
    let look = |path| fs::metadata(path).ok().zip(rustix::fs::statvfs(path).ok());
    let (found, space) = path.ancestors().find_map(look)?;
    Some(Disk {
        path: path.into(),
        holds: vec![holds.into()],
        size: space.f_blocks * space.f_frsize,
        free: space.f_bavail * space.f_frsize,
        inodes: space.f_files,
        free_inodes: space.f_favail,
        device: found.dev(),
    })
}

fn each_once(all: impl IntoIterator<Item = Disk>) -> Vec<Disk> {
    let mut disks: Vec<Disk> = Vec::new();
    for disk in all {
        match disks.iter_mut().find(|known| known.device == disk.device) {
            Some(known) => {
                known.holds.extend(disk.holds);
                known.holds.dedup();
            }
            None => disks.push(disk),
        }
    }
    disks
}

/// Each disk that one of `paths` lies on, once. It blocks.
pub fn disks<'a>(paths: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Vec<Disk> {
    each_once(
        paths
            .into_iter()
            .filter_map(|(holds, path)| disk_of(holds, path)),
    )
}

/// The folders that Berth writes to, with the engine's if it is on this host, and what each holds.
pub fn own_folders<'a>(
    layout: &'a Layout,
    engine: Option<&'a Path>,
) -> Vec<(&'static str, &'a Path)> {
    let mut folders: Vec<(_, &Path)> = vec![
        ("state", &*layout.state),
        ("database", &layout.database),
        ("workspaces", &layout.workspaces),
        ("homes", &layout.homes),
    ];
    folders.extend(engine.map(|path| ("engine", path)));
    folders
}

/// Looks at disks without ever waiting long, although a mount may hang.
#[derive(Default)]
pub struct Watcher {
    readings: Arc<Mutex<HashMap<(&'static str, PathBuf), Reading>>>,
}

#[derive(Default)]
struct Reading {
    disk: Option<Disk>,
    /// Whether a thread has been waiting for it for too long. No second one is sent.
    is_hanging: bool,
}

impl Watcher {
    /// A disk that does not answer is given as it last was.
    pub async fn look(&self, folders: Vec<(&'static str, PathBuf)>) -> Vec<Disk> {
        let readings = join_all(folders.into_iter().map(|folder| self.read(folder))).await;
        each_once(readings.into_iter().flatten())
    }

    async fn read(&self, folder: (&'static str, PathBuf)) -> Option<Disk> {
        if !self
            .readings
            .lock()
            .entry(folder.clone())
            .or_default()
            .is_hanging
        {
            let (readings, key) = (self.readings.clone(), folder.clone());
            let asked = tokio::task::spawn_blocking(move || {
                let disk = disk_of(key.0, &key.1);
                readings.lock().insert(
                    key,
                    Reading {
                        disk,
                        is_hanging: false,
                    },
                );
            });
            self.wait_for(asked, &folder).await;
        }
        self.readings.lock().get(&folder)?.disk.clone()
    }

    async fn wait_for(
        &self,
        mut asked: tokio::task::JoinHandle<()>,
        folder: &(&'static str, PathBuf),
    ) {
        if tokio::time::timeout(ANSWER_TIMEOUT, &mut asked)
            .await
            .is_ok()
        {
            return;
        }
        let (readings, folder) = (self.readings.clone(), folder.clone());
        let mark = move |is_hanging| {
            readings
                .lock()
                .entry(folder.clone())
                .or_default()
                .is_hanging = is_hanging
        };
        mark(true);
        tokio::spawn(async move {
            asked.await.ok();
            mark(false);
        });
    }
}

fn free(layout: &Layout) -> u64 {
    disk_of("", &layout.state).map_or(u64::MAX, |disk| disk.free)
}

/// Sets the reserve aside whenever it is missing, or on a small disk half of what is free. Never returns.
pub async fn keep_reserve(layout: &Layout, period: Duration) {
    loop {
        let layout = layout.clone();
        blocking(move || {
            let path = layout.state.join("reserve");
            let size = RESERVE.min(free(&layout) / 2);
            if !path.exists()
                && size > RESERVE / 4
                && let Ok(file) = fs::File::create(path)
            {
                rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size).ok();
            }
        })
        .await;
        tokio::time::sleep(period).await;
    }
}

/// Gives the reserve up if the disk is all but full. Starting a container or storing a purge needs a little.
pub fn make_room(layout: &Layout) {
    if free(layout) < RESERVE / 4 && fs::remove_file(layout.state.join("reserve")).is_ok() {
        tracing::warn!("the disk is full; gave up the reserve");
    }
}

impl Storage {
    /// How many bytes a copy has to leave free, so that no conversation is paused because of it.
    pub(super) fn keep_free(&self) -> u64 {
        tight_below(self.store.catalog().policy().min_free_disk.0)
    }

    /// Fails unless the disk of `path` can take `bytes` more. It blocks.
    pub(super) fn must_have_room(&self, path: &Path, bytes: u64) -> Result<(), Refusal> {
        let least = self.store.catalog().policy().min_free_disk.0;
        if bytes == 0
            || disk_of("", path).is_none_or(|disk| disk.free >= least.saturating_add(bytes))
        {
            return Ok(());
        }
        Err(Refusal::new(
            Reason::DiskLow,
            format!(
                "{} more would take the disk below minFreeDisk",
                human_size(bytes)
            ),
        ))
    }

    /// Only an operator gets the reserve.
    pub fn make_room_for(&self, who: &Principal) {
        if *who == Principal::Operator {
            make_room(&self.layout);
        }
    }

    /// Gets ready for new work, unless the planner refuses it. An operator's may be what frees the disk.
    pub async fn admit(
        self: &Arc<Self>,
        who: &Principal,
        conversation: &Name,
    ) -> Result<(), Refusal> {
        self.move_first(conversation);
        self.make_room_for(who);
        let finished = self.finish_first(conversation).await;
        self.make_way(conversation).await;
        if *who == Principal::Operator {
            return Ok(());
        }
        finished?;
        let checked = self.controller.check_disks(conversation).await;
        checked.inspect_err(|refusal| {
            self.metrics
                .take(berth_controllers::Measure::Refused(refusal.reason))
        })
    }
}
