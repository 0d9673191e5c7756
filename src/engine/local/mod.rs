//! Podman and Docker, on this host.

mod accounts;
mod build;
mod builds;
mod choose;
mod client;
mod containers;
mod direct;
mod events;
mod helpers;
mod home;
mod mounts;
mod network;
mod request;
mod resolve;
mod tags;
mod volumes;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use berth_controllers::*;
use berth_image::install::Installed;
use berth_specs::*;
use parking_lot::Mutex;

pub use self::{
    build::{build, push, tag},
    choose::{Chooser, is_in_a_pod},
    client::{Client, Failure},
    direct::Direct,
    resolve::{built, present},
};
use super::{HOME_ENGINE, Known};
use crate::{
    images::{Hasher, Recipe},
    layout::Layout,
    links::Links,
    store::Store,
    util::to_json,
};

mod label {
    pub use crate::engine::label::*;

    pub const CONTAINER: &str = "berth.container";
    /// On a container that only keeps this volume from being pruned.
    pub const KEEPS: &str = "berth.keeps";
}

/// The store's fact that names the last engine used.
const LAST_ENGINE: &str = "last-engine";

/// An engine on this host.
pub struct Local {
    layout: Layout,
    store: Arc<Store>,
    links: Arc<Links>,
    supervisor: Installed,
    chooser: tokio::sync::Mutex<Chooser>,
    client: Mutex<Option<Arc<Client>>>,
    /// The engine's id for each container whose labels have been checked. Calls go by id, never by name.
    ids: Mutex<HashMap<ContainerName, String>>,
    hasher: Arc<Hasher>,
    preparing: tokio::sync::Mutex<()>,
    /// Held while something is made that several conversations share.
    creating_shared: tokio::sync::Mutex<()>,
    /// Read by whoever uses a helper container, so that it is not taken for one that a crash left.
    helpers: tokio::sync::RwLock<()>,
    /// Read while volumes are measured. That would keep one from being removed, or make it again.
    measuring: tokio::sync::RwLock<()>,
    marked: Mutex<std::collections::HashSet<String>>,
}

impl Local {
    pub fn new(
        layout: &Layout,
        store: Arc<Store>,
        links: Arc<Links>,
        supervisor: Installed,
        chooser: Chooser,
    ) -> Self {
        Self {
            layout: layout.clone(),
            store,
            links,
            supervisor,
            chooser: chooser.into(),
            client: Mutex::default(),
            ids: Mutex::default(),
            hasher: Arc::default(),
            preparing: Default::default(),
            creating_shared: Default::default(),
            helpers: Default::default(),
            measuring: Default::default(),
            marked: Mutex::default(),
        }
    }

    /// Where the engine keeps images and volumes, once it has answered.
    pub fn storage(&self) -> Option<PathBuf> {
        self.client.lock().as_ref().map(|client| client.host.storage.clone())
    }

    /// A conversation's workspace, as a container would get it. A run may have swapped a shared one for a link.
    pub fn checked_workspace(&self, name: &Name, identity: &Identity) -> Result<PathBuf, Refusal> {
        let (catalog, client) = (self.store.catalog(), self.client.lock().clone());
        let (socket, storage) =
            client.map(|it| (it.info.socket.clone(), it.host.storage.clone())).unwrap_or_default();
        let policy = mounts::Policy {
            layout: &self.layout,
            catalog: &catalog,
            engine_socket: socket.as_ref(),
            engine_storage: &storage,
        };
        policy.workspace(
            catalog.conversation(name).and_then(|spec| spec.workspace.as_ref()),
            &self.layout.own_workspace(name, identity),
        )
    }

    /// Pulling takes the operator's own credentials here, which the daemon does not have.
    pub async fn pull(&self, _: &ImageRef) -> Result<ImageId, Refusal> {
        let engine = self.client().await?.info.name;
        Err(Refusal::new(Reason::Unsupported, "Berth pulls only on Kubernetes")
            .remedy(format!("Use `{engine} pull`, or `berth image build`")))
    }

    /// The engine, connected to anew if the last connection broke or the Runtime now names another.
    pub async fn client(&self) -> Result<Arc<Client>, Refusal> {
        let choice =
            self.store.catalog().runtime().and_then(|runtime| runtime.engine).unwrap_or(EngineChoice::Auto);
        let usable = || {
            self.client
                .lock()
                .clone()
                .filter(|it| !it.is_broken() && [EngineChoice::Auto, it.info.name].contains(&choice))
        };
        if let Some(client) = usable() {
            return Ok(client);
        }
        let mut chooser = self.chooser.lock().await;
        if let Some(client) = usable() {
            return Ok(client);
        }
        let holder = self.store.json_fact(HOME_ENGINE).filter(|_| self.store.has_homes());
        let client = Arc::new(chooser.connect(choice, holder).await?);
        self.remove_helpers(&client).await;
        // Only `berth image` reads this, so a full disk need not keep the engine from being used.
        self.store.set_fact(LAST_ENGINE, to_json(&Known::from(&client.info))).await.ok();
        *self.client.lock() = Some(client.clone());
        Ok(client)
    }
}

impl Engine for Local {
    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.list_containers(&*self.client().await?).await
    }

    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let client = self.client().await?;
        let image = match Recipe::find(&self.store.catalog(), reference) {
            Some(recipe) => {
                let inputs =
                    self.hasher.clone().in_background(recipe, self.store.catalog(), self.layout.home.clone());
                let image = built(&client, &inputs.await?).await?;
                self.mark_as_used(&client, reference, &image).await;
                image
            }
            None => resolve::present(&client, reference).await?,
        };
        self.prepare(&client, &image).await?;
        Ok(image)
    }

    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &'static [Role],
    ) -> Result<Vec<Blueprint>, Refusal> {
        let client = self.client().await?;
        let mut blueprints = Vec::new();
        for role in roles {
            blueprints.push(self.request(&client, settings.clone(), &image, *role).await?.blueprint);
        }
        self.check_homes(&blueprints).await?;
        Ok(blueprints)
    }

    fn still_holds(&self, blueprint: &Blueprint) -> bool {
        let is_same = |(path, found): &(PathBuf, _)| mounts::glance_at(path).as_ref() == Some(found);
        blueprint.footing.as_ref().is_some_and(|footing| footing.iter().all(is_same))
    }

    async fn start(&self, blueprint: &Blueprint) -> Result<(), Refusal> {
        self.start_container(&self.client().await?, blueprint).await
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        self.stop_container(&*self.client().await?, container).await.map(|()| Halted::Kept)
    }

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        let (client, Some(id)) = (self.client().await?, self.id(container)) else { return Ok(()) };
        Ok(client.call("unpause a container", client.api.unpause_container(&id)).await?)
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.remove_container(&*self.client().await?, container).await
    }

    async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        Ok(self.cause_of_death(&*self.client().await?, container).await)
    }
}
