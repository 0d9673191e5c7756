//! Desired state through the API, as a connector writes and follows it.

use crate::support::*;

fn start() -> Berth<'static> {
    Berth::start(Engine::shared(Kind::Docker))
}

fn conversation(name: &str, labels: Value) -> Value {
    merged(
        record("Conversation", name, json!({"platform": "slack"})),
        json!({"metadata": {"labels": labels}}),
    )
}

fn names(list: &Value) -> Vec<String> {
    items(&list["items"])
        .iter()
        .map(|item| text(&item["metadata"]["name"]))
        .collect()
}

fn watch(berth: &Berth, query: &str) -> Job {
    Job::spawn(
        &mut berth
            .api()
            .curl("GET", &format!("conversations?watch=true&{query}")),
    )
}

/// The next change, as its type, its object's name and its version.
fn next(watch: &mut Job) -> (String, String) {
    let change: Value = serde_json::from_str(&watch.line()).unwrap();
    let metadata = &change["object"]["metadata"];
    (
        format!("{} {}", text(&change["type"]), text(&metadata["name"])),
        text(&metadata["resourceVersion"]),
    )
}

#[test]
fn records_are_created_replaced_patched_and_deleted() {
    let berth = start();
    let api = berth.api();
    let (code, created) = api.send(
        "POST",
        "conversations",
        Some(conversation("two", json!({}))),
    );
    assert_eq!(
        (
            code,
            &created["metadata"]["generation"],
            &created["status"]["phase"]
        ),
        (201, &json!(1), &json!("Stopped"))
    );
    assert_eq!(
        api.refusal("POST", "conversations", conversation("two", json!({}))),
        "409 AlreadyExists"
    );

    // A change of status conflicts with nothing; a write does.
    berth.sh("two", "true").ok();
    let edited = merged(
        created,
        json!({"spec": {"idleTimeout": "1h", "env": {"A": "1", "B": "2"}}}),
    );
    assert_eq!(
        api.ok("PUT", "conversations/two", Some(edited.clone()))["metadata"]["generation"],
        2
    );
    assert_eq!(
        api.refusal("PUT", "conversations/two", edited.clone()),
        "409 Conflict"
    );
    let stale = json!({"metadata": {"resourceVersion": edited["metadata"]["resourceVersion"]}, "spec": {"state": "Stopped"}});
    assert_eq!(
        api.refusal("PATCH", "conversations/two", stale),
        "409 Conflict"
    );
    assert_eq!(
        api.refusal(
            "DELETE",
            "conversations/two",
            json!({"preconditions": {"uid": "other"}})
        ),
        "409 Conflict"
    );

    let patched = api.ok(
        "PATCH",
        "conversations/two",
        Some(json!({"spec": {"idleTimeout": null, "env": {"A": null}}})),
    );
    assert_eq!(
        patched["spec"],
        json!({"platform": "slack", "env": {"B": "2"}})
    );
    let (code, status) = api.send(
        "PATCH",
        "conversations/two",
        Some(json!({"spec": {"idleTimout": "1m"}})),
    );
    assert_eq!(
        (
            code,
            &status["kind"],
            &status["details"]["causes"][0]["field"]
        ),
        (422, &json!("Status"), &json!("spec.idleTimout"))
    );

    api.ok("DELETE", "conversations/two", None);
    assert_eq!(
        api.refusal("PUT", "conversations/two", conversation("two", json!({}))),
        "404 NotFound"
    );
}

#[test]
fn a_dry_run_checks_and_changes_nothing() {
    let berth = start();
    let api = berth.api();
    api.post("conversations?dryRun=All", conversation("two", json!({})));
    assert_eq!(
        api.ok(
            "PATCH",
            "conversations/one?dryRun=All",
            Some(json!({"spec": {"state": "Stopped"}}))
        )["spec"]["state"],
        "Stopped"
    );
    api.ok("DELETE", "conversations/one?dryRun=All", None);
    assert_eq!(
        api.refusal(
            "PATCH",
            "conversations/one?dryRun=All",
            json!({"spec": {"profile": "nope"}})
        ),
        "422 Invalid"
    );
    let lease = json!({"spec": {"conversation": "one", "holder": "test", "ttl": "1h"}});
    for (route, body) in [
        ("leases", lease),
        ("conversations/one/wake", json!({})),
        ("conversations/one/purge", json!({})),
    ] {
        assert_eq!(
            api.refusal("POST", &format!("{route}?dryRun=All"), body),
            "400 BadRequest"
        );
    }
    assert_eq!(berth.all_containers(), [Value::Null; 0]);
    let list = api.get("conversations");
    assert_eq!(
        (names(&list), &list["items"][0]["spec"]),
        (vec!["one".into()], &json!({"platform": "slack"}))
    );
}

#[test]
fn lists_are_selected_and_paged() {
    let berth = start();
    berth.apply(&["a", "b", "c", "d", "e"].map(|name| {
        conversation(
            name,
            json!({"team": if name == "c" { "ops" } else { "eng" }}),
        )
    }));
    let page = |token: &str| {
        berth.api().get(&format!(
            "conversations?labelSelector=team%3Deng&limit=2&continue={token}"
        ))
    };
    let first = page("");
    let second = page(&text(&first["metadata"]["continue"]));
    assert_eq!([names(&first), names(&second)], [["a", "b"], ["d", "e"]]);
    assert_eq!(
        second["metadata"],
        json!({"resourceVersion": first["metadata"]["resourceVersion"]})
    );
    for unfit in [
        "labelSelector=a%20like%20(b)",
        "fieldSelector=spec.conversation%3Da",
    ] {
        assert_eq!(
            berth
                .api()
                .send("GET", &format!("conversations?{unfit}"), None)
                .0,
            400
        );
    }
    berth.cli("wake c").ok();
    assert_eq!(
        names(
            &berth
                .api()
                .get("conversations?fieldSelector=status.phase%3DIdle")
        ),
        ["c"]
    );
}

#[test]
fn a_watch_resumes_where_it_was_or_says_that_it_cannot() {
    let mut berth = start();
    eventually("the status has settled", || {
        berth.condition("one", "ImageReady")["status"] == "True"
    });
    let version = text(&berth.api().get("conversations")["metadata"]["resourceVersion"]);
    let mut first = watch(
        &berth,
        &format!("labelSelector=team&resourceVersion={version}"),
    );
    berth.apply(&[conversation("two", json!({"team": "eng"}))]);
    let (change, version) = next(&mut first);
    assert_eq!(change, "ADDED two");
    drop(first);

    [json!({"team": "ops"}), json!({})]
        .into_iter()
        .for_each(|labels| drop(berth.apply(&[conversation("two", labels)])));
    let mut resumed = watch(
        &berth,
        &format!("labelSelector=team&resourceVersion={version}"),
    );
    assert_eq!(
        [next(&mut resumed).0, next(&mut resumed).0],
        ["MODIFIED two", "DELETED two"]
    );

    berth.restart();
    assert_contains!(
        watch(&berth, &format!("resourceVersion={version}")).line(),
        "ERROR",
        "410"
    );
    assert_eq!(next(&mut watch(&berth, "")).0, "ADDED one");
}

#[test]
fn a_watcher_that_never_reads_holds_up_nobody() {
    let berth = start();
    let mut stalled = watch(&berth, "");
    stalled.line();
    // The changes come to several times what the socket's buffers hold.
    let padding = json!({"metadata": {"annotations": {"padding": "x".repeat(2000)}}});
    for round in 0..4 {
        berth.apply(
            &(0..1500)
                .map(|index| {
                    merged(
                        conversation(&format!("c{index}"), json!({"round": round})),
                        padding.clone(),
                    )
                })
                .collect::<Vec<_>>(),
        );
    }
    berth.sh("one", "true").ok();
    assert_contains!(stalled.outcome().stdout.lines().last().unwrap(), "Expired");
}

#[test]
fn a_record_and_the_versions_that_watches_keep_of_it_are_bounded() {
    let berth = start();
    let patch = |key: &str, size: usize| {
        let body = json!({"metadata": {"annotations": {key: "x".repeat(size)}}});
        berth.api().send("PATCH", "conversations/one", Some(body))
    };
    let first = text(&patch("a", 900_000).1["metadata"]["resourceVersion"]);
    assert_eq!(patch("b", 900_000).0, 413);
    let large = merged(
        conversation("two", json!({})),
        json!({"spec": {"env": {"A": "x".repeat(1 << 20)}}}),
    );
    assert_eq!(
        berth
            .api()
            .refusal("POST", "apply", json!({"items": [large]})),
        "413 RequestEntityTooLarge"
    );

    assert_eq!(patch("b", 0).0, 200);
    assert_eq!(
        next(&mut watch(&berth, &format!("resourceVersion={first}"))).0,
        "MODIFIED one"
    );
    (1..80).for_each(|size| drop(patch("b", size)));
    assert_contains!(
        watch(&berth, &format!("resourceVersion={first}")).line(),
        "Expired"
    );
}

#[test]
fn ensure_is_idempotent_and_its_names_are_readable_and_distinct() {
    let berth = start();
    let ensure = |body: Value| berth.api().send("POST", "ensure", Some(body));
    let long = format!("19:{}@thread.tacv2;messageid=", "3f9c_Zürich".repeat(20));
    let made =
        ["1", "2"].map(|last| ensure(json!({"platform": "teams", "id": format!("{long}{last}")})));
    let [first, second] = made
        .each_ref()
        .map(|(code, made)| (assert_eq!(*code, 201), text(&made["metadata"]["name"])).1);
    assert!(
        first != second && first.starts_with("teams-19-3f9c-z-rich") && first.len() <= 63,
        "{first}"
    );

    let (code, again) =
        ensure(json!({"platform": "teams", "id": format!("{long}1"), "idleTimeout": "1h"}));
    assert_eq!(
        (code, &again["spec"], &again["metadata"]["uid"]),
        (200, &made[0].1["spec"], &made[0].1["metadata"]["uid"])
    );
    assert_eq!(
        ensure(json!({"platform": "slack", "id": "one"})).1["metadata"]["name"],
        "one"
    );

    let racing: Vec<_> = thread::scope(|scope| {
        let racers: Vec<_> = (0..8)
            .map(|index| {
                scope.spawn(move || {
                    ensure(
                        json!({"platform": "slack", "id": "C1", "title": format!("#Eng {index}")}),
                    )
                })
            })
            .collect();
        racers
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .collect()
    });
    assert_eq!(racing.iter().filter(|(code, _)| *code == 201).count(), 1);
    assert!(
        racing
            .iter()
            .all(|(_, found)| found["metadata"]["uid"] == racing[0].1["metadata"]["uid"])
    );
}

#[test]
fn bad_and_oversized_bodies_are_refused_as_a_status() {
    let berth = start();
    let refusal = |body: &[u8]| {
        text(
            &serde_json::from_slice::<Value>(
                &berth.api().bytes("POST", "conversations", Some(body)).1,
            )
            .unwrap()["reason"],
        )
    };
    assert_eq!(
        [
            refusal(b"{"),
            refusal(&[b'['; 100_000]),
            refusal(&vec![b' '; (1 << 20) + 1])
        ],
        ["BadRequest", "BadRequest", "RequestEntityTooLarge"]
    );
    assert_eq!(
        berth.api().refusal("POST", "nothing/here", json!({})),
        "404 NotFound"
    );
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
fn a_patch_past_the_limits_is_refused_and_the_daemon_lives() {
    let berth = start();
    let api = berth.api();
    let refused = |patch: Value| {
        let (code, status) = api.send("PATCH", "conversations/one", Some(patch));
        format!("{code} {}", status["message"])
    };
    let nesting = |rounds: usize| {
        let mut steps = vec![json!({"op": "add", "path": "/status", "value": {}})];
        for _ in 0..rounds {
            steps.push(json!({"op": "add", "path": "/b", "value": {}}));
            steps.push(json!({"op": "move", "from": "/status", "path": "/b/a"}));
            steps.push(json!({"op": "move", "from": "/b", "path": "/status"}));
        }
        json!(steps)
    };
    assert_contains!(refused(nesting(6000)), "422", "1000 steps");
    assert_contains!(refused(nesting(300)), "422", "32 levels");
    api.ok("PATCH", "conversations/one", Some(nesting(20)));

    let deep = (0..100).fold(json!(1), |inner, _| json!({"status": inner}));
    assert_contains!(refused(deep), "422", "32 levels");
    let too_deep_to_parse = "{\"a\":".repeat(100_000);
    assert_eq!(
        api.bytes(
            "PATCH",
            "conversations/one",
            Some(too_deep_to_parse.as_bytes())
        )
        .0,
        400
    );
    let doubling = vec![json!({"op": "copy", "from": "/spec", "path": "/spec/spec"}); 60];
    assert_contains!(refused(json!(doubling)), "400", "`copy`");
    let large_move = json!([
        {"op": "add", "path": "/b", "value": vec![0; 60_000]},
        {"op": "move", "from": "/b", "path": "/status"},
    ]);
    assert_contains!(refused(large_move), "422", "100000 values");

    let set = json!({"op": "add", "path": "/spec/idleTimeout", "value": "1m"});
    assert_contains!(
        refused(json!([set, {"op": "remove", "path": "/nothing"}])),
        "422",
        "step 2"
    );
    assert_eq!(idle_timeout(&berth), Value::Null);
    api.ok("PATCH", "conversations/one", Some(json!([set])));
    assert_eq!(idle_timeout(&berth), "1m");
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
