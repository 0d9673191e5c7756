//! What conversations keep: usage, backups, renames and purges.

use super::*;

fn delete_and_purge(daemon: &Daemon, conversation: &str) {
    daemon.ok("DELETE", &format!("conversations/{conversation}"), None);
    daemon.post(
        &format!("conversations/{conversation}/purge"),
        json!({"confirm": true}),
    );
}

#[test]
fn usage_counts_each_part_also_of_a_deleted_conversation() {
    let daemon = Daemon::start();
    daemon.sh(
        "one",
        "head -c 3M /dev/zero > ~/a; head -c 2M /dev/zero > a",
    );
    daemon.ok("DELETE", "conversations/one", None);
    let used = daemon.get("storage/usage")["items"][0].take();
    assert_eq!(
        ["home", "workspace"].map(|part| used[part].as_u64().unwrap() >> 20),
        [3, 2]
    );
    assert_eq!(
        json!([used["conversation"], used["retained"]]),
        json!(["one", true])
    );
}

#[test]
fn a_backup_restores_on_another_install() {
    let (from, to) = (Daemon::start(), Daemon::start());
    from.declare("two", json!({"env": {"A": "kept"}}));
    from.sh(
        "two",
        "mkdir ~/dev; echo home > ~/dev/note; ln -s nowhere link",
    );
    let (code, archive) = from.bytes("GET", "backup", Vec::new());
    assert_eq!(code, 200);
    to.declare("two", json!({}));
    to.sh("two", "touch ~/older");
    assert_eq!(
        to.bytes("POST", "restore", archive.clone()).0,
        409,
        "it would overwrite files"
    );
    assert_eq!(to.bytes("POST", "restore?overwrite=true", archive).0, 200);
    assert_eq!(
        to.sh("two", "echo $A $(cat ~/dev/note) $(readlink link)"),
        "kept home nowhere"
    );
}

#[test]
fn a_cut_archive_changes_nothing() {
    let daemon = Daemon::start();
    daemon.sh(
        "one",
        "head -c 1M /dev/urandom > ~/noise; echo old > ~/note",
    );
    let mut archive = daemon.bytes("GET", "backup", Vec::new()).1;
    archive.truncate(archive.len() - 2048);
    daemon.sh("one", "echo new > ~/note");
    assert_ne!(
        daemon.bytes("POST", "restore?overwrite=true", archive).0,
        200
    );
    assert_eq!(daemon.sh("one", "cat ~/note"), "new");
}

#[test]
fn files_follow_the_platform_and_id_through_a_rename() {
    let daemon = Daemon::start();
    daemon.sh("one", "echo home > ~/note; echo work > note");
    daemon.ok("DELETE", "conversations/one", None);
    daemon.declare("renamed", json!({"id": "one"}));
    assert_eq!(daemon.sh("renamed", "cat ~/note note"), "home\nwork");
}

#[test]
fn a_vanished_home_is_never_made_anew() {
    let daemon = Daemon::start();
    daemon.sh("one", "touch ~/note");
    daemon.post("conversations/one/stop", json!({}));
    let home = daemon.layout.homes.join("one/home");
    std::fs::remove_dir_all(&home).unwrap();
    assert_eq!(
        daemon.exec("one", "true", json!({}))["reason"],
        "HomeMissing"
    );
    assert!(!home.exists());
}

#[test]
fn a_purge_takes_one_conversations_files_and_runs_and_no_others() {
    let daemon = Daemon::start();
    daemon.declare("two", json!({}));
    let [doomed, spared] =
        ["one", "two"].map(|name| daemon.detach(name, "touch ~/note note; echo said", json!({})));
    daemon.wait_for(&doomed, "Exited");
    daemon.wait_for(&spared, "Exited");
    delete_and_purge(&daemon, "one");

    assert_eq!(daemon.send("GET", &doomed, None).0, 404);
    assert!(!daemon.workspace("one").exists() && !daemon.layout.homes.join("one").exists());
    assert_eq!(daemon.logs(&spared), "said\n");
    daemon.sh("two", "test -e ~/note && test -e note");
    daemon.declare("one", json!({"id": "another"}));
    assert_eq!(daemon.sh("one", "ls ~"), "");
}
