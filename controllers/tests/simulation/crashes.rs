//! Crashes the daemon after the Nth call, drops the Nth event, or makes the Nth listing stale, for every N.
//! The end must be that of a run with no fault.

use std::time::Duration;

use berth_controllers::*;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{host::*, simulate, specs::name};

/// Which containers are left, in which state, and how many were created and removed on the way.
type End = (Vec<(String, EngineState)>, (usize, usize));

/// Starts a run. Like any client, it asks again if the daemon went away before it was admitted.
async fn run(machine: &Machine, conversation: &str, seconds: u64) {
    let request = Request::new(
        format!("run-{}", machine.host().log.len()),
        &name(conversation),
        Hold::Run,
    );
    for _attempt in 0..2 {
        machine.request(request.clone(), Duration::from_secs(seconds));
        sleep(Duration::from_secs(3)).await;
        if machine.host().work.contains_key(&request.name) {
            return;
        }
    }
    machine
        .host()
        .require(false, format_args!("{} is not served", request.name));
}

fn survives_every_fault(cap: usize, story: impl AsyncFn(&Machine), left: &[(&str, EngineState)]) {
    let play = |fault, occasion| -> (End, usize) {
        simulate(async {
            let machine = Machine::new(0);
            machine.host().faults.planned = Some((fault, occasion));
            machine.host().write("default", json!({"maxRunning": cap}));
            for name in ["a", "b"] {
                machine.host().write(name, json!({"idleTimeout": "never"}));
            }
            machine.boot();
            story(&machine).await;
            sleep(Duration::from_secs(25)).await;
            let host = machine.host();
            host.verdict();
            assert!(host.faults.occasions >= occasion, "the fault never came");
            let left = host
                .containers
                .iter()
                .map(|(name, it)| (name.to_string(), it.listed.state));
            ((left.collect(), host.turnover), host.faults.occasions)
        })
    };
    for fault in [Mishap::Crash, Mishap::DroppedEvent, Mishap::StaleRead] {
        let (end, occasions) = play(fault, 0);
        assert_eq!(
            end.0,
            left.iter()
                .map(|(name, state)| (name.to_string(), *state))
                .collect::<Vec<_>>()
        );
        assert!(occasions > 0);
        for occasion in 1..=occasions {
            assert_eq!(
                play(fault, occasion).0,
                end,
                "after {fault:?} {occasion} of {occasions}"
            );
        }
    }
}

#[test]
fn create() {
    let story = async |machine: &Machine| run(machine, "a", 5).await;
    survives_every_fault(
        1,
        story,
        &[("berth-a-standard.x.1024-sim", EngineState::Running)],
    );
}

#[test]
fn wake() {
    let story = async |machine: &Machine| {
        machine.host().write("a", json!({"idleTimeout": "2s"}));
        run(machine, "a", 4).await;
        sleep(Duration::from_secs(8)).await;
        assert_eq!(machine.host().live().count(), 0);
        machine.host().write("a", json!({"idleTimeout": "never"}));
        run(machine, "a", 4).await;
    };
    survives_every_fault(
        1,
        story,
        &[("berth-a-standard.x.1024-sim", EngineState::Running)],
    );
}

#[test]
fn evict() {
    let story = async |machine: &Machine| {
        run(machine, "a", 4).await;
        run(machine, "b", 4).await;
    };
    let left = [
        ("berth-a-standard.x.1024-sim", EngineState::Stopped),
        ("berth-b-standard.x.1024-sim", EngineState::Running),
    ];
    survives_every_fault(1, story, &left);
}

#[test]
fn drain() {
    let story = async |machine: &Machine| {
        run(machine, "a", 15).await;
        machine.host().write("a", json!({"limits": {"pids": 100}}));
        run(machine, "a", 4).await;
        assert_eq!(machine.host().live().count(), 2);
    };
    survives_every_fault(
        2,
        story,
        &[("berth-a-standard.x.100-sim", EngineState::Running)],
    );
}

#[test]
fn delete() {
    let story = async |machine: &Machine| {
        run(machine, "a", 10).await;
        machine.host().write("a", Value::Null);
    };
    survives_every_fault(1, story, &[]);
}
