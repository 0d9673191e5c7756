//! The types of Berth's [`api`], and a client for it.
//!
//! An [`ApiClient`] reaches a daemon by its socket or over TLS. A [`RunStream`] carries one run's input and output,
//! and picks up where it was if the daemon restarts.
//!
//! ```no_run
//! use berth_client::{ApiClient, RunEvent, RunStream};
//! use berth_specs::RunRequest;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = ApiClient::tls("https://localhost:7443", "TOKEN", Some("ca.crt".as_ref()))?;
//! let request = RunRequest::new(vec!["date".parse()?]);
//! let mut run = RunStream::open(&client, "conversations/eng/run", Some(&request), false).await?;
//! loop {
//!     match run.next().await? {
//!         RunEvent::Output(chunk) => print!("{}", String::from_utf8_lossy(chunk.data())),
//!         RunEvent::End(_) => return Ok(()),
//!         _ => {}
//!     }
//! }
//! # }
//! ```

pub mod api;
mod body;
mod client;
mod error;
mod run_stream;
mod transport;

pub use berth_supervisor::protocol::{Channel, Chunk, MAX_CHUNK};

pub use self::{
    body::{Body, body_from, body_of},
    client::{ApiClient, flag, path, read_json},
    error::ClientError,
    run_stream::{RunEvent, RunStream},
};
