//! `prune`, which removes only what can be made again.

use std::sync::Arc;

use berth_client::api::Removal;
use berth_controllers::{Hold, Request};
use berth_host::blocking;
use berth_specs::{ContainerPhase, Name, Refusal};
use berth_supervisor::files;

use super::{Storage, disk, removal};

impl Storage {
    /// Lists what is no longer needed, and unless this is a `dry_run`, removes it.
    pub async fn prune(self: Arc<Self>, dry_run: bool) -> Result<Vec<Removal>, Refusal> {
        let _alone = self.rearranging.write().await;
        disk::make_room(&self.layout);
        self.controller.publish().await;
        let (report, mut found) = (self.store.statuses.report(), Vec::new());
        let mut note = |removal: Removal, outcome: Result<(), Refusal>| {
            found.push(Removal {
                kept: outcome.err().map(|it| it.message),
                ..removal
            })
        };

        let mut in_use: Vec<&String> = report.images.values().flatten().map(|id| &id.0).collect();
        for (name, container) in report.containers() {
            if container.outdated && container.state == ContainerPhase::Stopped {
                note(
                    removal("container", &container.name, None),
                    if dry_run {
                        Ok(())
                    } else {
                        self.remove_outdated(name).await
                    },
                );
            } else {
                in_use.push(&container.image_id);
            }
        }
        // While an image is stale, going back to the last inputs may be the quickest way out.
        let awaited: Vec<&str> = report
            .images
            .iter()
            .filter(|(_, state)| state.is_err())
            .map(|(reference, _)| reference.repository())
            .collect();
        let engine = self.provisioner.engine()?;
        for image in engine.stored_images().await? {
            let Some(repository) = &image.build_of else {
                continue;
            };
            if in_use.contains(&&image.id.0) || awaited.contains(&repository.as_str()) {
                continue;
            }
            let outcome = if dry_run {
                Ok(())
            } else {
                engine.release_build(&image).await
            };
            note(
                removal(
                    "image",
                    format!("{repository} {:.19}", image.id.0),
                    Some(image.size),
                ),
                outcome,
            );
        }
        for (_, thing) in self.store.discarded.all().await? {
            let outcome = if dry_run {
                Ok(())
            } else {
                self.provisioner.remove_discarded(&thing).await
            };
            note(removal(thing.kind(), thing.name(), None), outcome);
        }
        let (store, layout) = (self.store.clone(), self.layout.clone());
        let removed = blocking(move || {
            let remove = |path: std::path::PathBuf| {
                (
                    removal("files", path.display(), Some(files::size(&path))),
                    if dry_run {
                        Ok(())
                    } else {
                        super::remove_tree(&path)
                    },
                )
            };
            crate::work::runs::unclaimed_files(&layout, &store)
                .into_iter()
                .chain(layout.staging().into_iter().filter(|it| it.exists()))
                .map(remove)
                .collect::<Vec<_>>()
        });
        for (removal, outcome) in removed.await {
            note(removal, outcome);
        }
        Ok(found)
    }

    /// The loop removes them, since the spec may have changed back since they were listed.
    async fn remove_outdated(&self, conversation: &Name) -> Result<(), Refusal> {
        self.controller
            .request(Request::new("prune", conversation, Hold::Prune))
            .granted()
            .await
            .map(drop)
    }
}
