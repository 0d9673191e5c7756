//! Runs, from the request to the exit status.
//!
//! The [`Launcher`] starts a run, and [`Runs`] finds it again. Each live run has a [`driver`] task that holds its
//! lease and keeps its record. Its bytes do not pass through that task: an [`Output`] reads them from the
//! supervisor, for a client or for the run's log. [`Recovery`] adopts runs after a restart, and the [`Sweeper`]
//! removes them in the end.

mod context;
mod driver;
mod ending;
mod error;
mod host;
mod input;
mod launcher;
mod live;
mod log;
mod logger;
mod note;
mod output;
mod record;
mod recovery;
mod registry;
mod site;
mod sweeper;
mod tool;

pub use self::{
    context::Context,
    error::RunError,
    input::Input,
    launcher::Launcher,
    live::{Live, PausedFor, signal_number},
    note::Mode,
    output::{Output, Piece},
    recovery::Recovery,
    registry::Runs,
    sweeper::{Sweeper, unclaimed_files},
    tool::{ToolCall, ToolOutput},
};
