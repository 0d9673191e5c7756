//! The engines behind the loop's [`Engine`] seam: Podman and Docker on this host, and Kubernetes.

#[cfg(feature = "kubernetes")]
mod cluster;
mod container;
mod home;
pub mod local;
mod user;
mod volumes;

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use berth_controllers::*;
use berth_specs::*;
use serde::{Deserialize, Serialize};
use tokio::{
    io::DuplexStream,
    sync::watch,
    time::{Instant, sleep},
};

#[cfg(feature = "kubernetes")]
pub use self::cluster::{Cluster, examine as examine_cluster};
use self::local::Local;
pub use self::{
    container::{ARTIFACTS, BINARY, GATEWAY_SOCKET},
    user::User,
    volumes::Volumes,
};
use crate::{
    links::Links,
    store::{Store, Volume},
};

/// The labels that Berth's containers and volumes carry. Only they prove ownership.
mod label {
    pub const INSTALL: &str = "berth.install";
    pub const CONVERSATION: &str = "berth.conversation";
    /// On a volume that a restore made.
    pub const RESTORED: &str = "berth.restored";
    /// The install again, on conversations' containers alone, so that a listing can leave helpers out.
    pub const OWNER: &str = "berth.owner";
    pub const ROLE: &str = "berth.role";
    pub const FINGERPRINT: &str = "berth.fingerprint";
}

/// The store's fact that names the engine which holds the HOME volumes.
pub const HOME_ENGINE: &str = "home-engine";

/// The pauses between attempts to follow an engine's events.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(10);

/// An engine that has been used before.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Known {
    pub name: EngineChoice,
    pub socket: std::path::PathBuf,
}

impl From<&EngineInfo> for Known {
    fn from(info: &EngineInfo) -> Self {
        Self { name: info.name, socket: info.socket.clone().into() }
    }
}

/// Whichever engine the Runtime names.
pub struct Engines {
    pub store: Arc<Store>,
    pub links: Arc<Links>,
    pub local: Local,
    #[cfg(feature = "kubernetes")]
    pub cluster: Cluster,
    /// Whether the last listing came from the cluster.
    pub listed_cluster: watch::Sender<bool>,
}

#[cfg(not(feature = "kubernetes"))]
fn not_built() -> Refusal {
    Refusal::new(Reason::EngineUnavailable, "this build of Berth has no Kubernetes engine")
        .remedy("Install it with: cargo install --locked --features kubernetes --path .")
}

#[cfg(not(feature = "kubernetes"))]
pub async fn examine_cluster() -> Result<EngineInfo, Refusal> {
    Err(not_built())
}

/// Makes a call on the chosen engine.
macro_rules! chosen {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match $self.is_cluster() {
            false => $self.local.$method($($argument),*).await,
            #[cfg(feature = "kubernetes")]
            true => $self.cluster.$method($($argument),*).await,
            #[cfg(not(feature = "kubernetes"))]
            true => Err(not_built()),
        }
    };
}

impl Engines {
    pub fn is_cluster(&self) -> bool {
        self.store.catalog().runtime().is_some_and(RuntimeSpec::is_on_cluster)
    }

    /// The engine on this host, unless the Runtime names the cluster.
    pub fn on_host(&self) -> Option<&Local> {
        (!self.is_cluster()).then_some(&self.local)
    }

    /// Takes what a reference's tag now stands for.
    pub async fn pull(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        chosen!(self.pull(reference))
    }

    /// Events differ between engines and get lost, so each is only a hint to look.
    pub async fn follow_events(&self, controller: &Controller) {
        let (mut retry, mut switches) = (FIRST_RETRY, self.listed_cluster.subscribe());
        loop {
            let began = Instant::now();
            let read = async {
                if let Err(refusal) = chosen!(self.read_events(controller)) {
                    tracing::debug!("no engine events: {}", refusal.message);
                }
                controller.containers_changed();
                retry = if began.elapsed() > LAST_RETRY { FIRST_RETRY } else { LAST_RETRY.min(retry * 2) };
                sleep(retry).await;
            };
            tokio::select! {
                () = read => {}
                _ = switches.changed() => {}
            }
        }
    }
}

/// A container on an engine that the Runtime no longer names. Its supervisor can still stop it, so the loop
/// looks after it like any other, though only its name is known.
fn left_behind(name: ContainerName) -> Option<Listed> {
    let fingerprint = Fingerprint { hash: String::new(), image: ImageId(String::new()), fields: [].into() };
    Some(Listed {
        conversation: name.conversation()?,
        name,
        role: Role::Standard,
        fingerprint,
        state: EngineState::Running,
    })
}

impl Engine for Engines {
    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.listed_cluster.send_if_modified(|was| std::mem::replace(was, self.is_cluster()) != *was);
        let mut listed = chosen!(self.list())?;
        let unlisted = self.links.alive(|name| listed.iter().all(|it| it.name != *name));
        listed.extend(unlisted.unwrap_or_default().into_iter().filter_map(left_behind));
        Ok(listed)
    }

    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        chosen!(self.resolve(reference))
    }

    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &'static [Role],
    ) -> Result<Vec<Blueprint>, Refusal> {
        chosen!(self.design(settings, image, roles))
    }

    fn still_holds(&self, blueprint: &Blueprint) -> bool {
        self.local.still_holds(blueprint)
    }

    async fn start(&self, blueprint: &Blueprint) -> Result<(), Refusal> {
        chosen!(self.start(blueprint))
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        chosen!(self.stop(container))
    }

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        chosen!(self.unpause(container))
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        chosen!(self.remove(container))
    }

    async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        chosen!(self.post_mortem(container))
    }
}

impl Volumes for Engines {
    async fn is_ours(&self, volume: &str) -> Result<Option<bool>, Refusal> {
        chosen!(self.is_ours(volume))
    }

    async fn restored(&self) -> Result<Vec<String>, Refusal> {
        chosen!(self.restored())
    }

    async fn measure(&self, volumes: &[String]) -> Result<HashMap<String, u64>, Refusal> {
        chosen!(self.measure(volumes))
    }

    async fn read(&self, conversation: &Name, volume: &str, to: DuplexStream) -> Result<(), Refusal> {
        chosen!(self.read(conversation, volume, to))
    }

    async fn top(&self) -> Result<&'static Path, Refusal> {
        chosen!(self.top())
    }

    async fn fill(
        &self,
        conversation: &Name,
        volume: &Volume,
        beside: &[Volume],
        from: DuplexStream,
    ) -> Result<(), Refusal> {
        chosen!(self.fill(conversation, volume, beside, from))
    }

    async fn adopt(&self, conversation: &Name, all: Vec<Volume>, new: &[Volume]) -> Result<(), Refusal> {
        chosen!(self.adopt(conversation, all, new))
    }

    async fn remove_volume(&self, volume: &str) -> Result<(), Refusal> {
        chosen!(self.remove_volume(volume))
    }
}
