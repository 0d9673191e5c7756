//! A database that is lost, damaged or put back from a copy.

use std::os::unix::fs::FileExt;

use crate::support::*;

on_both_engines!(after_a_lost_database_the_messages_lead_to_every_home);

/// Waiting for the grace to end would outlast every test, so a turn that is served did not wait for it.
const LONG_GRACE: &str = "--grace 1h";

pub fn remove_database(berth: &Berth) {
    for part in ["", "-wal", "-shm"] {
        fs::remove_file(berth.state.join(format!("berth.db{part}"))).ok();
    }
}

/// Starts the daemon as the refusal of a usual start says, and gives that refusal.
pub fn recover(berth: &mut Berth) -> String {
    let refusal = berth.cli("serve").fails(1);
    assert_contains!(refusal, "berth serve --recover");
    assert_contains!(
        berth.cli("doctor").outcome().stdout,
        "berth serve --recover"
    );
    berth.arguments.push("--recover".into());
    berth.serve();
    berth.arguments.pop();
    refusal
}

fn after_a_lost_database_the_messages_lead_to_every_home(engine: &Engine) {
    let mut berth = Berth::new(engine).with(LONG_GRACE).started();
    let runtime = json!({"maxRunning": 2, "adminHostHome": true, "admins": ["slack:ADMIN"]});
    berth.runtime(runtime.clone());
    berth.declare("admin", json!({"admin": true}));
    berth.declare("before", json!({"id": "C1"}));
    berth.declare("forgotten", json!({}));
    for how in [
        "admin",
        "admin --as slack:ADMIN",
        "before",
        "one",
        "forgotten",
    ] {
        berth.sh(how, &format!("echo {how} > ~/note")).ok();
    }
    let run = berth.detach("one", "until [ -e go ]; do sleep 0.1; done; echo finished");
    berth.wait_for(&format!("runs/{run}"), "Running");
    berth.crash();
    remove_database(&berth);

    assert_contains!(recover(&mut berth), "is missing");
    assert_contains!(
        berth.events(),
        "adopted the HOMEs of 4 conversations",
        "Apply your specs"
    );
    berth.runtime(runtime);
    berth.declare("one", json!({}));
    berth.declare("admin", json!({"admin": true}));
    berth.declare("after", json!({"id": "C1"}));
    // One slot is the run's, so these are served only if the forgotten conversation has given up the other.
    for how in ["admin", "admin --as slack:ADMIN", "one"] {
        assert_eq!(berth.sh(how, "cat ~/note").ok(), how);
    }
    assert_eq!(berth.sh("after", "cat ~/note").ok(), "before");
    berth.sh("one", "touch go").ok();
    berth.wait_for(&format!("runs/{run}"), "Exited");
    assert_eq!(berth.cli(&format!("logs {run}")).ok(), "finished");
    eventually("the leftovers are cleared", || {
        berth.containers("forgotten", "").is_empty() && berth.containers("before", "").is_empty()
    });

    berth.restart();
    assert_contains!(berth.cli("storage usage").ok(), "forgotten", "deleted");
    berth.declare("forgotten", json!({}));
    assert_eq!(berth.sh("forgotten", "cat ~/note").ok(), "forgotten");
}

#[test]
fn a_damaged_database_is_set_aside_and_every_home_adopted() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker))
        .with(LONG_GRACE)
        .started();
    berth.sh("one", "echo kept | tee note > ~/note").ok();
    type Damage = fn(&fs::File, u64);
    let damages: [(&str, Damage); 3] = [
        ("its header", |file, _| {
            file.write_all_at(&noise(100), 0).unwrap()
        }),
        ("its later pages", |file, size| {
            file.write_all_at(&noise(size as usize - 8192), 8192)
                .unwrap()
        }),
        ("its end", |file, size| file.set_len(size / 2).unwrap()),
    ];
    for (what, damage) in damages {
        berth.shut_down();
        let path = berth.state.join("berth.db");
        let file = fs::File::options().write(true).open(&path).unwrap();
        damage(&file, file.metadata().unwrap().len());
        let damaged = fs::read(&path).unwrap();

        assert_contains!(recover(&mut berth), "is damaged");
        let mut files = fs::read_dir(&berth.state).unwrap().flatten();
        let is_the_damaged_one = |file: fs::DirEntry| {
            file.file_name()
                .to_string_lossy()
                .starts_with("berth.db.damaged-")
                && fs::read(file.path()).unwrap() == damaged
        };
        assert!(files.any(is_the_damaged_one), "{what}");
        berth.runtime(json!({}));
        berth.declare("one", json!({}));
        assert_eq!(
            berth.sh("one", "cat note ~/note").ok(),
            "kept\nkept",
            "{what}"
        );
    }
}

#[test]
fn recover_refuses_paths_that_would_leave_a_part_behind() {
    let mut berth = Berth::start(Engine::shared(Kind::Docker));
    berth.sh("one", "echo kept > ~/note").ok();
    berth.shut_down();
    let refusal = |berth: &Berth, variable| {
        berth
            .cli("serve --recover")
            .env(variable, "mistyped")
            .fails(1)
    };
    assert_contains!(refusal(&berth, "BERTH_DB"), "the database is not");
    remove_database(&berth);
    assert_contains!(refusal(&berth, "BERTH_HOMES_DIR"), "the HOMEs are not in");
    assert_contains!(
        refusal(&berth, "BERTH_WORKSPACE_DIR"),
        "the workspaces are not in"
    );
    assert!(!berth.path("mistyped").exists());

    recover(&mut berth);
    berth.runtime(json!({}));
    berth.declare("one", json!({}));
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
}

#[test]
fn recover_leaves_a_sound_database_alone() {
    let mut berth = Berth::start(Engine::shared(Kind::Docker));
    berth.shut_down();
    let mut berth = berth.with("--recover");
    berth.serve();
    assert_eq!(
        berth.cli("get conversations -o name").ok(),
        "conversation/one"
    );
}

#[test]
fn the_databases_one_file_is_complete_after_a_clean_stop_and_later_homes_are_adopted() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0")
        .started();
    berth.apply(&[record("Connector", "bot", json!({"platforms": ["slack"]}))]);
    let token = berth.cli("token create bot").ok();
    let run = berth.detach("one", "echo kept > ~/note");
    berth.wait_for(&format!("runs/{run}"), "Exited");
    berth.shut_down();
    let (database, copy) = (berth.state.join("berth.db"), berth.path("copy.db"));
    fs::copy(&database, &copy).unwrap();

    berth.serve();
    berth.declare("later", json!({}));
    berth.sh("later", "echo later > ~/note").ok();
    berth.shut_down();
    remove_database(&berth);
    fs::copy(&copy, &database).unwrap();
    berth.serve();

    assert_eq!(berth.status(&format!("runs/{run}"))["phase"], "Exited");
    let request = json!({"command": ["sh", "-c", "cat ~/note"]});
    let answer = berth
        .api_with(&token)
        .post("conversations/one/exec", request);
    assert_eq!(answer["stdout"], "kept\n");
    assert_contains!(berth.events(), "adopted the HOMEs of 1 conversation");
    berth.declare("later", json!({}));
    assert_eq!(berth.sh("later", "cat ~/note").ok(), "later");
}
