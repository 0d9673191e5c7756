//! Leases: every claim that work makes on a conversation, waiting or granted.

use std::{sync::Arc, time::Duration};

use berth_specs::{Claim, Name, Priority, Refusal, Timestamp};

use crate::{Blueprint, ContainerName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Pins one container, and takes a run permit.
    Run,
    /// Pins one container.
    Pin,
    /// Keeps the conversation warm, in whichever container is current.
    Warm,
    /// Takes a run permit and no container. Only a current admin is granted it.
    Host,
    /// Keeps new work out and the containers frozen, while its holder copies the files.
    /// It waits for live work only for the request's `wait`.
    Pause,
    /// Waits for live work, has the containers removed, and keeps new work out while the files are replaced.
    Exclusive,
    /// Is granted once the conversation's outdated, stopped containers have been removed.
    Prune,
}

impl Hold {
    /// Whether Berth itself takes it, to look after files. That is no work, and no force revokes it.
    pub fn is_for_storage(self) -> bool {
        matches!(self, Self::Pause | Self::Exclusive | Self::Prune)
    }

    pub fn needs_engine(self) -> bool {
        !matches!(self, Self::Host | Self::Pause)
    }

    pub fn takes_permit(self) -> bool {
        matches!(self, Self::Run | Self::Host)
    }
}

/// What a caller asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// What status calls the lease.
    pub name: String,
    pub conversation: Name,
    pub hold: Hold,
    /// Whose work it is. Whether that is an admin is decided when it is admitted.
    pub claim: Option<Claim>,
    pub priority: Priority,
    /// By default, the Runtime's `waitTimeout`.
    pub wait: Option<Duration>,
}

impl Request {
    pub fn new(name: impl Into<String>, conversation: &Name, hold: Hold) -> Self {
        let (name, conversation) = (name.into(), conversation.clone());
        Self {
            name,
            conversation,
            hold,
            claim: None,
            priority: Priority::Interactive,
            wait: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub request: Request,
    pub arrived: Timestamp,
    pub stage: Stage,
    /// Whether its work is paused for lack of disk.
    pub is_paused: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Queued,
    /// A container is being started, evicted or removed for it, so nobody may overtake it.
    Placed,
    /// Granted, with the container that it pins, if it pins one.
    Granted(Option<ContainerName>),
}

impl Lease {
    /// Background work that has waited this long goes ahead of new interactive work.
    const HEAD_START: Duration = Duration::from_secs(60);

    pub fn new(request: Request, arrived: Timestamp, stage: Stage) -> Self {
        Self {
            request,
            arrived,
            stage,
            is_paused: false,
        }
    }

    pub fn is_granted(&self) -> bool {
        matches!(self.stage, Stage::Granted(_))
    }

    pub fn pins(&self) -> Option<&ContainerName> {
        match &self.stage {
            Stage::Granted(container) => container.as_ref(),
            _ => None,
        }
    }

    /// A paused run gives its permit up, or it could keep out the very turn that would let it go on.
    pub fn holds_permit(&self) -> bool {
        self.is_granted() && self.request.hold.takes_permit() && !self.is_paused
    }

    /// The time from which the queue counts it as waiting.
    pub fn ranks_from(&self) -> Timestamp {
        match self.request.priority {
            Priority::Interactive => self.arrived,
            Priority::Background => self.arrived + Self::HEAD_START,
        }
    }
}

/// What a lease's holder is told.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// On its way, and waiting for nobody else.
    Pending,
    /// Behind other work, at this place, counted from 1.
    Waiting(usize),
    Granted(Arc<Blueprint>),
    /// Granted, with no container.
    Permitted,
    /// Granted before the daemon restarted.
    Adopted,
    Refused(Refusal),
    /// Someone has used force. The holder is to end its work and let go.
    Revoked,
    /// Its container is gone.
    Lost(String),
}

impl Standing {
    /// The place in the queue, while the lease waits behind other work.
    pub fn place(&self) -> Option<usize> {
        if let Self::Waiting(place) = self {
            Some(*place)
        } else {
            None
        }
    }
}
