//! Work in a conversation: requests, results, and the messages of a run's WebSocket.

use std::sync::Arc;

use berth_specs::{Name, PlatformId, Run, RunPhase, Sender, Sessions, TerminalSize};
use berth_specs::{Span, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Status;

/// The largest WebSocket message, in bytes.
pub const MAX_MESSAGE: usize = 4 << 20;

/// A finished command.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Executed {
    pub exit_code: u8,
    /// Bytes that are not UTF-8 are replaced. `?base64=true` gives them exactly.
    pub stdout: String,
    pub stderr: String,
    /// Whether output past the first 8 MiB was left out.
    pub truncated: bool,
    pub run: Name,
    pub phase: RunPhase,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OnBehalf {
    /// The person that this is for, as `PLATFORM:USER`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Sender>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    /// Ends live and queued work first. For the operator only.
    pub force: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SignalRequest {
    /// Such as `INT`. By default `TERM`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    /// Whether all of the run's processes get it, or only the first. A kill always reaches all.
    pub tree: bool,
}

/// Switches a thread.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sudo {
    pub thread: PlatformId,
    /// The admin who asks.
    pub sender: Sender,
    pub sudo: bool,
    /// Which history to carry. By default, what the thread's runs have named.
    pub sessions: Option<Sessions>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    pub path: String,
    pub size: u64,
    pub modified: Timestamp,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FileInfo {
    pub name: String,
    /// `file`, `folder`, `link` or `other`. A link is not followed.
    pub kind: String,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub modified: Timestamp,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Park {
    /// Ends the run unless it is resumed within this time. By default it stays for as long as its container.
    pub ttl: Option<Span>,
}

/// A text message from a run's WebSocket. Output comes in binary messages.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum FromRun {
    /// First: the run's name, and the offset of the output that follows.
    Started {
        run: Name,
        offset: u64,
    },
    /// Whenever the run's status changes, such as its place in the queue.
    Status {
        run: Arc<Run>,
    },
    /// Last, after the last byte of output.
    End {
        run: Arc<Run>,
    },
    /// How many bytes of input the run has had.
    Input {
        offset: u64,
    },
    Error {
        status: Status,
    },
}

/// A text message to a run's WebSocket. Input goes in binary messages.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToRun {
    Eof,
    Resize(TerminalSize),
    Signal(SignalRequest),
    Kill(SignalRequest),
}
