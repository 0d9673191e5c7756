//! Rule 12: a run uses a credential, and cannot read it.

use std::process::Command;

use crate::support::{
    Berth, Engine, Job, KEY, Kind, Run, Server, Value, assert_contains, eventually, fs, items,
    json, merged, record, text,
};

on_every_engine!(
    a_value_reaches_its_host_and_comes_back_as_the_placeholder,
    a_placeholder_is_worthless_anywhere_else,
    values_rotate_and_placeholders_outlast_a_restart,
    each_sender_uses_their_own_value,
    rules_limit_methods_and_paths;
    host_only:
    a_value_goes_in_clear_text_only_to_the_address_that_is_named,
    a_value_comes_from_a_file_or_a_command_or_the_run_is_refused,
);

/// The conversations `one` and `two` have the Secret `api`, for `api.test`. `other.test` has another.
struct Scene<'a> {
    berth: Berth<'a>,
    api: Server,
    other: Server,
    curl: String,
}

impl<'a> Scene<'a> {
    fn new(engine: &'a Engine) -> Self {
        let berth = Berth::new(engine)
            .with_own_names()
            .with("--listen 127.0.0.1:0")
            .started();
        let [api, other] =
            ["api.test", "other.test"].map(|name| berth.site(&[name], &berth.shared("")));
        let curl = format!("{} --silent --show-error", berth.lend("curl", "one"));
        let scene = Self {
            berth,
            api,
            other,
            curl,
        };
        scene.declare_secret(json!({}));
        scene.berth.apply(&[record(
            "Secret",
            "other",
            json!({"env": "OTHER", "hosts": ["other.test"]}),
        )]);
        let network = json!({"allowPrivate": [scene.api.address, scene.other.address]});
        scene
            .berth
            .runtime(json!({"defaults": {"secrets": ["api", "other"], "network": network}}));
        scene.berth.declare("two", json!({}));
        scene.berth.set_secret("api", KEY);
        scene.berth.set_secret("other", "the-other-value");
        scene
    }

    fn declare_secret(&self, spec: Value) {
        self.berth.apply(&[record(
            "Secret",
            "api",
            merged(json!({"env": "TOKEN", "hosts": ["api.test"]}), spec),
        )]);
    }

    fn curl(&self, how: &str, arguments: &str) -> Command {
        self.berth.sh(how, &format!("{} {arguments}", self.curl))
    }

    /// What `api.test` is sent, when a new run gives it `token`.
    fn sent(&self, how: &str, token: &str) -> String {
        self.api.take_requests();
        self.curl(
            how,
            &format!("-H \"Authorization: {token}\" https://api.test/echo"),
        )
        .ok();
        let seen = self.api.take_requests();
        seen.split("\"authorization\": \"")
            .nth(1)
            .unwrap()
            .split('"')
            .next()
            .unwrap()
            .to_owned()
    }

    /// Starts a run that stays, and gives its name and its placeholder.
    fn hold(&self, how: &str) -> (String, String) {
        let run = self.berth.detach(how, "echo $TOKEN; exec sleep 600");
        let log = || self.berth.cli(&format!("logs {run}")).ok();
        eventually("it has said its placeholder", || !log().is_empty());
        let placeholder = log();
        (run, placeholder)
    }
}

fn a_value_reaches_its_host_and_comes_back_as_the_placeholder(engine: &Engine) {
    let scene = Scene::new(engine);
    let (berth, (_, token)) = (&scene.berth, scene.hold("one"));
    assert_contains!(token, "berth_placeholder_");
    let bearer = format!("-H 'Authorization: Bearer {token}'");
    for way in ["--http1.1", "--http2", "--http2 --noproxy '*'"] {
        for path in ["echo", "echo/gzip", "echo/split"] {
            let answer = scene
                .curl(
                    "one",
                    &format!("{way} --compressed --include {bearer} https://api.test/{path}"),
                )
                .ok();
            let echoed = format!("<Bearer {token}>");
            assert_eq!(answer.matches(&echoed).count(), 2, "{answer}");
            assert_contains!(
                answer,
                if way == "--http1.1" {
                    "HTTP/1.1 200"
                } else {
                    "HTTP/2 200"
                }
            );
            assert_contains!(scene.api.take_requests(), format!("Bearer {KEY}"));
        }
    }
    assert_eq!(
        scene
            .curl("one", &format!("-u me:{token} https://api.test/echo"))
            .ok(),
        format!("<me:{token}>")
    );
    assert_eq!(
        scene
            .curl("one", &format!("https://api.test/echo?key={token}"))
            .ok(),
        format!("<key={token}>")
    );
    assert_contains!(scene.api.take_requests(), "?key=sk-real%2F0c4f1e%2B7a9b");
    scene
        .curl("one", &format!("--data {token} https://api.test/echo"))
        .ok();
    assert!(
        scene.api.take_requests().ends_with(&token),
        "a body stays as it is"
    );

    let upgrade = "--http1.1 -H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Key: a' -H 'Sec-WebSocket-Version: 13'";
    let frames = scene
        .curl(
            "one",
            &format!("{upgrade} {bearer} --max-time 3 https://api.test/echo"),
        )
        .outcome();
    assert_contains!(frames.stdout, format!("<Bearer {token}>"));
    let mut stream = Job::spawn(&mut scene.curl(
        "one",
        &format!("--no-buffer {bearer} https://api.test/one-event"),
    ));
    assert_eq!(stream.line(), "data: first");

    // The run's files and processes, and then all that the daemon keeps.
    let search = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; find /tmp /dev/shm /etc ~ /.berth/link -type f | xargs cat; true";
    assert!(!berth.sh("one", search).ok().contains(KEY));
    assert_contains!(
        berth.cli("backup archive").outcome().stderr,
        "holds no value of the secrets api, other"
    );
    berth
        .command("zstd")
        .args(["-d", "archive", "-o", "archive.tar"])
        .ok();
    assert_eq!(berth.files_with(KEY), Vec::<std::path::PathBuf>::new());
    assert!(!berth.log().contains(KEY));
}

fn a_placeholder_is_worthless_anywhere_else(engine: &Engine) {
    let scene = Scene::new(engine);
    let (berth, (run, token)) = (&scene.berth, scene.hold("one"));
    assert_eq!(scene.sent("one", &token), KEY);

    berth.lend("curl", "two");
    assert_eq!(scene.sent("two", &token), token);

    let header = format!("-H 'X-Api-Key: {token}'");
    for url in [
        "https://other.test/echo",
        "--location 'https://api.test/redirect?https://other.test/echo'",
    ] {
        scene.curl("one", &format!("{header} {url}")).ok();
        assert_contains!(
            scene.other.take_requests(),
            format!("\"x-api-key\": \"{token}\"")
        );
    }

    scene.api.take_requests();
    for version in ["--http1.1", "--http2"] {
        let answer = scene
            .curl(
                "one",
                &format!("{version} {header} -H 'Host: other.test' https://api.test/echo"),
            )
            .ok();
        assert_contains!(answer, "names another host");
    }
    assert_eq!(scene.api.take_requests(), "");

    berth.api().post(&format!("runs/{run}/park"), json!({}));
    assert_eq!(scene.sent("one", &token), token);
    berth.api().post(&format!("runs/{run}/resume"), json!({}));
    assert_eq!(scene.sent("one", &token), KEY);
    berth.cli(&format!("kill {run}")).ok();
    assert_eq!(scene.sent("one", &token), token);

    // The name now leads to a server whose certificate is for another.
    berth.name("impostor.test", scene.other.address.ip());
    scene.declare_secret(json!({"hosts": ["impostor.test"]}));
    assert_contains!(
        scene
            .curl("one", "-H \"X-Api-Key: $TOKEN\" https://impostor.test/echo")
            .ok(),
        "certificate"
    );
    assert_eq!(scene.other.take_requests(), "");
}

fn values_rotate_and_placeholders_outlast_a_restart(engine: &Engine) {
    let mut scene = Scene::new(engine);
    let (_, token) = scene.hold("one");
    scene.berth.set_secret("api", "the-second-value");
    assert_eq!(scene.sent("one", &token), "the-second-value");
    scene.berth.restart();
    assert_eq!(scene.sent("one", &token), "the-second-value");

    fs::remove_file(scene.berth.state.join("secrets.key")).unwrap();
    scene.berth.restart();
    assert_contains!(
        scene.berth.refusal("one"),
        "SecretUnavailable",
        "secret/api cannot be decrypted"
    );
}

fn each_sender_uses_their_own_value(engine: &Engine) {
    let scene = Scene::new(engine);
    let berth = &scene.berth;
    scene.declare_secret(json!({"personal": true}));
    let slack = berth.connector("slack", json!({"platforms": ["slack"], "secrets": ["api"]}));
    let set = |secret: &str, sender: Value| {
        slack
            .send(
                "PUT",
                &format!("secrets/{secret}/value"),
                Some(json!({"value": "value-of-two", "sender": sender})),
            )
            .0
    };
    assert_eq!(
        [
            set("api", json!("slack:U2")),
            set("api", json!("teams:U2")),
            set("api", Value::Null),
            set("other", json!("slack:U2"))
        ],
        [200, 403, 403, 403]
    );
    berth.set_secret("api --for slack:U1", "value-of-one");
    let senders =
        ["U1", "U2", "U3"].map(|user| scene.sent(&format!("one --as slack:{user}"), "$TOKEN"));
    assert_eq!(senders, ["value-of-one", "value-of-two", KEY]);
    assert_contains!(
        berth.cli("secret list").ok(),
        "slack:U1",
        "slack:U2",
        "everyone"
    );

    let (run, token) = scene.hold("one --as slack:U1");
    let spy = |user: &str| {
        berth.sh(
            &format!("one --as slack:{user}"),
            "cat /proc/$(pidof sleep)/environ",
        )
    };
    assert_contains!(spy("U1").ok(), token);
    if kernel_has_landlock_scopes() {
        assert_contains!(spy("U2").fails(1), "Permission denied");
    }

    berth.api().post(&format!("runs/{run}/park"), json!({}));
    berth
        .api()
        .post(&format!("runs/{run}/resume"), json!({"sender": "slack:U2"}));
    assert_eq!(scene.sent("one", &token), "value-of-two");
    assert_contains!(
        berth.events(),
        "SenderChanged",
        "for slack:U2, after slack:U1"
    );
    assert_contains!(berth.cli("get runs --sender slack:U2").ok(), run);
    assert!(!berth.cli("get runs --sender slack:U1").ok().contains(&run));

    berth.cli("secret delete api --for slack:U2").ok();
    assert_eq!(scene.sent("one", &token), KEY);
    let (spared, _) = scene.hold("one --as slack:U1");
    berth.cli("kill --sender slack:U2").ok();
    assert_eq!(
        [run, spared].map(|run| text(&berth.status(&format!("runs/{run}"))["phase"])),
        ["Killed", "Running"]
    );
}

/// Since Linux 6.12.
fn kernel_has_landlock_scopes() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release
        .split(['.', '-'])
        .map_while(|part| part.parse().ok())
        .collect();
    version >= vec![6, 12]
}

fn rules_limit_methods_and_paths(engine: &Engine) {
    let scene = Scene::new(engine);
    let berth = &scene.berth;
    let rule = json!({"host": "api.test", "methods": ["GET"], "paths": ["/echo/**"]});
    berth.declare("one", json!({"secrets": [], "network": {"rules": [rule]}}));
    let status = |arguments: &str| {
        scene
            .curl(
                "one",
                &format!("--path-as-is -o /dev/null -w %{{http_code}} {arguments}"),
            )
            .ok()
    };
    assert_eq!(status("https://api.test/x/../echo/a"), "200");
    assert_contains!(scene.api.take_requests(), "/echo/a ");
    for refused in [
        "-X POST https://api.test/echo/a",
        "https://api.test/echo/../admin",
        "https://api.test/echo/%2e%2e/admin",
    ] {
        assert_eq!(status(refused), "403");
    }
    assert_eq!(scene.api.take_requests(), "");
    assert_contains!(
        berth.cli("network refused one").ok(),
        r#"rules: [{host: api.test, methods: [GET], paths: ["/admin"]}]"#
    );
    assert_eq!(
        items(&berth.api().get("network/refused?conversation=two")["items"]).len(),
        0
    );
}

fn a_value_goes_in_clear_text_only_to_the_address_that_is_named(engine: &Engine) {
    let scene = Scene::new(engine);
    let plain = Server::start(&scene.berth.shared(""));
    scene.berth.name("plain.test", plain.address.ip());
    scene
        .berth
        .declare("one", json!({"network": {"allowPrivate": [plain.address]}}));
    let by_name = format!("plain.test:{}", plain.address.port());
    for (host, is_sent) in [(by_name, false), (plain.address.to_string(), true)] {
        scene.declare_secret(json!({"hosts": [host]}));
        let answer = scene
            .curl(
                "one",
                &format!("-H \"X-Api-Key: $TOKEN\" http://{host}/echo"),
            )
            .ok();
        assert_contains!(answer, "<berth_placeholder_");
        assert_eq!(plain.take_requests().contains(KEY), is_sent, "{host}");
    }
}

fn a_value_comes_from_a_file_or_a_command_or_the_run_is_refused(engine: &Engine) {
    let scene = Scene::new(engine);
    let (berth, file) = (&scene.berth, scene.berth.shared("keys").join("api"));
    berth.cli("secret delete api").ok();
    assert_contains!(
        berth.refusal("one"),
        "SecretUnavailable",
        "secret/api has no value",
        "berth secret set api"
    );

    scene.declare_secret(json!({"from": {"file": file}}));
    assert_contains!(berth.refusal("one"), "secret/api cannot be read");
    for value in ["from-a-file", "from-it-again"] {
        fs::write(&file, format!("\u{feff}{value}\r\n")).unwrap();
        assert_eq!(scene.sent("one", "$TOKEN"), value);
    }
    berth.declare(
        "two",
        json!({"mounts": [{"source": berth.shared("keys"), "target": "/keys"}]}),
    );
    assert_contains!(berth.refusal("two"), "UnsafeMount", "a Secret's file");

    let count = "echo >>calls; echo call-$(wc -l <calls)";
    scene.declare_secret(json!({"from": {"command": ["sh", "-c", count], "ttl": "1h"}}));
    assert_eq!(
        [scene.sent("one", "$TOKEN"), scene.sent("one", "$TOKEN")],
        ["call-1", "call-1"]
    );
    scene.declare_secret(json!({"from": {"command": ["sh", "-c", count], "ttl": "1ms"}}));
    assert_ne!(scene.sent("one", "$TOKEN"), scene.sent("one", "$TOKEN"));
    scene.declare_secret(json!({"from": {"command": ["sh", "-c", "echo half-a-value; exit 4"]}}));
    let refusal = berth.refusal("one");
    assert_contains!(refusal, "secret/api", "its command `sh` failed");
    assert!(!refusal.contains("half-a-value"));
}

#[test]
fn diff_marks_a_new_secret_host_or_command() {
    let scene = Scene::new(Engine::shared(Kind::Docker));
    let spec = json!({"env": "TOKEN", "hosts": ["api.test", "more.test"], "from": {"command": ["gh", "auth", "token"]}});
    let new = record(
        "Secret",
        "new",
        json!({"env": "NEW", "hosts": ["new.test"]}),
    );
    let user = record(
        "Conversation",
        "one",
        json!({"platform": "slack", "secrets": ["new"]}),
    );
    assert_contains!(
        scene
            .berth
            .feed("diff -f -", &[record("Secret", "api", spec), new, user])
            .stdout,
        "sends the secret to more.test",
        "runs `gh auth token` on the host",
        "sends the secret to new.test",
        "gives it the secret new"
    );
}
