//! One conversation against the disk. Each disk here is an ext4 file system of the test's own.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::support::*;

on_both_engines!(
    an_endless_writer_is_paused_and_its_neighbour_goes_on,
    a_limit_pauses_runs_until_a_turn_cleans_up,
    a_writer_is_held_while_the_daemon_is_away,
);

const GIB: u64 = 1 << 30;
const FLOOD: &str = "dd if=/dev/zero bs=1M of=";

/// An install with the default `minFreeDisk`.
fn with_defaults(engine: &Engine) -> Berth<'_> {
    let berth = Berth::new(engine).with("--listen 127.0.0.1:0").started();
    berth.runtime(json!({"minFreeDisk": null}));
    berth
}

fn free(engine: &Engine) -> rustix::fs::StatVfs {
    rustix::fs::statvfs(&engine.dir).unwrap()
}

fn free_bytes(engine: &Engine) -> u64 {
    free(engine).f_bavail * free(engine).f_frsize
}

fn exec(bot: &Api, conversation: &str, script: &str) -> Value {
    let request = json!({"command": ["sh", "-c", script]});
    bot.post(&format!("conversations/{conversation}/exec"), request)
}

fn detach(bot: &Api, script: &str) -> String {
    let run = bot.post(
        "conversations/one/runs",
        json!({"command": ["sh", "-c", script]}),
    );
    format!("runs/{}", text(&run["metadata"]["name"]))
}

#[track_caller]
fn wait_until_paused(berth: &Berth, run: &str) -> String {
    eventually("the run is paused", || {
        let status = berth.status(run);
        assert!(status["exitCode"].is_null(), "{status}");
        status["paused"].is_string()
    });
    text(&berth.status(run)["paused"])
}

fn wait_until_ready(berth: &Berth, conversation: &str) {
    eventually("it is no longer paused", || {
        berth.condition(conversation, "Ready")["status"] == "True"
    });
}

/// Ends the neighbour's turns, also if the test fails.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn an_endless_writer_is_paused_and_its_neighbour_goes_on(engine: &Engine) {
    let engine = &engine.another(&["--disk", "1900M"]);
    let berth = with_defaults(engine);
    berth.declare("two", json!({"platform": "teams"}));
    let slack = berth.connector("slack", json!({"platforms": ["slack"]}));
    let teams = berth.connector("teams", json!({"platforms": ["teams"]}));
    let is_finished = AtomicBool::new(false);
    thread::scope(|scope| {
        let _finish = Finish(&is_finished);
        scope.spawn(|| {
            while !is_finished.load(Relaxed) {
                let script =
                    "for at in . ~ /tmp; do head -c 4096 /dev/zero > $at/$BERTH_RUN || exit; done";
                let turn = exec(&teams, "two", script);
                assert_eq!(turn["exitCode"], 0, "{turn}");
                sleep(0.05);
            }
        });
        let floods = [
            (format!("{FLOOD}$HOME/junk"), "space"),
            (format!("{FLOOD}junk"), "space"),
            (format!("{FLOOD}/tmp/junk"), "space"),
            (format!("{FLOOD}$BERTH_ARTIFACTS/junk"), "space"),
            (
                "exec > junk; rm junk; dd if=/dev/zero bs=1M".into(),
                "space",
            ),
            (
                "mkdir junk; cd junk; seq 999999999 | xargs touch".into(),
                "inodes",
            ),
        ];
        for (flood, lack) in floods {
            let run = detach(&slack, &flood);
            assert_contains!(wait_until_paused(&berth, &run), "DiskLimit", lack);
            println!(
                "{flood}: {} MiB, {} inodes left",
                free_bytes(engine) >> 20,
                free(engine).f_favail
            );
            assert!(
                free_bytes(engine) > GIB / 2 && free(engine).f_favail > 1000,
                "{flood}"
            );
            check_only_the_writer_is_named(&berth, &teams);
            slack.post(&format!("{run}/kill"), json!({}));
            let cleaned = exec(
                &slack,
                "one",
                "rm -rf junk ~/junk /tmp/junk /.berth/artifacts/*/junk",
            );
            assert_eq!(cleaned["exitCode"], 0, "{cleaned}");
            wait_until_ready(&berth, "one");
        }

        // A log keeps only its end, so it needs no pause.
        let run = detach(&slack, "head -c 1000000000 /dev/zero");
        berth.wait_for(&run, "Exited");
        let usage = items(&berth.api().get("storage/usage")["items"]);
        assert!(
            (64 << 20..80 << 20).contains(&usage[0]["logs"].as_u64().unwrap()),
            "{usage:?}"
        );
        slack.ok("DELETE", &run, None);

        let fallocate = berth.lend("fallocate", "one");
        let too_large =
            format!("{fallocate} -l 1000M junk; dd if=/dev/zero bs=1000M count=1 of=junk");
        let refused = text(&exec(&slack, "one", &too_large)["stderr"]);
        assert_eq!(refused.matches("No space left").count(), 2, "{refused}");
        let fits = exec(
            &slack,
            "one",
            &format!("{fallocate} -l 70M junk; du -m junk"),
        );
        assert_contains!(fits["stdout"], "70");
    });
}

fn check_only_the_writer_is_named(berth: &Berth, neighbour: &Api) {
    assert_eq!(berth.condition("one", "Ready")["reason"], "DiskLimit");
    assert_ne!(berth.status("two")["phase"], "Blocked");
    assert_contains!(
        berth.condition("runtimes/default", "DiskSpace")["message"],
        "disk: one\""
    );
    assert_contains!(berth.events(), "conversation/one DiskLimit");
    let metrics = String::from_utf8(berth.api().bytes("GET", "/metrics", None).1).unwrap();
    assert_contains!(metrics, "berth_disk_paused{conversation=\"one\"} 1");
    assert_contains!(berth.cli("doctor").outcome().stdout, "one is blocked");
    let seen = neighbour.get("events").to_string() + &neighbour.get("conversations").to_string();
    assert!(!seen.contains("DiskLimit"), "{seen}");
}

fn a_limit_pauses_runs_until_a_turn_cleans_up(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.runtime(json!({"maxConcurrentRuns": 1}));
    berth.cli("wake one").ok();
    let container = berth.container("one");
    berth.declare("one", json!({"limits": {"disk": "20m"}}));
    let script = "head -c 15m /dev/zero > ~/junk; head -c 15m /dev/zero > /tmp/junk
        while [ -e /tmp/junk ]; do echo >> ticks; sleep 0.05; done; echo finished";
    let name = berth.detach("one", script);
    let run = format!("runs/{name}");
    assert_contains!(wait_until_paused(&berth, &run), "limits.disk (20.00 MiB)");
    let is_still = "old=$(cat ticks | wc -l); sleep 0.5; [ $old = $(cat ticks | wc -l) ]";
    berth.sh("one", is_still).ok();

    berth.restart();
    wait_until_paused(&berth, &run);
    berth.sh("one", is_still).ok();
    berth.sh("one", "rm /tmp/junk").ok();
    assert_eq!(berth.cli(&format!("attach {name}")).ok(), "finished");
    assert_eq!(berth.container("one"), container);
    wait_until_ready(&berth, "one");
    assert!(berth.status("one")["diskUsed"].as_u64() > Some(15 << 20));
}

fn a_writer_is_held_while_the_daemon_is_away(engine: &Engine) {
    let engine = &engine.another(&["--disk", "1900M"]);
    let mut berth = with_defaults(engine);
    let run = berth.detach(
        "one",
        &format!("until [ -e go ]; do sleep 0.05; done; {FLOOD}junk"),
    );
    berth.wait_for(&format!("runs/{run}"), "Running");
    berth.sh("one", "true").ok();
    berth.crash();
    fs::write(berth.workspace("one").join("go"), "").unwrap();
    eventually("the disk is tight", || free_bytes(engine) < GIB + GIB / 4);
    sleep(3.0);
    assert!(free_bytes(engine) > GIB / 2);
    berth.serve();
    wait_until_paused(&berth, &format!("runs/{run}"));
    assert!(free_bytes(engine) > GIB / 2);
}

/// A FUSE mount whose server never answers, until this is dropped.
struct HangingMount(Job, std::path::PathBuf);

impl HangingMount {
    fn at(folder: std::path::PathBuf) -> Self {
        let script = "exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 test $0; echo ready; exec cat";
        let mut server = Job::spawn(Command::new("sh").args(["-ec", script]).arg(&folder));
        assert_eq!(server.line(), "ready");
        Self(server, folder)
    }
}

impl Drop for HangingMount {
    fn drop(&mut self) {
        self.0.child.kill().ok();
        Command::new("umount")
            .args(["--lazy", "--no-canonicalize"])
            .arg(&self.1)
            .outcome();
    }
}

#[test]
fn a_mount_that_hangs_holds_up_only_its_own_work() {
    let berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0")
        .started();
    let bot = berth.connector("bot", json!({"platforms": ["slack"]}));
    let remote = berth.shared("remote");
    berth.runtime(json!({"sharedFolders": [remote]}));
    berth.declare("stuck", json!({"workspace": remote}));
    berth.declare("two", json!({}));
    let _hanging = HangingMount::at(remote);
    let stuck = berth
        .sh("stuck -d", "true")
        .stdout(std::process::Stdio::null())
        .spawn();
    for conversation in ["one", "two"] {
        berth.api().get("health");
        assert_eq!(
            exec(&bot, conversation, "echo served")["stdout"],
            "served\n"
        );
    }
    assert_eq!(berth.status("stuck")["phase"], "Starting");
    stuck
        .and_then(|mut client| client.kill().and_then(|()| client.wait()))
        .unwrap();
}
