//! What one conversation can take from the others besides disk, and the account of who used what.

use std::{net::TcpListener, process::Command};

use crate::support::*;

on_every_engine!(
    runs_record_what_they_use;
    host_only:
    the_kernel_kills_in_the_greediest_container,
    connections_to_a_hung_server_close_with_their_clients,
    a_burst_of_turns_queues_for_the_process_limit,
);

/// A process that takes this many MiB, keeps them, and says when it has them.
fn hold_memory(mebibytes: u32) -> String {
    format!(
        "dd if=/dev/zero bs={mebibytes}M count=1 | (head -c 1 >/dev/null; echo taken; sleep 900)"
    )
}

fn the_kernel_kills_in_the_greediest_container(engine: &Engine) {
    let engine = &engine.another(&["--memory", "700M"]);
    let berth = Berth::start(engine);
    berth.declare("quiet", json!({}));
    let mut quiet = Job::spawn(&mut berth.sh("quiet", &hold_memory(150)));
    assert_eq!(quiet.line(), "taken");
    // Each of its processes is smaller than the quiet one's, which the kernel would pick if left alone.
    let greedy = "for size in $(seq 60 -1 41); do
        (dd if=/dev/zero bs=${size}M count=1; touch killed) | sleep 900 &
        sleep 0.5; [ ! -e killed ] || exit 9; done";
    assert_contains!(
        berth.sh("one", greedy).fails(9),
        "OutOfMemory",
        "short of memory"
    );
    assert_contains!(
        berth.sh("quiet", "ps -o comm,rss").ok().replace(' ', ""),
        "dd15"
    );
    assert!(!berth.events().contains("Died"));
}

fn runs_record_what_they_use(engine: &Engine) {
    let berth = Berth::start(engine);
    fs::write(berth.shared("").join("page"), noise(3_000_000)).unwrap();
    let server = Server::start(&berth.shared(""));
    berth.declare(
        "one",
        json!({"network": {"allowPrivate": [server.address]}}),
    );
    let mut beside =
        Job::spawn(&mut berth.sh("one", &format!("echo $BERTH_RUN; {}", hold_memory(40))));
    let beside_run = beside.line();
    assert_eq!(beside.line(), "taken");
    let work = format!(
        "echo $BERTH_RUN; wget -qO /dev/null {}/page; dd if=/dev/zero of=/dev/null bs=90M count=1; sh -c 'ulimit -t 1; while :; do :; done'; true",
        server.url()
    );
    let usage = |run: &str| berth.status(&format!("runs/{run}"))["usage"].clone();
    let is_within =
        |value: &Value, least: f64, most: f64| (least..most).contains(&value.as_f64().unwrap());
    let used = usage(&berth.sh("one", &work).ok());
    assert!(is_within(&used["cpuSeconds"], 0.5, 20.0), "{used}");
    assert!(is_within(&used["peakMemory"], 90e6, 120e6), "{used}");
    assert!(is_within(&used["proxyBytes"], 3e6, 3.001e6), "{used}");

    let live = &berth.api().get("top")["items"][0];
    assert!(
        live["runs"] == 1 && is_within(&live["memory"], 40e6, 80e6),
        "{live}"
    );
    assert_contains!(berth.cli("top").ok(), "CONVERSATION", "one ");
    berth.cli(&format!("kill {beside_run}")).ok();
    assert_eq!(usage(&beside_run)["proxyBytes"], 0);

    // The totals outlast the runs' records.
    berth.cli(&format!("delete run {beside_run}")).ok();
    let total = &berth.api().get("top/totals?since=7d")["items"][0];
    assert!(
        total["runs"] == 2 && total["proxyBytes"] == used["proxyBytes"],
        "{total}"
    );
    assert_contains!(berth.cli("top --since 7d").ok(), "one ", "2.86 MiB");
}

fn connections_to_a_hung_server_close_with_their_clients(engine: &Engine) {
    let berth = Berth::start(engine);
    let hung = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, server) = (hung.local_addr().unwrap(), Server::start(&berth.shared("")));
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    berth.declare(
        "one",
        json!({"network": {"allowPrivate": [address, server.address]}}),
    );
    berth.cli("wake one").ok();
    let descriptors = || {
        fs::read_dir(format!("/proc/{}/fd", berth.pid()))
            .unwrap()
            .count()
    };
    let before = descriptors();
    let clients = format!(
        r"for _ in $(seq 128); do wget -q http://{address}/ & (printf 'CONNECT {address} HTTP/1.1\r\n\r\n'; sleep 900) | nc 127.0.0.1 3128 & done; wait"
    );
    let run = berth.detach("one", &clients);
    let _accepted: Vec<_> = hung.incoming().take(256).collect();
    assert!(descriptors() > before + 250);
    berth.cli(&format!("kill {run}")).ok();
    eventually("the daemon has let go of them", || {
        descriptors() < before + 10
    });
    assert_eq!(
        berth
            .sh("one", &format!("wget -qO- {}/page", server.url()))
            .ok(),
        "hello"
    );
}

fn a_burst_of_turns_queues_for_the_process_limit(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.limit_processes("one", 32);
    let turn = json!({"command": ["sh", "-c", "sleep 0.3; true"]});
    thread::scope(|scope| {
        for _ in 0..64 {
            scope.spawn(|| {
                let done = berth.api().post("conversations/one/exec", turn.clone());
                assert_eq!(done["exitCode"], 0, "{done}");
            });
        }
    });
}

#[test]
fn slow_names_hold_up_no_other_containers_look_ups() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker));
    // The daemon gets a name server that never answers, on an address of this test's own.
    let address = format!("127.53.{}.{}", fastrand::u8(1..255), fastrand::u8(1..255));
    let silent = std::net::UdpSocket::bind((&*address, 53)).unwrap();
    let (config, hosts) = (berth.path("resolv.conf"), berth.path("hosts"));
    fs::write(
        &config,
        format!("nameserver {address}\noptions timeout:30 attempts:5\n"),
    )
    .unwrap();
    fs::write(&hosts, "127.0.0.1 localhost quick.test\n").unwrap();
    let bind = format!(
        "mount --bind {} /etc/resolv.conf && mount --bind {} /etc/hosts && exec \"$@\"",
        config.display(),
        hosts.display()
    );
    berth.wrapper = [
        "unshare",
        "--mount",
        "--propagation",
        "slave",
        "sh",
        "-c",
        &bind,
        "sh",
    ]
    .map(String::from)
    .into();
    let berth = berth.started();
    let server = Server::start(&berth.shared(""));
    fs::write(berth.shared("").join("page"), "hello").unwrap();
    berth.declare(
        "two",
        json!({"network": {"allowPrivate": [server.address]}}),
    );
    berth.detach(
        "one",
        "for n in $(seq 256); do wget -q http://slow$n.test/ & done; wait",
    );
    for _ in 0..16 {
        silent.recv(&mut [0; 512]).unwrap();
    }
    let fetch = format!("wget -qO- http://quick.test:{}/page", server.address.port());
    assert_eq!(berth.sh("two", &fetch).ok(), "hello");
}

#[test]
fn readiness_follows_the_state_folder_and_the_socket_comes_back() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let ready = || berth.api().send("GET", "/readyz", None).0;
    fs::remove_file(berth.state.join("berth.sock")).unwrap();
    eventually("the socket is back", || ready() == 200);
    Command::new("mount")
        .args(["--bind", "-o", "ro"])
        .args([&berth.state, &berth.state])
        .ok();
    let while_read_only = ready();
    Command::new("umount").arg("--lazy").arg(&berth.state).ok();
    assert_eq!([while_read_only, ready()], [503, 200]);
}

#[test]
fn large_answers_of_exec_take_bounded_memory_and_keep_stderr() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let request =
        json!({"command": ["sh", "-c", "head -c 9000000 /dev/zero; echo late >&2"]}).to_string();
    let exec = || {
        let mut curl = berth.api().curl("POST", "conversations/one/exec");
        let answer = curl.args(["--data", &request]).output().unwrap().stdout;
        assert!(answer.len() > 6 * (8 << 20));
        assert_contains!(
            String::from_utf8_lossy(&answer[answer.len() - 200..]),
            r#"\u0000","stderr":"late\n","truncated":true"#
        );
    };
    thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(exec);
        }
    });
    let status = fs::read_to_string(format!("/proc/{}/status", berth.pid())).unwrap();
    let peak = status
        .split("VmHWM:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap();
    assert!(peak.parse::<u64>().unwrap() < 250_000, "{peak} kB");
}
