//! Berth's records, with no engine and no database.
//!
//! A file becomes records in [`load`], the records are held and checked against each other in a
//! [`Catalog`], and layering turns a conversation's record into its [`Settings`].

mod access;
mod catalog;
mod check;
mod cluster;
mod container;
mod copies;
mod diff;
pub mod json;
mod kinds;
pub mod load;
mod names;
mod network;
mod paths;
mod problem;
mod quantity;
mod record;
mod scalar;
pub mod schema;
mod secret;
mod selector;
mod settings;
mod status;
mod time;
mod work;
mod yaml;

pub use access::{
    Access, Audited, Grant, History, MountFact, Place, SUDO_PLATFORM, SessionId, Sessions, Thread,
    ThreadSpec, ThreadStatus,
};
pub use catalog::Catalog;
pub use cluster::{ClusterSpec, Registry};
pub use container::{ContainerSpec, or_unlimited};
pub use copies::{BackupsSpec, RepositoryName, SnapshotPolicy, SnapshotsSpec};
pub use diff::{Diff, Effects, FieldChange, RecordChange, Tally, Verb, counted};
pub use kinds::{
    BuildSpec, ConnectorSpec, ConversationSpec, EngineChoice, ImageSpec, LimitsSpec, Mount,
    NetworkSpec, ProfileSpec, RuntimeSpec, State, Variables,
};
pub use names::{EnvName, ImageRef, Key, Kind, LabelKey, Name, PlatformId, Sender};
pub use network::{AllowList, Endpoint, HostPattern, HttpMethod, NetworkMode, PathPattern, Rule};
pub use paths::{BERTH_MOUNTS, HOME, HostPath, Target, overlap};
pub use problem::{Clash, Fault, Problem, printable, unknown};
pub use quantity::{Count, Cpus, Lifted, Limit, Memory, Pids, Size, Unlimited, human_size};
pub use record::{API_VERSION, Identity, Labels, Metadata, Record, Spec, at_most, read_value};
pub use scalar::{Flag, Text};
pub use secret::{SecretSource, SecretSpec};
pub use selector::Selector;
pub use settings::{Admin, Claim, Limits, Network, Policy, Settings};
pub use status::{
    Condition, ContainerPhase, ContainerStatus, ConversationStatus, EngineInfo, Event, EventRecord,
    ImageStatus, LeaseSummary, Phase, Priority, Reason, Refusal, Role, RuntimeStatus, Severity,
    Truth,
};
pub use time::{Never, Span, Timeout, Timestamp};
pub use work::{
    LeasePhase, LeaseRecord, LeaseSpec, LeaseStatus, Principal, Purpose, Run, RunPhase, RunRequest,
    RunSpec, RunStatus, RunUsage, TerminalSize,
};
