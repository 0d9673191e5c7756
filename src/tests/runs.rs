//! Runs: how they end, wait, and outlast the daemon.

use super::*;

#[test]
fn a_run_answers_with_its_status_its_output_and_its_own_variables() {
    let daemon = Daemon::start();
    daemon.declare("one", json!({"env": {"A": "spec", "B": "spec"}}));
    let answer = daemon.exec(
        "one",
        "echo $A $B $BERTH_CONVERSATION; echo err >&2; exit 3",
        json!({"env": {"B": "run"}}),
    );
    assert_eq!(
        json!([answer["exitCode"], answer["stdout"], answer["stderr"]]),
        json!([3, "spec run one\n", "err\n"])
    );
    assert_eq!(daemon.sh("one", "echo $B"), "spec");
}

#[test]
fn a_run_ends_at_its_timeout_or_when_it_is_killed() {
    let daemon = Daemon::start();
    let run = daemon.detach("one", WAIT_AT_GATE, json!({}));
    daemon.wait_until_at_gate("one");
    assert_eq!(
        daemon.post(&format!("{run}/kill"), json!({}))["status"]["phase"],
        "Killed"
    );
    let run = daemon.detach("one", WAIT_AT_GATE, json!({"timeout": "100ms"}));
    daemon.wait_for(&run, "TimedOut");
    daemon.wait_for("conversations/one", "Idle");
}

#[test]
fn a_retry_with_the_same_key_does_not_run_again() {
    let mut daemon = Daemon::start();
    let submit = |daemon: &Daemon| {
        daemon.detach(
            "one",
            "echo ran >> ledger",
            json!({"idempotencyKey": "message-1"}),
        )
    };
    let run = submit(&daemon);
    daemon.wait_for(&run, "Exited");
    assert_eq!(submit(&daemon), run);
    daemon.restart();
    assert_eq!(submit(&daemon), run);
    assert_eq!(daemon.sh("one", "cat ledger"), "ran");
}

#[test]
fn a_detached_run_and_its_log_outlast_a_crash() {
    let mut daemon = Daemon::start();
    let run = daemon.detach(
        "one",
        &format!("echo before; {WAIT_AT_GATE}; echo after"),
        json!({}),
    );
    daemon.wait_until_at_gate("one");
    daemon.crash();
    daemon.open_gate("one");
    daemon.serve();
    daemon.wait_for(&run, "Exited");
    assert_eq!(daemon.logs(&run), "before\nafter\n");
}

#[test]
fn a_run_is_lost_with_its_container_and_the_next_gets_another() {
    let daemon = Daemon::start();
    let run = daemon.detach("one", WAIT_AT_GATE, json!({}));
    daemon.wait_until_at_gate("one");
    daemon.engine.kill(&daemon.running("one")[0]);
    daemon.wait_for(&run, "Lost");
    assert_eq!(daemon.sh("one", "echo back"), "back");
}

#[test]
fn a_run_waits_for_a_slot_and_evicts_only_an_idle_container() {
    let daemon = Daemon::start();
    daemon.runtime(json!({"maxRunning": 1}));
    daemon.declare("two", json!({}));
    let first = daemon.detach("one", WAIT_AT_GATE, json!({}));
    daemon.wait_until_at_gate("one");
    let second = daemon.detach("two", "echo served", json!({}));
    eventually("it has a place", || {
        daemon.status(&second)["queuePosition"] == 1
    });
    assert_eq!(daemon.status(&first)["phase"], "Running");

    daemon.open_gate("one");
    daemon.wait_for(&second, "Exited");
    assert_eq!(daemon.status(&first)["phase"], "Exited");
    assert_eq!(daemon.running("one"), []);
}

#[test]
fn a_live_run_goes_on_while_the_engine_is_down_and_a_wake_is_refused() {
    let daemon = Daemon::start();
    daemon.declare("two", json!({}));
    let run = daemon.detach("one", WAIT_AT_GATE, json!({}));
    daemon.wait_until_at_gate("one");
    daemon.engine.set_down(true);
    assert_eq!(
        daemon.exec("two", "true", json!({}))["reason"],
        "EngineUnavailable"
    );
    daemon.open_gate("one");
    daemon.wait_for(&run, "Exited");

    daemon.engine.set_down(false);
    eventually("work is taken again", || {
        daemon.exec("two", "true", json!({}))["exitCode"] == 0
    });
}

#[test]
fn a_missing_image_refuses_work_until_it_is_there() {
    let daemon = Daemon::start();
    daemon.declare("one", json!({"image": "berth-test/later"}));
    assert_eq!(
        daemon.exec("one", "true", json!({}))["reason"],
        "ImageMissing"
    );
    daemon
        .engine
        .tag(&"berth-test/later".parse().unwrap(), "sha256:2");
    eventually("work is taken", || {
        daemon.exec("one", "true", json!({}))["exitCode"] == 0
    });
}

#[test]
fn many_runs_at_once_each_get_their_own_output() {
    let daemon = Daemon::start();
    std::thread::scope(|scope| {
        for index in 0..8 {
            let daemon = &daemon;
            scope.spawn(move || {
                for round in 0..5 {
                    let said = format!("{index}-{round}");
                    assert_eq!(daemon.sh("one", &format!("echo {said}")), said);
                    let run = daemon.detach("one", &format!("printf {said}"), json!({}));
                    daemon.get(&format!("{run}/wait"));
                    assert_eq!(daemon.logs(&run), said);
                }
            });
        }
    });
}
