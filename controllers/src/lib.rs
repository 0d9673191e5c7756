//! The loop that makes an engine agree with the records. It knows no engine API, no SQL and no HTTP.
//!
//! ```text
//! Controller ──messages──▶ reconciler ──▶ World ──▶ plan() ──▶ actions ──▶ executor ──▶ Engine
//!  (leases, spec writes,       ▲                                              │
//!   events, supervisors)       └───────────────────outcomes───────────────────┘
//!                              └──statuses and events──▶ Store
//! ```
//!
//! One task owns the [`World`], through the executor. Each message or outcome changes it, the pure [`plan`] says what to do
//! next, and the executor marks the world before anything else is looked at. That is why admitting work
//! and stopping a container can never cross. Engine calls run beside the loop, conversations in parallel
//! and one call at a time for each.

mod action;
mod controller;
pub mod disk;
mod executor;
#[cfg(test)]
mod fixture;
mod lease;
mod mailbox;
mod observe;
mod planner;
mod preview;
mod probe;
mod queue;
mod reconciler;
mod seams;
mod status;
mod timing;
mod world;

pub use action::{Action, Plan, StartReason, StopReason};
pub use controller::{Controller, Held};
pub use lease::{Hold, Lease, LeaseId, Request, Stage, Standing};
pub use mailbox::Mailbox;
pub use planner::{not_an_admin, plan};
pub use probe::{Probe, Seen};
pub use seams::{
    Blueprint, ContainerName, Engine, EngineError, EngineErrorKind, EngineState, Fingerprint,
    Halted, ImageId, Listed, Measure, Store,
};
pub use status::{Active, Report};
pub use timing::Timing;
pub use world::{
    Container, ContainerState, Conversation, FRESH, Freeze, KEEP_STOPPED, Leftovers, Trouble,
    World, roles,
};
