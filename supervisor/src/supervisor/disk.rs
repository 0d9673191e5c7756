//! What the supervisor knows and does about the disks. The daemon decides who is paused, for as long as it is there.

use std::thread;
use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

use super::tree::processes;
use crate::protocol::{Finish, Message, Stream};
use crate::{
    files::{self, Extent},
    protocol::{DiskBounds, Launch, Scratch},
};

const SCRATCH_FOLDERS: [&str; 2] = ["/tmp", "/var/tmp"];

#[derive(Default)]
pub struct Disks {
    pub bounds: Arc<Mutex<DiskBounds>>,
    /// What the processes that have been reaped had written.
    pub written_by_ended: u64,
    workspace: PathBuf,
    /// Each folder that runs write to, with its disk's free bytes and inodes when the daemon went away.
    when_left_alone: Vec<(PathBuf, u64, u64)>,
}

impl Disks {
    pub fn take_launch(&mut self, launch: &Launch) {
        *self.bounds.lock() = launch.disk;
        self.workspace.clone_from(&launch.directory);
    }

    /// Answers on a thread of its own, since the daemon may need the container frozen during a long walk.
    pub fn report_scratch(&self, stream: Stream) {
        let (stream, written_by_ended) = (Arc::new(stream), self.written_by_ended);
        let answer =
            move || stream.send(Message::Finish(Finish::Scratch(scratch(written_by_ended))));
        // The container may have reached its process limit.
        if thread::Builder::new().spawn(answer.clone()).is_err() {
            answer();
        }
    }

    /// Notes how full the disks are as the daemon goes away.
    pub fn note_departure(&mut self) {
        let home = std::env::home_dir().unwrap_or_default();
        self.when_left_alone.clear();
        for folder in [home, self.workspace.clone(), SCRATCH_FOLDERS[0].into()] {
            if let Ok(disk) = rustix::fs::statvfs(&folder) {
                self.when_left_alone
                    .push((folder, disk.f_bavail * disk.f_frsize, disk.f_favail));
            }
        }
    }

    /// Whether a disk is nearly full, and has lost a sixteenth of what it had left when the daemon went away.
    pub fn are_filling(&self) -> bool {
        let keep_free = self.bounds.lock().keep_free;
        let is_filling = |then: u64, now: u64, least: u64| now < least && now < then - then / 16;
        keep_free > 0
            && self.when_left_alone.iter().any(|(folder, bytes, files)| {
                rustix::fs::statvfs(folder).is_ok_and(|disk| {
                    is_filling(*bytes, disk.f_bavail * disk.f_frsize, keep_free)
                        || is_filling(*files, disk.f_favail, disk.f_files / 10)
                })
            })
    }
}

fn scratch(written_by_ended: u64) -> Scratch {
    let mut extent = Extent::default();
    for folder in SCRATCH_FOLDERS {
        extent.add(files::extent(Path::new(folder)));
    }
    let written_by = |pid| -> Option<u64> {
        let io = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
        io.lines()
            .find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok())
    };
    let written: u64 = processes()
        .filter(|pid| !pid.is_init())
        .filter_map(written_by)
        .sum();
    Scratch {
        extent,
        written: written + written_by_ended,
    }
}
