//! Owns the world, and carries out the planner's actions. The world is marked before any call begins.
//!
//! [`leases`] answers those who hold or await a lease, [`containers`] makes the calls that change a container,
//! [`disks`] measures and pauses, [`outcomes`] takes in how calls ended, and [`records`] keeps the desired state current.

mod containers;
mod disks;
mod leases;
mod outcomes;
mod records;

use std::{collections::HashMap, sync::Arc, time::Duration};

use berth_specs::{Event, ImageRef, Key, Kind, Name, Severity, Timestamp};
use tokio::{sync::watch, task::JoinSet};

use self::outcomes::Outcome;
use crate::{
    Action, Conversation, Engine, ImageId, LeaseId, Standing, Store, World, roles, timing::Clock,
};

pub(crate) struct Executor<E, S> {
    pub world: World,
    engine: Arc<E>,
    store: Arc<S>,
    clock: Clock,
    /// How long a running container's supervisor gets to dial in.
    grace: Duration,
    calls: JoinSet<Outcome>,
    notifiers: HashMap<LeaseId, watch::Sender<Standing>>,
}

impl<E: Engine, S: Store> Executor<E, S> {
    pub fn new(engine: Arc<E>, store: Arc<S>, clock: Clock, grace: Duration) -> Self {
        Self {
            world: World {
                unheard_until: Some(clock.now() + grace),
                ..World::default()
            },
            engine,
            store,
            clock,
            grace,
            calls: JoinSet::new(),
            notifiers: HashMap::new(),
        }
    }

    pub fn execute(&mut self, action: Action, now: Timestamp) {
        match action {
            Action::List => self.list(now),
            Action::Resolve(reference) => self.resolve(reference, now),
            Action::Design(name, image) => self.design(name, image, now),
            Action::Admit(id, blueprint) => self.admit(id, blueprint, now),
            Action::Permit(id) => self.permit(id, now),
            Action::Place(id) => self.place(id),
            Action::Refuse(id, refusal) => self.refuse(id, refusal),
            Action::Lose(id, why) => self.lose(id, why),
            Action::Start(blueprint, reason) => self.start(blueprint, &reason, now),
            Action::Stop(name, container, reason) => self.stop(name, container, &reason),
            Action::Unpause(name, container) => self.unpause(name, container),
            Action::Remove(name, container, why) => self.remove(name, container, why),
            Action::DropSuccessor(name) => self.activate(&name).successor = None,
            Action::Freeze(container) => self.freeze(container),
            Action::Thaw(container) => self.thaw(&container),
            Action::LookAtDisks => self.look_at_disks(now),
            Action::Measure(name) => self.measure(name, now),
            Action::Pause(name, pause) => self.pause(&name, pause),
            Action::Resume(name) => self.resume(&name, now),
        }
    }

    fn list(&mut self, now: Timestamp) {
        self.world.engine.ask(now);
        for conversation in self.world.conversations.values_mut() {
            conversation.newer_than_listing = false;
        }
        let engine = self.engine.clone();
        self.calls
            .spawn(async move { Outcome::Listed(engine.list().await) });
    }

    fn resolve(&mut self, reference: ImageRef, now: Timestamp) {
        let probe = self.world.images.entry(reference.clone()).or_default();
        probe.ask(now);
        let engine = self.engine.clone();
        self.calls.spawn(async move {
            let image = engine.resolve(&reference).await;
            Outcome::Resolved(reference, image)
        });
    }

    fn design(&mut self, name: Name, image: ImageId, now: Timestamp) {
        let engine = self.engine.clone();
        let conversation = self.activate(&name);
        let in_use = conversation.blueprints_in_use(&image);
        conversation.blueprints.ask(now);
        let Some(settings) = conversation.settings.clone() else {
            return;
        };
        self.calls.spawn(async move {
            if let Some(blueprints) = in_use
                && blueprints.iter().all(|it| engine.still_holds(it))
            {
                return Outcome::Designed(name, Ok(blueprints));
            }
            let roles = roles(&settings);
            Outcome::Designed(name, engine.design(settings, image, roles).await)
        });
    }

    /// The conversation's place in the world, which it takes if it had none.
    fn activate(&mut self, name: &Name) -> &mut Conversation {
        let entry = self.world.conversations.entry(name.clone());
        entry.or_insert_with(|| Conversation {
            settings: self.store.catalog().settings(name).map(Arc::new),
            ..Conversation::default()
        })
    }

    fn record(&self, severity: Severity, conversation: &Name, reason: &str, message: String) {
        let key = Key::new(Kind::Conversation, conversation);
        self.store
            .record(Event::new(severity, &key, reason, message));
    }
}
