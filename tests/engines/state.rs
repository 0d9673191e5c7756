//! The store and the verbs that read and write records. One engine is enough for these.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

fn start() -> Berth<'static> {
    Berth::start(Engine::shared(Kind::Docker))
}

fn conversation(name: &str, spec: Value) -> Value {
    record(
        "Conversation",
        name,
        merged(json!({"platform": "slack"}), spec),
    )
}

#[test]
fn a_second_daemon_on_the_same_state_is_refused() {
    let berth = start();
    assert_contains!(berth.cli("serve").fails(1), "another daemon");
    let elsewhere = berth
        .cli("serve --new-install")
        .env("BERTH_DIR", berth.path("other"))
        .env("BERTH_DB", berth.state.join("berth.db"))
        .fails(1);
    assert_contains!(elsewhere, "another daemon", "berth.db");
    berth.cli("get conversation one").ok();
}

#[test]
fn a_database_from_a_newer_version_is_refused_and_left_alone() {
    let mut berth = start();
    berth.shut_down();
    let path = berth.state.join("berth.db");
    rusqlite::Connection::open(&path)
        .unwrap()
        .pragma_update(None, "user_version", 999)
        .unwrap();
    let before = fs::read(&path).unwrap();
    assert_contains!(berth.cli("serve").fails(1), "newer version");
    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn state_is_private_and_an_acknowledged_write_is_durable() {
    let mut berth = start();
    for file in ["", "berth.db", "berth.sock"] {
        assert_eq!(
            fs::metadata(berth.state.join(file))
                .unwrap()
                .permissions()
                .mode()
                & 0o077,
            0,
            "{file}"
        );
    }
    berth.declare("two", json!({"id": "19:Zürich@thread"}));
    berth.crash();
    assert_contains!(berth.cli("get conversations").fails(1), "berth serve");
    berth.serve();
    assert_contains!(
        berth.cli("get conversations -o wide").ok(),
        "19:Zürich@thread"
    );
}

#[test]
fn apply_is_all_or_nothing_and_points_at_the_line() {
    let berth = start();
    let outcome = berth.feed(
        "apply -f -",
        &[
            conversation("good", json!({})),
            conversation("bad", json!({"profile": "nope"})),
        ],
    );
    assert_contains!(
        outcome.stderr,
        "<stdin>:4:",
        "unknown profile `nope`",
        "nothing was changed"
    );
    assert_eq!(
        berth.cli("get conversations -o name").ok(),
        "conversation/one"
    );
    assert_contains!(
        berth
            .feed("apply -f -", &[conversation("one", json!({"id": "other"}))])
            .stderr,
        "cannot be changed"
    );
}

#[test]
fn what_get_prints_can_be_applied_again() {
    let berth = start();
    berth.declare("one", json!({"limits": {"memory": "1.5g", "cpus": "500m"}, "env": {"A": "007", "B": "no", "C": "", "D": "~", "E": "1e3", "F": "a\nb"}}));
    for (selection, format) in [
        ("conversation one", "yaml"),
        ("conversations", "yaml"),
        ("conversations", "json"),
        ("runtime default", "yaml"),
    ] {
        fs::write(
            berth.path("exported"),
            berth.cli(&format!("get {selection} -o {format}")).ok(),
        )
        .unwrap();
        assert_contains!(berth.cli("apply -f exported").ok(), "unchanged");
    }
}

#[test]
fn prune_removes_only_what_its_manager_applied() {
    let berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0")
        .started();
    let bot = berth.connector("bot", json!({"platforms": ["slack"]}));
    bot.post("conversations", conversation("theirs", json!({})));
    let kept = [
        berth.runtime_record(json!({})),
        record("Connector", "bot", json!({"platforms": ["slack"]})),
    ];
    assert_contains!(
        berth.feed("apply --prune -f -", &kept).stdout,
        "conversation/one deleted"
    );
    assert_eq!(
        berth.cli("get conversations -o name").ok(),
        "conversation/theirs"
    );
    assert_contains!(berth.feed("apply --prune -f -", &[]).stderr, "no records");
}

#[test]
fn users_text_cannot_steer_the_terminal() {
    let berth = start();
    berth.declare(
        "odd",
        json!({"id": "\u{1b}[2J", "env": {"A": "\u{1b}]0;x\u{7}"}}),
    );
    for verb in ["get conversations -o wide", "describe conversation odd"] {
        let shown = berth.cli(verb).ok();
        assert!(
            shown.contains(r"\u{1b}[2J") && !shown.contains('\u{1b}'),
            "{shown}"
        );
    }
}

#[test]
fn get_selects_and_watches() {
    let berth = start();
    let mut labelled = conversation("two", json!({}));
    labelled["metadata"]["labels"] = json!({"team": "eng"});
    berth.apply(&[labelled]);
    assert_eq!(
        berth.cli("get conv -l team=eng -o name").ok(),
        "conversation/two"
    );
    let mut watch = Job::spawn(&mut berth.cli("get conversation two -w"));
    assert_contains!(watch.line(), "PHASE");
    berth.cli("wake two").ok();
    while !watch.line().contains("Idle") {}
    assert!(
        berth
            .log()
            .lines()
            .any(|line| line.contains(r#""reason":"Started""#) && line.contains("wake needs it"))
    );
}
