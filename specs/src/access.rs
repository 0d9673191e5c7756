//! What a run can reach, and the threads that can leave the container.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Limits, Metadata, Name, Network, PlatformId, Principal, Role, Run, RunSpec, Sender, Timestamp,
    kinds::spec,
    scalar::{checked_text, keywords},
    status::report,
};

/// Only this platform's threads may leave the container.
pub const SUDO_PLATFORM: &str = "slack";

keywords!(
    /// Where a run runs.
    #[derive(Default)]
    Place { #[default] Container = "container", Host = "host" }
);

keywords!(
    /// What may be done to a folder.
    #[derive(Default)]
    Grant { #[default] None = "none", ReadOnly = "read-only", ReadWrite = "read-write" }
);

report! {
    /// Something from outside that a run can see.
    MountFact {
        /// A host path, or a volume's name.
        source: PathBuf,
        target: PathBuf,
        mode: Grant,
    }
}

report! {
    /// Where a run ran, as whom, and what it could reach. The run itself finds this in `$BERTH_ACCESS`.
    #[derive(Default)]
    Access {
        runtime: Place,
        user: String,
        uid: u32,
        /// Whether neither the run nor its engine had root on the host.
        rootless: bool,
        host_home: Grant,
        mounts: Vec<MountFact>,
        /// As the kernel confirmed them.
        limits: Limits,
    }
    optional {
        role: Role,
        image_id: String,
        /// Absent on the host, where nothing restricts it.
        network: Network,
    }
}

checked_text!(
    /// The id of a Claude Code or Codex session.
    SessionId,
    |text: &str| {
        let groups: Vec<&str> = text.split('-').collect();
        let is_hex = groups.concat().chars().all(|c| c.is_ascii_hexdigit());
        match is_hex && groups.iter().map(|group| group.len()).eq([8, 4, 4, 4, 12]) {
            true => Ok(()),
            false => Err(format!("`{text}` is not a session id, which is a UUID")),
        }
    },
    { "type": "string", "pattern": "^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$" }
);

spec! {
    /// Which history belongs to a thread. Only this is carried when the thread crosses the boundary.
    #[derive(Default)]
    Sessions
    optional {
        claude: SessionId,
        codex: SessionId,
    }
}

keywords!(
    /// What became of a thread's history when it last crossed the boundary.
    History { None = "None", Carried = "Carried", Fresh = "Fresh" }
);

report! {
    /// One thread of a conversation. Berth keeps a record only of those that it has been told about.
    Thread {
        metadata: Metadata,
        spec: ThreadSpec,
        status: ThreadStatus,
    }
}

report! {
    /// Which thread this is.
    ThreadSpec {
        conversation: Name,
        platform: Name,
        id: PlatformId,
        sessions: Sessions,
    }
}

report! {
    /// Where a thread's turns run.
    ThreadStatus {
        /// Whether they run on the host. This grants nothing: each sender is checked when a run starts.
        sudo: bool,
        /// `Fresh` says that the next run has no history, and should be given the visible conversation.
        history: History,
    }
    optional {
        /// Why the history is `Fresh`.
        reason: String,
    }
}

report! {
    /// One entry of the audit log.
    Audited {
        time: Timestamp,
        /// `SudoOn`, `SudoOff`, `HostRun` or `Refused`.
        action: String,
        conversation: Name,
        by: Principal,
        detail: String,
    }
    optional {
        thread: PlatformId,
        sender: Sender,
        /// How many refusals the entry stands for, if more than one. `time` is that of the first.
        count: u64,
    }
}

impl Audited {
    pub fn of(run: &Run, action: &str, detail: String) -> Self {
        let RunSpec {
            conversation,
            owner,
            thread,
            sender,
            ..
        } = run.spec.clone();
        Self {
            time: Timestamp::now(),
            action: action.into(),
            conversation,
            by: owner,
            detail,
            thread,
            sender,
            count: None,
        }
    }
}
