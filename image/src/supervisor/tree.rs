//! Finds all the processes of one run.
//!
//! A process can leave its group and its session, and an orphan loses its parent. It keeps its resource
//! limits, though, so each run is marked with a number of its own in `RLIMIT_LOCKS`, a limit that Linux
//! has not enforced since 2.4.25.

use std::{fs, io};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use crate::protocol::Census;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree(u64);

impl Tree {
    pub fn new() -> Self {
        Self(fastrand::u64(1 << 40..1 << 62))
    }

    /// Makes the calling process the root of this tree. Safe between `fork` and `exec`.
    pub fn enter(self) -> io::Result<()> {
        Ok(setrlimit(Resource::Locks, Rlimit { current: Some(self.0), maximum: Some(self.0) })?)
    }

    /// Signals every process in the tree, and says whether there was one.
    pub fn signal(self, signal: Option<Signal>) -> bool {
        let members: Vec<Pid> =
            processes().filter(|&pid| tree_of(pid) == Some(self) && threads(pid).is_some()).collect();
        for (&pid, signal) in members.iter().zip(std::iter::repeat(signal).map_while(|signal| signal)) {
            kill_process(pid, signal).ok();
        }
        !members.is_empty()
    }
}

/// Counts the processes that are in none of the `live` trees.
pub fn census(live: &[Tree]) -> Census {
    let leftovers = processes().filter(|&pid| tree_of(pid).is_some_and(|tree| !live.contains(&tree)));
    leftovers.filter_map(threads).fold(Census::default(), |census, threads| Census {
        leftovers: census.leftovers + 1,
        leftover_tasks: census.leftover_tasks + threads,
    })
}

/// Whether a process bears a run's mark, which it can change but not shed, or has gone and cannot be asked.
pub fn may_be_a_run(pid: i32) -> bool {
    Pid::from_raw(pid).is_none_or(|pid| tree_of(pid).is_some() || threads(pid).is_none())
}

fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn tree_of(pid: Pid) -> Option<Tree> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let locks = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
    locks.split_whitespace().nth(1)?.parse().ok().map(Tree)
}

/// How many threads a process has; `None` if it has ended.
fn threads(pid: Pid) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next()?);
    let mut fields = after_name.split_whitespace();
    let (state, threads) = (fields.next()?, fields.nth(16)?.parse().ok()?);
    (state != "Z" || threads > 1).then_some(threads)
}
