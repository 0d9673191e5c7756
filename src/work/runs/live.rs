//! A handle on a run that has not ended.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use berth_controllers::ContainerName;
use berth_specs::Timestamp;
use berth_specs::{Refusal, Run, RunPhase, Sender, TerminalSize, unknown};
use berth_supervisor::protocol::{Finish, Link};
use rustix::process::Signal;
use tokio::sync::{mpsc, oneshot, watch};

use super::error::RunError;
use crate::links::Links;

pub(super) type Reply = oneshot::Sender<Result<(), Refusal>>;

pub(super) enum Order {
    Kill(i32),
    Signal {
        signal: i32,
        tree: bool,
    },
    Resize(TerminalSize),
    /// Says why the run's processes are stopped, or that they no longer are.
    Paused(PausedFor, Option<String>),
    /// With when it expires.
    Park(Option<Timestamp>, Reply),
    Resume(Option<Sender>, Reply),
    /// The output has been read to its end, at this offset. The channel closes once that is passed on.
    Finished(Finish, u64, oneshot::Receiver<()>),
}

/// Both can hold at once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PausedFor {
    Disk,
    Copy,
}

pub struct Live {
    pub(super) state: watch::Sender<Arc<Run>>,
    /// How far the log reaches, if there is one.
    pub(super) logged: watch::Sender<u64>,
    orders: mpsc::UnboundedSender<Order>,
    links: Arc<Links>,
    claimed: AtomicBool,
}

impl Live {
    pub(super) fn new(
        run: Arc<Run>,
        links: Arc<Links>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Order>) {
        let (orders, ordered) = mpsc::unbounded_channel();
        let live = Self {
            state: watch::Sender::new(run),
            logged: watch::Sender::new(0),
            orders,
            links,
            claimed: false.into(),
        };
        (Arc::new(live), ordered)
    }

    pub fn run(&self) -> Arc<Run> {
        self.state.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Run>> {
        self.state.subscribe()
    }

    /// Waits until `done` holds, or the run has ended.
    pub async fn until(&self, done: impl Fn(&Run) -> bool) -> Arc<Run> {
        self.subscribe()
            .wait_for(|run| run.status.phase.is_final() || done(run))
            .await
            .map(drop)
            .ok();
        self.run()
    }

    pub async fn ended(&self) -> Arc<Run> {
        self.until(|_| false).await
    }

    /// The connection to the run's supervisor, once there is one. `None` if the run ends first.
    pub(super) async fn link(&self) -> Option<Link> {
        let run = self
            .until(|run| run.status.phase == RunPhase::Running)
            .await;
        if run.status.phase.is_final() {
            return None;
        }
        let container = ContainerName(run.status.container.as_deref()?.into());
        tokio::select! {
            biased;
            Some(link) = self.links.connected(&container) => Some(link),
            _ = self.ended() => None,
        }
    }

    /// Becomes the one reader of the supervisor's output, unless there is one.
    pub(super) fn claim(&self) -> bool {
        !self.claimed.swap(true, Relaxed)
    }

    pub(super) fn is_claimed(&self) -> bool {
        self.claimed.load(Relaxed)
    }

    pub(super) fn unclaim(&self) {
        self.claimed.store(false, Relaxed);
    }

    pub(super) fn order(&self, order: Order) {
        self.orders.send(order).ok();
    }

    /// Cancels a queued run. A running one's tree gets `signal`, by default TERM, and then KILL.
    pub fn kill(&self, signal: Option<i32>) {
        self.order(Order::Kill(signal.unwrap_or(Signal::TERM.as_raw())));
    }

    pub fn signal(&self, signal: i32, tree: bool) {
        self.order(Order::Signal { signal, tree });
    }

    pub fn resize(&self, size: TerminalSize) {
        self.order(Order::Resize(size));
    }

    /// Tells the run's owner why it makes no progress, or with `None` that it goes on.
    pub fn show_paused(&self, cause: PausedFor, why: Option<String>) {
        self.order(Order::Paused(cause, why));
    }

    /// Lets go of the run's lease, so that its container may be stopped under it.
    pub async fn park(&self, until: Option<Timestamp>) -> Result<(), RunError> {
        self.ask(|reply| Order::Park(until, reply)).await
    }

    /// Admits a parked run anew, for `sender` alone: whoever started it vouches for no later turn.
    pub async fn resume(&self, sender: Option<Sender>) -> Result<(), RunError> {
        self.ask(|reply| Order::Resume(sender, reply)).await
    }

    async fn ask(&self, order: impl FnOnce(Reply) -> Order) -> Result<(), RunError> {
        let (reply, answer) = oneshot::channel();
        self.order(order(reply));
        Ok(answer
            .await
            .map_err(|_| RunError::Ended(self.run().metadata.name.clone()))??)
    }
}

const SIGNALS: [(&str, Signal); 12] = [
    ("HUP", Signal::HUP),
    ("INT", Signal::INT),
    ("QUIT", Signal::QUIT),
    ("ABRT", Signal::ABORT),
    ("KILL", Signal::KILL),
    ("USR1", Signal::USR1),
    ("USR2", Signal::USR2),
    ("ALRM", Signal::ALARM),
    ("TERM", Signal::TERM),
    ("CONT", Signal::CONT),
    ("STOP", Signal::STOP),
    ("WINCH", Signal::WINCH),
];

/// Reads `INT`, `SIGINT` or `2`.
pub fn signal_number(name: &str) -> Result<i32, String> {
    let upper = name.to_ascii_uppercase();
    let is_meant = |(known, signal): &&(&str, Signal)| {
        *known == upper.trim_start_matches("SIG") || signal.as_raw().to_string() == name
    };
    let found = SIGNALS
        .iter()
        .find(is_meant)
        .map(|(_, signal)| signal.as_raw());
    found.ok_or_else(|| unknown("signal", name, &SIGNALS.map(|(name, _)| name)))
}
