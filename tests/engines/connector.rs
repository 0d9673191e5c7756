//! The example connector and the curl commands of its manual, against a real daemon.

use std::{process::Command, sync::Once};

use crate::support::*;

/// An agent that takes each message for a shell script.
const OBEDIENT: &str = r#"eval "$PROMPT""#;
/// Holds a run until [`open_gate`].
const GATE: &str = "until [ -e gate ]; do sleep 0.05; done";

/// A daemon that keeps its port across restarts, with the Connector `bot`.
fn start(connector: Value) -> Berth<'static> {
    let mut berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0")
        .started();
    berth.arguments[1] = berth.url().replace("https://", "");
    berth.apply(&[record(
        "Connector",
        "bot",
        merged(json!({"platforms": ["slack"]}), connector),
    )]);
    berth
}

fn as_bot(berth: &Berth, program: &str) -> Command {
    let mut command = berth.command(program);
    command
        .env("BERTH_URL", berth.url())
        .env("BERTH_CA", berth.state.join("tls/ca.crt"));
    command.env("BERTH_TOKEN", berth.cli("token create bot").ok());
    command
}

fn open_gate(berth: &Berth) {
    fs::write(berth.workspace("one").join("gate"), "").unwrap();
}

fn count(berth: &Berth, resource: &str) -> usize {
    items(&berth.api().get(resource)["items"]).len()
}

struct Bot(Job);

impl Bot {
    fn start(berth: &Berth) -> Self {
        Self::with(berth, &[])
    }

    fn with(berth: &Berth, env: &[(&str, &str)]) -> Self {
        static BUILD: Once = Once::new();
        let folder = repository().join("examples/connector");
        BUILD.call_once(|| {
            drop(
                Command::new("npm")
                    .args(["run", "build"])
                    .current_dir(&folder)
                    .ok(),
            )
        });
        let mut node = as_bot(berth, "node");
        Self(Job::spawn(
            node.arg(folder.join("dist/main.js"))
                .env("AGENT", OBEDIENT)
                .envs(env.iter().copied()),
        ))
    }

    fn send(&mut self, event: Value) {
        self.0.say(&event.to_string());
    }

    /// A message in the conversation `one`, unless `more` says otherwise.
    fn message(&mut self, id: &str, text: &str, more: Value) {
        let message = json!({"type": "message", "id": id, "channel": "one", "thread": "T1", "user": "U1", "text": text});
        self.send(merged(message, more));
    }

    fn ask(&mut self, id: &str, text: &str) {
        self.message(id, text, json!({}));
    }

    /// The next reply of this type. Only news of the queue may come before it.
    #[track_caller]
    fn expect(&mut self, kind: &str) -> Value {
        loop {
            let line = self.0.line();
            assert_ne!(line, "", "{:?}", self.0.outcome());
            let reply: Value = serde_json::from_str(&line).unwrap();
            if reply["type"] == kind {
                return reply;
            }
            assert_eq!(reply["type"], "queued", "{reply} came instead of {kind}");
        }
    }

    /// Reads exactly this text, in however many pieces it comes.
    #[track_caller]
    fn expect_text(&mut self, expected: &str) {
        let mut said = String::new();
        while said.len() < expected.len() {
            said += &text(&self.expect("text")["text"]);
        }
        assert_eq!(said, expected);
    }

    #[track_caller]
    fn expect_answer(&mut self, expected: &str) {
        self.expect_text(expected);
        assert_eq!(self.expect("done")["exitCode"], 0);
    }
}

#[test]
fn typing_warms_a_new_channel_and_a_message_gets_its_reply() {
    let berth = start(json!({}));
    let mut bot = Bot::with(&berth, &[("AGENT_ENV", "KEY"), ("KEY", "secret")]);
    bot.send(json!({"type": "typing", "channel": "C1", "user": "U1"}));
    eventually("a lease is held", || {
        berth.api().get("leases")["items"][0]["status"]["phase"] == "Held"
    });
    berth.container(&text(
        &berth.api().get("leases")["items"][0]["spec"]["conversation"],
    ));

    bot.message(
        "1",
        r#"echo "$KEY:$RESUME"; echo aside >&2"#,
        json!({"channel": "C1"}),
    );
    bot.message(
        "2",
        r#"echo "$KEY:$RESUME"; exit 3"#,
        json!({"channel": "C1"}),
    );
    bot.expect_answer("secret:\n");
    bot.expect_text("secret:1\n");
    assert_eq!(
        bot.expect("done"),
        json!({"to": "2", "type": "done", "exitCode": 3})
    );
    // Its time to live is longer than this waits.
    eventually("the lease is released", || count(&berth, "leases") == 0);
}

#[test]
fn a_queued_turn_shows_its_place_and_outlasts_the_daemons_restart() {
    let mut berth = start(json!({}));
    berth.runtime(json!({"maxRunning": 1}));
    berth.wait_for(&format!("runs/{}", berth.detach("one", GATE)), "Running");
    let mut bot = Bot::start(&berth);
    bot.message("1", "echo at last", json!({"channel": "C1"}));
    assert_eq!(bot.expect("queued")["position"], 1);
    berth.restart();
    open_gate(&berth);
    bot.expect_answer("at last\n");
}

#[test]
fn a_refusal_is_explained() {
    let berth = start(json!({}));
    berth.declare("one", json!({"image": "berth-test/absent:latest"}));
    let mut bot = Bot::start(&berth);
    bot.ask("1", "true");
    let refusal = bot.expect("failed");
    assert_eq!(refusal["reason"], "ImageMissing");
    assert_contains!(refusal["message"], "berth-test/absent");

    berth.cli("token revoke bot").ok();
    bot.ask("2", "true");
    assert_eq!(bot.expect("failed")["reason"], "Unauthorized");
}

#[test]
fn stop_ends_a_running_turn_and_cancels_a_queued_one() {
    let berth = start(json!({}));
    berth.runtime(json!({"maxRunning": 1}));
    let mut bot = Bot::start(&berth);
    bot.ask("running", "echo up; sleep 900");
    bot.expect_text("up\n");
    bot.message("queued", "echo never", json!({"channel": "C1"}));
    while bot.expect("queued")["to"] != "queued" {}
    for id in ["queued", "running"] {
        bot.send(json!({"type": "stop", "id": id}));
        assert_eq!(bot.expect("stopped")["to"], id);
    }
    assert!(
        items(&berth.api().get("runs")["items"])
            .iter()
            .all(|run| run["status"]["finishedAt"].is_string())
    );
}

#[test]
fn a_reply_goes_on_after_the_daemons_restart() {
    let mut berth = start(json!({}));
    let mut bot = Bot::start(&berth);
    bot.ask("1", &format!("echo before; {GATE}; echo after"));
    bot.expect_text("before\n");
    berth.crash();
    open_gate(&berth);
    berth.serve();
    bot.expect_answer("after\n");
    assert_eq!(count(&berth, "runs"), 1);
}

#[test]
fn a_reply_goes_on_after_the_connectors_restart_even_within_a_character() {
    let berth = start(json!({}));
    let mut bot = Bot::start(&berth);
    bot.ask("1", &format!(r"printf 'caf\303'; {GATE}; printf '\251'"));
    bot.expect_text("caf");
    eventually("the offset is saved", || {
        fs::read_to_string(berth.path("connector-state.json"))
            .unwrap()
            .contains(r#""offset":4"#)
    });
    drop(bot);
    open_gate(&berth);
    Bot::start(&berth).expect_answer("é");
    assert_eq!(count(&berth, "runs"), 1);
}

#[test]
fn a_message_that_is_delivered_again_runs_once() {
    let berth = start(json!({}));
    let mut bot = Bot::start(&berth);
    for _ in 0..2 {
        bot.ask("1", "echo ran >>log; cat log");
        bot.expect_answer("ran\n");
    }
}

#[test]
fn sudo_takes_an_admins_thread_to_the_host_and_back() {
    let berth = start(json!({"speaksForAdmins": true}));
    berth.runtime(json!({"admins": ["slack:U1"]}));
    let mut bot = Bot::with(&berth, &[("SUDO_THREADS", "1")]);
    let place =
        r#"case $BERTH_ACCESS in *'"runtime":"host"'*) echo host ;; *) echo container ;; esac"#;
    bot.ask("1", place);
    bot.expect_answer("container\n");
    bot.message("2", "/sudo on", json!({"user": "U2"}));
    assert_eq!(bot.expect("failed")["reason"], "Forbidden");

    // This agent keeps no history, so there is none to carry, and it gets the visible conversation.
    bot.ask("3", "/sudo on");
    assert_contains!(bot.expect("notice")["text"], "Sudo is on", "afresh");
    bot.ask(
        "4",
        &format!(r#"{place}; grep -x container "$BERTH_CONTEXT"; echo "resume:$RESUME""#),
    );
    bot.expect_answer("host\ncontainer\nresume:\n");
    bot.message("5", place, json!({"user": "U2"}));
    assert_eq!(bot.expect("failed")["reason"], "Forbidden");

    for (id, command, answer) in [
        ("6", "/sudo status", "Sudo is on"),
        ("7", "/sudo off", "Sudo is off"),
    ] {
        bot.ask(id, command);
        assert_contains!(bot.expect("notice")["text"], answer);
    }
    bot.ask("8", place);
    bot.expect_answer("container\n");
}

#[test]
fn the_manuals_curl_commands_print_what_it_says() {
    let berth = start(json!({}));
    let page = fs::read_to_string(repository().join("docs/connectors.md")).unwrap();
    let (_, walk) = page.split_once("## A turn, step by step").unwrap();
    let blocks = |language| {
        walk.split("```")
            .filter_map(|block| block.strip_prefix(language))
            .collect::<String>()
    };
    let printed = as_bot(&berth, "bash")
        .args(["-euo", "pipefail", "-c", &blocks("sh\n")])
        .ok();
    assert_eq!(printed, blocks("text\n").trim());
}
