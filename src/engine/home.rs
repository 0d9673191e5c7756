//! HOME volumes: made once, writable by the container's user, and never silently replaced.

use std::collections::HashMap;

use berth_controllers::Blueprint;
use berth_specs::*;
use serde::Deserialize;

use super::{Client, Failure, HOME_ENGINE, Known, Local, label, volumes::hand_over};
use crate::{store::Home, util::to_json};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Volume {
    labels: Option<HashMap<String, String>>,
}

impl Local {
    pub(super) fn home_volume(&self, conversation: &Name, role: Role) -> String {
        let admin = role == Role::Admin;
        let recorded = self.store.homes_of(conversation).into_iter().find(|home| home.admin == admin);
        recorded.map_or_else(
            || {
                format!(
                    "berth-{conversation}-{}-{}",
                    if admin { "admin" } else { "home" },
                    self.store.install
                )
            },
            |home| home.volume,
        )
    }

    fn home_of(&self, Blueprint { settings, role, .. }: &Blueprint) -> Home {
        Home {
            volume: self.home_volume(&settings.name, *role),
            admin: *role == Role::Admin,
            identity: settings.identity.clone(),
        }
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
    pub(super) async fn is_ours(&self, client: &Client, volume: &str) -> Result<Option<bool>, Failure> {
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
            self.create_volume(client, &volume, &blueprint.settings.name, false).await?;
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
            // Podman gives a volume the owner of the container's own folder at its first start.
            return if client.is_podman() { hand_over(client, container).await } else { Ok(()) };
        }
        let home = self.home_of(blueprint);
        if self.is_ours(client, &home.volume).await? != Some(true) {
            let message = format!("the name {} is taken by a volume that Berth did not make", home.volume);
            return Err(Refusal::new(Reason::HomeMissing, message).remedy("Remove that volume"));
        }
        hand_over(client, container).await?;
        let name = &blueprint.settings.name;
        self.adopt_homes(client, name, [self.store.homes_of(name), vec![home.clone()]].concat(), &[home])
            .await
    }

    /// Records `all` as a conversation's HOMEs, of which those in `new` have just been made.
    pub async fn adopt_homes(
        &self,
        client: &Client,
        name: &Name,
        all: Vec<Home>,
        new: &[Home],
    ) -> Result<(), Refusal> {
        self.store.set_fact(HOME_ENGINE, to_json(&Known::from(&client.info))).await?;
        for home in new {
            self.shield_from_pruning(client, &home.volume).await;
        }
        self.store.set_homes(name, all).await
    }
}
