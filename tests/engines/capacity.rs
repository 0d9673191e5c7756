//! Idle stops, eviction, the queue and the two caps.

use std::collections::HashSet;

use crate::support::*;

on_every_engine!(
    a_declared_conversation_costs_the_engine_nothing_until_it_is_used,
    an_idle_container_stops_although_status_is_polled,
    a_silent_job_outlasts_its_idle_timeout_and_others_wait,
    the_least_recently_used_idle_container_is_evicted,
    a_crowd_is_served_in_order_within_the_cap,
    runs_wait_for_a_permit_and_people_go_first,
    the_three_states,
    lowering_the_cap_spares_busy_containers,
    stop_spares_work_unless_forced,
);

fn queued(berth: &Berth) -> u64 {
    berth.status("runtimes/default")["queued"].as_u64().unwrap()
}

fn a_declared_conversation_costs_the_engine_nothing_until_it_is_used(engine: &Engine) {
    let berth = Berth::start(engine);
    eventually("the image has been looked at", || {
        berth.condition("one", "ImageReady")["status"] == "True"
    });
    assert_eq!((berth.all_containers(), berth.homes()), (vec![], vec![]));
    berth.cli("wake one").ok();
    berth.cli("wait conversation one --for Idle").ok();
    assert_eq!((berth.all_containers().len(), berth.homes().len()), (1, 1));
    assert_contains!(
        berth
            .cli("wait conversation one --for Stopped --timeout 100ms")
            .fails(1),
        "still Idle"
    );
}

fn an_idle_container_stops_although_status_is_polled(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare("one", json!({"idleTimeout": "1s"}));
    berth.sh("one", "echo kept > ~/note").ok();
    let container = berth.containers("one", "");
    berth.wait_for("one", "Stopped");
    berth.wait_until_down("one");
    assert_contains!(berth.cli("events one").ok(), "IdleStopped", "idle deadline");
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
    assert!(
        engine.is_cluster() || berth.containers("one", "") == container,
        "it is woken, not recreated"
    );
}

fn a_silent_job_outlasts_its_idle_timeout_and_others_wait(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"maxRunning": 1, "defaults": {"idleTimeout": "500ms"}}));
    berth.declare("two", json!({}));
    let job = Job::start(&berth, "one", "echo finished");
    let mut other = Job::spawn(&mut berth.sh("two", "echo served"));
    berth.wait_for("two", "Waiting");
    assert_contains!(
        berth.refusal("two --wait-timeout 1500ms"),
        "NoCapacity",
        "maxRunning"
    );
    assert_eq!(berth.status("two")["leases"][0]["queuePosition"], 1);
    assert_eq!(job.finish(), "finished");
    assert_eq!(other.ok(), "served");
}

fn the_least_recently_used_idle_container_is_evicted(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"maxRunning": 2}));
    for name in ["two", "three"] {
        berth.declare(name, json!({}));
    }
    let up = || ["one", "two", "three"].map(|name| berth.status(name)["phase"] == "Idle");
    for name in ["one", "two", "one", "three"] {
        berth.sh(name, "true").ok();
    }
    assert_eq!(up(), [true, false, true]);
    assert_contains!(
        berth.events(),
        "conversation/two Evicted",
        "three needs a slot"
    );

    berth.sh("one", "sleep 900 >/dev/null 2>&1 &").ok();
    eventually("the leftover is counted", || {
        berth.status("one")["containers"][0]["leftoverProcesses"] == 1
    });
    for name in ["three", "two"] {
        berth.sh(name, "true").ok();
    }
    assert_eq!(up(), [true, true, false], "one with leftovers goes last");
}

fn a_crowd_is_served_in_order_within_the_cap(engine: &Engine) {
    let berth = Berth::start(engine);
    let names: Vec<String> = (0..if engine.is_cluster() { 12 } else { 50 })
        .map(|index| format!("c{index}"))
        .collect();
    berth.runtime(json!({"maxRunning": 3}));
    berth.apply(
        &names
            .iter()
            .map(|name| record("Conversation", name, json!({"platform": "slack"})))
            .collect::<Vec<_>>(),
    );
    let start = |name| {
        text(
            &berth.api().post(
                &format!("conversations/{name}/runs"),
                json!({"command": ["true"]}),
            )["metadata"]["name"],
        )
    };
    let mut events = engine.ups_and_downs(&berth.install);
    for run in names.iter().map(start).collect::<Vec<_>>() {
        let status = berth.api().get(&format!("runs/{run}/wait"))["status"].take();
        assert_eq!(status["exitCode"], 0, "{status}");
    }

    let (mut up, mut starts) = (HashSet::new(), 0);
    while starts < names.len() {
        match events.next().unwrap() {
            (id, true) => starts += usize::from(up.insert(id)),
            (id, false) => drop(up.remove(&id)),
        }
        assert!(up.len() <= 3, "the engine had {} running", up.len());
    }
    // Three start at once, and may overtake each other; nobody overtakes more than that.
    let events = berth.events();
    let started = events.lines().filter_map(|line| {
        line.strip_prefix("conversation/c")?
            .split_once(" Started")?
            .0
            .parse::<usize>()
            .ok()
    });
    for (place, index) in started.enumerate() {
        assert!(index < place + 3, "c{index} started in place {place}");
    }
}

fn runs_wait_for_a_permit_and_people_go_first(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"maxConcurrentRuns": 1}));
    berth.declare("two", json!({}));
    let job = Job::start(&berth, "one", "true");
    let runs = [
        ("one --background", "echo background >> order"),
        ("one", "echo person >> order"),
        ("two", "true"),
    ]
    .map(|(how, script)| berth.detach(how, script));
    assert_eq!(queued(&berth), 3);
    assert_eq!(
        berth.containers("two", ""),
        [""; 0],
        "work that waits for a permit holds no slot"
    );
    job.finish();
    for run in &runs {
        berth.cli(&format!("attach {run}")).ok();
    }
    assert_eq!(berth.sh("one", "cat order").ok(), "person\nbackground");
}

fn the_three_states(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.runtime(json!({"maxRunning": 1}));
    berth.declare("two", json!({}));
    berth.declare("one", json!({"state": "Running", "idleTimeout": "100ms"}));
    berth.wait_for("one", "Idle");
    assert_contains!(berth.refusal("two --wait-timeout 500ms"), "NoCapacity");

    let job = Job::start(&berth, "one", "echo finished");
    berth.declare("one", json!({"state": "Stopped"}));
    assert_contains!(berth.refusal("one"), "Stopped", "OnDemand");
    assert_eq!(job.finish(), "finished");
    berth.wait_for("one", "Stopped");
    berth.sh("two", "true").ok();
}

fn lowering_the_cap_spares_busy_containers(engine: &Engine) {
    let berth = Berth::start(engine);
    for name in ["two", "three"] {
        berth.declare(name, json!({}));
    }
    let jobs = ["one", "two"].map(|name| Job::start(&berth, name, "echo finished"));
    berth.cli("wake three").ok();
    berth.runtime(json!({"maxRunning": 1}));
    berth.wait_for("three", "Stopped");
    assert_eq!(jobs.map(Job::finish), ["finished"; 2]);
    eventually("one container is left", || {
        berth.status("runtimes/default")["running"] == 1
    });
}

fn stop_spares_work_unless_forced(engine: &Engine) {
    let berth = Berth::start(engine);
    let mut job = Job::start(&berth, "one", "true");
    assert_contains!(berth.cli("stop one").fails(1), "has work", "--force");
    berth.cli("stop one --force").ok();
    job.fails(143);
    berth.wait_until_down("one");
}
