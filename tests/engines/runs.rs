//! What a run gets, and how it ends.

use std::io::Write;

use crate::support::*;

on_every_engine!(
    exit_statuses_follow_docker_exec,
    variables_arrive_whole_and_belong_to_one_run,
    binary_streams_are_exact_with_a_slow_reader,
    a_prompt_without_a_newline_arrives_at_once,
    the_whole_tree_ends_and_other_runs_live,
    a_process_that_ignores_term_is_killed,
    leftovers_are_counted_and_hold_no_lease,
    exec_answers_with_status_and_output,
    a_client_that_stops_reading_does_not_outlast_the_timeout,
    a_run_cannot_lock_the_next_out_of_the_workspace,
    a_deleted_run_leaves_nothing,
    runs_are_kept_for_as_long_as_the_runtime_says,
);

fn exit_statuses_follow_docker_exec(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "exit 7").fails(7);
    berth.sh("one", "kill -9 $$").fails(137);
    assert_contains!(
        berth.cli("run one -- no-such-program").fails(127),
        "no-such-program"
    );
    berth.cli("run one -- /etc/passwd").fails(126);
    assert_contains!(
        berth.sh("one --timeout 200ms", "sleep 60").fails(124),
        "timeout"
    );
    assert_contains!(berth.refusal("nobody"), "conversation/nobody not found");
    berth.cli("run one --no-such-flag -- true").fails(125);
}

fn variables_arrive_whole_and_belong_to_one_run(engine: &Engine) {
    let berth = Berth::start(engine);
    let spec = "{apiVersion: berth/v1, kind: Conversation, metadata: {name: one}, spec: {platform: slack, env: {A: 1.10, B: 007, C: spec}}}";
    fs::write(berth.path("one.yaml"), spec).unwrap();
    berth.cli("apply -f one.yaml").ok();
    let show = r#"printf '%s|' "$A" "$B" "$C" "$D""#;
    assert_eq!(
        berth
            .sh("one -e C=run -e D", show)
            .env("D", "two\nlines ")
            .ok(),
        "1.10|007|run|two\nlines |"
    );
    let container = berth.container("one");

    berth.declare("one", json!({"env": {"A": "changed"}}));
    assert_eq!(berth.sh("one", show).ok(), "changed||||");
    assert_eq!(berth.container("one"), container);
}

fn binary_streams_are_exact_with_a_slow_reader(engine: &Engine) {
    let (berth, data) = (Berth::start(engine), noise(5 << 20));
    let mut job = Job::spawn(&mut berth.sh("one -i", "cat; echo apart >&2"));
    let (mut stdin, sent) = (job.child.stdin.take().unwrap(), data.clone());
    thread::spawn(move || stdin.write_all(&sent));
    sleep(1.0);
    let received: Vec<u8> = (0..80)
        .flat_map(|_| (sleep(0.005), job.read(64 << 10)).1)
        .collect();
    assert!(received == data);
    let outcome = job.outcome();
    assert_eq!(
        (outcome.code, &*outcome.stdout, &*outcome.stderr),
        (0, "", "apart\n")
    );
}

fn a_prompt_without_a_newline_arrives_at_once(engine: &Engine) {
    let berth = Berth::start(engine);
    let mut job =
        Job::spawn(&mut berth.sh("one -i", "printf 'name? '; read -r name; echo hello $name"));
    assert_eq!(job.read(6), b"name? ");
    job.say("you");
    assert_eq!(job.ok(), "hello you");
}

fn the_whole_tree_ends_and_other_runs_live(engine: &Engine) {
    let berth = Berth::start(engine);
    let bystander = Job::start(&berth, "one", "echo alive");
    let count = || {
        berth
            .sh("one", "ps -o args | grep -c '^sleep 90[0-9]$' || true")
            .ok()
    };
    let tree = "sleep 901 & (setsid env -i sleep 902 &); sleep 903";

    for signal in ["INT", "KILL"] {
        let mut job = Job::spawn(&mut berth.sh("one", tree));
        eventually("the tree is up", || count() == "3");
        job.signal(signal);
        assert_eq!(job.outcome().code, if signal == "INT" { 130 } else { -1 });
        eventually("the tree has ended", || count() == "0");
    }
    berth.sh("one --timeout 1s", tree).fails(124);
    assert_eq!(count(), "0");
    assert_eq!(bystander.finish(), "alive");
}

fn a_process_that_ignores_term_is_killed(engine: &Engine) {
    let berth = Berth::start(engine);
    let run = berth.detach(
        "one",
        "trap '' TERM; touch ready; while :; do sleep 1; done",
    );
    eventually("it ignores TERM", || {
        berth.workspace("one").join("ready").exists()
    });
    assert_contains!(berth.cli(&format!("kill {run}")).ok(), "Killed");
    berth.cli(&format!("attach {run}")).fails(137);
}

fn leftovers_are_counted_and_hold_no_lease(engine: &Engine) {
    let berth = Berth::start(engine);
    assert_eq!(berth.sh("one", "sleep 900 & echo done").ok(), "done");
    eventually("the leftover is counted", || {
        berth.status("one")["containers"][0]["leftoverProcesses"] == 1
    });
    assert_eq!(berth.status("one")["phase"], "Idle");
    berth.cli("stop one").ok();
    assert_contains!(berth.events(), "this ends 1 process(es)");
}

fn exec_answers_with_status_and_output(engine: &Engine) {
    let berth = Berth::start(engine);
    let exec = |script: &str| {
        berth.api().post(
            "conversations/one/exec",
            json!({"command": ["sh", "-c", script], "env": {"X": "x"}}),
        )
    };
    let answer = exec("echo $X; echo err >&2; exit 3");
    assert_eq!(
        json!([
            answer["exitCode"],
            answer["stdout"],
            answer["stderr"],
            answer["truncated"]
        ]),
        json!([3, "x\n", "err\n", false])
    );
    let long = exec("yes | head -c 9000000");
    assert_eq!(
        (text(&long["stdout"]).len(), &long["truncated"]),
        (8 << 20, &json!(true))
    );
    assert_eq!(
        berth
            .api()
            .refusal("POST", "conversations/one/exec", json!({"command": []})),
        "422 Invalid"
    );
}

fn a_client_that_stops_reading_does_not_outlast_the_timeout(engine: &Engine) {
    let berth = Berth::start(engine);
    let mut stalled = Job::spawn(&mut berth.sh("one --timeout 1s", "yes"));
    stalled.read(1);
    eventually("the run has timed out", || {
        berth.cli("get runs").ok().contains("TimedOut")
    });
    berth.wait_for("one", "Idle");
}

fn a_run_cannot_lock_the_next_out_of_the_workspace(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "echo kept > note; chmod 0 .").ok();
    assert_eq!(
        berth
            .sh(
                "one -e BERTH_WORKSPACE=/elsewhere",
                "cat $BERTH_WORKSPACE/note"
            )
            .ok(),
        "kept"
    );
}

/// A detached run that has ended, and has left a log and an artifact.
fn finished_run(berth: &Berth) -> String {
    let run = berth.detach("one", "echo said; touch $BERTH_ARTIFACTS/made");
    berth.wait_for(&format!("runs/{run}"), "Exited");
    run
}

/// The runs that have a log on disk, and those that have artifacts, which only a new Pod clears on a cluster.
fn logs_and_artifacts(berth: &Berth) -> [String; 2] {
    if berth.engine.is_cluster() {
        berth.cli("stop one").ok();
    }
    let logs = berth.command("ls").arg(berth.state.join("logs")).ok();
    [
        logs,
        berth
            .sh("one", "ls $BERTH_ARTIFACTS/.. | grep -v $BERTH_RUN || true")
            .ok(),
    ]
}

fn a_deleted_run_leaves_nothing(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let doomed = berth.detach("one", "touch $BERTH_ARTIFACTS/made; echo said; sleep 900");
    eventually("it has begun", || {
        berth.cli(&format!("logs {doomed}")).ok() == "said"
    });
    let kept = finished_run(&berth);
    assert_contains!(
        berth.cli(&format!("delete run {doomed}")).fails(1),
        format!("berth kill {doomed}")
    );
    berth.cli(&format!("kill {doomed}")).ok();
    let dry_run = json!({"dryRun": ["All"]});
    assert_eq!(
        berth
            .api()
            .refusal("DELETE", &format!("runs/{doomed}"), dry_run),
        "400 BadRequest"
    );
    berth.shut_down();
    berth.serve();
    assert_contains!(berth.events(), doomed);

    assert_eq!(
        berth.cli(&format!("delete run {doomed}")).ok(),
        format!("run/{doomed} deleted")
    );
    berth.restart();
    assert_contains!(berth.cli(&format!("logs {doomed}")).fails(1), "not found");
    assert!(!berth.events().contains(&doomed));
    assert_eq!(logs_and_artifacts(&berth), [&*kept, &*kept]);
}

fn runs_are_kept_for_as_long_as_the_runtime_says(engine: &Engine) {
    let berth = Berth::start(engine);
    let is_gone = |run: &str| berth.api().send("GET", &format!("runs/{run}"), None).0 == 404;
    let earlier = finished_run(&berth);
    let mut live = Job::start(&berth, "one", "echo finished");
    berth.runtime(json!({"keepRuns": "1s"}));
    eventually("the change applies to a run that had ended", || {
        is_gone(&earlier)
    });
    let later = berth.detach("one", "echo said; touch $BERTH_ARTIFACTS/made");
    eventually("a later run expires too", || is_gone(&later));
    assert_contains!(berth.cli("get runs").ok(), "Running");
    live.say("");
    assert_eq!(live.ok(), "finished");
    assert_eq!(logs_and_artifacts(&berth), ["", ""]);
}
