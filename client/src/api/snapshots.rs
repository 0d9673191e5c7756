//! Snapshots, undo, fork, and backups to a repository.

use berth_specs::{Name, PlatformId, RepositoryName, Sender, Span, Text, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A conversation's HOME and workspace at one moment.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    pub id: String,
    pub time: Timestamp,
    /// `Manual`, `Automatic`, `BeforeRestore`, or `Interrupted` for the files that a cut restore had left.
    pub cause: String,
    pub message: String,
    /// What could not be read.
    pub lacks: Vec<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSnapshot {
    pub message: Option<Text>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ChangeKind {
    Added,
    Modified,
    Removed,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FileChange {
    /// From the workspace, or after `~/` from HOME. A folder's ends in `/`, and a removed one stands for all that it held.
    pub path: String,
    pub change: ChangeKind,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    /// The first 10,000.
    pub items: Vec<FileChange>,
    pub total: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SnapshotPart {
    Home,
    Workspace,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RestoreSnapshot {
    /// By default, both.
    pub only: Option<SnapshotPart>,
    /// Only these files and folders: from the workspace, or after `~/` from HOME.
    pub paths: Vec<Text>,
    /// In a conversation with the host home, this has to be an admin.
    pub sender: Option<Sender>,
    /// Without this, nothing changes, and the answer says what would.
    pub confirm: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Undo {
    /// Goes back to before this run, and not to before the last one that changed the workspace.
    pub run: Option<Name>,
    /// In a conversation with the host home, this has to be an admin.
    pub sender: Option<Sender>,
    /// Without this, nothing changes, and the answer says what would.
    pub confirm: bool,
}

/// What a restore of a snapshot did, or would do.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Rewound {
    /// The one that was restored.
    pub snapshot: Snapshot,
    /// The runs that have ended since that was taken, oldest first.
    pub runs: Vec<TakenBack>,
    pub changes: Changes,
    /// The id of the snapshot that holds the files as they were, once they have been changed.
    pub before: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TakenBack {
    pub name: Name,
    pub sender: Option<Sender>,
    pub command: Vec<Text>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// The new conversation's name.
    pub name: Name,
    /// Its id on the platform. By default its name.
    pub id: Option<PlatformId>,
    /// Takes the files of this snapshot, and not the present ones.
    pub snapshot: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RepositoryBackup {
    pub repository: RepositoryName,
    pub password: String,
    /// Only this one.
    pub conversation: Option<Name>,
    /// How long live work gets to end before it is paused.
    pub wait: Option<Span>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RepositoryRestore {
    pub repository: RepositoryName,
    pub password: String,
    /// By default the latest.
    pub snapshot: Option<String>,
    /// Only this one.
    pub conversation: Option<Name>,
    /// Without this, nothing changes, and the answer says what would.
    #[serde(default)]
    pub confirm: bool,
    /// Whether records, HOMEs and workspaces that are there may be replaced.
    #[serde(default)]
    pub overwrite: bool,
    /// Whether they may be replaced by a backup that lacks something.
    #[serde(default)]
    pub allow_incomplete: bool,
}
