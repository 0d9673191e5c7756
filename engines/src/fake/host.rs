//! What a fake engine holds. It outlives a daemon, as a real engine does, and a test can meddle with it.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use berth_controllers::{ContainerName, EngineState, ImageId, Listed};
use berth_specs::{ImageRef, Reason, Refusal};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::Changed;

/// How often the host looks for supervisors that have exited.
const POLL: Duration = Duration::from_millis(5);

struct Container {
    listed: Listed,
    supervisor: Child,
}

impl Drop for Container {
    fn drop(&mut self) {
        self.supervisor.kill().ok();
        self.supervisor.wait().ok();
    }
}

#[derive(Default)]
struct State {
    containers: BTreeMap<ContainerName, Container>,
    images: HashMap<ImageRef, ImageId>,
    is_down: bool,
}

pub struct FakeHost {
    state: Mutex<State>,
    events: broadcast::Sender<Changed>,
}

impl FakeHost {
    pub fn new() -> Arc<Self> {
        let host = Arc::new(Self {
            state: Mutex::default(),
            events: broadcast::Sender::new(1024),
        });
        let weak = Arc::downgrade(&host);
        std::thread::spawn(move || {
            while let Some(host) = weak.upgrade() {
                host.note_exits();
                drop(host);
                std::thread::sleep(POLL);
            }
        });
        host
    }

    /// Makes an image, or moves its tag.
    pub fn tag(&self, reference: &ImageRef, id: &str) {
        self.state
            .lock()
            .images
            .insert(reference.canonical(), ImageId(id.into()));
        self.announce(Changed::Images);
    }

    /// While it is down, every call fails, and containers go on.
    pub fn set_down(&self, is_down: bool) {
        self.state.lock().is_down = is_down;
        self.announce(Changed::Containers);
    }

    pub fn containers(&self) -> Vec<Listed> {
        let state = self.state.lock();
        state
            .containers
            .values()
            .map(|container| container.listed.clone())
            .collect()
    }

    /// Kills the container's supervisor. The processes of its runs are not ended with it.
    pub fn kill(&self, name: &ContainerName) {
        if let Some(container) = self.state.lock().containers.get_mut(name) {
            container.supervisor.kill().ok();
        }
    }

    pub(super) fn must_answer(&self) -> Result<(), Refusal> {
        if self.state.lock().is_down {
            return Err(Refusal::new(
                Reason::EngineUnavailable,
                "the engine is down",
            ));
        }
        Ok(())
    }

    pub(super) fn image(&self, reference: &ImageRef) -> Option<ImageId> {
        self.state
            .lock()
            .images
            .get(&reference.canonical())
            .cloned()
    }

    pub(super) fn events(&self) -> broadcast::Receiver<Changed> {
        self.events.subscribe()
    }

    pub(super) fn start(&self, listed: Listed, mut supervisor: Command) -> io::Result<()> {
        let supervisor = supervisor
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()?;
        self.state
            .lock()
            .containers
            .insert(listed.name.clone(), Container { listed, supervisor });
        self.announce(Changed::Containers);
        Ok(())
    }

    pub(super) async fn stopped(&self, name: &ContainerName) {
        let is_running = |it: &Listed| it.name == *name && it.state == EngineState::Running;
        while self.containers().iter().any(is_running) {
            tokio::time::sleep(POLL).await;
        }
    }

    pub(super) fn remove(&self, name: &ContainerName) {
        self.state.lock().containers.remove(name);
        self.announce(Changed::Containers);
    }

    fn note_exits(&self) {
        for container in self.state.lock().containers.values_mut() {
            let is_listed_as_running = container.listed.state == EngineState::Running;
            if is_listed_as_running && !matches!(container.supervisor.try_wait(), Ok(None)) {
                container.listed.state = EngineState::Stopped;
                self.announce(Changed::Containers);
            }
        }
    }

    fn announce(&self, changed: Changed) {
        self.events.send(changed).ok();
    }
}
