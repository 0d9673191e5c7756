//! What conversations keep on disk: measuring, clearing and restoring it.

use berth_specs::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The kind of the one thing that a purge always keeps.
pub const AUDIT_LOG: &str = "audit log";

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
    pub logs: u64,
    pub snapshots: u64,
    /// Its containers' `/tmp`. That of a stopped one counts as it was last seen.
    pub tmp: u64,
    /// Of the images that it uses, which others may use too.
    pub images: u64,
}

impl Used {
    pub fn own(&self) -> u64 {
        self.home.unwrap_or(0)
            + self.workspace
            + self.artifacts
            + self.logs
            + self.snapshots
            + self.tmp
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
    /// The id of the backup, if it is from a repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    pub conversations: Vec<Name>,
    pub overwrites: Vec<String>,
    pub notes: Vec<String>,
    /// What the backup lacks, or could not be written here. A survey does not know that yet.
    pub lacks: Vec<String>,
}
