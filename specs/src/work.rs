//! Runs and leases: the work that conversations do.

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Access, EnvName, Labels, Metadata, Name, PlatformId, Priority, Refusal, Sender, Sessions, Span,
    Text, Timestamp,
    kinds::spec,
    scalar::{keywords, scalar},
    status::report,
};

/// Who calls the API.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Principal {
    Operator,
    Connector(Name),
}

impl FromStr for Principal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("connector:") {
            Some(name) => name.parse().map(Self::Connector),
            None if text == "operator" => Ok(Self::Operator),
            None => Err(format!(
                "`{text}` is neither `operator` nor `connector:NAME`"
            )),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Operator => f.write_str("operator"),
            Self::Connector(name) => write!(f, "connector:{name}"),
        }
    }
}

scalar!(Principal, { "type": "string", "pattern": "^(operator|connector:[a-z0-9]([-a-z0-9]*[a-z0-9])?)$" });

spec! {
    /// A command to run in a conversation.
    RunRequest
    required {
        /// The program and its arguments. No shell reads them.
        #[schemars(length(min = 1))]
        command: Vec<Text>,
    }
    optional {
        /// Variables for this run alone, on top of the spec's. Berth stores none of them, but the run can read them.
        env: BTreeMap<EnvName, Text>,
        /// Where the command starts. A relative path starts at the workspace, which is the default, and `~/` at HOME.
        working_directory: Text,
        /// All of its standard input, given at once. Berth does not store it.
        input: String,
        /// Whether the caller will send input. Without it the run reads end-of-file at once.
        stdin: bool,
        /// Gives the run a terminal of this size. Its output then all arrives as stdout.
        terminal: TerminalSize,
        /// How long the run may take once it has started. By default there is no limit.
        timeout: Span,
        /// How long the run may queue. By default the Runtime's `waitTimeout`.
        wait_timeout: Span,
        /// `Interactive` work goes ahead of `Background` work that has waited less than a minute.
        priority: Priority,
        labels: Labels,
        /// The person whose turn this is, as `PLATFORM:USER`.
        sender: Sender,
        /// The thread that the turn belongs to.
        thread: PlatformId,
        /// A request that repeats the key of a run that is still kept gets that run, and starts no other.
        idempotency_key: PlatformId,
        /// Which history belongs to the thread. Only a thread's own routes take note of it.
        sessions: Sessions,
        /// The visible conversation. While the thread is `Fresh`, the run finds it in the file `$BERTH_CONTEXT`.
        context: Text,
    }
}

impl RunRequest {
    pub fn new(command: Vec<Text>) -> Self {
        Self {
            command,
            env: None,
            working_directory: None,
            input: None,
            stdin: None,
            terminal: None,
            timeout: None,
            wait_timeout: None,
            priority: None,
            labels: None,
            sender: None,
            thread: None,
            idempotency_key: None,
            sessions: None,
            context: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

keywords!(
    /// Where a run stands. All but the first two are final.
    RunPhase {
        Queued = "Queued",
        Running = "Running",
        Exited = "Exited",
        Killed = "Killed",
        TimedOut = "TimedOut",
        Refused = "Refused",
        Lost = "Lost",
    }
);

impl RunPhase {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

report! {
    /// One command's life in a conversation.
    Run {
        metadata: Metadata,
        spec: RunSpec,
        status: RunStatus,
    }
}

report! {
    /// What was asked for, less the variables.
    RunSpec {
        conversation: Name,
        platform: Name,
        /// Who started it: `operator` or `connector:NAME`.
        owner: Principal,
        command: Vec<Text>,
        /// Whether its output goes to a log, so that it needs no client.
        detached: bool,
        stdin: bool,
        terminal: bool,
        priority: Priority,
    }
    optional {
        timeout: Span,
        sender: Sender,
        thread: PlatformId,
    }
}

report! {
    /// How a run is going, or how it ended.
    RunStatus {
        phase: RunPhase,
    }
    optional {
        /// Its place in the queue, counted from 1.
        queue_position: usize,
        container: String,
        access: std::sync::Arc<Access>,
        /// Whether it has been parked: it then holds no lease, takes no input, and may be ended.
        parked: bool,
        /// When it is ended, unless it has been resumed by then.
        parked_until: Timestamp,
        /// Why its processes are stopped: for a backup, or for lack of disk. They go on by themselves.
        paused: String,
        /// How many bytes of output it made, once it has ended.
        output_bytes: u64,
        /// What it used, once it has ended.
        usage: RunUsage,
        /// The Secrets that it has placeholders for.
        secrets: Vec<Name>,
        started_at: Timestamp,
        finished_at: Timestamp,
        /// What `berth run` exits with: the command's status, 128 plus a signal's number, 124 after a
        /// timeout, or 125 if the run was refused or lost.
        exit_code: u8,
        reason: String,
        message: String,
        remedy: String,
    }
}

report! {
    /// What a run and all its processes used.
    #[derive(Copy, Default)]
    RunUsage {
        cpu_seconds: f64,
        /// In bytes.
        peak_memory: u64,
        /// Bytes through the proxy, in both directions together.
        proxy_bytes: u64,
    }
}

impl RunStatus {
    pub const TIMED_OUT: u8 = 124;
    pub const FAILED: u8 = 125;

    pub fn new(phase: RunPhase) -> Self {
        Self {
            phase,
            queue_position: None,
            container: None,
            access: None,
            parked: None,
            parked_until: None,
            paused: None,
            output_bytes: None,
            usage: None,
            secrets: None,
            started_at: None,
            finished_at: None,
            exit_code: None,
            reason: None,
            message: None,
            remedy: None,
        }
    }

    /// The reason, the message and the remedy, as one line.
    pub fn explanation(&self) -> Option<String> {
        let reason = self
            .reason
            .as_ref()
            .map(|reason| format!("{reason}: "))
            .unwrap_or_default();
        let remedy = self
            .remedy
            .as_ref()
            .map(|remedy| format!(". {remedy}"))
            .unwrap_or_default();
        self.message
            .as_ref()
            .map(|message| format!("{reason}{message}{remedy}"))
    }
}

keywords!(
    /// What a lease is for.
    Purpose {
        Turn = "Turn",
        Scheduled = "Scheduled",
        Background = "Background",
        MemoryReview = "MemoryReview",
        Ssh = "Ssh",
    }
);

spec! {
    /// A claim that keeps a conversation's container up.
    LeaseSpec
    required {
        conversation: Name,
        /// Who holds it, in the caller's own words.
        holder: PlatformId,
        /// How long it lasts after it is granted or renewed.
        ttl: Span,
    }
    optional {
        /// By default `Turn`. `Turn` and `Ssh` queue as interactive work, the others as background work.
        purpose: Purpose,
        /// Whether it stands for work inside, and so keeps an outdated container from being replaced. If
        /// not, it follows the conversation to the replacement. By default true for `Background` and `Ssh`.
        pin: bool,
        sender: Sender,
        /// How long it may queue. By default the Runtime's `waitTimeout`.
        wait_timeout: Span,
    }
}

keywords!(
    /// Where a lease stands. One that has ended is kept for a minute, to be read.
    LeasePhase { Queued = "Queued", Held = "Held", Refused = "Refused", Expired = "Expired", Lost = "Lost" }
);

report! {
    /// A lease that a caller has asked for. Runs hold theirs without a record.
    LeaseRecord {
        metadata: Metadata,
        spec: LeaseSpec,
        status: LeaseStatus,
    }
}

report! {
    /// Whether a lease is held, and until when.
    LeaseStatus {
        phase: LeasePhase,
        platform: Name,
        owner: Principal,
    }
    optional {
        /// Its place in the queue, counted from 1.
        queue_position: usize,
        /// The container that it pins.
        container: String,
        expires_at: Timestamp,
        /// Why it was refused or lost.
        refusal: Refusal,
    }
}

impl Run {
    /// The default of the Runtime's `keepRuns`.
    pub const KEPT: std::time::Duration = std::time::Duration::from_secs(7 * 24 * 3600);
}
