//! Leases from their arrival to their end, and what their holders are told.

use std::sync::Arc;

use berth_specs::{Name, Reason, Refusal, Severity, Timestamp};
use tokio::sync::watch;

use super::Executor;
use crate::{Blueprint, Engine, Hold, Lease, LeaseId, Measure, Stage, Standing, Store};

/// How many leases the refusal of a stop names.
const MAX_LEASES_NAMED: usize = 10;

impl<E: Engine, S: Store> Executor<E, S> {
    pub fn add_lease(&mut self, id: LeaseId, lease: Lease, notifier: watch::Sender<Standing>) {
        self.notifiers.insert(id, notifier);
        self.activate(&lease.request.conversation);
        if lease.is_granted() {
            self.note_work(&lease.request.conversation, lease.arrived);
        }
        self.world.leases.insert(id, lease);
    }

    /// The place in the queue that the lease was last told.
    pub fn told_place(&self, id: LeaseId) -> Option<usize> {
        self.notifiers.get(&id)?.borrow().place()
    }

    pub fn notify(&self, id: LeaseId, standing: Standing) {
        if let Some(notifier) = self.notifiers.get(&id)
            && *notifier.borrow() != standing
        {
            notifier.send_replace(standing);
        }
    }

    pub(super) fn admit(&mut self, id: LeaseId, blueprint: Arc<Blueprint>, now: Timestamp) {
        let Some(lease) = self.world.leases.get_mut(&id) else {
            return;
        };
        lease.stage = match lease.request.hold {
            Hold::Warm => Stage::Granted(None),
            _ => Stage::Granted(Some(blueprint.name.clone())),
        };
        let waited = now.since(lease.arrived);
        self.store
            .measure(Measure::Waited(lease.request.priority, waited));
        tracing::debug!(lease = lease.request.name, container = %blueprint.name, "admitted");
        self.note_served(id, now);
        self.note_work(&blueprint.settings.name, now);
        self.notify(id, Standing::Granted(blueprint));
    }

    fn note_served(&mut self, id: LeaseId, now: Timestamp) {
        let world = &mut self.world;
        if let Some(lease) = world.leases.get(&id)
            && let Some(conversation) = world.conversations.get_mut(&lease.request.conversation)
        {
            world.grants += 1;
            conversation.last_served = Some((now, world.grants));
        }
    }

    pub(super) fn permit(&mut self, id: LeaseId, now: Timestamp) {
        self.note_served(id, now);
        if let Some(lease) = self.world.leases.get_mut(&id) {
            lease.stage = Stage::Granted(None);
        }
        self.notify(id, Standing::Permitted);
    }

    pub(super) fn place(&mut self, id: LeaseId) {
        if let Some(lease) = self.world.leases.get_mut(&id) {
            lease.stage = Stage::Placed;
        }
    }

    pub(super) fn refuse(&mut self, id: LeaseId, refusal: Refusal) {
        self.notify(id, Standing::Refused(refusal.clone()));
        let Some(Lease { request, .. }) = self.end_lease(id) else {
            return;
        };
        // That is no work, and whoever asked for it reports what becomes of it.
        if request.hold.is_for_storage() {
            return;
        }
        self.store.measure(Measure::Refused(refusal.reason));
        let mut message = format!("refused {}: {}", request.name, refusal.message);
        if let Some(remedy) = &refusal.remedy {
            message = format!("{message}. {remedy}");
        }
        let reason = refusal.reason.as_str();
        self.record(Severity::Warning, &request.conversation, reason, message);
    }

    pub(super) fn lose(&mut self, id: LeaseId, why: &str) {
        self.notify(id, Standing::Lost(why.into()));
        if let Some(Lease { request, .. }) = self.end_lease(id) {
            let message = format!("lost {}: {why}", request.name);
            self.record(Severity::Warning, &request.conversation, "Lost", message);
        }
    }

    pub fn end_lease(&mut self, id: LeaseId) -> Option<Lease> {
        self.notifiers.remove(&id);
        let now = self.clock.now();
        let lease = self.world.end_lease(id, now)?;
        if lease.pins().is_some() {
            self.note_work(&lease.request.conversation, now);
        }
        if lease.request.hold.is_for_storage() {
            let name = &lease.request.conversation;
            let has_leases = self.world.leases_of(name).next().is_some();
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

    /// Marks the conversation's containers to be stopped. Only with `force` may it have work, which is revoked.
    pub fn dismiss(&mut self, name: &Name, force: bool) -> Result<(), Refusal> {
        let mut work = Vec::new();
        for (id, lease) in self.world.leases_of(name) {
            if !lease.request.hold.is_for_storage() {
                work.push((id, lease.clone()));
            }
        }
        if !force && !work.is_empty() {
            let named = work.iter().take(MAX_LEASES_NAMED);
            let names: Vec<&str> = named.map(|(_, it)| it.request.name.as_str()).collect();
            let message = format!("{name} has work ({})", names.join(", "));
            let remedy = format!("Wait for it, or end it with: berth stop {name} --force");
            return Err(Refusal::new(Reason::Busy, message).remedy(remedy));
        }
        for (id, lease) in work {
            self.notify(id, Standing::Revoked);
            // Work in a container keeps its lease until it has ended.
            if lease.pins().is_none() {
                self.end_lease(id);
            }
        }
        if let Some(conversation) = self.world.conversations.get_mut(name) {
            conversation.successor = None;
            for container in &mut conversation.containers {
                container.dismissed = container.state.holds_slot();
            }
        }
        Ok(())
    }
}
