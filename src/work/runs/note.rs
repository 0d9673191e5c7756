//! What a supervisor keeps about each run for the daemon, so that a warm turn need not be stored.

use std::sync::Arc;

use berth_specs::Run;
use serde::{Deserialize, Serialize};

/// Where a run's output goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// To one client. The run ends when that client goes.
    Attached,
    /// The same, but the client cannot come back after a restart, so the run then goes on without it.
    Collected,
    /// To one client, for a call of a tool. It takes no run permit, and leaves no record.
    Service,
    /// To a log, which any number of clients may follow.
    Detached,
}

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub run: Arc<Run>,
    pub mode: Mode,
    /// A digest of the spec's variables, as the run got them.
    pub env: String,
}
