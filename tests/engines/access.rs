//! Who may do what over TLS.

use std::{collections::BTreeMap, process::Command};

use crate::support::*;

on_every_engine!(a_secret_is_kept_nowhere,);

fn start(engine: &Engine) -> Berth<'_> {
    Berth::new(engine).with("--listen 127.0.0.1:0").started()
}

/// Every route that a connector may call, with what it gets for a slack conversation, run or lease: when
/// those are its own, when they are another's and it does not speak for admins, and when its platform is another. All other
/// routes are the operator's. `ok` is any answer but 401, 403 and 404.
const CONNECTORS: &str = "
    GET /version ok ok ok
    GET /livez ok ok ok
    GET /readyz ok ok ok
    GET /metrics ok ok ok
    GET /api ok ok ok
    GET /api/v1 ok ok ok
    GET /openapi/v2 ok ok ok
    GET /apis ok ok ok
    GET /apis/berth ok ok ok
    GET /apis/berth/v1 ok ok ok
    GET /openapi/v3 ok ok ok
    GET /openapi/v3/apis/berth/v1 ok ok ok
    GET conversations ok ok ok
    POST conversations ok ok 403
    GET conversations/{name} ok ok 404
    PUT conversations/{name} ok ok 404
    PATCH conversations/{name} ok ok 404
    DELETE conversations/{name} ok ok 404
    POST ensure ok ok 403
    POST conversations/{name}/wake ok ok 404
    POST conversations/{name}/stop ok ok 404
    POST conversations/{name}/exec ok ok 404
    POST conversations/{name}/runs ok ok 404
    GET conversations/{name}/run ok ok 404
    GET conversations/{name}/forward ok ok 404
    GET conversations/{name}/ssh ok ok 404
    GET conversations/{name}/files ok ok 404
    PUT conversations/{name}/files ok ok 404
    DELETE conversations/{name}/files ok  ok  404
    GET conversations/{name}/files/stat ok  ok  404
    GET conversations/{name}/files/list ok  ok  404
    POST conversations/{name}/files/folder ok  ok  404
    POST conversations/{name}/files/rename ok  ok  404
    GET conversations/{name}/snapshots ok  ok  404
    POST conversations/{name}/snapshots ok  ok  404
    DELETE conversations/{name}/snapshots/{id} ok  ok  404
    GET conversations/{name}/snapshots/{id}/diff ok  ok  404
    POST conversations/{name}/snapshots/{id}/restore ok  ok  404
    POST conversations/{name}/fork  ok  ok  404
    POST conversations/{name}/undo  404 404 404
    GET conversations/{name}/thread ok 403 404
    POST conversations/{name}/thread/sudo ok 403 404
    POST conversations/{name}/thread/exec ok 403 404
    POST conversations/{name}/thread/runs ok 403 404
    GET conversations/{name}/thread/run ok 403 404
    GET threads ok ok ok
    GET threads/{name} ok ok 404
    GET runs ok ok ok
    GET runs/{name} ok ok 404
    DELETE runs/{name} ok 403 404
    GET runs/{name}/attach ok 403 404
    GET runs/{name}/logs ok 403 404
    GET runs/{name}/wait ok 403 404
    POST runs/{name}/signal ok 403 404
    POST runs/{name}/kill ok 403 404
    POST runs/{name}/park ok 403 404
    POST runs/{name}/resume ok 403 404
    GET runs/{name}/artifacts ok 403 404
    GET runs/{name}/artifact ok 403 404
    GET leases ok ok ok
    POST leases ok ok 404
    GET leases/{name} ok ok 404
    POST leases/{name}/renew ok 403 404
    DELETE leases/{name} ok 403 404
    GET events ok ok ok
    GET events/{name} ok ok 404
";

/// Writes to these are dry runs, so that every caller finds the same records.
const KINDS: [&str; 6] = [
    "connectors",
    "conversations",
    "images",
    "profiles",
    "runtimes",
    "secrets",
];

/// The status code of one call, with a body and a query that the route accepts.
fn call(api: &Api, method: &str, route: &str, owner: &Api) -> String {
    let lease = json!({"spec": {"conversation": "chat", "holder": "test", "ttl": "1m"}});
    let name = match route.split('/').next().unwrap() {
        _ if !route.contains("{name}") => String::new(),
        "runs" => text(
            &owner.post(
                "conversations/chat/exec",
                // DELETE gets a run of its own, since the other routes are tried meanwhile.
                json!({"command": ["sh", "-c", "touch $BERTH_ARTIFACTS/file"], "idempotencyKey": method}),
            )["run"],
        ),
        "leases" => text(&owner.post("leases", lease.clone())["metadata"]["name"]),
        list @ ("events" | "threads") => text(&owner.get(list)["items"][0]["metadata"]["name"]),
        other => BTreeMap::from([("runtimes", "default"), ("connectors", "owner")])
            .get(other)
            .unwrap_or(&"chat")
            .to_string(),
    };
    let body = match route.rsplit('/').next().unwrap() {
        "exec" | "runs" => json!({"command": ["true"], "thread": "1"}),
        "sudo" => json!({"thread": "1", "sender": "slack:ADMIN", "sudo": false}),
        "ensure" => json!({"platform": "slack", "id": "chat"}),
        "leases" => lease,
        "fork" => json!({"name": "chat"}),
        "undo" => json!({"run": "none"}),
        "value" => json!({"value": "long enough"}),
        "conversations" => record("Conversation", "new", json!({"platform": "slack"})),
        "{name}" if method == "PUT" => record("Conversation", "chat", json!({"platform": "slack"})),
        _ => json!({}),
    };
    let query = match route.rsplit('/').next().unwrap() {
        "files" if method == "DELETE" => "path=.",
        "list" | "folder" => "path=.",
        "rename" => "path=file&to=file",
        "files" | "artifact" | "stat" => "path=file",
        "forward" => "port=1",
        "thread" => "thread=1",
        _ if method != "GET" && KINDS.contains(&route.trim_end_matches("/{name}")) => "dryRun=All",
        _ => "",
    };
    let mut path = route.replace("{name}", &name);
    if path.contains("{id}") {
        path = path.replace(
            "{id}",
            &text(&owner.post("conversations/chat/snapshots", json!({}))["id"]),
        );
    }
    let mut curl = api.curl(method, &format!("{path}?{query}"));
    curl.args(["--output", "/dev/null", "--write-out", "%{http_code}"]);
    if method != "GET" {
        curl.args(["--data-binary", &body.to_string()]);
    } else if ["/run", "/attach", "/ssh", "/forward"]
        .iter()
        .any(|ending| route.ends_with(ending))
    {
        let headers = [
            "Connection: Upgrade",
            "Upgrade: websocket",
            "Sec-WebSocket-Version: 13",
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
        ];
        curl.args(headers.iter().flat_map(|header| ["--header", header]))
            .args(["--max-time", "2"]);
    }
    let code = curl.outcome().stdout;
    assert!(
        code != "000" && !code.starts_with('5'),
        "{method} {route}: {code}"
    );
    if ["401", "403", "404"].contains(&&*code) {
        code
    } else {
        "ok".into()
    }
}

#[test]
fn every_route_against_every_kind_of_caller() {
    let berth = start(Engine::shared(Kind::Docker));
    let [owner, peer, stranger, revoked] = [
        ("owner", "slack"),
        ("peer", "slack"),
        ("stranger", "teams"),
        ("revoked", "slack"),
    ]
    .map(|(name, platform)| {
        berth.connector(
            name,
            json!({"platforms": [platform], "speaksForAdmins": name != "peer"}),
        )
    });
    berth.cli("token revoke revoked").ok();
    let (nobody, operator) = (
        berth.api_with("wrong"),
        berth.api_with(&berth.cli("token create --operator").ok()),
    );
    owner.post(
        "conversations",
        record("Conversation", "chat", json!({"platform": "slack"})),
    );
    berth.runtime(json!({"admins": ["slack:ADMIN"]}));
    berth
        .sh(
            "chat --thread 1 --claude 00000000-0000-0000-0000-000000000000",
            "touch file",
        )
        .ok();

    let mut table: BTreeMap<String, Vec<&str>> = CONNECTORS
        .trim()
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .map(|row| (row[..2].join(" "), row[2..].to_vec()))
        .collect();
    let document = berth.api().get("/openapi/v3/apis/berth/v1");
    let mut routes = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let route = path.trim_start_matches("/apis/berth/v1/");
        routes.extend(
            methods
                .as_object()
                .unwrap()
                .keys()
                .map(|method| (method.to_uppercase(), route))
                .map(|(method, route)| (table.remove(&format!("{method} {route}")), method, route)),
        );
    }
    assert!(table.is_empty(), "no such routes: {table:?}");
    thread::scope(|scope| {
        for share in routes.chunks(8) {
            let callers = [&owner, &peer, &stranger, &revoked, &nobody];
            let (owner, operator) = (&owner, &operator);
            scope.spawn(move || {
                for (row, method, route) in share {
                    let expected = [row.clone().unwrap_or(vec!["403"; 3]), vec!["401"; 2]].concat();
                    assert_eq!(
                        callers.map(|api| call(api, method, route, owner)),
                        &expected[..],
                        "{method} {route}"
                    );
                    assert!(
                        !["401", "403"].contains(&&*call(operator, method, route, owner)),
                        "{method} {route}"
                    );
                }
            });
        }
    });
    for list in ["conversations", "runs", "leases", "threads", "events"] {
        assert_eq!(
            (
                stranger.get(list)["items"].take(),
                peer.get(list)["items"][0].is_object()
            ),
            (json!([]), true),
            "{list}"
        );
    }
}

#[test]
fn a_connector_cannot_widen_access() {
    let berth = start(Engine::shared(Kind::Docker));
    berth.apply(&["default", "other", "wide"].map(|name| record("Profile", name, json!({}))));
    let bot = berth.connector(
        "bot",
        json!({"platforms": ["slack"], "profiles": ["default", "other"]}),
    );
    let chat = |spec: &Value| {
        record(
            "Conversation",
            "chat",
            merged(json!({"platform": "slack"}), spec.clone()),
        )
    };
    let widening = [
        json!({"mounts": [{"source": berth.shared("a"), "target": "/mnt/a"}]}),
        json!({"workspace": berth.shared("a")}),
        json!({"image": "other"}),
        json!({"limits": {"pids": "unlimited"}}),
        json!({"network": {"mode": "Bridge"}}),
        json!({"admin": true}),
        json!({"state": "Running"}),
        json!({"profile": "wide"}),
        json!({"platform": "teams"}),
    ];
    for spec in &widening {
        assert_eq!(
            bot.refusal("POST", "conversations", chat(spec)),
            "403 Forbidden",
            "{spec}"
        )
    }
    assert_eq!(
        bot.post("conversations", chat(&json!({})))["spec"]["profile"],
        "default"
    );
    for spec in &widening {
        assert_eq!(
            bot.refusal("PUT", "conversations/chat", chat(spec)),
            "403 Forbidden",
            "{spec}"
        );
        assert_eq!(
            bot.refusal("PATCH", "conversations/chat", json!({"spec": spec})),
            "403 Forbidden",
            "{spec}"
        );
    }
    assert_eq!(
        bot.refusal(
            "POST",
            "ensure",
            json!({"platform": "slack", "id": "new", "profile": "wide"})
        ),
        "403 Forbidden"
    );
    assert_eq!(
        bot.ok(
            "PATCH",
            "conversations/chat",
            Some(json!({"spec": {"profile": null}}))
        )["spec"]["profile"],
        "default"
    );

    // The operator's record is not the connector's to write, by force or otherwise. It may run work there.
    let env = json!({"spec": {"env": {"LD_PRELOAD": "/tmp/x.so"}}});
    assert_eq!(
        [
            bot.refusal("PATCH", "conversations/one", env.clone()),
            bot.refusal("PATCH", "conversations/one?force=true", env.clone())
        ],
        ["409 Conflict", "403 Forbidden"]
    );
    assert_eq!(
        bot.refusal("DELETE", "conversations/one", json!({})),
        "409 Conflict"
    );
    assert_eq!(
        bot.refusal("POST", "conversations/one/stop", json!({"force": true})),
        "403 Forbidden"
    );
    assert_eq!(
        bot.refusal(
            "POST",
            "conversations/one/exec",
            json!({"command": ["true"], "sender": "teams:U1"})
        ),
        "403 Forbidden"
    );

    // Its variables never reach the supervisor, and the operator's record adopts its own, HOME included.
    bot.ok("PATCH", "conversations/chat", Some(env));
    bot.post(
        "conversations/chat/exec",
        json!({"command": ["touch", "/home/agent/kept"]}),
    );
    assert!(
        !berth
            .engine
            .cli(&format!("inspect {}", berth.container("chat")))
            .ok()
            .contains("LD_PRELOAD")
    );
    berth.declare("chat", json!({}));
    berth.sh("chat", "test -e ~/kept").ok();
    assert_eq!(
        bot.refusal(
            "PATCH",
            "conversations/chat",
            json!({"spec": {"idleTimeout": "1h"}})
        ),
        "409 Conflict"
    );
}

#[test]
fn revocation_ends_open_streams_and_tokens_are_stored_hashed() {
    let mut berth = start(Engine::shared(Kind::Docker));
    berth.apply(&[record("Connector", "bot", json!({"platforms": ["slack"]}))]);
    let token = berth.cli("token create bot").ok();
    berth.restart();
    Command::new("grep")
        .args(["-r", &token])
        .arg(berth.path(""))
        .fails(1);

    let bot = berth.api_with(&token);
    let run = text(
        &bot.post(
            "conversations/one/runs",
            json!({"command": ["sh", "-c", "echo up; sleep 900"]}),
        )["metadata"]["name"],
    );
    let mut streams = [
        "conversations?watch=true".into(),
        format!("runs/{run}/logs?follow=true"),
    ]
    .map(|path: String| Job::spawn(&mut bot.curl("GET", &path)));
    for stream in &mut streams {
        assert_ne!(stream.line(), "");
    }
    let mut socket = bot.curl("GET", &format!("runs/{run}/attach"));
    let mut socket = Job::spawn(socket.args([
        "-H",
        "Connection: Upgrade",
        "-H",
        "Upgrade: websocket",
        "-H",
        "Sec-WebSocket-Version: 13",
        "-H",
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
    ]));
    socket.read(4);
    assert_eq!(berth.cli("token revoke bot").ok(), "1 token revoked");
    for stream in &mut streams {
        assert!(
            ![0, 28].contains(&stream.outcome().code),
            "it is cut off, and does not time out"
        )
    }
    assert_contains!(socket.outcome().stdout, "the token was revoked");
    assert_eq!(berth.status(&format!("runs/{run}"))["phase"], "Running");

    // A Connector that is deleted and declared again does not get its tokens back.
    let second = berth.connector("bot", json!({"platforms": ["slack"]}));
    berth.cli("delete connector bot").ok();
    berth.connector("bot", json!({"platforms": ["slack"]}));
    assert_eq!(second.send("GET", "conversations", None).0, 401);
}

#[test]
fn a_caller_without_a_token_holds_little_and_not_for_long() {
    let berth = start(Engine::shared(Kind::Docker));
    let answer = |padding: usize| {
        let header = format!("Padding: {}", "x".repeat(padding));
        berth
            .api_with("wrong")
            .curl("GET", "conversations")
            .args(["--include", "--header", &header])
            .outcome()
            .stdout
    };
    assert_contains!(answer(30_000), "401", "connection: close");
    // It may be cut off before it has read the 431.
    assert!(!answer(100_000).contains("401"));
}

#[test]
fn the_operators_own_certificate_is_served() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0 --tls-cert own.crt --tls-key own.key");
    let request = "req -x509 -newkey rsa:2048 -nodes -keyout own.key -out own.crt -subj /CN=own -addext subjectAltName=IP:127.0.0.1";
    berth.command("openssl").args(request.split(' ')).ok();
    berth.serve();
    Api::tls(
        &berth.url(),
        &berth.path("own.crt"),
        &berth.cli("token create --operator").ok(),
    )
    .get("conversations");
}

fn a_secret_is_kept_nowhere(engine: &Engine) {
    let mut berth = start(engine);
    let secret = format!("secret-{}", fastrand::u128(..));
    let script = "test ${#TOKEN} -gt 20 && echo up && sleep 900";
    let mut attached = Job::spawn(berth.sh("one -e TOKEN", script).env("TOKEN", &secret));
    assert_eq!(attached.line(), "up");
    berth
        .sh("one -d -e TOKEN", script)
        .env("TOKEN", &secret)
        .ok();
    berth.api().post(
        "conversations/one/exec",
        json!({"command": ["true"], "env": {"TOKEN": secret}, "idempotencyKey": "1"}),
    );
    berth.shut_down();
    berth.serve();

    let processes = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|process| fs::read(process.ok()?.path().join("cmdline")).ok());
    let files = walkdir::WalkDir::new(berth.path(""))
        .into_iter()
        .flatten()
        .filter(|file| file.file_type().is_file() && file.file_name() != "berth");
    let inspect = if engine.is_cluster() {
        "get -o json pod"
    } else {
        "inspect"
    };
    let shown = [
        engine
            .cli(&format!("{inspect} {}", berth.container("one")))
            .ok(),
        berth.cli("get runs -o json").ok(),
    ]
    .map(String::into_bytes);
    for bytes in processes
        .chain(files.filter_map(|file| fs::read(file.path()).ok()))
        .chain(shown)
    {
        assert!(!String::from_utf8_lossy(&bytes).contains(&secret));
    }
}
