//! What a container is, and what a run cannot do from inside one.

use std::{
    io::Write,
    os::unix::{fs::MetadataExt, net::UnixStream},
};

use crate::support::*;

on_every_engine!(
    a_container_is_hardened,
    conversations_see_nothing_of_each_other_or_of_berth,
    a_run_cannot_kill_or_trace_the_supervisor,
    the_process_limit_holds,
    memory_and_cpu_limits_hold_or_are_refused_by_name;
    host_only:
    nobody_can_pose_as_the_supervisor_or_flood_the_daemon,
    a_mount_under_the_closed_root_folder_is_reachable,
);

#[test]
fn podman_as_root_runs_hardened_containers_with_limits() {
    let engine = Engine::start(Kind::PodmanAsRoot);
    a_container_is_hardened(&engine);
    memory_and_cpu_limits_hold_or_are_refused_by_name(&engine);
    let berth = Berth::start(&engine);
    for command in [
        "run one -- true",
        "backup backup",
        "restore backup --yes",
        "run one -- touch /home/agent/new",
    ] {
        berth.cli(command).ok();
    }
}

fn a_container_is_hardened(engine: &Engine) {
    let berth = Berth::start(engine);
    let sh = |script| berth.sh("one", script).ok();
    assert_eq!(
        sh("id -un; id -u"),
        format!("agent\n{}", engine.container_user())
    );
    assert_contains!(
        sh("cat /proc/self/status"),
        "CapEff:\t0000000000000000",
        "CapBnd:\t0000000000000000",
        "NoNewPrivs:\t1",
        "Seccomp:\t2"
    );
    sh("[ $(ulimit -n) = 65536 ] || [ $(ulimit -n) = $(ulimit -Hn) -a $(ulimit -n) -lt 65536 ]");
    assert!(engine.is_cluster() || sh("ls /sys/class/net") == "lo");
    assert_contains!(sh("grep localhost /etc/hosts"), "127.0.0.1");
    assert_eq!(
        sh(
            "for path in /bin/x /etc/passwd /.berth/bin/x; do touch $path 2>/dev/null && echo $path; done; true"
        ),
        ""
    );
    assert_eq!(
        sh("date +%z"),
        std::process::Command::new("date")
            .arg("+%z")
            .env_remove("TZ")
            .ok()
    );

    let workspace = berth.path("Berth/slack/one").display().to_string();
    assert_eq!(
        sh("touch made ~/made /tmp/made $BERTH_ARTIFACTS/made; pwd; echo $BERTH_WORKSPACE $HOME"),
        format!("{workspace}\n{workspace} /home/agent")
    );
    assert_eq!(
        fs::metadata(berth.workspace("one").join("made"))
            .unwrap()
            .uid(),
        engine.container_user()
    );
    berth.cli("stop one").ok();
    sh("test -e /tmp/made");
}

fn conversations_see_nothing_of_each_other_or_of_berth(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare("two", json!({}));
    let other = Job::start(&berth, "two", "true");
    berth
        .sh(
            "two",
            "touch private ~/private /tmp/private $BERTH_ARTIFACTS/private",
        )
        .ok();
    // `find` fails at each folder that it may not read, so a file of its own shows that it has searched.
    let found = berth.sh("one", r"touch /tmp/own.sock; find / -path /proc -prune -o -path /sys -prune -o \( -name private -o -name 'berth.db*' -o -name '*.sock' \) -print 2>/dev/null; true").ok();
    assert_eq!(found, "/tmp/own.sock");
    assert_eq!(
        berth.cli("run one -- ps -o pid=").ok().lines().count(),
        2,
        "only the supervisor and ps"
    );
    other.finish();
}

fn a_run_cannot_kill_or_trace_the_supervisor(engine: &Engine) {
    let berth = Berth::start(engine);
    let bystander = Job::start(&berth, "one", "echo alive");
    berth
        .sh("one", "for signal in $(seq 1 64); do kill -$signal 1; done")
        .ok();
    for path in ["mem", "environ", "maps", "fd/0", "root/etc/passwd"] {
        assert_contains!(
            berth.sh("one", &format!("cat /proc/1/{path}")).fails(1),
            "Permission denied"
        );
    }
    let prlimit = berth.lend("prlimit", "one") + " --nofile=64:64 --pid";
    berth.sh("one", &format!("{prlimit} $$")).ok();
    assert_contains!(
        berth.sh("one", &format!("{prlimit} 1")).fails(1),
        "not permitted"
    );
    assert_eq!(bystander.finish(), "alive");
}

/// A run reaches nothing but the socket in its container's folder, so the test calls that as a run would.
fn nobody_can_pose_as_the_supervisor_or_flood_the_daemon(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.declare("two", json!({}));
    let victim = Job::start(&berth, "one", "echo alive");
    assert!(
        !berth.sh("one", "ls /.berth/link").ok().contains("ticket"),
        "the key is gone before the first run"
    );
    berth.sh("one", "touch /.berth/link/x").fails(1);
    let folder = fs::File::open(
        berth
            .state
            .join("containers")
            .join(text(&berth.status("one")["containers"][0]["name"])),
    )
    .unwrap();
    let socket = format!(
        "/proc/self/fd/{}/sock",
        std::os::fd::AsRawFd::as_raw_fd(&folder)
    );
    assert!(
        UnixStream::connect(&socket).is_err(),
        "nobody listens while the supervisor is connected"
    );

    // While the supervisor is held still, the socket is open to whoever else is in its container.
    let container = berth.container("one");
    engine.signal(&container, "STOP");
    berth.restart();
    let hello = br#"{"type":"Hello","runs":{}}"#;
    let posing = [
        &[b'0'; 64][..],
        &(hello.len() as u32).to_be_bytes(),
        &[0; 5],
        hello,
    ]
    .concat();
    let callers: Vec<UnixStream> = (0..600)
        .map(|index| {
            let mut caller = UnixStream::connect(&socket).unwrap();
            caller
                .write_all([&posing[..], &noise(4096), b"", b"\xff"][index % 4])
                .ok();
            caller
        })
        .collect();
    assert_eq!(berth.sh("two", "echo served").ok(), "served");
    assert_eq!(
        berth.status("one")["containers"][0]["state"],
        "Unknown",
        "no caller was taken for the supervisor"
    );
    assert!(
        fs::read_dir(format!("/proc/{}/fd", berth.pid()))
            .unwrap()
            .count()
            < 150
    );

    engine.signal(&container, "CONT");
    assert_eq!(victim.finish(), "alive");
    drop(callers);
}

fn the_process_limit_holds(engine: &Engine) {
    let berth = Berth::start(engine);
    let pids = berth.limit_processes("one", 32);
    assert_contains!(
        berth
            .sh(
                "one",
                &format!("for i in $(seq {pids}); do sleep 900 >/dev/null 2>&1 & done")
            )
            .fails(2),
        "can't fork"
    );
}

fn memory_and_cpu_limits_hold_or_are_refused_by_name(engine: &Engine) {
    let berth = Berth::start(engine);
    let read = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; true";
    for (limit, amount, in_kernel) in [("cpus", "500m", "50000"), ("memory", "64m", "67108864")] {
        berth.declare("one", json!({"limits": {limit: amount}}));
        // The test's rootless engine has no cgroup to enforce them with, and accepts them all the same.
        if engine.is_rootless() {
            assert_contains!(
                berth.sh("one", "touch ran").fails(125),
                "LimitUnenforceable",
                format!("limits.{limit}"),
                "unlimited"
            );
            assert!(!berth.workspace("one").join("ran").exists());
            berth.wait_until_down("one");
            assert_eq!(berth.status("one")["phase"], "Blocked");
        } else {
            assert_contains!(berth.sh("one", read).ok(), in_kernel);
        }
    }
    if !engine.is_rootless() {
        assert_contains!(
            berth.cli("run one -- tail /dev/zero").fails(137),
            "OutOfMemory"
        );
        assert_contains!(
            berth.sh("one", "tail /dev/zero; exit $?").fails(137),
            "OutOfMemory"
        );
        assert!(
            !berth
                .sh("one", "kill -9 $$")
                .fails(137)
                .contains("OutOfMemory")
        );
    }
    berth.declare("one", json!({}));
    berth.sh("one", "true").ok();
}

fn a_mount_under_the_closed_root_folder_is_reachable(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare(
        "one",
        json!({"mounts": [{"source": berth.shared("notes"), "target": "/root/notes"}]}),
    );
    berth
        .sh("one", "touch /root/notes/made && ! touch /root/other")
        .ok();
}
