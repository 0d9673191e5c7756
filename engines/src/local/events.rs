//! Reads the engine's events.

use std::collections::HashMap;

use berth_specs::{Reason, Refusal};
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::{EngineClient, client::filter};
use crate::{Changed, label};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Event {
    r#type: String,
    action: String,
    actor: Actor,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Actor {
    attributes: HashMap<String, String>,
}

/// Passes on the events that are about an image, or a container of `install`.
pub async fn read(
    client: &EngineClient,
    install: &str,
    notify: &(dyn Fn(Changed) + Sync),
) -> Result<(), Refusal> {
    let path = format!("/events?{}", filter("type", &["container", "image"]));
    let response = client.open(&path).await.map_err(broke)?;
    let mut lines =
        StreamReader::new(response.into_data_stream().map_err(std::io::Error::other)).lines();
    while let Some(line) = lines.next_line().await.map_err(broke)? {
        let event: Event = serde_json::from_str(&line).unwrap_or_default();
        let attributes = &event.actor.attributes;
        // Some of Podman's events carry no labels, but all carry the container's name.
        let is_ours = attributes
            .get(label::INSTALL)
            .is_some_and(|it| it == install)
            || attributes
                .get("name")
                .is_some_and(|name| name.contains(install));
        match event.r#type.as_str() {
            "image" if !event.action.contains("mount") => {
                client.tags.forget();
                notify(Changed::Images);
            }
            "container" if is_ours && !event.action.starts_with("exec") => {
                notify(Changed::Containers)
            }
            _ => {}
        }
    }
    Ok(())
}

fn broke(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::EngineUnavailable, error)
}
