//! The HTTP and CONNECT proxy that containers reach through their supervisor.

mod dial;
pub mod guard;
mod resolver;

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use berth_controllers::ContainerName;
use berth_specs::{Catalog, Event, Key, Kind, Name, Network, NetworkMode, Severity};
use berth_supervisor::protocol::{MAX_CHUNK, MAX_TUNNELS, Stream, Tunnel};
use futures_util::FutureExt;
use hyper::{
    HeaderMap, Method, Request, StatusCode, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::{
    client::proxy::matcher::Matcher,
    rt::{TokioIo, TokioTimer},
};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};

use self::{
    dial::{Dialled, Failure, dial, still_permits},
    guard::Target,
};
use crate::shares::{Holder, Pool};
use crate::{links::Occupant, state::Store};

/// At most this many of a container's refusals become events in a minute, each for another target.
const EVENTS_A_MINUTE: usize = 10;
/// How long a connection may sit between requests.
const IDLE: Duration = Duration::from_secs(120);
/// How long a connection waits to be told whose container it comes from.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(10);
/// How often an open tunnel is held against the conversation's settings.
const RECHECK: Duration = Duration::from_secs(1);
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

pub struct Proxy {
    store: Arc<Store>,
    upstream: Arc<Matcher>,
    connections: Arc<Pool>,
    clients: Mutex<HashMap<ContainerName, watch::Sender<Option<Arc<ProxyClient>>>>>,
}

/// One container.
struct ProxyClient {
    store: Arc<Store>,
    upstream: Arc<Matcher>,
    occupant: Occupant,
    /// As last declared, which still holds while a deleted conversation drains.
    network: Mutex<Option<Network>>,
    connections: Arc<Pool>,
    holder: Holder,
    reported: Mutex<Vec<(Target, Instant)>>,
}

impl Proxy {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            upstream: Arc::new(Matcher::from_env()),
            clients: Mutex::default(),
            // Each takes a descriptor, and half of those are left to the rest of the daemon.
            connections: Pool::new(
                getrlimit(Resource::Nofile)
                    .current
                    .map_or(usize::MAX / 8, |most| most as usize / 2),
                2 * MAX_TUNNELS,
            ),
        }
    }

    /// Says whose a container is. Its connections wait for this.
    pub fn welcome(&self, container: &ContainerName, occupant: Occupant) {
        let client = ProxyClient {
            store: self.store.clone(),
            upstream: self.upstream.clone(),
            holder: Holder::new(&occupant.identity.platform, &occupant.conversation),
            occupant,
            network: Mutex::default(),
            connections: self.connections.clone(),
            reported: Mutex::default(),
        };
        client.network();
        let mut clients = self.clients.lock();
        clients
            .entry(container.clone())
            .or_default()
            .send_replace(Some(Arc::new(client)));
    }

    pub fn forget(&self, container: &ContainerName) {
        self.clients.lock().remove(container);
    }

    /// Serves one connection that a run has made to its proxy port.
    pub fn serve(&self, container: &ContainerName, stream: Stream) {
        let mut client = self
            .clients
            .lock()
            .entry(container.clone())
            .or_default()
            .subscribe();
        tokio::spawn(async move {
            let welcomed = async { client.wait_for(Option::is_some).await.ok()?.clone() };
            let client = tokio::time::timeout(WELCOME_TIMEOUT, welcomed)
                .await
                .ok()??;
            let closed = stream.closed();
            let served = client.serve(stream);
            tokio::select! {
                _ = served => None::<()>,
                () = after_a_moment(closed) => None,
            }
        });
    }
}

impl ProxyClient {
    async fn serve(self: Arc<Self>, stream: Stream) -> Option<()> {
        let place = Arc::new(self.connections.try_take(&self.holder)?);
        let closed = stream.closed().shared();
        let service = service_fn(move |request| {
            let (client, place, closed) = (self.clone(), place.clone(), closed.clone());
            async move { Ok::<_, Infallible>(client.answer(request, place, closed).await) }
        });
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE)
            .half_close(true)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(Tunnel::new(stream)), service)
            .with_upgrades()
            .await
            .ok()
    }

    /// What the conversation is called by now.
    fn conversation(&self, catalog: &Catalog) -> Name {
        let Occupant {
            conversation,
            identity,
            ..
        } = &self.occupant;
        catalog
            .with_identity(identity)
            .unwrap_or(conversation)
            .clone()
    }

    fn network(&self) -> Option<Network> {
        let mut known = self.network.lock();
        let catalog = self.store.catalog();
        if let Some(name) = catalog.with_identity(&self.occupant.identity)
            && let Some(settings) = catalog.settings(name)
        {
            *known = Some(settings.network);
        }
        known
            .clone()
            .filter(|network| network.mode != NetworkMode::None)
    }

    /// `place` is kept for as long as a tunnel is open.
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        place: impl Send + 'static,
        closed: impl Future<Output = ()> + Send + 'static,
    ) -> Response {
        let (is_tunnel, uri) = (request.method() == Method::CONNECT, request.uri());
        let authority = uri
            .authority()
            .filter(|_| is_tunnel || uri.scheme_str() == Some("http"));
        let Some(target) =
            authority.and_then(|it| Target::parse(it.as_str(), (!is_tunnel).then_some(80)))
        else {
            return (
                StatusCode::BAD_REQUEST,
                "berth: this is a proxy; send CONNECT HOST:PORT, or a whole http:// URL\n",
            )
                .into_response();
        };
        let answered = async {
            let network = self.network().ok_or(Failure::Refused(
                "the conversation is deleted, or its network is None",
            ))?;
            let dialled = dial(
                &target,
                &network,
                &self.upstream,
                if is_tunnel { "https" } else { "http" },
                &self.holder,
            )
            .await?;
            let address = dialled.address;
            let answered = if is_tunnel {
                let withdrawn = self
                    .clone()
                    .withdrawn(target.clone(), address, network, place);
                let until = async {
                    tokio::select! { () = withdrawn => {} () = after_a_moment(closed) => {} }
                };
                tunnel(request, dialled, until).await
            } else {
                forward(request, dialled).await
            };
            answered.map_err(|error| Failure::Unreachable(io::Error::other(error)))
        };
        match answered.await {
            Ok(response) => response,
            Err(Failure::Unreachable(error)) => (
                StatusCode::BAD_GATEWAY,
                format!("berth: cannot reach {target}: {error}\n"),
            )
                .into_response(),
            Err(Failure::Refused(why)) => {
                let message = format!("refused to connect to {target}: {why}");
                self.report(target, &message);
                (StatusCode::FORBIDDEN, format!("berth: {message}\n")).into_response()
            }
        }
    }

    /// Waits until the settings no longer allow a tunnel. It ends there, and gives up its place.
    async fn withdrawn(
        self: Arc<Self>,
        target: Target,
        address: Option<IpAddr>,
        then: Network,
        _place: impl Send,
    ) {
        while self
            .network()
            .is_some_and(|now| now == then || still_permits(&now, &target, address))
        {
            tokio::time::sleep(RECHECK).await;
        }
    }

    /// A run that tries without end must not push everything else out of the events.
    fn report(&self, target: Target, message: &str) {
        let mut reported = self.reported.lock();
        reported.retain(|(_, time)| time.elapsed() < Duration::from_secs(60));
        if reported.len() < EVENTS_A_MINUTE
            && reported.iter().all(|(earlier, _)| *earlier != target)
        {
            reported.push((target, Instant::now()));
            self.store.history.record(Event::new(
                Severity::Warning,
                &Key::new(
                    Kind::Conversation,
                    &self.conversation(&self.store.catalog()),
                ),
                "NetworkRefused",
                message,
            ));
        }
    }
}

/// The client has gone, but its last bytes may still be on their way to the server.
async fn after_a_moment(closed: impl Future<Output = ()>) {
    closed.await;
    tokio::time::sleep(Duration::from_secs(1)).await;
}

async fn send(
    socket: tokio::net::TcpStream,
    request: Request<Body>,
) -> hyper::Result<hyper::Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(socket))
        .await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}

async fn tunnel(
    request: Request<Incoming>,
    Dialled {
        socket, upstream, ..
    }: Dialled,
    until: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<Response> {
    async fn join(
        request: Request<Incoming>,
        mut far: impl AsyncRead + AsyncWrite + Unpin,
        until: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let mut near = TokioIo::new(hyper::upgrade::on(request).await?);
        tokio::select! {
            copied = tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, MAX_CHUNK / 4, MAX_CHUNK / 2) => Ok(copied.map(drop)?),
            () = until => Ok(()),
        }
    }
    match upstream {
        None => drop(tokio::spawn(join(request, socket, until))),
        Some((onward, credentials)) => {
            let mut connect = Request::connect(&onward)
                .header(header::HOST, &onward)
                .body(Body::empty())?;
            connect
                .headers_mut()
                .extend(credentials.map(|credentials| (header::PROXY_AUTHORIZATION, credentials)));
            let answer = send(socket, connect).await?;
            anyhow::ensure!(
                answer.status().is_success(),
                "the host's own proxy answered {}",
                answer.status()
            );
            tokio::spawn(join(
                request,
                TokioIo::new(hyper::upgrade::on(answer).await?),
                until,
            ));
        }
    }
    Ok(Response::default())
}

async fn forward(
    request: Request<Incoming>,
    Dialled {
        socket, upstream, ..
    }: Dialled,
) -> anyhow::Result<Response> {
    let (mut head, body) = request.into_parts();
    drop_hop_by_hop(&mut head.headers);
    // The server must hear of the host that was checked, whatever the header said.
    head.headers.insert(
        header::HOST,
        head.uri.authority().map_or("", |it| it.as_str()).parse()?,
    );
    let path = head.uri.path_and_query().map_or("/", |it| it.as_str());
    head.uri = upstream
        .as_ref()
        .map_or_else(
            || path.to_owned(),
            |(onward, _)| format!("http://{onward}{path}"),
        )
        .parse()?;
    head.headers.extend(
        upstream
            .and_then(|(_, credentials)| credentials)
            .map(|it| (header::PROXY_AUTHORIZATION, it)),
    );
    let mut response = send(socket, Request::from_parts(head, Body::new(body)))
        .await?
        .map(Body::new);
    drop_hop_by_hop(response.headers_mut());
    Ok(response)
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}
