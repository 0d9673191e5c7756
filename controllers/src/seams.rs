//! What the loop needs from an engine and from a store.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use berth_specs::{
    Access, Catalog, Event, ImageRef, Limits, Name, Priority, Reason, Refusal, Role, Settings,
    Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::Report;
use crate::disk::{Disk, Footprint};

/// The name that Berth gives a container. It is made from the conversation, the role and the fingerprint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ContainerName(pub Arc<str>);

impl ContainerName {
    pub fn new(conversation: &Name, fingerprint: &Fingerprint, install: &str) -> Self {
        Self(format!("berth-{conversation}-{:.8}-{install}", fingerprint.hash).into())
    }

    /// What stands in for a container's name when a run's supervisor is on the host.
    pub fn on_host(run: &Name) -> Self {
        Self(format!("host-{run}").into())
    }

    pub fn is_on_host(&self) -> bool {
        self.0.starts_with("host-")
    }

    pub fn conversation(&self) -> Option<Name> {
        self.0
            .strip_prefix("berth-")?
            .rsplitn(3, '-')
            .nth(2)?
            .parse()
            .ok()
    }
}

impl fmt::Display for ContainerName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The engine's id for an image's content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageId(pub String);

/// Everything that a container cannot change without being recreated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of the normalized create request, the image id and the supervisor's protocol version.
    pub hash: String,
    pub image: ImageId,
    /// Parts of the same, kept so that status can say what differs.
    pub fields: BTreeMap<String, String>,
}

impl Fingerprint {
    /// The limits that the container was created with.
    pub fn limits(&self) -> Limits {
        fn read<T: std::str::FromStr>(fingerprint: &Fingerprint, field: &str) -> Option<T> {
            fingerprint.fields.get(field)?.parse().ok()
        }
        Limits {
            memory: read(self, "limits.memory"),
            cpus: read(self, "limits.cpus"),
            pids: read(self, "limits.pids"),
        }
    }

    /// The fields in which `other` differs, in words.
    pub fn differences(&self, other: &Self) -> String {
        let image = (self.image != other.image).then_some("image");
        let fields = self
            .fields
            .iter()
            .filter(|(field, value)| other.fields.get(*field) != Some(value));
        let fields: Vec<&str> = image
            .into_iter()
            .chain(fields.map(|(field, _)| field.as_str()))
            .collect();
        if fields.is_empty() {
            "the container's set-up".into()
        } else {
            fields.join(", ")
        }
    }
}

/// The container that one role of a conversation should have.
#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub name: ContainerName,
    pub role: Role,
    pub fingerprint: Fingerprint,
    pub settings: Arc<Settings>,
    /// The working directory, which has the same path inside as on the host.
    pub workspace: PathBuf,
    pub access: Arc<Access>,
    /// The host paths that it was designed from, each with the device and inode that it led to. `None` if
    /// more than those has to be looked at to tell that it still holds.
    pub mount_inodes: Option<Vec<(PathBuf, (u64, u64))>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineState {
    Stopped,
    /// Running, or on its way up or down.
    Running,
    Paused,
    /// A state that Berth does not know. It holds a slot, and nothing is done about it.
    Unknown,
}

/// One of this install's containers, as the engine lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: ContainerName,
    pub conversation: Name,
    pub role: Role,
    pub fingerprint: Fingerprint,
    pub state: EngineState,
}

/// What a stop leaves of a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halted {
    /// It can be started again.
    Kept,
    Removed,
}

/// A call to an engine that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineError {
    pub kind: EngineErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineErrorKind {
    /// No answer came, so the call may still take effect.
    Unreachable,
    /// The engine is overloaded, or reports a fault of its own.
    Unhealthy,
    /// The daemon's account may not make the call.
    Denied,
    /// A name is taken, or an object is in use or in the wrong state.
    Conflict,
    /// The engine works, and will not take this request.
    Rejected,
}

impl EngineError {
    pub fn unreachable(message: impl fmt::Display) -> Self {
        Self {
            kind: EngineErrorKind::Unreachable,
            message: message.to_string(),
        }
    }

    /// An answer with this HTTP status, which every engine uses in the same sense.
    pub fn answered(status: u16, message: impl fmt::Display) -> Self {
        let kind = match status {
            401 | 403 => EngineErrorKind::Denied,
            409 => EngineErrorKind::Conflict,
            408 | 429 => EngineErrorKind::Unhealthy,
            400..500 => EngineErrorKind::Rejected,
            _ => EngineErrorKind::Unhealthy,
        };
        Self {
            kind,
            message: message.to_string(),
        }
    }
}

/// Only `EngineUnavailable` clears once the engine answers again. The other reasons concern one conversation,
/// and show until a start succeeds.
impl From<EngineError> for Refusal {
    fn from(error: EngineError) -> Self {
        let (reason, remedy) = match error.kind {
            EngineErrorKind::Unreachable | EngineErrorKind::Unhealthy => (
                Reason::EngineUnavailable,
                "See that the engine is running. Run: berth doctor",
            ),
            EngineErrorKind::Denied => (Reason::EngineUnavailable, "Run: berth doctor"),
            EngineErrorKind::Conflict => (
                Reason::EngineConflict,
                "Try again. If it persists, remove or rename what is in the way",
            ),
            EngineErrorKind::Rejected => (Reason::EngineRejected, "Run: berth doctor"),
        };
        Self::new(reason, error.message).remedy(remedy)
    }
}

/// A container engine. Every call ends in bounded time, and may be repeated after a crash.
///
/// A call fails with Berth's own refusal, such as `ImageMissing`, or with one made from an [`EngineError`].
pub trait Engine: Send + Sync + 'static {
    /// Every container of this install that belongs to a conversation.
    fn list(&self) -> impl Future<Output = Result<Vec<Listed>, Refusal>> + Send;

    /// The image that new containers of `reference` are to run.
    fn resolve(
        &self,
        reference: &ImageRef,
    ) -> impl Future<Output = Result<ImageId, Refusal>> + Send;

    /// Checks what the host has to provide, and describes the container of each of `roles`.
    fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &'static [Role],
    ) -> impl Future<Output = Result<Vec<Blueprint>, Refusal>> + Send;

    /// Whether the blueprint's `mount_inodes` are known, at a glance, to be as they were. It never waits.
    fn still_holds(&self, _: &Blueprint) -> bool {
        false
    }

    /// Creates the container unless it exists, and starts it. Succeeds only once its supervisor has
    /// dialled in, and its mounts and limits are confirmed.
    fn start(&self, blueprint: &Blueprint) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Succeeds only once the engine no longer counts the container as running.
    fn stop(
        &self,
        container: &ContainerName,
    ) -> impl Future<Output = Result<Halted, Refusal>> + Send;

    fn unpause(
        &self,
        container: &ContainerName,
    ) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Removes a stopped container, or what is left of one that is gone. Storage is kept.
    fn remove(&self, container: &ContainerName)
    -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Has the supervisor stop every process until [`thaw`](Self::thaw), or until it loses its connection. Says
    /// whether it has confirmed that.
    fn freeze(&self, container: &ContainerName) -> impl Future<Output = bool> + Send;

    /// It never waits. Whatever the supervisor is asked afterwards comes after it.
    fn thaw(&self, container: &ContainerName);

    /// The disks that conversations can write to. One that does not answer is given as it last was.
    fn disks(&self) -> impl Future<Output = Vec<Disk>> + Send;

    /// What the conversation keeps, on the host and in its containers.
    fn measure(&self, conversation: &Name) -> impl Future<Output = Footprint> + Send;

    /// Has the supervisor stop the processes that it has now, and tells their runs `why`. With `None`, they go on.
    /// Unlike a freeze, this lets new runs start, and outlasts the daemon. It never waits.
    fn pause_runs(&self, container: &ContainerName, why: Option<&str>);

    /// Why a container died, such as "out of memory".
    fn post_mortem(
        &self,
        container: &ContainerName,
    ) -> impl Future<Output = Result<String, Refusal>> + Send;
}

/// Where desired state comes from and status goes. No call waits for a disk.
pub trait Store: Send + Sync + 'static {
    fn catalog(&self) -> Catalog;

    /// When the conversation's last lease ended, as last published.
    fn last_active(&self, conversation: &Name) -> Option<Timestamp>;

    fn publish(&self, report: Report);

    fn record(&self, event: Event);

    fn measure(&self, _: Measure) {}
}

/// What the loop counts and times.
#[derive(Clone, Copy, Debug)]
pub enum Measure {
    Reconciled,
    Evicted,
    Refused(Reason),
    Waited(Priority, Duration),
    Woke(Duration),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_engine_that_cannot_serve_is_unavailable() {
        let reason = |error: EngineError| Refusal::from(error).reason;
        assert_eq!(
            reason(EngineError::unreachable("timed out")),
            Reason::EngineUnavailable
        );
        for (status, expected) in [
            (400, Reason::EngineRejected),
            (403, Reason::EngineUnavailable),
            (404, Reason::EngineRejected),
            (409, Reason::EngineConflict),
            (422, Reason::EngineRejected),
            (429, Reason::EngineUnavailable),
            (500, Reason::EngineUnavailable),
            (503, Reason::EngineUnavailable),
        ] {
            assert_eq!(
                reason(EngineError::answered(status, "no")),
                expected,
                "{status}"
            );
        }
    }
}
