//! Who takes how much room.

use std::{sync::Arc, time::Duration};

use berth_image::files::size;
use berth_specs::*;

use super::Storage;
use crate::{
    engine::Volumes,
    store::Holds,
    util::{blocking, human_size},
    wire::Used,
};

/// How long the names of the largest users stand before they are measured again.
const REMEASURE: Duration = Duration::from_secs(300);

pub const MEASURING: &str = "still being measured";

impl Storage {
    /// Every conversation that has anything on disk, largest first.
    pub async fn usage(self: &Arc<Self>) -> Result<Vec<Used>, Refusal> {
        let images = match self.engine.on_host() {
            Some(local) => local.images().await?,
            None => Vec::new(),
        };
        let volumes = self.store.all_volumes();
        let names: Vec<String> = volumes.values().flatten().map(|volume| volume.name.clone()).collect();
        let sizes = self.engine.measure(&names).await?;
        let (storage, report) = (self.clone(), self.store.report());
        let mut all: Vec<Used> = blocking(move || {
            let catalog = storage.store.catalog();
            let measure = |(name, identity): (Name, Identity)| {
                let settings = catalog.settings(&name);
                let containers = report
                    .active
                    .get(&name)
                    .into_iter()
                    .flat_map(|it| &it.status.containers)
                    .map(|it| &it.image_id);
                let current = settings
                    .as_ref()
                    .and_then(|it| report.images.get(&it.image)?.as_ref().ok())
                    .map(|id| &id.0);
                let used: Vec<&String> = containers.chain(current).collect();
                let (claims, homes): (Vec<_>, Vec<_>) =
                    volumes.get(&name).into_iter().flatten().partition(|it| it.holds == Holds::Workspace);
                let shared = storage.shared_workspace(&name).and_then(|it| it.canonicalize().ok());
                Used {
                    retained: settings.is_none(),
                    home: homes.iter().map(|home| sizes.get(&home.name)).sum(),
                    workspace: claims.iter().filter_map(|claim| sizes.get(&claim.name)).sum::<u64>()
                        + size(&storage.layout.own_workspace(&name, &identity))
                        + shared.map_or(0, |folder| size(&folder)),
                    artifacts: storage.layout.every_artifacts(&name).iter().map(|folder| size(folder)).sum(),
                    images: images
                        .iter()
                        .filter(|image| used.contains(&&image.id.0))
                        .map(|image| image.size)
                        .sum(),
                    conversation: name,
                }
            };
            storage
                .owners()
                .into_iter()
                .map(measure)
                .filter(|used| used.own() > 0 || used.home.is_none() || used.retained)
                .collect()
        })
        .await;
        all.sort_by_key(|used| std::cmp::Reverse(used.own()));
        Ok(all)
    }

    pub(super) async fn largest_users(self: Arc<Self>) -> String {
        let Ok(mut known) = self.largest.try_lock() else { return MEASURING.into() };
        if let Some((_, names)) = known.as_ref().filter(|(time, _)| Timestamp::now().since(*time) < REMEASURE)
        {
            return names.clone();
        }
        let describe = |used: &Used| format!("{} ({})", used.conversation, human_size(used.own()));
        let names = match self.usage().await {
            Ok(all) if all.is_empty() => return "no conversation has any files".into(),
            Ok(all) => all.iter().take(3).map(describe).collect::<Vec<_>>().join(", "),
            Err(refusal) => format!("unknown, since {}", refusal.message),
        };
        known.insert((Timestamp::now(), names)).1.clone()
    }
}
