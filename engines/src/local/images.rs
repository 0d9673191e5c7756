//! The images on this host, and the builds that this install has used. Several installs may share an engine, and a build too, so each
//! marks those that it uses with a tag of its own, and a build goes only when no such tag is left.

use async_trait::async_trait;
use berth_controllers::ImageId;
use berth_specs::{ImageRef, Reason, Refusal};
use bollard::query_parameters::RemoveImageOptions;
use serde::Deserialize;

use super::{EngineClient, Local, build::tag, built, present};
use crate::{Images, StoredImage, images::Recipe};

const MARK: &str = ":used-by-";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    id: ImageId,
    size: u64,
    repo_tags: Option<Vec<String>>,
}

impl Local {
    fn own_mark(&self) -> String {
        format!("{MARK}{}-", self.context.install)
    }

    async fn mark_as_used(&self, client: &EngineClient, reference: &ImageRef, image: &ImageId) {
        if self.marked.lock().insert(image.0.clone()) {
            let mark = format!(
                "{}{}{:.12}",
                reference.repository(),
                self.own_mark(),
                image.0.trim_start_matches("sha256:")
            );
            if let Ok(mark) = mark.parse() {
                tag(client, image, &mark).await.ok();
            }
        }
    }
}

#[async_trait]
impl Images for Local {
    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let client = self.client().await?;
        let catalog = self.context.catalog();
        let image = match Recipe::find(&catalog, reference) {
            Some(recipe) => {
                let home = self.context.layout.home.clone();
                let inputs = self
                    .hasher
                    .clone()
                    .in_background(recipe, catalog, home)
                    .await?;
                let image = built(&client, &inputs).await?;
                self.mark_as_used(&client, reference, &image).await;
                image
            }
            None => present(&client, reference).await?,
        };
        self.prepare(&client, &image).await?;
        Ok(image)
    }

    /// Pulling takes the operator's own credentials here, which the daemon does not have.
    async fn pull(&self, _: &ImageRef) -> Result<ImageId, Refusal> {
        let engine = self.client().await?.info.name;
        Err(
            Refusal::new(Reason::Unsupported, "Berth pulls only on Kubernetes")
                .remedy(format!("Use `{engine} pull`, or `berth image build`")),
        )
    }

    async fn stored_images(&self) -> Result<Vec<StoredImage>, Refusal> {
        let summaries: Vec<Summary> = self
            .client()
            .await?
            .get("list images", "/images/json")
            .await?;
        let own_mark = self.own_mark();
        let mut images = Vec::new();
        for Summary {
            id,
            size,
            repo_tags,
        } in summaries
        {
            let tags = repo_tags.unwrap_or_default();
            let marked = tags.iter().find_map(|tag| tag.split_once(&own_mark));
            let build_of = marked
                .map(|(repository, _)| repository.trim_start_matches("localhost/").to_owned());
            images.push(StoredImage {
                id,
                size,
                build_of,
                tags,
            });
        }
        Ok(images)
    }

    async fn release_build(&self, image: &StoredImage) -> Result<(), Refusal> {
        let (client, own_mark) = (self.client().await?, self.own_mark());
        let is_only_ours = image
            .tags
            .iter()
            .all(|tag| tag.contains(&own_mark) || tag.contains(":berth-"));
        for tag in &image.tags {
            if is_only_ours || tag.contains(&own_mark) {
                let removed = client
                    .api
                    .remove_image(tag, None::<RemoveImageOptions>, None);
                client.call("remove an image", removed).await?;
            }
        }
        self.marked.lock().remove(&image.id.0);
        tokio::fs::remove_dir_all(self.image_folder(&image.id))
            .await
            .ok();
        Ok(())
    }
}
