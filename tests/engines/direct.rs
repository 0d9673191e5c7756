//! Programs that know of no proxy, and those that use one in unusual ways.

use std::{
    os::unix::{fs::chown, process::CommandExt},
    process::Command,
};

use crate::support::{
    Berth, Engine, Job, Kind, Run, Server, assert_contains, eventually, fs, json,
};

on_every_engine!(
    a_program_with_no_proxy_settings_has_the_same_network,
    psql_reaches_a_real_postgresql;
    host_only:
    the_proxy_takes_whole_urls_and_upgrades,
    the_containers_own_servers_stay_its_own,
    a_deleted_conversation_keeps_its_network_through_a_restart,
);

fn a_program_with_no_proxy_settings_has_the_same_network(engine: &Engine) {
    let berth = Berth::new(engine).with_own_names().started();
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    let (open, closed) = (
        Server::start(&berth.shared("")),
        Server::on("127.0.0.2:0", &berth.shared("")),
    );
    let [port, closed_port] = [&open, &closed].map(|server| server.address.port());
    for (name, server) in [
        ("open.test", &open),
        ("unlisted.test", &open),
        ("closed.test", &closed),
    ] {
        berth.name(name, server.address.ip());
    }
    let allow = ["open.test".to_owned(), format!("closed.test:{closed_port}")];
    berth.declare(
        "one",
        json!({"network": {"allow": allow, "allowPrivate": [open.address]}}),
    );
    let fetch = |host: &str, port: u16| {
        berth.sh(
            "one",
            &format!("env -i timeout 20 wget -qO- http://{host}:{port}/page"),
        )
    };
    for host in [
        "open.test",
        "OPEN.test.",
        "127.0.0.1",
        "127.0.0.1.address.berth",
    ] {
        assert_eq!(fetch(host, port).ok(), "hello");
    }
    open.take_requests();

    fetch("unlisted.test", port).fails(1);
    fetch("closed.test", closed_port).fails(1);
    assert_eq!(open.take_requests() + &closed.take_requests(), "");
    let targets = [
        format!("unlisted.test:{port}"),
        format!("closed.test:{closed_port}"),
    ];
    for told in [
        berth.sh("one", "wget -qO- $BERTH_REFUSED").ok(),
        berth.events(),
    ] {
        assert_contains!(told, targets[0], targets[1]);
    }
    assert_contains!(
        berth.cli("network refused").ok(),
        format!("allowPrivate: [\"{}\"]", closed.address),
        format!("allow: [\"{}\"]", targets[0])
    );
    assert_eq!(
        berth.sh("one", "grep CapEff /proc/1/status | cut -f2").ok(),
        "0000000000000000"
    );
}

fn psql_reaches_a_real_postgresql(engine: &Engine) {
    let berth = Berth::new(engine).with_own_names().started();
    let folder = tempfile::tempdir().unwrap();
    let nobody = 65534;
    chown(folder.path(), Some(nobody), None).unwrap();
    // The checkout's tools may be closed to that account, which therefore keeps the right to read them.
    let as_nobody = |program: &str| {
        let mut command = Command::new("setpriv");
        command.args([
            &format!("--reuid={nobody}"),
            "--inh-caps=+dac_read_search",
            "--ambient-caps=+dac_read_search",
            program,
        ]);
        command
            .env("PGDATA", folder.path())
            .current_dir(folder.path())
            .process_group(0);
        command
    };
    as_nobody("initdb")
        .args(["--no-sync", "--auth=trust", "--username=agent"])
        .ok();
    let address = format!("127.{}.{}.1", fastrand::u8(1..128), fastrand::u8(..));
    let server = Job::spawn(as_nobody("postgres").args(["-h", &address, "-k", ""]));
    eventually("it serves", || {
        Command::new("pg_isready")
            .args(["-h", &address])
            .outcome()
            .code
            == 0
    });

    berth.name("db.test", address.parse().unwrap());
    berth.declare("one", json!({"network": {"allow": ["db.test:5432"], "allowPrivate": [format!("{address}:5432")]}}));
    let psql = berth.lend("psql", "one");
    let query = format!(
        "env -i {psql} -h db.test -U agent postgres -Atc 'select sum(n) from generate_series(1, 100) n'"
    );
    let outcome = berth.sh("one", &query).outcome();
    server.signal("QUIT");
    assert_eq!(outcome.stdout, "5050\n", "{outcome:?}");
}

fn the_proxy_takes_whole_urls_and_upgrades(engine: &Engine) {
    let berth = Berth::new(engine).with_own_names().started();
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    let (secure, plain) = (
        berth.site(&["site.test"], &berth.shared("")),
        Server::start(&berth.shared("")),
    );
    berth.declare(
        "one",
        json!({"network": {"allowPrivate": [secure.address, plain.address]}}),
    );
    assert_eq!(
        berth.sh("one", "wget -qO- https://site.test/page").ok(),
        "hello"
    );

    let send = |head: &str| {
        berth
            .sh(
                "one",
                &format!(r"(printf '{head}\r\n\r\n'; sleep 1) | nc 127.0.0.1 3128"),
            )
            .ok()
    };
    let upgrade = r"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\nAuthorization: frames";
    assert_contains!(
        send(&format!(
            r"GET ws://{}/echo HTTP/1.1\r\n{upgrade}",
            plain.address
        )),
        "101",
        "<frames>"
    );

    plain.take_requests();
    send(&format!(
        r"GET {}/page HTTP/1.1\r\nConnection: x-hop\r\nX-Hop: 1\r\nX-Kept: 1",
        plain.url()
    ));
    let seen = plain.take_requests();
    assert!(seen.contains("x-kept") && !seen.contains("x-hop"), "{seen}");
}

fn the_containers_own_servers_stay_its_own(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare(
        "one",
        json!({"network": {"allowPrivate": ["127.0.0.1:5432"]}}),
    );
    berth.sh("one", "echo inside >page; httpd -p 8000").ok();
    let curl = berth.lend("curl", "one");
    for host in ["0.0.0.0", "127.0.0.1", "localhost"] {
        assert_eq!(
            berth
                .sh("one", &format!("{curl} --silent http://{host}:8000/page"))
                .ok(),
            "inside"
        );
    }
}

fn a_deleted_conversation_keeps_its_network_through_a_restart(engine: &Engine) {
    let mut berth = Berth::start(engine);
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    let server = Server::start(&berth.shared(""));
    berth.declare(
        "one",
        json!({"network": {"allowPrivate": [server.address]}}),
    );
    let job = Job::start(&berth, "one", &format!("wget -qO- {}/page", server.url()));
    berth.cli("delete conversation one").ok();
    berth.restart();
    assert_eq!(job.finish(), "hello");
}

#[test]
fn the_hosts_proxy_is_sent_the_names_that_allow_has() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker)).with_own_names();
    let upstream = Server::start(&berth.shared(""));
    berth
        .env
        .extend(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, upstream.url().into())));
    let berth = berth.started();
    berth.declare("one", json!({"network": {"allow": ["*.site.test"]}}));
    assert_eq!(
        berth
            .sh("one", "(echo there; sleep 1) | nc git.site.test 22")
            .ok(),
        "there"
    );
    berth.sh("one", "wget -qO- http://www.site.test/echo").ok();
    assert_contains!(
        upstream.take_requests(),
        "CONNECT git.site.test:22",
        r#""host": "www.site.test""#
    );
}
