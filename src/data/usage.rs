//! Who takes how much room.

use std::{collections::HashMap, sync::Arc};

use berth_client::api::Used;
use berth_engines::{Holds, Kept, Place};
use berth_host::blocking;
use berth_specs::Name;
use berth_specs::Refusal;
use berth_supervisor::files::size;

use super::Storage;

impl Storage {
    /// Every conversation that has anything on disk, largest first.
    pub async fn usage(self: &Arc<Self>) -> Result<Vec<Used>, Refusal> {
        let (mut images, mut claims) = (HashMap::new(), HashMap::new());
        let engine = self.provisioner.engine()?;
        for image in engine.stored_images().await? {
            images.insert(image.id.0, image.size);
        }
        if self
            .store
            .kept
            .has_tree(|place| matches!(place, Place::Claim(_)))
        {
            for claim in engine.list_volumes().await? {
                claims.insert(claim.name().to_owned(), claim.capacity.unwrap_or(0));
            }
        }
        let mut scratch = HashMap::new();
        for name in self
            .links
            .known()
            .iter()
            .filter_map(|container| container.conversation())
        {
            if let Some(kept) = self.store.kept.named(&name) {
                scratch.insert(
                    kept.name.clone(),
                    self.provisioner.scratch_of(&kept).await.extent.bytes,
                );
            }
        }
        let (storage, report, catalog) = (
            self.clone(),
            self.store.statuses.report(),
            self.store.catalog(),
        );
        let mut all = blocking(move || {
            let mut all = Vec::new();
            let mut logs = HashMap::<Name, u64>::new();
            for run in storage.runs.all().iter().filter(|run| run.spec.detached) {
                *logs.entry(run.spec.conversation.clone()).or_default() +=
                    size(&storage.layout.run_log(&run.metadata.name));
            }
            for (name, kept) in storage.conversations() {
                let settings = catalog.settings(&name);
                let containers = report
                    .active
                    .get(&name)
                    .into_iter()
                    .flat_map(|it| &it.status.containers);
                let mut image_ids: Vec<&String> =
                    containers.map(|container| &container.image_id).collect();
                let current = settings
                    .as_ref()
                    .and_then(|it| report.images.get(&it.image)?.as_ref().ok());
                image_ids.extend(current.map(|id| &id.0));
                image_ids.sort();
                image_ids.dedup();

                let shared = storage
                    .shared_workspace(&name)
                    .and_then(|it| it.canonicalize().ok());
                let used = Used {
                    retained: settings.is_none(),
                    home: Holds::HOMES
                        .into_iter()
                        .map(|holds| storage.measure(&kept, holds, &claims))
                        .sum(),
                    workspace: storage
                        .measure(&kept, Holds::Workspace, &claims)
                        .unwrap_or(0)
                        + size(&storage.folder(&kept, Holds::Workspace))
                        + shared.map_or(0, |folder| size(&folder)),
                    artifacts: storage
                        .layout
                        .every_artifacts(&kept.folder)
                        .iter()
                        .map(|folder| size(folder))
                        .sum(),
                    logs: kept.names().filter_map(|name| logs.get(name)).sum(),
                    snapshots: size(&storage.layout.snapshots(&kept.folder)),
                    tmp: scratch.get(&name).copied().unwrap_or(0),
                    images: image_ids.into_iter().filter_map(|id| images.get(id)).sum(),
                    conversation: name,
                };
                if used.own() > 0 || used.home.is_none() || used.retained {
                    all.push(used);
                }
            }
            all
        })
        .await;
        all.sort_by_key(|used| std::cmp::Reverse(used.own()));
        Ok(all)
    }

    /// The size of a tree that is on record, or `None` if it cannot be found. It blocks.
    fn measure(
        &self,
        kept: &Arc<Kept>,
        holds: Holds,
        claims: &HashMap<String, u64>,
    ) -> Option<u64> {
        // A volume must not be moved from under its measuring.
        let _in_use = kept
            .has_old_volume()
            .then(|| self.in_use.of(&kept.folder).blocking_lock_owned());
        let kept = self.current(kept);
        let Some(tree) = kept.trees.iter().find(|tree| tree.holds == holds) else {
            return Some(0);
        };
        match &tree.place {
            Place::Claim(claim) => claims.get(claim).copied(),
            _ => self.open_tree(&kept, tree).ok()?.size().ok(),
        }
    }
}
