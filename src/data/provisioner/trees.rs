//! Gives each conversation its trees before an engine needs them, and checks those that an engine holds.

use std::sync::Arc;

use berth_engines::{Engine, Holds, Kept, Known, ListedVolume, Place, Tree, home};
use berth_host::blocking;
use berth_specs::{EngineChoice, Reason, Refusal, Role, Settings, json::to_json};

use super::{Provisioner, change::HOME_ENGINE};
use crate::state::{Discarded, other_name};

impl Provisioner {
    /// Makes the HOME folders that `roles` lack. Returns the conversation's storage as it is on record, and as it
    /// will be with the claims that it gets at its next start.
    pub(super) async fn plan_trees(
        &self,
        engine: &dyn Engine,
        settings: &Settings,
        roles: &[Role],
    ) -> Result<(Arc<Kept>, Arc<Kept>), Refusal> {
        let mut kept = self.store.kept.of(&settings.name, &settings.identity);
        if kept.trees.is_empty() {
            self.adopt_lost_volumes().await?;
            kept = self.store.kept.of(&settings.name, &settings.identity);
        }
        for tree in self.mountable_trees(&kept) {
            self.must_be_mountable(&kept, tree).await?;
        }
        let mut claims = Vec::new();
        for holds in engine.trees_for(roles) {
            if kept.place(holds).is_some() {
                continue;
            }
            match engine.new_place(&kept, holds, None) {
                Place::Folder => kept = self.make_home(kept, holds).await?,
                claim => claims.push((holds, claim)),
            }
        }
        let mut planned = kept.clone();
        for (holds, claim) in claims {
            Arc::make_mut(&mut planned).set_place(holds, Some(claim));
        }
        Ok((kept, planned))
    }

    async fn make_home(&self, kept: Arc<Kept>, holds: Holds) -> Result<Arc<Kept>, Refusal> {
        let (layout, wanted) = (self.layout.clone(), kept.clone());
        blocking(move || home::make(&layout, &wanted, holds)).await?;
        self.record_place(&kept, holds, Some(Place::Folder)).await
    }

    async fn record_place(
        &self,
        kept: &Kept,
        holds: Holds,
        place: Option<Place>,
    ) -> Result<Arc<Kept>, Refusal> {
        self.store
            .kept
            .update(kept, |kept| kept.set_place(holds, place))
            .await
    }

    /// Makes and records the claims that the conversation lacks.
    pub(super) async fn provide_claims(
        &self,
        engine: &dyn Engine,
        settings: &Settings,
        role: Role,
    ) -> Result<Arc<Kept>, Refusal> {
        let mut kept = self.store.kept.of(&settings.name, &settings.identity);
        for holds in engine.trees_for(&[role]) {
            let recorded = kept.place(holds).cloned();
            let place = recorded
                .clone()
                .unwrap_or_else(|| engine.new_place(&kept, holds, None));
            let Place::Claim(claim) = &place else {
                continue;
            };
            if recorded.is_some() {
                self.must_have(
                    &kept,
                    &Tree {
                        holds,
                        place: place.clone(),
                    },
                )
                .await?;
                if !engine.is_misconceived(claim, holds).await? {
                    continue;
                }
                kept = self.record_place(&kept, holds, None).await?;
                engine.remove_volume(claim).await?;
            }
            engine.create_volume(&kept, holds, claim).await?;
            kept = self.record_place(&kept, holds, Some(place)).await?;
        }
        Ok(kept)
    }

    /// The admins' HOME stays as it is under an engine that has no container for admins.
    pub(super) fn mountable_trees<'a>(
        &self,
        kept: &'a Kept,
    ) -> impl Iterator<Item = &'a Tree> + use<'a> {
        let has_admins = self.abilities().host_folders;
        kept.trees
            .iter()
            .filter(move |tree| has_admins || tree.holds != Holds::AdminHome)
    }

    async fn must_be_mountable(&self, kept: &Kept, tree: &Tree) -> Result<(), Refusal> {
        let problem = if tree.place == Place::Folder && !self.abilities().host_folders {
            "is a folder on this host, which no Pod can mount".to_owned()
        } else if let Some(elsewhere) = self.out_of_reach(&tree.place).await? {
            elsewhere
        } else {
            return Ok(());
        };
        let refusal = home::missing(kept, tree.holds, problem);
        let remedy = refusal.remedy.clone().unwrap_or_default();
        Err(refusal.remedy(format!(
            "Name its engine in the Runtime again. Or: {remedy}"
        )))
    }

    /// Where a volume or a claim is, unless the engine in use holds it.
    async fn out_of_reach(&self, place: &Place) -> Result<Option<String>, Refusal> {
        let Some(holder) = place.holder(|| self.store.facts.get(HOME_ENGINE)) else {
            return Ok(None);
        };
        if self.engine()?.info().await?.name == holder {
            return Ok(None);
        }
        Ok(Some(format!(
            "is on {holder}, which the Runtime no longer names"
        )))
    }

    /// Fails unless the engine in use has the tree's volume or claim, as this install's.
    pub async fn must_have(&self, kept: &Kept, tree: &Tree) -> Result<(), Refusal> {
        let Some(volume) = tree.place.volume() else {
            return Ok(());
        };
        if let Some(elsewhere) = self.out_of_reach(&tree.place).await? {
            return Err(home::missing(kept, tree.holds, elsewhere));
        }
        let fate = match self.engine()?.is_ours(volume).await? {
            Some(true) => return Ok(()),
            Some(false) => "has been replaced by one that Berth did not make",
            None => "has vanished",
        };
        Err(home::missing(
            kept,
            tree.holds,
            format!("was in {volume}, which {fate}"),
        ))
    }

    /// Whether the engine that held the volume is in use, and has none of that name.
    pub async fn has_vanished(&self, place: &Place) -> Result<bool, Refusal> {
        let Some(volume) = place.volume() else {
            return Ok(false);
        };
        if self.out_of_reach(place).await?.is_some() {
            return Ok(false);
        }
        Ok(self.engine()?.is_ours(volume).await?.is_none())
    }

    /// Whether version 0.1 ever made a HOME volume for this install.
    pub fn has_had_volumes(&self) -> bool {
        let holder: Option<Known> = self.store.facts.get(HOME_ENGINE);
        holder.is_some_and(|engine| engine.name != EngineChoice::Kubernetes)
    }

    /// Removes the thing from its engine, and then from the list.
    pub async fn remove_discarded(&self, thing: &Discarded) -> Result<(), Refusal> {
        match thing {
            Discarded::Volume(name) => {
                self.remove_volume(Place::Volume(name.clone()), name)
                    .await?
            }
            Discarded::Claim(name) => self.remove_volume(Place::Claim(name.clone()), name).await?,
            Discarded::Container {
                name,
                engine,
                socket,
            } => {
                // The Runtime may name that engine again, and the loop then looks after its containers.
                if self
                    .store
                    .statuses
                    .engine()
                    .is_none_or(|current| current.name != *engine)
                {
                    let engine = Known {
                        name: *engine,
                        socket: socket.clone(),
                    };
                    self.engines.remove_container_from(&engine, name).await?;
                }
            }
        }
        self.store.discarded.settle(thing).await
    }

    async fn remove_volume(&self, place: Place, name: &str) -> Result<(), Refusal> {
        if let Some(elsewhere) = self.out_of_reach(&place).await? {
            return Err(Refusal::new(
                Reason::EngineUnavailable,
                format!("it {elsewhere}"),
            ));
        }
        self.engine()?.remove_volume(name).await
    }

    /// In an install whose database was lost, gives volumes and claims back to their conversations. One that
    /// does not say whose it is waits for a record with its name.
    pub async fn adopt_lost_volumes(&self) -> Result<(), Refusal> {
        if !self.store.facts.is_recovered() {
            return Ok(());
        }
        let engine = self.engine()?;
        let mut volumes = engine.list_volumes().await?;
        let discarded = self.store.discarded.all().await?;
        volumes.retain(|volume| {
            discarded
                .iter()
                .all(|(_, thing)| thing.name() != volume.name())
        });
        // Any later one is from a restore that was never finished.
        volumes.sort_by_key(|volume| volume.created);
        for volume in volumes {
            let Some((kept, holds)) = self.owner_lacking(&volume) else {
                continue;
            };
            if matches!(volume.place, Place::Volume(_)) {
                let holder = Known::from(&engine.info().await?);
                self.store.facts.set(HOME_ENGINE, to_json(&holder)).await?;
            }
            self.record_place(&kept, holds, Some(volume.place)).await?;
        }
        Ok(())
    }

    /// The storage that the volume was made for, and what it holds, if that storage has no such tree.
    fn owner_lacking(&self, volume: &ListedVolume) -> Option<(Arc<Kept>, Holds)> {
        let holds = volume.holds()?;
        let declared = self
            .store
            .catalog()
            .settings(&volume.folder)
            .map(|settings| settings.identity);
        let identity = volume.identity.clone().or(declared.clone())?;
        let name = if declared.is_some_and(|other| other != identity) {
            other_name(&volume.folder, &identity)
        } else {
            volume.folder.clone()
        };
        let kept = self
            .store
            .kept
            .preferring_folder(&name, &identity, &volume.folder);
        (kept.place(holds).is_none() && kept.folder == volume.folder).then_some((kept, holds))
    }
}
