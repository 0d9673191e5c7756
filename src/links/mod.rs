//! The daemon's end of each supervisor's connection.
//!
//! Each container has a folder of its own, mounted read-only, in which the daemon listens. Runs can reach
//! that socket too, so nothing is parsed before a caller has shown the container's key, and the socket
//! is closed for as long as the supervisor is connected. A Pod shares no folder, so there the daemon calls,
//! and the folder only holds the Pod's address.

#[cfg(feature = "kubernetes")]
mod dialer;
mod for_engines;
mod listener;
mod news;
mod session;
mod verify;

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::Path,
    sync::Arc,
    time::Duration,
};

use berth_controllers::ContainerName;
use berth_engines::Presence;
use berth_host::{
    files::{readable_folder, replace_file, unless_missing},
    hashing::digest,
    layout::Layout,
};
use berth_supervisor::protocol::{Control, Finish, Link, Message, Purpose, TICKET, Ticket, Usage};
use parking_lot::Mutex;
use tokio::{sync::watch, task::AbortHandle};

pub use self::news::{News, Occupant};
use self::{
    listener::Listener,
    news::{NewsSender, Standing},
    session::{Session, Voice, Way},
};

/// How long a supervisor gets to hang up when it is told to shut down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a folder is kept for a container that the engine does not list.
const ORPHANED: Duration = Duration::from_secs(3600);

/// The file that says whose a container is, so that its runs keep the proxy after a restart even if the engine is down.
const OCCUPANT: &str = "occupant";

/// What is kept for one container.
struct Entry {
    standing: Arc<Mutex<Standing>>,
    session: Option<AbortHandle>,
    /// Where the session calls, if the container is a Pod.
    #[cfg(feature = "kubernetes")]
    address: Option<std::net::IpAddr>,
}

impl Entry {
    fn end_session(&mut self) {
        if let Some(session) = self.session.take() {
            session.abort();
        }
        self.standing.lock().end_session();
    }
}

pub struct Links {
    layout: Layout,
    secret: String,
    news: NewsSender,
    entries: Mutex<HashMap<ContainerName, Entry>>,
}

impl Links {
    /// Listens for every container that has a folder. That needs no engine, so live runs go on without one.
    pub fn open(layout: &Layout, secret: &str, news: NewsSender) -> io::Result<Self> {
        let links = Self {
            layout: layout.clone(),
            secret: secret.to_owned(),
            news,
            entries: Mutex::default(),
        };
        berth_host::files::private_folder(&layout.links())?;
        for entry in fs::read_dir(layout.links())? {
            let container = ContainerName(entry?.file_name().to_string_lossy().into());
            // A start that the last daemon left under way has no slot any more.
            links.turn_away(&container);
            if let Some(occupant) = links.saved_occupant(&container) {
                links.introduce(&container, occupant);
            }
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
        for container in self
            .known()
            .into_iter()
            .filter(|container| wanted(container))
        {
            if self.link(&container).is_some() || is_locked(&self.layout.link(&container))? {
                alive.insert(container);
            }
        }
        Ok(alive)
    }

    /// Every container that has a folder here.
    pub fn known(&self) -> Vec<ContainerName> {
        self.entries.lock().keys().cloned().collect()
    }

    fn key(&self, container: &ContainerName) -> String {
        digest(&[&self.secret, &container.0])
    }

    fn with_entry<T>(&self, container: &ContainerName, then: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.entries.lock();
        then(entries.entry(container.clone()).or_insert_with(|| Entry {
            standing: Arc::new(Mutex::new(Standing::new(container, &self.news))),
            session: None,
            #[cfg(feature = "kubernetes")]
            address: None,
        }))
    }

    fn standing(&self, container: &ContainerName) -> Option<Arc<Mutex<Standing>>> {
        Some(self.entries.lock().get(container)?.standing.clone())
    }

    /// Says whose a container is that is about to start.
    pub fn introduce(&self, container: &ContainerName, occupant: Occupant) {
        self.with_entry(container, |entry| entry.standing.lock().introduce(occupant));
    }

    /// The same for a container that has a folder here, and whose occupant is not known.
    pub fn introduce_if_unknown(
        &self,
        container: &ContainerName,
        occupant: impl FnOnce() -> Option<Occupant>,
    ) {
        if let Some(standing) = self.standing(container)
            && standing.lock().occupant().is_none()
            && let Some(occupant) = occupant()
        {
            standing.lock().introduce(occupant);
            self.save_occupant(container).ok();
        }
    }

    fn save_occupant(&self, container: &ContainerName) -> io::Result<()> {
        let occupant = self
            .standing(container)
            .and_then(|standing| standing.lock().occupant().cloned());
        match occupant {
            Some(occupant) => replace_file(
                &self.layout.link(container).join(OCCUPANT),
                &serde_json::to_vec(&occupant)?,
                0o600,
            ),
            None => Ok(()),
        }
    }

    fn saved_occupant(&self, container: &ContainerName) -> Option<Occupant> {
        serde_json::from_slice(&fs::read(self.layout.link(container).join(OCCUPANT)).ok()?).ok()
    }

    pub fn presence(&self, container: &ContainerName) -> watch::Receiver<Presence> {
        self.with_entry(container, |entry| {
            entry.standing.lock().presence.subscribe()
        })
    }

    /// Waits until the container's supervisor is connected. `None` if the container is cleared away first.
    pub async fn connected(&self, container: &ContainerName) -> Option<Link> {
        let mut presence = self.presence(container);
        loop {
            if let Presence::Connected(link) = &*presence.borrow_and_update() {
                return Some(link.clone());
            }
            presence.changed().await.ok()?;
        }
    }

    /// Waits until the container's supervisor is not connected.
    pub async fn gone(&self, container: &ContainerName) {
        let presence = self
            .standing(container)
            .map(|standing| standing.lock().presence.subscribe());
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
        self.standing(container)?.lock().link()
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
        self.save_occupant(container)?;
        Ok(self.presence(container))
    }

    /// Takes back the ticket of a container whose start has failed, so that it exits if it starts after all.
    pub fn turn_away(&self, container: &ContainerName) {
        if self.link(container).is_none() {
            fs::remove_file(self.layout.link(container).join(TICKET)).ok();
        }
    }

    fn listen(&self, container: &ContainerName) -> io::Result<()> {
        self.with_entry(container, |entry| {
            entry.end_session();
            let way = self.way(container)?;
            #[cfg(feature = "kubernetes")]
            if let Way::Dialer(dialer) = &way {
                entry.address = Some(dialer.address);
            }
            let voice = Voice {
                standing: entry.standing.clone(),
                session: entry.standing.lock().session,
            };
            let session = Session {
                container: container.clone(),
                way,
                voice,
            };
            entry.session = Some(tokio::spawn(session.serve()).abort_handle());
            Ok(())
        })
    }

    fn way(&self, container: &ContainerName) -> io::Result<Way> {
        #[cfg(feature = "kubernetes")]
        if let Some(address) = self.saved_address(container) {
            return Ok(Way::Dialer(self.dialer(container, address)));
        }
        Listener::open(self.layout.link(container), self.key(container)).map(Way::Listener)
    }

    /// Clears away what was kept for a container that no longer exists.
    pub fn close(&self, container: &ContainerName) -> io::Result<()> {
        if let Some(mut entry) = self.entries.lock().remove(container) {
            entry.end_session();
        }
        unless_missing(fs::remove_dir_all(self.layout.link(container)))
    }
}

/// What a container's processes use. The answer also shows that the supervisor has obeyed all that came before.
pub async fn usage(link: &Link, timeout: Duration) -> Option<Usage> {
    match ask(link, Purpose::Usage, timeout).await? {
        Finish::Usage(usage) => Some(usage),
        _ => None,
    }
}

/// Asks a supervisor a question that has one answer.
pub async fn ask(link: &Link, question: Purpose, timeout: Duration) -> Option<Finish> {
    match tokio::time::timeout(timeout, link.open(question).recv())
        .await
        .ok()??
    {
        Message::Finish(answer) => Some(answer),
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
