//! Reads the engine's events.

use std::collections::HashMap;

use berth_controllers::Controller;
use berth_specs::{Reason, Refusal};
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::{Local, client::filter, label};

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

impl Local {
    pub async fn read_events(&self, controller: &Controller) -> Result<(), Refusal> {
        fn broke(error: impl std::fmt::Display) -> Refusal {
            Refusal::new(Reason::EngineUnavailable, error)
        }
        let path = format!("/events?{}", filter("type", &["container", "image"]));
        let client = self.client().await?;
        let response = client.open(&path).await.map_err(broke)?;
        let mut lines =
            StreamReader::new(response.into_data_stream().map_err(std::io::Error::other)).lines();
        while let Some(line) = lines.next_line().await.map_err(broke)? {
            let Event {
                r#type,
                action,
                actor,
            } = serde_json::from_str(&line).unwrap_or_default();
            // Some of Podman's events carry no labels, but all carry the container's name.
            let ours = actor.attributes.get(label::INSTALL) == Some(&self.store.install)
                || actor
                    .attributes
                    .get("name")
                    .is_some_and(|name| name.contains(&self.store.install));
            match r#type.as_str() {
                "image" if !action.contains("mount") => {
                    client.tags.forget();
                    controller.images_changed();
                }
                "container" if ours && !action.starts_with("exec") => {
                    controller.containers_changed()
                }
                _ => {}
            }
        }
        Ok(())
    }
}
