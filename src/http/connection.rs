//! Serves HTTP on a connection, and tells the router who is calling.

use std::{collections::HashMap, sync::OnceLock};
use std::{sync::Arc, time::Duration};

use axum::{Router, http::header};
use berth_specs::Principal;
use hyper::{Request, body::Incoming, server::conn::http1, service::Service};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;

use super::{caller::Caller, linger::Lingering};

/// How many TLS connections may be open. The Unix socket is not counted, so the operator always gets in.
const MAX_CONNECTIONS: usize = 8192;
/// How many of them one caller may have.
const MAX_FOR_EACH: usize = 6144;
/// How long a TLS client gets for its handshake, and for each request's headers.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// The most that a request's headers may take over TCP, where they are read before any token is seen.
const MAX_HEADERS: usize = 32 << 10;

/// Says whose a bearer token is.
pub type Identify = Arc<dyn Fn(&str) -> Option<Caller> + Send + Sync>;

/// Marks a request on a connection that its caller may not keep.
#[derive(Clone)]
pub struct PastItsShare;

/// What is left of each caller's share of connections.
#[derive(Default)]
struct Shares(Mutex<HashMap<Principal, Arc<Semaphore>>>);

impl Shares {
    fn take(&self, caller: &Principal) -> Option<OwnedSemaphorePermit> {
        let mut all = self.0.lock();
        let share = all
            .entry(caller.clone())
            .or_insert_with(|| Arc::new(Semaphore::new(MAX_FOR_EACH)));
        share.clone().try_acquire_owned().ok()
    }
}

pub async fn serve_tcp(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    identify: Identify,
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let shares = Arc::new(Shares::default());
    loop {
        let (socket, place) = match (listener.accept().await, room.clone().try_acquire_owned()) {
            (Ok((socket, _)), Ok(place)) => (socket, place),
            (Ok(_), Err(_)) => continue,
            (Err(error), _) => {
                pause_after(&error).await;
                continue;
            }
        };
        socket.set_nodelay(true).ok();
        // A client that has vanished must not keep its runs, and their slots, for ever.
        rustix::net::sockopt::set_socket_keepalive(&socket, true).ok();
        rustix::net::sockopt::set_tcp_keepidle(&socket, CLIENT_TIMEOUT).ok();
        rustix::net::sockopt::set_tcp_keepintvl(&socket, CLIENT_TIMEOUT / 3).ok();
        let (tls, identify, router) = (tls.clone(), identify.clone(), router.clone());
        let (shares, share) = (shares.clone(), Arc::new(OnceLock::new()));
        let places = (place, share.clone());
        let bearer = move |request: &mut Request<Incoming>| {
            let (scheme, token) = request
                .headers()
                .get(header::AUTHORIZATION)?
                .to_str()
                .ok()?
                .split_once(' ')?;
            let caller =
                identify(token.trim()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))?;
            if share
                .get_or_init(|| shares.take(&caller.principal))
                .is_none()
            {
                request.extensions_mut().insert(PastItsShare);
            }
            Some(caller)
        };
        // The socket keeps the place, since it outlives this task if it becomes a WebSocket.
        let socket = InspectReader::new(socket, move |_: &[u8]| _ = &places);
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .max_buf_size(MAX_HEADERS);
        tokio::spawn(async move {
            let Some(tls) = tls else {
                return serve(socket, router, server, bearer).await;
            };
            if let Ok(Ok(socket)) = timeout(CLIENT_TIMEOUT, tls.accept(socket)).await {
                serve(socket, router, server, bearer).await;
            }
        });
    }
}

/// Out of descriptors, most likely. Trying again at once would only spin.
pub async fn pause_after(error: &std::io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    sleep(Duration::from_secs(1)).await;
}

pub async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    server: http1::Builder,
    identify: impl Fn(&mut Request<Incoming>) -> Option<Caller>,
) {
    let router = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        if let Some(caller) = identify(&mut request) {
            request.extensions_mut().insert(caller);
        }
        router.call(request.map(Lingering::new))
    });
    server
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades()
        .await
        .ok();
}
