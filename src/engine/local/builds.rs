//! The builds that this install has used. Several installs may share an engine, and a build too, so each
//! marks those that it uses with a tag of its own, and a build goes only when no such tag is left.

use berth_controllers::ImageId;
use berth_specs::{ImageRef, Refusal};
use bollard::query_parameters::RemoveImageOptions;
use serde::Deserialize;

use super::{Client, Local, build::tag};

const MARK: &str = ":used-by-";

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Stored {
    pub id: ImageId,
    pub size: u64,
    repo_tags: Option<Vec<String>>,
}

impl Stored {
    fn tags(&self) -> impl Iterator<Item = &String> {
        self.repo_tags.iter().flatten()
    }
}

impl Local {
    fn own_mark(&self) -> String {
        format!("{MARK}{}-", self.store.install)
    }

    pub(super) async fn mark_as_used(
        &self,
        client: &Client,
        reference: &ImageRef,
        image: &ImageId,
    ) {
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

    pub async fn images(&self) -> Result<Vec<Stored>, Refusal> {
        Ok(self
            .client()
            .await?
            .get("list images", "/images/json")
            .await?)
    }

    /// The repository of a build that this install has used.
    pub fn repository_of<'a>(&self, image: &'a Stored) -> Option<&'a str> {
        image
            .tags()
            .find_map(|tag| tag.split_once(&self.own_mark()))
            .map(|(repository, _)| repository.trim_start_matches("localhost/"))
    }

    /// Gives up this install's claim on a build, and removes it unless someone else has tagged it.
    pub async fn release_build(&self, image: &Stored) -> Result<(), Refusal> {
        let (client, own) = (self.client().await?, self.own_mark());
        let is_only_ours = image
            .tags()
            .all(|tag| tag.contains(&own) || tag.contains(":berth-"));
        for tag in image
            .tags()
            .filter(|tag| is_only_ours || tag.contains(&own))
        {
            client
                .call(
                    "remove an image",
                    client
                        .api
                        .remove_image(tag, None::<RemoveImageOptions>, None),
                )
                .await?;
        }
        self.marked.lock().remove(&image.id.0);
        std::fs::remove_dir_all(self.image_folder(&image.id)).ok();
        Ok(())
    }
}
