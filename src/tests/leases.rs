//! Leases that a connector takes itself.

use super::*;

/// Takes a lease, and gives its path.
fn take(daemon: &Daemon, conversation: &str, more: Value) -> String {
    let spec = merged(
        json!({"conversation": conversation, "holder": "test", "ttl": "10m"}),
        more,
    );
    let lease = daemon.post("leases", json!({"spec": spec}));
    format!("leases/{}", text(&lease["metadata"]["name"]))
}

#[test]
fn a_waiting_caller_sees_its_place_and_can_cancel() {
    let mut daemon = Daemon::start();
    daemon.runtime(json!({"maxRunning": 1}));
    let held = take(&daemon, "one", json!({}));
    daemon.wait_for(&held, "Held");
    let [second, third, last] = ["two", "three", "one-more"].map(|name| {
        daemon.declare(name, json!({}));
        take(&daemon, name, json!({}))
    });
    eventually("it has its place", || {
        daemon.status(&third)["queuePosition"] == 2
    });
    daemon.ok("DELETE", &second, None);
    eventually("it moves up", || {
        daemon.status(&third)["queuePosition"] == 1
    });

    daemon.restart();
    assert_eq!(
        daemon.send("GET", &second, None).0,
        404,
        "a release is durable"
    );
    eventually("the queue has kept its order", || {
        daemon.status(&last)["queuePosition"] == 2
    });
    daemon.ok("DELETE", &held, None);
    daemon.wait_for(&third, "Held");
    assert!(
        daemon
            .engine
            .containers()
            .iter()
            .all(|it| *it.conversation != *"two")
    );
}

#[test]
fn an_expired_lease_lets_its_container_stop_and_cannot_be_renewed() {
    let daemon = Daemon::start();
    daemon.declare("one", json!({"idleTimeout": "100ms"}));
    let held = take(&daemon, "one", json!({}));
    daemon.wait_for(&held, "Held");
    let short = take(&daemon, "one", json!({"ttl": "1s"}));
    daemon.wait_for(&short, "Expired");
    assert_eq!(
        daemon.refusal("POST", &format!("{short}/renew"), json!({})),
        "404 NotFound"
    );
    assert_eq!(
        daemon.running("one").len(),
        1,
        "the other lease still holds it"
    );
    daemon.ok("DELETE", &held, None);
    daemon.wait_for("conversations/one", "Stopped");
}

#[test]
fn a_warm_lease_follows_a_new_image_and_a_pinning_one_keeps_its_container() {
    let daemon = Daemon::start();
    daemon.declare("two", json!({}));
    let warm = take(&daemon, "one", json!({}));
    let pinning = take(&daemon, "two", json!({"purpose": "Background"}));
    daemon.wait_for(&warm, "Held");
    daemon.wait_for(&pinning, "Held");
    let [old, pinned] = ["one", "two"].map(|name| daemon.running(name).remove(0));

    daemon.engine.tag(&IMAGE.parse().unwrap(), "sha256:2");
    eventually("the warm lease has a new container", || {
        let running = daemon.running("one");
        running.len() == 1 && running[0] != old
    });
    daemon.sh("two", "true");
    assert!(daemon.running("two").contains(&pinned));
    daemon.ok("DELETE", &pinning, None);
    eventually("the pinned one is removed", || {
        daemon
            .engine
            .containers()
            .iter()
            .all(|it| it.name != pinned)
    });
}
