//! Spec changes and deletion: containers are replaced, work finishes, and storage stays.

use crate::support::*;

on_every_engine!(
    an_idle_container_is_replaced_at_once_and_keeps_its_home,
    only_what_shapes_a_container_recreates_it,
    a_busy_container_drains_beside_its_replacement,
    a_moved_tag_recreates_running_and_stopped_containers,
    a_missing_image_refuses_new_work_and_removes_nothing,
    deletion_drains_and_keeps_storage,
    a_vanished_home_is_never_replaced,
    diff_says_what_the_planner_would_do,
);

fn an_idle_container_is_replaced_at_once_and_keeps_its_home(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "echo kept > ~/note").ok();
    let old = berth.container("one");
    berth.declare("one", json!({"limits": {"pids": 2000}}));
    eventually("it is replaced", || {
        berth.containers("one", "").len() == 1
            && berth
                .containers("one", "running")
                .iter()
                .any(|new| *new != old)
    });
    assert_eq!(berth.sh("one", "touch ~/new; cat ~/note").ok(), "kept");
    assert_contains!(berth.events(), "differs from the spec in limits.pids");
}

fn only_what_shapes_a_container_recreates_it(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "true").ok();
    let container = berth.container("one");
    for image in ["berth-test/busybox", "localhost/berth-test/busybox:latest"] {
        berth.declare("one", json!({"image": image, "idleTimeout": "1h", "limits": {"pids": "1024"}, "network": {"allow": ["example.com"]}}));
        berth.sh("one", "true").ok();
        assert_eq!(berth.containers("one", ""), [&*container]);
    }
}

fn a_busy_container_drains_beside_its_replacement(engine: &Engine) {
    let berth = Berth::start(engine);
    let job = Job::start(
        &berth,
        "one",
        "ls /mnt 2>/dev/null; echo $http_proxy; cat ~/note note",
    );
    let old = berth.container("one");
    let (mounts, listed) = match engine.is_cluster() {
        true => (json!([]), ""),
        false => (
            json!([{"source": berth.shared("new"), "target": "/mnt/new"}]),
            "new",
        ),
    };
    berth.declare(
        "one",
        json!({"mounts": mounts, "network": {"mode": "None"}}),
    );
    assert_eq!(
        berth
            .sh(
                "one",
                "echo shared | tee note > ~/note; ls /mnt 2>/dev/null; echo $http_proxy"
            )
            .ok(),
        listed
    );
    assert_eq!(berth.status("one")["containers"][0]["state"], "Draining");
    assert_contains!(berth.condition("one", "UpToDate"), "False", "network.mode");
    assert_eq!(job.finish(), "http://127.0.0.1:3128\nshared\nshared");
    eventually("the old one is removed", || {
        !berth.containers("one", "").contains(&old)
    });
}

fn a_moved_tag_recreates_running_and_stopped_containers(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.pull_image("berth-test/moved", "1");
    berth.declare("one", json!({"image": "berth-test/moved"}));
    assert_eq!(berth.sh("one", "touch ~/kept; cat /version").ok(), "1");
    for (version, stopped) in [("2", false), ("3", true)] {
        if stopped {
            berth.cli("stop one").ok();
        }
        berth.pull_image("berth-test/moved", version);
        assert_eq!(
            berth
                .sh("one", "ls ~/kept >/dev/null && touch ~/new && cat /version")
                .ok(),
            version
        );
    }
}

fn a_missing_image_refuses_new_work_and_removes_nothing(engine: &Engine) {
    let berth = Berth::start(engine);
    let job = Job::start(&berth, "one", "echo finished");
    let container = berth.container("one");
    berth.declare("one", json!({"image": "berth-test/late"}));
    assert_contains!(
        berth.refusal("one"),
        "ImageMissing",
        "berth-test/late",
        "pull"
    );
    assert_contains!(
        berth.cli("describe conversation one").ok(),
        "Blocked",
        "ImageMissing",
        "pull"
    );
    if !engine.is_cluster() {
        let status = berth.cli("image status").outcome();
        assert!(
            status.code == 1 && status.stdout.contains("berth-test/late:latest is missing"),
            "{status:?}"
        );
    }
    assert_eq!(job.finish(), "finished");
    sleep(0.5);
    assert_eq!(berth.containers("one", "running"), [container]);

    berth.pull_image("berth-test/late", "here");
    assert_eq!(berth.sh("one", "cat /version").ok(), "here");
}

fn deletion_drains_and_keeps_storage(engine: &Engine) {
    let berth = Berth::start(engine);
    let job = Job::start(&berth, "one", "echo kept | tee ~/note note");
    berth.cli("delete conversation one").ok();
    assert_contains!(berth.refusal("one"), "not found");
    assert_eq!(job.finish(), "kept");
    eventually("its containers are removed", || {
        berth.all_containers().is_empty()
    });

    let stranger = berth.feed(
        "apply -f -",
        &[record(
            "Conversation",
            "one",
            json!({"platform": "slack", "id": "other"}),
        )],
    );
    assert_contains!(stranger.stderr, "berth storage purge one");
    berth.declare("one", json!({}));
    assert_eq!(berth.sh("one", "cat ~/note note").ok(), "kept\nkept");
}

fn a_vanished_home_is_never_replaced(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "true").ok();
    berth.cli("stop one").ok();
    let home = berth.homes().remove(0);
    if engine.is_cluster() {
        engine.cli(&format!("delete pvc {home}")).ok();
    } else {
        fs::remove_dir_all(&home).unwrap();
    }
    assert_contains!(
        berth.refusal("one"),
        "HomeMissing",
        "berth storage purge one"
    );
    assert_eq!(berth.homes(), [""; 0]);

    if engine.is_cluster() {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        engine.api().post(
            "persistentvolumeclaims",
            json!({"metadata": {"name": home}, "spec": spec}),
        );
        eventually("the stranger is refused", || {
            berth.refusal("one").contains("did not make")
        });
    } else {
        std::os::unix::fs::symlink(berth.shared("elsewhere"), &home).unwrap();
        eventually("the link is refused", || {
            berth.refusal("one").contains("no longer a folder")
        });
    }
}

fn diff_says_what_the_planner_would_do(engine: &Engine) {
    let berth = Berth::start(engine);
    for name in ["two", "unused"] {
        berth.declare(name, json!({}));
    }
    berth.cli("wake two").ok();
    let job = Job::start(&berth, "one", "true");
    let before = berth.all_containers().len();
    let diff = berth.feed(
        "diff -f -",
        &[berth.runtime_record(json!({"defaults": {"limits": {"pids": "unlimited"}}}))],
    );
    assert_eq!(diff.code, 1);
    assert_contains!(
        diff.stdout,
        "defaults.limits.pids (unset) -> unlimited",
        "recreates 2 containers, 1 after draining",
        "widens access: lifts limits.pids"
    );
    assert_eq!(
        (
            berth
                .feed("diff -f -", &[berth.runtime_record(json!({}))])
                .code,
            berth.all_containers().len()
        ),
        (0, before)
    );
    job.finish();
}
