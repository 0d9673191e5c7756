//! Podman and Docker, on this host.

mod accounts;
mod build;
mod choose;
mod client;
mod containers;
mod events;
mod images;
mod network;
mod request;
mod resolve;
mod tags;
mod volumes;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use berth_controllers::{Blueprint, ContainerName, Halted, ImageId, Listed};
use berth_host::files::storage_failed;
use berth_specs::{EngineChoice, EngineInfo, Name, Reason, Refusal, Role, Settings};
use parking_lot::Mutex;

pub use self::{
    build::{build, push, tag},
    choose::{Chooser, is_in_a_pod, usual_sockets},
    client::EngineClient,
    resolve::{built, present},
};
use self::{
    client::{Failure, remove_by_force},
    containers::summaries,
};
use crate::{Changed, Containers, Context, Kept, Known, images::Hasher, label};

/// How long an engine that is no longer in use gets to answer.
const OTHER_ENGINE_TIMEOUT: Duration = Duration::from_secs(15);

/// An engine on this host.
pub struct Local {
    context: Context,
    chooser: tokio::sync::Mutex<Chooser>,
    client: Mutex<Option<Arc<EngineClient>>>,
    /// The engine's id for each container whose labels have been checked. Calls go by id, never by name.
    ids: Mutex<HashMap<ContainerName, String>>,
    hasher: Arc<Hasher>,
    preparing: tokio::sync::Mutex<()>,
    /// Held while something is made that several conversations share.
    creating_shared: tokio::sync::Mutex<()>,
    /// Read by whoever uses a helper container, so that it is not taken for one that a crash left.
    helpers: tokio::sync::RwLock<()>,
    /// The builds that carry this install's tag.
    marked: Mutex<HashSet<String>>,
}

impl Local {
    pub fn new(context: Context) -> Self {
        Self {
            chooser: Chooser::new(context.layout.podman_socket(), context.timeout).into(),
            context,
            client: Mutex::default(),
            ids: Mutex::default(),
            hasher: Arc::default(),
            preparing: Default::default(),
            creating_shared: Default::default(),
            helpers: Default::default(),
            marked: Mutex::default(),
        }
    }

    /// The engine, connected to anew if the last connection broke or the Runtime now names another.
    async fn client(&self) -> Result<Arc<EngineClient>, Refusal> {
        let choice = self
            .context
            .catalog
            .borrow()
            .runtime()
            .and_then(|runtime| runtime.engine);
        let choice = choice.unwrap_or(EngineChoice::Auto);
        if let Some(client) = self.usable_client(choice) {
            return Ok(client);
        }
        let mut chooser = self.chooser.lock().await;
        if let Some(client) = self.usable_client(choice) {
            return Ok(client);
        }
        let earlier = self.context.earlier.borrow().clone();
        let client = Arc::new(chooser.connect(choice, earlier).await?);
        self.remove_helpers(&client).await;
        *self.client.lock() = Some(client.clone());
        Ok(client)
    }

    fn usable_client(&self, choice: EngineChoice) -> Option<Arc<EngineClient>> {
        let client = self.client.lock().clone()?;
        let is_chosen = choice == EngineChoice::Auto || choice == client.info.name;
        (is_chosen && !client.is_broken()).then_some(client)
    }
}

/// Removes a stopped container of `install` from an engine that is no longer in use.
pub async fn remove_from_other_engine(
    engine: &Known,
    install: &str,
    container: &str,
) -> Result<(), Refusal> {
    let folder = tempfile::tempdir().map_err(storage_failed)?;
    let mut chooser = Chooser::new(folder.path().join("podman.sock"), OTHER_ENGINE_TIMEOUT);
    let client = chooser.connect_to(engine).await?;
    for found in summaries(&client, install, label::CONTAINER, container).await? {
        if !found.is_stopped() {
            return Err(Refusal::new(
                Reason::Busy,
                format!("it is still up on {}", engine.name),
            ));
        }
        remove_by_force(&client, &found.id).await?;
    }
    Ok(())
}

#[async_trait]
impl Containers for Local {
    async fn info(&self) -> Result<EngineInfo, Refusal> {
        Ok(self.client().await?.info.clone())
    }

    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.list_containers(&*self.client().await?).await
    }

    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &[Role],
        kept: &Arc<Kept>,
    ) -> Result<Vec<Blueprint>, Refusal> {
        let client = self.client().await?;
        let mut blueprints = Vec::new();
        for role in roles {
            let request = self
                .request(&client, settings.clone(), &image, *role, kept)
                .await?;
            blueprints.push(request.blueprint);
        }
        Ok(blueprints)
    }

    async fn start(
        &self,
        blueprint: &Blueprint,
        kept: &Arc<Kept>,
        _: &[Name],
    ) -> Result<(), Refusal> {
        self.start_container(&self.client().await?, blueprint, kept)
            .await
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        let client = self.client().await?;
        self.stop_container(&client, container).await?;
        Ok(Halted::Kept)
    }

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        let client = self.client().await?;
        if let Some(id) = self.id(container) {
            client
                .call("unpause a container", client.api.unpause_container(&id))
                .await?;
        }
        Ok(())
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.remove_container(&*self.client().await?, container)
            .await
    }

    async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        Ok(self.cause_of_death(&*self.client().await?, container).await)
    }

    async fn remove_network(&self, conversation: &Name) -> Result<(), Refusal> {
        self.remove_own_network(&*self.client().await?, conversation)
            .await;
        Ok(())
    }

    async fn read_events(&self, notify: &(dyn Fn(Changed) + Sync)) -> Result<(), Refusal> {
        events::read(&*self.client().await?, &self.context.install, notify).await
    }
}
