//! Spec changes and deletion: containers are replaced, work finishes, and storage stays.

use crate::support::*;

on_both_engines!(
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
    berth.declare("one", json!({"limits": {"pids": 500}}));
    eventually("it is replaced", || {
        berth.containers("one", "").len() == 1
            && berth.containers("one", "running").iter().any(|new| *new != old)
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
    let job = Job::start(&berth, "one", "ls /mnt 2>/dev/null; cat ~/note");
    let old = berth.container("one");
    berth.declare("one", json!({"mounts": [{"source": berth.shared("new"), "target": "/mnt/new"}]}));
    assert_eq!(berth.sh("one", "echo shared > ~/note; ls /mnt").ok(), "new");
    assert_eq!(berth.status("one")["containers"][0]["state"], "Draining");
    assert_contains!(berth.condition("one", "UpToDate"), "False", "mounts");
    assert_eq!(job.finish(), "shared");
    eventually("the old one is removed", || !berth.containers("one", "").contains(&old));
}

fn a_moved_tag_recreates_running_and_stopped_containers(engine: &Engine) {
    let berth = Berth::start(engine);
    engine.make_image("berth-test/moved", "1");
    berth.declare("one", json!({"image": "berth-test/moved"}));
    assert_eq!(berth.sh("one", "touch ~/kept; cat /version").ok(), "1");
    for (version, stopped) in [("2", false), ("3", true)] {
        if stopped {
            berth.cli("stop one").ok();
        }
        engine.make_image("berth-test/moved", version);
        sleep(1.0);
        assert_eq!(berth.sh("one", "ls ~/kept >/dev/null && touch ~/new && cat /version").ok(), version);
    }
}

fn a_missing_image_refuses_new_work_and_removes_nothing(engine: &Engine) {
    let berth = Berth::start(engine);
    let job = Job::start(&berth, "one", "echo finished");
    let container = berth.container("one");
    berth.declare("one", json!({"image": "berth-test/late"}));
    assert_contains!(berth.refusal("one"), "ImageMissing", "berth-test/late", "pull");
    assert_contains!(berth.cli("describe conversation one").ok(), "Blocked", "ImageMissing", "pull");
    assert_eq!(job.finish(), "finished");
    sleep(0.5);
    assert_eq!(berth.containers("one", "running"), [container]);

    engine.make_image("berth-test/late", "here");
    assert_eq!(berth.sh("one", "cat /version").ok(), "here");
}

fn deletion_drains_and_keeps_storage(engine: &Engine) {
    let berth = Berth::start(engine);
    let job = Job::start(&berth, "one", "echo kept | tee ~/note note");
    berth.cli("delete conversation one").ok();
    assert_contains!(berth.refusal("one"), "not found");
    assert_eq!(job.finish(), "kept");
    eventually("its containers are removed", || berth.all_containers().is_empty());

    let stranger = berth
        .feed("apply -f -", &[record("Conversation", "one", json!({"platform": "slack", "id": "other"}))]);
    assert_contains!(stranger.stderr, "berth storage purge one");
    berth.declare("one", json!({}));
    assert_eq!(berth.sh("one", "cat ~/note note").ok(), "kept\nkept");
}

fn a_vanished_home_is_never_replaced(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "true").ok();
    berth.cli("stop one").ok();
    let volume = berth.volumes().remove(0);
    engine.cli(&format!("rm {}", berth.containers("one", "")[0])).ok();
    engine.cli(&format!("volume rm --force {volume}")).ok();
    assert_contains!(berth.refusal("one"), "HomeMissing", "berth storage purge one");
    assert_eq!(berth.volumes(), [""; 0]);

    engine.cli(&format!("volume create {volume}")).ok();
    assert_contains!(berth.refusal("one"), "HomeMissing");
}

fn diff_says_what_the_planner_would_do(engine: &Engine) {
    let berth = Berth::start(engine);
    ["two", "unused"].iter().for_each(|name| berth.declare(name, json!({})));
    berth.cli("wake two").ok();
    let job = Job::start(&berth, "one", "true");
    let before = berth.all_containers().len();
    let diff = berth
        .feed("diff -f -", &[berth.runtime_record(json!({"defaults": {"limits": {"pids": "unlimited"}}}))]);
    assert_eq!(diff.code, 1);
    assert_contains!(
        diff.stdout,
        "defaults.limits.pids (unset) -> unlimited",
        "recreates 2 containers, 1 after draining",
        "widens access: lifts limits.pids"
    );
    assert_eq!(
        (berth.feed("diff -f -", &[berth.runtime_record(json!({}))]).code, berth.all_containers().len()),
        (0, before)
    );
    job.finish();
}
