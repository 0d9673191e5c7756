//! Runs over WebSocket, detached runs, and parking.

use std::os::unix::net::UnixStream;

use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use crate::support::*;

on_every_engine!(
    a_terminal_is_given_and_resized,
    a_detached_run_is_reattached_by_offset_in_both_directions,
    signals_reach_the_process_or_its_tree,
    a_run_is_named_before_it_queues_and_can_be_cancelled,
    a_retried_request_runs_once,
    a_parked_run_holds_no_slot_and_resume_repeats_admission,
    artifacts_are_listed_fetched_and_confined,
);

struct Socket(WebSocket<UnixStream>);

impl Socket {
    fn open(berth: &Berth, path: &str) -> Self {
        let stream = UnixStream::connect(berth.state.join("berth.sock")).unwrap();
        Self(
            tungstenite::client(format!("ws://berth/apis/berth/v1/{path}"), stream)
                .unwrap()
                .0,
        )
    }

    fn order(&mut self, order: Value) {
        self.0.send(Message::text(order.to_string())).unwrap();
    }

    fn input(&mut self, text: &str) {
        self.0.send(Message::binary(format!("\0{text}"))).unwrap();
    }

    /// The output up to the next message of this type, and that message.
    fn until(&mut self, kind: &str) -> (String, Value) {
        let mut output = Vec::new();
        loop {
            match self.0.read().unwrap() {
                Message::Binary(tagged) => output.extend(&tagged[1..]),
                Message::Text(message) if message.contains(&format!(r#""type":"{kind}""#)) => {
                    return (
                        String::from_utf8(output).unwrap(),
                        serde_json::from_str(&message).unwrap(),
                    );
                }
                _ => {}
            }
        }
    }
}

fn a_terminal_is_given_and_resized(engine: &Engine) {
    let berth = Berth::start(engine);
    let mut socket = Socket::open(&berth, "conversations/one/run");
    let script = "old=$(stty size | tee /dev/tty); touch sized; read -r _
        while [ \"$(stty size)\" = \"$old\" ]; do usleep 10000; done; stty size; touch resized; read -r _";
    socket.order(
        json!({"command": ["sh", "-c", script], "stdin": true, "terminal": {"columns": 100, "rows": 30}}),
    );
    eventually("it has its first size", || {
        berth.workspace("one").join("sized").exists()
    });
    socket.order(json!({"type": "resize", "columns": 50, "rows": 10}));
    socket.input("\n");
    eventually("it has its second size", || {
        berth.workspace("one").join("resized").exists()
    });
    socket.input("\x03");
    let (output, end) = socket.until("end");
    assert_contains!(output, "30 100\r\n", "10 50\r\n");
    assert_eq!(end["run"]["status"]["exitCode"], 130);

    let in_a_terminal = format!(
        "stty rows 33 cols 77; {} run one -it -- sh -c 'stty size; exit 5'",
        engine.binary().display()
    );
    let outcome = Job::spawn(
        berth
            .command("script")
            .args(["-qec", &in_a_terminal, "/dev/null"]),
    )
    .outcome();
    assert_eq!((outcome.code, outcome.stdout.trim()), (5, "33 77"));
}

fn a_detached_run_is_reattached_by_offset_in_both_directions(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let run = berth.detach("one -i", "cat; echo err >&2");
    let mut first = Socket::open(&berth, &format!("runs/{run}/attach?stdin=true"));
    first.input("first\n");
    while first.until("input").1["offset"] != 6 {}
    drop(first);
    eventually("it is in the log", || {
        berth.cli(&format!("logs {run}")).ok() == "first"
    });

    berth.restart();
    let mut second = Socket::open(&berth, &format!("runs/{run}/attach?stdin=true&offset=3"));
    let (mut output, had) = second.until("input");
    assert_eq!(had["offset"], 6);
    second.input("second\n");
    second.order(json!({"type": "eof"}));
    output += &second.until("end").0;
    assert_eq!(output.replace("err\n", ""), "st\nsecond\n");
    assert_eq!(
        berth
            .api()
            .bytes("GET", &format!("runs/{run}/logs?channel=stderr"), None),
        (200, b"err\n".into())
    );
    assert_eq!(
        berth
            .api()
            .send("GET", &format!("runs/{run}/logs?offset=18"), None)
            .0,
        410
    );
}

#[test]
fn a_key_that_is_used_again_never_shows_a_forgotten_runs_output() {
    let mut berth = Berth::start(Engine::shared(Kind::Docker));
    let exec = |berth: &Berth, word: &str| {
        berth.api().post(
            "conversations/one/exec",
            json!({"command": ["echo", word], "idempotencyKey": "1"}),
        )
    };
    let log = berth
        .state
        .join("logs")
        .join(text(&exec(&berth, "earlier")["run"]));
    berth.shut_down();
    let database = rusqlite::Connection::open(berth.state.join("berth.db")).unwrap();
    database
        .execute("DELETE FROM objects WHERE resource = 'runs'", [])
        .unwrap();
    drop(database);
    berth.command("cp").arg("-a").arg(&log).arg("kept").ok();
    berth.serve();
    eventually("the first sweep is over", || !log.exists());
    fs::rename(berth.path("kept"), log).unwrap();
    assert_eq!(exec(&berth, "new")["stdout"], "new\n");
}

#[test]
fn a_log_is_bounded_and_an_expired_offset_is_an_error() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let run = berth.detach("one", "head -c 100000000 /dev/zero; echo end");
    assert_eq!(
        berth.api().get(&format!("runs/{run}/wait"))["status"]["outputBytes"],
        100_000_004
    );
    let kept: u64 = fs::read_dir(berth.state.join("logs").join(&run))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert!((64 << 20..76 << 20).contains(&kept), "{kept}");
    assert_contains!(
        berth.cli(&format!("attach {run} --offset 0")).fails(125),
        "offset 0 is not among"
    );
    assert_eq!(
        berth
            .api()
            .bytes("GET", &format!("runs/{run}/logs?offset=100000001"), None)
            .1,
        b"nd\n"
    );

    let all = berth.cli(&format!("logs {run}")).outcome();
    assert!(
        all.code == 1 && all.stdout.len() >= 64 << 20 && all.stdout.ends_with("end\n"),
        "{}",
        all.stderr
    );
    assert_contains!(all.stderr, "no longer kept", "--tail");
    for part in ["--tail 4", "--offset 100000000", "--tail 4 --follow"] {
        let end = berth.cli(&format!("logs {run} {part}")).outcome();
        assert_eq!((end.code, &*end.stdout, &*end.stderr), (0, "end\n", ""));
    }
    assert_eq!(
        berth.cli(&format!("logs {run} --tail 1g")).ok().len(),
        all.stdout.trim().len()
    );
    assert_contains!(
        berth.cli(&format!("logs {run} --offset 0")).fails(1),
        "offset 0 is not among"
    );
    assert_eq!(
        berth
            .api()
            .bytes("GET", &format!("runs/{run}/logs?tail=3"), None)
            .1,
        b"nd\n"
    );
    assert_eq!(
        berth
            .api()
            .bytes("GET", &format!("runs/{run}/logs?tail=3&offset=1"), None)
            .0,
        400
    );
}

fn signals_reach_the_process_or_its_tree(engine: &Engine) {
    let berth = Berth::start(engine);
    let listen =
        |who: &str| format!("trap 'echo {who}' USR1; echo ready; while :; do read -t 0.1 _; done");
    let run = berth.detach(
        "one -i",
        &format!(
            "exec 3<&0; ({}) <&3 & {}",
            listen("child"),
            listen("parent")
        ),
    );
    let count = |word: &str| berth.cli(&format!("logs {run}")).ok().matches(word).count();
    eventually("both listen", || count("ready") == 2);
    berth.cli(&format!("kill {run} --signal USR1")).ok();
    eventually("the parent has had it", || count("parent") == 1);
    berth
        .cli(&format!("kill {run} --signal SIGUSR1 --tree"))
        .ok();
    eventually("both have had it", || {
        (count("parent"), count("child")) == (2, 1)
    });
    assert_contains!(
        berth.cli(&format!("kill {run} --signal TREM")).fails(1),
        "TERM"
    );
}

fn a_run_is_named_before_it_queues_and_can_be_cancelled(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"maxConcurrentRuns": 1}));
    let job = Job::start(&berth, "one", "test ! -e ran");
    let mut socket = Socket::open(&berth, "conversations/one/run");
    socket.order(json!({"command": ["touch", "ran"], "labels": {"message": "m1"}}));
    let name = text(&socket.until("started").1["run"]);
    while socket.until("status").1["run"]["status"]["queuePosition"] != 1 {}
    assert_eq!(
        berth.cli("get runs -l message=m1 -o name").ok(),
        format!("run/{name}")
    );
    berth.cli(&format!("kill {name}")).ok();
    assert_eq!(socket.until("end").1["run"]["status"]["phase"], "Killed");
    job.finish();
}

fn a_retried_request_runs_once(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let request = json!({"command": ["sh", "-c", "echo ran >> count; cat count; exit 2"], "idempotencyKey": "message-1"});
    let exec = |api: Api| api.post("conversations/one/exec", request.clone());
    let mut answers = thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| exec(berth.api())))
            .map(|retry| retry.join().unwrap())
    })
    .to_vec();
    berth.restart();
    answers.push(exec(berth.api()));
    assert!(
        answers.iter().all(|answer| *answer == answers[0]),
        "{answers:?}"
    );
    assert_eq!(
        (&answers[0]["stdout"], &answers[0]["exitCode"]),
        (&json!("ran\n"), &json!(2))
    );
    assert_eq!(
        [
            json!({"command": ["true"]}),
            json!({"sender": "slack:OTHER"})
        ]
        .map(|other| berth.api().refusal(
            "POST",
            "conversations/one/exec",
            merged(request.clone(), other)
        )),
        ["409 Conflict"; 2]
    );

    let request = merged(request, json!({"idempotencyKey": "message-2"}));
    berth.declare("one", json!({"state": "Stopped"}));
    assert_eq!(
        berth
            .api()
            .refusal("POST", "conversations/one/exec", request.clone()),
        "409 Stopped"
    );
    berth.declare("one", json!({}));
    assert_eq!(
        berth.api().post("conversations/one/exec", request)["stdout"],
        "ran\nran\n"
    );
}

fn a_parked_run_holds_no_slot_and_resume_repeats_admission(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.runtime(json!({"maxRunning": 1, "maxConcurrentRuns": 1}));
    berth.declare("two", json!({}));
    let run = format!("runs/{}", berth.detach("one -i", "cat"));
    let tell = |berth: &Berth, verb: &str| {
        berth
            .api()
            .refusal("POST", &format!("{run}/{verb}"), json!({}))
    };
    assert_eq!(tell(&berth, "park"), "200 ");
    berth.sh("one", "true").ok();
    berth.restart();
    berth.wait_for("one", "Idle");
    assert_eq!(tell(&berth, "resume"), "200 ");
    assert_eq!(
        tell(&berth, "resume"),
        "200 ",
        "a run that is not parked keeps its one permit"
    );
    assert_contains!(berth.refusal("two --wait-timeout 200ms"), "NoCapacity");

    tell(&berth, "park");
    berth.declare("one", json!({"env": {"NEW": "1"}}));
    assert_eq!(tell(&berth, "resume"), "409 NewRunNeeded");
    berth.sh("two", "true").ok();
    berth.wait_for(&run, "Killed");
    assert_eq!(tell(&berth, "resume"), "409 NewRunNeeded");
}

fn artifacts_are_listed_fetched_and_confined(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let script = "cd $BERTH_ARTIFACTS; mkdir plots; echo data > 'plots/a b.txt'; ln -s /etc/hostname file; ln -s /etc folder; mkfifo pipe";
    let run = text(
        &berth.api().post(
            "conversations/one/exec",
            json!({"command": ["sh", "-c", script]}),
        )["run"],
    );
    let mut listed = berth.api().get(&format!("runs/{run}/artifacts"))["items"].take();
    assert!(listed[0]["modified"].take().is_string());
    assert_eq!(
        listed,
        json!([{"path": "plots/a b.txt", "size": 5, "modified": null}])
    );
    let fetch = |berth: &Berth, path: &str| {
        berth
            .api()
            .bytes("GET", &format!("runs/{run}/artifact?path={path}"), None)
    };
    assert_eq!(fetch(&berth, "plots/a%20b.txt"), (200, b"data\n".into()));
    for path in [
        "file",
        "folder/hostname",
        "../../../berth.db",
        "/etc/hostname",
        "pipe",
    ] {
        assert_eq!(fetch(&berth, path).0, 404, "{path}");
    }

    let many = json!({"command": ["sh", "-c", "cd $BERTH_ARTIFACTS; seq 10001 | xargs touch"]});
    let many = text(&berth.api().post("conversations/one/exec", many)["run"]);
    assert_eq!(
        berth
            .api()
            .send("GET", &format!("runs/{many}/artifacts"), None)
            .0,
        409,
        "no list is cut short"
    );

    berth.sh("one", "mkdir -p $BERTH_ARTIFACTS/../one-old/sealed; cd $BERTH_ARTIFACTS/../one-old; touch sealed/file; chmod 500 sealed; touch -d 2020-01-01 .").ok();
    berth.cli("stop one").ok();
    berth.shut_down();
    berth.serve();
    eventually("old artifacts expire", || {
        berth
            .sh("one", "ls $BERTH_ARTIFACTS/..")
            .ok()
            .lines()
            .all(|name| name != "one-old")
    });
    assert_eq!(fetch(&berth, "plots/a%20b.txt").0, 200);
}
