//! How the rest of the daemon hears of a supervisor.

use berth_controllers::ContainerName;
use berth_engines::Presence;
use berth_specs::{Identity, Name, Role};
use berth_supervisor::protocol::{Census, Hello, Link, Stream};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

/// What supervisors tell the rest of the daemon, in order.
#[derive(Debug)]
pub enum News {
    /// Its link can be used by the time that this is heard.
    Hello(Box<Hello>),
    /// After each hello, as soon as it is known.
    Occupant(Occupant),
    Census(Census),
    /// A run has connected to the proxy port.
    Proxy(Stream),
    /// A run has connected to this host and port, knowing of no proxy.
    Connect(String, u16, Stream),
    Gone,
}

pub type NewsSender = mpsc::UnboundedSender<(ContainerName, News)>;

/// Whose a container is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Occupant {
    /// What the conversation was called when the container was made.
    pub conversation: Name,
    pub identity: Identity,
    pub role: Role,
}

/// How one supervisor stands. Its methods keep its presence and the news of it in step, so it is used under a lock.
pub struct Standing {
    container: ContainerName,
    news: NewsSender,
    pub presence: watch::Sender<Presence>,
    occupant: Option<Occupant>,
    /// Counts the sessions. Ending one takes a moment, in which it must no longer be heard.
    pub session: u64,
}

impl Standing {
    pub fn new(container: &ContainerName, news: &NewsSender) -> Self {
        Self {
            container: container.clone(),
            news: news.clone(),
            presence: watch::Sender::default(),
            occupant: None,
            session: 0,
        }
    }

    pub fn tell(&self, news: News) {
        self.news.send((self.container.clone(), news)).ok();
    }

    pub fn link(&self) -> Option<Link> {
        match &*self.presence.borrow() {
            Presence::Connected(link) => Some(link.clone()),
            _ => None,
        }
    }

    pub fn occupant(&self) -> Option<&Occupant> {
        self.occupant.as_ref()
    }

    pub fn introduce(&mut self, occupant: Occupant) {
        if self.link().is_some() {
            self.tell(News::Occupant(occupant.clone()));
        }
        self.occupant = Some(occupant);
    }

    /// The link comes first, because whoever hears the hello adopts runs, and uses the link for that.
    pub fn connect(&self, link: Link, hello: Box<Hello>) {
        self.presence.send_replace(Presence::Connected(link));
        self.tell(News::Hello(hello));
        if let Some(occupant) = &self.occupant {
            self.tell(News::Occupant(occupant.clone()));
        }
    }

    pub fn disconnect(&self) {
        if self.link().is_some() {
            self.presence.send_replace(Presence::Absent);
            self.tell(News::Gone);
        }
    }

    /// Stops hearing the current session, and forgets why it was turned away, if it was.
    pub fn end_session(&mut self) {
        self.session += 1;
        self.disconnect();
        self.presence.send_replace(Presence::Absent);
    }
}
