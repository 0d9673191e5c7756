//! Reaching into HOME volumes, which the daemon's account may not be able to open itself.
//!
//! That takes helper containers. They run no user work, hold no slot and carry no conversation's label.

use std::{collections::HashMap, io, path::Path};

use berth_specs::*;
use bollard::{
    body_full, body_try_stream,
    models::{ContainerCreateBody, VolumeCreateRequest},
    query_parameters::{
        CreateImageOptions, DownloadFromContainerOptions, RemoveVolumeOptions, UploadToContainerOptions,
    },
};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use serde_json::{Value, json};

use super::{
    Client, Failure, Local,
    accounts::{User, remove_by_force},
    client::filter,
    containers::has_stopped,
    label,
    request::{BINARY, bind},
    resolve::find_image,
};
use crate::{layout::readable_folder, store::storage_failed};

/// An image with no files, so that helpers work on a host that has no other.
const EMPTY_IMAGE: &str = "localhost/berth/empty:latest";
/// How long measuring volumes may take.
const MEASURING: std::time::Duration = std::time::Duration::from_secs(1800);

/// A container that never starts, through which one volume is read or written.
pub struct Hatch<'a> {
    client: &'a Client,
    id: String,
    _in_use: tokio::sync::RwLockReadGuard<'a, ()>,
}

impl Hatch<'_> {
    /// The volume as a tar archive, with one folder at its top.
    pub fn read(&self) -> impl Stream<Item = io::Result<Bytes>> + Send + use<> {
        let options = DownloadFromContainerOptions { path: HOME.into() };
        self.client.api.download_from_container(&self.id, Some(options)).map_err(io::Error::other)
    }

    /// What the paths of an archive for [`Self::write`] start with. Docker refuses a link that leads out
    /// of where it unpacks, so it unpacks at the root.
    pub fn top(client: &Client) -> &'static Path {
        Path::new(if client.is_podman() { "" } else { HOME.trim_start_matches('/') })
    }

    /// Unpacks a tar archive into the volume.
    pub async fn write(
        &self,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), Refusal> {
        let patient = self.client.api.clone().with_timeout(std::time::Duration::from_secs(u32::MAX.into()));
        let path = if self.client.is_podman() { HOME } else { "/" };
        let options = UploadToContainerOptions { path: path.into(), ..Default::default() };
        let written = patient.upload_to_container(&self.id, Some(options), body_try_stream(archive)).await;
        written.map_err(|error| self.client.failure("fill a volume", error))?;
        hand_over(self.client, &self.id).await
    }

    pub async fn close(self) -> Result<(), Refusal> {
        Ok(remove_by_force(self.client, &self.id).await?)
    }
}

/// Gives a container's HOME to its user. A new volume belongs to root, and unpacking an empty folder over
/// it is the one way to change that on both engines without a privileged container.
pub async fn hand_over(client: &Client, container: &str) -> Result<(), Refusal> {
    let ((parent, folder), user) = (HOME.rsplit_once('/').unwrap_or_default(), User::current());
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Directory);
    header.set_mode(0o700);
    header.set_uid(user.uid.into());
    header.set_gid(user.gid.into());
    header.set_mtime(Timestamp::now().since(Timestamp::EPOCH).as_secs());
    header.set_size(0);
    let mut archive = tar::Builder::new(Vec::new());
    let archive = archive
        .append_data(&mut header, format!("{folder}/"), io::empty())
        .and_then(|()| archive.into_inner());
    let options = UploadToContainerOptions { path: parent.into(), ..Default::default() };
    let upload = client.api.upload_to_container(
        container,
        Some(options),
        body_full(archive.map_err(storage_failed)?.into()),
    );
    Ok(client.call("hand over a HOME", upload).await?)
}

impl Local {
    async fn empty_image(&self, client: &Client) -> Result<String, Refusal> {
        let reference: ImageRef = EMPTY_IMAGE.parse().map_err(storage_failed)?;
        let _one_at_a_time = self.creating_shared.lock().await;
        if find_image(client, &reference).await?.is_none() {
            let options = CreateImageOptions {
                from_src: Some("-".into()),
                repo: Some(EMPTY_IMAGE.into()),
                ..Default::default()
            };
            let import = client.api.create_image(Some(options), Some(body_full(vec![0; 1024].into())), None);
            client.call("import an empty image", import.try_collect::<Vec<_>>()).await?;
        }
        Ok(EMPTY_IMAGE.into())
    }

    async fn create_helper(
        &self,
        client: &Client,
        command: Vec<String>,
        mut host: Value,
    ) -> Result<String, Refusal> {
        let User { uid, gid } = User::current();
        json_patch::merge(
            &mut host,
            &json!({
                "NetworkMode": "none",
                "UsernsMode": User::namespace(client),
                "CapDrop": ["ALL"],
                "SecurityOpt": super::request::security_options(client),
                "Ulimits": super::request::ulimits(client),
            }),
        );
        let body = json!({
            "Image": self.empty_image(client).await?,
            "Entrypoint": command,
            "User": format!("{uid}:{gid}"),
            "NetworkDisabled": true,
            "Labels": {label::INSTALL: self.store.install},
            "HostConfig": host,
        });
        let body: ContainerCreateBody = serde_json::from_value(body).map_err(storage_failed)?;
        Ok(client.create("create a helper container", None, body, client.api.timeout()).await?)
    }

    /// Fails if the volume has vanished: an engine would make an empty one.
    pub async fn hatch<'a>(&'a self, client: &'a Client, volume: &str) -> Result<Hatch<'a>, Refusal> {
        if self.is_ours(client, volume).await? != Some(true) {
            return Err(Refusal::new(Reason::HomeMissing, format!("the HOME volume {volume} has vanished")));
        }
        let (_in_use, host) =
            (self.helpers.read().await, json!({"Binds": [format!("{volume}:{HOME}:nocopy")]}));
        Ok(Hatch {
            client,
            id: self.create_helper(client, vec!["/never-started".into()], host).await?,
            _in_use,
        })
    }

    /// How many bytes each volume takes. One that has vanished is left out.
    pub async fn measure(&self, volumes: &[String]) -> Result<HashMap<String, u64>, Refusal> {
        let (client, _in_use) = (self.client().await?, self.helpers.read().await);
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
            sizes.extend(serde_json::from_slice::<HashMap<String, u64>>(&answer).map_err(storage_failed)?);
        }
        Ok(sizes)
    }

    /// This install's volumes, each with its labels.
    pub async fn volumes(&self, client: &Client) -> Result<HashMap<String, Value>, Refusal> {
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

    pub async fn create_volume(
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
    pub async fn shield_from_pruning(&self, client: &Client, volume: &str) {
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

    /// Removes a volume of this install, which none of its conversations' containers may still use.
    pub async fn remove_volume(&self, client: &Client, volume: &str) -> Result<(), Refusal> {
        if self.is_ours(client, volume).await? != Some(true) {
            return Ok(());
        }
        for keeper in self.summaries(client, label::KEEPS, volume).await? {
            remove_by_force(client, &keeper.id).await?;
        }
        self.remove_helpers(client).await;
        let removed = client
            .call("remove a volume", client.api.remove_volume(volume, None::<RemoveVolumeOptions>))
            .await;
        Ok(Failure::allow_missing(removed).map(drop)?)
    }

    /// The volumes that a restore made and never put to use.
    pub async fn unfinished_volumes(&self, client: &Client) -> Result<Vec<String>, Refusal> {
        let homes: Vec<String> =
            self.store.all_homes().into_values().flatten().map(|home| home.volume).collect();
        let is_unfinished =
            |(name, labels): &(String, Value)| labels[label::RESTORED].is_string() && !homes.contains(name);
        Ok(self.volumes(client).await?.into_iter().filter(is_unfinished).map(|(name, _)| name).collect())
    }
}
