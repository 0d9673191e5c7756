//! Desired state through the real binary. src/tests/api.rs has the details of the API.

use crate::support::*;

fn start() -> Berth<'static> {
    Berth::start(Engine::shared(Kind::Docker))
}

#[test]
fn a_record_is_written_selected_and_watched_with_curl() {
    let berth = start();
    let api = berth.api();
    let mut watch = Job::spawn(&mut api.curl("GET", "conversations?watch=true&labelSelector=team"));
    let made = api.post("ensure", json!({"platform": "slack", "id": "C1"}));
    let path = format!("conversations/{}", text(&made["metadata"]["name"]));
    api.ok(
        "PATCH",
        &path,
        Some(json!({"metadata": {"labels": {"team": "eng"}}})),
    );
    assert_contains!(watch.line(), "ADDED", "C1");
    assert_eq!(api.refusal("PUT", &path, made), "409 Conflict");
    api.ok("DELETE", &format!("{path}?dryRun=All"), None);
    assert_eq!(
        items(&api.get("conversations?labelSelector=team")["items"]).len(),
        1
    );
    api.ok("DELETE", &path, None);
    while !watch.line().contains("DELETED") {}
}

/// Saves what `berth get` prints of the conversation `one` in a file of `to`.
fn export(from: &Berth, to: &Berth) {
    fs::write(
        to.path("one.yaml"),
        from.cli("get conversation one -o yaml").ok(),
    )
    .unwrap();
}

fn idle_timeout(berth: &Berth) -> Value {
    berth.api().get("conversations/one")["spec"]["idleTimeout"].take()
}

#[test]
fn a_stale_export_undoes_no_change_unless_it_is_forced() {
    let berth = start();
    berth.declare("one", json!({"idleTimeout": "1m"}));
    export(&berth, &berth);
    // A change of status is no conflict, and neither is the file's own first apply.
    berth.sh("one", "true").ok();
    let edited = fs::read_to_string(berth.path("one.yaml"))
        .unwrap()
        .replace("idleTimeout: 1m", "idleTimeout: 2m");
    fs::write(berth.path("one.yaml"), edited).unwrap();
    assert_eq!(
        berth.cli("apply -f one.yaml").ok(),
        "conversation/one configured"
    );
    assert_eq!(
        berth.cli("apply -f one.yaml").ok(),
        "conversation/one unchanged"
    );

    berth.declare("one", json!({"idleTimeout": "3m"}));
    for command in ["apply -f one.yaml --dry-run", "apply -f one.yaml"] {
        assert_contains!(
            berth.cli(command).fails(1),
            "conversation/one has changed",
            "--force"
        );
    }
    assert_eq!(idle_timeout(&berth), "3m");

    berth.cli("delete conversation one").ok();
    berth.declare("one", json!({"idleTimeout": "4m"}));
    assert_contains!(berth.cli("apply -f one.yaml").fails(1), "has changed");
    berth.cli("apply -f one.yaml --force").ok();
    assert_eq!(idle_timeout(&berth), "2m");

    berth.cli("delete conversation one").ok();
    assert_eq!(
        berth.cli("apply -f one.yaml").ok(),
        "conversation/one created"
    );
}

#[test]
fn an_export_applies_on_another_install_whose_versions_are_later() {
    let (older, newer) = (start(), start());
    older.declare("one", json!({"idleTimeout": "1m"}));
    export(&older, &newer);
    assert_eq!(
        newer.cli("apply -f one.yaml").ok(),
        "conversation/one configured"
    );
    assert_eq!(idle_timeout(&newer), "1m");
}

#[test]
fn a_stored_bridge_that_ignores_an_allow_list_holds_up_no_other_write() {
    let mut berth = start();
    let defaults = json!({"defaults": {"network": {"allow": ["a.test"]}}});
    berth.runtime(defaults.clone());
    berth.declare("one", json!({"network": {"mode": "None"}}));
    berth.shut_down();
    // Berth 0.1.0 accepted this.
    let database = rusqlite::Connection::open(berth.state.join("berth.db")).unwrap();
    let to_bridge = "UPDATE objects SET body = replace(body, 'None', 'Bridge') WHERE resource = 'conversations'";
    assert_eq!(database.execute(to_bridge, []).unwrap(), 1);
    drop(database);
    berth.serve();

    berth.runtime(merged(defaults, json!({"maxRunning": 3})));
    berth.apply(&[record("Profile", "other", json!({}))]);
    berth.declare("two", json!({}));
    for (name, spec) in [
        ("one", json!({"idleTimeout": "1m"})),
        ("two", json!({"network": {"mode": "Bridge"}})),
    ] {
        let patch = json!({"spec": spec});
        assert_eq!(
            berth
                .api()
                .refusal("PATCH", &format!("conversations/{name}"), patch),
            "422 Invalid"
        );
    }
    berth.declare(
        "one",
        json!({"network": {"mode": "Bridge", "allow": "unlimited"}}),
    );

    // A list that arrives later would be ignored just the same.
    berth.runtime(json!({}));
    berth.declare("two", json!({"network": {"mode": "Bridge"}}));
    let with_list = berth.runtime_record(json!({"defaults": {"network": {"allow": []}}}));
    assert_contains!(
        berth.feed("apply -f -", &[with_list]).stderr,
        "conversation/two",
        "allow: unlimited"
    );
}
