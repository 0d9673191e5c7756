//! Builds an image. Tags move last, so a build that fails changes nothing.

use std::{collections::HashMap, io};

use anyhow::{Context, Result, bail};
use berth_controllers::ImageId;
use berth_host::blocking;
use berth_specs::{ImageRef, json::to_json};
use bollard::{
    errors::Error,
    query_parameters::{BuildImageOptions, TagImageOptions},
};
use futures_util::StreamExt;
use tokio_util::io::ReaderStream;

use super::{EngineClient, accounts::warm_up, resolve::base_ids};
use crate::images::{Inputs, label};

/// Engines pass these to a build without keeping them in the image. They are not among its inputs.
const PROXY_VARIABLES: [&str; 6] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];

/// Builds `inputs` and gets the engine ready to run the result. `progress` gets the build's output.
pub async fn build(
    client: &EngineClient,
    inputs: &Inputs,
    no_cache: bool,
    progress: &mut dyn FnMut(&str),
) -> Result<ImageId> {
    let bases = base_ids(client, inputs)
        .await
        .map_err(berth_specs::Refusal::from)?;
    let mut image = build_once(client, inputs, to_json(&bases), no_cache, progress).await?;
    let pulled = base_ids(client, inputs)
        .await
        .map_err(berth_specs::Refusal::from)?;
    if pulled != bases {
        // The build pulled a base, whose id the label has to hold. Every other step is cached.
        image = build_once(client, inputs, to_json(&pulled), false, &mut |_| {}).await?;
    }
    warm_up(client, &image, None)
        .await
        .map_err(berth_specs::Refusal::from)?;
    tag(client, &image, &inputs.tag()).await?;
    Ok(image)
}

pub async fn tag(client: &EngineClient, image: &ImageId, reference: &ImageRef) -> Result<()> {
    let (repo, tag) = reference
        .rsplit_once(':')
        .context("an image to build has a tag")?;
    // Podman would otherwise file a short name under its default registry.
    let is_short = repo
        .split_once('/')
        .is_none_or(|(first, _)| !first.contains(['.', ':']) && first != "localhost");
    let repo = if client.is_podman() && is_short {
        format!("localhost/{repo}")
    } else {
        repo.into()
    };
    let options = TagImageOptions {
        repo: Some(repo),
        tag: Some(tag.into()),
    };
    Ok(client
        .call(
            "tag the image",
            client.api.tag_image(&image.0, Some(options)),
        )
        .await
        .map_err(berth_specs::Refusal::from)?)
}

/// Through the engine's own command, which knows the operator's credentials.
pub async fn push(client: &EngineClient, image: &ImageId, reference: &ImageRef) -> Result<()> {
    tag(client, image, reference).await?;
    let engine = client.info.name;
    let mut command = tokio::process::Command::new(engine.as_str());
    command
        .env("DOCKER_HOST", format!("unix://{}", client.info.socket))
        .args(["push", reference]);
    let status = command
        .stdout(io::stderr())
        .status()
        .await
        .with_context(|| format!("cannot run {engine}"))?;
    anyhow::ensure!(status.success(), "`{engine} push {reference}` failed");
    Ok(())
}

async fn build_once(
    client: &EngineClient,
    inputs: &Inputs,
    bases: String,
    nocache: bool,
    progress: &mut dyn FnMut(&str),
) -> Result<ImageId> {
    let recipe = &inputs.recipe;
    let proxies = PROXY_VARIABLES
        .iter()
        .filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
    let labels = [
        (label::REFERENCE, recipe.reference.to_string()),
        (label::INPUTS, to_json(&inputs.summary())),
        (label::BASES, bases),
    ];
    let options = BuildImageOptions {
        dockerfile: inputs.containerfile.clone(),
        buildargs: Some(proxies.chain(recipe.args.clone()).collect()),
        labels: Some(HashMap::from(
            labels.map(|(name, value)| (name.to_owned(), value)),
        )),
        networkmode: Some("host".into()),
        nocache,
        rm: true,
        forcerm: true,
        ..Default::default()
    };
    let packed = inputs.clone();
    let context = blocking(move || {
        let mut file = tempfile::tempfile()?;
        packed.pack(&mut file)?;
        io::Seek::rewind(&mut file).map(|()| file)
    });
    let context = bollard::body_try_stream(ReaderStream::with_capacity(
        tokio::fs::File::from_std(context.await?),
        1 << 18,
    ));

    let api = client.api.clone().with_timeout(client.api.timeout() * 10);
    let mut output = std::pin::pin!(api.build_image(options, None, Some(context)));
    let mut image = None;
    while let Some(info) = output.next().await {
        let info = match info {
            Ok(info) => info,
            Err(Error::DockerStreamError { error }) => bail!("{}", error.trim()),
            Err(error) => bail!("{}", client.failure("build the image", error).message),
        };
        if let Some(text) = &info.stream {
            progress(text);
        }
        image = info.aux.and_then(|aux| aux.id).or(image);
    }
    image
        .map(ImageId)
        .context("the engine ended the build without an image")
}
