//! Serves HTTP on a connection, and tells the router who is calling.

use std::{sync::Arc, time::Duration};

use axum::{Router, http::header};
use hyper::{Request, body::Incoming, server::conn::http1, service::Service};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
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
const MAX_CONNECTIONS: usize = 4096;
/// How long a TLS client gets for its handshake, and for each request's headers.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// The most that a request's headers may take over TCP, where they are read before any token is seen.
const MAX_HEADERS: usize = 32 << 10;

/// Says whose a bearer token is.
pub type Identify = Arc<dyn Fn(&str) -> Option<Caller> + Send + Sync>;

pub async fn serve_tcp(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    identify: Identify,
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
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
        let bearer = move |request: &Request<Incoming>| {
            let (scheme, token) = request
                .headers()
                .get(header::AUTHORIZATION)?
                .to_str()
                .ok()?
                .split_once(' ')?;
            identify(token.trim()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
        };
        // The socket keeps the place, since it outlives this task if it becomes a WebSocket.
        let socket = InspectReader::new(socket, move |_: &[u8]| _ = &place);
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
    identify: impl Fn(&Request<Incoming>) -> Option<Caller>,
) {
    let router = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        identify(&request).map(|caller| request.extensions_mut().insert(caller));
        router.call(request.map(Lingering::new))
    });
    server
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades()
        .await
        .ok();
}
