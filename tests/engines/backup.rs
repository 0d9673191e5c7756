//! `berth backup` and `berth restore`.

use std::{os::unix::fs::PermissionsExt, process::Command};

use crate::support::*;

on_every_engine!(
    a_backup_restores_identically_on_the_other_engine,
    a_damaged_archive_is_refused_and_changes_nothing,
    busy_conversations_are_paused_or_waited_for_and_leftovers_too;
    host_only:
    restore_overwrites_only_when_told_and_only_what_it_is_told,
    locked_files_and_an_earlier_workspace_are_kept_and_a_missing_one_is_named,
);

pub const FILL: &str = "for tree in . ~; do (cd $tree; mkdir -p 'a b/sealed' empty; head -c 3000000 /dev/urandom > 'a b/sealed/data'; echo x > tool; chmod 751 tool
    ln tool twin; ln -s /etc/passwd outside; ln -s ../../../tmp above; ln -s ./a\\ b//sealed inside; mkfifo pipe; echo x > $(printf 'long%.0s' $(seq 40)); find . -exec touch -hd 2021-02-03 {} +; touch -d 2020-01-01 tool empty; chmod 555 'a b/sealed'); done";
pub const DESCRIBE: &str = "for tree in . ~; do (cd $tree; find . -mindepth 1 | sort | while read -r it; do stat -c '%N %F %a %Y %U' \"$it\"; done; stat -c %h tool; find . -type f -exec sha256sum {} + | sort); done";

/// An install with no records, on a host that shares nothing with `from` but the file `backup`.
pub fn fresh<'a>(engine: &'a Engine, from: &Berth) -> Berth<'a> {
    let mut berth = Berth::new(engine);
    fs::write(berth.path("backup"), fs::read(from.path("backup")).unwrap()).unwrap();
    berth.serve();
    berth
}

fn a_backup_restores_identically_on_the_other_engine(engine: &Engine) {
    let berth = Berth::start(engine);
    if !engine.is_cluster() {
        berth.runtime(
            json!({"engine": if engine.is_podman { "podman" } else { "docker" }, "admins": ["slack:ADMIN"]}),
        );
        berth.cli("sudo on one --thread t --as slack:ADMIN").ok();
    }
    for name in ["deleted", "unused"] {
        berth.declare(name, json!({}));
    }
    berth.sh("one", FILL).ok();
    berth.sh("deleted", "echo kept > ~/note").ok();
    berth.cli("delete conversation deleted").ok();
    let files = berth.sh("one", DESCRIBE).ok();
    berth.cli("backup backup").ok();
    assert_eq!(
        fs::metadata(berth.path("backup"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    assert_contains!(
        berth.command("tar").args(["--zstd", "-tf", "backup"]).ok(),
        "manifest.json",
        "conversations/one/home/a b/sealed/data"
    );

    let other = fresh(engine.other(), &berth);
    other
        .cli("restore -")
        .stdin(fs::File::open(other.path("backup")).unwrap())
        .ok();
    assert_eq!(other.sh("one", DESCRIBE).ok(), files);
    assert_eq!(
        other
            .sh("one", "touch new ~/new ~/empty/new && stat -c '%a %U' ~")
            .ok(),
        "700 agent"
    );
    assert_eq!(
        other.cli("get conversations -o name").ok(),
        "conversation/one\nconversation/unused"
    );
    assert_eq!(other.cli("sudo log").ok(), berth.cli("sudo log").ok());
    assert_eq!(
        other
            .cli("sudo status one --thread t")
            .ok()
            .contains("sudo is on"),
        !engine.is_cluster()
    );
    other.declare("deleted", json!({}));
    assert_eq!(other.sh("deleted", "cat ~/note").ok(), "kept");
}

fn a_damaged_archive_is_refused_and_changes_nothing(engine: &Engine) {
    let berth = Berth::start(engine);
    berth
        .sh(
            "one",
            "head -c 2000000 /dev/urandom | tee data > ~/data; echo ORIGINAL > ~/note",
        )
        .ok();
    berth
        .cli("backup -")
        .stdout(fs::File::create(berth.path("backup")).unwrap())
        .ok();
    berth.sh("one", "echo newer | tee note > ~/note").ok();
    let homes = berth.homes();
    let plain = "zstd -dc backup";
    let damages = [
        ("head -c 1000000 backup".to_owned(), "cut short"),
        ("head -c -2 backup".into(), "cut short"),
        (format!("{plain} | head -c 3000000 | zstd"), "not restored"),
        (format!("{plain} | head -c -2048 | zstd"), "checksum"),
        (
            format!("{plain} | sed s/ORIGINAL/TAMPERED/ | zstd"),
            "checksum does not match",
        ),
        (
            format!("{plain} | sed 's/\"format\":2/\"format\":9/' | zstd"),
            "newer version",
        ),
        ("tar -c daemon.log | zstd".into(), "not a backup"),
    ];
    for (damage, cause) in damages {
        berth
            .command("sh")
            .args(["-c", &format!("({damage}) > damaged")])
            .ok();
        let outcome = berth.cli("restore damaged --yes").outcome();
        assert!(
            outcome.code == 1 && outcome.stderr.contains(cause),
            "{damage}: {outcome:?}"
        );
        eventually("what was staged is gone", || {
            berth.homes() == homes
                && ["Berth", ".berth/homes"]
                    .iter()
                    .all(|root| !berth.path(root).join(".berth-restore").exists())
        });
    }
    assert_eq!(berth.sh("one", "cat note ~/note").ok(), "newer\nnewer");
}

/// The checksum is no signature, so an archive that has a right one may still be hostile.
#[test]
fn every_path_of_an_archive_is_confined() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let outside = berth.shared("outside");
    let manifest = json!({"format": 1, "created": "2027-01-01T00:00:00Z", "conversations": {"one": {"platform": "slack", "id": "one"}}, "records": [], "threads": [], "audit": []});
    let link = outside.to_str().unwrap();
    for part in ["home", "workspace"] {
        for entries in [
            vec![("../../../planted", "")],
            vec![("link", link), ("link/planted", "")],
        ] {
            let mut archive = tar::Builder::new(Vec::new());
            let mut add = |path: &str, link: &str, content: &str| {
                let mut header = tar::Header::new_gnu();
                header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
                header.set_entry_type(if link.is_empty() {
                    tar::EntryType::Regular
                } else {
                    tar::EntryType::Symlink
                });
                header.set_link_name_literal(link).unwrap();
                header.set_mode(0o644);
                header.set_mtime(1);
                header.set_size(content.len() as u64);
                header.set_cksum();
                archive.append(&header, content.as_bytes()).unwrap();
            };
            add("manifest.json", "", &manifest.to_string());
            for (path, link) in entries {
                add(&format!("conversations/one/{part}/{path}"), link, "");
            }
            let (code, answer) =
                berth
                    .api()
                    .bytes("POST", "restore", Some(&archive.into_inner().unwrap()));
            assert!(
                code == 409 && String::from_utf8_lossy(&answer).contains("planted"),
                "{}",
                String::from_utf8_lossy(&answer)
            );
        }
    }
    assert_eq!(
        Command::new("find")
            .arg(berth.path(""))
            .args(["-name", "planted"])
            .ok(),
        ""
    );
}

fn restore_overwrites_only_when_told_and_only_what_it_is_told(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare("two", json!({"workspace": berth.shared("project")}));
    let write = |text: &str| {
        ["one", "two"].map(|name| {
            berth
                .sh(name, &format!("echo {text} | tee {text} note > ~/note"))
                .ok()
        })
    };
    write("old");
    berth.cli("backup backup").ok();
    berth.cli("backup single --conversation two").ok();
    assert_contains!(berth.cli("backup backup").fails(1), "--yes");
    write("new");
    assert_contains!(
        berth.cli("restore backup").fails(1),
        "the HOME of one",
        "the workspace of one",
        "--yes"
    );

    berth.cli("restore backup --conversation one --yes").ok();
    let read = |name| {
        berth
            .sh(name, "cat note ~/note; ls")
            .ok()
            .replace('\n', " ")
    };
    assert_eq!(
        [read("one"), read("two")],
        ["old old note old", "new new new note old"]
    );
    assert_contains!(
        berth.cli("restore single --yes").outcome().stderr,
        "not in the shared folder",
        "not empty"
    );
    assert_eq!(
        (read("two"), berth.homes().len()),
        ("new old new note old".into(), 2)
    );

    for file in ["new", "note", "old"] {
        fs::remove_file(berth.shared("project").join(file)).unwrap();
    }
    berth.cli("restore single --yes").ok();
    assert_eq!(read("two"), "old old note old");
}

fn busy_conversations_are_paused_or_waited_for_and_leftovers_too(engine: &Engine) {
    let berth = Berth::start(engine);
    let job = Job::start(
        &berth,
        "one",
        "i=0; while :; do i=$((i+1)); echo $i >> ~/count; echo $i >> count; usleep 1000; done >/dev/null 2>&1 & until [ -s count ]; do usleep 1000; done; touch finished",
    );
    berth.cli("backup impatient").ok();
    let mut patient = Job::spawn(&mut berth.cli("backup patient --wait 10m"));
    eventually("the backup waits", || {
        berth.status("one")["leases"][1]["name"] == "backup"
    });
    job.finish();
    patient.ok();

    let lines = |file: &str| {
        berth
            .command("tar")
            .args([
                "--zstd",
                "-xOf",
                "patient",
                &format!("conversations/one/{file}"),
            ])
            .ok()
            .lines()
            .count()
    };
    lines("workspace/finished");
    assert!(
        lines("home/count") - lines("workspace/count") <= 1,
        "both were copied at one moment"
    );
    let size = || {
        fs::metadata(berth.workspace("one").join("count"))
            .unwrap()
            .len()
    };
    let then = size();
    eventually("the leftover goes on", || size() > then);
}

#[test]
fn a_backup_that_is_terminated_leaves_no_file() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let (_job, folder) = (Job::start(&berth, "one", "true"), berth.shared("backups"));
    let mut backup = Job::spawn(&mut berth.cli("backup shared/backups/backup --wait 10m"));
    eventually("it has begun", || {
        fs::read_dir(&folder).unwrap().count() == 1
    });
    backup.signal("TERM");
    assert_ne!(backup.outcome().code, 0);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_full_disk_during_a_backup_keeps_the_last_one() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let disk = SmallDisk::at(berth.path("disk"), "1m");
    berth.cli("backup disk/backup").ok();
    let last = fs::read(disk.0.join("backup")).unwrap();
    berth
        .sh("one", "head -c 5000000 /dev/urandom > ~/data")
        .ok();
    assert_contains!(
        berth.cli("backup disk/backup --yes").fails(1),
        "No space left"
    );
    assert_eq!(
        (
            fs::read(disk.0.join("backup")).unwrap(),
            fs::read_dir(&disk.0).unwrap().count()
        ),
        (last, 1)
    );
    berth.sh("one", "test -s ~/data").ok();
}

fn locked_files_and_an_earlier_workspace_are_kept_and_a_missing_one_is_named(engine: &Engine) {
    let berth = Berth::start(engine);
    berth
        .sh(
            "one",
            "mkdir vault; echo kept > vault/note; chmod 0 vault/note vault",
        )
        .ok();
    berth.declare("one", json!({"workspace": berth.shared("project")}));
    berth.sh("one", "touch shared").ok();
    berth.cli("backup backup").ok();
    assert_eq!(
        fs::metadata(berth.workspace("one").join("vault/note"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0
    );
    berth.cli("restore backup --yes").ok();

    fs::rename(berth.shared("project"), berth.path("unplugged")).unwrap();
    assert_contains!(
        berth.cli("backup later").fails(3),
        "conversations/one/shared-workspace is left out"
    );
    berth.declare("one", json!({}));
    assert_eq!(
        berth
            .sh(
                "one",
                "stat -c %a vault; chmod -R u+rx vault; cat vault/note; ls restored-*"
            )
            .ok(),
        "0\nkept\nshared"
    );
}
