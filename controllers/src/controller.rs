//! The handle through which everything else talks to the loop. No call waits for the engine.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use berth_specs::{Catalog, Effects, Key, Name, Reason, Refusal};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    Blueprint, ContainerName, ContainerState, LeaseId, Leftovers, Request, Stage, Standing, World,
    mailbox::{Mailbox, Message},
};

#[derive(Clone, Debug)]
pub struct Controller {
    messages: mpsc::UnboundedSender<Message>,
    next_lease: Arc<AtomicU64>,
}

impl Controller {
    pub fn new() -> (Self, Mailbox) {
        let (messages, mailbox) = mpsc::unbounded_channel();
        (
            Self {
                messages,
                next_lease: Arc::default(),
            },
            Mailbox(mailbox),
        )
    }

    fn send(&self, message: Message) {
        self.messages.send(message).ok();
    }

    /// Says which records were written. Work that is requested afterwards sees the change.
    pub fn records_changed(&self, keys: Vec<Key>) {
        self.send(Message::Changed(keys));
    }

    /// A hint to list the containers soon.
    pub fn containers_changed(&self) {
        self.send(Message::ContainersChanged);
    }

    /// A hint that no image can be trusted to be what it was.
    pub fn images_changed(&self) {
        self.send(Message::ImagesChanged);
    }

    /// Says that a supervisor is connected, or with `None` that it no longer is. Its runs must have been
    /// [adopted](Self::adopt) first.
    pub fn supervisor(&self, container: &ContainerName, leftovers: Option<Leftovers>) {
        self.send(Message::Supervisor(container.clone(), leftovers));
    }

    pub fn request(&self, request: Request) -> Held {
        self.lease(request, Stage::Queued, Standing::Pending)
    }

    /// Takes back a lease that was granted before a restart.
    pub fn adopt(&self, request: Request, container: Option<ContainerName>) -> Held {
        self.lease(request, Stage::Granted(container), Standing::Adopted)
    }

    fn lease(&self, request: Request, stage: Stage, standing: Standing) -> Held {
        let id = LeaseId(self.next_lease.fetch_add(1, Relaxed));
        let (notifier, standing) = watch::channel(standing);
        self.send(Message::Lease(id, request, stage, notifier));
        Held {
            id,
            controller: self.clone(),
            standing,
        }
    }

    /// Stops a conversation's containers and waits for that. With `force`, its leases are revoked first.
    pub async fn stop(&self, conversation: &Name, force: bool) -> Result<(), Refusal> {
        let (reply, stopped) = oneshot::channel();
        self.send(Message::Stop(conversation.clone(), force, reply));
        stopped.await.unwrap_or_else(|_| Err(shutting_down()))
    }

    /// Fails if the disks are too low for a connector's work in the conversation.
    pub async fn check_disks(&self, conversation: &Name) -> Result<(), Refusal> {
        let (reply, checked) = oneshot::channel();
        self.send(Message::CheckDisks(conversation.clone(), reply));
        checked.await.unwrap_or_else(|_| Err(shutting_down()))
    }

    /// Waits until nothing is being done to the conversation's containers.
    pub async fn settled(&self, conversation: &Name) {
        let name = conversation.clone();
        self.when(move |world| {
            world.engine.latest().is_some()
                && world
                    .conversations
                    .get(&name)
                    .is_none_or(|it| !it.operating)
        })
        .await;
    }

    /// Waits until the containers have been listed, and each that runs has its supervisor connected.
    pub async fn recovered(&self) {
        let is_awaited =
            |state| matches!(state, ContainerState::Silent(_) | ContainerState::Paused);
        self.when(move |world| {
            world.is_listed() && !world.containers().any(|(.., it)| is_awaited(it.state))
        })
        .await;
    }

    async fn when(&self, condition: impl Fn(&World) -> bool + Send + 'static) {
        let (reply, holds) = oneshot::channel();
        self.send(Message::When(Box::new(condition), reply));
        holds.await.ok();
    }

    /// What the planner would do to the containers that there are, if these were the records.
    pub async fn preview(&self, catalog: Catalog) -> Effects {
        let (reply, effects) = oneshot::channel();
        self.send(Message::Preview(catalog, reply));
        effects.await.unwrap_or_default()
    }

    /// Waits until the store has the status of everything that has happened so far.
    pub async fn publish(&self) {
        let (reply, published) = oneshot::channel();
        self.send(Message::Publish(reply));
        published.await.ok();
    }
}

fn shutting_down() -> Refusal {
    Refusal::new(Reason::Restarted, "the daemon is shutting down")
}

/// A lease, from its request until it is dropped.
#[derive(Debug)]
pub struct Held {
    id: LeaseId,
    controller: Controller,
    standing: watch::Receiver<Standing>,
}

impl Held {
    /// The next change in standing. After the last one, this waits for ever. Safe to cancel.
    pub async fn changed(&mut self) -> Standing {
        match self.standing.changed().await {
            Ok(()) => self.standing.borrow_and_update().clone(),
            Err(_) => std::future::pending().await,
        }
    }

    /// Waits until the lease is granted, with a container if its kind has one.
    pub async fn granted(&mut self) -> Result<Option<Arc<Blueprint>>, Refusal> {
        loop {
            match self.changed().await {
                Standing::Granted(blueprint) => return Ok(Some(blueprint)),
                Standing::Permitted => return Ok(None),
                Standing::Refused(refusal) => return Err(refusal),
                Standing::Revoked => {
                    return Err(Refusal::new(
                        Reason::Stopped,
                        "the conversation was stopped by force",
                    ));
                }
                Standing::Lost(why) => return Err(Refusal::new(Reason::StartFailed, why)),
                Standing::Waiting(_) | Standing::Pending | Standing::Adopted => {}
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.controller.send(Message::Release(self.id));
    }
}
