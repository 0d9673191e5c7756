//! `berth cp`, the file routes and `berth forward`.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    os::unix::{fs::symlink, net::UnixStream},
};

use crate::support::*;

on_every_engine!(
    trees_are_copied_both_ways,
    a_download_that_fails_half_way_names_the_cause,
    connectors_upload_and_download_single_files,
    a_forwarded_port_holds_a_lease_and_needs_no_network;
    host_only:
    a_copy_never_follows_a_planted_link,
);

fn trees_are_copied_both_ways(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.command("sh").args(["-c", "mkdir -p tree/deep; echo x > tree/tool; chmod 751 tree/tool; touch -d 2020-01-01 tree/tool; ln -s tool tree/link"]).ok();
    fs::write(berth.path("tree/deep/a b"), noise(3 << 20)).unwrap();
    for sides in [
        "tree one:",
        "tree one:~/renamed",
        "tree/. one:/tmp --yes",
        "tree/tool one:new/",
    ] {
        berth.cli(&format!("cp {sides}")).ok();
    }
    assert_eq!(
        berth
            .sh(
                "one",
                "cat tree/link ~/renamed/tool /tmp/tool new/tool; stat -c %a tree/tool"
            )
            .ok(),
        "x\nx\nx\nx\n751"
    );

    berth.cli("stop one").ok();
    berth.cli("cp one:~/renamed back").ok();
    let describe = |tree: &str| {
        berth
            .command("sh")
            .args([
                "-c",
                r"find . -type f -printf '%p %m %Ts\n' -exec cksum {} \; -o -printf '%p %l\n' | sort",
            ])
            .current_dir(berth.path(tree))
            .ok()
    };
    assert_eq!(describe("back"), describe("tree"));
    assert_contains!(
        berth.cli("cp one:nothing .").fails(1),
        "one:nothing",
        "No such file"
    );
    for sides in ["tree one:", "one:tree/link tree/tool"] {
        assert_contains!(
            berth.cli(&format!("cp {sides}")).fails(1),
            "exists",
            "--yes"
        );
    }
    assert_eq!(describe("back"), describe("tree"));
    fs::write(berth.path("tree/tool"), "newer").unwrap();
    berth.cli("cp tree one: --yes").ok();
    assert_eq!(berth.sh("one", "cat tree/tool").ok(), "newer");
    assert_contains!(berth.cli("cp tree one:/bin").fails(1), "Permission denied");
}

fn a_download_that_fails_half_way_names_the_cause(engine: &Engine) {
    let (berth, trees) = (Berth::start(engine), ["a", "b", "c"]);
    berth.sh("one", "for it in a b c; do mkdir $it; head -c 1m /dev/zero >$it/large; touch $it/locked; chmod 0 $it/locked; done").ok();
    let copies = trees.map(|tree| Job::spawn(&mut berth.cli(&format!("cp one:{tree} ."))));
    for (tree, mut copy) in trees.into_iter().zip(copies) {
        assert_contains!(
            copy.fails(1),
            format!("{tree}/locked is left out: Permission denied")
        );
    }
}

fn a_copy_never_follows_a_planted_link(engine: &Engine) {
    let berth = Berth::start(engine);
    berth
        .command("mkdir")
        .args(["private", "out", "out/tree"])
        .ok();
    fs::write(berth.path("private/secret"), "secret").unwrap();
    berth
        .sh(
            "one",
            &format!(
                "mkdir -p tree/sub; touch tree/sub/planted; ln -s {} link",
                berth.path("private").display()
            ),
        )
        .ok();
    berth.cli("cp one:link out").ok();
    assert!(berth.path("out/link").is_symlink());
    assert_eq!(
        berth
            .api()
            .bytes("GET", "conversations/one/files?path=link/secret", None)
            .0,
        404
    );

    symlink(berth.path("private"), berth.path("out/tree/sub")).unwrap();
    berth.cli("cp one:tree out --yes").fails(1);
    assert!(!berth.path("private/planted").exists());
}

fn connectors_upload_and_download_single_files(engine: &Engine) {
    let (berth, data) = (Berth::start(engine), noise(5 << 20));
    let route = "conversations/one/files?path=uploads/a%20b.bin";
    assert_eq!(berth.api().bytes("PUT", route, Some(&data)).0, 200);

    let mut cut_short = UnixStream::connect(berth.state.join("berth.sock")).unwrap();
    write!(
        cut_short,
        "PUT /apis/berth/v1/{route} HTTP/1.1\r\nHost: berth\r\nContent-Length: 100\r\n\r\nhalf"
    )
    .unwrap();
    berth.wait_for("one", "Busy");
    drop(cut_short);
    berth.wait_for("one", "Idle");
    assert!(berth.api().bytes("GET", route, None) == (200, data));
    assert_eq!(berth.sh("one", "ls -A uploads").ok(), "a b.bin");
}

fn a_forwarded_port_holds_a_lease_and_needs_no_network(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare(
        "one",
        json!({"idleTimeout": "100ms", "network": {"mode": "None"}}),
    );
    let mut forward = Job::spawn(&mut berth.cli("forward one 0:7000"));
    let address = forward.line().split(' ').nth(1).unwrap().to_owned();
    berth.sh("one", "nc -ll -p 7000 -e sha256sum >/dev/null 2>&1 & until netstat -ltn | grep -q 7000; do sleep 0.1; done").ok();
    sleep(0.5);
    for _ in 0..2 {
        let (mut socket, mut answer) = (TcpStream::connect(&address).unwrap(), String::new());
        socket.write_all(&noise(3 << 20)).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert_contains!(
            answer,
            hex::encode(<sha2::Sha256 as sha2::Digest>::digest(noise(3 << 20)))
        );
    }
    forward.signal("INT");
    forward.ok();
    berth.wait_for("one", "Stopped");
}
