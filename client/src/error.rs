//! How a call can fail.

use std::{error::Error, io, path::PathBuf};

use berth_specs::Name;

use crate::api::{MAX_MESSAGE, Status};

pub type Result<T> = std::result::Result<T, ClientError>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The daemon answered, and said no.
    #[error(transparent)]
    Status(#[from] Status),
    /// The URL, the token, the certificates or a request's path cannot be used.
    #[error("{0}")]
    Invalid(String),
    #[error("no daemon is listening on {}. Run: berth serve", .0.display())]
    NoDaemon(PathBuf),
    #[error("cannot reach the daemon at {address}")]
    Unreachable { address: String, source: io::Error },
    #[error("the daemon did not answer")]
    NoAnswer(#[source] Box<dyn Error + Send + Sync>),
    /// The request's body could not be made, as when a file to send is unreadable.
    #[error("{0}")]
    RequestBody(String),
    #[error("the daemon broke off its answer")]
    BrokenOff(#[source] hyper::Error),
    #[error("cannot read the daemon's answer")]
    Unreadable(#[source] serde_json::Error),
    #[error("the command, its variables and its context exceed {} MiB", MAX_MESSAGE >> 20)]
    RunTooLarge,
    #[error("the daemon went away before it had taken the run")]
    RunNotTaken,
    #[error("the daemon restarted, and run/{0} was either still queued or lost with its container")]
    RunGone(Name),
    #[error("lost touch with run/{run}")]
    LostTouch { run: Name, source: Box<Self> },
    #[error("someone else has written to the run's input")]
    InputShared,
}

impl ClientError {
    /// What the daemon said, if it answered at all.
    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Status(status) => Some(status),
            _ => None,
        }
    }
}
