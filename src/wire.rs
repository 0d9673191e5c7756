//! The bodies and messages of the API that are not records. The daemon and the CLI share them.

use std::sync::Arc;

use berth_specs::{
    Diff, ImageRef, ImageStatus, Limits, Name, PlatformId, Principal, Run, RunPhase, Sender,
    Sessions, TerminalSize, Verb, at_most,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Where the API's paths start.
pub const ROOT: &str = "/apis/berth/v1";

/// The largest WebSocket message, in bytes.
pub const MAX_MESSAGE: usize = 4 << 20;

/// The reasons of the events that say why an answer was broken off.
pub const BACKUP_FAILED: &str = "BackupFailed";
pub const DOWNLOAD_FAILED: &str = "DownloadFailed";

/// The kind of the one thing that a purge always keeps.
pub const AUDIT_LOG: &str = "audit log";

/// An error, as Kubernetes spells one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
pub struct Status {
    pub api_version: Box<str>,
    pub kind: Box<str>,
    pub status: Box<str>,
    /// One of Kubernetes' reasons, or the reason of a refusal.
    pub reason: String,
    pub message: String,
    pub code: u16,
    #[serde(default)]
    pub details: Box<Details>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Cause>,
}

/// One faulty field.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    /// The record, as `conversation/NAME`.
    pub object: String,
    pub field: String,
    pub message: String,
}

/// Many records to write at once, all or none.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Apply<R> {
    #[serde(
        deserialize_with = "at_most::<100_000, _, _>",
        bound(deserialize = "R: Deserialize<'de>")
    )]
    #[schemars(with = "Vec<R>")]
    pub items: Vec<R>,
    /// Records to delete, as `conversation/NAME`.
    #[serde(default)]
    pub delete: Vec<String>,
    /// Also deletes every record that this manager applied before and that is not among the items.
    #[serde(default)]
    pub prune: bool,
    /// Takes records over from other managers, and writes items whose `resourceVersion` is stale.
    #[serde(default)]
    pub force: bool,
    /// Changes nothing, and answers with the diff.
    #[serde(default)]
    pub dry_run: bool,
    /// In a dry run, takes the items for the watched folder's if it manages any of them.
    #[serde(default)]
    pub as_folder: bool,
}

/// What an apply did, or would do.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    /// Each record that changed, as `conversation/NAME`, and how.
    pub changed: Vec<(String, Verb)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<Diff>,
}

/// A finished command.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Executed {
    pub exit_code: u8,
    /// Bytes that are not UTF-8 are replaced. Stream a run to get them exactly.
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

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// `operator` or `connector:NAME`.
    pub principal: Principal,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Token {
    /// Shown this once. Berth keeps only its hash.
    pub token: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Revoked {
    pub revoked: usize,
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

/// How to reach the daemon over TLS.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Address {
    pub url: String,
    /// The certificate to trust, in PEM.
    pub certificate: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Items<T> {
    pub items: Vec<T>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pull {
    /// By default, every image that is in use.
    pub reference: Option<ImageRef>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pulled {
    pub reference: ImageRef,
    pub image_id: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    pub path: String,
    pub size: u64,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PageRequest {
    /// On loopback. By default, a free one.
    pub port: u16,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Link {
    pub url: String,
}

/// The host and its containers at this moment. Sizes are in bytes.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Health {
    pub cpus: usize,
    /// From 0 to 1, over all CPUs.
    pub cpu_busy: f64,
    pub memory: u64,
    pub memory_used: u64,
    pub disks: Vec<Disk>,
    pub min_free_disk: u64,
    pub running: usize,
    pub max_running: usize,
    pub runs: usize,
    /// How much work waits.
    pub queued: usize,
    /// That work in order, as far as it is among the first 100 leases of its conversation.
    pub queue: Vec<Waiter>,
    pub containers: Vec<ContainerHealth>,
    /// Every image that is in use, by reference.
    pub images: std::collections::BTreeMap<String, ImageStatus>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Disk {
    pub path: std::path::PathBuf,
    /// Which of `state`, `database`, `workspaces`, `homes` and `engine` lie on it.
    pub holds: Vec<String>,
    pub size: u64,
    pub free: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Waiter {
    pub conversation: Name,
    /// As `run/NAME` or `lease/NAME`.
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ContainerHealth {
    pub conversation: Name,
    pub container: String,
    pub cpus: f64,
    pub memory: u64,
    pub pids: u32,
    pub limits: Limits,
}

/// What one conversation keeps on disk, in bytes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Used {
    pub conversation: Name,
    /// Whether it is deleted, and only its storage is left.
    pub retained: bool,
    /// Null if it has vanished, or is on an engine that is not in use.
    pub home: Option<u64>,
    pub workspace: u64,
    pub artifacts: u64,
    /// Of the images that it uses, which others may use too.
    pub images: u64,
}

impl Used {
    pub fn own(&self) -> u64 {
        self.home.unwrap_or(0) + self.workspace + self.artifacts
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Clear {
    /// Without this, nothing is removed, and the answer says what would be.
    pub confirm: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Removal {
    pub kind: String,
    pub name: String,
    pub size: Option<u64>,
    /// Why it was not removed after all.
    pub kept: Option<String>,
}

/// What a restore did, or would do.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Restored {
    pub conversations: Vec<Name>,
    pub overwrites: Vec<String>,
    pub notes: Vec<String>,
    /// What the backup lacks, or could not be written here. A survey does not know that yet.
    pub lacks: Vec<String>,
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

/// A list laid out in columns, as `kubectl get` asks for one.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Table {
    pub api_version: String,
    pub kind: String,
    pub metadata: Value,
    pub column_definitions: Vec<Column>,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub r#type: String,
    pub format: String,
    pub description: String,
    /// Above 0, it shows only in the wide form.
    pub priority: u8,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub cells: Vec<String>,
    pub object: Box<serde_json::value::RawValue>,
}

/// The media type that asks for a [`Table`].
pub const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

impl Status {
    pub fn new(code: u16, reason: &str, message: impl ToString) -> Self {
        let (api_version, kind, status) = ("v1".into(), "Status".into(), "Failure".into());
        Self {
            api_version,
            kind,
            status,
            reason: reason.into(),
            message: message.to_string(),
            code,
            details: Box::default(),
        }
    }
}
