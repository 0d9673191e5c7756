//! Conversations take turns in the queue.

use std::time::Duration;

use berth_controllers::{Hold, Request};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    host::{Host, Machine},
    simulate,
    specs::{CONVERSATIONS, name},
};

impl Host {
    /// Rule 11: while `run` waited, no conversation was served more than once. `from` is how many runs had been
    /// admitted when it was asked for. One more may have had its slot by then.
    fn check_took_turns(&mut self, run: &str, from: usize) {
        let Some(place) = self.admitted.iter().position(|it| it.name == run) else {
            return self.require(false, format_args!("{run} is not served"));
        };
        for conversation in CONVERSATIONS {
            let before = self.admitted[from..place].iter();
            let turns = before
                .filter(|it| *it.conversation == *conversation)
                .count();
            self.require(
                turns <= 2,
                format_args!("{conversation} is served {turns} times while {run} waits"),
            );
        }
    }
}

#[test]
fn a_flood_in_some_conversations_costs_another_one_turn_of_each() {
    for seed in 0..100 {
        simulate(async {
            let mut rng = fastrand::Rng::with_seed(seed);
            let machine = Machine::new(seed);
            let runtime = json!({"maxRunning": rng.usize(1..=4), "maxConcurrentRuns": 1, "waitTimeout": "10m"});
            machine.host().write("default", runtime);
            for conversation in CONVERSATIONS {
                machine.host().write(conversation, json!({}));
            }
            machine.boot();
            let ask = |run: &str, conversation| {
                machine.request(
                    Request::new(run, &name(conversation), Hold::Run),
                    Duration::from_millis(300),
                );
            };
            for conversation in &CONVERSATIONS[1..rng.usize(2..=4)] {
                for index in 0..30 {
                    ask(&format!("{conversation}-{index}"), conversation);
                }
            }
            sleep(Duration::from_millis(rng.u64(..3000))).await;
            let from = machine.host().admitted.len();
            ask("quiet", CONVERSATIONS[0]);
            sleep(Duration::from_secs(60)).await;
            let mut host = machine.host();
            host.check_took_turns("quiet", from);
            host.verdict();
        });
    }
}
