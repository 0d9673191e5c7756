//! Runs the real loop against a fake host, on a paused clock.
//!
//! A seed decides a whole [`history`] of edits, work and faults. The [`checker`] judges it from what is
//! true on the [`host`], never from what the loop believes. `BERTH_SEEDS=10000` runs that many histories,
//! and `BERTH_SEED=7` replays one.

mod checker;
mod crashes;
mod daemon;
mod engine;
mod history;
mod host;
mod specs;

use std::panic::catch_unwind;

const DEFAULT_SEEDS: u64 = 600;
const MOST_FAILURES: usize = 10;

fn simulate<T>(story: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(story)
}

#[test]
fn every_history_keeps_the_rules_and_converges() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seeds = match number("BERTH_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("BERTH_SEEDS").unwrap_or(DEFAULT_SEEDS),
    };
    let fails = |seed: &u64| catch_unwind(|| simulate(history::play(*seed))).is_err();
    let failed: Vec<u64> = seeds.filter(fails).take(MOST_FAILURES).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed; replay one with BERTH_SEED");
}
