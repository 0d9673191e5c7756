//! What has to be done once for each image before a turn needs it.

use std::{
    collections::HashMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use berth_controllers::ImageId;
use berth_host::files::{private_folder, replace_file, storage_failed};
use berth_specs::Refusal;
use berth_supervisor::protocol::NAME_SERVER;
use bollard::{
    models::{ContainerCreateBody, HostConfig},
    query_parameters::{ContainerArchiveInfoOptions, DownloadFromContainerOptions},
};
use futures_util::TryStreamExt;
use serde_json::Value;

use super::{EngineClient, Failure, Local, client::remove_by_force};
use crate::{User, container, label};

/// The files of an image that say who its users are.
const FILES: [&str; 2] = ["passwd", "group"];

/// Lists an image's `VOLUME`s. It is written last.
const VOLUMES: &str = "volumes";

/// Creates a container that never starts, and reads the image's [`FILES`] from it. The first create on
/// a large image can take rootless Podman many seconds, which no turn should pay.
pub async fn warm_up(
    client: &EngineClient,
    image: &ImageId,
    install: Option<&str>,
) -> Result<Vec<String>, Failure> {
    let helper = ContainerCreateBody {
        image: Some(image.0.clone()),
        entrypoint: Some(vec!["/never-started".into()]),
        labels: install.map(|install| HashMap::from([(label::INSTALL.into(), install.into())])),
        host_config: Some(HostConfig {
            userns_mode: client.user_namespace().map(Into::into),
            network_mode: Some("none".into()),
            ..Default::default()
        }),
        ..Default::default()
    };
    let id = client
        .create("prepare the image", None, helper, client.api.timeout() * 10)
        .await?;
    let files =
        futures_util::future::try_join_all(FILES.map(|file| read_file(client, &id, file))).await;
    remove_by_force(client, &id).await?;
    files
}

/// Empty if the image lacks it.
async fn read_file(client: &EngineClient, id: &str, file: &str) -> Result<String, Failure> {
    let download = async {
        let mut path = format!("/etc/{file}");
        // Docker would hand over a link as a link, and images made with Nix have those.
        if !client.is_podman() {
            let options = ContainerArchiveInfoOptions { path: path.clone() };
            let target = client
                .api
                .get_container_archive_info(id, Some(options))
                .await?
                .link_target;
            path = if target.is_empty() { path } else { target };
        }
        client
            .api
            .download_from_container(id, Some(DownloadFromContainerOptions { path }))
            .try_collect::<Vec<_>>()
            .await
    };
    let archive = Failure::allow_missing(client.call("read the image's users", download).await)?;
    let archive = archive.unwrap_or_default().concat();
    let mut text = Vec::new();
    if let Some(Ok(mut entry)) = tar::Archive::new(&archive[..])
        .entries()
        .ok()
        .and_then(|mut entries| entries.next())
    {
        entry.read_to_end(&mut text).ok();
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

impl Local {
    pub(super) fn image_folder(&self, image: &ImageId) -> PathBuf {
        self.context
            .layout
            .image_files()
            .join(image.0.trim_start_matches("sha256:"))
    }

    pub(super) async fn prepare(
        &self,
        client: &EngineClient,
        image: &ImageId,
    ) -> Result<(), Refusal> {
        let folder = self.image_folder(image);
        let is_prepared = || folder.join(VOLUMES).exists();
        if is_prepared() {
            return Ok(());
        }
        let _alone = (self.preparing.lock().await, self.helpers.read().await);
        if !is_prepared() {
            let texts = warm_up(client, image, Some(&self.context.install)).await?;
            let inspected: Value = client
                .get("inspect an image", &format!("/images/{}/json", image.0))
                .await?;
            let volumes = inspected["Config"]["Volumes"]
                .as_object()
                .into_iter()
                .flat_map(|it| it.keys());
            let volumes = volumes.flat_map(|path| [path, "\n"]).collect();
            private_folder(&folder).map_err(storage_failed)?;
            for (file, text) in FILES.iter().zip(texts).chain([(&VOLUMES, volumes)]) {
                replace_file(&folder.join(file), text.as_bytes(), 0o600).map_err(storage_failed)?;
            }
        }
        Ok(())
    }

    pub(super) fn refuse_volumes_within(
        &self,
        image: &ImageId,
        kept: &[&Path],
    ) -> Result<(), Refusal> {
        let volumes =
            fs::read_to_string(self.image_folder(image).join(VOLUMES)).unwrap_or_default();
        container::refuse_volumes_within(volumes.lines().map(Path::new), kept)
    }

    /// The files that are mounted over the image's own in `/etc`, by name.
    pub(super) fn etc_files(
        &self,
        image: &ImageId,
        hostname: &str,
    ) -> std::io::Result<Vec<(&'static str, String)>> {
        let with_user = |file| {
            Ok((
                file,
                User::current().add_to(
                    file,
                    &fs::read_to_string(self.image_folder(image).join(file))?,
                ),
            ))
        };
        let hosts = format!("127.0.0.1\tlocalhost {hostname}\n::1\tlocalhost\n");
        FILES
            .into_iter()
            .map(with_user)
            .chain([
                Ok(("hosts", hosts)),
                Ok(("resolv.conf", format!("nameserver {NAME_SERVER}\n"))),
            ])
            .collect()
    }
}
