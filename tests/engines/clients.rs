//! Clients that were written for Kubernetes and for OpenAPI, unchanged.

use std::process::Command;

use crate::support::*;

/// A daemon whose kubeconfig lies where clients look for it.
fn start() -> Berth<'static> {
    let berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0")
        .started();
    fs::create_dir(berth.path(".kube")).unwrap();
    fs::write(berth.path(".kube/config"), berth.cli("kubeconfig").ok()).unwrap();
    berth
}

fn kubectl(berth: &Berth, arguments: &str) -> Command {
    let mut command = berth.command("kubectl");
    command.args(arguments.split(' '));
    command
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[test]
fn kubectl_reads() {
    let berth = start();
    let kubectl = |arguments| kubectl(&berth, arguments);
    assert_eq!(
        words(&kubectl("api-resources -o name").ok()),
        [
            "connectors",
            "conversations",
            "events",
            "images",
            "leases",
            "profiles",
            "runs",
            "runtimes",
            "secrets",
            "threads"
        ]
        .map(|plural| format!("{plural}.berth"))
    );

    let mut watch = Job::spawn(&mut kubectl("get conversations -w"));
    assert_eq!(
        words(&watch.line()),
        words("NAME PLATFORM PHASE REASON LEASES STOPS IN AGE")
    );
    assert_eq!(words(&watch.line())[..3], ["one", "slack", "Stopped"]);
    let run = berth.detach("one", "sleep 900");
    while words(&watch.line())[2] != "Busy" {}

    berth.wait_for(&format!("runs/{run}"), "Running");
    assert_eq!(
        words(&kubectl("get runs --no-headers").ok())[..3],
        [&run, "one", "Running"]
    );
    assert_contains!(
        kubectl("get conversation one -o wide").ok(),
        "MANAGER",
        "cli"
    );
    assert_contains!(
        kubectl("describe conversation one").ok(),
        "Platform:",
        "slack",
        "Busy"
    );
    assert_contains!(
        kubectl("explain conversation.spec.idleTimeout").ok(),
        "How long a container stays up"
    );
    assert_contains!(
        kubectl("get conversation absent").fails(1),
        "NotFound",
        "absent"
    );
}

#[test]
fn kubectl_writes_and_waits() {
    let berth = start();
    let kubectl = |arguments| kubectl(&berth, arguments);
    let apply = |spec: Value| {
        let record = record(
            "Conversation",
            "two",
            merged(json!({"platform": "slack"}), spec),
        );
        fs::write(berth.path("two.json"), record.to_string()).unwrap();
        kubectl("apply -f two.json")
    };
    let two = || berth.api().get("conversations/two");
    assert_eq!(
        apply(json!({"env": {"A": "1"}})).ok(),
        "conversation.berth/two created"
    );
    assert_eq!(
        apply(json!({"idleTimeout": "1h"})).ok(),
        "conversation.berth/two configured"
    );
    assert_eq!(
        apply(json!({"idleTimeout": "1h"})).ok(),
        "conversation.berth/two unchanged"
    );
    assert_eq!(kubectl("diff -f two.json").ok(), "");
    assert_contains!(
        apply(json!({"idleTimout": "2h"})).fails(1),
        "idleTimout",
        "idleTimeout"
    );
    assert_eq!(
        two()["spec"],
        json!({"platform": "slack", "idleTimeout": "1h"})
    );

    kubectl("label conversation two team=eng").ok();
    assert_eq!(
        kubectl("get conversations -l team=eng -o name").ok(),
        "conversation.berth/two"
    );

    let mut waits = [
        "--for=condition=Ready",
        "--for=jsonpath={.status.phase}=Idle",
    ]
    .map(|until| Job::spawn(kubectl("wait conversation/two --timeout=90s").arg(until)));
    kubectl(r#"patch conversation two -p {"spec":{"state":"Running"}}"#).ok();
    for wait in &mut waits {
        assert_eq!(wait.ok(), "conversation.berth/two condition met");
    }
    berth.container("two");

    assert_contains!(kubectl("delete conversation two").ok(), "deleted");
    assert_eq!(berth.api().send("GET", "conversations/two", None).0, 404);
}

#[test]
fn the_python_client_lists_patches_and_watches() {
    let berth = start();
    berth.declare("two", json!({}));
    let printed = berth
        .command("python3")
        .arg(repository().join("tests/clients/kubernetes_client.py"))
        .ok();
    assert_eq!(
        printed.lines().collect::<Vec<_>>(),
        [
            "pages: ['one'] ['two']",
            "patched: 1h",
            "selected: ['two']",
            "watched: ADDED two",
            "watched: DELETED two"
        ]
    );
}

#[test]
fn schemathesis_finds_no_server_error_and_no_answer_that_breaks_the_document() {
    let (berth, folder) = (start(), repository().join("tests/clients"));
    berth.declare("two", json!({}));
    let run = berth.detach("one", "echo out; touch $BERTH_ARTIFACTS/file");
    berth.wait_for(&format!("runs/{run}"), "Exited");
    let lease = berth.api().post(
        "leases",
        json!({"spec": {"conversation": "one", "holder": "test", "ttl": "1h"}}),
    );
    let token = berth.cli("token create --operator").ok();
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    berth
        .command("schemathesis")
        .env("SCHEMATHESIS_HOOKS", folder.join("schemathesis_hooks.py"))
        .envs([("RUN", run), ("LEASE", text(&lease["metadata"]["name"]))])
        .arg("--config-file")
        .arg(folder.join("schemathesis.toml"))
        .args(["run", &format!("{}/openapi/v3/apis/berth/v1", berth.url()), "--checks", checks])
        .args(["--header", &format!("Authorization: Bearer {token}")])
        .arg("--tls-verify")
        .arg(berth.state.join("tls/ca.crt"))
        .args(words(
            "--phases coverage,fuzzing --max-examples 20 --no-shrink --suppress-health-check all --no-color",
        ))
        .ok();
    // Had the run lost its token or its conversation, it would have passed on refusals alone.
    berth.sh("one", "true").ok();
    berth.api_with(&token).get("conversations/one");
}
