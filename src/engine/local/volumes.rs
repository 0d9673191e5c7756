//! This install's volumes on Podman and Docker.

use std::{collections::HashMap, io, path::Path, time::Duration};

use berth_specs::*;
use bollard::{
    body_try_stream,
    models::VolumeCreateRequest,
    query_parameters::{DownloadFromContainerOptions, RemoveVolumeOptions, UploadToContainerOptions},
};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, StreamReader};

use super::{
    Client, Failure, Local, client::filter, client::remove_by_force, containers::has_stopped,
    helpers::hand_over, label, request::bind,
};
use crate::{
    engine::{BINARY, Volumes, home, volumes::copy_failed},
    layout::readable_folder,
    store::{Volume, storage_failed},
};

/// How long measuring volumes may take.
const MEASURING: Duration = Duration::from_secs(1800);

impl Volumes for Local {
    async fn is_ours(&self, volume: &str) -> Result<Option<bool>, Refusal> {
        let found =
            self.client().await?.get::<Value>("inspect a volume", &format!("/volumes/{volume}")).await;
        Ok(Failure::allow_missing(found)?.map(|found| found["Labels"][label::INSTALL] == *self.store.install))
    }

    async fn restored(&self) -> Result<Vec<String>, Refusal> {
        let all = self.volumes(&*self.client().await?).await?.into_iter();
        Ok(all.filter(|(_, labels)| labels[label::RESTORED].is_string()).map(|(name, _)| name).collect())
    }

    async fn measure(&self, volumes: &[String]) -> Result<HashMap<String, u64>, Refusal> {
        let (client, _in_use) =
            (self.client().await?, (self.measuring.read().await, self.helpers.read().await));
        let present = self.volumes(&client).await?;
        let volumes: Vec<&String> = volumes.iter().filter(|volume| present.contains_key(*volume)).collect();
        let mut sizes = HashMap::new();
        for batch in volumes.chunks(100) {
            // In memory, so that a full disk can still be measured.
            let scratch = tempfile::tempdir_in("/dev/shm").map_err(storage_failed)?;
            let answer = scratch.path().join("out/sizes");
            readable_folder(&scratch.path().join("out"))
                .and_then(|()| crate::layout::replace_file(&answer, b"", 0o666))
                .map_err(storage_failed)?;
            let binds: Vec<String> =
                batch.iter().map(|volume| format!("{volume}:/volumes/{volume}:ro,nocopy")).collect();
            let mut host = json!({"Binds": binds, "Mounts": []});
            bind(&client, &mut host, &self.layout.supervisor(), BINARY.as_ref(), true)?;
            bind(&client, &mut host, &answer, Path::new("/sizes"), false)?;
            let tool = [berth_image::tools::COMMAND, "measure", "/volumes", "/sizes"].map(String::from);
            let id = self
                .create_helper(&client, [self.supervisor.command(BINARY), tool.into()].concat(), host)
                .await?;
            let measured = async {
                client.call("start a helper container", client.api.start_container(&id, None)).await?;
                has_stopped(&client, &id, MEASURING).await
            };
            let measured = measured.await;
            remove_by_force(&client, &id).await.and(measured)?;
            let answer = std::fs::read(answer).map_err(storage_failed)?;
            sizes.extend(serde_json::from_slice::<HashMap<String, u64>>(&answer).map_err(|_| {
                Refusal::new(Reason::StorageFailed, "the helper that measures volumes gave no answer")
                    .remedy("Run: berth doctor")
            })?);
        }
        Ok(sizes)
    }

    async fn read(&self, _: &Name, volume: &str, mut to: DuplexStream) -> Result<(), Refusal> {
        let client = self.client().await?;
        self.through_hatch(&client, volume, async |id| {
            let archive = client
                .api
                .download_from_container(id, Some(DownloadFromContainerOptions { path: HOME.into() }));
            let mut archive = StreamReader::new(Box::pin(archive.map_err(io::Error::other)));
            tokio::io::copy_buf(&mut archive, &mut to)
                .await
                .map(drop)
                .map_err(|error| copy_failed(volume, error))
        })
        .await
    }

    /// Docker refuses a link that leads out of where it unpacks, so it unpacks at the root.
    async fn top(&self) -> Result<&'static Path, Refusal> {
        Ok(Path::new(if self.client().await?.is_podman() { "" } else { HOME.trim_start_matches('/') }))
    }

    async fn fill(
        &self,
        conversation: &Name,
        volume: &Volume,
        _: &[Volume],
        from: DuplexStream,
    ) -> Result<(), Refusal> {
        let client = self.client().await?;
        self.create_volume(&client, &volume.name, conversation, true).await?;
        self.through_hatch(&client, &volume.name, async |id| {
            // Podman 5 takes a volume's owner and mode from the first upload only. Docker takes the last.
            hand_over(&client, id).await?;
            let patient = client.api.clone().with_timeout(Duration::from_secs(u32::MAX.into()));
            let path = if client.is_podman() { HOME } else { "/" };
            let options = UploadToContainerOptions { path: path.into(), ..Default::default() };
            let archive = body_try_stream(ReaderStream::with_capacity(from, 1 << 18));
            let written = patient.upload_to_container(id, Some(options), archive).await;
            written.map_err(|error| client.failure("fill a volume", error))?;
            hand_over(&client, id).await
        })
        .await
    }

    async fn adopt(&self, conversation: &Name, all: Vec<Volume>, new: &[Volume]) -> Result<(), Refusal> {
        let client = self.client().await?;
        for volume in new {
            self.shield_from_pruning(&client, &volume.name).await;
        }
        home::save(&self.store, &client.info, conversation, all).await
    }

    async fn remove_volume(&self, volume: &str) -> Result<(), Refusal> {
        let (client, _unmeasured) = (self.client().await?, self.measuring.write().await);
        if self.is_ours(volume).await? != Some(true) {
            return Ok(());
        }
        for keeper in self.summaries(&client, label::KEEPS, volume).await? {
            remove_by_force(&client, &keeper.id).await?;
        }
        self.remove_helpers(&client).await;
        let removed = client
            .call("remove a volume", client.api.remove_volume(volume, None::<RemoveVolumeOptions>))
            .await;
        Ok(Failure::allow_missing(removed).map(drop)?)
    }
}

impl Local {
    /// This install's volumes, each with its labels.
    async fn volumes(&self, client: &Client) -> Result<HashMap<String, Value>, Refusal> {
        let path =
            format!("/volumes?{}", filter("label", &[&format!("{}={}", label::INSTALL, self.store.install)]));
        let listed: Value = client.get("list volumes", &path).await?;
        let ours = listed["Volumes"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["Labels"][label::INSTALL] == *self.store.install);
        Ok(ours.filter_map(|it| Some((it["Name"].as_str()?.to_owned(), it["Labels"].clone()))).collect())
    }

    pub(super) async fn create_volume(
        &self,
        client: &Client,
        volume: &str,
        conversation: &Name,
        is_restored: bool,
    ) -> Result<(), Refusal> {
        let labels = [(label::INSTALL, &*self.store.install), (label::CONVERSATION, conversation)];
        let labels = labels.into_iter().chain(is_restored.then_some((label::RESTORED, "true")));
        let request = VolumeCreateRequest {
            name: Some(volume.into()),
            labels: Some(labels.map(|(label, value)| (label.to_owned(), value.to_owned())).collect()),
            // Docker's prune spares a volume that has an option, and this one changes nothing.
            driver_opts: (!client.is_podman()).then(|| [("size".into(), "0".into())].into()),
            ..Default::default()
        };
        Ok(client.call("create a volume", client.api.create_volume(request)).await.map(drop)?)
    }

    /// Podman's prune spares a volume that a container uses, and a container in a pod that has never started.
    async fn shield_from_pruning(&self, client: &Client, volume: &str) {
        let shield = async {
            let (pod, labels) = (
                format!("berth-keepers-{}", self.store.install),
                json!({label::INSTALL: self.store.install, label::KEEPS: volume}),
            );
            let image = self.empty_image(client).await?;
            // The pod is there already for all but the first.
            client
                .post_to_podman(
                    "create a pod",
                    "/pods/create",
                    json!({"name": pod, "no_infra": true, "labels": {label::INSTALL: self.store.install}}),
                )
                .await
                .ok();
            let volumes = json!([{"Name": volume, "Dest": "/kept", "Options": ["nocopy"]}]);
            let keeper = json!({"pod": pod, "image": image, "command": ["/never-started"], "netns": {"nsmode": "none"}, "volumes": volumes, "labels": labels});
            Ok::<_, Refusal>(client.post_to_podman("create a container", "/containers/create", keeper).await?)
        };
        if client.is_podman()
            && let Err(refusal) = shield.await
        {
            tracing::warn!(
                volume,
                "`podman system prune --volumes` could remove this HOME: {}",
                refusal.message
            );
        }
    }
}
