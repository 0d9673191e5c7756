//! The engine networks of `Bridge` mode, on which conversations cannot reach each other.

use std::collections::HashMap;

use berth_specs::{Name, Reason, Refusal};
use bollard::models::NetworkCreateRequest;
use serde::Deserialize;

use super::{EngineClient, Failure, Local, client::LIBPOD};
use crate::label;

#[derive(Deserialize)]
struct Inspected {
    #[serde(alias = "Labels")]
    labels: Option<HashMap<String, String>>,
    #[serde(alias = "Options")]
    options: Option<HashMap<String, String>>,
}

/// The option that keeps conversations apart. Docker can do that within one network, and has addresses
/// for only about thirty. Podman can do it only between networks.
fn isolation(client: &EngineClient) -> (&'static str, &'static str) {
    if client.is_podman() {
        ("isolate", "true")
    } else {
        ("com.docker.network.bridge.enable_icc", "false")
    }
}

impl Local {
    pub(super) fn network_name(&self, client: &EngineClient, conversation: &Name) -> String {
        let own = if client.is_podman() {
            format!("{conversation}-")
        } else {
            String::new()
        };
        format!("berth-{own}{}", self.context.install)
    }

    /// Removes a network that is one conversation's alone, if there is one.
    pub(super) async fn remove_own_network(&self, client: &EngineClient, conversation: &Name) {
        let name = self.network_name(client, conversation);
        let path = format!("{LIBPOD}/networks/{name}/json");
        if client.is_podman()
            && let Ok(Inspected {
                labels: Some(labels),
                ..
            }) = client.get("inspect a network", &path).await
            && labels.get(label::INSTALL) == Some(&self.context.install)
        {
            client
                .call("remove a network", client.api.remove_network(&name))
                .await
                .ok();
        }
    }

    pub(super) async fn provide_network(
        &self,
        client: &EngineClient,
        conversation: &Name,
    ) -> Result<(), Refusal> {
        let (name, (option, value)) = (self.network_name(client, conversation), isolation(client));
        let path = if client.is_podman() {
            format!("{LIBPOD}/networks/{name}/json")
        } else {
            format!("/networks/{name}")
        };
        let inspect = async || {
            Failure::allow_missing(client.get::<Inspected>("inspect a network", &path).await)
        };
        let refuse = |why: String| {
            Refusal::new(Reason::StartFailed, why)
                .remedy("Use network mode Proxy, which needs no engine network")
        };
        let _one_at_a_time = self.creating_shared.lock().await;
        if inspect().await?.is_none() {
            let request = NetworkCreateRequest {
                name: name.clone(),
                driver: Some("bridge".into()),
                labels: Some([(label::INSTALL.to_owned(), self.context.install.clone())].into()),
                options: Some([(option.to_owned(), value.to_owned())].into()),
                ..Default::default()
            };
            let created = match client.is_podman() {
                true => {
                    let request = serde_json::json!({"name": name, "labels": request.labels, "options": request.options});
                    client
                        .post_to_podman("create a network", "/networks/create", request)
                        .await
                }
                false => client
                    .call("create a network", client.api.create_network(request))
                    .await
                    .map(drop),
            };
            created.map_err(|failure| refuse(failure.message))?;
        }
        let holds = |map: &Option<HashMap<String, String>>, key: &str, value: &str| {
            map.as_ref()
                .and_then(|map| map.get(key))
                .is_some_and(|it| it == value)
        };
        match inspect().await? {
            Some(it)
                if holds(&it.labels, label::INSTALL, &self.context.install)
                    && holds(&it.options, option, value) =>
            {
                Ok(())
            }
            _ => Err(refuse(format!(
                "the network {name} is not Berth's own, or does not keep conversations apart"
            ))),
        }
    }
}
