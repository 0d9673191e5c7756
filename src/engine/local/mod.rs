//! Podman and Docker, on this host.

mod accounts;
mod build;
mod builds;
mod choose;
mod client;
mod containers;
mod direct;
mod events;
mod mounts;
mod network;
mod request;
mod resolve;
mod tags;
mod volumes;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use berth_controllers::{Blueprint, ContainerName, Halted, ImageId, Listed};
use berth_host::{files::storage_failed, layout::Layout};
use berth_specs::{EngineChoice, ImageRef, Reason, Refusal, Role, Settings};
use berth_supervisor::install::Installed;
use parking_lot::Mutex;

use super::{HOME_ENGINE, Known, LAST_ENGINE};
use crate::{
    images::{Hasher, Recipe},
    links::Links,
    state::{Kept, Place, Store},
};

pub use self::{
    build::{build, push, tag},
    choose::{Chooser, is_in_a_pod},
    client::{Client, Failure},
    direct::Direct,
    resolve::{built, present},
};

mod label {
    pub use crate::engine::label::*;

    pub const CONTAINER: &str = "berth.container";
    /// On a container with which version 0.1 kept this volume from being pruned.
    pub const KEEPS: &str = "berth.keeps";
}

/// How long an engine that is no longer in use gets to answer.
const OTHER_ENGINE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);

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
            marked: Mutex::default(),
        }
    }

    /// Where the engine keeps images and volumes, once it has answered.
    pub fn storage(&self) -> Option<PathBuf> {
        self.client
            .lock()
            .as_ref()
            .map(|client| client.host.storage.clone())
    }

    /// A conversation's workspace, as a container would get it. A run may have swapped a shared one for a link.
    pub fn checked_workspace(&self, kept: &Kept) -> Result<PathBuf, Refusal> {
        let (catalog, client) = (self.store.catalog(), self.client.lock().clone());
        let (socket, storage) = client
            .map(|it| (it.info.socket.clone(), it.host.storage.clone()))
            .unwrap_or_default();
        let policy = mounts::Policy {
            layout: &self.layout,
            catalog: &catalog,
            engine_socket: socket.as_ref(),
            engine_storage: &storage,
        };
        policy.workspace(
            catalog
                .conversation(&kept.name)
                .and_then(|spec| spec.workspace.as_ref()),
            &self.layout.own_workspace(&kept.folder, &kept.identity),
        )
    }

    /// Pulling takes the operator's own credentials here, which the daemon does not have.
    pub async fn pull(&self, _: &ImageRef) -> Result<ImageId, Refusal> {
        let engine = self.client().await?.info.name;
        Err(
            Refusal::new(Reason::Unsupported, "Berth pulls only on Kubernetes")
                .remedy(format!("Use `{engine} pull`, or `berth image build`")),
        )
    }

    /// The engine, connected to anew if the last connection broke or the Runtime now names another.
    pub async fn client(&self) -> Result<Arc<Client>, Refusal> {
        let choice = self
            .store
            .catalog()
            .runtime()
            .and_then(|runtime| runtime.engine)
            .unwrap_or(EngineChoice::Auto);
        let usable = || {
            self.client.lock().clone().filter(|it| {
                !it.is_broken() && [EngineChoice::Auto, it.info.name].contains(&choice)
            })
        };
        if let Some(client) = usable() {
            return Ok(client);
        }
        let mut chooser = self.chooser.lock().await;
        if let Some(client) = usable() {
            return Ok(client);
        }
        let holder = if self
            .store
            .has_tree(|place| matches!(place, Place::Claim(_)))
        {
            Some(Known {
                name: EngineChoice::Kubernetes,
                socket: PathBuf::new(),
            })
        } else {
            self.store
                .json_fact(HOME_ENGINE)
                .filter(|_| self.store.has_tree(|place| *place != Place::Folder))
        };
        let last = self
            .store
            .json_fact(LAST_ENGINE)
            .filter(|_| self.store.has_tree(|_| true));
        let client = Arc::new(chooser.connect(choice, holder, last).await?);
        self.remove_helpers(&client).await;
        *self.client.lock() = Some(client.clone());
        Ok(client)
    }

    /// Removes a stopped container of this install from an engine that is no longer in use.
    pub async fn remove_from_other_engine(
        &self,
        engine: Known,
        container: &str,
    ) -> Result<(), Refusal> {
        // The Runtime may name it again, and the loop then looks after its containers.
        if self
            .store
            .engine()
            .is_some_and(|current| current.name == engine.name)
        {
            return Ok(());
        }
        let folder = tempfile::tempdir().map_err(storage_failed)?;
        let mut chooser = Chooser::new(folder.path().join("podman.sock"), OTHER_ENGINE_TIMEOUT);
        let client = chooser.connect_to(&engine).await?;
        for found in self.summaries(&client, label::CONTAINER, container).await? {
            if !found.is_stopped() {
                return Err(Refusal::new(
                    Reason::Busy,
                    format!("it is still up on {}", engine.name),
                ));
            }
            client::remove_by_force(&client, &found.id).await?;
        }
        Ok(())
    }

    pub fn has_container(&self, container: &ContainerName) -> bool {
        self.id(container).is_some()
    }

    pub async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.list_containers(&*self.client().await?).await
    }

    pub async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let client = self.client().await?;
        let image = match Recipe::find(&self.store.catalog(), reference) {
            Some(recipe) => {
                let inputs = self.hasher.clone().in_background(
                    recipe,
                    self.store.catalog(),
                    self.layout.home.clone(),
                );
                let image = built(&client, &inputs.await?).await?;
                self.mark_as_used(&client, reference, &image).await;
                image
            }
            None => resolve::present(&client, reference).await?,
        };
        self.prepare(&client, &image).await?;
        Ok(image)
    }

    pub async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &'static [Role],
        kept: &Arc<Kept>,
    ) -> Result<Vec<Blueprint>, Refusal> {
        let client = self.client().await?;
        let mut blueprints = Vec::new();
        for role in roles {
            blueprints.push(
                self.request(&client, settings.clone(), &image, *role, kept)
                    .await?
                    .blueprint,
            );
        }
        Ok(blueprints)
    }

    pub fn still_holds(&self, blueprint: &Blueprint) -> bool {
        let is_same =
            |(path, found): &(PathBuf, _)| mounts::glance_at(path).as_ref() == Some(found);
        blueprint
            .footing
            .as_ref()
            .is_some_and(|footing| footing.iter().all(is_same))
    }

    pub async fn start(&self, blueprint: &Blueprint, kept: &Arc<Kept>) -> Result<(), Refusal> {
        self.start_container(&self.client().await?, blueprint, kept)
            .await
    }

    pub async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        self.stop_container(&*self.client().await?, container)
            .await
            .map(|()| Halted::Kept)
    }

    pub async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        let (client, Some(id)) = (self.client().await?, self.id(container)) else {
            return Ok(());
        };
        Ok(client
            .call("unpause a container", client.api.unpause_container(&id))
            .await?)
    }

    pub async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.remove_container(&*self.client().await?, container)
            .await
    }

    pub async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        Ok(self.cause_of_death(&*self.client().await?, container).await)
    }
}
