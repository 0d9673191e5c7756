//! Follows the engine's events. They differ between engines and get lost, so each is only a hint to look.

use std::{collections::HashMap, time::Duration};

use berth_controllers::Controller;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::{
    io::AsyncBufReadExt,
    time::{Instant, sleep},
};
use tokio_util::io::StreamReader;

use super::{Local, client::filter, label};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(10);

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
    pub async fn follow_events(&self, controller: &Controller) {
        let mut retry = FIRST_RETRY;
        loop {
            let began = Instant::now();
            if let Err(error) = self.read_events(controller).await {
                tracing::debug!("no engine events: {error}");
            }
            controller.containers_changed();
            retry = if began.elapsed() > LAST_RETRY { FIRST_RETRY } else { LAST_RETRY.min(retry * 2) };
            sleep(retry).await;
        }
    }

    async fn read_events(&self, controller: &Controller) -> anyhow::Result<()> {
        let response = self
            .client()
            .await?
            .open(&format!("/events?{}", filter("type", &["container", "image"])))
            .await?;
        let mut lines = StreamReader::new(response.into_data_stream().map_err(std::io::Error::other)).lines();
        while let Some(line) = lines.next_line().await? {
            let Event { r#type, action, actor } = serde_json::from_str(&line).unwrap_or_default();
            // Some of Podman's events carry no labels, but all carry the container's name.
            let ours = actor.attributes.get(label::INSTALL) == Some(&self.store.install)
                || actor.attributes.get("name").is_some_and(|name| name.contains(&self.store.install));
            match r#type.as_str() {
                "image" if !action.contains("mount") => controller.images_changed(),
                "container" if ours && !action.starts_with("exec") => controller.containers_changed(),
                _ => {}
            }
        }
        Ok(())
    }
}
