//! Engines that are absent, slow, silent or wrong. A relay in front of the real one plays the fault.

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::{
    relay::{Fault, Relay},
    *,
};

on_both_engines!(
    an_engine_that_appears_later_is_picked_up,
    a_failing_engine_refuses_work_and_loses_nothing,
    a_failed_listing_removes_nothing,
    an_unknown_state_affects_no_other_container,
    lost_events_only_delay_healing,
    an_event_stream_that_keeps_closing_is_retried_slowly,
    a_create_that_outlasts_its_timeout_is_adopted,
    a_container_stuck_in_stopping_is_recovered,
    a_warm_turn_makes_no_call_to_the_container,
    containers_left_on_the_old_engine_are_still_looked_after,
);

fn behind_relay<'a>(engine: &'a Engine, arguments: &str) -> (Berth<'a>, Relay) {
    let mut berth = Berth::new(engine).with(arguments);
    let relay = Relay::before(&mut berth).open();
    (berth.started(), relay)
}

fn on(part: &'static str, fault: fn() -> Fault) -> impl Fn(&str) -> Fault {
    move |request| {
        if request.contains(part) {
            fault()
        } else {
            Fault::None
        }
    }
}

fn an_engine_that_appears_later_is_picked_up(engine: &Engine) {
    let mut berth = Berth::new(engine);
    let relay = Relay::before(&mut berth);
    let berth = berth.started();
    assert_contains!(berth.refusal("one"), "EngineUnavailable", "relay.sock");
    assert_contains!(
        berth.cli("get conversations").ok(),
        "Blocked",
        "EngineUnavailable"
    );
    let relay = relay.open();
    berth.sh("one", "true").ok();
    let version = text(&engine.api().get("/version")["ApiVersion"]);
    assert!(
        relay.count(&format!("POST /v{version}/containers/create")) > 0,
        "the API version is negotiated"
    );
    assert_eq!(
        berth.status("runtimes/default")["engine"]["rootless"],
        engine.is_rootless()
    );
}

fn a_failing_engine_refuses_work_and_loses_nothing(engine: &Engine) {
    let (berth, relay) = behind_relay(engine, "--resync 1s");
    let job = Job::start(&berth, "one", "echo finished");
    let container = berth.container("one");
    relay.rule(|_| Fault::Status(500));
    berth.wait_for("one", "Blocked");
    assert_contains!(berth.refusal("one"), "EngineUnavailable");
    assert_eq!(
        berth.status("one")["containers"][0]["state"],
        "Running",
        "unreachable is not gone"
    );
    assert_eq!(job.finish(), "finished");
    relay.rule(|_| Fault::None);
    berth.sh("one", "true").ok();
    assert_eq!(berth.containers("one", ""), [container]);
}

fn set_state_of_one(listing: &mut Value, state: &str) {
    let of_one = listing
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter(|it| it["Labels"]["berth.conversation"] == "one");
    for container in of_one {
        container["State"] = json!(state);
    }
}

fn a_failed_listing_removes_nothing(engine: &Engine) {
    let (berth, relay) = behind_relay(engine, "--resync 1s");
    berth.sh("one", "true").ok();
    berth.cli("stop one").ok();
    relay.rule(on("GET /containers/json", || Fault::Status(500)));
    eventually("it is noticed", || {
        berth.status("one")["phase"] == "Blocked" || berth.all_containers().is_empty()
    });
    assert_eq!(berth.all_containers().len(), 1);
}

fn an_unknown_state_affects_no_other_container(engine: &Engine) {
    let (berth, relay) = behind_relay(engine, "--resync 1s");
    berth.declare("two", json!({"idleTimeout": "500ms"}));
    berth.sh("one", "true").ok();
    berth.cli("stop one").ok();
    let container = berth.containers("one", "");
    relay.rule(on("GET /containers/json", || {
        Fault::Rewrite(|listing| set_state_of_one(listing, "hibernating"))
    }));
    eventually("the state is seen", || {
        berth.status("one")["containers"][0]["state"] == "Unknown"
    });
    berth.sh("two", "true").ok();
    berth.wait_for("two", "Stopped");
    berth.refusal("one --wait-timeout 1s");
    assert_eq!(berth.containers("one", ""), container);
}

fn lost_events_only_delay_healing(engine: &Engine) {
    let mut berth = Berth::new(engine).with("--resync 2s");
    Relay::before(&mut berth)
        .open()
        .rule(on("/events", || Fault::Silence));
    let berth = berth.started();
    engine.make_image("berth-test/unannounced", "1");
    berth.declare("one", json!({"image": "berth-test/unannounced"}));
    berth.sh("one", "true").ok();
    engine.make_image("berth-test/unannounced", "2");
    sleep(1.0);
    assert_eq!(berth.sh("one", "cat /version").ok(), "2");

    berth.cli("stop one").ok();
    for id in &berth.containers("one", "") {
        engine.cli(&format!("rm {id}")).outcome();
    }
    eventually("a resync finds it gone", || {
        berth.status("one")["containers"] == json!([])
    });
}

fn an_event_stream_that_keeps_closing_is_retried_slowly(engine: &Engine) {
    let mut berth = Berth::new(engine);
    let relay = Relay::before(&mut berth).open();
    relay.rule(on("/events", || Fault::Status(200)));
    let berth = berth.started();
    berth.sh("one", "true").ok();
    // Each try makes the daemon list the containers. A slow host makes fewer of both, never more.
    let began = std::time::Instant::now();
    let counts = || ["/events", "/containers/json"].map(|path| relay.count(path));
    let [tries_before, listings_before] = counts();
    sleep(4.0);
    let [tries, listings] = counts();
    let seconds = began.elapsed().as_secs() as usize;
    assert!(tries - tries_before <= seconds);
    assert!(
        listings - listings_before <= 2 * seconds + 2,
        "the daemon is all but idle"
    );
}

fn a_create_that_outlasts_its_timeout_is_adopted(engine: &Engine) {
    let (berth, relay) = behind_relay(engine, "--engine-timeout 5s");
    eventually("the image is prepared", || {
        berth.condition("one", "ImageReady")["status"] == "True"
    });
    relay.rule(on("/containers/create", || Fault::Delay(6.0)));
    assert_contains!(berth.refusal("one"), "EngineUnavailable");
    relay.rule(|_| Fault::None);
    eventually("the create goes through", || {
        berth.containers("one", "").len() == 1
    });
    let late = berth.containers("one", "");
    berth.once_served("one", "touch ~/writable");
    assert_eq!(berth.containers("one", ""), late);
}

fn a_container_stuck_in_stopping_is_recovered(engine: &Engine) {
    let (berth, relay) = behind_relay(engine, "--resync 1s --grace 5s");
    berth.sh("one", "echo kept > ~/note").ok();
    berth.cli("stop one").ok();
    let stuck = berth.containers("one", "").remove(0);
    relay.rule(move |request| match request {
        "GET /containers/json" => Fault::Rewrite(|listing| set_state_of_one(listing, "stopping")),
        _ if request == format!("GET /containers/{stuck}/json") => {
            Fault::Rewrite(|inspected| inspected["State"]["Status"] = json!("stopping"))
        }
        _ => Fault::None,
    });
    eventually("it is removed", || berth.containers("one", "").is_empty());
    relay.rule(|_| Fault::None);
    assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
}

fn a_warm_turn_makes_no_call_to_the_container(engine: &Engine) {
    let (berth, relay) = behind_relay(engine, "--resync 1h");
    berth.sh("one", "true").ok();
    let before = relay.count("POST");
    for _ in 0..5 {
        berth.sh("one", "true").ok();
    }
    assert_eq!(relay.count("POST"), before);
}

fn containers_left_on_the_old_engine_are_still_looked_after(engine: &Engine) {
    let mut berth = Berth::new(engine);
    berth.env.push((
        "DOCKER_HOST",
        format!("unix://{}", berth.path("relay.sock").display()).into(),
    ));
    let mut berth = berth.started();
    berth.declare("two", json!({}));
    let other_job = Job::start(&berth, "two", "true");
    let job = Job::start(&berth, "one", "echo finished");
    berth.runtime(json!({"engine": if engine.is_podman { "docker" } else { "podman" }}));
    Relay::to(engine.other(), &mut berth).open();
    berth.restart();
    eventually("both count", || berth.api().get("health")["running"] == 2);
    other_job.finish();
    eventually("it has stopped as outdated", || {
        berth.containers("two", "running").is_empty()
    });
    berth.declare("one", json!({"idleTimeout": "100ms"}));
    assert_contains!(berth.cli("stop one").fails(1), "has work");
    assert_eq!(job.finish(), "finished");
    eventually("it has stopped when idle", || {
        berth.containers("one", "running").is_empty()
    });
}

#[test]
fn rootless_docker_is_refused_by_name() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker));
    Relay::before(&mut berth).open().rule(on("/info", || {
        Fault::Rewrite(|info| info["SecurityOptions"] = json!(["name=rootless"]))
    }));
    assert_contains!(berth.started().refusal("one"), "rootless Docker");
}

#[test]
fn with_no_engine_installed_the_remedy_is_to_install_one() {
    let mut berth = Berth::new(Engine::shared(Kind::Podman));
    berth.env = vec![("PATH", "/nonexistent".into())];
    let berth = berth.started();
    berth.runtime(json!({"engine": "podman"}));
    assert_contains!(berth.refusal("one"), "EngineUnavailable", "Install Podman");
}

#[test]
fn berth_starts_and_minds_podmans_service() {
    let mut berth = Berth::new(Engine::shared(Kind::Podman));
    berth.env.clear();
    let mut berth = berth.started();
    let job = Job::start(&berth, "one", "echo finished");
    let socket = berth.state.join("podman.sock");
    let service = || {
        let connected = std::os::unix::net::UnixStream::connect(&socket).ok()?;
        Some(
            rustix::net::sockopt::socket_peercred(connected)
                .unwrap()
                .pid,
        )
    };
    let first = service().unwrap();
    rustix::process::kill_process(first, rustix::process::Signal::KILL).unwrap();
    eventually("another service is started", || {
        service().is_some_and(|pid| pid != first)
    });
    berth.once_served("one", "true");

    berth.crash();
    eventually("the service ends with the daemon", || service().is_none());
    berth.serve();
    assert_eq!(job.finish(), "finished");
}

#[test]
fn work_goes_on_after_the_engine_restarts() {
    for kind in [Kind::Docker, Kind::Podman] {
        let engine = Engine::start(kind);
        let berth = Berth::start(&engine);
        berth.sh("one", "echo kept > ~/note").ok();
        engine.restart();
        assert_eq!(berth.once_served("one", "cat ~/note"), "kept");
    }
}

#[test]
fn a_start_that_the_engine_slept_through_blocks_nothing_afterwards() {
    for kind in [Kind::Docker, Kind::Podman] {
        let engine = Engine::start(kind);
        let (berth, relay) = behind_relay(&engine, "--engine-timeout 5s --resync 1h");
        berth.once_served("one", "true");
        berth.cli("stop one").ok();
        let pid = fs::read_to_string(engine.dir.join("engine/pid"))
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        let group = Pid::from_raw(pid).unwrap();
        relay.rule(move |request| {
            if request.ends_with("/start") {
                kill_process_group(group, Signal::STOP).unwrap();
            }
            Fault::None
        });
        let refused = berth.sh("one", "true").outcome();
        relay.rule(|_| Fault::None);
        kill_process_group(group, Signal::CONT).unwrap();
        assert_contains!(refused.stderr, "EngineUnavailable");

        eventually("it is no longer Blocked, with no work to try it", || {
            let status = berth.status("one");

            status["phase"] == "Stopped" && status["containers"][0]["state"] == "Stopped"
        });
        berth.once_served("one", "true");
    }
}
