//! The volumes in which version 0.1 kept HOMEs. They are only read and removed.

use std::{
    collections::HashMap,
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use berth_controllers::ContainerName;
use berth_host::files::storage_failed;
use berth_specs::{HOME, ImageRef, Reason, Refusal};
use berth_supervisor::{files::BUFFER, tools};
use bollard::{
    body_full,
    models::ContainerCreateBody,
    query_parameters::{CreateImageOptions, RemoveVolumeOptions},
};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::json;
use tokio::{io::DuplexStream, net::UnixListener};

use super::{
    EngineClient, Failure, Local,
    client::{LIBPOD, filter, remove_by_force},
    request::{bind, security_options, ulimits},
    resolve::find_image,
};
use crate::{BINARY, Kept, ListedVolume, Place, User, Volumes, label, mounts};

/// An image with no files, so that a helper works on a host that has no other.
const EMPTY_IMAGE: &str = "localhost/berth/empty:latest";
/// Where a helper finds the daemon.
const HELPER_SOCKET: &str = "/daemon.sock";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Volume {
    name: String,
    labels: Option<HashMap<String, String>>,
    mountpoint: PathBuf,
    #[serde(default)]
    created_at: String,
}

impl Volume {
    fn label(&self, name: &str) -> Option<&str> {
        self.labels.as_ref()?.get(name).map(String::as_str)
    }
}

async fn inspect(client: &EngineClient, volume: &str) -> Result<Option<Volume>, Failure> {
    Failure::allow_missing(
        client
            .get("inspect a volume", &format!("/volumes/{volume}"))
            .await,
    )
}

#[async_trait]
impl Volumes for Local {
    fn checked_workspace(&self, kept: &Kept) -> Result<PathBuf, Refusal> {
        let client = self.client.lock().clone();
        let socket = client.map(|client| client.info.socket.clone());
        let policy = mounts::Policy {
            layout: &self.context.layout,
            catalog: &self.context.catalog(),
            engine_socket: socket.as_deref().unwrap_or_default().as_ref(),
            engine_storage: &self.storage_folder().unwrap_or_default(),
        };
        policy.workspace_of(kept)
    }

    fn storage_folder(&self) -> Option<PathBuf> {
        Some(self.client.lock().as_ref()?.host.storage.clone())
    }

    fn holds_its_volumes(&self, container: &ContainerName) -> bool {
        self.id(container).is_some()
    }

    async fn is_ours(&self, volume: &str) -> Result<Option<bool>, Refusal> {
        let found = inspect(&*self.client().await?, volume).await?;
        Ok(found.map(|found| found.label(label::INSTALL) == Some(&self.context.install)))
    }

    async fn list_volumes(&self) -> Result<Vec<ListedVolume>, Refusal> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Listing {
            volumes: Option<Vec<Volume>>,
        }
        let ours = filter(
            "label",
            &[&format!("{}={}", label::INSTALL, self.context.install)],
        );
        let listing: Listing = self
            .client()
            .await?
            .get("list volumes", &format!("/volumes?{ours}"))
            .await?;
        let listed = |volume: Volume| {
            volume
                .label(label::INSTALL)
                .filter(|install| *install == self.context.install)?;
            Some(ListedVolume {
                folder: volume.label(label::CONVERSATION)?.parse().ok()?,
                created: volume.created_at.parse().ok(),
                place: Place::Volume(volume.name),
                identity: None,
                capacity: None,
            })
        };
        Ok(listing
            .volumes
            .into_iter()
            .flatten()
            .filter_map(listed)
            .collect())
    }

    /// An ordinary account cannot open Docker's storage.
    async fn volume_folder(&self, volume: &str) -> Result<Option<PathBuf>, Refusal> {
        let found = inspect(&*self.client().await?, volume).await?;
        Ok(found
            .map(|found| found.mountpoint)
            .filter(|folder| folder.read_dir().is_ok()))
    }

    /// The helper runs no user work, holds no slot and carries no conversation's label.
    async fn serve_volume(
        &self,
        volumes: &[String],
        _: &str,
        mut connection: DuplexStream,
    ) -> Result<(), Refusal> {
        let (client, _in_use) = (self.client().await?, self.helpers.read().await);
        // In memory, so that a full disk can still be measured.
        let scratch = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in("/dev/shm");
        let scratch = scratch.map_err(storage_failed)?;
        let socket = scratch.path().join("sock");
        let listener = UnixListener::bind(&socket).map_err(storage_failed)?;
        std::fs::set_permissions(&socket, Permissions::from_mode(0o666)).map_err(storage_failed)?;

        let id = self.create_helper(&client, &volumes[0], &socket).await?;
        let served = async {
            client
                .call(
                    "start a helper container",
                    client.api.start_container(&id, None),
                )
                .await?;
            let Ok(Ok((mut helper, _))) =
                tokio::time::timeout(client.api.timeout(), listener.accept()).await
            else {
                let message = "the helper that reads a volume did not come up";
                return Err(Refusal::new(Reason::StartFailed, message).remedy("Run: berth doctor"));
            };
            // Whoever reads the connection notices if it is cut.
            tokio::io::copy_bidirectional_with_sizes(&mut helper, &mut connection, BUFFER, BUFFER)
                .await
                .ok();
            Ok(())
        };
        let served = served.await;
        remove_by_force(&client, &id).await?;
        served
    }

    async fn remove_volume(&self, volume: &str) -> Result<(), Refusal> {
        let client = self.client().await?;
        if self.is_ours(volume).await? == Some(true) {
            for keeper in self.summaries(&client, label::KEEPS, volume).await? {
                remove_by_force(&client, &keeper.id).await?;
            }
            self.remove_helpers(&client).await;
            let removed = client
                .api
                .remove_volume(volume, None::<RemoveVolumeOptions>);
            Failure::allow_missing(client.call("remove a volume", removed).await)?;
        }
        Ok(())
    }

    /// Removes the pod that held Podman's keepers, once it is empty.
    async fn remove_keepers(&self) -> Result<(), Refusal> {
        let client = self.client().await?;
        if !client.is_podman() {
            return Ok(());
        }
        let path = format!("{LIBPOD}/pods/berth-keepers-{}", self.context.install);
        let pod = Failure::allow_missing(
            client
                .get::<serde_json::Value>("inspect a pod", &format!("{path}/json"))
                .await,
        )?;
        if pod.is_some_and(|pod| {
            pod["Labels"][label::INSTALL] == *self.context.install && pod["NumContainers"] == 0
        }) {
            client.delete("remove a pod", &path).await?;
        }
        Ok(())
    }
}

impl Local {
    async fn create_helper(
        &self,
        client: &EngineClient,
        volume: &str,
        socket: &Path,
    ) -> Result<String, Refusal> {
        let User { uid, gid } = User::current();
        let mut host = json!({
            "NetworkMode": "none",
            "UsernsMode": client.user_namespace(),
            "CapDrop": ["ALL"],
            "SecurityOpt": security_options(client),
            "Ulimits": ulimits(client),
            "Binds": [format!("{volume}:{HOME}:nocopy")],
            "Mounts": [],
        });
        bind(
            client,
            &mut host,
            &self.context.layout.supervisor(),
            BINARY.as_ref(),
            true,
        )?;
        bind(client, &mut host, socket, HELPER_SOCKET.as_ref(), false)?;
        let tool = tools::Tool::ServeTree {
            tree: HOME.into(),
            socket: HELPER_SOCKET.into(),
        }
        .arguments();
        let body = json!({
            "Image": self.empty_image(client).await?,
            "Entrypoint": ([self.context.supervisor.command(BINARY), tool.into()].concat()),
            "User": format!("{uid}:{gid}"),
            "NetworkDisabled": true,
            "Labels": {label::INSTALL: self.context.install},
            "HostConfig": host,
        });
        let body: ContainerCreateBody = serde_json::from_value(body).map_err(storage_failed)?;
        Ok(client
            .create(
                "create a helper container",
                None,
                body,
                client.api.timeout(),
            )
            .await?)
    }

    async fn empty_image(&self, client: &EngineClient) -> Result<&'static str, Refusal> {
        let reference: ImageRef = EMPTY_IMAGE.parse().map_err(storage_failed)?;
        let _one_at_a_time = self.creating_shared.lock().await;
        if find_image(client, &reference).await?.is_none() {
            let options = CreateImageOptions {
                from_src: Some("-".into()),
                repo: Some(EMPTY_IMAGE.into()),
                ..Default::default()
            };
            let import =
                client
                    .api
                    .create_image(Some(options), Some(body_full(vec![0; 1024].into())), None);
            client
                .call("import an empty image", import.try_collect::<Vec<_>>())
                .await?;
        }
        Ok(EMPTY_IMAGE)
    }
}
