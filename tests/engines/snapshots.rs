//! Snapshots, undo and fork.

use std::process::Command;

use crate::support::{
    Berth, Engine, Job, Kind, Run, SmallDisk, assert_contains, eventually, items, json, text,
};
use crate::support::{fs, sleep};

on_every_engine!(
    a_restore_writes_only_what_differs_and_can_be_undone,
    undo_takes_back_the_last_run_that_changed_the_workspace,
    a_fork_starts_with_the_same_files_and_settings;
    host_only:
    a_busy_conversations_snapshot_is_of_one_instant,
    a_connector_gets_no_more_through_snapshots_than_it_has,
    snapshots_expire_count_against_the_limit_and_are_purged,
    a_damaged_snapshot_changes_nothing,
);

/// Every kind of entry, under the working folder.
pub const ODD_TREE: &str = r#"mkdir -p src/deep closed; echo one >src/a; echo two >src/deep/b; ln src/a linked; ln -s src/a link; mkfifo pipe
    echo odd >"$(printf 'odd\377\n"name')"; head -c 3000000 /dev/urandom >large; truncate -s 40m sparse; echo end >>sparse
    echo kept >closed/file; chmod 555 closed; echo hidden >unreadable; chmod 0 unreadable; touch -d 2001-01-01 src/deep"#;
/// Prints all that a copy of the working folder has to keep.
pub const DIGEST: &str = "find . -mindepth 1 ! -type d -exec stat -c '%N %F %a %h %s %y' {} + | sort
    find . -mindepth 1 -type d -exec stat -c '%n %a %y' {} + | sort; find . -type f ! -name unreadable -exec md5sum {} + | sort";

fn snapshots(berth: &Berth, name: &str) -> Vec<String> {
    let all = items(&berth.api().get(&format!("conversations/{name}/snapshots"))["items"]);
    all.iter().map(|it| text(&it["id"])).collect()
}

fn a_restore_writes_only_what_differs_and_can_be_undone(engine: &Engine) {
    let berth = Berth::start(engine);
    berth
        .sh("one", &format!("{ODD_TREE}; echo first >~/note"))
        .ok();
    let look = |script: &str| berth.sh("one", script).ok();
    let (first, untouched) = (look(DIGEST), look("stat -c '%i %z' large"));
    let id = berth.cli("snapshot create one -m before").ok();
    assert_contains!(berth.cli("snapshot list one").ok(), id, "Manual", "before");

    look(
        "rm -r src link pipe sparse; mkdir link; echo new >link/new; echo file >src; chmod 755 closed; echo changed >closed/file; chmod 555 closed; echo second >~/note",
    );
    let second = look(DIGEST);
    let changes = berth.cli(&format!("snapshot diff one {id}")).ok();
    assert_contains!(
        changes,
        "modified    ~/note",
        "added       link/new",
        "removed     pipe",
        "modified    closed/file"
    );
    assert!(!changes.contains("large"), "{changes}");

    let restore = |options: &str| berth.cli(&format!("snapshot restore one {id} {options}"));
    assert_contains!(restore("").fails(1), "pass --yes");
    assert_contains!(
        restore("--yes --path nowhere").fails(1),
        "nowhere is neither"
    );
    assert_contains!(restore("--yes --path ../up").fails(1), "no `..`");
    assert_eq!(look(DIGEST), second);

    let done = restore("--yes --only workspace").ok();
    assert_eq!(
        [
            look(DIGEST),
            look("stat -c '%i %z' large"),
            look("cat ~/note")
        ],
        [first, untouched, "second".into()]
    );
    assert!(look("du -k sparse | cut -f1").parse::<u32>().unwrap() < 2048);

    let before = done.rsplit(' ').next().unwrap();
    berth
        .cli(&format!("snapshot restore one {before} --yes"))
        .ok();
    assert_eq!(look(DIGEST), second);
    restore("--yes --path src/deep/b --path ~/note").ok();
    assert_eq!(
        look("cat src/deep/b link/new ~/note; ls src"),
        "two\nnew\nfirst\ndeep"
    );

    berth.cli(&format!("snapshot delete one {id}")).ok();
    assert_contains!(restore("--yes").fails(1), "has no snapshot");
}

fn undo_takes_back_the_last_run_that_changed_the_workspace(engine: &Engine) {
    let berth = Berth::start(engine);
    assert_contains!(berth.cli("undo one --yes").fails(1), "nothing to undo");
    berth.declare("one", json!({"snapshots": {"auto": true}}));
    // Listing waits for the snapshot that follows a turn.
    let turn = |script: &str| {
        (
            berth.sh("one", &format!("{script}; echo $BERTH_RUN")).ok(),
            snapshots(&berth, "one"),
        )
            .0
    };
    turn("echo 1 >count");
    let second = turn("echo 2 >count; echo 2 >~/history");
    let third = turn("echo 3 >count; echo 3 >~/history");
    let reader = turn("cat count >/dev/null");

    let asked = berth.cli("undo one").outcome();
    assert_contains!(asked.stdout, third, reader, "revert      count");
    assert!(
        asked.code == 1 && !asked.stdout.contains(&second),
        "{asked:?}"
    );
    let undo = |options: &str| {
        berth.cli(&format!("undo one --yes {options}")).ok();
        berth.sh("one", "cat count ~/history").ok()
    };
    assert_eq!(
        [undo(""), undo(""), undo(&format!("--run {second}"))],
        ["2\n3", "3\n3", "1\n3"]
    );

    // Neither an earlier undo nor an edit on the host belongs to the turn that follows it.
    snapshots(&berth, "one");
    turn("echo 4 >count");
    assert_eq!(undo(""), "1\n3");
    snapshots(&berth, "one");
    fs::write(berth.workspace("one").join("count"), "by hand\n").unwrap();
    sleep(0.6);
    let job = Job::start(&berth, "one", "rm count");
    snapshots(&berth, "one");
    job.finish();
    if !engine.is_cluster() {
        assert_eq!(undo(""), "by hand\n3");
    }
}

#[test]
fn undo_brings_back_a_git_checkout_and_waits_for_live_work() {
    let berth = Berth::start(Engine::shared(Kind::Podman));
    berth.declare("one", json!({"snapshots": {"auto": true}}));
    berth.cli("wake one").ok();
    let on_host = |script: &str| {
        berth
            .command("sh")
            .args(["-ec", script])
            .current_dir(berth.workspace("one"))
            .ok()
    };
    on_host(
        "git init -q project; cd project; seq 300 | split -l 1; git add .; git -c user.name=test -c user.email=test@example.com commit -qm all
        echo edited >xaa; echo staged >xab; git add xab; echo new >untracked",
    );
    let state = || {
        on_host(&format!(
            "git -C project --no-optional-locks status; git -C project fsck; {DIGEST}"
        ))
    };
    let before = state();
    berth.sh("one", "true").ok();
    snapshots(&berth, "one");

    let job = Job::start(&berth, "one", "rm -rf project");
    let mut undo = Job::spawn(&mut berth.cli("undo one --yes"));
    job.finish();
    assert_contains!(undo.ok(), "rm -rf project", "bring back  project/");
    assert_eq!(state(), before);
}

fn a_fork_starts_with_the_same_files_and_settings(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare("one", json!({"env": {"SETTING": "kept"}}));
    berth
        .sh("one", &format!("{ODD_TREE}; echo first >~/note"))
        .ok();
    let (first, id) = (
        berth.sh("one", DIGEST).ok(),
        berth.cli("snapshot create one").ok(),
    );
    berth.sh("one", "echo second | tee src/a >~/note").ok();
    let (second, job) = (
        berth.sh("one", DIGEST).ok(),
        Job::start(&berth, "one", "echo went on"),
    );

    berth.cli("fork one now").ok();
    berth.cli(&format!("fork one then --snapshot {id}")).ok();
    assert_eq!(job.finish(), "went on");
    assert_eq!(
        [berth.sh("then", DIGEST).ok(), berth.sh("now", DIGEST).ok()],
        [first, second]
    );
    assert_eq!(
        berth
            .sh("then", "echo $SETTING; cat ~/note; echo own >~/note")
            .ok(),
        "kept\nfirst"
    );
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "second");

    assert_contains!(berth.cli("fork one now").fails(1), "already exists");
    berth.cli("delete conversation then").ok();
    assert_contains!(berth.cli("fork one then").fails(1), "still keeps files");
}

#[test]
fn a_fork_shares_blocks_where_the_file_system_can() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker));
    let make = "truncate -s 400m xfs.img && mkfs.xfs -q xfs.img && mkdir disk && mount -o loop xfs.img disk";
    berth.command("sh").args(["-c", make]).ok();
    let disk = SmallDisk(berth.path("disk"));
    berth
        .env
        .push(("BERTH_HOMES_DIR", disk.0.join("homes").into()));
    let berth = berth.started();
    let sum = berth
        .sh(
            "one",
            "head -c 50m /dev/urandom >~/large; sync ~/large; md5sum ~/large",
        )
        .ok();
    let free = || {
        rustix::fs::statvfs(&disk.0)
            .map(|it| it.f_bavail * it.f_frsize)
            .unwrap()
    };
    let before = free();
    berth.cli("fork one two").ok();
    assert!(before.saturating_sub(free()) < 10 << 20);
    assert_eq!(berth.sh("two", "md5sum ~/large").ok(), sum);
}

/// The writer keeps the number in HOME the same as that in the workspace, or one ahead.
fn a_busy_conversations_snapshot_is_of_one_instant(engine: &Engine) {
    let berth = Berth::start(engine);
    berth
        .sh("one", "seq 2000 | split -a 3 -l 1; echo 0 | tee z >~/a")
        .ok();
    let run = berth.detach(
        "one",
        "n=0; while :; do n=$((n + 1)); echo $n >>~/a; echo $n >>z; done",
    );
    for fork in ["two", "three"] {
        let id = berth.cli("snapshot create one").ok();
        berth.cli(&format!("fork one {fork} --snapshot {id}")).ok();
        let ahead = berth
            .sh(fork, "echo $(($(tail -n 1 ~/a) - $(tail -n 1 z)))")
            .ok();
        assert!(ahead == "0" || ahead == "1", "{ahead}");
    }
    assert_eq!(berth.status(&format!("runs/{run}"))["phase"], "Running");
}

fn a_connector_gets_no_more_through_snapshots_than_it_has(engine: &Engine) {
    let berth = Berth::new(engine).with("--listen 127.0.0.1:0").started();
    berth.runtime(json!({"adminHostHome": true, "admins": ["slack:ADMIN"]}));
    berth.declare("shared", json!({"workspace": berth.shared("team")}));
    berth.declare("admins", json!({"admin": true}));
    berth.declare("other", json!({"platform": "teams"}));
    let slack = berth.connector(
        "slack",
        json!({"platforms": ["slack"], "speaksForAdmins": true}),
    );
    berth
        .sh("admins --as slack:ADMIN", "echo for-admins >~/private")
        .ok();
    let restore = |name: &str, body| {
        let id = text(&slack.post(&format!("conversations/{name}/snapshots"), json!({}))["id"]);
        slack
            .send(
                "POST",
                &format!("conversations/{name}/snapshots/{id}/restore"),
                Some(body),
            )
            .0
    };
    assert_eq!(
        [
            restore("one", json!({})),
            restore("shared", json!({})),
            restore("shared", json!({"only": "home"}))
        ],
        [200, 403, 200]
    );
    assert_eq!(
        ["slack:U1", "slack:ADMIN"].map(|sender| restore("admins", json!({"sender": sender}))),
        [403, 200]
    );
    let fork = |name: &str| {
        slack
            .send(
                "POST",
                &format!("conversations/{name}/fork"),
                Some(json!({"name": format!("{name}-fork")})),
            )
            .0
    };
    assert_eq!(
        ["one", "shared", "admins", "other"].map(fork),
        [201, 403, 403, 404]
    );
    assert_eq!(
        slack.send("GET", "conversations/other/snapshots", None).0,
        404
    );

    let id = berth.cli("snapshot create admins").ok();
    berth.cli("fork admins now").ok();
    berth.cli(&format!("fork admins then --snapshot {id}")).ok();
    assert_eq!(
        berth
            .files_with("private")
            .iter()
            .filter(|path| path.ends_with("private"))
            .count(),
        1
    );
    assert_eq!(
        berth
            .sh("admins", &format!("ls -A {}", berth.state.display()))
            .ok(),
        ""
    );

    berth.sh("shared", "echo kept >file").ok();
    let id = berth.cli("snapshot create shared").ok();
    berth.sh("shared", "rm file").ok();
    berth
        .cli(&format!("snapshot restore shared {id} --yes"))
        .ok();
    berth.cli("fork shared apart").ok();
    assert_eq!(berth.sh("apart", "cat file; rm file").ok(), "kept");
    assert!(berth.shared("team").join("file").exists());
}

fn snapshots_expire_count_against_the_limit_and_are_purged(engine: &Engine) {
    let berth = Berth::start(engine);
    let megabytes = || {
        berth.api().get("storage/usage")["items"][0]["snapshots"]
            .as_u64()
            .unwrap()
            >> 20
    };
    let rewrite = || {
        (
            berth.sh("one", "head -c 4m /dev/urandom >file").ok(),
            snapshots(&berth, "one"),
        )
    };
    berth.declare("one", json!({"snapshots": {"auto": true}}));
    rewrite();
    let manual = berth.cli("snapshot create one").ok();
    for _ in 0..4 {
        rewrite();
    }
    assert_eq!(megabytes(), 20);
    berth.declare("one", json!({"snapshots": {"auto": true, "keep": "1s"}}));
    eventually("only the manual one and the latest are left", || {
        megabytes() == 8
    });
    assert_eq!(snapshots(&berth, "one")[0], manual);

    berth.declare(
        "one",
        json!({"snapshots": {"auto": true}, "limits": {"disk": "18m"}}),
    );
    for _ in 0..4 {
        rewrite();
    }
    eventually("it is within its limit again", || {
        megabytes() <= 14 && berth.status("one")["phase"] == "Idle"
    });
    assert_contains!(berth.events(), "to keep within limits.disk");

    berth.cli("delete conversation one").ok();
    berth.cli("storage purge one --yes").ok();
    assert!(!berth.state.join("homes/one").exists());
}

fn a_damaged_snapshot_changes_nothing(engine: &Engine) {
    let berth = Berth::start(engine);
    berth
        .sh("one", "echo old >a; head -c 2m /dev/urandom >z")
        .ok();
    let id = berth.cli("snapshot create one").ok();
    berth.sh("one", "echo new >a; rm z").ok();
    damage_largest_pack(&berth.state.join("homes/one/snapshots"));
    assert_contains!(
        berth
            .cli(&format!("snapshot restore one {id} --yes"))
            .fails(1),
        "nothing was changed",
        "damaged"
    );
    assert_eq!(berth.sh("one", "cat a; ls").ok(), "new\na");
}

pub fn damage_largest_pack(repository: &std::path::Path) {
    let script =
        "dd if=/dev/zero of=$(ls -S data/*/* | head -n 1) bs=1k seek=500 count=1 conv=notrunc";
    Command::new("sh")
        .args(["-c", script])
        .current_dir(repository)
        .ok();
}
