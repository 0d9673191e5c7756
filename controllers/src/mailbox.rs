//! The messages that the rest of the daemon sends to the loop.

use berth_specs::{Catalog, Effects, Key, Name, Refusal};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{ContainerName, LeaseId, Leftovers, Request, Stage, Standing, World};

pub(crate) type Condition = Box<dyn Fn(&World) -> bool + Send>;
pub(crate) type Reply = oneshot::Sender<Result<(), Refusal>>;

pub(crate) enum Message {
    Changed(Vec<Key>),
    Lease(LeaseId, Request, Stage, watch::Sender<Standing>),
    Release(LeaseId),
    Supervisor(ContainerName, Option<Leftovers>),
    ContainersChanged,
    ImagesChanged,
    /// With whether to use force.
    Stop(Name, bool, Reply),
    CheckDisks(Name, Reply),
    /// Answers once the condition holds.
    When(Condition, oneshot::Sender<()>),
    Preview(Catalog, oneshot::Sender<Effects>),
    Publish(oneshot::Sender<()>),
}

/// The loop's end of a [`Controller`](crate::Controller).
pub struct Mailbox(pub(crate) mpsc::UnboundedReceiver<Message>);
