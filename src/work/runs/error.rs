//! Why a run could not be started, read or controlled.

use std::sync::Arc;

use berth_specs::{Name, Refusal, Run};

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("run/{0} has that idempotency key, and another command, thread or sender")]
    KeyReused(Name),
    #[error("run/{0} already has a client, and keeps no log. Only a detached run can have several")]
    Claimed(Name),
    #[error("run/{0} has ended")]
    Ended(Name),
    #[error("{}", .0.status.explanation().unwrap_or_default())]
    Failed(Arc<Run>),
    #[error("{why}")]
    Tool { why: String, code: Option<u8> },
    #[error(transparent)]
    Expired(#[from] Expired),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("offset {offset} is not among the output that is kept, which is from {oldest} to {newest}")]
pub struct Expired {
    pub offset: u64,
    pub oldest: u64,
    pub newest: u64,
}
