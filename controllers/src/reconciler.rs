//! The loop: take in what has happened, plan, act, and now and then publish.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use berth_specs::{Catalog, Key, Kind, Name, Reason, Refusal, State, Timestamp};
use tokio::{
    sync::{oneshot, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{
    Action, Conversation, Engine, Hold, Lease, LeaseId, Mailbox, Measure, Plan, Probe, Report,
    Standing, Store, World,
    controller::{Condition, Message, StopReply},
    executor::Outcome,
    plan,
    preview::preview,
};

/// How much work may wait. More is refused at once.
const MAX_QUEUE: usize = 4096;
/// Status lags by at most this, so that a short turn pays nothing for it.
const PUBLISH_DELAY: Duration = Duration::from_millis(25);
/// Engine events that come this close together share one listing.
const LISTING_DELAY: Duration = Duration::from_millis(250);
/// How long status shows that a container has died, or has failed to start for a cause that may pass.
const REMEMBERED: Duration = Duration::from_secs(600);
/// How often an engine that is down is tried.
const ENGINE_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How often everything is looked at, in case an event was lost.
    pub resync: Duration,
    /// How long a running container's supervisor gets to dial in.
    pub grace: Duration,
    /// The time of day at which the loop starts. From there it counts on a clock that never steps.
    pub start: Timestamp,
}

pub(crate) struct Reconciler<E, S> {
    pub engine: Arc<E>,
    pub store: Arc<S>,
    pub world: World,
    pub timing: Timing,
    pub calls: JoinSet<Outcome>,
    pub tellers: HashMap<LeaseId, watch::Sender<Standing>>,
    started: Instant,
    list_at: Option<Timestamp>,
    publish_at: Option<Timestamp>,
    waiting: Vec<LeaseId>,
    stoppers: Vec<(Name, Timestamp, StopReply)>,
    watchers: Vec<(Condition, oneshot::Sender<()>)>,
    readers: Vec<oneshot::Sender<()>>,
}

impl<E: Engine, S: Store> Reconciler<E, S> {
    pub fn new(engine: Arc<E>, store: Arc<S>, timing: Timing) -> Self {
        Self {
            engine,
            store,
            world: World::default(),
            timing,
            calls: JoinSet::new(),
            tellers: HashMap::new(),
            started: Instant::now(),
            list_at: None,
            publish_at: None,
            waiting: Vec::new(),
            stoppers: Vec::new(),
            watchers: Vec::new(),
            readers: Vec::new(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.timing.start + self.started.elapsed()
    }

    pub async fn run(mut self, Mailbox(mut mailbox): Mailbox) {
        let (mut resync_at, mut wake_at) = (self.now(), None);
        loop {
            let due = [wake_at, self.list_at, self.publish_at]
                .into_iter()
                .flatten()
                .fold(resync_at, Timestamp::min);
            let mut changed = true;
            tokio::select! {
                biased;
                Some(outcome) = self.calls.join_next() => match outcome {
                    Ok(outcome) => self.take_outcome(outcome),
                    Err(error) => std::panic::resume_unwind(error.into_panic()),
                },
                () = sleep_until(self.started + due.since(self.timing.start)) => changed = self.publish_at != Some(due),
                message = mailbox.recv() => match message {
                    Some(message) => self.take(message),
                    None => return,
                },
            }
            while let Ok(message) = mailbox.try_recv() {
                self.take(message);
                changed = true;
            }
            let now = self.now();
            if resync_at <= now {
                self.resync();
                resync_at = now + self.timing.resync;
            }
            if self.list_at.take_if(|at| *at <= now).is_some() {
                self.world.engine.invalidate();
            }
            wake_at = self.reconcile(now);
            self.answer_waiters();
            if self.publish_at.take_if(|at| *at <= now).is_some() || !self.readers.is_empty() {
                self.store.publish(Report::of(&self.world, &self.waiting));
                self.readers
                    .drain(..)
                    .for_each(|reader| _ = reader.send(()));
            } else if changed {
                self.publish_at.get_or_insert(now + PUBLISH_DELAY);
            }
        }
    }

    /// Plans and acts until the plan is empty, and says when to look again.
    fn reconcile(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.store.measure(Measure::Reconciled);
        let Plan {
            waiting, wake_at, ..
        } = loop {
            let mut plan = plan(&self.world, now);
            // Only the plan says who would have to wait. A warm turn gets through however long the queue is.
            if plan.actions.is_empty() && plan.waiting.len() > MAX_QUEUE {
                let refusal = Refusal::new(
                    Reason::NoCapacity,
                    format!("{MAX_QUEUE} requests are already waiting"),
                )
                .remedy("Try again later");
                plan.waiting.sort();
                let newest = &plan.waiting[MAX_QUEUE..];
                plan.actions
                    .extend(newest.iter().map(|id| Action::Refuse(*id, refusal.clone())));
            } else if plan.actions.is_empty() {
                break plan;
            }
            plan.actions
                .drain(..)
                .for_each(|action| self.execute(action, now));
        };
        if waiting != self.waiting {
            let places: HashMap<_, _> = waiting.iter().zip(1..).collect();
            for id in self
                .waiting
                .iter()
                .chain(&waiting)
                .filter(|id| self.world.leases.get(id).is_some_and(|it| !it.is_granted()))
            {
                self.tell(
                    *id,
                    places
                        .get(id)
                        .map_or(Standing::Pending, |place| Standing::Waiting(*place)),
                );
            }
            self.waiting = waiting;
        }
        if self.world.engine.refusal().is_none() && self.world.is_unsure() {
            self.list_within(LISTING_DELAY);
        } else if self.world.awaits_the_engine() {
            self.list_within(ENGINE_RETRY);
        }
        wake_at
    }

    pub fn tell(&self, id: LeaseId, standing: Standing) {
        if let Some(teller) = self
            .tellers
            .get(&id)
            .filter(|teller| *teller.borrow() != standing)
        {
            teller.send_replace(standing);
        }
    }

    pub fn end_lease(&mut self, id: LeaseId, standing: Option<Standing>) -> Option<Lease> {
        standing
            .into_iter()
            .for_each(|standing| self.tell(id, standing));
        self.tellers.remove(&id);
        let lease = self.world.end_lease(id, self.now())?;
        if lease.request.hold.is_for_storage() {
            let name = &lease.request.conversation;
            let has_leases = self
                .world
                .leases
                .values()
                .any(|other| other.request.conversation == *name);
            // A backup goes through every conversation, and must not leave all of them in the world.
            if !has_leases && self.activate(name).is_at_rest() {
                self.world.conversations.remove(name);
            } else if lease.request.hold == Hold::Exclusive {
                // Its holder may have replaced the folders.
                self.activate(name).blueprints.invalidate();
            }
        }
        Some(lease)
    }

    pub fn list_within(&mut self, delay: Duration) {
        let due = self.now() + delay;
        self.list_at = Some(self.list_at.map_or(due, |earlier| earlier.min(due)));
    }

    /// The conversation's place in the world, which it takes if it had none.
    pub fn activate(&mut self, name: &Name) -> &mut Conversation {
        let settings = || self.store.catalog().settings(name).map(Arc::new);
        let fresh = || Conversation {
            settings: settings(),
            ..Conversation::default()
        };
        self.world
            .conversations
            .entry(name.clone())
            .or_insert_with(fresh)
    }

    fn take(&mut self, message: Message) {
        let now = self.now();
        match message {
            Message::Changed(keys) => self.reload(&keys),
            Message::Lease(id, request, stage, teller) => {
                self.tellers.insert(id, teller);
                self.activate(&request.conversation);
                self.world.leases.insert(
                    id,
                    Lease {
                        request,
                        arrived: now,
                        stage,
                    },
                );
            }
            Message::Release(id) => drop(self.end_lease(id, None)),
            Message::Supervisor(container, leftovers) => {
                self.world
                    .take_supervisor(container, leftovers, now + self.timing.grace);
                if leftovers.is_none() && self.world.is_unsure() {
                    self.world.engine.invalidate();
                }
            }
            Message::ContainersChanged => self.list_within(LISTING_DELAY),
            Message::ImagesChanged => self.world.images.values_mut().for_each(Probe::invalidate),
            Message::Stop(name, force, reply) => match self.dismiss(&name, force) {
                Ok(()) => self.stoppers.push((name, now, reply)),
                Err(error) => drop(reply.send(Err(error))),
            },
            Message::When(condition, reply) => self.watchers.push((condition, reply)),
            Message::Preview(catalog, reply) => _ = reply.send(preview(&self.world, &catalog, now)),
            Message::Publish(reply) => self.readers.push(reply),
        }
    }

    /// Takes in written records. Writing one conversation costs the same however many are declared.
    fn reload(&mut self, keys: &[Key]) {
        let catalog = self.store.catalog();
        if keys.iter().any(|key| key.kind != Kind::Conversation) {
            return self.reload_all(&catalog);
        }
        for Key { name, .. } in keys {
            let settings = catalog.settings(name);
            if let Some(settings) = &settings {
                self.world.images.entry(settings.image.clone()).or_default();
            }
            if self.world.conversations.contains_key(name)
                || settings
                    .as_ref()
                    .is_some_and(|it| it.state == State::Running)
            {
                self.activate(name).set_settings(settings);
            }
        }
    }

    fn reload_all(&mut self, catalog: &Catalog) {
        if std::mem::replace(&mut self.world.policy, catalog.policy()).engine
            != self.world.policy.engine
        {
            self.world.engine.invalidate();
        }
        for name in catalog.always_running() {
            self.activate(name);
        }
        for (name, conversation) in &mut self.world.conversations {
            conversation.set_settings(catalog.settings(name));
            conversation.blueprints.invalidate();
        }
        let mut known = std::mem::take(&mut self.world.images);
        for reference in catalog.image_references() {
            let probe = self
                .world
                .images
                .entry(reference.clone())
                .insert_entry(known.remove(&reference).unwrap_or_default());
            probe.into_mut().invalidate();
        }
    }

    fn resync(&mut self) {
        let (now, world) = (self.now(), &mut self.world);
        let leased: HashSet<&Name> = world
            .leases
            .values()
            .map(|lease| &lease.request.conversation)
            .collect();
        world.conversations.retain(|name, it| {
            it.trouble
                .take_if(|trouble| !trouble.needs_mending() && now.since(trouble.at) > REMEMBERED);
            leased.contains(name) || !it.is_at_rest()
        });
        world.engine.invalidate();
        self.reload_all(&self.store.catalog());
    }

    fn dismiss(&mut self, name: &Name, force: bool) -> Result<(), Refusal> {
        let leases: Vec<_> = self
            .world
            .leases
            .iter()
            .filter(|(_, lease)| {
                lease.request.conversation == *name && !lease.request.hold.is_for_storage()
            })
            .collect();
        if !force && !leases.is_empty() {
            let names: Vec<&str> = leases
                .iter()
                .take(10)
                .map(|(_, lease)| lease.request.name.as_str())
                .collect();
            let refusal = Refusal::new(
                Reason::Busy,
                format!("{name} has work ({})", names.join(", ")),
            );
            return Err(refusal.remedy(format!(
                "Wait for it, or end it with: berth stop {name} --force"
            )));
        }
        for (id, pins) in leases
            .iter()
            .map(|(id, lease)| (**id, lease.pins().is_some()))
            .collect::<Vec<_>>()
        {
            match pins {
                true => self.tell(id, Standing::Revoked),
                false => drop(self.end_lease(id, Some(Standing::Revoked))),
            }
        }
        if let Some(conversation) = self.world.conversations.get_mut(name) {
            conversation.successor = None;
            conversation
                .containers
                .iter_mut()
                .for_each(|container| container.dismissed = container.state.holds_slot());
        }
        Ok(())
    }

    fn answer_waiters(&mut self) {
        let world = &self.world;
        let outcome = |name: &Name, since: Timestamp| {
            let pending = world
                .conversations
                .get(name)
                .filter(|it| it.containers.iter().any(|container| container.dismissed));
            let trouble = pending
                .and_then(|it| it.trouble.as_ref())
                .filter(|trouble| trouble.at > since);
            match world
                .engine
                .refusal()
                .or(trouble.map(|trouble| &trouble.refusal))
            {
                Some(refusal) => Some(Err(refusal.clone())),
                None => pending.is_none().then_some(Ok(())),
            }
        };
        for (name, since, reply) in std::mem::take(&mut self.stoppers) {
            match outcome(&name, since) {
                Some(outcome) => drop(reply.send(outcome)),
                None if reply.is_closed() => {}
                None => self.stoppers.push((name, since, reply)),
            }
        }
        self.watchers
            .extract_if(.., |(holds, reply)| holds(world) || reply.is_closed())
            .for_each(|(_, reply)| _ = reply.send(()));
    }
}
