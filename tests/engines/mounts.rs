//! The mount policy.

use std::os::unix::fs::symlink;

use crate::support::*;

on_both_engines!(
    odd_names_work_and_read_only_holds,
    a_mistyped_source_is_named_and_not_created,
    a_folder_swapped_for_a_link_is_refused,
    a_folder_that_is_replaced_under_a_running_container_applies_to_the_next_turn,
    a_folder_swapped_while_the_container_starts_is_refused,
    berths_own_files_are_refused_even_when_shared,
    the_folder_of_all_homes_is_refused_wherever_it_is,
    a_workspace_may_lie_in_a_shared_folder,
);

fn mount(source: &Path, target: &str, read_only: bool) -> Value {
    json!({"source": source, "target": target, "readOnly": read_only})
}

fn odd_names_work_and_read_only_holds(engine: &Engine) {
    let berth = Berth::start(engine);
    let names = ["a,b", "a:b", "a b", "a=\"b"];
    let mounts =
        names.map(|name| mount(&berth.shared(name), &format!("/mnt/{name}"), name != "a b"));
    for name in &names {
        fs::write(berth.shared(name).join("file"), "x").unwrap();
    }
    berth.declare("one", json!({"mounts": mounts}));
    assert_eq!(berth.sh("one", "cat /mnt/*/file").ok(), "xxxx");
    assert_eq!(
        berth
            .sh(
                "one",
                r#"for it in /mnt/*; do touch "$it/new" 2>/dev/null && echo "$it"; done; true"#
            )
            .ok(),
        "/mnt/a b"
    );
}

#[test]
fn what_is_mounted_below_a_read_only_mount_is_read_only_too() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let inner = SmallDisk::at(berth.shared("outer/inner disk"), "1m");
    fs::write(inner.0.join("file"), "seen").unwrap();
    berth.declare(
        "one",
        json!({"mounts": [mount(&berth.shared("outer"), "/mnt/outer", true)]}),
    );
    let outcome = berth
        .sh("one", "cd '/mnt/outer/inner disk'; cat file; touch new")
        .outcome();
    assert_eq!(outcome.stdout, "seen");
    assert_contains!(outcome.stderr, "Read-only");
}

fn a_mistyped_source_is_named_and_not_created(engine: &Engine) {
    let berth = Berth::start(engine);
    let typo = berth.shared("").join("hnadbook");
    berth.declare("one", json!({"mounts": [mount(&typo, "/mnt/x", false)]}));
    assert_contains!(berth.refusal("one"), "UnsafeMount", typo.to_str().unwrap());
    assert!(!typo.exists());
}

fn a_folder_swapped_for_a_link_is_refused(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare(
        "two",
        json!({"mounts": [mount(&berth.shared("tree"), "/mnt/tree", false)]}),
    );
    berth.declare(
        "one",
        json!({"mounts": [mount(&berth.shared("tree/docs"), "/mnt/docs", false)]}),
    );
    berth.sh("one", "true").ok();
    berth.cli("stop one").ok();
    berth
        .sh("two", "rmdir /mnt/tree/docs && ln -s /etc /mnt/tree/docs")
        .ok();
    assert_contains!(berth.refusal("one"), "UnsafeMount", "outside sharedFolders");
}

fn a_folder_that_is_replaced_under_a_running_container_applies_to_the_next_turn(engine: &Engine) {
    let berth = Berth::new(engine).with("--resync 1h").started();
    let docs = berth.shared("docs");
    berth.declare("one", json!({"mounts": [mount(&docs, "/mnt/docs", false)]}));
    berth.sh("one", "touch /mnt/docs/old").ok();
    sleep(1.0);
    assert_eq!(berth.sh("one", "ls /mnt/docs").ok(), "old");
    fs::rename(&docs, berth.shared("").join("earlier")).unwrap();
    fs::write(berth.shared("docs").join("new"), "").unwrap();
    sleep(1.0);
    assert_eq!(berth.sh("one", "ls /mnt/docs").ok(), "new");
    fs::remove_dir_all(&docs).unwrap();
    symlink("/etc", &docs).unwrap();
    sleep(1.0);
    assert_contains!(berth.refusal("one"), "UnsafeMount", "outside sharedFolders");
}

fn a_folder_swapped_while_the_container_starts_is_refused(engine: &Engine) {
    let mut berth = Berth::new(engine);
    let relay = relay::Relay::before(&mut berth).open();
    let berth = berth.started();
    let (docs, private) = (berth.shared("docs"), berth.shared("../private"));
    berth.declare("one", json!({"mounts": [mount(&docs, "/mnt/docs", false)]}));
    relay.rule(move |request| {
        if request.ends_with("/start") && fs::remove_dir(&docs).is_ok() {
            symlink(&private, &docs).unwrap();
        }
        relay::Fault::None
    });
    assert_contains!(
        berth.sh("one", "touch /mnt/docs/planted").fails(125),
        "UnsafeMount"
    );
    // On a slow machine, the next check of the folders may refuse the run before the supervisor does.
    eventually("the supervisor has noticed", || {
        berth.events().contains("not the folder that was checked")
    });
    assert!(!berth.path("private/planted").exists());
}

fn berths_own_files_are_refused_even_when_shared(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"sharedFolders": ["/"]}));
    berth.declare("two", json!({}));
    berth.cli("wake two").ok();
    let protected = [
        berth.state.join("containers"),
        berth.path(""),
        berth.workspace("two"),
        berth.path("Berth"),
        engine.socket.clone(),
        engine.dir.join("engine/data"),
        engine.binary(),
    ];
    for path in protected {
        berth.declare("one", json!({"mounts": [mount(&path, "/mnt/x", true)]}));
        assert_contains!(berth.refusal("one"), "UnsafeMount", "would expose");
    }
}

fn the_folder_of_all_homes_is_refused_wherever_it_is(engine: &Engine) {
    let mut berth = Berth::new(engine);
    let (parent, link) = (berth.shared("disk"), berth.shared("").join("link"));
    let homes = parent.join("homes");
    berth.env.push(("BERTH_HOMES_DIR", homes.clone().into()));
    let berth = berth.started();
    berth.declare("two", json!({}));
    for name in ["one", "two"] {
        berth.sh(name, "mkdir ~/inner").ok();
    }
    symlink(&homes, &link).unwrap();
    let inner = ["two", "two/home", "two/home/inner", "one/home"].map(|path| homes.join(path));
    for path in [parent, homes, link].into_iter().chain(inner) {
        berth.declare("one", json!({"mounts": [mount(&path, "/mnt/x", true)]}));
        assert_contains!(berth.refusal("one"), "UnsafeMount", "would expose", "HOME");
        berth.declare("one", json!({"workspace": path}));
        assert_contains!(berth.refusal("one"), "UnsafeMount", "would expose", "HOME");
    }
}

fn a_workspace_may_lie_in_a_shared_folder(engine: &Engine) {
    let berth = Berth::start(engine);
    let folder = berth.shared("project");
    berth.runtime(json!({"sharedFolders": ["~/shared"]}));
    berth.declare("one", json!({"workspace": "~/shared/project"}));
    assert_eq!(
        berth.sh("one", "touch made; pwd").ok(),
        folder.to_str().unwrap()
    );
    assert!(folder.join("made").exists());
}
