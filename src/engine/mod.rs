//! Podman and Docker, behind the loop's [`Engine`] seam.

mod accounts;
mod build;
mod choose;
mod client;
mod containers;
mod direct;
mod events;
mod home;
mod mounts;
mod network;
mod request;
mod resolve;

use std::{collections::HashMap, sync::Arc};

use berth_controllers::*;
use berth_specs::*;
use parking_lot::Mutex;

pub use self::{
    build::{build, tag},
    choose::{Chooser, Known},
    client::{Client, Failure},
    direct::Direct,
    request::{ARTIFACTS, BINARY, GATEWAY_SOCKET},
    resolve::built,
};
use crate::{
    images::{Hasher, Recipe},
    layout::Layout,
    links::{Installed, Links},
    store::Store,
    util::{blocking, to_json},
};

/// The labels that Berth's containers and volumes carry. Only they prove ownership.
mod label {
    pub const INSTALL: &str = "berth.install";
    pub const CONVERSATION: &str = "berth.conversation";
    pub const CONTAINER: &str = "berth.container";
    pub const ROLE: &str = "berth.role";
    pub const FINGERPRINT: &str = "berth.fingerprint";
}

/// The store's facts about the engine: the last one used, and the one that holds the HOME volumes.
pub const LAST_ENGINE: &str = "last-engine";
pub const HOME_ENGINE: &str = "home-engine";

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
    networking: tokio::sync::Mutex<()>,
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
            networking: Default::default(),
        }
    }

    /// Where the engine keeps images and volumes, once it has answered.
    pub fn storage(&self) -> Option<std::path::PathBuf> {
        self.client.lock().as_ref().map(|client| client.host.storage.clone())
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
        let holder = self.store.fact(HOME_ENGINE).filter(|_| self.store.has_homes());
        let client =
            Arc::new(chooser.connect(choice, holder.and_then(|it| serde_json::from_str(&it).ok())).await?);
        self.remove_helpers(&client).await;
        self.store.set_engine(client.info.clone());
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
                let (hasher, catalog, home) =
                    (self.hasher.clone(), self.store.catalog(), self.layout.home.clone());
                built(&client, &blocking(move || hasher.inputs(&recipe, &catalog, &home)).await?).await?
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
        self.check_homes(&client, &blueprints).await?;
        Ok(blueprints)
    }

    async fn start(&self, blueprint: &Blueprint) -> Result<(), Refusal> {
        self.start_container(&self.client().await?, blueprint).await
    }

    async fn stop(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.stop_container(&*self.client().await?, container).await
    }

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        let (client, Some(id)) = (self.client().await?, self.id(container)) else { return Ok(()) };
        Ok(client.call("unpause a container", client.api.unpause_container(&id)).await?)
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.remove_container(&*self.client().await?, container).await
    }

    async fn post_mortem(&self, container: &ContainerName) -> String {
        match self.client().await {
            Ok(client) => self.cause_of_death(&client, container).await,
            Err(refusal) => refusal.message,
        }
    }
}
