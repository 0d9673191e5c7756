//! Stops every process in the container while its files are copied, or for lack of disk.
//! Rootless Podman cannot pause a container,
//! so this uses signals.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use super::tree::{has_stopped, processes, start_time};

/// How long processes get to stop. One that waits for a disk takes the signal only afterwards.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

static IS_FROZEN: AtomicBool = AtomicBool::new(false);

pub fn is_frozen() -> bool {
    IS_FROZEN.load(Relaxed)
}

/// The processes that were stopped, oldest first. Dropping this lets them go on. Those that someone else had
/// stopped are not among them, and stay as they were.
pub struct Frozen(Vec<Pid>);

impl Frozen {
    /// Only for a container's PID 1. A parent is stopped before its children and goes on after them, so that
    /// no shell sees its job stop.
    pub fn new() -> Self {
        IS_FROZEN.store(true, Relaxed);
        let deadline = Instant::now() + STOP_TIMEOUT;
        let mut stopped = Vec::new();
        loop {
            let mut going: Vec<Pid> = processes()
                .filter(|pid| !pid.is_init() && !has_stopped(*pid))
                .collect();
            if going.is_empty() || Instant::now() > deadline {
                return Self(stopped);
            }
            going.sort_by_cached_key(|pid| (start_time(*pid), pid.as_raw_pid()));
            for pid in going {
                if kill_process(pid, Signal::STOP).is_ok() && !stopped.contains(&pid) {
                    stopped.push(pid);
                }
            }
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}

/// The processes that are stopped for lack of disk, until this is dropped.
#[derive(Default)]
pub struct Paused(Vec<Pid>);

impl Paused {
    /// Keeps stopped what `frozen` has stopped.
    pub fn take_over(&mut self, frozen: &mut Frozen) {
        self.0.append(&mut frozen.0);
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        continue_all(&self.0);
    }
}

fn continue_all(oldest_first: &[Pid]) {
    for pid in oldest_first.iter().rev() {
        kill_process(*pid, Signal::CONT).ok();
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        continue_all(&self.0);
        IS_FROZEN.store(false, Relaxed);
    }
}
