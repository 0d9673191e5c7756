//! The healthy world that unit tests change one thing in.

use std::{sync::Arc, time::Duration};

use berth_specs::*;
use serde_json::{Value, json};

use crate::*;

/// The time, in seconds, at which every test plans.
pub const NOW: u64 = 1000;

pub fn at(seconds: u64) -> Timestamp {
    Timestamp::EPOCH + Duration::from_secs(seconds)
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn record(kind: Kind, name: &str, spec: Value) -> Record {
    let record =
        json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec});
    Record::from_value(record, None).unwrap()
}

pub fn conversation(name: &str) -> Record {
    record(Kind::Conversation, name, json!({"platform": "slack"}))
}

/// The cap is 2 and is full: `a` has been idle for 20 s and `b` for 10 s, of 600.
/// `c` and `d` have no container.
pub fn healthy() -> World {
    let mut world = World {
        engine: Probe::answered(at(NOW), Ok(())),
        ..World::default()
    };
    world.policy.max_running = 2;
    for name in ["a", "b", "c", "d"] {
        world.declare(name);
    }
    world.build("v1");
    world.add("a", ContainerState::Up, NOW - 20);
    world.add("b", ContainerState::Up, NOW - 10);
    world
}

impl World {
    pub(crate) fn get(&mut self, conversation: &str) -> &mut Conversation {
        self.conversations.get_mut(&name(conversation)).unwrap()
    }

    pub(crate) fn declare(&mut self, text: &str) {
        let settings = Catalog::from_iter([conversation(text)])
            .settings(&name(text))
            .map(Arc::new);
        self.conversations.insert(
            name(text),
            Conversation {
                settings,
                ..Conversation::default()
            },
        );
    }

    pub(crate) fn settings(&mut self, conversation: &str) -> &mut Settings {
        Arc::make_mut(self.get(conversation).settings.as_mut().unwrap())
    }

    /// Moves the image to `id`, and designs every conversation anew.
    pub(crate) fn build(&mut self, id: &str) {
        self.images.insert(
            ImageRef::built_in(),
            Probe::answered(at(NOW), Ok(ImageId(id.into()))),
        );
        for name in self.conversations.keys().cloned().collect::<Vec<_>>() {
            self.design(&name, id);
        }
    }

    /// Gives a conversation blueprints named like `a-v1`, or with a role like `a-admin-v1`.
    pub(crate) fn design(&mut self, conversation: &str, version: &str) {
        let image = self.images[&ImageRef::built_in()]
            .latest()
            .unwrap()
            .result
            .clone()
            .unwrap();
        let settings = self.get(conversation).settings.clone().unwrap();
        let blueprint = |&role: &Role| {
            let infix = if role == Role::Standard {
                String::new()
            } else {
                format!("-{role}")
            };
            let name = ContainerName(format!("{conversation}{infix}-{version}").into());
            let fields = [("limits".into(), version.into())].into();
            let fingerprint = Fingerprint {
                hash: name.to_string(),
                image: image.clone(),
                fields,
            };
            Arc::new(Blueprint {
                name,
                role,
                fingerprint,
                settings: settings.clone(),
                workspace: "/w".into(),
                access: Arc::default(),
                mount_inodes: None,
            })
        };
        let blueprints = roles(&settings).iter().map(blueprint).collect();
        self.get(conversation).blueprints = Probe::answered(at(NOW), Ok(blueprints));
    }

    /// Adds the container of the conversation's first blueprint.
    pub(crate) fn add(&mut self, conversation: &str, state: ContainerState, last_used: u64) {
        let Blueprint {
            name,
            role,
            fingerprint,
            ..
        } = Blueprint::clone(&self.get(conversation).latest_blueprints().unwrap()[0]);
        if state == ContainerState::Up {
            self.supervisors.insert(name.clone(), Leftovers::default());
        }
        let container = Container {
            name,
            role,
            fingerprint,
            state,
            last_used: at(last_used),
            dismissed: false,
        };
        self.get(conversation).containers.push(container);
    }

    pub(crate) fn first(&mut self, conversation: &str) -> &mut Container {
        &mut self.get(conversation).containers[0]
    }

    /// Takes the first container out of `Up`, and its supervisor with it.
    pub(crate) fn set_state(&mut self, conversation: &str, state: ContainerState) {
        self.first(conversation).state = state;
        let container = self.first(conversation).name.clone();
        self.supervisors.remove(&container);
    }

    pub(crate) fn leave(&mut self, conversation: &str, tasks: u32) {
        let container = self.first(conversation).name.clone();
        self.supervisors.insert(
            container,
            Leftovers {
                processes: 1,
                tasks,
                are_paused: false,
            },
        );
    }

    /// Queues a run. Leases are numbered from 0.
    pub(crate) fn ask(&mut self, conversation: &str) -> &mut Lease {
        let request = Request::new("work", &name(conversation), Hold::Run);
        let lease = Lease::new(request, at(NOW), Stage::Queued);
        self.leases
            .entry(LeaseId(self.leases.len() as u64))
            .or_insert(lease)
    }

    /// Grants a lease, on the first container unless it is warm.
    pub(crate) fn grant(&mut self, conversation: &str, hold: Hold) {
        let pinned = (hold != Hold::Warm).then(|| self.first(conversation).name.clone());
        let lease = self.ask(conversation);
        (lease.request.hold, lease.stage) = (hold, Stage::Granted(pinned));
    }
}
