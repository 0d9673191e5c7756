//! The daemon's end of each supervisor's connection.
//!
//! Each container has a folder of its own, mounted read-only, in which the daemon listens. Runs can reach
//! that socket too, so nothing is parsed before a caller has shown the container's key, and the socket
//! is closed for as long as the supervisor is connected. A Pod shares no folder, so there the daemon calls,
//! and the folder only holds the Pod's address.

#[cfg(feature = "kubernetes")]
mod dialer;
mod door;
mod for_engines;
mod verify;

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::Path,
    time::Duration,
};

use berth_controllers::ContainerName;
use berth_engines::Presence;
use berth_host::{
    files::{readable_folder, replace_file, unless_missing},
    hashing::digest,
    layout::Layout,
};
use berth_supervisor::protocol::{
    Census, Connection, Control, Finish, Hello, Link, Message, Purpose, Request, Stream, TICKET,
    Ticket, Usage,
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    task::AbortHandle,
};

use self::door::Door;

/// How long a caller who has shown the key gets to say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a supervisor gets to hang up when it is told to shut down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a folder is kept for a container that the engine does not list.
const ORPHANED: Duration = Duration::from_secs(3600);

/// What supervisors tell the rest of the daemon, in order.
#[derive(Debug)]
pub enum News {
    Hello(Box<Hello>),
    Census(Census),
    /// A run has connected to the proxy port.
    Proxy(Stream),
    Gone,
}

#[derive(Default)]
struct Post {
    presence: watch::Sender<Presence>,
    listener: Option<AbortHandle>,
    /// Where the listener calls, if it is a Pod's.
    #[cfg(feature = "kubernetes")]
    address: Option<std::net::IpAddr>,
}

pub struct Links {
    layout: Layout,
    secret: String,
    news: mpsc::UnboundedSender<(ContainerName, News)>,
    posts: Mutex<HashMap<ContainerName, Post>>,
}

impl Links {
    /// Listens for every container that has a folder. That needs no engine, so live runs go on without one.
    pub fn open(
        layout: &Layout,
        secret: &str,
        news: mpsc::UnboundedSender<(ContainerName, News)>,
    ) -> io::Result<Self> {
        let links = Self {
            layout: layout.clone(),
            secret: secret.to_owned(),
            news,
            posts: Mutex::default(),
        };
        berth_host::files::private_folder(&layout.links())?;
        for entry in fs::read_dir(layout.links())? {
            let container = ContainerName(entry?.file_name().to_string_lossy().into());
            // A start that the last daemon left under way has no slot any more.
            links.turn_away(&container);
            if let Err(error) = links.listen(&container) {
                tracing::warn!(%container, "cannot listen for the supervisor: {error}");
            }
        }
        Ok(links)
    }

    /// Those of the `wanted` supervisors that are alive. One on this host has its folder locked, so it counts
    /// whether or not it answers.
    pub fn alive(
        &self,
        wanted: impl Fn(&ContainerName) -> bool,
    ) -> io::Result<HashSet<ContainerName>> {
        let mut alive = HashSet::new();
        for (container, post) in self
            .posts
            .lock()
            .iter()
            .filter(|(container, _)| wanted(container))
        {
            let is_connected = matches!(*post.presence.borrow(), Presence::Connected(_));
            if is_connected || is_locked(&self.layout.link(container))? {
                alive.insert(container.clone());
            }
        }
        Ok(alive)
    }

    /// Every container that has a folder here.
    pub fn known(&self) -> Vec<ContainerName> {
        self.posts.lock().keys().cloned().collect()
    }

    fn key(&self, container: &ContainerName) -> String {
        digest(&[&self.secret, &container.0])
    }

    fn with_post<T>(&self, container: &ContainerName, then: impl FnOnce(&mut Post) -> T) -> T {
        then(self.posts.lock().entry(container.clone()).or_default())
    }

    pub fn presence(&self, container: &ContainerName) -> watch::Receiver<Presence> {
        self.with_post(container, |post| post.presence.subscribe())
    }

    /// Waits until the container's supervisor is not connected.
    pub async fn gone(&self, container: &ContainerName) {
        let presence = self
            .posts
            .lock()
            .get(container)
            .map(|post| post.presence.subscribe());
        if let Some(mut presence) = presence {
            presence
                .wait_for(|it| !matches!(it, Presence::Connected(_)))
                .await
                .ok();
        }
    }

    /// Tells the supervisor to end its container, and says whether it did.
    pub async fn shut_down(&self, container: &ContainerName) -> bool {
        let Some(link) = self.link(container) else {
            return false;
        };
        link.send(Control::Shutdown);
        tokio::time::timeout(SHUTDOWN_TIMEOUT, self.gone(container))
            .await
            .is_ok()
    }

    pub fn link(&self, container: &ContainerName) -> Option<Link> {
        match &*self.posts.lock().get(container)?.presence.borrow() {
            Presence::Connected(link) => Some(link.clone()),
            _ => None,
        }
    }

    /// Closes the folders of containers that are not `listed`. A create that has timed out may still
    /// succeed, and then needs its folder, so only those that nobody has touched for a while go.
    pub fn close_unlisted(&self, listed: impl Fn(&ContainerName) -> bool) {
        for entry in fs::read_dir(self.layout.links())
            .into_iter()
            .flatten()
            .flatten()
        {
            let container = ContainerName(entry.file_name().to_string_lossy().into());
            let is_old = || {
                entry
                    .metadata()
                    .and_then(|it| it.modified())
                    .is_ok_and(|it| it.elapsed().is_ok_and(|age| age > ORPHANED))
            };
            if !listed(&container) && self.link(&container).is_none() && is_old() {
                self.close(&container).ok();
            }
        }
    }

    /// Gets ready for a container that is about to start.
    pub fn expect(
        &self,
        container: &ContainerName,
        ticket: Ticket,
    ) -> io::Result<watch::Receiver<Presence>> {
        let folder = self.layout.link(container);
        readable_folder(&folder)?;
        self.listen(container)?;
        let ticket = serde_json::to_vec(&Ticket {
            key: self.key(container),
            ..ticket
        })?;
        replace_file(&folder.join(TICKET), &ticket, 0o644)?;
        Ok(self.with_post(container, |post| {
            post.presence.send_replace(Presence::Absent);
            post.presence.subscribe()
        }))
    }

    /// Takes back the ticket of a container whose start has failed, so that it exits if it starts after all.
    pub fn turn_away(&self, container: &ContainerName) {
        if self.link(container).is_none() {
            fs::remove_file(self.layout.link(container).join(TICKET)).ok();
        }
    }

    fn listen(&self, container: &ContainerName) -> io::Result<()> {
        self.with_post(container, |post| {
            post.listener.take().iter().for_each(AbortHandle::abort);
            let session = Session {
                container: container.clone(),
                way: self.way(container)?,
                presence: post.presence.clone(),
                news: self.news.clone(),
            };
            #[cfg(feature = "kubernetes")]
            if let Way::Dialer(dialer) = &session.way {
                post.address = Some(dialer.address);
            }
            post.listener = Some(tokio::spawn(session.serve()).abort_handle());
            Ok(())
        })
    }

    fn way(&self, container: &ContainerName) -> io::Result<Way> {
        #[cfg(feature = "kubernetes")]
        if let Some(address) = self.saved_address(container) {
            return Ok(Way::Dialer(self.dialer(container, address)));
        }
        Door::open(self.layout.link(container), self.key(container)).map(Way::Door)
    }

    /// Clears away what was kept for a container that no longer exists.
    pub fn close(&self, container: &ContainerName) -> io::Result<()> {
        if let Some(post) = self.posts.lock().remove(container) {
            post.listener.iter().for_each(AbortHandle::abort);
            post.presence.send_replace(Presence::Absent);
            self.news.send((container.clone(), News::Gone)).ok();
        }
        unless_missing(fs::remove_dir_all(self.layout.link(container)))
    }
}

/// What a container's processes use. The answer also shows that the supervisor has obeyed all that came before.
pub async fn usage(link: &Link, timeout: Duration) -> Option<Usage> {
    match tokio::time::timeout(timeout, link.open(Purpose::Usage).recv())
        .await
        .ok()??
    {
        Message::Finish(Finish::Usage(usage)) => Some(usage),
        _ => None,
    }
}

fn is_locked(folder: &Path) -> io::Result<bool> {
    match fs::File::open(folder).map(|folder| folder.try_lock()) {
        Err(error) => unless_missing(Err(error)).map(|()| false),
        Ok(Err(fs::TryLockError::WouldBlock)) => Ok(true),
        Ok(locked) => Ok(locked.map(|()| false)?),
    }
}

/// How the daemon and a supervisor meet.
enum Way {
    Door(Door),
    #[cfg(feature = "kubernetes")]
    Dialer(berth_engines::Dialer),
}

struct Session {
    container: ContainerName,
    way: Way,
    presence: watch::Sender<Presence>,
    news: mpsc::UnboundedSender<(ContainerName, News)>,
}

impl Session {
    async fn serve(mut self) {
        loop {
            let served = match self.meet().await {
                Ok(connection) => self.converse(connection).await,
                Err(error) => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    Err(error)
                }
            };
            if let Err(error) = served.or_else(hung_up) {
                tracing::warn!(container = %self.container, "lost the supervisor: {error}");
            }
            if self.presence.send_if_modified(|it| {
                matches!(it, Presence::Connected(_)) && {
                    *it = Presence::Absent;
                    true
                }
            }) {
                self.tell(News::Gone);
            }
        }
    }

    fn tell(&self, news: News) {
        self.news.send((self.container.clone(), news)).ok();
    }

    async fn meet(&mut self) -> io::Result<Connection> {
        match &mut self.way {
            Way::Door(door) => door.admit().await.map(Into::into),
            #[cfg(feature = "kubernetes")]
            Way::Dialer(dialer) => {
                // It counts as silent meanwhile, which gives its policy until the grace ends to take hold.
                let exposed = || {
                    self.presence.send_replace(Presence::Exposed);
                    Ok(())
                };
                dialer.call(exposed).await.map(Connection::over)
            }
        }
    }

    async fn converse(&self, connection: Connection) -> io::Result<()> {
        let (link, mut incoming) = connection.speak(false);
        let Some(Request::Control(Control::Hello(hello))) =
            tokio::time::timeout(HELLO_TIMEOUT, incoming.next()).await??
        else {
            return Err(io::Error::other("it did not say hello"));
        };
        let is_pod = match &self.way {
            Way::Door(door) => {
                door.withdraw_ticket()?;
                false
            }
            #[cfg(feature = "kubernetes")]
            Way::Dialer(_) => true,
        };
        let accepted = match verify::container(&hello, is_pod) {
            Ok(()) => {
                self.tell(News::Hello(hello));
                self.presence.send_replace(Presence::Connected(link));
                true
            }
            Err(refusal) => {
                link.send(Control::Shutdown);
                self.presence.send_replace(Presence::Rejected(refusal));
                false
            }
        };
        while let Some(request) = incoming.next().await? {
            match request {
                Request::Control(Control::Census(census)) if accepted => {
                    self.tell(News::Census(census))
                }
                Request::Open(Purpose::Proxy, stream) if accepted => self.tell(News::Proxy(stream)),
                Request::Control(_) | Request::Open(..) => {}
            }
        }
        Ok(())
    }
}

/// A supervisor that exits with something unread resets the connection, and none says goodbye in TLS. Neither is a fault.
fn hung_up(error: io::Error) -> io::Result<()> {
    if matches!(
        error.kind(),
        io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof
    ) {
        Ok(())
    } else {
        Err(error)
    }
}
