//! Leases that a connector takes itself.

use crate::support::*;

on_every_engine!(
    a_lease_wakes_and_keeps_a_container_until_it_expires,
    warm_leases_on_every_slot_follow_a_new_image,
    a_pinning_lease_keeps_its_container_through_a_recreation,
);

/// Takes a lease, and gives its path.
fn take(berth: &Berth, conversation: &str, more: Value) -> String {
    let spec = merged(
        json!({"conversation": conversation, "holder": "test", "ttl": "10m"}),
        more,
    );
    format!(
        "leases/{}",
        text(&berth.api().post("leases", json!({"spec": spec}))["metadata"]["name"])
    )
}

fn a_lease_wakes_and_keeps_a_container_until_it_expires(engine: &Engine) {
    let mut berth = Berth::start(engine);
    berth.declare("one", json!({"idleTimeout": "100ms"}));
    let lease = take(&berth, "one", json!({"purpose": "MemoryReview"}));
    berth.wait_for(&lease, "Held");
    let (container, expiry) = (
        berth.container("one"),
        text(&berth.status(&lease)["expiresAt"]),
    );
    assert!(
        text(&berth.api().post(&format!("{lease}/renew"), json!({}))["status"]["expiresAt"])
            > expiry
    );

    berth.restart();
    sleep(1.0);
    assert_eq!(
        (berth.status(&lease)["phase"].take(), berth.container("one")),
        (json!("Held"), container)
    );
    berth
        .cli(&format!("delete lease {}", &lease["leases/".len()..]))
        .ok();

    // Only now does anything depend on time, and a slow host only makes it take longer.
    let lease = take(&berth, "one", json!({"ttl": "1s"}));
    berth.wait_for(&lease, "Expired");
    berth.wait_for("one", "Stopped");
    assert_eq!(
        berth
            .api()
            .refusal("POST", &format!("{lease}/renew"), json!({})),
        "404 NotFound"
    );
}

fn warm_leases_on_every_slot_follow_a_new_image(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.pull_image("berth-test/leased", "1");
    berth.runtime(json!({"maxRunning": 2, "defaults": {"image": "berth-test/leased"}}));
    berth.declare("two", json!({}));
    let leases = ["one", "two"].map(|name| take(&berth, name, json!({})));
    for lease in &leases {
        berth.wait_for(lease, "Held");
    }
    berth.pull_image("berth-test/leased", "2");
    let turns = ["one", "two"].map(|name| {
        Job::spawn(&mut berth.sh(&format!("{name} --wait-timeout 30s"), "cat /version"))
    });
    assert_eq!(turns.map(|mut turn| turn.ok()), ["2", "2"]);
    assert_eq!(
        leases.map(|lease| berth.status(&lease)["phase"].take()),
        ["Held", "Held"]
    );
}

fn a_pinning_lease_keeps_its_container_through_a_recreation(engine: &Engine) {
    let berth = Berth::start(engine);
    let lease = take(&berth, "one", json!({"purpose": "Background"}));
    berth.wait_for(&lease, "Held");
    let pinned = berth.container("one");
    berth.declare("one", json!({"limits": {"pids": 2000}}));
    berth.sh("one", "true").ok();
    assert!(berth.containers("one", "running").contains(&pinned));
    berth
        .cli(&format!("delete lease {}", &lease["leases/".len()..]))
        .ok();
    eventually("it is removed", || {
        !berth.containers("one", "").contains(&pinned)
    });
}
