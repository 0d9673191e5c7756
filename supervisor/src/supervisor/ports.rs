//! The loopback ports that lead out of a container.

use std::net::ToSocketAddrs;
use std::{io, net::TcpListener as StdListener, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes},
    net::{TcpListener, TcpStream, UnixStream},
    sync::{Semaphore, watch},
};
use tokio_util::io::{InspectReader, InspectWriter};

use super::{
    meter::{Meter, Tally},
    peers::Peer,
};
use crate::protocol::{Link, MAX_TUNNELS, Purpose, Tunnel};

/// How long a new connection waits for a daemon that is restarting.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(5);
const AWAY: &[u8] =
    b"HTTP/1.1 503 Berth's daemon is away\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
const BUFFER: usize = 256 << 10;
/// How often a client that has finished sending is looked for.
const PEER_PERIOD: Duration = Duration::from_millis(250);
/// After this many looks, what a client has left behind is no longer passed on to a server that does not read.
const MOST_MISSES: u32 = 40;

pub fn bind(address: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let listener = StdListener::bind(address)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// The way to the daemon's proxy, which all of a container's listeners share.
#[derive(Clone)]
pub struct ToDaemon {
    link: watch::Receiver<Option<Link>>,
    meter: Arc<Meter>,
    room: Arc<Semaphore>,
}

impl ToDaemon {
    pub fn new(link: watch::Receiver<Option<Link>>, meter: Arc<Meter>) -> Self {
        Self {
            link,
            meter,
            room: Arc::new(Semaphore::new(MAX_TUNNELS)),
        }
    }

    /// Carries each connection to the daemon, in a stream for `purpose`.
    pub async fn serve(self, listener: TcpListener, purpose: Purpose) {
        accept(listener, self.room.clone(), move |socket| {
            self.clone().pass_on(socket, purpose.clone())
        })
        .await;
    }

    async fn pass_on(mut self, mut socket: TcpStream, purpose: Purpose) {
        let connected = async { self.link.wait_for(Option::is_some).await.ok()?.clone() };
        match tokio::time::timeout(DAEMON_TIMEOUT, connected).await {
            Ok(Some(link)) => carry(socket, Tunnel::new(link.open(purpose)), &self.meter).await,
            _ if purpose == Purpose::Proxy => drop(socket.write_all(AWAY).await),
            _ => drop(socket.set_zero_linger()),
        }
    }
}

/// Carries each connection to a socket, for runs that may open none themselves.
pub async fn to_socket(listener: TcpListener, path: PathBuf) {
    accept(
        listener,
        Arc::new(Semaphore::new(MAX_TUNNELS)),
        move |socket| {
            let path = path.clone();
            async move {
                if let Ok(other) = UnixStream::connect(path).await {
                    join(socket, other).await;
                }
            }
        },
    )
    .await;
}

/// Connections past the limit wait their turn in the listener's backlog.
async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    room: Arc<Semaphore>,
    serve: impl Fn(TcpStream) -> F,
) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                let place = room.clone().acquire_owned().await;
                let served = serve(socket);
                tokio::spawn(async move { (served.await, drop(place)) });
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn join(mut socket: TcpStream, mut other: impl AsyncRead + AsyncWrite + Unpin) {
    socket.set_nodelay(true).ok();
    if copy_bidirectional_with_sizes(&mut socket, &mut other, BUFFER, BUFFER)
        .await
        .is_err()
    {
        // A reset, so that nobody takes a download that was cut for a whole one.
        socket.set_zero_linger().ok();
    }
}

/// Joins a run's connection to a tunnel, counts its bytes, and gives up once its client has gone.
async fn carry(mut socket: TcpStream, mut tunnel: Tunnel, meter: &Meter) {
    socket.set_nodelay(true).ok();
    let peer = Peer::of(&socket);
    let run = run_of(peer, meter);
    let count = |data: &[u8]| meter.count_proxy_bytes(run.as_deref(), data.len());
    let is_delivered = tunnel.delivery();
    let (has_finished, finished) = watch::channel(false);
    let (from_client, to_client) = socket.split();
    let from_client = InspectReader::new(from_client, |data: &[u8]| {
        count(data);
        has_finished.send_if_modified(|finished| {
            *finished = data.is_empty();
            *finished
        });
    });
    let mut client = tokio::io::join(from_client, InspectWriter::new(to_client, count));
    let is_whole = tokio::select! {
    copied = copy_bidirectional_with_sizes(&mut client, &mut tunnel, BUFFER, BUFFER) => copied.is_ok(),
    () = client_gone(peer, finished, is_delivered) => false,
    };
    if !is_whole {
        socket.set_zero_linger().ok();
    }
}

/// Looking a socket up takes a millisecond or more, so that is done only if it could be one of several runs'.
fn run_of(peer: Option<Peer>, meter: &Meter) -> Option<Arc<Tally>> {
    let mut runs = meter.runs();
    if runs.len() > 1 {
        let tree = peer?.tree()?;
        runs.retain(|run| run.tree == tree);
    }
    runs.pop()
}

/// Waits until the client has closed its socket, and the daemon has had its chance to take what it sent.
async fn client_gone(
    peer: Option<Peer>,
    mut finished: watch::Receiver<bool>,
    is_delivered: impl Fn() -> bool,
) {
    finished.wait_for(|finished| *finished).await.ok();
    // The kernel's table can skip a socket while others come and go, so one miss proves nothing.
    let mut misses = 0;
    while misses < 2 || (!is_delivered() && misses < MOST_MISSES) {
        tokio::time::sleep(PEER_PERIOD).await;
        misses = if peer.is_some_and(Peer::is_open) {
            0
        } else {
            misses + 1
        };
    }
}
