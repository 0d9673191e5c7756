//! Containers that are changed from outside, or go wrong by themselves.

use crate::support::*;

on_every_engine!(
    a_run_whose_container_goes_is_lost_and_the_next_one_works,
    a_running_conversation_comes_back_and_backs_off,
    a_container_whose_supervisor_never_answers_is_stopped,
    leftovers_that_hold_the_process_limit_restart_the_container,
    two_installs_share_an_engine_and_a_name;
    host_only:
    a_container_started_from_outside_does_not_stay_up,
);

fn a_run_whose_container_goes_is_lost_and_the_next_one_works(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "echo kept > ~/note").ok();
    for harm in [Engine::kill, Engine::remove] {
        let mut job = Job::start(&berth, "one", "true");
        harm(engine, &berth.container("one"));
        assert_contains!(job.fails(125), "Lost", "its container");
        assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
    }
}

fn a_running_conversation_comes_back_and_backs_off(engine: &Engine) {
    let berth = Berth::start(engine);
    let mut watch = Job::spawn(&mut berth.api().curl("GET", "conversations?watch=true"));
    watch.line();
    berth.declare("one", json!({"state": "Running"}));
    for death in 1..=4 {
        berth.wait_for("one", "Idle");
        engine.kill(&berth.container("one"));
        eventually("the death is noticed", || {
            berth.events().matches("Died").count() == death
        });
    }
    // The backoff is short, so it is read from a watch, which misses nothing.
    let backing_off = std::iter::repeat_with(|| watch.line()).find(|line| {
        line.is_empty()
            || ["CrashLoop", "4 time(s) in a row", "killed from outside"]
                .iter()
                .all(|part| line.contains(part))
    });
    assert_ne!(backing_off.unwrap(), "");
    berth.wait_for("one", "Idle");
}

/// Rootless Podman cannot pause without a cgroup of its own.
#[test]
fn a_paused_container_is_unpaused() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let job = Job::start(&berth, "one", "echo finished");
    berth
        .engine
        .cli(&format!("pause {}", berth.container("one")))
        .ok();
    assert_eq!(job.finish(), "finished");
    assert_contains!(berth.events(), "Unpaused");
}

#[test]
fn a_home_that_root_has_taken_over_is_given_back() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    berth.sh("one", "echo kept > ~/note").ok();
    berth.cli("stop one").ok();
    std::os::unix::fs::chown(&berth.homes()[0], Some(0), Some(0)).unwrap();
    assert_eq!(berth.sh("one", "touch ~/new && cat ~/note").ok(), "kept");
}

fn a_container_started_from_outside_does_not_stay_up(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "true").ok();
    berth.cli("stop one").ok();
    engine
        .cli(&format!("start {}", berth.containers("one", "")[0]))
        .ok();
    berth.wait_until_down("one");
    berth.sh("one", "true").ok();
}

fn a_container_whose_supervisor_never_answers_is_stopped(engine: &Engine) {
    let mut berth = Berth::new(engine).with("--grace 8s").started();
    berth.sh("one", "echo kept > ~/note").ok();
    engine.signal(&berth.container("one"), "STOP");
    berth.restart();
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
    assert_contains!(berth.events(), "Unresponsive");
}

fn leftovers_that_hold_the_process_limit_restart_the_container(engine: &Engine) {
    let berth = Berth::start(engine);
    let pids = berth.limit_processes("one", 40);
    let job = Job::start(&berth, "one", "echo finished");
    berth
        .sh(
            "one",
            &format!(
                "i=7; while [ $i -le {pids} ]; do sleep 900 >/dev/null 2>&1 & i=$((i+1)); done"
            ),
        )
        .ok();
    eventually("status says so", || {
        berth.condition("one", "Ready")["reason"] == "OutOfProcesses"
    });
    assert_eq!(job.finish(), "finished");
    assert_eq!(berth.cli("run one -- ps -o pid=").ok().lines().count(), 2);
}

fn two_installs_share_an_engine_and_a_name(engine: &Engine) {
    let (first, second) = (Berth::start(engine), Berth::start(engine));
    let job = Job::start(&first, "one", "ls ~");
    second.sh("one", "touch ~/theirs").ok();
    second.runtime(json!({"maxRunning": 1}));
    second.cli("delete conversation one").ok();
    assert_eq!(
        (second.all_containers().len(), first.all_containers().len()),
        (0, 1)
    );
    assert_eq!(job.finish(), "");
}
