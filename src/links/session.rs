//! Meets one container's supervisor, and meets it again whenever the connection breaks.

use std::{io, sync::Arc, time::Duration};

use berth_controllers::ContainerName;
use berth_engines::Presence;
use berth_supervisor::protocol::{Connection, Control, Purpose, Request};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{
    listener::Listener,
    news::{News, Standing},
    verify,
};

/// How long a caller who has shown the key gets to say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// How the daemon and a supervisor meet.
pub enum Way {
    Listener(Listener),
    #[cfg(feature = "kubernetes")]
    Dialer(berth_engines::Dialer),
}

pub struct Session {
    pub container: ContainerName,
    pub way: Way,
    pub voice: Voice,
}

/// A session's right to change its supervisor's standing, which lasts until another session takes over.
pub struct Voice {
    pub standing: Arc<Mutex<Standing>>,
    pub session: u64,
}

impl Voice {
    fn with(&self, change: impl FnOnce(&Standing)) {
        let standing = self.standing.lock();
        if standing.session == self.session {
            change(&standing);
        }
    }

    fn show(&self, presence: Presence) {
        self.with(|standing| drop(standing.presence.send_replace(presence)));
    }

    fn tell(&self, news: News) {
        self.with(|standing| standing.tell(news));
    }
}

impl Session {
    pub async fn serve(mut self) {
        loop {
            let served = match self.meet().await {
                Ok(connection) => self.converse(connection).await,
                Err(error) => {
                    sleep(Duration::from_secs(1)).await;
                    Err(error)
                }
            };
            if let Err(error) = served
                && !is_hang_up(&error)
            {
                tracing::warn!(container = %self.container, "lost the supervisor: {error}");
            }
            self.voice.with(Standing::disconnect);
        }
    }

    async fn meet(&mut self) -> io::Result<Connection> {
        match &mut self.way {
            Way::Listener(listener) => listener.admit().await.map(Into::into),
            #[cfg(feature = "kubernetes")]
            Way::Dialer(dialer) => {
                // It counts as silent meanwhile, which gives its policy until the grace ends to take hold.
                let exposed = || {
                    self.voice.show(Presence::Exposed);
                    Ok(())
                };
                dialer.call(exposed).await.map(Connection::over)
            }
        }
    }

    async fn converse(&self, connection: Connection) -> io::Result<()> {
        let (link, mut incoming) = connection.speak(false);
        let Some(Request::Control(Control::Hello(hello))) =
            timeout(HELLO_TIMEOUT, incoming.next()).await??
        else {
            return Err(io::Error::other("it did not say hello"));
        };
        let is_pod = match &self.way {
            Way::Listener(listener) => {
                listener.withdraw_ticket()?;
                false
            }
            #[cfg(feature = "kubernetes")]
            Way::Dialer(_) => true,
        };
        if let Err(refusal) = verify::container(&hello, is_pod) {
            link.send(Control::Shutdown);
            self.voice.show(Presence::Rejected(refusal));
            while incoming.next().await?.is_some() {}
            return Ok(());
        }
        self.voice.with(|standing| standing.connect(link, hello));
        while let Some(request) = incoming.next().await? {
            match request {
                Request::Control(Control::Census(census)) => self.voice.tell(News::Census(census)),
                Request::Open(Purpose::Proxy, stream) => self.voice.tell(News::Proxy(stream)),
                Request::Open(Purpose::Connect { host, port }, stream) => {
                    self.voice.tell(News::Connect(host, port, stream))
                }
                Request::Control(_) | Request::Open(..) => {}
            }
        }
        Ok(())
    }
}

/// A supervisor that exits with something unread resets the connection, and none says goodbye in TLS. Neither is
/// a fault.
fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof
    )
}
