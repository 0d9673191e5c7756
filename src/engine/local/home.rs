//! HOME volumes on this host, and how they become writable by the container's user.

use berth_controllers::Blueprint;
use berth_specs::*;

use super::{Client, Local, helpers::hand_over};
use crate::{
    engine::{Volumes, home},
    store::{Holds, Volume},
};

impl Local {
    pub(super) fn home(&self, settings: &Settings, role: Role) -> Volume {
        home::volume(&self.store, settings, if role == Role::Admin { Holds::AdminHome } else { Holds::Home })
    }

    async fn has_home(&self, Blueprint { settings, role, .. }: &Blueprint) -> Result<bool, Refusal> {
        home::exists(self, &self.store, &settings.name, &self.home(settings, *role)).await
    }

    /// No engine removes a volume that a container uses, so only one without its container is asked about.
    pub(super) async fn check_homes(&self, blueprints: &[Blueprint]) -> Result<(), Refusal> {
        for blueprint in blueprints.iter().filter(|blueprint| self.id(&blueprint.name).is_none()) {
            self.has_home(blueprint).await?;
        }
        Ok(())
    }

    /// Makes sure of the volume before its container is created. An engine would make a missing one.
    pub(super) async fn provide_home(&self, client: &Client, blueprint: &Blueprint) -> Result<(), Refusal> {
        let volume = self.home(&blueprint.settings, blueprint.role).name;
        if !self.has_home(blueprint).await? && self.is_ours(&volume).await?.is_none() {
            self.create_volume(client, &volume, &blueprint.settings.name, false).await?;
        }
        Ok(())
    }

    pub(super) fn is_home_recorded(&self, Blueprint { settings, role, .. }: &Blueprint) -> bool {
        self.store.volumes_of(&settings.name).contains(&self.home(settings, *role))
    }

    /// Finishes a new HOME through its container, which has not started yet, and only then records it.
    pub(super) async fn finish_home(
        &self,
        client: &Client,
        blueprint: &Blueprint,
        container: &str,
    ) -> Result<(), Refusal> {
        if self.has_home(blueprint).await? {
            // Podman gives a volume the owner of the container's own folder at its first start, and an earlier
            // hand-over may have come to nothing although the engine confirmed it.
            return hand_over(client, container).await;
        }
        let home = self.home(&blueprint.settings, blueprint.role);
        home::check_name(self, &self.store, &home).await?;
        hand_over(client, container).await?;
        home::record(self, &self.store, &blueprint.settings.name, &home).await
    }
}
