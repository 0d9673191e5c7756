//! Helper containers, which reach into volumes that the daemon's account may not be able to open itself.
//!
//! They run no user work, hold no slot and carry no conversation's label.

use std::io;

use berth_specs::*;
use bollard::{
    body_full,
    models::ContainerCreateBody,
    query_parameters::{CreateImageOptions, UploadToContainerOptions},
};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::{Client, Local, client::remove_by_force, label, resolve::find_image};
use crate::{
    engine::{User, Volumes},
    store::storage_failed,
};

/// An image with no files, so that helpers work on a host that has no other.
const EMPTY_IMAGE: &str = "localhost/berth/empty:latest";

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
    pub(super) async fn empty_image(&self, client: &Client) -> Result<String, Refusal> {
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

    pub(super) async fn create_helper(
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
                "UsernsMode": client.user_namespace(),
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

    /// Does `work` with the id of a container that never starts, and has the volume as its HOME.
    pub(super) async fn through_hatch(
        &self,
        client: &Client,
        volume: &str,
        work: impl AsyncFnOnce(&str) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.must_have(volume).await?;
        let (_in_use, host) =
            (self.helpers.read().await, json!({"Binds": [format!("{volume}:{HOME}:nocopy")]}));
        let id = self.create_helper(client, vec!["/never-started".into()], host).await?;
        let outcome = work(&id).await;
        remove_by_force(client, &id).await?;
        outcome
    }
}
