//! Finds all the processes of one run.
//!
//! A process can leave its group and its session, and an orphan loses its parent. It keeps its resource
//! limits, though, so each run is marked with a number of its own in `RLIMIT_LOCKS`, a limit that Linux
//! has not enforced since 2.4.25.

use std::{fs, io, path::Path, time::Duration};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use crate::protocol::{Census, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tree(u64);

impl Tree {
    pub fn new() -> Self {
        Self(fastrand::u64(1 << 40..1 << 62))
    }

    /// Makes the calling process the root of this tree. Safe between `fork` and `exec`.
    pub fn enter(self) -> io::Result<()> {
        Ok(setrlimit(
            Resource::Locks,
            Rlimit {
                current: Some(self.0),
                maximum: Some(self.0),
            },
        )?)
    }

    /// Signals every process in the tree, and says whether there was one.
    pub fn signal(self, signal: Option<Signal>) -> bool {
        let members: Vec<Pid> = processes()
            .filter(|&pid| tree_of(pid) == Some(self) && threads(pid).is_some())
            .collect();
        if let Some(signal) = signal {
            for &pid in members.iter() {
                kill_process(pid, signal).ok();
            }
        }
        !members.is_empty()
    }
}

/// Counts the processes that are in none of the `live` trees.
pub fn census(live: &[Tree]) -> Census {
    let leftovers =
        processes().filter(|&pid| tree_of(pid).is_some_and(|tree| !live.contains(&tree)));
    leftovers
        .filter_map(threads)
        .fold(Census::default(), |census, threads| Census {
            leftovers: census.leftovers + 1,
            leftover_tasks: census.leftover_tasks + threads,
            ..census
        })
}

/// Whether a process bears a run's mark, which it can change but not shed, or has gone and cannot be asked.
pub fn may_be_a_run(pid: i32) -> bool {
    Pid::from_raw(pid).is_none_or(|pid| tree_of(pid).is_some() || threads(pid).is_none())
}

pub fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

pub fn tree_of(pid: Pid) -> Option<Tree> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let locks = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max file locks"))?;
    locks.split_whitespace().nth(1)?.parse().ok().map(Tree)
}

/// The fields of `/proc/PID/stat` from the third on, which is the first after the name.
fn stat(pid: Pid) -> Option<Vec<String>> {
    stat_at(Path::new(&format!("/proc/{pid}")))
}

fn stat_at(folder: &Path) -> Option<Vec<String>> {
    let stat = fs::read(folder.join("stat")).ok()?;
    let after_name = String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next()?);
    Some(after_name.split_whitespace().map(str::to_owned).collect())
}

/// How many threads a process has; `None` if it has ended.
fn threads(pid: Pid) -> Option<u32> {
    let stat = stat(pid)?;
    stat.get(17)?
        .parse()
        .ok()
        .filter(|threads| stat[0] != "Z" || *threads > 1)
}

/// In ticks since the host started.
pub fn start_time(pid: Pid) -> Option<u64> {
    stat(pid)?.get(19)?.parse().ok()
}

/// Whether none of a process's threads can do anything.
pub fn has_stopped(pid: Pid) -> bool {
    let is_stopped = |stat: Vec<String>| {
        stat.first()
            .is_none_or(|state| "TtZX".contains(state.as_str()))
    };
    let mut threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads.all(|thread| {
        stat_at(&thread.path()).is_none_or(is_stopped) || waits_for_its_child(&thread.path())
    })
}

/// A thread in `vfork` cannot stop before its child has gone on, and does nothing until then either.
fn waits_for_its_child(thread: &Path) -> bool {
    fs::read_to_string(thread.join("wchan"))
        .is_ok_and(|place| place.contains("vfork") || place == "kernel_clone")
}

/// A process's own time and that of its reaped children.
pub fn cpu_time(pid: Pid) -> Duration {
    let stat = stat(pid).unwrap_or_default();
    let hundredths = stat
        .iter()
        .skip(11)
        .take(4)
        .filter_map(|it| it.parse::<u64>().ok());
    Duration::from_millis(10 * hundredths.sum::<u64>())
}

/// The bytes of a process's memory that no file backs.
pub fn own_memory(pid: Pid) -> u64 {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
    let pages: Vec<u64> = statm
        .split_whitespace()
        .filter_map(|it| it.parse().ok())
        .collect();
    match pages[..] {
        [_, resident, shared, ..] => {
            resident.saturating_sub(shared) * rustix::param::page_size() as u64
        }
        _ => 0,
    }
}

pub fn usage(proxy_bytes: u64) -> Usage {
    let kibibytes = |pid| {
        let memory = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        memory.lines().find_map(|line| {
            line.strip_prefix("Pss:")?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        })
    };
    Usage {
        proxy_bytes,
        cpu: processes().map(cpu_time).sum(),
        memory: processes().filter_map(kibibytes).sum::<u64>() << 10,
        tasks: processes().filter_map(threads).sum(),
        is_alone: processes().all(Pid::is_init),
    }
}
