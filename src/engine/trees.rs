//! Gives each conversation its trees before an engine needs them, and reaches those that an engine holds.

use std::{path::PathBuf, sync::Arc};

use berth_host::blocking;
use berth_specs::{EngineChoice, Reason, Refusal, Role, Settings, json::to_json};
use tokio::io::DuplexStream;

use super::{Engines, HOME_ENGINE, Known, ListedVolume, home};
use crate::state::{Discarded, Holds, Kept, Place, Tree, other_name};

impl Engines {
    /// The conversation's storage, with a HOME on this host for each of `roles`.
    pub(super) async fn provide_homes(
        &self,
        settings: &Settings,
        roles: &[Role],
    ) -> Result<Arc<Kept>, Refusal> {
        let mut kept = self.kept(settings).await?;
        for Tree { holds, place } in &kept.trees {
            self.must_be_mountable(&kept, *holds, place).await?;
        }
        for holds in roles.iter().map(|role| home::holds_for(*role)) {
            if kept.place(holds).is_none() {
                let (layout, wanted) = (self.layout.clone(), kept.clone());
                blocking(move || home::make(&layout, &wanted, holds)).await?;
                kept = self
                    .store
                    .update_kept(&kept, |kept| kept.set_place(holds, Some(Place::Folder)))
                    .await?;
            }
        }
        Ok(kept)
    }

    /// The conversation's storage, with the names of the claims that it is yet to get.
    #[cfg(feature = "kubernetes")]
    pub(super) async fn plan_claims(&self, settings: &Settings) -> Result<Arc<Kept>, Refusal> {
        let kept = self.kept(settings).await?;
        let mut planned = Kept::clone(&kept);
        for holds in [Holds::Home, Holds::Workspace] {
            match kept.place(holds) {
                Some(place) => self.must_be_mountable(&kept, holds, place).await?,
                None => {
                    let name = super::claim_name(&kept.folder, None, holds, &self.store.install);
                    planned.set_place(holds, Some(Place::Claim(name)));
                }
            }
        }
        Ok(Arc::new(planned))
    }

    /// Fails if a claim that has been made has vanished.
    #[cfg(feature = "kubernetes")]
    pub(super) async fn check_claims(&self, settings: &Settings) -> Result<(), Refusal> {
        let kept = self.store.kept(&settings.name, &settings.identity);
        let mounted = kept
            .trees
            .iter()
            .filter(|tree| tree.holds != Holds::AdminHome);
        futures_util::future::try_join_all(mounted.map(|tree| self.must_have(&kept, tree)))
            .await
            .map(drop)
    }

    /// Makes and records the claims that the conversation lacks.
    #[cfg(feature = "kubernetes")]
    pub(super) async fn provide_claims(&self, settings: &Settings) -> Result<Arc<Kept>, Refusal> {
        let planned = self.plan_claims(settings).await?;
        let mut kept = self.store.kept(&settings.name, &settings.identity);
        for tree in planned
            .trees
            .iter()
            .filter(|tree| tree.holds != Holds::AdminHome)
        {
            let Place::Claim(claim) = &tree.place else {
                continue;
            };
            if kept.place(tree.holds).is_some() {
                self.must_have(&kept, tree).await?;
                if !self.cluster.is_misconceived(claim, tree.holds).await? {
                    continue;
                }
                kept = self
                    .store
                    .update_kept(&kept, |kept| kept.set_place(tree.holds, None))
                    .await?;
                self.cluster.remove_volume(claim).await?;
            }
            self.cluster.create_claim(&kept, tree.holds, claim).await?;
            kept = self
                .store
                .update_kept(&kept, |it| {
                    it.set_place(tree.holds, Some(tree.place.clone()))
                })
                .await?;
        }
        Ok(kept)
    }

    async fn kept(&self, settings: &Settings) -> Result<Arc<Kept>, Refusal> {
        if self
            .store
            .kept(&settings.name, &settings.identity)
            .trees
            .is_empty()
        {
            self.adopt_lost_volumes().await?;
        }
        Ok(self.store.kept(&settings.name, &settings.identity))
    }

    async fn must_be_mountable(
        &self,
        kept: &Kept,
        holds: Holds,
        place: &Place,
    ) -> Result<(), Refusal> {
        let is_mountable = match place {
            Place::Folder if self.is_cluster() => {
                Err("is a folder on this host, which no Pod can mount".into())
            }
            Place::Folder => Ok(()),
            _ => self.reaches(place).await?,
        };
        is_mountable.map_err(|problem| {
            let refusal = home::missing(kept, holds, problem);
            let remedy = refusal.remedy.clone().unwrap_or_default();
            refusal.remedy(format!(
                "Name its engine in the Runtime again. Or: {remedy}"
            ))
        })
    }

    /// Whether the engine in use is the one that holds a volume or a claim, and if not, where that is.
    async fn reaches(&self, place: &Place) -> Result<Result<(), String>, Refusal> {
        let holder = self
            .store
            .json_fact::<Known>(HOME_ENGINE)
            .map_or(EngineChoice::Auto, |it| it.name);
        let is_reached = match (place, self.on_host()) {
            (Place::Volume(_), Some(local)) => local.client().await?.info.name == holder,
            (Place::Claim(_), None) | (Place::Folder, _) => true,
            _ => false,
        };
        let engine = if matches!(place, Place::Claim(_)) {
            EngineChoice::Kubernetes
        } else {
            holder
        };
        Ok(if is_reached {
            Ok(())
        } else {
            Err(format!("is on {engine}, which the Runtime no longer names"))
        })
    }

    /// Fails unless the engine in use has the tree's volume or claim, as this install's.
    pub async fn must_have(
        &self,
        kept: &Kept,
        Tree { holds, place }: &Tree,
    ) -> Result<(), Refusal> {
        let Some(volume) = place.volume() else {
            return Ok(());
        };
        let problem = match self.reaches(place).await? {
            Err(elsewhere) => elsewhere,
            Ok(()) => match chosen!(self.is_ours(volume))? {
                Some(true) => return Ok(()),
                Some(false) => {
                    format!(
                        "was in {volume}, which has been replaced by one that Berth did not make"
                    )
                }
                None => format!("was in {volume}, which has vanished"),
            },
        };
        Err(home::missing(kept, *holds, problem))
    }

    /// This install's volumes or claims on the engine in use.
    pub async fn volumes(&self) -> Result<Vec<ListedVolume>, Refusal> {
        chosen!(self.list_volumes())
    }

    /// The folder that holds a volume's files, if this account may open it.
    pub async fn volume_folder(&self, volume: &str) -> Result<Option<PathBuf>, Refusal> {
        match self.on_host() {
            Some(local) => local.volume_folder(volume).await,
            None => Ok(None),
        }
    }

    /// Has a helper [serve](berth_supervisor::files::serve) the files in the first of `volumes`, until `connection`
    /// closes. On a cluster it runs where all of them can be mounted, beside the other Pods of `group`.
    pub async fn serve_volume(
        &self,
        volumes: &[String],
        group: &str,
        connection: DuplexStream,
    ) -> Result<(), Refusal> {
        chosen!(self.serve_volume(volumes, group, connection))
    }

    /// Makes an empty claim, for a restore to fill.
    pub async fn create_claim(
        &self,
        kept: &Kept,
        holds: Holds,
        claim: &str,
    ) -> Result<(), Refusal> {
        #[cfg(feature = "kubernetes")]
        return self.cluster.create_claim(kept, holds, claim).await;
        #[cfg(not(feature = "kubernetes"))]
        {
            let _ = (kept, holds, claim);
            Err(super::not_built())
        }
    }

    /// Removes the thing from its engine, and then from the list.
    pub async fn remove_discarded(&self, thing: &Discarded) -> Result<(), Refusal> {
        let place = match thing {
            Discarded::Volume(name) => Place::Volume(name.clone()),
            Discarded::Claim(name) => Place::Claim(name.clone()),
            Discarded::Container {
                name,
                engine,
                socket,
            } => {
                self.local
                    .remove_from_other_engine(
                        Known {
                            name: *engine,
                            socket: socket.clone(),
                        },
                        name,
                    )
                    .await?;
                return self.store.settle_discarded(thing).await;
            }
        };
        let elsewhere = |problem| Refusal::new(Reason::EngineUnavailable, format!("it {problem}"));
        self.reaches(&place).await?.map_err(elsewhere)?;
        chosen!(self.remove_volume(thing.name()))?;
        self.store.settle_discarded(thing).await
    }

    /// In an install whose database was lost, gives volumes and claims back to their conversations. One that
    /// does not say whose it is waits for a record with its name.
    pub async fn adopt_lost_volumes(&self) -> Result<(), Refusal> {
        if !self.store.is_recovered() {
            return Ok(());
        }
        let (mut volumes, discarded) = (self.volumes().await?, self.store.discarded().await?);
        volumes.retain(|volume| {
            discarded
                .iter()
                .all(|(_, thing)| thing.name() != volume.name)
        });
        // Any later one is from a restore that was never finished.
        volumes.sort_by_key(|volume| volume.created);
        for volume in volumes {
            let catalog = self.store.catalog();
            let declared = || {
                catalog
                    .settings(&volume.folder)
                    .map(|settings| settings.identity)
            };
            let Some((holds, identity)) = volume
                .holds()
                .zip(volume.identity.clone().or_else(declared))
            else {
                continue;
            };
            let is_taken = declared().is_some_and(|other| other != identity);
            let name = if is_taken {
                other_name(&volume.folder, &identity)
            } else {
                volume.folder.clone()
            };
            let kept = self.store.kept_preferring(&name, &identity, &volume.folder);
            if kept.place(holds).is_some() || kept.folder != volume.folder {
                continue;
            }
            let place = match self.on_host() {
                Some(local) => {
                    self.store
                        .set_fact(
                            HOME_ENGINE,
                            to_json(&Known::from(&local.client().await?.info)),
                        )
                        .await?;
                    Place::Volume(volume.name)
                }
                None => Place::Claim(volume.name),
            };
            self.store
                .update_kept(&kept, |kept| kept.set_place(holds, Some(place)))
                .await?;
        }
        Ok(())
    }
}
