//! What outlives the daemon.

use std::{io::Write, os::unix::fs::PermissionsExt};

use berth_supervisor::protocol::{Connection, Control, KEY_LENGTH, Purpose, Request, SOCKET};
use tokio::{io::AsyncReadExt, net::UnixListener};

use crate::support::*;

on_every_engine!(
    a_stream_loses_and_repeats_no_byte_across_crashes,
    a_run_that_ends_while_the_daemon_is_away_keeps_its_status,
    a_detached_run_and_its_log_outlive_crashes,
    an_adopted_run_is_not_evicted,
    a_run_whose_client_never_returns_is_ended_after_the_grace,
    queued_runs_are_refused_and_dead_ones_lost,
    the_idle_deadline_survives,
    every_home_is_found_after_the_state_folder_has_moved;
    host_only:
    a_run_whose_note_cannot_be_read_is_adopted,
);

fn a_stream_loses_and_repeats_no_byte_across_crashes(engine: &Engine) {
    let (mut berth, data) = (Berth::start(engine), noise(24 << 20));
    let mut job = Job::spawn(&mut berth.sh("one -i", "cat; exit 3"));
    let (mut stdin, sent) = (job.child.stdin.take().unwrap(), data.clone());
    thread::spawn(move || stdin.write_all(&sent));
    for (round, expected) in data.chunks(3 << 20).enumerate() {
        assert!(job.read(expected.len()) == expected, "round {round}");
        if round == 3 {
            berth.shut_down();
        }
        berth.restart();
    }
    let outcome = job.outcome();
    assert_eq!(
        (outcome.code, &*outcome.stdout, &*outcome.stderr),
        (3, "", "")
    );
}

fn a_run_that_ends_while_the_daemon_is_away_keeps_its_status(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let mut job = Job::spawn(&mut berth.sh(
        "one",
        "echo started; until [ -e go ]; do sleep 0.1; done; echo last; touch gone; exit 9",
    ));
    assert_eq!(job.line(), "started");
    berth.crash();
    fs::write(berth.workspace("one").join("go"), "").unwrap();
    eventually("it has ended", || {
        berth.workspace("one").join("gone").exists()
    });
    berth.serve();
    let outcome = job.outcome();
    assert_eq!((outcome.code, &*outcome.stdout), (9, "last\n"));
}

fn a_detached_run_and_its_log_outlive_crashes(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let run = berth.detach(
        "one",
        "until [ -e go ]; do sleep 0.1; done; seq 1500000; exit 4",
    );
    let mut follower = Job::spawn(&mut berth.cli(&format!("attach {run}")));
    fs::write(berth.workspace("one").join("go"), "").unwrap();
    assert_eq!(follower.line(), "1");
    for _ in 0..3 {
        berth.restart();
    }
    let expected: String = (1..=1_500_000)
        .map(|number| format!("{number}\n"))
        .collect();
    let followed = follower.outcome();
    assert!(
        followed.code == 4 && followed.stdout == expected[2..],
        "{}",
        followed.stderr
    );

    berth.restart();
    assert_eq!(berth.status(&format!("runs/{run}"))["exitCode"], 4);
    assert!(berth.cli(&format!("logs {run}")).outcome().stdout == expected);
}

fn an_adopted_run_is_not_evicted(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.runtime(json!({"maxRunning": 1, "defaults": {"idleTimeout": "100ms"}}));
    berth.declare("two", json!({}));
    let job = Job::start(&berth, "one", "echo finished");
    berth.restart();
    assert_contains!(berth.refusal("two --wait-timeout 1s"), "NoCapacity");
    assert_eq!(job.finish(), "finished");
}

fn a_run_whose_client_never_returns_is_ended_after_the_grace(engine: &Engine) {
    let mut berth = Berth::new(engine).with("--grace 8s").started();
    let job = Job::start(&berth, "one", "true");
    let script = "touch begun; until [ -e go ]; do sleep 0.1; done; touch finished";
    let exec = Job::spawn(
        berth
            .api()
            .curl("POST", "conversations/one/exec")
            .arg("-d")
            .arg(json!({"command": ["sh", "-c", script]}).to_string()),
    );
    eventually("the exec has begun", || {
        berth.workspace("one").join("begun").exists()
    });
    berth.crash();
    drop((job, exec));
    berth.serve();
    eventually("the streaming run is ended", || {
        berth.cli("get runs").ok().contains("Killed")
    });

    // The caller of `exec` cannot come back, so the restart alone must not cost it its work.
    fs::write(berth.workspace("one").join("go"), "").unwrap();
    berth.wait_for("one", "Idle");
    assert!(berth.workspace("one").join("finished").exists());
}

fn queued_runs_are_refused_and_dead_ones_lost(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.runtime(json!({"maxConcurrentRuns": 1}));
    let (running, queued) = (
        berth.detach("one", "sleep 900"),
        berth.detach("one", "touch ran"),
    );
    let mut attached = Job::spawn(&mut berth.sh("one", "touch ran"));
    eventually("both are queued", || {
        berth.status("runtimes/default")["queued"] == 2
    });
    let container = berth.container("one");
    berth.crash();
    engine.kill(&container);
    berth.serve();

    assert_contains!(berth.cli(&format!("attach {running}")).fails(125), "Lost");
    assert_contains!(
        berth.cli(&format!("attach {queued}")).fails(125),
        "Restarted"
    );
    assert_contains!(attached.fails(125), "restarted");
    berth.sh("one", "test ! -e ran").ok();
}

fn the_idle_deadline_survives(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.sh("one", "true").ok();
    let (deadline, container) = (
        berth.status("one")["idleDeadline"].take(),
        berth.container("one"),
    );
    berth.shut_down();
    berth.serve();
    berth.wait_for("one", "Idle");
    assert_eq!(
        (
            berth.status("one")["idleDeadline"].take(),
            berth.container("one")
        ),
        (deadline, container)
    );
}

fn every_home_is_found_after_the_state_folder_has_moved(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let job = Job::start(&berth, "one", "true");
    berth.sh("one", "echo kept > ~/note").ok();
    job.finish();
    berth.shut_down();
    let moved = berth.path("moved");
    fs::rename(std::mem::replace(&mut berth.state, moved.clone()), moved).unwrap();
    berth.serve();
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
}

/// Stands in for a daemon of another version, which leaves notes that this one cannot read with the supervisor.
async fn spoil_notes(socket: &Path) {
    fs::remove_file(socket).ok();
    let listener = UnixListener::bind(socket).unwrap();
    fs::set_permissions(socket, fs::Permissions::from_mode(0o666)).unwrap();
    let (mut stream, _) = listener.accept().await.unwrap();
    stream.read_exact(&mut [0; KEY_LENGTH]).await.unwrap();
    let (link, mut incoming) = Connection::from(stream).speak(false);
    let Some(Request::Control(Control::Hello(hello))) = incoming.next().await.unwrap() else {
        panic!("the supervisor did not say hello");
    };
    for run in hello.runs.into_keys() {
        link.send(Control::Annotate {
            run,
            note: "not a note".into(),
        });
    }
    // The supervisor answers in order, so it has the notes by then.
    let mut usage = link.open(Purpose::Usage);
    tokio::select! {
        answer = usage.recv() => assert!(answer.is_some()),
        () = async { while incoming.next().await.unwrap().is_some() {} } => panic!("the supervisor hung up"),
    }
}

fn a_run_whose_note_cannot_be_read_is_adopted(engine: &Engine) {
    let mut berth = Berth::new(engine).with("--grace 8s").started();
    let detached = berth.detach(
        "one",
        "until [ -e go ]; do sleep 0.1; done; echo logged; exit 4",
    );
    let attached = Job::start(&berth, "one", "echo finished");
    // More output than a supervisor holds, so it ends only once the daemon has given up on its client.
    let mut abandoned = Job::start(&berth, "one", "head -c 32m /dev/zero; touch survived");
    berth.wait_for(&format!("runs/{detached}"), "Running");
    let container = text(&berth.status(&format!("runs/{detached}"))["container"]);
    abandoned.say("");
    abandoned.read(1);
    attached.signal("STOP");
    berth.crash();
    drop(abandoned);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(spoil_notes(
        &berth.state.join("containers").join(container).join(SOCKET),
    ));
    // This closes the connection, so the supervisor dials again.
    drop(runtime);
    berth.serve();
    attached.signal("CONT");

    eventually("all three are reported", || {
        berth.events().matches("NoteUnreadable").count() == 3
    });
    assert_contains!(berth.cli("stop one").fails(1), "has work", detached);
    fs::write(berth.workspace("one").join("go"), "").unwrap();
    let outcome = berth.cli(&format!("attach {detached}")).outcome();
    assert_eq!((outcome.code, &*outcome.stdout), (4, "logged\n"));
    assert_contains!(berth.cli("stop one").fails(1), "has work");
    assert_eq!(attached.finish(), "finished");
    berth.wait_for("one", "Idle");
    assert!(berth.workspace("one").join("survived").exists());
}
