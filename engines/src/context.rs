//! What the daemon gives an engine to work with.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use berth_controllers::ContainerName;
use berth_host::layout::Layout;
use berth_specs::{Catalog, EngineChoice, EngineInfo, Refusal};
use berth_supervisor::{
    install::Installed,
    protocol::{Link, Ticket},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone)]
pub struct Context {
    /// A random id that every container and claim of this install carries.
    pub install: String,
    pub layout: Layout,
    /// The copy of Berth that containers run as PID 1.
    pub supervisor: Installed,
    pub supervisors: Arc<dyn Supervisors>,
    /// The records as they are declared by now.
    pub catalog: watch::Receiver<Catalog>,
    pub earlier: watch::Receiver<Earlier>,
    /// What [`Images::pins`](crate::Images::pins) said last, before the daemon restarted.
    pub pins: Option<String>,
    /// How long one call to the engine may take.
    pub timeout: Duration,
}

impl Context {
    pub fn catalog(&self) -> Catalog {
        self.catalog.borrow().clone()
    }
}

/// An engine that has been used before.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Known {
    pub name: EngineChoice,
    pub socket: PathBuf,
}

impl Known {
    /// Whether its stopped containers stay on it after the Runtime has named another. A stopped Pod is deleted.
    pub fn keeps_stopped_containers(&self) -> bool {
        self.name != EngineChoice::Kubernetes
    }
}

impl From<&EngineInfo> for Known {
    fn from(info: &EngineInfo) -> Self {
        Self {
            name: info.name,
            socket: info.socket.clone().into(),
        }
    }
}

/// What an install's past says about the engine to take, when the Runtime leaves the choice open.
#[derive(Clone, Debug, Default)]
pub struct Earlier {
    /// Whether any HOME or workspace is in a claim.
    pub has_claims: bool,
    /// The engine that still holds HOMEs in volumes.
    pub has_volumes: Option<Known>,
    /// The engine that was used last, and so has the images.
    pub last: Option<Known>,
}

/// How a container's supervisor stands with the daemon.
#[derive(Clone, Debug, Default)]
pub enum Presence {
    #[default]
    Absent,
    Connected(Link),
    /// It dialled in, but its container is not what was asked for.
    Rejected(Refusal),
    /// It is a Pod that its NetworkPolicy does not isolate, or not yet.
    #[cfg(feature = "kubernetes")]
    Exposed,
}

/// The daemon's connections to supervisors, as far as an engine needs them to start and stop containers.
#[async_trait]
pub trait Supervisors: Send + Sync {
    /// Gets ready for a container on this host that is about to start.
    fn expect(
        &self,
        container: &ContainerName,
        ticket: Ticket,
    ) -> io::Result<watch::Receiver<Presence>>;

    /// Takes back the ticket of a container whose start has failed, so that it exits if it starts after all.
    fn turn_away(&self, container: &ContainerName);

    /// Keeps a connection to the Pod from now on.
    #[cfg(feature = "kubernetes")]
    fn call(&self, pod: &ContainerName, address: std::net::IpAddr) -> io::Result<()>;

    /// What each Pod's key is derived from.
    #[cfg(feature = "kubernetes")]
    fn pod_secret(&self) -> String;

    fn presence(&self, container: &ContainerName) -> watch::Receiver<Presence>;

    fn is_connected(&self, container: &ContainerName) -> bool;

    /// Tells the supervisor to end its container, and says whether it did.
    async fn shut_down(&self, container: &ContainerName) -> bool;

    /// Clears away what was kept for a container that no longer exists.
    fn close(&self, container: &ContainerName) -> io::Result<()>;

    /// The same for every container that is not listed, and that nobody has touched for a while.
    fn close_unlisted(&self, is_listed: &dyn Fn(&ContainerName) -> bool);
}
