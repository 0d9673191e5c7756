//! Counts what each run uses, and steers the kernel's out-of-memory killer.
//!
//! The kernel kills the process with the highest score: its memory, plus its `oom_score_adj` in thousandths of all
//! memory. Runs start at 500, so they go before the daemon and the engine. On top of that, a container's processes
//! get the memory of all but its largest, which so scores as if it were the whole container.

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    kernel,
    tree::{self, Tree},
};
use crate::protocol::Used;

/// The least time between two samples. A container with many processes is sampled less often.
const PERIOD: Duration = Duration::from_millis(100);
const BASE_ADJUSTMENT: u64 = 500;

/// One run's counts.
pub struct Tally {
    pub tree: Tree,
    used: Mutex<Used>,
    /// Whether the kernel has killed one of its processes for lack of memory.
    lost_a_process: AtomicBool,
}

impl Tally {
    pub fn used(&self) -> Used {
        *self.used.lock()
    }

    /// Takes in one view of the run. None sees all of it: a sample misses what is short, and the first process
    /// knows only of the children that it has waited for.
    pub fn observe(&self, cpu: Duration, memory: u64) {
        let mut used = self.used.lock();
        used.cpu = used.cpu.max(cpu);
        used.peak_memory = used.peak_memory.max(memory);
    }

    pub fn has_lost_a_process(&self) -> bool {
        self.lost_a_process.load(Relaxed)
    }
}

#[derive(Default)]
pub struct Meter {
    runs: Mutex<Vec<Weak<Tally>>>,
    launched: Notify,
    proxy_bytes: AtomicU64,
    /// The kernel's count of its kills at the last sample, and the largest process then.
    last_sample: Mutex<Option<(u64, Pid, Option<Tree>)>>,
    /// What is added to each process's `oom_score_adj` for the rest of the container.
    surcharge: AtomicU64,
}

impl Meter {
    /// The tally for a new run, which counts for as long as it is held.
    pub fn open(&self) -> Arc<Tally> {
        let tally = Arc::new(Tally {
            tree: Tree::new(),
            used: Mutex::default(),
            lost_a_process: false.into(),
        });
        let mut runs = self.runs.lock();
        runs.retain(|run| run.strong_count() > 0);
        runs.push(Arc::downgrade(&tally));
        self.launched.notify_one();
        tally
    }

    pub fn runs(&self) -> Vec<Arc<Tally>> {
        self.runs.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn proxy_bytes(&self) -> u64 {
        self.proxy_bytes.load(Relaxed)
    }

    pub fn count_proxy_bytes(&self, run: Option<&Tally>, bytes: usize) {
        self.proxy_bytes.fetch_add(bytes as u64, Relaxed);
        if let Some(run) = run {
            run.used.lock().proxy_bytes += bytes as u64;
        }
    }

    /// Has the kernel kill `pid` and its children before the supervisor, the daemon or the engine.
    pub fn expose_to_oom_killer(&self, pid: Pid) {
        let adjustment = BASE_ADJUSTMENT + self.surcharge.load(Relaxed);
        let adjustment = adjustment.max(kernel::own_oom_adjustment()).min(1000);
        fs::write(format!("/proc/{pid}/oom_score_adj"), adjustment.to_string()).ok();
    }

    /// Samples the container for as long as it has processes. Only for its PID 1.
    pub async fn keep_sampling(self: Arc<Self>) {
        loop {
            self.launched.notified().await;
            let mut rest = PERIOD;
            loop {
                sleep(rest).await;
                let began = Instant::now();
                if !self.sample() {
                    break;
                }
                rest = PERIOD.max(20 * began.elapsed());
            }
        }
    }

    /// Says whether there was any process.
    fn sample(&self) -> bool {
        self.blame_a_kill();
        let mut by_tree = HashMap::<Option<Tree>, (Duration, u64)>::new();
        let mut sizes = Vec::new();
        for pid in tree::processes().filter(|pid| !pid.is_init()) {
            let (memory, tree) = (tree::own_memory(pid), tree::tree_of(pid));
            let sums = by_tree.entry(tree).or_default();
            *sums = (sums.0 + tree::cpu_time(pid), sums.1 + memory);
            sizes.push((memory, pid, tree));
        }
        for run in self.runs() {
            if let Some(&(cpu, memory)) = by_tree.get(&Some(run.tree)) {
                run.observe(cpu, memory);
            }
        }
        let Some(&(most, largest, tree)) = sizes.iter().max_by_key(|(memory, ..)| *memory) else {
            self.surcharge.store(0, Relaxed);
            *self.last_sample.lock() = None;
            return false;
        };
        *self.last_sample.lock() = Some((kernel::out_of_memory_kills(), largest, tree));
        let total: u64 = sizes.iter().map(|(memory, ..)| memory).sum();
        self.surcharge.store(
            (total - most) * 1000 / kernel::shared_memory_ceiling(),
            Relaxed,
        );
        for (_, pid, _) in sizes {
            self.expose_to_oom_killer(pid);
        }
        true
    }

    /// If the kernel has killed since the last sample, and the largest process has gone, that was its victim.
    pub fn blame_a_kill(&self) {
        let Some((kills, largest, tree)) = *self.last_sample.lock() else {
            return;
        };
        if tree::own_memory(largest) == 0 && kernel::out_of_memory_kills() > kills {
            for run in self.runs().iter().filter(|run| Some(run.tree) == tree) {
                run.lost_a_process.store(true, Relaxed);
            }
        }
    }
}
