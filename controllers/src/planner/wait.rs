//! How far a piece of work has come, and what it may wait for.

use std::time::Duration;

use berth_specs::{Reason, Refusal, Span};

pub(super) enum Progress {
    /// It has what it needs, or will have without waiting for other work.
    Moving,
    Waiting(Wait),
    Refused(Refusal),
}

/// What work waits for.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    Slot,
    Permit,
    Processes,
    Storage,
    Restart,
    CrashLoop,
    Supervisor,
    Drain,
}

impl Wait {
    pub fn refusal(self, waited: Duration) -> Refusal {
        let what = match self {
            Self::Slot => "a slot",
            Self::Permit => "a run permit",
            Self::Processes => "its other runs to leave room under limits.pids",
            Self::Storage => "its files to be copied",
            Self::Restart => "its container to restart",
            Self::CrashLoop => "its container to stop dying",
            Self::Supervisor => "its container to answer",
            Self::Drain => "its standard container to drain",
        };
        let remedy = match self {
            Self::Slot => "Try again later, or raise maxRunning or waitTimeout in the Runtime",
            Self::Permit => {
                "Try again later, or raise maxConcurrentRuns or waitTimeout in the Runtime"
            }
            Self::Processes => "Try again later, or raise limits.pids",
            _ => "Try again later",
        };
        Refusal::new(
            Reason::NoCapacity,
            format!("waited {} for {what}", Span(waited)),
        )
        .remedy(remedy)
    }
}
