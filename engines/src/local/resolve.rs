//! From an image reference to the image that may serve turns, or the reason why none may.

use std::collections::{BTreeMap, HashMap};

use berth_controllers::ImageId;
use berth_specs::{ImageRef, Reason, Refusal};
use serde::Deserialize;

use super::{
    EngineClient, Failure,
    client::filter,
    tags::{Image, Labels},
};
use crate::images::{Inputs, label};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    created: i64,
    repo_tags: Option<Vec<String>>,
    labels: Labels,
}

fn read_map(labels: Option<&HashMap<String, String>>, label: &str) -> BTreeMap<String, String> {
    labels
        .and_then(|labels| serde_json::from_str(labels.get(label)?).ok())
        .unwrap_or_default()
}

pub async fn find_image(
    client: &EngineClient,
    reference: &ImageRef,
) -> Result<Option<Image>, Failure> {
    let (reference, stamp) = (reference.canonical(), client.tags.stamp());
    if let Some(image) = stamp.and_then(|stamp| client.tags.recall(&reference, stamp)) {
        return Ok(Some(image));
    }
    let found = inspect(client, &reference).await?;
    if let Some((stamp, image)) = stamp.zip(found.as_ref()) {
        client.tags.note(reference, stamp, image);
    }
    Ok(found)
}

/// Podman finds its `localhost/` images without the prefix. Docker has to be asked for both spellings.
async fn inspect(client: &EngineClient, reference: &ImageRef) -> Result<Option<Image>, Failure> {
    for prefix in if client.is_podman() {
        &[""][..]
    } else {
        &["", "localhost/"]
    } {
        match client
            .get(
                "inspect an image",
                &format!("/images/{prefix}{reference}/json"),
            )
            .await
        {
            Err(failure)
                if failure.is_missing() || (!prefix.is_empty() && failure.status.is_some()) => {}
            found => return found.map(Some),
        }
    }
    Ok(None)
}

/// A reference with no Image record only has to be present.
pub async fn present(client: &EngineClient, reference: &ImageRef) -> Result<ImageId, Refusal> {
    let missing = || {
        let refusal = Refusal::new(
            Reason::ImageMissing,
            format!("image {reference} is missing"),
        );
        refusal.remedy(format!(
            "Run: {} pull {reference}, or declare an Image record and run: berth image build",
            client.info.name
        ))
    };
    find_image(client, reference)
        .await?
        .map(|image| image.id)
        .ok_or_else(missing)
}

/// The build that was made from exactly these inputs, on base images that have not moved since.
pub async fn built(client: &EngineClient, inputs: &Inputs) -> Result<ImageId, Refusal> {
    let reference = &inputs.recipe.reference;
    let tag = inputs.tag();
    let (image, bases) = tokio::try_join!(find_image(client, &tag), base_ids(client, inputs))?;
    if let Some(image) = image {
        let built_on = read_map(
            image.config.and_then(|config| config.labels).as_ref(),
            label::BASES,
        );
        return match bases
            .iter()
            .find(|(base, id)| built_on.get(*base).is_some_and(|then| then != *id))
        {
            Some((base, _)) => Err(inputs.refusal(
                Reason::ImageStale,
                &format!("is stale (its base image {base} changed)"),
            )),
            None => Ok(image.id),
        };
    }
    let path = format!(
        "/images/json?{}",
        filter("label", &[&format!("{}={reference}", label::REFERENCE)])
    );
    let builds: Vec<Summary> = client.get("list images", &path).await?;
    let is_build = |it: &&Summary| {
        it.repo_tags
            .iter()
            .flatten()
            .any(|tag| tag.contains(&inputs.recipe.tag_prefix()))
    };
    let last = builds
        .iter()
        .filter(is_build)
        .max_by_key(|build| build.created);
    Err(inputs.unbuilt(
        last.map(|last| read_map(last.labels.as_ref(), label::INPUTS))
            .as_ref(),
    ))
}

/// The id of each base image that the engine has.
pub async fn base_ids(
    client: &EngineClient,
    inputs: &Inputs,
) -> Result<BTreeMap<String, String>, Failure> {
    let mut ids = BTreeMap::new();
    for (base, kept_as) in inputs.bases() {
        ids.extend(
            find_image(client, &kept_as)
                .await?
                .map(|image| (base.to_string(), image.id.0)),
        );
    }
    Ok(ids)
}
