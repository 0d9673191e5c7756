//! Desired state through the API, as a connector writes and follows it.

use super::*;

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

/// The next change, as its type, its object's name and its version.
fn next(watch: &mut impl Iterator<Item = String>) -> (String, String) {
    let change: Value = serde_json::from_str(&watch.next().unwrap()).unwrap();
    let metadata = &change["object"]["metadata"];
    (
        format!("{} {}", text(&change["type"]), text(&metadata["name"])),
        text(&metadata["resourceVersion"]),
    )
}

#[test]
fn records_are_created_replaced_patched_and_deleted() {
    let daemon = Daemon::start();
    let (code, created) = daemon.send(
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
        daemon.refusal("POST", "conversations", conversation("two", json!({}))),
        "409 AlreadyExists"
    );

    // A change of status conflicts with nothing; a write does.
    daemon.sh("two", "true");
    let edited = merged(
        created,
        json!({"spec": {"idleTimeout": "1h", "env": {"A": "1", "B": "2"}}}),
    );
    assert_eq!(
        daemon.ok("PUT", "conversations/two", Some(edited.clone()))["metadata"]["generation"],
        2
    );
    assert_eq!(
        daemon.refusal("PUT", "conversations/two", edited.clone()),
        "409 Conflict"
    );
    let stale = json!({"metadata": {"resourceVersion": edited["metadata"]["resourceVersion"]}, "spec": {"state": "Stopped"}});
    assert_eq!(
        daemon.refusal("PATCH", "conversations/two", stale),
        "409 Conflict"
    );
    assert_eq!(
        daemon.refusal(
            "DELETE",
            "conversations/two",
            json!({"preconditions": {"uid": "other"}})
        ),
        "409 Conflict"
    );

    let patched = daemon.ok(
        "PATCH",
        "conversations/two",
        Some(json!({"spec": {"idleTimeout": null, "env": {"A": null}}})),
    );
    assert_eq!(
        patched["spec"],
        json!({"platform": "slack", "env": {"B": "2"}})
    );
    let (code, status) = daemon.send(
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

    daemon.ok("DELETE", "conversations/two", None);
    assert_eq!(
        daemon.refusal("PUT", "conversations/two", conversation("two", json!({}))),
        "404 NotFound"
    );
}

#[test]
fn a_dry_run_checks_and_changes_nothing() {
    let daemon = Daemon::start();
    daemon.post("conversations?dryRun=All", conversation("two", json!({})));
    assert_eq!(
        daemon.ok(
            "PATCH",
            "conversations/one?dryRun=All",
            Some(json!({"spec": {"state": "Stopped"}}))
        )["spec"]["state"],
        "Stopped"
    );
    daemon.ok("DELETE", "conversations/one?dryRun=All", None);
    assert_eq!(
        daemon.refusal(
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
            daemon.refusal("POST", &format!("{route}?dryRun=All"), body),
            "400 BadRequest"
        );
    }
    assert_eq!(daemon.engine.containers(), []);
    let list = daemon.get("conversations");
    assert_eq!(
        (names(&list), &list["items"][0]["spec"]),
        (vec!["one".into()], &json!({"platform": "slack"}))
    );
}

#[test]
fn lists_are_selected_and_paged() {
    let daemon = Daemon::start();
    daemon.apply(&["a", "b", "c", "d", "e"].map(|name| {
        conversation(
            name,
            json!({"team": if name == "c" { "ops" } else { "eng" }}),
        )
    }));
    let page = |token: &str| {
        daemon.get(&format!(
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
            daemon
                .send("GET", &format!("conversations?{unfit}"), None)
                .0,
            400
        );
    }
    daemon.post("conversations/c/wake", json!({}));
    assert_eq!(
        names(&daemon.get("conversations?fieldSelector=status.phase%3DIdle")),
        ["c"]
    );
}

#[test]
fn a_watch_resumes_where_it_was_or_says_that_it_cannot() {
    let mut daemon = Daemon::start();
    eventually("the status has settled", || {
        items(&daemon.status("conversations/one")["conditions"])
            .iter()
            .any(|it| it["type"] == "ImageReady" && it["status"] == "True")
    });
    let version = text(&daemon.get("conversations")["metadata"]["resourceVersion"]);
    let mut first = daemon.watch(&format!("labelSelector=team&resourceVersion={version}"));
    daemon.apply(&[conversation("two", json!({"team": "eng"}))]);
    let (change, version) = next(&mut first);
    assert_eq!(change, "ADDED two");
    drop(first);

    for labels in [json!({"team": "ops"}), json!({})] {
        daemon.apply(&[conversation("two", labels)]);
    }
    let mut resumed = daemon.watch(&format!("labelSelector=team&resourceVersion={version}"));
    assert_eq!(
        [next(&mut resumed).0, next(&mut resumed).0],
        ["MODIFIED two", "DELETED two"]
    );

    drop(resumed);
    daemon.restart();
    assert_contains!(
        daemon
            .watch(&format!("resourceVersion={version}"))
            .next()
            .unwrap(),
        "ERROR",
        "410"
    );
    assert_eq!(next(&mut daemon.watch("")).0, "ADDED one");
}

#[test]
fn a_watcher_that_never_reads_holds_up_nobody() {
    let daemon = Daemon::start();
    let mut stalled = daemon.watch("");
    stalled.next().unwrap();
    // The changes come to several times what the socket's buffers hold.
    let padding = json!({"metadata": {"annotations": {"padding": "x".repeat(2000)}}});
    for round in 0..4 {
        daemon.apply(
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
    daemon.sh("one", "true");
    assert_contains!(stalled.last().unwrap(), "Expired");
}

#[test]
fn a_record_and_the_versions_that_watches_keep_of_it_are_bounded() {
    let daemon = Daemon::start();
    let patch = |key: &str, size: usize| {
        let body = json!({"metadata": {"annotations": {key: "x".repeat(size)}}});
        daemon.send("PATCH", "conversations/one", Some(body))
    };
    let first = text(&patch("a", 900_000).1["metadata"]["resourceVersion"]);
    assert_eq!(patch("b", 900_000).0, 413);
    let large = merged(
        conversation("two", json!({})),
        json!({"spec": {"env": {"A": "x".repeat(1 << 20)}}}),
    );
    assert_eq!(
        daemon.refusal("POST", "apply", json!({"items": [large]})),
        "413 RequestEntityTooLarge"
    );

    assert_eq!(patch("b", 0).0, 200);
    assert_eq!(
        next(&mut daemon.watch(&format!("resourceVersion={first}"))).0,
        "MODIFIED one"
    );
    for size in 1..80 {
        patch("b", size);
    }
    assert_contains!(
        daemon
            .watch(&format!("resourceVersion={first}"))
            .next()
            .unwrap(),
        "Expired"
    );
}

#[test]
fn ensure_is_idempotent_and_its_names_are_readable_and_distinct() {
    let daemon = Daemon::start();
    let ensure = |body: Value| daemon.send("POST", "ensure", Some(body));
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

    let racing: Vec<_> = std::thread::scope(|scope| {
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
    let daemon = Daemon::start();
    let refusal = |body: &[u8]| {
        text(
            &serde_json::from_slice::<Value>(
                &daemon.bytes("POST", "conversations", body.to_vec()).1,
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
        daemon.refusal("POST", "nothing/here", json!({})),
        "404 NotFound"
    );
}

#[test]
fn a_patch_past_the_limits_is_refused_and_the_daemon_lives() {
    let daemon = Daemon::start();
    let refused = |patch: Value| {
        let (code, status) = daemon.send("PATCH", "conversations/one", Some(patch));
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
    daemon.ok("PATCH", "conversations/one", Some(nesting(20)));

    let deep = (0..100).fold(json!(1), |inner, _| json!({"status": inner}));
    assert_contains!(refused(deep), "422", "32 levels");
    let too_deep_to_parse = "{\"a\":".repeat(100_000);
    assert_eq!(
        daemon
            .bytes("PATCH", "conversations/one", too_deep_to_parse.into())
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
    assert_eq!(
        daemon.get("conversations/one")["spec"]["idleTimeout"],
        Value::Null
    );
    daemon.ok("PATCH", "conversations/one", Some(json!([set])));
    assert_eq!(daemon.get("conversations/one")["spec"]["idleTimeout"], "1m");
}
