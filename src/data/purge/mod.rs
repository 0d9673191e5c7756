//! `purge`, which forgets a deleted conversation, or resets the HOME of one that is declared.
//!
//! It first takes an [`Inventory`] of what is to go, and then removes that.

mod inventory;

use std::{sync::Arc, time::Duration};

use berth_client::api::{AUDIT_LOG, Removal};
use berth_controllers::Hold;
use berth_engines::Kept;
use berth_host::blocking;
use berth_specs::{Event, Key, Kind, Name, Reason, Refusal, Severity};

use self::inventory::{Inventory, Scope};
use super::remove_tree;
use super::{Storage, disk, removal};
use crate::state::Body;

/// How long live work is waited for.
const WORK_TIMEOUT: Duration = Duration::from_secs(2);

impl Storage {
    /// Returns what is removed, or with `dry_run` would be, and what stays.
    pub async fn purge(
        self: Arc<Self>,
        name: Name,
        dry_run: bool,
    ) -> Result<Vec<Removal>, Refusal> {
        let _alone = self.rearranging.write().await;
        let layout = self.layout.clone();
        blocking(move || disk::make_room(&layout)).await;
        let is_declared = self.store.catalog().conversation(&name).is_some();
        match self.conversation(&name)? {
            Some(kept) if is_declared => self.reset_home(kept, dry_run).await,
            Some(kept) => self.forget(kept, dry_run).await,
            None => self.forget_remains(&name, dry_run).await,
        }
    }

    async fn reset_home(
        self: &Arc<Self>,
        kept: Arc<Kept>,
        dry_run: bool,
    ) -> Result<Vec<Removal>, Refusal> {
        let name = &kept.name;
        self.controller.publish().await;
        if !self.containers_up(&kept).is_empty() {
            return Err(Refusal::new(Reason::Busy, format!("{name} is up"))
                .remedy(format!("Run: berth stop {name}")));
        }
        let (removals, is_cleared) = self.clear(&kept, Scope::Homes, dry_run).await?;
        if !dry_run && is_cleared {
            self.store.history.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, name),
                "Purged",
                "its HOME is reset",
            ));
            self.store.history.flush().await?;
        }
        Ok(removals)
    }

    async fn forget(
        self: &Arc<Self>,
        kept: Arc<Kept>,
        dry_run: bool,
    ) -> Result<Vec<Removal>, Refusal> {
        let (mut removals, is_cleared) = self.clear(&kept, Scope::Everything, dry_run).await?;
        removals.extend(self.audit_entries(|name| kept.goes_by(name)).await?);
        if !dry_run {
            // The record of the storage goes last, so that a purge that fails can be repeated.
            self.store.totals.forget(&kept.folder).await?;
            self.store.refusals.forget(&kept.folder);
            self.set_intent(&kept.folder, None).await?;
            self.store.scrub().await?;
            if is_cleared {
                self.store.kept.forget(&kept).await?;
            }
            self.store.close().await?;
            tracing::info!(conversation = %kept.name, "purged");
        }
        Ok(removals)
    }

    /// A name with no storage may have runs and events, if its work was always refused. An engine may also still
    /// have something that an earlier purge could not remove.
    async fn forget_remains(
        self: &Arc<Self>,
        name: &Name,
        dry_run: bool,
    ) -> Result<Vec<Removal>, Refusal> {
        let inventory = self.remains_of(name).await?;
        let audit_entries = self.audit_entries(|other| other == &**name).await?;
        let mut removals = if dry_run {
            inventory.describe()
        } else {
            let inventory = self.remove_files_and_history(inventory).await?;
            let removals = self.remove_from_engines(&inventory).await;
            self.store.scrub().await?;
            removals
        };
        removals.extend(audit_entries);
        Ok(removals)
    }

    /// Has the conversation's containers removed, and then all that is in `scope`. Also says whether its files have gone.
    async fn clear(
        self: &Arc<Self>,
        kept: &Arc<Kept>,
        scope: Scope,
        dry_run: bool,
    ) -> Result<(Vec<Removal>, bool), Refusal> {
        // This also refuses before a container has been touched.
        let inventory = self.inventory(kept, scope).await?;
        if dry_run {
            return Ok((inventory.describe(), false));
        }
        let _in_use = self.in_use.of(&kept.folder).lock_owned().await;
        let mut leases = self.hold(kept, Hold::Exclusive, "purge", WORK_TIMEOUT);
        leases.granted().await?;
        // The store then no longer says when the containers were last used.
        self.controller.publish().await;
        let kept = self.current(kept);
        let inventory = self.inventory(&kept, scope).await?;

        // Files go first: on a full disk, the database can be written only afterwards.
        let inventory = self.remove_files_and_history(inventory).await?;
        for holds in &inventory.trees {
            // What is left of a folder stays on record, for the next purge.
            if !inventory.has_failed || !self.folder(&kept, *holds).exists() {
                self.set_place(&kept, *holds, None).await?;
            }
        }
        let removals = self.remove_from_engines(&inventory).await;
        for name in kept.names() {
            self.provisioner.engine()?.remove_network(name).await?;
        }
        Ok((removals, !inventory.has_failed))
    }

    async fn remove_files_and_history(
        &self,
        mut inventory: Inventory,
    ) -> Result<Inventory, Refusal> {
        let mut logs = Vec::new();
        for object in &inventory.history {
            let Body::Run(run) = &object.body else {
                continue;
            };
            // A parked or a queued run holds no container, and so has not been waited for.
            if let Ok(live) = self.runs.live(&run.metadata.name) {
                live.kill(None);
                live.ended().await;
            }
            logs.push(self.layout.run_log(&run.metadata.name));
        }
        let inventory = blocking(move || {
            inventory.remove_files();
            for log in logs {
                remove_tree(&log)?;
            }
            Ok::<_, Refusal>(inventory)
        })
        .await?;

        for object in &inventory.history {
            let name = &object.body.metadata().name;
            if let Body::Lease(_) = object.body {
                self.leases.release(name).await?;
            }
            self.store.history.forget(object.body.resource(), name);
        }
        Ok(inventory)
    }

    /// The last step. It describes the whole inventory, with how each removal from an engine went.
    async fn remove_from_engines(&self, inventory: &Inventory) -> Vec<Removal> {
        let mut removals = inventory.describe_host();
        for thing in &inventory.on_engines {
            removals.push(self.remove_discarded(thing).await);
        }
        removals
    }

    async fn audit_entries(
        &self,
        is_theirs: impl Fn(&str) -> bool,
    ) -> Result<Option<Removal>, Refusal> {
        let mut entries = self.store.audit.entries(0, u32::MAX).await?;
        entries.retain(|entry| is_theirs(&entry.conversation));
        Ok((!entries.is_empty()).then(|| Removal {
            kept: Some("sudo entries are never deleted".into()),
            ..removal(AUDIT_LOG, format!("{} of its entries", entries.len()), None)
        }))
    }
}
