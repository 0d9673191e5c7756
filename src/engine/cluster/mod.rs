//! Kubernetes: a container is a Pod, and HOME and the workspace are claims that no Pod owns.
//!
//! All of it lives in one namespace, which the daemon's service account or kubeconfig names.

mod claims;
mod client;
mod helpers;
mod images;
mod manifests;
mod object;
mod pod;
mod pods;

use std::{collections::HashMap, sync::Arc, time::Duration};

use berth_controllers::{ContainerName, Halted, ImageId, Listed};
use berth_host::layout::Layout;
use berth_specs::{EngineInfo, ImageRef, Reason, Refusal};
use berth_supervisor::install::Installed;
use parking_lot::Mutex;

use self::{
    client::{Client, Kind},
    images::Pins,
    pods::Sighting,
};
use crate::{images::Hasher, links::Links, state::Store};

/// The variable that names an image with this build of `berth` on its `PATH`.
const OWN_IMAGE: &str = "BERTH_IMAGE";

pub struct Cluster {
    layout: Layout,
    store: Arc<Store>,
    links: Arc<Links>,
    supervisor: Installed,
    timeout: Duration,
    client: tokio::sync::OnceCell<Client>,
    hasher: Arc<Hasher>,
    pins: Pins,
    /// Each Pod whose labels have been checked. A delete names its uid, and so never hits a namesake.
    seen: Mutex<HashMap<ContainerName, Sighting>>,
    /// The names of the helper Pods that are in use.
    helpers: Mutex<Vec<std::sync::Weak<String>>>,
}

impl Cluster {
    pub fn new(
        layout: &Layout,
        store: Arc<Store>,
        links: Arc<Links>,
        supervisor: Installed,
        timeout: Duration,
    ) -> Self {
        Self {
            layout: layout.clone(),
            pins: Pins::load(&store),
            store,
            links,
            supervisor,
            timeout,
            client: Default::default(),
            hasher: Arc::default(),
            seen: Mutex::default(),
            helpers: Mutex::default(),
        }
    }

    async fn client(&self) -> Result<&Client, Refusal> {
        self.client
            .get_or_try_init(|| Client::connect(self.timeout))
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
pub async fn examine() -> Result<EngineInfo, Refusal> {
    let client = Client::connect(Duration::from_secs(30)).await?;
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

impl Cluster {
    pub async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.list_pods().await
    }

    pub async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        self.pinned(reference).await
    }

    pub async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        let has_ended = self.links.shut_down(container).await;
        self.delete_pod(container, has_ended)
            .await
            .map(|()| Halted::Removed)
    }

    pub async fn unpause(&self, _: &ContainerName) -> Result<(), Refusal> {
        Err(Refusal::new(Reason::Unsupported, "a Pod cannot be paused"))
    }

    pub async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.delete_pod(container, true).await
    }

    pub async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        Ok(self
            .last_seen(container)
            .map_or_else(|| "its Pod was deleted".into(), |pod| pod.cause_of_death()))
    }
}
