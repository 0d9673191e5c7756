//! What `berth storage purge` leaves of a conversation, down to the bytes on disk.

use std::path::PathBuf;

use crate::{
    recovery::{recover, remove_database},
    support::*,
};

on_both_engines!(no_byte_of_a_purged_conversation_is_left);

/// Every text that is to be forgotten starts with this.
const MARK: &str = "zqmark";

/// A script whose command, output, artifact and files all carry the mark.
fn marked_work() -> String {
    format!(
        ": {MARK}-command; echo {MARK}-output; echo {MARK}-error >&2
        for folder in . ~ /tmp $BERTH_ARTIFACTS; do echo {MARK}-content > $folder/{MARK}-file; done"
    )
}

fn run_to_the_end(berth: &Berth, how: &str, script: &str) -> String {
    let run = berth.detach(how, script);
    berth.wait_for(&format!("runs/{run}"), "Exited");
    run
}

fn no_byte_of_a_purged_conversation_is_left(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let name = format!("{MARK}-name");
    berth.runtime(json!({"adminHostHome": true, "admins": ["slack:ADMIN"]}));
    berth.declare(&name, json!({"id": format!("{MARK}-id"), "admin": true}));
    let neighbours = run_to_the_end(&berth, "one", "echo kept | tee ~/note");

    let member = format!("{name} --as slack:{MARK}-sender --thread {MARK}-thread");
    let labelled = format!("{member} -l tag={MARK}-label --idempotency-key {MARK}-key");
    let run = run_to_the_end(&berth, &labelled, &marked_work());
    berth
        .sh(&format!("{name} --as slack:ADMIN"), &marked_work())
        .ok();
    let lease = json!({"conversation": name, "holder": format!("{MARK}-holder"), "ttl": "10m"});
    berth.api().post("leases", json!({"spec": lease}));
    // The database, its log and a copy from before a migration now hold the marks.
    berth.shut_down();
    let database = berth.state.join("berth.db");
    fs::copy(&database, berth.state.join("berth.db.v1")).unwrap();
    berth.serve();
    run_to_the_end(&berth, &member, &marked_work());
    assert!(berth.files_with(MARK).contains(&database));

    berth.cli(&format!("delete conversation {name}")).ok();
    let said = berth.cli(&format!("storage purge {name} --yes")).ok();
    assert_contains!(
        said,
        "HOME",
        "workspace",
        "artifacts",
        "3 runs",
        "berth.db.v1"
    );
    // A crash now must not bring anything back.
    berth.crash();
    assert_eq!(berth.files_with(MARK), Vec::<PathBuf>::new());
    assert_eq!(berth.containers(&name, ""), [""; 0]);

    berth.serve();
    assert_contains!(berth.cli(&format!("logs {run}")).fails(1), "not found");
    assert_eq!(berth.cli(&format!("logs {neighbours}")).ok(), "kept");
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
    berth.shut_down();
    assert_eq!(berth.files_with(MARK), Vec::<PathBuf>::new());
}

#[test]
fn only_the_audit_logs_sudo_entries_stay_and_purge_says_so() {
    let mut berth = Berth::start(Engine::shared(Kind::Docker));
    berth.runtime(json!({"admins": ["slack:ADMIN"]}));
    let admin = "one --thread audited-thread --as slack:ADMIN";
    berth.cli(&format!("sudo on {admin}")).ok();
    // The audit log has a host run's command, so the mark comes from elsewhere.
    let script = "echo $M; echo $M > $M; echo $M > $BERTH_ARTIFACTS/$M";
    run_to_the_end(&berth, &format!("{admin} -e M={MARK}"), script);
    assert_eq!(berth.files_with(MARK).len().min(3), 3);
    let log = berth.cli("sudo log").ok();

    berth.cli("delete conversation one").ok();
    let said = berth.cli("storage purge one --yes").ok();
    let kept: Vec<&str> = said.lines().filter(|it| it.starts_with("kept")).collect();
    assert_eq!(kept.len(), 1, "{said}");
    assert_contains!(kept[0], "audit log", "2 of its entries", "sudo");
    assert_eq!(berth.cli("sudo log").ok(), log);
    berth.crash();
    assert_eq!(berth.files_with(MARK), Vec::<PathBuf>::new());
    assert_eq!(
        berth.files_with("audited-thread"),
        [berth.state.join("berth.db")]
    );
}

#[test]
fn what_a_lost_database_knew_of_goes_too() {
    let mut berth = Berth::start(Engine::shared(Kind::Docker));
    berth.runtime(json!({"admins": ["slack:ADMIN"]}));
    berth.declare("one-more", json!({}));
    for (name, file) in [("one", MARK), ("one-more", "neighbours-file")] {
        let admin = format!("{name} --thread t --as slack:ADMIN");
        berth.cli(&format!("sudo on {admin}")).ok();
        berth.sh(&admin, &format!("touch {file}")).ok();
        run_to_the_end(&berth, name, &format!("echo {file}"));
    }
    berth.shut_down();
    remove_database(&berth);
    recover(&mut berth);

    berth.cli("storage purge one --yes").ok();
    berth.crash();
    assert_eq!(berth.files_with(MARK), Vec::<PathBuf>::new());
    let threads = berth.state.join("threads");
    assert!(
        berth
            .files_with("neighbours-file")
            .iter()
            .any(|it| it.starts_with(&threads))
    );
}

#[test]
fn what_a_conversation_left_under_a_former_name_goes_too() {
    let mut berth = Berth::start(Engine::shared(Kind::Docker));
    berth.declare("before", json!({"id": "C1"}));
    let how = format!("before --thread {MARK}-thread");
    run_to_the_end(&berth, &how, &marked_work());
    let job = Job::start(&berth, &how, &marked_work());
    berth.cli("delete conversation before").ok();
    berth.declare("after", json!({"id": "C1"}));
    job.finish();
    run_to_the_end(&berth, "after", &marked_work());

    berth.cli("delete conversation after").ok();
    assert_contains!(
        berth.cli("storage purge before --yes").fails(1),
        "renamed to after"
    );
    berth.cli("storage purge after --yes").ok();
    berth.crash();
    assert_eq!(berth.files_with(MARK), Vec::<PathBuf>::new());
}

#[test]
fn a_file_that_cannot_be_removed_is_named_and_keeps_nothing_else() {
    let berth = Berth::start(Engine::shared(Kind::Podman));
    let run = berth.detach("one", "echo private-words | tee note ~/note ~/z");
    berth.cli(&format!("attach {run}")).ok();
    let foreign = berth.state.join("homes/one/home/roots");
    fs::create_dir(&foreign).unwrap();
    fs::write(foreign.join("file"), "").unwrap();
    berth.cli("delete conversation one").ok();
    let purged = berth.cli("storage purge one --yes").outcome();
    assert_eq!(purged.code, 3, "{purged:?}");
    assert_contains!(purged.stdout, "home/roots", "remove it as root");
    assert_eq!(berth.files_with("private-words"), Vec::<PathBuf>::new());

    fs::remove_dir_all(foreign).unwrap();
    berth.cli("storage purge one --yes").ok();
    assert!(!berth.state.join("homes/one").exists());
}
