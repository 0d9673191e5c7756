//! The container's user, and what has to be done once for each image before a turn needs it.

use std::{
    collections::HashMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use berth_controllers::ImageId;
use berth_specs::*;
use bollard::{
    models::{ContainerCreateBody, HostConfig},
    query_parameters::{DownloadFromContainerOptions, RemoveContainerOptions},
};
use futures_util::TryStreamExt;
use rustix::process::{getegid, geteuid};
use serde_json::Value;

use super::{Client, Failure, Local, label};
use crate::{
    layout::{private_folder, replace_file},
    store::storage_failed,
};

/// The files of an image that say who its users are.
const FILES: [&str; 2] = ["passwd", "group"];

/// Lists an image's `VOLUME`s. It is written last.
const VOLUMES: &str = "volumes";

/// The hash of no password, so that SSH over Berth's own API needs no keys. Nothing setuid works inside
/// a container. BusyBox would skip an entry whose field is blank.
const EMPTY_PASSWORD: &str = "$5$berth$qEu/9dTkAH5D2OJDLB6FcN80EM7kthiRE7x9JD4AFKC";

/// Who runs things in a container: the daemon account, or uid 1000 if that is root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub const NAME: &str = "agent";

    pub fn current() -> Self {
        match geteuid().is_root() {
            true => Self { uid: 1000, gid: 1000 },
            false => Self { uid: geteuid().as_raw(), gid: getegid().as_raw() },
        }
    }

    /// The engine's name for the user namespace that keeps these ids as they are on the host.
    pub fn namespace(client: &Client) -> Option<&'static str> {
        match client.info.rootless {
            true => Some("keep-id"),
            false => client.host.has_security_option("userns").then_some("host"),
        }
    }

    /// An image's `passwd` or `group`, with this user in place of whoever had its name or number.
    fn add_to(self, file: &str, original: &str) -> String {
        let (Self { uid, gid }, name) = (self, Self::NAME);
        let shell = if original.contains("/bin/bash") { "/bin/bash" } else { "/bin/sh" };
        let (id, entry) = match file {
            "passwd" => (uid, format!("{name}:{EMPTY_PASSWORD}:{uid}:{gid}::{HOME}:{shell}")),
            _ => (gid, format!("{name}:x:{gid}:")),
        };
        let is_other = |line: &&str| {
            line.split(':').next() != Some(name) && line.split(':').nth(2) != Some(&id.to_string())
        };
        original.lines().filter(is_other).chain([&*entry]).flat_map(|line| [line, "\n"]).collect()
    }
}

/// Creates a container that never starts, and reads the image's [`FILES`] from it. The first create on
/// a large image can take rootless Podman many seconds, which no turn should pay.
pub async fn warm_up(
    client: &Client,
    image: &ImageId,
    install: Option<&str>,
) -> Result<Vec<String>, Failure> {
    let helper = ContainerCreateBody {
        image: Some(image.0.clone()),
        entrypoint: Some(vec!["/never-started".into()]),
        labels: install.map(|install| HashMap::from([(label::INSTALL.into(), install.into())])),
        host_config: Some(HostConfig {
            userns_mode: User::namespace(client).map(Into::into),
            network_mode: Some("none".into()),
            ..Default::default()
        }),
        ..Default::default()
    };
    let id = client.create("prepare the image", None, helper, client.api.timeout() * 10).await?;
    let files = futures_util::future::try_join_all(FILES.map(|file| read_file(client, &id, file))).await;
    remove_by_force(client, &id).await?;
    files
}

async fn read_file(client: &Client, id: &str, file: &str) -> Result<String, Failure> {
    let download = client
        .api
        .download_from_container(id, Some(DownloadFromContainerOptions { path: format!("/etc/{file}") }));
    let archive = Failure::allow_missing(
        client.call("read the image's users", download.try_collect::<Vec<_>>()).await,
    )?;
    let archive = archive.unwrap_or_default().concat();
    let mut text = String::new();
    if let Some(Ok(mut entry)) =
        tar::Archive::new(&archive[..]).entries().ok().and_then(|mut entries| entries.next())
    {
        entry.read_to_string(&mut text).ok();
    }
    Ok(text)
}

/// Removes a container with its anonymous volumes. A named volume, such as a HOME, is never removed.
pub async fn remove_by_force(client: &Client, id: &str) -> Result<(), Failure> {
    let options = RemoveContainerOptions { force: true, v: true, link: false };
    Failure::allow_missing(
        client.call("remove a container", client.api.remove_container(id, Some(options))).await,
    )
    .map(drop)
}

impl Local {
    pub(super) fn image_folder(&self, image: &ImageId) -> PathBuf {
        self.layout.image_files().join(image.0.trim_start_matches("sha256:"))
    }

    pub(super) async fn prepare(&self, client: &Client, image: &ImageId) -> Result<(), Refusal> {
        let folder = self.image_folder(image);
        let is_prepared = || folder.join(VOLUMES).exists();
        if is_prepared() {
            return Ok(());
        }
        let _alone = (self.preparing.lock().await, self.helpers.read().await);
        if !is_prepared() {
            let texts = warm_up(client, image, Some(&self.store.install)).await?;
            let inspected: Value =
                client.get("inspect an image", &format!("/images/{}/json", image.0)).await?;
            let volumes = inspected["Config"]["Volumes"].as_object().into_iter().flat_map(|it| it.keys());
            let volumes = volumes.flat_map(|path| [path, "\n"]).collect();
            private_folder(&folder).map_err(storage_failed)?;
            for (file, text) in FILES.iter().zip(texts).chain([(&VOLUMES, volumes)]) {
                replace_file(&folder.join(file), text.as_bytes(), 0o600).map_err(storage_failed)?;
            }
        }
        Ok(())
    }

    /// The engine gives each `VOLUME` of an image storage that goes with the container. Inside a tree that
    /// is meant to be kept, that would lose files without a word.
    pub(super) fn refuse_volumes_within(&self, image: &ImageId, kept: &[&Path]) -> Result<(), Refusal> {
        let volumes = fs::read_to_string(self.image_folder(image).join(VOLUMES)).unwrap_or_default();
        let is_within =
            |volume: &&Path| !kept.contains(volume) && kept.iter().any(|tree| volume.starts_with(tree));
        volumes.lines().map(Path::new).find(is_within).map_or(Ok(()), |volume| {
            let message =
                format!("the image's VOLUME {} would lose the files written under it", volume.display());
            Err(Refusal::new(Reason::UnsafeMount, message).remedy("Remove that VOLUME from the image"))
        })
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
                User::current().add_to(file, &fs::read_to_string(self.image_folder(image).join(file))?),
            ))
        };
        let hosts = format!("127.0.0.1\tlocalhost {hostname}\n::1\tlocalhost\n");
        FILES.into_iter().map(with_user).chain([Ok(("hosts", hosts))]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_replaces_whoever_had_its_number_and_keeps_the_rest() {
        let original = "root:x:0:0::/root:/bin/bash\nnode:x:1000:1000::/home/node:/bin/sh";
        let merged = User { uid: 1000, gid: 50 }.add_to("passwd", original);
        assert_eq!(
            merged,
            format!("root:x:0:0::/root:/bin/bash\nagent:{EMPTY_PASSWORD}:1000:50::/home/agent:/bin/bash\n")
        );
    }
}
