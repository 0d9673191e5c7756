//! `berth storage move`, and starting with paths that have changed.

use crate::support::*;

on_both_engines!(each_part_moves_and_everything_is_found);

fn with_files(engine: &Engine) -> Berth<'_> {
    let berth = Berth::start(engine);
    berth
        .sh(
            "one",
            "echo kept | tee note > ~/note; ln -s note link; head -c 30m /dev/urandom > large",
        )
        .ok();
    berth
}

fn each_part_moves_and_everything_is_found(engine: &Engine) {
    let mut berth = with_files(engine);
    // Rootless Podman does not see what is mounted after it has started, so this is a disk that was there.
    let disk = tempfile::tempdir_in("/dev/shm").unwrap();
    std::os::unix::fs::chown(disk.path(), Some(engine.uid), None).unwrap();
    for (part, variable) in [
        ("workspaces", "BERTH_WORKSPACE_DIR"),
        ("homes", "BERTH_HOMES_DIR"),
        ("database", "BERTH_DB"),
        ("state", "BERTH_DIR"),
    ] {
        let path = if part == "state" {
            berth.path("moved")
        } else {
            disk.path().join(part)
        };
        let command = format!("storage move --{part} {}", path.display());
        assert_contains!(berth.cli(&command).fails(1), "stop the daemon");
        berth.shut_down();
        assert_contains!(
            berth.cli(&format!("{command} --dry-run")).ok(),
            "Nothing was changed"
        );
        assert!(!path.exists());
        assert_contains!(
            berth.cli(&command).ok(),
            format!("{variable}={}", path.display())
        );
        assert_contains!(berth.cli("serve").fails(1), path.to_str().unwrap());
        if part == "state" {
            berth.state.clone_from(&path);
        }
        berth.env.push((variable, path.into()));
        berth.serve();
        assert_eq!(
            berth.sh("one", "touch new; cat link ~/note").ok(),
            "kept\nkept"
        );
    }
    assert!(!berth.path("Berth").exists());
}

#[test]
fn a_move_waits_for_work_and_loses_nothing_when_it_is_cut_short() {
    let mut berth = with_files(Engine::shared(Kind::Docker));
    let (disk, sum) = (
        SmallDisk::at(berth.path("disk"), "400m"),
        berth.sh("one", "sha256sum large").ok(),
    );
    let job = Job::start(&berth, "one", "true");
    berth.shut_down();
    assert_contains!(
        berth.cli("storage move --workspaces disk/all").fails(1),
        "work is still going"
    );
    berth.serve();
    job.finish();
    let container = berth.container("one");
    berth.shut_down();
    berth.engine.signal(&container, "STOP");
    assert_contains!(
        berth.cli("storage move --workspaces disk/all").fails(1),
        "does not answer"
    );
    berth.engine.signal(&container, "CONT");
    fs::write(disk.0.join("all.partial"), "not Berth's").unwrap();
    assert_contains!(
        berth.cli("storage move --workspaces disk/all").fails(1),
        "all.partial"
    );
    fs::remove_file(disk.0.join("all.partial")).unwrap();

    // The disk has the bytes that the move checks for, and runs out of files halfway.
    disk.hold_files(5);
    assert_contains!(
        berth.cli("storage move --workspaces disk/all").fails(1),
        "nothing was moved",
        "No space left"
    );
    disk.hold_files(1000);

    let moving = Job::spawn(&mut berth.cli("storage move --workspaces disk/all"));
    while !disk.0.join("all.partial").exists() {}
    drop(moving);
    assert_contains!(berth.cli("serve").fails(1), "interrupted", "--resume");
    fs::create_dir(disk.0.join("all")).unwrap();
    berth.cli("storage move --resume").ok();
    berth.state = disk.0.join("state");
    berth
        .env
        .push(("BERTH_WORKSPACE_DIR", disk.0.join("all").into()));
    berth
        .cli("storage move --state disk/state")
        .env("BERTH_DIR", berth.path(".berth"))
        .ok();
    berth.serve();
    assert_eq!(berth.sh("one", "sha256sum large").ok(), sum);
}

#[test]
fn changed_paths_never_make_a_second_install_unnoticed() {
    let mut berth = with_files(Engine::shared(Kind::Docker));
    berth.shut_down();
    let database = berth.state.join("berth.db");
    for changed in [
        vec![("BERTH_DIR", "elsewhere")],
        vec![("BERTH_DB", "other.db")],
        vec![("BERTH_WORKSPACE_DIR", "other")],
        vec![("BERTH_HOMES_DIR", "other")],
        vec![
            ("BERTH_DIR", "elsewhere"),
            ("BERTH_DB", database.to_str().unwrap()),
        ],
    ] {
        assert_contains!(
            berth.cli("serve").envs(changed).fails(1),
            "berth storage move",
            berth.state.to_str().unwrap()
        );
    }
    fs::rename(berth.path("Berth"), berth.path("unplugged")).unwrap();
    assert_contains!(berth.cli("serve").fails(1), "the workspaces are not in");
    fs::rename(berth.path("unplugged"), berth.path("Berth")).unwrap();
    berth.serve();
    fs::rename(berth.path("Berth"), berth.path("unplugged")).unwrap();
    sleep(1.0);
    assert_contains!(berth.refusal("one"), "workspace root", "is gone");
    assert_contains!(
        berth.cli("backup backup").fails(3),
        "conversations/one/workspace is left out"
    );
    berth.cli("delete conversation one").ok();
    assert_contains!(berth.cli("storage purge one --yes").fails(1), "is gone");
    fs::rename(berth.path("unplugged"), berth.path("Berth")).unwrap();
    berth.shut_down();
    assert!(
        ["elsewhere", "other.db", "other"]
            .iter()
            .all(|path| !berth.path(path).exists())
    );
    berth.state = berth.path("elsewhere");
    let mut berth = berth.with("--new-install");
    berth.serve();
    assert_contains!(berth.events(), "a new, empty install");
}

#[test]
fn a_destination_that_was_made_ready_is_filled_or_refused() {
    let mut berth = with_files(Engine::shared(Kind::Podman));
    berth.shut_down();
    fs::create_dir_all(berth.path("closed/empty")).unwrap();
    assert_contains!(
        berth.cli("storage move --workspaces closed/empty").fails(1),
        "cannot write in"
    );
    berth
        .command("sh")
        .args(["-c", "mkdir real; ln -s real link"])
        .ok();
    berth.cli("storage move --workspaces link").ok();
    assert!(berth.path("real/slack/one/large").exists());

    let workspaces = ("BERTH_WORKSPACE_DIR", berth.path("real"));
    berth.env.push((workspaces.0, workspaces.1.into()));
    berth.cli("storage move --state there").ok();
    berth
        .cli("storage move --state .berth")
        .env("BERTH_DIR", berth.path("there"))
        .ok();
    berth.serve();
    assert_eq!(berth.sh("one", "cat note ~/note").ok(), "kept\nkept");
}
