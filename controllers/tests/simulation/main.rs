//! Runs the real loop against a fake host, on a paused clock.
//!
//! A seed decides a whole [`history`] of edits, work and faults. The [`checker`] judges it from what is
//! true on the [`host`], never from what the loop believes. `BERTH_SEEDS=1000000` runs that many histories,
//! and `BERTH_SEED=7` replays one.

mod checker;
mod crashes;
mod daemon;
mod disk;
mod engine;
mod fairness;
mod history;
mod host;
mod specs;
mod storage;

use std::{panic::catch_unwind, thread, time::Duration};

use berth_controllers::{FRESH, Hold, Request};
use serde_json::json;

use crate::history::Mix;

const DEFAULT_SEEDS: u64 = 10_000;
const MOST_FAILURES: usize = 10;

fn simulate<T>(story: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(story)
}

#[test]
fn every_history_keeps_the_rules_and_converges() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect(name))
    };
    let seeds = match number("BERTH_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("BERTH_SEEDS").unwrap_or(DEFAULT_SEEDS),
    };
    let fails =
        |seed: &u64| catch_unwind(|| simulate(history::play(*seed, Mix::Everything))).is_err();
    let cores = thread::available_parallelism().unwrap().get();
    let share = |core| {
        seeds
            .clone()
            .skip(core)
            .step_by(cores)
            .filter(fails)
            .take(MOST_FAILURES)
            .collect::<Vec<u64>>()
    };
    let failed: Vec<u64> = thread::scope(|scope| {
        let players: Vec<_> = (0..cores)
            .map(|core| scope.spawn(move || share(core)))
            .collect();
        players
            .into_iter()
            .flat_map(|player| player.join().unwrap())
            .collect()
    });
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; replay one with BERTH_SEED"
    );
}

/// In each, an unpause fails after a crash, while the container has a run that the loop has not heard of.
#[test]
fn histories_that_once_failed() {
    for seed in [15_590, 430_018, 541_700, 623_711, 984_210] {
        simulate(history::play(seed, Mix::TurnsOnly));
    }
}

#[test]
fn a_full_queue_refuses_only_what_would_have_to_wait() {
    simulate(async {
        let machine = host::Machine::new(0);
        machine.host().write("default", json!({"maxRunning": 1}));
        for name in ["a", "b", "c"] {
            machine.host().write(name, json!({}));
        }
        machine.boot();
        let ask = async |names: Vec<String>, conversation| {
            for name in names {
                machine.request(
                    Request::new(name, &specs::name(conversation), Hold::Run),
                    Duration::from_secs(60),
                );
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        };
        ask(vec!["long".into()], "a").await;
        ask((0..4097).map(|index| index.to_string()).collect(), "b").await;
        ask(vec!["warm".into()], "a").await;
        ask(vec!["neighbour".into()], "c").await;
        let host = machine.host();
        assert_eq!(
            (
                host.unanswered.len(),
                host.work.contains_key("warm"),
                host.unanswered.contains(&"neighbour".into())
            ),
            (4096, true, true)
        );
    });
}

#[test]
fn work_is_served_when_every_call_takes_longer_than_facts_stay_fresh() {
    simulate(async {
        let machine = host::Machine::new(0);
        machine.host().faults.lag = 2 * FRESH;
        machine.host().write("a", json!({}));
        machine.boot();
        machine.request(
            Request::new("turn", &specs::name("a"), Hold::Run),
            Duration::from_secs(60),
        );
        tokio::time::sleep(Duration::from_secs(30)).await;
        machine.host().verdict();
        assert!(machine.host().work.contains_key("turn"));
    });
}

#[test]
fn a_failed_start_that_nobody_repeats_is_not_shown_for_ever() {
    simulate(async {
        let (machine, name) = (host::Machine::new(0), specs::name("a"));
        machine.host().write("a", json!({}));
        machine.host().faults.starts_fail = true;
        machine.boot();
        machine.request(
            Request::new("turn", &name, Hold::Run),
            Duration::from_secs(1),
        );
        for (minutes, is_shown) in [(9, true), (2, false)] {
            tokio::time::sleep(Duration::from_secs(60 * minutes)).await;
            assert_eq!(
                machine
                    .host()
                    .is_blocked_by(&name, berth_specs::Reason::StartFailed),
                is_shown
            );
        }
    });
}
