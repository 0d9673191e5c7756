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
    layout::Layout,
    links::Links,
    runs::Runs,
    store::{Holds, Store},
    util::human_size,
    wire::{Disk, Removal},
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
    pub fn disks(&self) -> Vec<Disk> {
        disk::of_install(&self.layout, self.engine.on_host().and_then(|it| it.storage()).as_deref())
    }

    /// Why a connector's work is refused, if a disk is below `minFreeDisk`.
    pub async fn shortage(self: &Arc<Self>) -> Option<Refusal> {
        let least = self.store.catalog().policy().min_free_disk.0;
        let Disk { path, free, .. } = self.disks().into_iter().find(|disk| disk.free < least)?;
        // Measuring goes on if it takes longer, and the next refusal has the names.
        let largest =
            tokio::time::timeout(Duration::from_secs(5), tokio::spawn(self.clone().largest_users())).await;
        let largest = largest.ok().and_then(Result::ok).unwrap_or_else(|| usage::MEASURING.into());
        let message = format!(
            "{} has {} free, below minFreeDisk ({}). Largest: {largest}",
            path.display(),
            human_size(free),
            human_size(least)
        );
        Some(
            Refusal::new(Reason::DiskLow, message)
                .remedy("Run: berth storage usage, then berth storage prune or purge"),
        )
    }

    /// Only an operator gets the reserve.
    pub fn make_room_for(&self, who: &Principal) {
        if *who == Principal::Operator {
            disk::make_room(&self.layout);
        }
    }

    /// An operator's work is always admitted, since it may be what frees the disk.
    pub async fn admit(self: &Arc<Self>, who: &Principal) -> Result<(), Refusal> {
        self.make_room_for(who);
        if *who == Principal::Operator {
            return Ok(());
        }
        let Some(refusal) = self.shortage().await else { return Ok(()) };
        self.store.metrics.take(berth_controllers::Measure::Refused(refusal.reason));
        Err(refusal)
    }

    /// Keeps the Runtime's `DiskSpace` condition, and the reserve.
    pub async fn watch_disks(self: Arc<Self>, period: Duration) {
        const CONDITION: &str = "DiskSpace";
        loop {
            disk::keep_reserve(&self.layout);
            let (was_low, shortage) = (self.store.is_failing(CONDITION), self.shortage().await);
            if let Some(refusal) = shortage.as_ref().filter(|_| !was_low) {
                self.store.record(Event::new(
                    Severity::Warning,
                    &Key::runtime(),
                    "DiskLow",
                    &refusal.message,
                ));
            }
            let enough =
                || Condition::new(CONDITION, Truth::True, "Enough", "every disk is above minFreeDisk");
            self.store.set_condition(
                shortage.map_or_else(enough, |refusal| Condition::refused(CONDITION, &refusal)),
            );
            tokio::time::sleep(period).await;
        }
    }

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
        self.store.fact(REPLACED).and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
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

    /// The workspace that the conversation's spec names. It may still have files in Berth's own too.
    fn shared_workspace(&self, name: &Name) -> Option<std::path::PathBuf> {
        Some(self.store.catalog().conversation(name)?.workspace.as_ref()?.expand(&self.layout.home))
    }
}
