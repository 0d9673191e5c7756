//! What the daemon can ask of the tools.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The argument that makes the `berth` binary a tool.
pub const COMMAND: &str = "tool";

/// One call. A relative path starts at the workspace, and `~/` at HOME.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tool {
    /// Prints a file.
    Read {
        path: String,
    },
    /// Stores the input as a file.
    Write {
        path: String,
        overwrite: bool,
    },
    /// Prints a file or a folder as a tar archive.
    Pack {
        path: String,
    },
    /// Unpacks the input, whose top entry is called `name` if `path` is a folder.
    Unpack {
        path: String,
        name: String,
        overwrite: bool,
    },
    /// Prints what is known of a file or a folder, as JSON.
    Stat {
        path: String,
    },
    /// The same for each entry of a folder.
    List {
        path: String,
    },
    MakeFolder {
        path: String,
    },
    Rename {
        path: String,
        to: String,
        overwrite: bool,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    /// Joins the input and the output to a port on loopback.
    Connect {
        port: u16,
    },
    /// Serves one SSH connection.
    Ssh,
    /// Lets the daemon, which listens on `socket`, read a tree.
    ServeTree {
        tree: PathBuf,
        socket: PathBuf,
    },
    /// Prints the paths, sizes and times of up to `limit` of a run's artifacts, as JSON.
    ListArtifacts {
        folder: PathBuf,
        run: String,
        limit: usize,
    },
    ReadArtifact {
        folder: PathBuf,
        run: String,
        path: String,
    },
    ExportHistory(AgentSessions),
    ImportHistory(AgentSessions),
}

/// The ids under which the agents keep a thread's history. One that is not known is empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentSessions {
    pub claude: String,
    pub codex: String,
}

impl Tool {
    /// The arguments with which the `berth` binary makes this call.
    pub fn arguments(&self) -> [String; 2] {
        // This fails only for a path that is not UTF-8, which the tool then reports as no call.
        [
            COMMAND.into(),
            serde_json::to_string(self).unwrap_or_default(),
        ]
    }

    pub fn takes_input(&self) -> bool {
        matches!(
            self,
            Self::Write { .. }
                | Self::Unpack { .. }
                | Self::Connect { .. }
                | Self::Ssh
                | Self::ImportHistory(_)
        )
    }

    /// The file or folder that the caller named, if any.
    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Read { path }
            | Self::Write { path, .. }
            | Self::Pack { path }
            | Self::Unpack { path, .. }
            | Self::ReadArtifact { path, .. } => Some(path),
            _ => None,
        }
    }

    /// What a list of runs shows for the call, in place of a command.
    pub fn description(&self) -> String {
        match self {
            Self::Read { path } | Self::Pack { path } => format!("(download {path})"),
            Self::Write { path, .. } | Self::Unpack { path, .. } => format!("(upload {path})"),
            Self::Stat { path } | Self::List { path } => format!("(look at {path})"),
            Self::MakeFolder { path } | Self::Rename { path, .. } | Self::Remove { path, .. } => {
                format!("(change {path})")
            }
            Self::Connect { port } => format!("(forward port {port})"),
            Self::Ssh => "(ssh)".into(),
            Self::ServeTree { tree, .. } => format!("(copy {})", tree.display()),
            Self::ListArtifacts { run, .. } | Self::ReadArtifact { run, .. } => {
                format!("(artifacts of {run})")
            }
            Self::ExportHistory(_) | Self::ImportHistory(_) => "(carry a thread's history)".into(),
        }
    }
}
