//! Leases that callers take, renew and release themselves. Each is on disk before it is acknowledged.

use std::{collections::HashMap, sync::Arc, time::Duration};

use berth_controllers::{ContainerName, Controller, Held, Hold, Request, Standing};
use berth_host::files::storage_failed;
use berth_specs::{
    Claim, Labels, LeasePhase, LeaseRecord, LeaseSpec, LeaseStatus, Metadata, Name, Principal,
    Priority, Purpose, Reason, Refusal, Settings, Timestamp,
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use crate::shares::{Holder, Pool, Share};
use crate::{
    state::{Body, Resource, Store},
    work::names::unique_name,
};

/// How long a lease that has ended can still be read.
const AFTERLIFE: Duration = Duration::from_secs(60);
/// How many leases there may be at once, in all and for one conversation.
const MAX_LEASES: usize = 20_000;
const MAX_LEASES_EACH: usize = 5_000;

type Reply = oneshot::Sender<Result<(), Refusal>>;

enum Order {
    Renew(Reply),
    Release(Reply),
    /// Answers once the lease is no longer queued.
    Await(Reply),
}

pub struct Leases {
    store: Arc<Store>,
    controller: Controller,
    room: Arc<Pool>,
    keepers: Mutex<HashMap<Name, mpsc::UnboundedSender<Order>>>,
}

fn request(
    LeaseRecord {
        metadata,
        spec,
        status,
    }: &LeaseRecord,
) -> Request {
    let purpose = spec.purpose.unwrap_or(Purpose::Turn);
    let pins = spec
        .pin
        .unwrap_or(matches!(purpose, Purpose::Background | Purpose::Ssh));
    Request {
        claim: Claim::of(spec.sender.as_ref(), &status.owner),
        priority: if matches!(purpose, Purpose::Turn | Purpose::Ssh) {
            Priority::Interactive
        } else {
            Priority::Background
        },
        wait: spec.wait_timeout.map(|span| span.0),
        ..Request::new(
            format!("lease/{}", metadata.name),
            &spec.conversation,
            if pins { Hold::Pin } else { Hold::Warm },
        )
    }
}

impl Leases {
    /// Takes the stored leases back. Nobody could renew while the daemon was away, so each gets `grace`.
    pub fn restore(store: Arc<Store>, controller: Controller, grace: Duration) -> Arc<Self> {
        let leases = Arc::new(Self {
            store,
            controller,
            room: Pool::new(MAX_LEASES, MAX_LEASES_EACH),
            keepers: Mutex::default(),
        });
        let mut in_order = leases.store.view.all(Resource::Leases);
        in_order.sort_by_key(|object| object.body.metadata().creation_timestamp);
        for object in in_order {
            let Body::Lease(stored) = &object.body else {
                continue;
            };
            let mut lease = LeaseRecord::clone(stored);
            let held = match lease.status.phase {
                LeasePhase::Queued => leases.controller.request(request(&lease)),
                LeasePhase::Held => {
                    lease.status.expires_at =
                        lease.status.expires_at.max(Some(Timestamp::now() + grace));
                    let container = lease
                        .status
                        .container
                        .as_deref()
                        .map(|name| ContainerName(name.into()));
                    leases.controller.adopt(request(&lease), container)
                }
                _ => {
                    leases
                        .store
                        .history
                        .forget(Resource::Leases, &lease.metadata.name);
                    continue;
                }
            };
            let place = leases.room.try_take(&Holder::new(
                &lease.status.platform,
                &lease.spec.conversation,
            ));
            leases.keep(lease, held, place);
        }
        leases
    }

    pub async fn take(
        self: &Arc<Self>,
        settings: &Settings,
        spec: LeaseSpec,
        labels: Option<Labels>,
        owner: Principal,
    ) -> Result<Name, Refusal> {
        let place = self.room.try_take(&Holder::of(settings)).ok_or_else(|| {
            Refusal::new(
                Reason::NoCapacity,
                format!("{} has its whole share of leases", settings.name),
            )
            .remedy("Release some")
        })?;
        let (name, platform) = (
            unique_name(&settings.name),
            settings.identity.platform.clone(),
        );
        let lease = LeaseRecord {
            metadata: Metadata {
                labels,
                creation_timestamp: Some(Timestamp::now()),
                ..Metadata::named(name.clone())
            },
            spec,
            status: LeaseStatus {
                phase: LeasePhase::Queued,
                platform,
                owner,
                queue_position: None,
                container: None,
                expires_at: None,
                refusal: None,
            },
        };
        // The container wakes while the lease is being stored.
        let (leases, held) = (self.clone(), self.controller.request(request(&lease)));
        let stored = tokio::spawn(async move {
            leases
                .store
                .history
                .put_durably(Body::Lease(Arc::new(lease.clone())))
                .await
                .map(|()| leases.keep(lease, held, Some(place)))
        });
        stored.await.map_err(storage_failed)?.map(|()| name)
    }

    fn keep(self: &Arc<Self>, lease: LeaseRecord, held: Held, place: Option<Share>) {
        let (orders, ordered) = mpsc::unbounded_channel();
        self.keepers
            .lock()
            .insert(lease.metadata.name.clone(), orders);
        tokio::spawn(
            Keeper {
                leases: self.clone(),
                lease,
                awaiting: Vec::new(),
                _place: place,
            }
            .run(held, ordered),
        );
    }

    /// Makes the lease last for its `ttl` from now.
    pub async fn renew(&self, name: &Name) -> Result<(), Refusal> {
        let over = || {
            Refusal::new(Reason::NotFound, format!("lease/{name} has ended"))
                .remedy("Take a new lease")
        };
        self.ask(name, Order::Renew)
            .await
            .unwrap_or_else(|| Err(over()))
    }

    /// Releases a lease, or cancels one that is queued.
    pub async fn release(&self, name: &Name) -> Result<(), Refusal> {
        self.ask(name, Order::Release).await.unwrap_or_else(|| {
            self.store.history.forget(Resource::Leases, name);
            Ok(())
        })
    }

    pub async fn until_decided(&self, name: &Name) {
        self.ask(name, Order::Await).await;
    }

    /// `None` if the lease has ended.
    async fn ask(&self, name: &Name, order: fn(Reply) -> Order) -> Option<Result<(), Refusal>> {
        let (reply, answer) = oneshot::channel();
        self.keepers.lock().get(name)?.send(order(reply)).ok()?;
        answer.await.ok()
    }
}

/// The task that holds one lease.
struct Keeper {
    leases: Arc<Leases>,
    lease: LeaseRecord,
    awaiting: Vec<Reply>,
    _place: Option<Share>,
}

impl Keeper {
    fn body(&self) -> Body {
        Body::Lease(Arc::new(self.lease.clone()))
    }

    async fn run(mut self, mut held: Held, mut orders: mpsc::UnboundedReceiver<Order>) {
        let (store, name) = (self.leases.store.clone(), self.lease.metadata.name.clone());
        store.history.show(self.body());
        let (phase, refusal) = loop {
            let left = self
                .lease
                .status
                .expires_at
                .map(|time| time.since(Timestamp::now()));
            tokio::select! {
                () = sleep(left.unwrap_or_default()), if left.is_some() => break (LeasePhase::Expired, None),
                standing = held.changed() => match standing {
                    Standing::Refused(refusal) => break (LeasePhase::Refused, Some(refusal)),
                    Standing::Revoked => break (LeasePhase::Lost, Some(Refusal::new(Reason::Stopped, "the conversation was stopped by force"))),
                    Standing::Lost(why) => break (LeasePhase::Lost, Some(Refusal::new(Reason::Stopped, why))),
                    Standing::Granted(blueprint) => {
                        let status = &mut self.lease.status;
                        (status.phase, status.queue_position) = (LeasePhase::Held, None);
                        self.lease.status.container = (request(&self.lease).hold == Hold::Pin).then(|| blueprint.name.to_string());
                        if let Err(refusal) = self.extend().await {
                            break (LeasePhase::Refused, Some(refusal));
                        }
                        self.awaiting.clear();
                    }
                    other => {
                        self.lease.status.queue_position = other.place();
                        store.history.show(self.body());
                    }
                },
                Some(order) = orders.recv() => match order {
                    Order::Await(reply) if self.lease.status.phase == LeasePhase::Queued => self.awaiting.push(reply),
                    Order::Await(_) => {}
                    Order::Renew(reply) => drop(reply.send(self.extend().await)),
                    Order::Release(reply) => {
                        drop(held);
                        self.leases.keepers.lock().remove(&name);
                        store.history.forget(Resource::Leases, &name);
                        return drop(reply.send(store.history.flush().await));
                    }
                },
            }
        };
        let status = &mut self.lease.status;
        (status.phase, status.refusal, status.queue_position) = (phase, refusal, None);
        store.history.put(self.body());
        self.leases.keepers.lock().remove(&name);
        drop((self, held, orders));
        sleep(AFTERLIFE).await;
        store.history.forget(Resource::Leases, &name);
    }

    async fn extend(&mut self) -> Result<(), Refusal> {
        if self.lease.status.phase == LeasePhase::Held {
            self.lease.status.expires_at = Some(Timestamp::now() + self.lease.spec.ttl.0);
        }
        self.leases.store.history.put_durably(self.body()).await
    }
}
