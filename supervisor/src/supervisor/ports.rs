//! The loopback ports that lead out of a container.

use std::{
    io,
    net::{Ipv4Addr, TcpListener as StdListener},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes},
    net::{TcpListener, TcpStream, UnixStream},
    sync::{Semaphore, watch},
};

use crate::protocol::{Link, MAX_TUNNELS, Purpose, Tunnel};

/// How long a new connection waits for a daemon that is restarting.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(5);
const AWAY: &[u8] =
    b"HTTP/1.1 503 Berth's daemon is away\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
const BUFFER: usize = 64 << 10;

/// Binds before any run exists, so that none can take the port.
pub fn bind(port: u16) -> io::Result<TcpListener> {
    let listener = StdListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Carries each connection to the daemon's proxy.
pub async fn to_proxy(listener: TcpListener, link: watch::Receiver<Option<Link>>) {
    accept(listener, move |mut socket| {
        let mut link = link.clone();
        async move {
            let connected = async { link.wait_for(Option::is_some).await.ok()?.clone() };
            match tokio::time::timeout(DAEMON_TIMEOUT, connected).await {
                Ok(Some(link)) => join(socket, Tunnel::new(link.open(Purpose::Proxy))).await,
                _ => drop(socket.write_all(AWAY).await),
            }
        }
    })
    .await;
}

/// Carries each connection to a socket, for runs that may open none themselves.
pub async fn to_socket(listener: TcpListener, path: PathBuf) {
    accept(listener, move |socket| {
        let path = path.clone();
        async move {
            if let Ok(other) = UnixStream::connect(path).await {
                join(socket, other).await;
            }
        }
    })
    .await;
}

/// Connections past the limit wait their turn in the listener's backlog.
async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> F,
) {
    let room = Arc::new(Semaphore::new(MAX_TUNNELS));
    while let Ok(place) = room.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((socket, _)) => {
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
