//! One random history: edits, work and faults, and then calm.

use std::time::Duration;

use berth_controllers::*;
use berth_specs::*;
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{checker::check_convergence, host::*, specs::*};

const STEPS: usize = 60;

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// What a history asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Mix {
    /// Only leases on containers. A seed's history stays the same when other kinds are added.
    TurnsOnly,
    Everything,
}

pub async fn play(seed: u64, mix: Mix) {
    let mut rng = Rng::with_seed(seed);
    let machine = Machine::new(rng.u64(..));
    machine.host().faults.rate = pick(&mut rng, &[0.0, 0.03, 0.15]);
    machine.host().removes_on_stop = seed % 4 == 3;
    machine
        .host()
        .write("default", json!({"maxRunning": rng.usize(1..=3)}));
    for name in CONVERSATIONS {
        machine.host().write(name, json!({}));
    }
    machine.boot();
    for step in 0..STEPS {
        if mix == Mix::Everything && rng.u8(..6) == 0 {
            ask_without_container(&machine, &mut rng, step);
        }
        match rng.u8(..100) {
            0..42 => ask(&machine, &mut rng, step),
            42..62 => edit_conversation(&mut machine.host(), &mut rng),
            62..69 => edit_runtime(&mut machine.host(), &mut rng),
            69..76 => change_image(&mut machine.host(), &mut rng, step),
            76..81 => machine.stop(name(pick(&mut rng, &CONVERSATIONS)), rng.bool()),
            81..94 => tamper(&machine, &mut rng),
            94..96 => {
                let length = Duration::from_millis(rng.u64(..8000));
                machine.host().faults.outage_until = Some(Instant::now() + length);
            }
            _ => machine.crash(),
        }
        let longest = pick(&mut rng, &[0, 30, 30, 500, 500, 4000]);
        if longest > 0 {
            sleep(Duration::from_millis(rng.u64(1..longest))).await;
        }
    }
    check_convergence(&machine).await;
}

fn ask(machine: &Machine, rng: &mut Rng, step: usize) {
    let hold = pick(
        rng,
        &[Hold::Run, Hold::Run, Hold::Run, Hold::Pin, Hold::Warm],
    );
    let sender =
        pick(rng, &[None, Some(ADMIN), Some("slack:MEMBER")]).map(|it| it.parse().unwrap());
    let request = Request {
        claim: Claim::of(sender.as_ref(), &Principal::Operator),
        priority: pick(rng, &[Priority::Interactive, Priority::Background]),
        ..Request::new(
            format!("work-{step}"),
            &name(pick(rng, &CONVERSATIONS)),
            hold,
        )
    };
    let longest = pick(rng, &[100, 3000, 20_000]);
    machine.request(request, Duration::from_millis(rng.u64(1..longest)));
}

fn ask_without_container(machine: &Machine, rng: &mut Rng, step: usize) {
    let hold = pick(
        rng,
        &[Hold::Host, Hold::Pause, Hold::Exclusive, Hold::Prune],
    );
    let conversation = name(pick(rng, &CONVERSATIONS));
    let mut request = Request::new(format!("hold-{step}"), &conversation, hold);
    let length = Duration::from_millis(rng.u64(1..3000));
    if hold == Hold::Host {
        let sender = pick(rng, &[ADMIN, "slack:MEMBER"]).parse().unwrap();
        request.claim = Claim::of(Some(&sender), &Principal::Operator);
        machine.request(request, length);
    } else {
        request.wait = Some(Duration::from_secs(pick(rng, &[0, 5])));
        machine.hold_files(request, length);
    }
}

fn edit_conversation(host: &mut Host, rng: &mut Rng) {
    let may_run = host.catalog().always_running().len() < host.catalog().policy().max_running;
    let fields = match rng.u8(..12) {
        0..3 => json!({"limits": {"pids": pick(rng, &[100, 200, 300])}}),
        3 => json!({"limits": {"memory": pick(rng, &["64m", "unlimited"])}}),
        4 => json!({"image": pick(rng, &IMAGES)}),
        5 | 6 if may_run => json!({"state": "Running"}),
        5..8 => json!({"state": pick(rng, &["OnDemand", "OnDemand", "Stopped"])}),
        8 | 9 => json!({"idleTimeout": pick(rng, &["1s", "10s", "never"])}),
        10 => json!({"admin": rng.bool()}),
        _ => Value::Null,
    };
    host.write(pick(rng, &CONVERSATIONS), fields);
}

fn edit_runtime(host: &mut Host, rng: &mut Rng) {
    let fields = match rng.u8(..5) {
        0 | 1 => json!({"maxRunning": rng.usize(1..=4).max(host.catalog().always_running().len())}),
        2 => json!({"maxConcurrentRuns": "unlimited"}),
        _ => json!({"maxConcurrentRuns": rng.usize(1..=3)}),
    };
    host.write("default", fields);
}

fn change_image(host: &mut Host, rng: &mut Rng, step: usize) {
    let reference = image(pick(rng, &IMAGES));
    let id = (rng.u8(..4) > 0).then(|| ImageId(format!("build{step}")));
    host.note(format_args!("{reference} becomes {id:?}"));
    host.images.change(|images| match id {
        Some(id) => drop(images.insert(reference, id)),
        None => drop(images.remove(&reference)),
    });
    if rng.bool() {
        host.announce(Controller::images_changed);
    }
}

/// Does something to a container behind Berth's back.
fn tamper(machine: &Machine, rng: &mut Rng) {
    let mut host = machine.host();
    let Some(container) = rng.choice(host.containers.keys()).cloned() else {
        return;
    };
    let is_connected = host.containers[&container].connected;
    let deed = pick(rng, &["kill", "remove", "pause", "start", "crowd"]);
    host.note(format_args!("outside: {deed} {container}"));
    match deed {
        "kill" | "remove" => {
            host.last_killed_at = Some(Instant::now());
            host.halt(&container);
            host.containers
                .retain(|name, _| deed == "kill" || *name != container);
        }
        "pause" if is_connected => host.set_state(&container, EngineState::Paused),
        "start" => machine.start_without_ticket(&mut host, container),
        "crowd" if is_connected => {
            let leftovers = Leftovers {
                processes: 1,
                tasks: pick(rng, &[1, 1000]),
                are_paused: false,
            };
            host.containers
                .entry(container.clone())
                .and_modify(|it| it.leftovers = leftovers);
            if let Some(controller) = host.controller() {
                controller.supervisor(&container, Some(leftovers));
            }
        }
        _ => {}
    }
}
