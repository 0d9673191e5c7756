//! Reads the container's limits from the kernel. Engines accept limits that they do not enforce.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::protocol::KernelLimits;

/// Every folder under `root` that may hold a limit for `controller`, on cgroup v1 or v2.
///
/// With its own cgroup namespace, or on v1, a container sees its own group at the top of the mount.
/// Otherwise the group lies at the path that `/proc/self/cgroup` gives.
fn folders(root: &Path, controller: &str) -> Vec<PathBuf> {
    let top = root.join("sys/fs/cgroup");
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let unified = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Path::new(unified).ancestors().map(|group| top.join(group)).chain([top.join(controller)]).collect()
}

fn number(folder: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

fn milli_cpus(folder: &Path) -> Option<u64> {
    let (quota, period): (u64, u64) = match fs::read_to_string(folder.join("cpu.max")) {
        Ok(both) => both
            .trim()
            .split_once(' ')
            .and_then(|(quota, period)| quota.parse().ok().zip(period.parse().ok())),
        Err(_) => number(folder, "cpu.cfs_quota_us").zip(number(folder, "cpu.cfs_period_us")),
    }?;
    quota.checked_mul(1000)?.checked_div(period)
}

/// The tightest limits on this process, as the files under `root` give them.
pub fn limits(root: &Path) -> KernelLimits {
    let tightest = |controller, read: fn(&Path) -> Option<u64>| {
        folders(root, controller).iter().filter_map(|folder| read(folder)).min()
    };
    KernelLimits {
        memory: tightest("memory", |folder| {
            number(folder, "memory.max").or(number(folder, "memory.limit_in_bytes"))
        }),
        milli_cpus: tightest("cpu", milli_cpus),
        pids: tightest("pids", |folder| number(folder, "pids.max")),
        nproc: getrlimit(Resource::Nproc).maximum,
    }
}

/// Lowers `RLIMIT_NPROC` for good, since rootless Podman's API drops ulimits. [`limits`] shows if it held.
pub fn limit_processes(most: u64) {
    setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) }).ok();
}

/// Raises the limit on open files, which containerd 2 leaves at 1,024, as far as the engine allows.
pub fn allow_files(wanted: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|current| current.max(wanted.min(maximum.unwrap_or(wanted))));
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).ok();
}

/// How many processes the kernel has killed in this container for lack of memory.
pub fn out_of_memory_kills(root: &Path) -> u64 {
    let read = |folder: &PathBuf| {
        let events = ["memory.events", "memory.oom_control"]
            .iter()
            .find_map(|file| fs::read_to_string(folder.join(file)).ok())?;
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    folders(root, "memory").iter().find_map(read).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &str)]) -> (Option<u64>, Option<u64>, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in files {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
        }
        let limits = limits(root.path());
        (limits.memory, limits.milli_cpus, limits.pids)
    }

    #[test]
    fn cgroup_v2_with_a_namespace_of_its_own() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "67108864\n"),
            ("sys/fs/cgroup/cpu.max", "150000 100000\n"),
            ("sys/fs/cgroup/pids.max", "1024\n"),
        ];
        assert_eq!(read(&files), (Some(64 << 20), Some(1500), Some(1024)));
    }

    #[test]
    fn cgroup_v2_in_the_hosts_namespace_takes_the_tightest_ancestor() {
        let files = [
            ("proc/self/cgroup", "0::/user.slice/libpod-1.scope/container\n"),
            ("sys/fs/cgroup/user.slice/pids.max", "9000\n"),
            ("sys/fs/cgroup/user.slice/libpod-1.scope/pids.max", "1024\n"),
            ("sys/fs/cgroup/user.slice/libpod-1.scope/container/pids.max", "max\n"),
            ("sys/fs/cgroup/user.slice/libpod-1.scope/container/memory.max", "max\n"),
            ("sys/fs/cgroup/user.slice/libpod-1.scope/container/cpu.max", "max 100000\n"),
        ];
        assert_eq!(read(&files), (None, None, Some(1024)));
    }

    /// The kubelet limits the Pod's group, which lies above what a container sees.
    #[test]
    fn cgroup_v2_in_a_pod_shows_only_systemds_default_for_tasks() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "44040192\n"),
            ("sys/fs/cgroup/cpu.max", "124000 100000\n"),
            ("sys/fs/cgroup/pids.max", "9830\n"),
        ];
        assert_eq!(read(&files), (Some(42 << 20), Some(1240), Some(9830)));
    }

    #[test]
    fn cgroup_v1_without_a_cpu_quota() {
        let files = [
            ("proc/self/cgroup", "4:memory:/docker/abc\n0::/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "67108864\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
        ];
        assert_eq!(read(&files), (Some(64 << 20), None, None));
    }
}
