//! What the daemon's account needs of the host.

use std::{fs, path::Path};

use berth_engines::finding::{Finding, fail, ok, warn};

fn column(line: &str, index: usize) -> String {
    line.split(':').nth(index).unwrap_or_default().to_owned()
}

fn account_name(root: &Path, uid: u32) -> String {
    let passwd = fs::read_to_string(root.join("etc/passwd")).unwrap_or_default();
    let name = passwd
        .lines()
        .find(|line| column(line, 2) == uid.to_string())
        .map(|line| column(line, 0));
    name.or_else(|| std::env::var("USER").ok())
        .unwrap_or_else(|| uid.to_string())
}

pub fn lingering(root: &Path, uid: u32) -> Finding {
    let name = &account_name(root, uid);
    match (
        root.join("run/systemd/system").exists(),
        root.join("var/lib/systemd/linger").join(name).exists(),
    ) {
        (false, _) => ok("lingering", "not needed without systemd"),
        (true, true) => ok("lingering", "on"),
        (true, false) => warn(
            "lingering",
            "the daemon, and rootless containers with their runs, end when this account logs out",
            format!("Run: sudo loginctl enable-linger {name}"),
        ),
    }
}

/// What rootless Podman needs of an account, on the system whose files lie under `root`.
pub fn of_account(root: &Path, uid: u32, wants_cgroups: bool) -> Vec<Finding> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let name = account_name(root, uid);
    let has_range = |file| {
        read(file)
            .lines()
            .any(|line| [name.clone(), uid.to_string()].contains(&column(line, 0)))
    };
    let is_off = |switch| read(switch).trim() == "0";
    let controllers = read(&format!(
        "sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service/cgroup.controllers"
    ));
    let lacking: Vec<&str> = ["cpu", "memory", "pids"]
        .into_iter()
        .filter(|wanted| !controllers.split_whitespace().any(|it| it == *wanted))
        .collect();
    let severity = if wants_cgroups { fail } else { warn };
    vec![
        if is_off("proc/sys/user/max_user_namespaces")
            || is_off("proc/sys/kernel/unprivileged_userns_clone")
        {
            fail(
                "user namespaces",
                "they are switched off",
                "Run: sudo sysctl user.max_user_namespaces=15000 kernel.unprivileged_userns_clone=1",
            )
        } else if !["usr/bin/newuidmap", "bin/newuidmap"]
            .iter()
            .any(|path| root.join(path).exists())
        {
            fail(
                "user namespaces",
                "newuidmap is missing",
                "Run: sudo apt-get install uidmap",
            )
        } else {
            ok("user namespaces", "available")
        },
        match has_range("etc/subuid") && has_range("etc/subgid") {
            true => ok("subuids", format!("{name} has a range")),
            false => fail(
                "subuids",
                format!("{name} has no range in /etc/subuid and /etc/subgid"),
                format!(
                    "Run: sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 {name} && podman system migrate"
                ),
            ),
        },
        lingering(root, uid),
        if !root.join("sys/fs/cgroup/cgroup.controllers").exists() {
            severity(
                "cgroups",
                "on cgroup v1, rootless Podman cannot limit memory or CPUs, so those limits refuse work"
                    .to_owned(),
                "Boot with systemd.unified_cgroup_hierarchy=1",
            )
        } else if lacking.is_empty() {
            ok("cgroups", "cpu, memory and pids are delegated")
        } else {
            let fix = "Put `[Service]` and `Delegate=cpu memory pids` in /etc/systemd/system/user@.service.d/delegate.conf, and reboot";
            severity(
                "cgroups",
                format!(
                    "not delegated: {}; such limits refuse work",
                    lacking.join(", ")
                ),
                fix,
            )
        },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use berth_engines::finding::Verdict;

    const DELEGATED: &str =
        "sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/cgroup.controllers";
    const HEALTHY: [(&str, &str); 8] = [
        (
            "etc/passwd",
            "root:x:0:0::/root:/bin/sh\nbot:x:1000:1000::/home/bot:/bin/sh\n",
        ),
        ("etc/subuid", "bot:100000:65536\n"),
        ("etc/subgid", "1000:100000:65536\n"),
        ("usr/bin/newuidmap", ""),
        ("run/systemd/system", ""),
        ("var/lib/systemd/linger/bot", ""),
        (
            "sys/fs/cgroup/cgroup.controllers",
            "cpuset cpu io memory pids\n",
        ),
        (DELEGATED, "cpu memory pids\n"),
    ];

    /// The findings that are not in order, on a healthy systemd host with one file changed or removed.
    fn faults(file: &str, content: Option<&str>) -> String {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in HEALTHY
            .into_iter()
            .filter(|(other, _)| *other != file)
            .chain(content.map(|it| (file, it)))
        {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), content).unwrap();
        }
        let faults = of_account(root.path(), 1000, false)
            .into_iter()
            .filter(|finding| finding.verdict != Verdict::Ok);
        faults
            .map(|it| {
                format!(
                    "{:?} {}: {}. {}",
                    it.verdict,
                    it.check,
                    it.message,
                    it.fix.unwrap()
                )
            })
            .collect()
    }

    #[test]
    fn each_fault_of_a_rootless_account_is_found_with_its_fix() {
        assert_eq!(faults("", None), "");
        let cases = [
            (
                "etc/subuid",
                Some("robot:100000:65536\n"),
                "usermod --add-subuids",
            ),
            ("usr/bin/newuidmap", None, "install uidmap"),
            ("proc/sys/user/max_user_namespaces", Some("0\n"), "sysctl"),
            ("var/lib/systemd/linger/bot", None, "enable-linger bot"),
            (
                DELEGATED,
                Some("cpuset memory pids\n"),
                "not delegated: cpu;",
            ),
            ("sys/fs/cgroup/cgroup.controllers", None, "cgroup v1"),
        ];
        for (file, content, expected) in cases {
            assert!(
                faults(file, content).contains(expected),
                "{file}: {}",
                faults(file, content)
            );
        }
    }
}
