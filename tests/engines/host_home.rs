//! Admin conversations, and the reader container for everyone who is not an admin.

use std::os::unix::{fs::PermissionsExt, net::UnixListener};

use crate::support::*;

on_both_engines!(
    both_switches_are_needed,
    a_member_reads_the_host_home_and_writes_nothing_that_an_admin_reads,
    berths_state_is_hidden_from_members_and_admins,
    the_folder_of_all_homes_is_hidden_outside_the_state_folder_too,
    a_member_reaches_no_socket_in_the_host_home,
    a_member_writes_to_no_fifo_in_the_host_home,
    withdrawn_access_ends_with_the_next_turn_and_shows_until_then,
    an_admins_turn_waits_for_standard_containers_to_drain,
);

const ADMIN: &str = "one --as slack:ADMIN";
const MEMBER: &str = "one --as slack:MEMBER";

fn grant(berth: &Berth, more: Value) {
    berth.runtime(merged(
        json!({"adminHostHome": true, "admins": ["slack:ADMIN"]}),
        more,
    ));
}

fn start(engine: &Engine) -> (Berth<'_>, String) {
    let berth = Berth::start(engine);
    grant(&berth, json!({}));
    berth.declare(
        "one",
        json!({"admin": true, "mounts": [{"source": berth.shared("docs"), "target": "/mnt/docs"}]}),
    );
    fs::write(berth.path("notes"), "personal").unwrap();
    let home = berth.path("").display().to_string();
    (berth, home)
}

fn host_home(berth: &Berth, how: &str) -> String {
    text(
        &serde_json::from_str::<Value>(&berth.sh(how, "echo $BERTH_ACCESS").ok()).unwrap()["hostHome"],
    )
}

fn both_switches_are_needed(engine: &Engine) {
    let (berth, home) = start(engine);
    berth.declare("two", json!({}));
    let reads = |how| berth.sh(how, &format!("cat {home}notes")).outcome().code == 0;
    assert_eq!([reads(ADMIN), reads("two --as slack:ADMIN")], [true, false]);
    grant(&berth, json!({"adminHostHome": false}));
    assert_eq!(
        (reads(ADMIN), host_home(&berth, ADMIN)),
        (false, "none".into())
    );
}

fn a_member_reads_the_host_home_and_writes_nothing_that_an_admin_reads(engine: &Engine) {
    let (berth, home) = start(engine);
    let touch = format!(
        "for it in {home} . /mnt/docs ~ /tmp $BERTH_ARTIFACTS; do touch $it/$NAME 2>/dev/null && echo $it; done; true"
    );
    for how in [MEMBER, "one", "one --as teams:ADMIN"] {
        assert_eq!(
            (
                berth.sh(how, &format!("cat {home}notes")).ok(),
                host_home(&berth, how)
            ),
            ("personal".into(), "read-only".into())
        );
        let written = berth.sh(&format!("{how} -e NAME=planted"), &touch).ok();
        assert!(
            written.starts_with("/home/agent\n/tmp\n/.berth/artifacts/")
                && written.lines().count() == 3,
            "{written}"
        );
    }
    assert_eq!(
        berth
            .sh(
                ADMIN,
                "find / -path /proc -prune -o -path /sys -prune -o -name planted -print 2>/dev/null; true"
            )
            .ok(),
        ""
    );
    assert_eq!(
        berth
            .sh(&format!("{ADMIN} -e NAME=made"), &touch)
            .ok()
            .lines()
            .count(),
        6
    );
    assert!(berth.path("made").exists());

    let run = berth.detach(ADMIN, "true");
    assert_contains!(
        berth.cli(&format!("describe run {run}")).ok(),
        "Host home:",
        "read-write",
        "Image id:",
        "Rootless:",
        "Pids:",
        "/mnt/docs",
        "Proxy"
    );
}

fn berths_state_is_hidden_from_members_and_admins(engine: &Engine) {
    let (mut berth, home) = start(engine);
    berth
        .command("mkdir")
        .args(["-p", "specs", ".local/share/containers"])
        .ok();
    fs::write(berth.path("specs/empty.yaml"), "# No records yet.").unwrap();
    fs::write(berth.path(".local/share/containers/large"), noise(4 << 20)).unwrap();
    berth.arguments = vec!["--specs=specs".into()];
    berth.restart();
    for how in [MEMBER, ADMIN] {
        assert_eq!(
            berth
                .sh(
                    how,
                    &format!("cd {home}; find .berth specs .local/share/containers -mindepth 1")
                )
                .ok(),
            ""
        );
        berth
            .sh(
                how,
                &format!(
                    "cd {home}; touch .berth/x || touch specs/x || mv .berth moved || umount .berth"
                ),
            )
            .fails(1);
    }

    // A folder that is replaced sheds its mask, so the next turn gets another container. On ext4 the new
    // one often has the old one's inode number.
    fs::remove_dir_all(berth.path("specs")).unwrap();
    berth
        .command("sh")
        .args(["-c", "mkdir specs; echo '# New.' > specs/new.yaml"])
        .ok();
    sleep(1.0);
    assert_eq!(berth.sh(MEMBER, &format!("ls {home}specs")).ok(), "");
}

fn the_folder_of_all_homes_is_hidden_outside_the_state_folder_too(engine: &Engine) {
    let mut berth = Berth::new(engine);
    let homes = berth.path("homes");
    berth.env.push(("BERTH_HOMES_DIR", homes.clone().into()));
    let berth = berth.started();
    grant(&berth, json!({}));
    berth.declare("one", json!({"admin": true}));
    berth.declare("two", json!({}));
    berth.sh("two", "touch ~/private").ok();
    assert!(homes.join("two/home/private").exists());
    for how in [MEMBER, ADMIN] {
        let script = format!("cd {}; ls -A; touch planted", homes.display());
        let outcome = berth.sh(how, &script).outcome();
        assert_eq!(outcome.stdout, "");
        assert_contains!(outcome.stderr, "Read-only");
    }
}

fn a_member_reaches_no_socket_in_the_host_home(engine: &Engine) {
    let (berth, home) = start(engine);
    grant(&berth, json!({"gatewaySockets": berth.path("gateway")}));
    berth.cli("wake one").ok();
    let [agent, gateway] = ["agent.sock", "gateway/one/gateway.sock"].map(|name| {
        let listener = UnixListener::bind(berth.path(name)).unwrap();
        fs::set_permissions(berth.path(name), fs::Permissions::from_mode(0o666)).unwrap();
        listener.set_nonblocking(true).unwrap();
        listener
    });
    let call = format!(
        "{} --max-time 1 --unix-socket {home}agent.sock http://agent",
        berth.lend("curl", "one")
    );
    berth.sh(MEMBER, &call).fails(7);
    assert!(agent.accept().is_err());
    berth.sh(ADMIN, &call).fails(28);
    assert!(agent.accept().is_ok());

    berth
        .sh(
            MEMBER,
            "nc -w 1 ${BERTH_GATEWAY_ADDRESS%:*} ${BERTH_GATEWAY_ADDRESS#*:} >/dev/null 2>&1 &",
        )
        .ok();
    eventually("the gateway is reached through its port", || {
        gateway.accept().is_ok()
    });
}

fn a_member_writes_to_no_fifo_in_the_host_home(engine: &Engine) {
    let (berth, home) = start(engine);
    berth.command("mkfifo").args(["-m", "666", "pipe"]).ok();
    let open = format!("exec 3<>{home}pipe");
    berth.sh(ADMIN, &open).ok();
    assert_contains!(berth.sh(MEMBER, &open).fails(1), "Permission denied");
    berth
        .sh(
            MEMBER,
            "cd; mkdir a b; mkfifo a/own; ln a/own b; exec 3<>b/own",
        )
        .ok();
}

#[test]
fn a_member_is_refused_where_there_is_no_landlock() {
    let engine = Engine::start(Kind::Docker);
    let calls = [
        "landlock_create_ruleset",
        "landlock_add_rule",
        "landlock_restrict_self",
    ];
    let missing = json!({"names": calls, "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS});
    let profile = engine.dir.join("seccomp.json");
    fs::write(
        &profile,
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [missing]}).to_string(),
    )
    .unwrap();
    fs::write(
        engine.dir.join("daemon.json"),
        json!({"seccomp-profile": profile}).to_string(),
    )
    .unwrap();
    engine.restart();

    let (berth, _) = start(&engine);
    assert_contains!(berth.refusal(MEMBER), "Unsupported", "FIFOs", "Linux 5.19");
    berth.wait_until_down("one");
    berth.once_served(ADMIN, "true");
}

#[test]
fn what_is_mounted_in_the_host_home_is_read_only_for_a_member() {
    let (berth, home) = start(Engine::shared(Kind::Docker));
    let _disk = SmallDisk::at(berth.path("disk"), "1m");
    assert_contains!(
        berth
            .sh(MEMBER, &format!("touch {home}disk/planted"))
            .fails(1),
        "Read-only"
    );
}

fn withdrawn_access_ends_with_the_next_turn_and_shows_until_then(engine: &Engine) {
    let (berth, _) = start(engine);
    let run = berth.detach(ADMIN, "sleep 900");
    assert_eq!(berth.condition("one", "AccessCurrent"), Value::Null);
    grant(&berth, json!({"admins": []}));
    assert_eq!(host_home(&berth, ADMIN), "read-only");
    assert_contains!(
        berth.condition("one", "AccessCurrent"),
        "False",
        run,
        "berth stop one --force"
    );
    berth.cli("stop one --force").ok();
    assert_eq!(berth.status(&format!("runs/{run}"))["phase"], "Killed");
    assert_eq!(berth.condition("one", "AccessCurrent"), Value::Null);
}

fn an_admins_turn_waits_for_standard_containers_to_drain(engine: &Engine) {
    let berth = Berth::start(engine);
    let members = Job::start(&berth, MEMBER, "echo finished");
    grant(&berth, json!({}));
    berth.declare("one", json!({"admin": true}));
    assert_contains!(
        berth.refusal(&format!("{ADMIN} --wait-timeout 1s")),
        "standard container to drain"
    );
    assert_eq!(members.finish(), "finished");
    assert_eq!(host_home(&berth, ADMIN), "read-write");
}
