//! What Berth needs of an engine. Every call ends in bounded time, and may be repeated after a crash.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use berth_controllers::{Blueprint, ContainerName, Halted, ImageId, Listed};
use berth_specs::{EngineInfo, ImageRef, Name, Reason, Refusal, Role, Settings};
use tokio::io::DuplexStream;

use crate::{Holds, Kept, ListedVolume, Place};

pub trait Engine: Containers + Images + Volumes {}

impl<T: Containers + Images + Volumes> Engine for T {}

/// What an engine's event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Changed {
    Containers,
    Images,
}

#[async_trait]
pub trait Containers: Send + Sync {
    /// Connects, unless it is connected.
    async fn info(&self) -> Result<EngineInfo, Refusal>;

    /// Every container of this install that belongs to a conversation.
    async fn list(&self) -> Result<Vec<Listed>, Refusal>;

    /// Checks what the host has to provide, and describes the container of each of `roles`. `kept` has a place
    /// for each tree that they mount.
    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &[Role],
        kept: &Arc<Kept>,
    ) -> Result<Vec<Blueprint>, Refusal>;

    /// Creates the container unless it exists, and starts it. Succeeds only once its supervisor is connected.
    /// In a workspace that is a claim, only the artifacts of `kept_runs` stay.
    async fn start(
        &self,
        blueprint: &Blueprint,
        kept: &Arc<Kept>,
        kept_runs: &[Name],
    ) -> Result<(), Refusal>;

    /// Succeeds only once the engine no longer counts the container as running.
    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal>;

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal>;

    /// Removes a stopped container, or what is left of one that is gone. Storage is kept.
    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal>;

    /// Why a container died, such as "out of memory".
    async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal>;

    /// Removes the network that was made for this conversation alone, if there is one.
    async fn remove_network(&self, _conversation: &Name) -> Result<(), Refusal> {
        Ok(())
    }

    /// Passes events on until their stream breaks. They differ between engines and get lost, so each is only
    /// a hint to look.
    async fn read_events(&self, notify: &(dyn Fn(Changed) + Sync)) -> Result<(), Refusal>;
}

/// An image on this host.
#[derive(Clone, Debug)]
pub struct StoredImage {
    pub id: ImageId,
    pub size: u64,
    /// Its repository, if it is a build that this install has used.
    pub build_of: Option<String>,
    pub(crate) tags: Vec<String>,
}

#[async_trait]
pub trait Images: Send + Sync {
    /// The image that new containers of `reference` are to run.
    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal>;

    /// Takes what a reference's tag now stands for.
    async fn pull(&self, reference: &ImageRef) -> Result<ImageId, Refusal>;

    /// What each tag stands for, on an engine that does not remember that itself. The caller stores this before
    /// it uses an answer of `resolve` or `pull`, and gives it back in the next [`Context`](crate::Context).
    fn pins(&self) -> Option<Arc<str>> {
        None
    }

    async fn stored_images(&self) -> Result<Vec<StoredImage>, Refusal> {
        Ok(Vec::new())
    }

    /// Gives up this install's claim on one of the stored builds, and removes it unless another has tagged it.
    async fn release_build(&self, _image: &StoredImage) -> Result<(), Refusal> {
        Err(unsupported("store builds"))
    }
}

/// HOMEs and workspaces. An engine that keeps all of them in folders on this host needs only the first two.
#[async_trait]
pub trait Volumes: Send + Sync {
    /// The trees on record that the containers of `roles` mount.
    fn trees_for(&self, roles: &[Role]) -> Vec<Holds> {
        roles.iter().map(|role| Holds::home_of(*role)).collect()
    }

    /// A conversation's workspace on this host, as a container would get it. A run may have swapped a shared
    /// one for a link. It blocks.
    fn checked_workspace(&self, kept: &Kept) -> Result<PathBuf, Refusal>;

    /// Where a new tree goes. `tag` sets it apart from one that it is to replace.
    fn new_place(&self, _kept: &Kept, _holds: Holds, _tag: Option<&str>) -> Place {
        Place::Folder
    }

    /// Where the engine keeps images and volumes on this host, once it has answered.
    fn storage_folder(&self) -> Option<PathBuf> {
        None
    }

    /// Whether the container is known to keep its volumes from being removed, so that nobody need ask for them.
    fn holds_its_volumes(&self, _container: &ContainerName) -> bool {
        false
    }

    /// This install's volumes or claims.
    async fn list_volumes(&self) -> Result<Vec<ListedVolume>, Refusal> {
        Ok(Vec::new())
    }

    /// Whether this install made the volume. `None` if there is none of that name.
    async fn is_ours(&self, _volume: &str) -> Result<Option<bool>, Refusal> {
        Ok(None)
    }

    /// Makes the empty volume that `new_place` has named. Fails if the name is a stranger's.
    async fn create_volume(
        &self,
        _kept: &Kept,
        _holds: Holds,
        _volume: &str,
    ) -> Result<(), Refusal> {
        Err(unsupported("make volumes"))
    }

    /// Whether the volume has never held a file and is not what the Runtime asks for by now, as after a typing
    /// mistake. It is then to make way for a new one.
    async fn is_misconceived(&self, _volume: &str, _holds: Holds) -> Result<bool, Refusal> {
        Ok(false)
    }

    /// The folder that holds a volume's files, if this account may open it.
    async fn volume_folder(&self, _volume: &str) -> Result<Option<PathBuf>, Refusal> {
        Ok(None)
    }

    /// Has a helper [serve](berth_supervisor::files::serve) the files in the first of `volumes`, until `connection`
    /// closes. It runs where all of them can be mounted, beside the other containers of `group`.
    async fn serve_volume(
        &self,
        _volumes: &[String],
        _group: &str,
        _connection: DuplexStream,
    ) -> Result<(), Refusal> {
        Err(unsupported("read volumes"))
    }

    /// Removes a volume if it is this install's, and returns once its name is free.
    async fn remove_volume(&self, _volume: &str) -> Result<(), Refusal> {
        Ok(())
    }

    /// Removes what version 0.1 kept its volumes with, once the last of them has gone.
    async fn remove_keepers(&self) -> Result<(), Refusal> {
        Ok(())
    }
}

fn unsupported(what: &str) -> Refusal {
    Refusal::new(Reason::Unsupported, format!("this engine does not {what}"))
}
