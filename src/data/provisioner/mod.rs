//! The engine as the loop sees it. Engines store nothing, so this looks up what each conversation keeps before it
//! calls one, and records what has been made.

mod change;
mod space;
mod trees;

use std::collections::HashMap;
use std::{sync::Arc, time::Duration};

use berth_controllers::disk::{Disk, Footprint};
use berth_controllers::{Blueprint, ContainerName, Halted, ImageId, Listed};
use berth_engines::{Abilities, Context, Earlier, Engine, Engines, Holds, Kept};
use berth_host::layout::Layout;
use berth_specs::{EngineChoice, ImageRef, Name, Refusal, Role, Settings};
use berth_supervisor::protocol::Scratch;
use berth_supervisor::{install::Installed, protocol::Control};
use tokio::sync::{Mutex, watch};

pub use self::change::last_engine;
use crate::{
    data::disk::Watcher,
    work::runs::{PausedFor, Runs},
};
use crate::{
    links::{self, Links, Occupant},
    state::{Body, Resource, Store},
};

/// The fact that holds [`Images::pins`](berth_engines::Images::pins).
const PINS: &str = "pinned-images";

/// How long a supervisor gets to stop its container's processes.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Provisioner {
    layout: Layout,
    store: Arc<Store>,
    links: Arc<Links>,
    runs: Arc<Runs>,
    disks: Watcher,
    /// What each container last reported.
    scratch: parking_lot::Mutex<HashMap<ContainerName, Scratch>>,
    engines: Engines,
    earlier: watch::Sender<Earlier>,
    /// The engine that the last listing came from.
    listed_on: watch::Sender<EngineChoice>,
    /// Keeps older pins from being stored after newer ones.
    saving_pins: Mutex<()>,
}

impl Provisioner {
    /// `timeout` is how long one call to an engine may take.
    pub fn new(
        layout: &Layout,
        store: Arc<Store>,
        links: Arc<Links>,
        runs: Arc<Runs>,
        supervisor: Installed,
        timeout: Duration,
        make_engines: impl FnOnce(Context) -> Engines,
    ) -> Self {
        let earlier = watch::Sender::new(change::earlier_engines(&store));
        let engines = make_engines(Context {
            install: store.install.clone(),
            layout: layout.clone(),
            supervisor,
            supervisors: links.clone(),
            catalog: store.records.subscribe(),
            earlier: earlier.subscribe(),
            pins: store.facts.text(PINS),
            timeout,
        });
        Self {
            layout: layout.clone(),
            store,
            links,
            runs,
            disks: Watcher::default(),
            scratch: Default::default(),
            engines,
            earlier,
            listed_on: watch::Sender::new(EngineChoice::Auto),
            saving_pins: Mutex::default(),
        }
    }

    /// The engine that the Runtime names by now.
    pub fn engine(&self) -> Result<&dyn Engine, Refusal> {
        self.engines.current()
    }

    pub fn abilities(&self) -> Abilities {
        self.engines.abilities()
    }

    /// Takes what a reference's tag now stands for.
    pub async fn pull(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let engine = self.engine()?;
        let image = engine.pull(reference).await?;
        self.save_pins(engine).await?;
        Ok(image)
    }

    async fn save_pins(&self, engine: &dyn Engine) -> Result<(), Refusal> {
        let _in_order = self.saving_pins.lock().await;
        match engine.pins() {
            Some(pins) => self.store.facts.set(PINS, pins.to_string()).await,
            None => Ok(()),
        }
    }

    fn occupant_of(&self, container: &Listed) -> Option<Occupant> {
        let identity = match self.store.catalog().settings(&container.conversation) {
            Some(settings) => settings.identity,
            None => self
                .store
                .kept
                .named(&container.conversation)?
                .identity
                .clone(),
        };
        Some(Occupant {
            identity,
            conversation: container.conversation.clone(),
            role: container.role,
        })
    }

    /// The runs whose artifacts are to stay in the conversation's workspace claim, if it has one.
    fn runs_in_claim(&self, kept: &Kept) -> Vec<Name> {
        let mut runs = Vec::new();
        if kept.place(Holds::Workspace).is_none() {
            return runs;
        }
        for object in self.store.view.all(Resource::Runs) {
            if let Body::Run(run) = &object.body
                && kept.goes_by(&run.spec.conversation)
                && run.status.started_at.is_some()
            {
                runs.push(run.metadata.name.clone());
            }
        }
        runs
    }
}

impl berth_controllers::Engine for Provisioner {
    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.earlier
            .send_replace(change::earlier_engines(&self.store));
        let engine = self.engine()?;
        let info = engine.info().await?;
        self.store.statuses.set_engine(info.clone());
        let mut listed = engine.list().await?;
        // A full disk need not keep the engine from being used.
        self.note_engine(&info, &listed).await.ok();
        listed.extend(self.left_behind(&listed));
        for container in &listed {
            self.links
                .introduce_if_unknown(&container.name, || self.occupant_of(container));
        }
        Ok(listed)
    }

    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let engine = self.engine()?;
        let image = engine.resolve(reference).await?;
        self.save_pins(engine).await?;
        Ok(image)
    }

    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &'static [Role],
    ) -> Result<Vec<Blueprint>, Refusal> {
        let engine = self.engine()?;
        let (kept, planned) = self.plan_trees(engine, &settings, roles).await?;
        let blueprints = engine.design(settings, image, roles, &planned).await?;
        // No engine removes a volume that a container uses, but any would make a missing one anew.
        if !blueprints
            .iter()
            .all(|blueprint| engine.holds_its_volumes(&blueprint.name))
        {
            let checks = self
                .mountable_trees(&kept)
                .map(|tree| self.must_have(&kept, tree));
            futures_util::future::try_join_all(checks).await?;
        }
        Ok(blueprints)
    }

    async fn start(&self, blueprint: &Blueprint) -> Result<(), Refusal> {
        let engine = self.engine()?;
        let kept = self
            .provide_claims(engine, &blueprint.settings, blueprint.role)
            .await?;
        let occupant = Occupant {
            conversation: blueprint.settings.name.clone(),
            identity: blueprint.settings.identity.clone(),
            role: blueprint.role,
        };
        self.links.introduce(&blueprint.name, occupant.clone());
        engine
            .start(blueprint, &kept, &self.runs_in_claim(&kept))
            .await?;
        // A cluster that finds no Pod of this name clears away what was known of it, the occupant included.
        self.links
            .introduce_if_unknown(&blueprint.name, || Some(occupant));
        Ok(())
    }

    fn still_holds(&self, blueprint: &Blueprint) -> bool {
        berth_engines::still_holds(blueprint)
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        self.engine()?.stop(container).await
    }

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.engine()?.unpause(container).await
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.engine()?.remove(container).await
    }

    async fn freeze(&self, container: &ContainerName) -> bool {
        let Some(link) = self.links.link(container) else {
            return false;
        };
        link.send(Control::Freeze { frozen: true });
        links::usage(&link, FREEZE_TIMEOUT).await.is_some()
    }

    fn thaw(&self, container: &ContainerName) {
        if let Some(link) = self.links.link(container) {
            link.send(Control::Freeze { frozen: false });
        }
    }

    async fn disks(&self) -> Vec<Disk> {
        self.all_disks()
            .await
            .into_iter()
            .map(space::for_the_planner)
            .collect()
    }

    async fn measure(&self, conversation: &Name) -> Footprint {
        self.footprint(conversation).await
    }

    fn pause_runs(&self, container: &ContainerName, why: Option<&str>) {
        if let Some(link) = self.links.link(container) {
            link.send(Control::Pause {
                paused: why.is_some(),
            });
        }
        for run in self.runs.live_in(std::slice::from_ref(container)) {
            run.show_paused(PausedFor::Disk, why.map(str::to_owned));
        }
    }

    async fn post_mortem(&self, container: &ContainerName) -> Result<String, Refusal> {
        self.engine()?.post_mortem(container).await
    }
}
