//! The engines behind the loop's [`Engine`] seam: Podman and Docker on this host, and Kubernetes.

/// Makes a call on the chosen engine.
macro_rules! chosen {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match $self.is_cluster() {
            false => $self.local.$method($($argument),*).await,
            #[cfg(feature = "kubernetes")]
            true => $self.cluster.$method($($argument),*).await,
            #[cfg(not(feature = "kubernetes"))]
            true => Err($crate::engine::not_built()),
        }
    };
}

#[cfg(feature = "kubernetes")]
mod cluster;
mod container;
pub mod home;
pub mod local;
mod trees;
mod user;
mod volumes;

use std::{sync::Arc, time::Duration};

use berth_controllers::{
    Blueprint, ContainerName, Controller, Engine, EngineState, Fingerprint, Halted, ImageId, Listed,
};
use berth_host::layout::Layout;
use berth_specs::{
    EngineChoice, EngineInfo, ImageRef, Refusal, Role, RuntimeSpec, Settings, json::to_json,
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use self::local::Local;
use crate::{
    links::Links,
    state::{Discarded, Store},
};

#[cfg(feature = "kubernetes")]
pub use self::cluster::{Cluster, examine as examine_cluster};
pub use self::{
    container::{ARTIFACTS, BINARY, GATEWAY_SOCKET},
    user::User,
    volumes::{ListedVolume, claim_name},
};

/// The labels that Berth's containers and volumes carry. Only they prove ownership.
mod label {
    pub const INSTALL: &str = "berth.install";
    pub const CONVERSATION: &str = "berth.conversation";
    /// The install again, on conversations' containers alone, so that a listing can leave helpers out.
    pub const OWNER: &str = "berth.owner";
    pub const ROLE: &str = "berth.role";
    pub const FINGERPRINT: &str = "berth.fingerprint";
}

/// The store's facts that name the engine which holds version 0.1's HOME volumes, and the last one used.
pub const HOME_ENGINE: &str = "home-engine";
pub const LAST_ENGINE: &str = "last-engine";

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
        Self {
            name: info.name,
            socket: info.socket.clone().into(),
        }
    }
}

/// Whichever engine the Runtime names.
pub struct Engines {
    pub layout: Layout,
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
    Refusal::new(
        berth_specs::Reason::EngineUnavailable,
        "this build of Berth has no Kubernetes engine",
    )
    .remedy("Install it with: cargo install --locked --features kubernetes --path .")
}

#[cfg(not(feature = "kubernetes"))]
pub async fn examine_cluster() -> Result<EngineInfo, Refusal> {
    Err(not_built())
}

impl Engines {
    pub fn is_cluster(&self) -> bool {
        self.store
            .catalog()
            .runtime()
            .is_some_and(RuntimeSpec::is_on_cluster)
    }

    /// The engine on this host, unless the Runtime names the cluster.
    pub fn on_host(&self) -> Option<&Local> {
        (!self.is_cluster()).then_some(&self.local)
    }

    /// Takes what a reference's tag now stands for.
    pub async fn pull(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        chosen!(self.pull(reference))
    }

    /// Remembers which engine is in use. After a change, what is left on the last one is to be removed.
    async fn note_engine(&self, listed: &[Listed]) -> Result<(), Refusal> {
        let Some(current) = self.store.engine() else {
            return Ok(());
        };
        let last = self.store.json_fact::<Known>(LAST_ENGINE);
        if let Some(last) =
            last.filter(|last| ![current.name, EngineChoice::Kubernetes].contains(&last.name))
        {
            for container in self
                .links
                .known()
                .iter()
                .filter(|name| listed.iter().all(|it| it.name != **name))
            {
                let Some(conversation) = container.conversation() else {
                    continue;
                };
                let (name, socket) = (container.to_string(), last.socket.clone());
                self.store
                    .discard(
                        &conversation,
                        &Discarded::Container {
                            name,
                            engine: last.name,
                            socket,
                        },
                    )
                    .await?;
            }
        }
        self.store
            .set_fact(LAST_ENGINE, to_json(&Known::from(&current)))
            .await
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
                retry = if began.elapsed() > LAST_RETRY {
                    FIRST_RETRY
                } else {
                    LAST_RETRY.min(retry * 2)
                };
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
    let fingerprint = Fingerprint {
        hash: String::new(),
        image: ImageId(String::new()),
        fields: [].into(),
    };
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
        self.listed_cluster
            .send_if_modified(|was| std::mem::replace(was, self.is_cluster()) != *was);
        let mut listed = chosen!(self.list())?;
        // A full disk need not keep the engine from being used.
        self.note_engine(&listed).await.ok();
        let is_ours = |name: &ContainerName| name.0.ends_with(&self.store.install);
        let unlisted = self
            .links
            .alive(|name| is_ours(name) && listed.iter().all(|it| it.name != *name));
        listed.extend(
            unlisted
                .unwrap_or_default()
                .into_iter()
                .filter_map(left_behind),
        );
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
        if let Some(local) = self.on_host() {
            let kept = self.provide_homes(&settings, roles).await?;
            let blueprints = local.design(settings, image, roles, &kept).await?;
            // No engine removes a volume that a container uses, but any would make a missing one anew.
            if !blueprints
                .iter()
                .all(|blueprint| local.has_container(&blueprint.name))
            {
                for tree in &kept.trees {
                    self.must_have(&kept, tree).await?;
                }
            }
            return Ok(blueprints);
        }
        #[cfg(feature = "kubernetes")]
        {
            let blueprint = self.cluster.blueprint(
                settings.clone(),
                &image,
                &*self.plan_claims(&settings).await?,
            )?;
            // The cluster keeps a claim for as long as a Pod uses it, so a warm turn has nothing to ask.
            if self.links.link(&blueprint.name).is_none() {
                self.cluster.refuse_lost_node(&settings.name)?;
                self.check_claims(&settings).await?;
            }
            Ok(vec![blueprint])
        }
        #[cfg(not(feature = "kubernetes"))]
        Err(not_built())
    }

    fn still_holds(&self, blueprint: &Blueprint) -> bool {
        self.local.still_holds(blueprint)
    }

    async fn start(&self, blueprint: &Blueprint) -> Result<(), Refusal> {
        let settings = &blueprint.settings;
        if let Some(local) = self.on_host() {
            return local
                .start(
                    blueprint,
                    &self.store.kept(&settings.name, &settings.identity),
                )
                .await;
        }
        #[cfg(feature = "kubernetes")]
        return self
            .cluster
            .start_pod(blueprint, &*self.provide_claims(settings).await?)
            .await;
        #[cfg(not(feature = "kubernetes"))]
        Err(not_built())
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
