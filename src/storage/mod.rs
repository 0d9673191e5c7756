//! What conversations keep on disk: measuring it, clearing it, and copying it.

pub mod archive;
mod backup;
pub mod disk;
pub mod markers;
mod prune;
mod purge;
pub mod relocate;
mod restore;
mod usage;

use std::{sync::Arc, time::Duration};

use berth_controllers::{ContainerName, Controller, Held, Hold, Request};
use berth_image::protocol::{Control, Link};
use berth_specs::*;

use self::archive::Part;
use crate::{
    engine::{Engines, Volumes},
    layout::{Layout, MARKER},
    links::Links,
    runs::Runs,
    store::{Holds, Store},
    wire::Removal,
};

/// The store's fact that names the volumes which restores have replaced, until they are removed.
const REPLACED: &str = "replaced-volumes";

pub struct Storage {
    pub layout: Layout,
    pub store: Arc<Store>,
    pub controller: Controller,
    pub engine: Arc<Engines>,
    pub links: Arc<Links>,
    pub runs: Arc<Runs>,
    /// Who takes the most room, and when that was measured.
    pub largest: tokio::sync::Mutex<Option<(Timestamp, String)>>,
    /// Held by a restore, a purge or a prune. Each must be the only one that adds or removes volumes.
    pub rearranging: tokio::sync::Mutex<()>,
}

impl From<Holds> for Part {
    fn from(holds: Holds) -> Self {
        match holds {
            Holds::Home => Self::Home,
            Holds::AdminHome => Self::AdminHome,
            Holds::Workspace => Self::Workspace,
        }
    }
}

fn removal(kind: &str, name: impl ToString, size: Option<u64>) -> Removal {
    Removal { kind: kind.into(), name: name.to_string(), size, kept: None }
}

/// A conversation in which nothing runs until this is dropped.
struct Still {
    _lease: Held,
    frozen: Vec<Link>,
}

impl Drop for Still {
    fn drop(&mut self) {
        self.frozen.iter().for_each(|link| link.send(Control::Freeze { frozen: false }));
    }
}

impl Storage {
    /// Waits until a conversation has no work, keeps new work out, and stops what finished runs left behind.
    async fn hold_still(&self, name: &Name, purpose: &str, wait: Duration) -> Result<Still, Refusal> {
        let mut lease = self
            .controller
            .request(Request { wait: Some(wait), ..Request::new(purpose, name, Hold::Exclusive) });
        lease.granted().await.map_err(|refusal| match refusal.reason {
            Reason::NoCapacity => Refusal::new(Reason::Busy, format!("{name} has work"))
                .remedy(format!("Wait for it, or run: berth stop {name} --force")),
            _ => refusal,
        })?;
        let frozen: Vec<Link> = self
            .containers(name)
            .await
            .iter()
            .filter_map(|(container, _)| self.links.link(container))
            .collect();
        frozen.iter().for_each(|link| link.send(Control::Freeze { frozen: true }));
        Ok(Still { _lease: lease, frozen })
    }

    async fn containers(&self, name: &Name) -> Vec<(ContainerName, ContainerStatus)> {
        self.controller.publish().await;
        let containers = self.store.active(name).map(|active| active.status.containers).unwrap_or_default();
        containers.into_iter().map(|it| (ContainerName(it.name.as_str().into()), it)).collect()
    }

    /// Stops and removes the containers of a conversation that is held still, so that its volumes can go.
    async fn remove_containers(&self, name: &Name) -> Result<(), Refusal> {
        self.controller.stop(name, false).await?;
        for (container, _) in self.containers(name).await {
            berth_controllers::Engine::remove(&*self.engine, &container).await?;
        }
        self.controller.containers_changed();
        Ok(())
    }

    fn replaced_volumes(&self) -> Vec<String> {
        self.store.json_fact(REPLACED).unwrap_or_default()
    }

    /// The volumes that a restore made and never put to use, or replaced and never removed.
    async fn unfinished_volumes(&self) -> Result<Vec<String>, Refusal> {
        let (mut restored, all) = (self.engine.restored().await?, self.store.all_volumes());
        for replaced in self.replaced_volumes() {
            restored.extend(
                (!restored.contains(&replaced) && self.engine.is_ours(&replaced).await? == Some(true))
                    .then_some(replaced),
            );
        }
        let used: std::collections::HashSet<&String> = all.values().flatten().map(|it| &it.name).collect();
        restored.retain(|name| !used.contains(name));
        Ok(restored)
    }

    /// Every conversation that is declared or has a HOME, with its platform and id.
    fn owners(&self) -> std::collections::BTreeMap<Name, Identity> {
        let retained = self.store.owners().into_iter();
        let catalog = self.store.catalog();
        retained
            .chain(
                catalog
                    .of_kind(Kind::Conversation)
                    .filter_map(|it| Some((it.metadata.name.clone(), it.identity()?))),
            )
            .collect()
    }

    /// Whether removing `folder` would reach into something that is not Berth's.
    fn holds_shared(&self, folder: &std::path::Path) -> bool {
        let Ok(folder) = folder.canonicalize() else { return false };
        let shared = self
            .store
            .catalog()
            .policy()
            .shared_folders
            .into_iter()
            .filter_map(|it| it.expand(&self.layout.home).canonicalize().ok());
        crate::layout::mount_points()
            .map_or(true, |points| shared.chain(points).any(|other| other.starts_with(&folder)))
    }

    /// Fails if `own` may lie on a disk that is not mounted, where it would pass for a workspace never made.
    fn must_see_workspace(&self, own: &std::path::Path) -> Result<(), Refusal> {
        let root = &self.layout.workspaces;
        if self.engine.is_cluster() || own.exists() || root.join(MARKER).exists() {
            return Ok(());
        }
        Err(Refusal::new(Reason::StorageFailed, format!("the workspace root {} is gone", root.display()))
            .remedy("Mount its disk again. If it is lost, restart the daemon with --new-install"))
    }

    /// The workspace that the conversation's spec names. It may still have files in Berth's own too.
    fn shared_workspace(&self, name: &Name) -> Option<std::path::PathBuf> {
        Some(self.store.catalog().conversation(name)?.workspace.as_ref()?.expand(&self.layout.home))
    }
}
