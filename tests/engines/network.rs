//! The proxy, the other two network modes, and gateway sockets. Every server here is the test's own.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::{fs::PermissionsExt, net::UnixListener},
};

use crate::support::*;

on_every_engine!(
    the_proxy_refuses_loopback_in_every_spelling_until_it_is_allowed,
    tunnels_carry_exact_bytes_and_a_restart_cuts_them_cleanly,
    mode_none_has_no_proxy;
    host_only:
    a_gateway_socket_names_its_conversation_and_can_be_replaced,
);

/// The status line that the proxy answers a CONNECT with.
fn connect(berth: &Berth, target: &str) -> String {
    berth
        .sh(
            "one",
            &format!(r"printf 'CONNECT {target} HTTP/1.1\r\n\r\n' | nc 127.0.0.1 3128 | head -n 1"),
        )
        .ok()
}

fn the_proxy_refuses_loopback_in_every_spelling_until_it_is_allowed(engine: &Engine) {
    let berth = Berth::start(engine);
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    let [server, other, six] = ["127.0.0.1:0", "127.0.0.1:0", "[::1]:0"]
        .map(|address| Server::on(address, &berth.shared("")));
    let (port, fetch) = (server.address.port(), |server: &Server| {
        berth.sh("one", &format!("wget -qO- {}/page", server.url()))
    });
    for host in [
        "127.0.0.1",
        "localhost",
        "LOCALHOST",
        "[::ffff:127.0.0.1]",
        "2130706433",
        "0x7f.1",
        "0.0.0.0",
    ] {
        assert_contains!(connect(&berth, &format!("{host}:{port}")), "403");
    }
    assert_contains!(connect(&berth, &six.address.to_string()), "403");
    assert_contains!(fetch(&server).fails(1), "403");
    assert_contains!(
        berth.events(),
        format!("NetworkRefused: refused to connect to 127.0.0.1:{port}")
    );
    assert_eq!(server.take_requests() + &six.take_requests(), "");

    let container = berth.container("one");
    berth.declare(
        "one",
        json!({"network": {"allow": [], "allowPrivate": [server.address, six.address]}}),
    );
    assert_eq!(fetch(&server).ok(), "hello");
    assert_contains!(
        connect(&berth, &format!("[::ffff:127.0.0.1]:{port}"))
            + &connect(&berth, &six.address.to_string()),
        "200 OKHTTP/1.1 200"
    );
    assert_contains!(fetch(&other).fails(1), "403");
    assert_contains!(connect(&berth, &format!("localhost:{port}")), "403");
    assert_eq!(berth.container("one"), container);
}

fn tunnels_carry_exact_bytes_and_a_restart_cuts_them_cleanly(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let (curl, server) = (
        berth.lend("curl", "one"),
        Server::start(&berth.workspace("one")),
    );
    berth.declare(
        "one",
        json!({"network": {"allowPrivate": [server.address]}}),
    );
    fs::write(berth.workspace("one").join("large"), noise(20 << 20)).unwrap();
    let curl = format!(
        "{curl} --silent --show-error --proxytunnel {}",
        server.url()
    );
    let same = format!("{curl}/large | cmp - large");
    berth
        .sh(
            "one",
            &format!("for i in 1 2 3; do {same} & done; {same} && wait"),
        )
        .ok();

    let mut download = Job::spawn(&mut berth.sh(
        "one",
        &format!("{curl}/endless | (head -c 1; cat >/dev/null); {same}"),
    ));
    download.read(1);
    berth.restart();
    let outcome = download.outcome();
    assert!(
        outcome.code == 0 && outcome.stderr.contains("reset"),
        "{outcome:?}"
    );

    let mut download = Job::spawn(&mut berth.sh(
        "one",
        &format!("{curl}/endless | (head -c 1; cat >/dev/null)"),
    ));
    download.read(1);
    berth.declare("one", json!({}));
    download.outcome();
}

fn mode_none_has_no_proxy(engine: &Engine) {
    let mut berth = Berth::new(engine);
    berth.env.extend([
        ("https_proxy", "http://user:secret@127.0.0.1:1".into()),
        ("no_proxy", "10.0.0.0/8".into()),
    ]);
    let berth = berth.started();
    assert_eq!(
        berth.sh("one", "echo $https_proxy $HTTP_PROXY").ok(),
        "http://127.0.0.1:3128 http://127.0.0.1:3128"
    );
    berth.declare("one", json!({"network": {"mode": "None"}}));
    assert_eq!(
        berth
            .sh(
                "one",
                "env | grep -i _proxy=; netstat -ltn | grep 127.0.0.1; true"
            )
            .ok(),
        ""
    );
}

#[test]
fn the_hosts_own_proxy_is_used_and_cannot_be_talked_into_more() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker)).with_own_names();
    let (upstream, private) = (
        Server::start(&berth.shared("")),
        Server::start(&berth.shared("")),
    );
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    berth.env.extend(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| {
        (
            name,
            format!("http://user:word@{}", upstream.address).into(),
        )
    }));
    let berth = berth.started();
    assert_contains!(
        connect(&berth, "unlisted.invalid:443") + &connect(&berth, &private.address.to_string()),
        "502",
        "403"
    );
    assert_eq!(upstream.take_requests(), "");

    berth.declare(
        "one",
        json!({"network": {"allow": ["site.invalid"], "allowPrivate": [private.address]}}),
    );
    assert_contains!(connect(&berth, "site.invalid:443"), "200");
    assert_eq!(
        berth
            .sh(
                "one",
                &format!("wget -qO- http://site.invalid/page {}/page", private.url())
            )
            .ok(),
        "hellohello"
    );
    assert_contains!(
        upstream.take_requests(),
        "CONNECT site.invalid:443",
        "GET http://site.invalid:80/page",
        "proxy-authorization"
    );
    assert!(!private.take_requests().contains("proxy-authorization"));
}

/// Each engine runs in a network namespace of its own. Rootless Podman can make no bridge on every host.
#[test]
fn bridged_conversations_cannot_reach_each_other() {
    for kind in [Kind::DockerWithBridge, Kind::PodmanWithBridge] {
        let engine = Engine::start(kind);
        let berth = Berth::start(&engine);
        berth.runtime(json!({"defaults": {"network": {"mode": "Bridge"}}}));
        berth.declare("two", json!({}));
        let address = berth.sh("two", "nc -ll -p 7000 -e echo reached >/dev/null 2>&1 & ip -4 -o address show eth0 | tr / ' ' | awk '{print $4}'").ok();
        let call = format!("nc -w 2 {address} 7000 </dev/null");
        let namespace = format!(
            "--net=/proc/{}/ns/net",
            fs::read_to_string(engine.dir.join("engine/pid"))
                .unwrap()
                .trim()
        );
        let from_its_host = || {
            std::process::Command::new("nsenter")
                .args([
                    &namespace,
                    "sh",
                    "-c",
                    &format!("sleep 0.5 | busybox nc -w 2 {address} 7000"),
                ])
                .outcome()
        };
        eventually("its host reaches it", || {
            from_its_host().stdout == "reached\n"
        });
        assert_eq!(
            berth
                .sh("one", &format!("ip route | grep -c default; {call}"))
                .outcome()
                .stdout,
            "1\n",
            "{kind:?}"
        );
    }
}

fn a_gateway_socket_names_its_conversation_and_can_be_replaced(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"gatewaySockets": berth.path("gateway")}));
    berth.declare("two", json!({}));
    let ask = |name: &str| {
        let curl = berth.lend("curl", name);
        berth
            .sh(
                name,
                &format!("{curl} --silent --http0.9 --unix-socket $BERTH_GATEWAY_SOCKET http://gateway/apis"),
            )
            .outcome()
            .stdout
    };
    let socket = |name: &str| berth.path("gateway").join(name).join("gateway.sock");
    for name in ["one", "two"] {
        berth.cli(&format!("wake {name}")).ok();
    }
    let container = berth.container("one");
    for answer in ["first", "second"] {
        let listener = UnixListener::bind(socket("one")).unwrap();
        fs::set_permissions(socket("one"), fs::Permissions::from_mode(0o666)).unwrap();
        thread::spawn(move || {
            for mut caller in listener.incoming().flatten() {
                BufReader::new(&caller)
                    .lines()
                    .map_while(Result::ok)
                    .find(String::is_empty);
                caller.write_all(answer.as_bytes()).ok();
            }
        });
        assert_eq!([ask("one"), ask("two")], [answer, ""]);
        fs::remove_file(socket("one")).unwrap();
    }
    assert_eq!(berth.container("one"), container);

    fs::set_permissions(
        berth.state.join("berth.sock"),
        fs::Permissions::from_mode(0o666),
    )
    .unwrap();
    fs::hard_link(berth.state.join("berth.sock"), socket("one")).unwrap();
    assert_eq!(
        ask("one"),
        "",
        "Berth's own API does not answer a container"
    );
    berth.runtime(json!({"gatewaySockets": berth.state}));
    assert_contains!(berth.refusal("one"), "UnsafeMount", "Berth's state");
}
