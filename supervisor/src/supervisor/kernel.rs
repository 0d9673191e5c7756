//! Reads the container's limits from the kernel. Engines accept limits that they do not enforce.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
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
    let unified = groups
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .unwrap_or_default();
    Path::new(unified)
        .ancestors()
        .map(|group| top.join(group))
        .chain([top.join(controller)])
        .collect()
}

fn number(folder: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(folder.join(file))
        .ok()?
        .trim()
        .parse()
        .ok()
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
        folders(root, controller)
            .iter()
            .filter_map(|folder| read(folder))
            .min()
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
    setrlimit(
        Resource::Nproc,
        Rlimit {
            current: Some(most),
            maximum: Some(most),
        },
    )
    .ok();
}

/// Sets the limit on open files, as far as the engine allows. Engines leave it at anything from 1,024 to a
/// billion, at which a program that closes every descriptor takes minutes.
pub fn allow_files(wanted: u64) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = Some(wanted.min(maximum.unwrap_or(wanted)));
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).ok();
}

/// The file of the innermost group that counts the processes killed for lack of memory.
fn kill_counter(root: &Path) -> Option<PathBuf> {
    let files =
        |folder: PathBuf| ["memory.events", "memory.oom_control"].map(|file| folder.join(file));
    folders(root, "memory")
        .into_iter()
        .flat_map(files)
        .find(|file| file.exists())
}

fn kills_in(counter: &Path) -> Option<u64> {
    fs::read_to_string(counter)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// A count that rises when the kernel kills a process for lack of memory. Where the container has no group of
/// its own, it is the whole host's.
pub fn out_of_memory_kills() -> u64 {
    static COUNTER: LazyLock<PathBuf> = LazyLock::new(|| {
        let root = Path::new("/");
        // On cgroup v1, only a group's own kills count in it, and the top group has the release agent.
        let is_ours = |file: &PathBuf| !file.with_file_name("release_agent").exists();
        kill_counter(root)
            .filter(is_ours)
            .unwrap_or_else(|| root.join("proc/vmstat"))
    });
    kills_in(&COUNTER).unwrap_or_default()
}

/// The memory that this container shares with the others: the host's, or that of a group above it if one shows.
pub fn shared_memory_ceiling() -> u64 {
    static CEILING: LazyLock<u64> = LazyLock::new(|| {
        let host = rustix::system::sysinfo();
        let host = host.totalram * u64::from(host.mem_unit);
        group_ceiling(Path::new("/"))
            .map_or(host, |group| group.min(host))
            .max(1)
    });
    *CEILING
}

fn group_ceiling(root: &Path) -> Option<u64> {
    let top = root.join("sys/fs/cgroup/memory");
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let own = top.join(
        groups
            .lines()
            .find_map(|line| Some(line.split_once(":memory:/")?.1))?,
    );
    let folder = if own.exists() { own } else { top };
    let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
    stat.lines().find_map(|line| {
        line.strip_prefix("hierarchical_memory_limit ")?
            .parse()
            .ok()
    })
}

/// The supervisor's `oom_score_adj`, which Kubernetes sets high.
pub fn own_oom_adjustment() -> u64 {
    static OWN: LazyLock<u64> =
        LazyLock::new(|| number(Path::new("/proc/self"), "oom_score_adj").unwrap_or(0));
    *OWN
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lay_out(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in files {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
        }
        root
    }

    fn read(files: &[(&str, &str)]) -> (Option<u64>, Option<u64>, Option<u64>) {
        let limits = limits(lay_out(files).path());
        (limits.memory, limits.milli_cpus, limits.pids)
    }

    /// As recorded under systemd 257, alike on Docker 26 and on rootless Podman 5.4 with crun.
    #[test]
    fn cgroup_v2_with_a_namespace_of_its_own() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "67108864\n"),
            ("sys/fs/cgroup/cpu.max", "50000 100000\n"),
            ("sys/fs/cgroup/pids.max", "64\n"),
            (
                "sys/fs/cgroup/memory.events",
                "low 0\nhigh 0\nmax 184\noom 6\noom_kill 2\noom_group_kill 0\n",
            ),
        ];
        assert_eq!(read(&files), (Some(64 << 20), Some(500), Some(64)));
        assert_eq!(
            kills_in(&kill_counter(lay_out(&files).path()).unwrap()),
            Some(2)
        );
    }

    #[test]
    fn cgroup_v2_in_the_hosts_namespace_takes_the_tightest_ancestor() {
        let files = [
            (
                "proc/self/cgroup",
                "0::/user.slice/libpod-1.scope/container\n",
            ),
            ("sys/fs/cgroup/user.slice/pids.max", "9000\n"),
            ("sys/fs/cgroup/user.slice/libpod-1.scope/pids.max", "1024\n"),
            (
                "sys/fs/cgroup/user.slice/libpod-1.scope/container/pids.max",
                "max\n",
            ),
            (
                "sys/fs/cgroup/user.slice/libpod-1.scope/container/memory.max",
                "max\n",
            ),
            (
                "sys/fs/cgroup/user.slice/libpod-1.scope/container/cpu.max",
                "max 100000\n",
            ),
        ];
        assert_eq!(read(&files), (None, None, Some(1024)));
    }

    #[test]
    fn cgroup_v2_without_limits_or_without_controllers() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
            ("sys/fs/cgroup/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/pids.max", "max\n"),
        ];
        assert_eq!([read(&files), read(&files[..1])], [(None, None, None); 2]);
    }

    #[test]
    fn cgroup_v2_limits_may_each_come_from_another_ancestor_and_never_from_a_sibling() {
        let files = [
            ("proc/self/cgroup", "0::/a.slice/b.slice/docker-1.scope\n"),
            ("sys/fs/cgroup/a.slice/memory.max", "33554432\n"),
            ("sys/fs/cgroup/a.slice/b.slice/cpu.max", "200000 400000\n"),
            (
                "sys/fs/cgroup/a.slice/b.slice/docker-1.scope/memory.max",
                "67108864\n",
            ),
            (
                "sys/fs/cgroup/a.slice/b.slice/docker-1.scope/cpu.max",
                "150000 100000\n",
            ),
            (
                "sys/fs/cgroup/a.slice/b.slice/docker-2.scope/pids.max",
                "16\n",
            ),
        ];
        assert_eq!(read(&files), (Some(32 << 20), Some(500), None));
    }

    #[test]
    fn kills_are_counted_in_the_containers_own_group() {
        let kills = |files: &[_]| kills_in(&kill_counter(lay_out(files).path())?);
        let v2 = [
            ("proc/self/cgroup", "0::/system.slice/docker-1.scope\n"),
            (
                "sys/fs/cgroup/system.slice/memory.events",
                "oom 9\noom_kill 9\n",
            ),
            (
                "sys/fs/cgroup/system.slice/docker-1.scope/memory.events",
                "oom 3\noom_kill 2\noom_group_kill 0\n",
            ),
        ];
        let v1 = [(
            "sys/fs/cgroup/memory/memory.oom_control",
            "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n",
        )];
        assert_eq!(
            [kills(&v2), kills(&v1), kills(&[])],
            [Some(2), Some(1), None]
        );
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
