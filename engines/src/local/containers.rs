//! Listing, starting, stopping and removing this install's containers.

use std::{collections::HashMap, fs, io, path::Path, sync::Arc, time::Duration};

use berth_controllers::{Blueprint, ContainerName, EngineState, ImageId, Listed};
use berth_host::files::{readable_folder, replace_file, storage_failed};
use berth_specs::{Limits, NetworkMode, Reason, Refusal};
use berth_supervisor::protocol::{LOCALTIME, Ticket};
use bollard::{models::ContainerCreateBody, query_parameters::StopContainerOptions};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};

use super::{
    EngineClient, Failure, Local,
    client::{LIBPOD, filter, remove_by_force},
    request::CreateRequest,
};
use crate::{
    Kept, Presence,
    container::{self, unenforceable},
    label,
};

/// How long a started container's supervisor gets to dial in.
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a container gets to stop when asked, and then when killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Summary {
    pub id: String,
    #[serde(default)]
    state: String,
    labels: Option<HashMap<String, String>>,
}

impl Summary {
    fn label(&self, name: &str) -> Option<&str> {
        self.labels.as_ref()?.get(name).map(String::as_str)
    }

    pub fn is_stopped(&self) -> bool {
        self.listed()
            .is_some_and(|listed| listed.state == EngineState::Stopped)
    }

    fn listed(&self) -> Option<Listed> {
        Some(Listed {
            name: ContainerName(self.label(label::CONTAINER)?.into()),
            conversation: self.label(label::CONVERSATION)?.parse().ok()?,
            role: self.label(label::ROLE)?.parse().ok()?,
            fingerprint: serde_json::from_str(self.label(label::FINGERPRINT)?).ok()?,
            state: match self.state.as_str() {
                "created" | "configured" | "initialized" | "exited" | "stopped" | "dead"
                | "removing" => EngineState::Stopped,
                "running" | "restarting" | "stopping" => EngineState::Running,
                "paused" => EngineState::Paused,
                _ => EngineState::Unknown,
            },
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspected {
    state: InspectedState,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct InspectedState {
    running: bool,
    status: String,
    #[serde(rename = "OOMKilled")]
    oom_killed: bool,
    exit_code: i64,
}

impl InspectedState {
    fn is_stopped(&self) -> bool {
        !self.running && !matches!(self.status.as_str(), "stopping" | "paused")
    }
}

/// `None` if the container is gone.
async fn inspect(client: &EngineClient, id: &str) -> Result<Option<InspectedState>, Failure> {
    let inspected = client
        .get::<Inspected>("inspect a container", &format!("/containers/{id}/json"))
        .await;
    Ok(Failure::allow_missing(inspected)?.map(|inspected| inspected.state))
}

/// Only Podman's own API tells of that.
async fn has_health_check(client: &EngineClient, image: &ImageId) -> Result<bool, Failure> {
    let image: serde_json::Value = client
        .get(
            "inspect an image",
            &format!("{LIBPOD}/images/{}/json", image.0),
        )
        .await?;
    Ok(!image["Healthcheck"].is_null())
}

/// Whether the engine came to count the container as stopped in time. Podman's own `wait` polls slowly.
async fn has_stopped(client: &EngineClient, id: &str, limit: Duration) -> Result<bool, Failure> {
    let began = Instant::now();
    while !inspect(client, id)
        .await?
        .is_none_or(|state| state.is_stopped())
    {
        if began.elapsed() > limit {
            return Ok(false);
        }
        sleep(Duration::from_millis(2) + began.elapsed() / 10).await;
    }
    Ok(true)
}

/// The containers of `install` that have `label`. An image can pass labels on, but never the install's id.
pub async fn summaries(
    client: &EngineClient,
    install: &str,
    label: &str,
    value: &str,
) -> Result<Vec<Summary>, Failure> {
    let path = format!(
        "/containers/json?all=true&{}",
        filter("label", &[&format!("{label}={value}")])
    );
    let mut all: Vec<Summary> = client.get("list containers", &path).await?;
    all.retain(|it| it.label(label) == Some(value) && it.label(label::INSTALL) == Some(install));
    Ok(all)
}

impl Local {
    pub(super) fn id(&self, container: &ContainerName) -> Option<String> {
        self.ids.lock().get(container).cloned()
    }

    pub(super) async fn summaries(
        &self,
        client: &EngineClient,
        label: &str,
        value: &str,
    ) -> Result<Vec<Summary>, Failure> {
        summaries(client, &self.context.install, label, value).await
    }

    pub(super) async fn list_containers(
        &self,
        client: &EngineClient,
    ) -> Result<Vec<Listed>, Refusal> {
        client.tags.forget();
        let summaries = self
            .summaries(client, label::OWNER, &self.context.install)
            .await?;
        let mut ids = self.ids.lock();
        let mut listed = Vec::new();
        for summary in summaries {
            if let Some(container) = summary.listed() {
                ids.insert(container.name.clone(), summary.id);
                listed.push(container);
            }
        }
        self.context
            .supervisors
            .close_unlisted(&|container| ids.contains_key(container));
        Ok(listed)
    }

    /// Removes the helper containers that a crash left behind.
    pub(super) async fn remove_helpers(&self, client: &EngineClient) {
        let Ok(_no_helper_in_use) = self.helpers.try_write() else {
            return;
        };
        let summaries = self
            .summaries(client, label::INSTALL, &self.context.install)
            .await
            .unwrap_or_default();
        for helper in summaries.iter().filter(|it| {
            it.label(label::CONVERSATION)
                .or(it.label(label::KEEPS))
                .is_none()
        }) {
            remove_by_force(client, &helper.id).await.ok();
        }
    }

    pub(super) async fn start_container(
        &self,
        client: &Arc<EngineClient>,
        wanted: &Blueprint,
        kept: &Arc<Kept>,
    ) -> Result<(), Refusal> {
        let request = self
            .request(
                client,
                wanted.settings.clone(),
                &wanted.fingerprint.image,
                wanted.role,
                kept,
            )
            .await?;
        if request.blueprint.name != wanted.name {
            let message = "a mounted folder changed while the container was being started";
            return Err(Refusal::new(Reason::UnsafeMount, message).remedy("Try again"));
        }
        if let Some(id) = self.id(&wanted.name) {
            match self.launch(client, &id, &request).await {
                // It was removed or damaged from outside. Only /tmp is lost by making another.
                Err(refusal) if refusal.reason == Reason::StartFailed => {
                    self.remove_container(client, &wanted.name).await?
                }
                launched => return launched,
            }
        }
        let id = self.create(client, &request).await?;
        self.launch(client, &id, &request).await
    }

    async fn create(
        &self,
        client: &EngineClient,
        request: &CreateRequest,
    ) -> Result<String, Refusal> {
        let CreateRequest {
            blueprint, body, ..
        } = request;
        let folder = self.context.layout.link(&blueprint.name);
        self.prepare(client, &blueprint.fingerprint.image).await?;
        readable_folder(&folder).map_err(storage_failed)?;
        for (file, text) in self
            .etc_files(&blueprint.fingerprint.image, &blueprint.settings.name)
            .map_err(storage_failed)?
        {
            replace_file(&folder.join(file), text.as_bytes(), 0o644).map_err(storage_failed)?;
        }
        for (point, is_folder) in &request.mount_points {
            make_mount_point(&folder, point, *is_folder).map_err(storage_failed)?;
        }
        if blueprint.settings.network.mode == NetworkMode::Bridge {
            self.provide_network(client, &blueprint.settings.name)
                .await?;
        }

        let name = Some(blueprint.name.to_string());
        let mut body: ContainerCreateBody = serde_json::from_value(body.clone())
            .map_err(|error| Refusal::new(Reason::StartFailed, error))?;
        // For a health check that is switched off, Podman leaves a systemd timer behind at each start.
        if client.is_podman() && !has_health_check(client, &blueprint.fingerprint.image).await? {
            body.healthcheck = None;
        }
        let id = match client
            .create("create the container", name, body, client.api.timeout())
            .await
        {
            Ok(id) => id,
            // An earlier create may have outlasted its timeout. Podman reports the name conflict as a 500.
            Err(failure) => match self
                .summaries(client, label::CONTAINER, &blueprint.name.0)
                .await?
                .pop()
            {
                Some(adopted) => adopted.id,
                None => return Err(explain(failure, blueprint)),
            },
        };
        self.ids.lock().insert(blueprint.name.clone(), id.clone());
        Ok(id)
    }

    /// Starts a container. Its supervisor often dials in before the engine answers, and that is enough.
    async fn launch(
        &self,
        client: &Arc<EngineClient>,
        id: &str,
        request: &CreateRequest,
    ) -> Result<(), Refusal> {
        let name = &request.blueprint.name;
        let ticket = Ticket {
            zone: container::zone(),
            ..request.ticket.clone()
        };
        let mut presence = self
            .context
            .supervisors
            .expect(name, ticket)
            .map_err(storage_failed)?;
        if let Ok(zone) = fs::read("/etc/localtime") {
            replace_file(
                &self.context.layout.link(name).join(LOCALTIME),
                &zone,
                0o644,
            )
            .map_err(storage_failed)?;
        }

        let (starter, started_id) = (client.clone(), id.to_owned());
        let started = tokio::spawn(async move {
            starter
                .call(
                    "start the container",
                    starter.api.start_container(&started_id, None),
                )
                .await
        });
        let failure = async {
            if let Ok(Err(failure)) = started.await {
                return explain(failure, &request.blueprint);
            }
            sleep(Duration::from_millis(200)).await;
            let why = match has_stopped(client, id, DIAL_TIMEOUT).await {
                Ok(true) => self.cause_of_death(client, name).await,
                Ok(false) => "its supervisor never dialled in".into(),
                Err(failure) => return failure.into(),
            };
            let remedy = "Check the limits, that the image is for this machine, and that BERTH_DIR is not mounted noexec";
            Refusal::new(
                Reason::StartFailed,
                format!("the container did not come up: {why}"),
            )
            .remedy(remedy)
        };
        let arrived = async {
            presence
                .wait_for(|it| !matches!(it, Presence::Absent))
                .await
                .map(|it| it.clone())
        };
        let refusal = tokio::select! {
            Ok(presence) = arrived => match presence {
                Presence::Rejected(refusal) => refusal,
                _ => return Ok(()),
            },
            refusal = failure => refusal,
        };
        // A start that is still under way must come to nothing, since its slot is given up.
        self.context.supervisors.turn_away(name);
        if matches!(
            refusal.reason,
            Reason::LimitUnenforceable | Reason::UnsafeMount | Reason::Unsupported
        ) {
            self.stop_container(client, name).await?;
        }
        Err(refusal)
    }

    pub(super) async fn stop_container(
        &self,
        client: &EngineClient,
        container: &ContainerName,
    ) -> Result<(), Refusal> {
        let asked = self.context.supervisors.shut_down(container).await;
        let Some(id) = self.id(container) else {
            return Ok(());
        };
        if asked && has_stopped(client, &id, STOP_TIMEOUT).await? {
            return Ok(());
        }
        let kill = client.api.stop_container(
            &id,
            Some(StopContainerOptions {
                t: Some(0),
                signal: None,
            }),
        );
        timeout(STOP_TIMEOUT, kill).await.ok();
        if has_stopped(client, &id, STOP_TIMEOUT).await? {
            return Ok(());
        }
        tracing::warn!(%container, "removing a container that will not stop");
        self.remove_container(client, container).await
    }

    pub(super) async fn remove_container(
        &self,
        client: &EngineClient,
        container: &ContainerName,
    ) -> Result<(), Refusal> {
        let Some(id) = self.id(container) else {
            return Ok(());
        };
        remove_by_force(client, &id).await?;
        self.ids.lock().remove(container);
        self.context
            .supervisors
            .close(container)
            .map_err(storage_failed)
    }

    pub(super) async fn cause_of_death(
        &self,
        client: &EngineClient,
        container: &ContainerName,
    ) -> String {
        let Some(id) = self.id(container) else {
            return "it was removed".into();
        };
        match inspect(client, &id).await {
            // Engines keep that mark after any run was killed for memory, also one that the container survived.
            Ok(Some(InspectedState {
                oom_killed: true, ..
            })) => "out of memory (limits.memory), or killed from outside since a run was".into(),
            Ok(Some(InspectedState { exit_code: 137, .. })) => "it was killed from outside".into(),
            Ok(Some(InspectedState { exit_code, .. })) => {
                format!("its supervisor exited with status {exit_code}")
            }
            Ok(None) => "it was removed".into(),
            Err(failure) => failure.message,
        }
    }
}

/// Makes an empty folder or file at `point`, and the folders between `top` and it.
fn make_mount_point(top: &Path, point: &Path, is_folder: bool) -> io::Result<()> {
    let deepest = if is_folder {
        point
    } else {
        point.parent().unwrap_or(top)
    };
    for folder in deepest.ancestors().take_while(|folder| *folder != top) {
        readable_folder(folder)?;
    }
    if is_folder {
        Ok(())
    } else {
        replace_file(point, b"", 0o644)
    }
}

/// Says what an engine's refusal to create or start a container means.
fn explain(failure: Failure, blueprint: &Blueprint) -> Refusal {
    let Limits { memory, cpus, pids } = blueprint.settings.limits;
    let text = failure.message.to_lowercase();
    let limits = [
        ("memory", "memory", memory.is_some()),
        ("cpus", "cpu", cpus.is_some()),
        ("pids", "pids", pids.is_some()),
    ];
    let is_cgroup = text.contains("cgroup")
        || text.contains("controller")
        || text.contains(".max")
        || text.contains("cfs");
    match limits
        .iter()
        .find(|(_, word, asked)| *asked && is_cgroup && text.contains(word))
    {
        _ if failure.status.is_none() => failure.into(),
        Some((limit, ..)) => unenforceable(limit, &failure.message),
        None => Refusal::new(Reason::StartFailed, failure.message).remedy("Run: berth doctor"),
    }
}
