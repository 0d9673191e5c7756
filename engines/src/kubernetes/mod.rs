//! Kubernetes: a container is a Pod, and HOME and the workspace are claims that no Pod owns.
//!
//! All of it lives in one namespace, which the daemon's service account or kubeconfig names.

mod claims;
mod client;
mod dialer;
mod helpers;
mod images;
mod manifests;
mod object;
mod pod;
mod pods;

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use berth_controllers::{Blueprint, ContainerName, Halted, ImageId, Listed};
use berth_specs::{EngineInfo, Name, Reason, Refusal, Role, Settings};
use parking_lot::Mutex;

use self::{
    client::{ClusterClient, Kind},
    images::Pins,
    pods::Observation,
};
use crate::{Changed, Containers, Context, Kept, images::Hasher};

pub use self::dialer::{Dialer, pod_secret};

/// The variable that names an image with this build of `berth` on its `PATH`.
const OWN_IMAGE: &str = "BERTH_IMAGE";

pub struct Cluster {
    context: Context,
    client: tokio::sync::OnceCell<ClusterClient>,
    hasher: Arc<Hasher>,
    pins: Pins,
    /// Each Pod whose labels have been checked. A delete names its uid, and so never hits a namesake.
    seen: Mutex<HashMap<ContainerName, Observation>>,
    /// The names of the helper Pods that are in use.
    helpers: Mutex<Vec<std::sync::Weak<String>>>,
}

impl Cluster {
    pub fn new(context: Context) -> Self {
        Self {
            pins: Pins::load(context.pins.as_deref()),
            context,
            client: Default::default(),
            hasher: Arc::default(),
            seen: Mutex::default(),
            helpers: Mutex::default(),
        }
    }

    async fn client(&self) -> Result<&ClusterClient, Refusal> {
        self.client
            .get_or_try_init(|| ClusterClient::connect(self.context.timeout))
            .await
    }
}

fn own_image() -> Result<String, Refusal> {
    std::env::var(OWN_IMAGE)
        .ok()
        .filter(|image| !image.is_empty())
        .ok_or_else(|| {
            Refusal::new(
                Reason::EngineUnavailable,
                "Pods get their supervisor from Berth's own image, and none is named",
            )
            .remedy(format!("Set {OWN_IMAGE} for the daemon"))
        })
}

/// For `berth doctor`: whether the cluster answers, and lets the daemon do all that it needs to.
pub async fn examine(timeout: Duration) -> Result<EngineInfo, Refusal> {
    let client = ClusterClient::connect(timeout).await?;
    let needs: [(Kind, &[&str]); 4] = [
        (Kind::Pod, &["create", "delete", "get", "list", "watch"]),
        (Kind::Claim, &["create", "delete", "get", "list"]),
        (Kind::Policy, &["create", "patch"]),
        (Kind::Secret, &["create"]),
    ];
    for (kind, verbs) in needs {
        for verb in verbs {
            client.check_access(verb, kind).await?;
        }
    }
    own_image().map(|_| client.info)
}

#[async_trait]
impl Containers for Cluster {
    async fn info(&self) -> Result<EngineInfo, Refusal> {
        Ok(self.client().await?.info.clone())
    }

    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.list_pods().await
    }

    /// A Pod has only the standard role.
    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        _: &[Role],
        kept: &Arc<Kept>,
    ) -> Result<Vec<Blueprint>, Refusal> {
        let blueprint = self.blueprint(settings, &image, kept)?;
        if !self.context.supervisors.is_connected(&blueprint.name) {
            self.refuse_lost_node(&blueprint.settings.name)?;
        }
        Ok(vec![blueprint])
    }

    async fn start(
        &self,
        blueprint: &Blueprint,
        kept: &Arc<Kept>,
        kept_runs: &[Name],
    ) -> Result<(), Refusal> {
        self.start_pod(blueprint, kept, kept_runs).await
    }

    async fn read_events(&self, notify: &(dyn Fn(Changed) + Sync)) -> Result<(), Refusal> {
        self.read_pod_events(notify).await
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        let has_ended = self.context.supervisors.shut_down(container).await;
        self.delete_pod(container, has_ended)
            .await
            .map(|()| Halted::Removed)
    }

    async fn unpause(&self, _: &ContainerName) -> Result<(), Refusal> {
        Err(Refusal::new(Reason::Unsupported, "a Pod cannot be paused"))
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.delete_pod(container, true).await
    }

    async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        Ok(self
            .last_seen(container)
            .map_or_else(|| "its Pod was deleted".into(), |pod| pod.cause_of_death()))
    }
}
