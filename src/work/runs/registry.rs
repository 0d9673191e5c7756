//! Finds runs, and their output.

use std::{collections::HashMap, sync::Arc};

use berth_controllers::ContainerName;
use berth_host::{blocking, layout::Layout};
use berth_specs::Place;
use berth_specs::{Name, Run};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{error::RunError, live::Live, log, output::Output};
use crate::state::{Body, Resource, View};
use crate::work::locks::Locks;

pub struct Runs {
    layout: Layout,
    view: Arc<View>,
    live: Mutex<HashMap<Name, Arc<Live>>>,
    /// Held while a run's name is looked up and then taken or given up, so that a retry with its idempotency key
    /// cannot slip between the two.
    pub(super) naming: Locks,
    rests: broadcast::Sender<Name>,
}

impl Runs {
    pub fn new(layout: &Layout, view: Arc<View>) -> Arc<Self> {
        Arc::new(Self {
            layout: layout.clone(),
            view,
            live: Mutex::default(),
            naming: Default::default(),
            rests: broadcast::Sender::new(1024),
        })
    }

    pub(super) fn insert(&self, live: Arc<Live>) {
        self.live
            .lock()
            .insert(live.run().metadata.name.clone(), live);
    }

    pub(super) fn remove(&self, name: &Name) {
        self.live.lock().remove(name);
    }

    /// The conversation of each run that ends or is parked in a container.
    pub fn rests(&self) -> broadcast::Receiver<Name> {
        self.rests.subscribe()
    }

    pub(super) fn note_rest(&self, run: &Run) {
        if run
            .status
            .access
            .as_ref()
            .is_some_and(|access| access.runtime == Place::Container)
        {
            self.rests.send(run.spec.conversation.clone()).ok();
        }
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Run>> {
        match &self.view.get(Resource::Runs, name)?.body {
            Body::Run(run) => Some(run.clone()),
            _ => None,
        }
    }

    /// Every run that has a record.
    pub fn all(&self) -> Vec<Arc<Run>> {
        let mut runs = Vec::new();
        for object in self.view.all(Resource::Runs) {
            if let Body::Run(run) = &object.body {
                runs.push(run.clone());
            }
        }
        runs
    }

    pub fn live(&self, name: &Name) -> Result<Arc<Live>, RunError> {
        self.live
            .lock()
            .get(name)
            .cloned()
            .ok_or_else(|| RunError::Ended(name.clone()))
    }

    /// The runs that are queued or going, and that are `wanted`.
    pub fn live_where(&self, wanted: impl Fn(&Run) -> bool) -> Vec<Arc<Live>> {
        self.live
            .lock()
            .values()
            .filter(|live| wanted(&live.run()))
            .cloned()
            .collect()
    }

    /// The runs that are going in any of the `containers`.
    pub fn live_in(&self, containers: &[ContainerName]) -> Vec<Arc<Live>> {
        self.live_where(|run| {
            containers
                .iter()
                .any(|it| run.status.container.as_deref() == Some(&*it.0))
        })
    }

    /// Waits until `done` holds for the run, or it has ended.
    pub async fn wait(&self, run: Arc<Run>, done: impl Fn(&Run) -> bool) -> Arc<Run> {
        match self.live(&run.metadata.name) {
            Ok(live) => live.until(done).await,
            Err(_) => self.get(&run.metadata.name).unwrap_or(run),
        }
    }

    /// The offset of the last `bytes` that a detached run's log has.
    pub async fn start_of_tail(&self, run: &Run, bytes: u64) -> Result<u64, RunError> {
        let folder = self.layout.run_log(&run.metadata.name);
        blocking(move || log::start_of_tail(&folder, bytes)).await
    }

    /// A run's output from `offset` on. With none given, from the oldest byte that its log still has.
    pub async fn output(&self, run: Arc<Run>, offset: Option<u64>) -> Result<Output, RunError> {
        let name = run.metadata.name.clone();
        let live = self.live(&name).ok();
        // The run may have ended since the caller saw it.
        let run = self.get(&name).unwrap_or(run);
        if run.spec.detached {
            return Output::from_log(self.layout.run_log(&name), run, live, offset).await;
        }
        match live {
            Some(live) if live.claim() => Ok(Output::from_supervisor(live, offset.unwrap_or(0))),
            Some(_) => Err(RunError::Claimed(name)),
            None => Output::after_the_end(run, offset.unwrap_or(0)),
        }
    }
}
