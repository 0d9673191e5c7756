//! The loop's periods, and its clock.

use std::time::Duration;

use berth_specs::Timestamp;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How often everything is looked at, in case an event was lost.
    pub resync: Duration,
    /// How long a running container's supervisor gets to dial in.
    pub grace: Duration,
    /// The time of day at which the loop starts. From there it counts on a clock that never steps.
    pub start: Timestamp,
}

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    start: Timestamp,
    started: Instant,
}

impl Clock {
    pub fn starting_at(start: Timestamp) -> Self {
        let started = Instant::now();
        Self { start, started }
    }

    pub fn now(self) -> Timestamp {
        self.start + self.started.elapsed()
    }

    pub async fn sleep_until(self, time: Timestamp) {
        tokio::time::sleep_until(self.started + time.since(self.start)).await;
    }
}
