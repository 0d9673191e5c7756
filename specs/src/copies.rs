//! The settings of snapshots, and of backups to a repository.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Flag, HostPath, Span, kinds::spec, scalar::checked_text};

const DAY: Duration = Duration::from_hours(24);

spec! {
    /// Snapshots hold HOME and the workspace at one moment, so that a turn can be undone.
    SnapshotsSpec optional {
        /// Whether one is taken each time that work ends.
        #[schemars(extend("default" = false))]
        auto: Flag,
        /// How long Berth keeps those that it has taken by itself. The latest always stays.
        #[schemars(extend("default" = SnapshotPolicy::default().keep), example = &"2d")]
        keep: Span,
    }
}

/// The same, with every layer applied.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SnapshotPolicy {
    pub auto: bool,
    pub keep: Span,
}

impl Default for SnapshotPolicy {
    fn default() -> Self {
        Self {
            auto: false,
            keep: Span(7 * DAY),
        }
    }
}

checked_text!(
    /// A restic repository: an absolute path, one under `~/`, or `rclone:REMOTE:PATH`.
    RepositoryName,
    |text: &str| match ["/", "~/", "rclone:"].iter().any(|start| text.starts_with(start) && text != *start) {
        true => Ok(()),
        false => Err(format!("`{text}` is no repository: write an absolute path, or `rclone:REMOTE:PATH` for S3 and other remotes")),
    },
    { "type": "string", "pattern": "^(/|~/|rclone:).+" }
);

impl RepositoryName {
    /// What rclone calls it, unless it is a folder.
    pub fn remote(&self) -> Option<&str> {
        self.strip_prefix("rclone:")
    }

    pub fn folder(&self, home: &Path) -> Option<PathBuf> {
        self.remote()
            .is_none()
            .then(|| home.join(self.strip_prefix("~/").unwrap_or(self)))
    }
}

spec! {
    /// Backups to a restic repository, on a schedule.
    BackupsSpec required {
        /// A folder, or `rclone:REMOTE:PATH`. Berth makes the repository if there is none.
        #[schemars(example = &"/mnt/backups/berth", example = &"rclone:s3:backups/berth")]
        repository: RepositoryName,
        /// The file that holds its password. Keep a copy elsewhere: without it, nothing can be restored.
        #[schemars(example = &"~/restic-password")]
        password_file: HostPath,
    } optional {
        /// The time from one backup to the next.
        #[schemars(extend("default" = Span(DAY)), example = &"6h")]
        every: Span,
        /// How long each is kept. The latest whole one always stays.
        #[schemars(extend("default" = Span(30 * DAY)), example = &"90d")]
        keep: Span,
    }
}

impl BackupsSpec {
    pub fn period(&self) -> Duration {
        self.every.map_or(DAY, |span| span.0)
    }

    pub fn retention(&self) -> Duration {
        self.keep.map_or(30 * DAY, |span| span.0)
    }
}
