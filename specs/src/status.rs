//! What the daemon reports: statuses, refusals and events.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{EngineChoice, Key, Limits, Metadata, Name, Timestamp, scalar::keywords};

/// Declares something that the daemon writes. Fields in `optional` are left out when they are absent.
macro_rules! report {
    (
        $(#[$meta:meta])* $type:ident { $($(#[$field_meta:meta])* $field:ident: $field_type:ty,)* }
        $(optional { $($(#[$optional_meta:meta])* $optional:ident: $optional_type:ty,)* })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase")]
        pub struct $type {
            $($(#[$field_meta])* pub $field: $field_type,)*
            $($(
                $(#[$optional_meta])*
                #[serde(default, skip_serializing_if = "Option::is_none")]
                pub $optional: Option<$optional_type>,
            )*)?
        }
    };
}

pub(crate) use report;

keywords!(
    /// Why work is refused.
    Reason {
        ImageMissing = "ImageMissing",
        ImageStale = "ImageStale",
        LimitUnenforceable = "LimitUnenforceable",
        UnsafeMount = "UnsafeMount",
        HomeMissing = "HomeMissing",
        EngineUnavailable = "EngineUnavailable",
        EngineConflict = "EngineConflict",
        EngineRejected = "EngineRejected",
        NoCapacity = "NoCapacity",
        StartFailed = "StartFailed",
        Unschedulable = "Unschedulable",
        NodeLost = "NodeLost",
        Unsupported = "Unsupported",
        CrashLoop = "CrashLoop",
        Stopped = "Stopped",
        NotFound = "NotFound",
        Restarted = "Restarted",
        StorageFailed = "StorageFailed",
        DiskLow = "DiskLow",
        DiskLimit = "DiskLimit",
        SecretUnavailable = "SecretUnavailable",
        Forbidden = "Forbidden",
        Busy = "Busy",
        NewRunNeeded = "NewRunNeeded",
    }
);

impl Reason {
    /// Whether a call to the engine failed, which says nothing about the image or the conversation.
    pub fn is_engine_error(self) -> bool {
        matches!(
            self,
            Self::EngineUnavailable | Self::EngineConflict | Self::EngineRejected
        )
    }
}

report! {
    /// Why work is refused, and what puts that right.
    Refusal {
        reason: Reason,
        message: String,
    }
    optional {
        remedy: String,
    }
}

impl Refusal {
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self {
            reason,
            message: message.to_string(),
            remedy: None,
        }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)?;
        if let Some(remedy) = &self.remedy {
            write!(f, ". {remedy}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}

keywords!(
    /// What a conversation is doing.
    Phase {
        Stopped = "Stopped",
        Waiting = "Waiting",
        Starting = "Starting",
        Busy = "Busy",
        Idle = "Idle",
        Stopping = "Stopping",
        Blocked = "Blocked",
    }
);

keywords!(
    /// Which of a conversation's containers a piece of work belongs in.
    Role { Standard = "standard", Admin = "admin", Reader = "reader" }
);

keywords!(
    /// Whether a condition holds.
    Truth { True = "True", False = "False", Unknown = "Unknown" }
);

report! {
    /// One fact about a record, as in Kubernetes.
    Condition {
        r#type: String,
        status: Truth,
        reason: String,
        message: String,
    }
    optional {
        remedy: String,
    }
}

impl Condition {
    pub fn new(r#type: &str, status: Truth, reason: &str, message: impl Into<String>) -> Self {
        Self {
            r#type: r#type.into(),
            status,
            reason: reason.into(),
            message: message.into(),
            remedy: None,
        }
    }

    pub fn refused(r#type: &str, refusal: &Refusal) -> Self {
        let condition = Self::new(
            r#type,
            Truth::False,
            refusal.reason.as_str(),
            &refusal.message,
        );
        Self {
            remedy: refusal.remedy.clone(),
            ..condition
        }
    }
}

keywords!(
    /// What a container is doing.
    ContainerPhase {
        Stopped = "Stopped",
        Starting = "Starting",
        Running = "Running",
        Draining = "Draining",
        Stopping = "Stopping",
        Paused = "Paused",
        Unknown = "Unknown",
    }
);

report! {
    /// One of a conversation's containers.
    ContainerStatus {
        /// The engine's name for it.
        name: String,
        role: Role,
        state: ContainerPhase,
        image_id: String,
        fingerprint: String,
        /// Whether it differs from the spec, and so takes no new work.
        outdated: bool,
        limits: Limits,
        /// Processes that finished runs left behind.
        leftover_processes: u32,
    }
}

keywords!(
    /// Whose work goes first when it has to queue.
    Priority { Interactive = "Interactive", Background = "Background" }
);

report! {
    /// A lease that a conversation holds or waits for.
    LeaseSummary {
        /// The name of the run or the lease.
        name: String,
    }
    optional {
        /// The container that it pins.
        container: String,
        /// Its place in the queue, counted from 1, while it waits.
        queue_position: usize,
    }
}

report! {
    /// What a conversation is doing, and whether it would take work.
    ConversationStatus {
        phase: Phase,
        observed_generation: u64,
        containers: Vec<ContainerStatus>,
        leases: Vec<LeaseSummary>,
        /// `Ready`, `ImageReady` and `UpToDate`, and `AccessCurrent` while work holds access that is withdrawn.
        conditions: Vec<Condition>,
    }
    optional {
        /// When the container stops, unless work arrives.
        idle_deadline: Timestamp,
        /// How many bytes it kept when it was last measured. That happens after it has worked.
        disk_used: u64,
    }
}

report! {
    /// The engine in use.
    EngineInfo {
        /// `podman`, `docker` or `kubernetes`.
        name: EngineChoice,
        version: String,
        /// On Kubernetes, the URL of the namespace.
        socket: String,
        rootless: bool,
    }
}

report! {
    /// How full the host is, and whether its engine and its spec folder are in order.
    #[derive(Default)]
    RuntimeStatus {
        /// Containers that hold a slot.
        running: usize,
        max_running: usize,
        /// Runs that are going.
        runs: usize,
        /// Work that waits.
        queued: usize,
        conditions: Vec<Condition>,
    }
    optional {
        engine: EngineInfo,
        /// When the latest whole backup to a repository was taken.
        last_backup: Timestamp,
    }
}

impl RuntimeStatus {
    /// The condition that says whether scheduled backups succeed.
    pub const BACKED_UP: &str = "BackedUp";
    /// The condition that says whether the watched folder is in force.
    pub const SPECS_APPLIED: &str = "SpecsApplied";
}

keywords!(
    /// Whether an event calls for attention.
    Severity { Normal = "Normal", Warning = "Warning" }
);

report! {
    /// Something that Berth did or noticed, and why.
    Event {
        time: Timestamp,
        r#type: Severity,
        /// The record concerned, as `conversation/NAME`.
        object: String,
        reason: String,
        message: String,
    }
}

impl Event {
    pub fn new(r#type: Severity, object: &Key, reason: &str, message: impl fmt::Display) -> Self {
        let (object, reason, message) =
            (object.to_string(), reason.to_owned(), message.to_string());
        Self {
            time: Timestamp::now(),
            r#type,
            object,
            reason,
            message,
        }
    }
}

report! {
    /// An event, as the API lists it.
    EventRecord {
        metadata: Metadata,
        #[serde(flatten)]
        event: Event,
    }
    optional {
        /// The platform of the conversation concerned.
        platform: Name,
    }
}

report! {
    /// Whether an image is built and current.
    ImageStatus {
        /// `Ready`.
        conditions: Vec<Condition>,
    }
    optional {
        image_id: String,
    }
}
