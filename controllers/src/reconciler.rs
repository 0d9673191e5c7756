//! The loop: take in what has happened, plan, act, and now and then publish.

use std::{collections::HashMap, sync::Arc, time::Duration};

use berth_specs::{Name, Refusal, Timestamp};
use tokio::sync::oneshot;

use crate::planner::refusal_for_disks;
use crate::{
    Engine, Lease, LeaseId, Measure, Report, Standing, Store, World,
    executor::Executor,
    mailbox::{Condition, Mailbox, Message, Reply},
    plan,
    preview::preview,
    timing::{Clock, Timing},
};

/// Status lags by at most this, so that a short turn pays nothing for it.
const PUBLISH_DELAY: Duration = Duration::from_millis(25);
/// Engine events that come this close together share one listing.
const LISTING_DELAY: Duration = Duration::from_millis(250);
/// Further back in the queue, a lease is told its place only when that has changed by a tenth. Otherwise the
/// messages would grow with the square of the queue.
const EXACT_PLACES: usize = 100;
/// How often an engine that is down is tried.
const ENGINE_RETRY: Duration = Duration::from_secs(2);

impl Mailbox {
    /// Runs the loop until every controller is dropped.
    pub async fn reconcile(self, engine: Arc<impl Engine>, store: Arc<impl Store>, timing: Timing) {
        let clock = Clock::starting_at(timing.start);
        let reconciler = Reconciler {
            executor: Executor::new(engine, store.clone(), clock, timing.grace),
            store,
            clock,
            timing,
            list_at: None,
            publish_at: None,
            waiting: Vec::new(),
            stops: Vec::new(),
            disk_checks: Vec::new(),
            watchers: Vec::new(),
            readers: Vec::new(),
        };
        reconciler.run(self).await;
    }
}

struct Reconciler<E, S> {
    executor: Executor<E, S>,
    store: Arc<S>,
    clock: Clock,
    timing: Timing,
    list_at: Option<Timestamp>,
    publish_at: Option<Timestamp>,
    /// The queue, as its leases were last told.
    waiting: Vec<LeaseId>,
    /// The requests to stop a conversation that await their answer, each with when it came.
    stops: Vec<(Name, Timestamp, Reply)>,
    /// The same for those who wait for a look at the disks.
    disk_checks: Vec<(Name, Timestamp, Reply)>,
    watchers: Vec<(Condition, oneshot::Sender<()>)>,
    /// Those who wait for status to be published.
    readers: Vec<oneshot::Sender<()>>,
}

impl<E: Engine, S: Store> Reconciler<E, S> {
    async fn run(mut self, Mailbox(mut mailbox): Mailbox) {
        let mut resync_at = self.clock.now();
        let mut wake_at = None;
        loop {
            let timers = [wake_at, self.list_at, self.publish_at];
            let due = timers.into_iter().flatten().fold(resync_at, Timestamp::min);
            let mut changed = true;
            tokio::select! {
                biased;
                () = self.executor.finish_a_call() => {}
                () = self.clock.sleep_until(due) => changed = self.publish_at != Some(due),
                message = mailbox.recv() => match message {
                    Some(message) => self.take(message),
                    None => return,
                },
            }
            while let Ok(message) = mailbox.try_recv() {
                self.take(message);
                changed = true;
            }
            let now = self.clock.now();
            if resync_at <= now {
                self.executor.resync();
                resync_at = now + self.timing.resync;
            }
            if self.list_at.take_if(|at| *at <= now).is_some() {
                self.executor.world.engine.invalidate();
            }
            wake_at = self.reconcile(now);
            self.answer_waiters();
            self.publish_if_due(changed, now);
        }
    }

    fn take(&mut self, message: Message) {
        let now = self.clock.now();
        let world = &mut self.executor.world;
        match message {
            Message::Changed(keys) => self.executor.reload(&keys),
            Message::Lease(id, request, stage, notifier) => {
                let lease = Lease::new(request, now, stage);
                self.executor.add_lease(id, lease, notifier);
            }
            Message::Release(id) => {
                self.executor.end_lease(id);
            }
            Message::Supervisor(container, leftovers) => {
                world.take_supervisor(container, leftovers, now + self.timing.grace);
                if leftovers.is_none() && world.is_unsure() {
                    world.engine.invalidate();
                }
            }
            Message::ContainersChanged => self.list_within(LISTING_DELAY),
            Message::ImagesChanged => world.invalidate_images(),
            Message::Stop(name, force, reply) => match self.executor.dismiss(&name, force) {
                Ok(()) => self.stops.push((name, now, reply)),
                Err(refusal) => {
                    reply.send(Err(refusal)).ok();
                }
            },
            Message::CheckDisks(name, reply) => {
                // Someone may have made room since the last look.
                world.disks.is_stale |= refusal_for_disks(world, &name).is_some();
                self.disk_checks.push((name, now, reply));
            }
            Message::When(condition, reply) => self.watchers.push((condition, reply)),
            Message::Preview(catalog, reply) => {
                reply.send(preview(world, &catalog, now)).ok();
            }
            Message::Publish(reply) => self.readers.push(reply),
        }
    }

    /// Plans and acts until the plan is empty, and says when to look again.
    fn reconcile(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.store.measure(Measure::Reconciled);
        let mut next = plan(&self.executor.world, now);
        while !next.actions.is_empty() {
            for action in next.actions {
                self.executor.execute(action, now);
            }
            next = plan(&self.executor.world, now);
        }
        if next.waiting != self.waiting {
            self.announce_places(next.waiting);
        }
        let world = &self.executor.world;
        if world.engine.refusal().is_none() && world.is_unsure() {
            self.list_within(LISTING_DELAY);
        } else if world.awaits_the_engine() {
            self.list_within(ENGINE_RETRY);
        }
        next.wake_at
    }

    /// Tells each lease that waits, or has waited, where it now stands.
    fn announce_places(&mut self, waiting: Vec<LeaseId>) {
        let places: HashMap<&LeaseId, usize> = waiting.iter().zip(1..).collect();
        for id in self.waiting.iter().chain(&waiting) {
            if self
                .executor
                .world
                .leases
                .get(id)
                .is_none_or(Lease::is_granted)
            {
                continue;
            }
            let told = self.executor.told_place(*id).unwrap_or(0);
            let standing = match places.get(id) {
                Some(place) if *place > EXACT_PLACES && place.abs_diff(told) < place / 10 => {
                    continue;
                }
                Some(place) => Standing::Waiting(*place),
                None => Standing::Pending,
            };
            self.executor.notify(*id, standing);
        }
        self.waiting = waiting;
    }

    fn list_within(&mut self, delay: Duration) {
        let due = self.clock.now() + delay;
        self.list_at = Some(self.list_at.map_or(due, |earlier| earlier.min(due)));
    }

    fn answer_waiters(&mut self) {
        let world = &self.executor.world;
        for (name, since, reply) in std::mem::take(&mut self.stops) {
            if let Some(outcome) = outcome_of_stop(world, &name, since) {
                reply.send(outcome).ok();
            } else if !reply.is_closed() {
                self.stops.push((name, since, reply));
            }
        }
        for (name, since, reply) in std::mem::take(&mut self.disk_checks) {
            let is_current = world.disks.seen_at >= Some(since);
            match refusal_for_disks(world, &name) {
                None => drop(reply.send(Ok(()))),
                Some(refusal) if is_current => drop(reply.send(Err(refusal))),
                Some(_) => self.disk_checks.push((name, since, reply)),
            }
        }
        for (holds, reply) in std::mem::take(&mut self.watchers) {
            if holds(world) {
                reply.send(()).ok();
            } else if !reply.is_closed() {
                self.watchers.push((holds, reply));
            }
        }
    }

    fn publish_if_due(&mut self, changed: bool, now: Timestamp) {
        let is_due = self.publish_at.take_if(|at| *at <= now).is_some();
        if is_due || !self.readers.is_empty() {
            self.store
                .publish(Report::of(&self.executor.world, &self.waiting));
            for reader in self.readers.drain(..) {
                reader.send(()).ok();
            }
        } else if changed {
            self.publish_at.get_or_insert(now + PUBLISH_DELAY);
        }
    }
}

/// What has become of a stop that was asked for at `since`. `None` while it is under way.
fn outcome_of_stop(world: &World, name: &Name, since: Timestamp) -> Option<Result<(), Refusal>> {
    if let Some(refusal) = world.engine.refusal() {
        return Some(Err(refusal.clone()));
    }
    let Some(conversation) = world.conversations.get(name) else {
        return Some(Ok(()));
    };
    if !conversation.containers.iter().any(|it| it.dismissed) {
        return Some(Ok(()));
    }
    let trouble = conversation.trouble.as_ref()?;
    (trouble.at > since).then(|| Err(trouble.refusal.clone()))
}
