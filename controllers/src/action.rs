//! A plan is data, and each step carries its reason.

use std::{fmt, sync::Arc};

use berth_specs::{ImageRef, Name, Refusal, Timestamp};

use crate::disk::Pause;
use crate::{Blueprint, ContainerName, ImageId, LeaseId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// The leases that wait behind other work, in order.
    pub waiting: Vec<LeaseId>,
    /// When time alone will change the plan.
    pub wake_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    List,
    Resolve(ImageRef),
    Design(Name, ImageId),
    Admit(LeaseId, Arc<Blueprint>),
    /// Grants a lease that needs no container.
    Permit(LeaseId),
    /// Keeps a lease at the head of the queue while room is made for it.
    Place(LeaseId),
    Refuse(LeaseId, Refusal),
    Lose(LeaseId, &'static str),
    Start(Arc<Blueprint>, StartReason),
    Stop(Name, ContainerName, StopReason),
    Unpause(Name, ContainerName),
    Remove(Name, ContainerName, &'static str),
    /// Gives up replacing a container, because its slot has gone to other work.
    DropSuccessor(Name),
    /// Has the supervisor stop every process in the container.
    Freeze(ContainerName),
    Thaw(ContainerName),
    LookAtDisks,
    /// Walks the conversation's files.
    Measure(Name),
    /// Stops the runs that the conversation has now, for lack of disk. Later ones start as usual.
    Pause(Name, Pause),
    Resume(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub enum StartReason {
    Work(String),
    KeptWarm,
    Replacement,
}

impl fmt::Display for StartReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Work(lease) => write!(f, "{lease} needs it"),
            Self::KeptWarm => f.write_str("the conversation is kept warm"),
            Self::Replacement => f.write_str("it replaces one that was stopped"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum StopReason {
    Idle,
    EvictedFor(Name),
    OverCap,
    /// With the fields that differ.
    Outdated(String),
    Crowded,
    Unresponsive,
    Dismissed,
    StateStopped,
    Deleted,
    /// For the holder of an exclusive lease, by name.
    Vacated(String),
}

impl StopReason {
    /// The reason of the event that records the stop.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Idle => "IdleStopped",
            Self::EvictedFor(_) | Self::OverCap => "Evicted",
            Self::Outdated(_) => "Outdated",
            Self::Crowded => "OutOfProcesses",
            Self::Unresponsive => "Unresponsive",
            Self::Dismissed | Self::StateStopped | Self::Deleted | Self::Vacated(_) => "Stopped",
        }
    }

    pub fn wants_successor(&self) -> bool {
        matches!(self, Self::Outdated(_) | Self::Crowded)
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Idle => f.write_str("its idle deadline has passed"),
            Self::EvictedFor(other) => write!(f, "{other} needs a slot"),
            Self::OverCap => f.write_str("more containers are up than maxRunning allows"),
            Self::Outdated(fields) => write!(f, "it differs from the spec in {fields}"),
            Self::Crowded => f.write_str("leftover processes hold nearly all of limits.pids"),
            Self::Unresponsive => f.write_str("its supervisor does not answer"),
            Self::Dismissed => f.write_str("it was asked to stop"),
            Self::StateStopped => f.write_str("its state is Stopped"),
            Self::Deleted => f.write_str("the conversation is deleted"),
            Self::Vacated(holder) => write!(f, "the {holder} needs its files"),
        }
    }
}
