//! `berth doctor`, `berth health`, metrics, and the systemd unit.

use std::{os::unix::net::UnixDatagram, process::Command};

use crate::support::*;

on_every_engine!(
    health_shows_use_against_limits;
    host_only:
    doctor_finds_faults_and_gives_their_fixes,
);

fn doctor_finds_faults_and_gives_their_fixes(engine: &Engine) {
    let mut berth = Berth::start(engine);
    assert_eq!(
        Command::new("stat")
            .arg("--format=%a")
            .arg(&berth.state)
            .ok(),
        "700"
    );
    let healthy = berth.cli("doctor").ok();
    assert_contains!(
        healthy,
        "is current",
        "storage driver",
        "free for",
        if engine.is_rootless() {
            "subuids"
        } else {
            "runs as root"
        }
    );

    berth
        .command("install")
        .args(["-D", "/dev/null", ".config/systemd/user/berth.service"])
        .ok();
    assert_contains!(berth.cli("doctor").ok(), "lingering");

    berth.runtime(json!({"minFreeDisk": "4000t", "defaults": {"image": null}}));
    berth.shut_down();
    Command::new("chmod").arg("755").arg(&berth.state).ok();
    let faulty = berth.cli("doctor").outcome();
    assert_eq!(faulty.code, 1);
    assert_contains!(
        faulty.stdout,
        "berth serve",
        "berth image build",
        "chmod go=",
        "below minFreeDisk"
    );
    assert_contains!(
        berth
            .cli("doctor")
            .env("CONTAINER_HOST", "unix:///nonexistent")
            .outcome()
            .stdout,
        "unreachable"
    );
}

fn health_shows_use_against_limits(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"maxRunning": 1}));
    berth.declare("two", json!({}));
    berth.detach(
        "one",
        "large=$(head -c 20m /dev/zero | tr '\\0' x); : > filled; while :; do :; done",
    );
    let queued = berth.detach("two", "true");
    eventually("the shell holds its memory and has no child left", || {
        berth.workspace("one").join("filled").exists()
    });
    eventually("its use shows", || {
        let container = berth.api().get("health")["containers"][0].take();
        container["memory"].as_u64() > Some(20 << 20)
            && container["cpus"].as_f64() > Some(0.01)
            // The shell, and the supervisor with up to three threads.
&& (2..=4).contains(&container["pids"].as_u64().unwrap_or(0))
    });
    assert_contains!(
        berth.cli("health").ok(),
        "CPU:",
        "Memory:",
        "Disk:",
        "1 of 1",
        format!("1 waiting: run/{queued}"),
        " of 1024"
    );
}

#[test]
fn metrics_count_what_happened_and_promtool_accepts_them_and_the_alerts() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    berth.runtime(json!({"maxRunning": 1}));
    berth.declare("two", json!({}));
    berth.declare("three", json!({"image": "berth-test/missing"}));
    for name in ["one", "two", "three"] {
        berth.sh(name, "true").outcome();
    }
    berth
        .cli("backup --repo repo")
        .env("RESTIC_PASSWORD", "word")
        .ok();
    let metrics = berth.api().curl("GET", "/metrics").ok() + "\n";
    let counts = [
        "evictions_total 1",
        "wake_seconds_count 2",
        r#"refusals_total{reason="ImageMissing"} 1"#,
        r#"queue_wait_seconds_count{priority="Interactive"} 2"#,
        "slots_used 1",
    ];
    for count in &counts {
        assert_contains!(metrics, format!("\nberth_{count}\n"));
    }
    assert!(!metrics.contains("three"), "no label names a conversation");

    fs::write(berth.path("metrics"), &metrics).unwrap();
    Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(fs::File::open(berth.path("metrics")).unwrap())
        .ok();
    let alerts = repository().join("examples/prometheus/alerts.yaml");
    Command::new("promtool")
        .args(["check", "rules"])
        .arg(&alerts)
        .ok();
    for name in fs::read_to_string(alerts)
        .unwrap()
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("berth_"))
    {
        assert_contains!(metrics, format!("\n{name}"));
    }
}

#[test]
fn readiness_follows_the_engine_and_systemd_is_told_once_the_socket_is_there() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker));
    let (relay, systemd) = (
        relay::Relay::before(&mut berth),
        UnixDatagram::bind(berth.path("notify")).unwrap(),
    );
    berth
        .env
        .push(("NOTIFY_SOCKET", berth.path("notify").into()));
    berth.serve();
    let mut said = [0; 64];
    let size = systemd.recv(&mut said).unwrap();
    assert_eq!(&said[..size], b"READY=1\n");
    let codes = || ["/livez", "/readyz"].map(|route| berth.api().send("GET", route, None).0);
    assert_eq!(codes(), [200, 503]);
    relay.open();
    eventually("it is ready", || codes() == [200, 200]);

    // What the unit relies on: with only the daemon stopped, and started by the unit's command, work goes on.
    let unit = fs::read_to_string(repository().join("examples/systemd/berth.service")).unwrap();
    assert_contains!(unit, "\nType=notify\n", "\nKillMode=process\n");
    let mut berth = {
        berth.shut_down();
        berth.started()
    };
    let job = Job::start(&berth, "one", "echo finished");
    berth.shut_down();
    let command = unit
        .lines()
        .find_map(|line| line.split_once("/berth serve "))
        .unwrap()
        .1
        .replace("%h/", "");
    let mut berth = berth.with(&command);
    berth.serve();
    assert_eq!(job.finish(), "finished");
}
