//! HOME volumes: made once, writable by the container's user, and never silently replaced.

use std::collections::HashMap;

use berth_controllers::Blueprint;
use berth_specs::*;
use bollard::{models::VolumeCreateRequest, query_parameters::UploadToContainerOptions};
use serde::Deserialize;

use super::{Client, Failure, HOME_ENGINE, Known, Local, accounts::User, label};
use crate::{
    store::{Home, storage_failed},
    util::to_json,
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Volume {
    labels: Option<HashMap<String, String>>,
}

impl Local {
    /// An admin's turns have a HOME that no member has ever written.
    pub(super) fn home_volume(&self, conversation: &Name, role: Role) -> String {
        let kind = if role == Role::Admin { "admin" } else { "home" };
        format!("berth-{conversation}-{kind}-{}", self.store.install)
    }

    fn home_of(&self, Blueprint { settings, role, .. }: &Blueprint) -> Home {
        Home { volume: self.home_volume(&settings.name, *role), identity: settings.identity.clone() }
    }

    /// Whether the HOME has been made. Fails if it has, and is no longer there.
    async fn has_home(&self, client: &Client, blueprint: &Blueprint) -> Result<bool, Refusal> {
        let (name, home) = (&blueprint.settings.name, self.home_of(blueprint));
        let Some(recorded) = self.store.homes_of(name).into_iter().find(|it| it.volume == home.volume) else {
            return Ok(false);
        };
        let remedy =
            format!("Restore it with `berth restore`, or start afresh with: berth storage purge {name}");
        let problem = match self.is_ours(client, &home.volume).await? {
            _ if recorded != home => "belongs to an earlier conversation with another id",
            Some(true) => return Ok(true),
            Some(false) => "has been replaced by one that Berth did not make",
            None => "has vanished",
        };
        Err(Refusal::new(Reason::HomeMissing, format!("the HOME volume {} {problem}", home.volume))
            .remedy(remedy))
    }

    /// `None` if there is no such volume.
    async fn is_ours(&self, client: &Client, volume: &str) -> Result<Option<bool>, Failure> {
        let found = Failure::allow_missing(
            client.get::<Volume>("inspect a volume", &format!("/volumes/{volume}")).await,
        )?;
        Ok(found
            .map(|found| found.labels.unwrap_or_default().get(label::INSTALL) == Some(&self.store.install)))
    }

    /// No engine removes a volume that a container uses, so only one without its container is asked about.
    pub(super) async fn check_homes(&self, client: &Client, blueprints: &[Blueprint]) -> Result<(), Refusal> {
        for blueprint in blueprints.iter().filter(|blueprint| self.id(&blueprint.name).is_none()) {
            self.has_home(client, blueprint).await?;
        }
        Ok(())
    }

    /// Makes sure of the volume before its container is created. An engine would make a missing one.
    pub(super) async fn provide_home(&self, client: &Client, blueprint: &Blueprint) -> Result<(), Refusal> {
        let volume = self.home_of(blueprint).volume;
        if !self.has_home(client, blueprint).await? && self.is_ours(client, &volume).await?.is_none() {
            let labels =
                [(label::INSTALL, &*self.store.install), (label::CONVERSATION, &blueprint.settings.name)];
            let labels =
                Some(labels.into_iter().map(|(label, value)| (label.to_owned(), value.to_owned())).collect());
            let request = VolumeCreateRequest { name: Some(volume), labels, ..Default::default() };
            client.call("create a volume", client.api.create_volume(request)).await?;
        }
        Ok(())
    }

    pub(super) fn is_home_recorded(&self, blueprint: &Blueprint) -> bool {
        self.store.homes_of(&blueprint.settings.name).contains(&self.home_of(blueprint))
    }

    /// Finishes a new HOME through its container, which has not started yet, and only then records it.
    pub(super) async fn finish_home(
        &self,
        client: &Client,
        blueprint: &Blueprint,
        container: &str,
    ) -> Result<(), Refusal> {
        if self.has_home(client, blueprint).await? {
            return Ok(());
        }
        let home = self.home_of(blueprint);
        if self.is_ours(client, &home.volume).await? != Some(true) {
            let message = format!("the name {} is taken by a volume that Berth did not make", home.volume);
            return Err(Refusal::new(Reason::HomeMissing, message).remedy("Remove that volume"));
        }
        let (parent, folder) = HOME.rsplit_once('/').unwrap_or_default();
        let options = UploadToContainerOptions { path: parent.into(), ..Default::default() };
        let archive = bollard::body_full(owned_folder(folder).map_err(storage_failed)?.into());
        client
            .call("hand over a HOME", client.api.upload_to_container(container, Some(options), archive))
            .await?;
        self.store.set_fact(HOME_ENGINE, to_json(&Known::from(&client.info))).await?;
        self.store.add_home(&blueprint.settings.name, home).await
    }
}

/// An archive of one empty folder that belongs to the container's user. A new volume belongs to root, and
/// unpacking this over it is the one way to change that on both engines without a privileged container.
fn owned_folder(name: &str) -> std::io::Result<Vec<u8>> {
    let (user, mut header) = (User::current(), tar::Header::new_gnu());
    header.set_entry_type(tar::EntryType::Directory);
    header.set_mode(0o700);
    header.set_uid(user.uid.into());
    header.set_gid(user.gid.into());
    header.set_mtime(Timestamp::now().since(Timestamp::EPOCH).as_secs());
    header.set_size(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, format!("{name}/"), std::io::empty())?;
    archive.into_inner()
}
