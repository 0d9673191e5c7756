//! Connects to a target: to the very address that was checked, directly or through the host's own proxy.

use std::{io, net::IpAddr, time::Duration};

use axum::body::Body;
use berth_specs::Network;
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use hyper::{Request, Response, body::Incoming, header, header::HeaderValue};
use hyper_util::{client::proxy::matcher::Matcher, rt::TokioIo};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{
    guard::{self, Permitted, Target},
    resolver::resolve,
};
use crate::shares::Holder;

const TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address is tried alone before the next joins in.
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{reason}")]
    Refused {
        reason: String,
        /// What to add under `network` to allow it.
        remedy: Option<String>,
    },
    #[error("{0}")]
    Unreachable(#[from] io::Error),
}

impl Failure {
    pub fn refused(reason: impl ToString) -> Self {
        Self::Refused {
            reason: reason.to_string(),
            remedy: None,
        }
    }

    pub fn unreachable(error: impl Into<anyhow::Error>) -> Self {
        Self::Unreachable(io::Error::other(format!("{:#}", error.into())))
    }
}

/// A way to a target that the guard has passed.
pub enum Route {
    Direct(Vec<Permitted>),
    HostProxy {
        /// The proxy's own `HOST:PORT`.
        proxy: String,
        credentials: Option<HeaderValue>,
        /// What to ask it for: a name that `allow` has, or else the address that was checked.
        onward: String,
        address: Option<IpAddr>,
    },
}

fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?
        .iter()
        .map(|interface| interface.ip())
        .collect())
}

/// Whether a connection to `address`, or with `None` by name through the host's proxy, would still be made.
pub fn still_permits(network: &Network, target: &Target, address: Option<IpAddr>) -> bool {
    address.map_or(target.is_named_in(network), |address| {
        own_addresses().is_ok_and(|own| guard::check(target, &[address], network, &own).is_ok())
    })
}

fn check(
    target: &Target,
    resolved: &[IpAddr],
    network: &Network,
) -> Result<Vec<Permitted>, Failure> {
    guard::check(target, resolved, network, &own_addresses()?).map_err(|reason| {
        let remedy = match resolved.first() {
            Some(ip) if !guard::is_public(*ip) || target.is_allowed(network) => {
                format!(
                    "allowPrivate: [\"{}\"]",
                    std::net::SocketAddr::new(ip.to_canonical(), target.port)
                )
            }
            _ if target.literal().is_none() && [22, 80, 443].contains(&target.port) => {
                format!("allow: [{}]", target.host)
            }
            _ => format!("allow: [\"{target}\"]"),
        };
        Failure::Refused {
            reason: reason.into(),
            remedy: Some(remedy),
        }
    })
}

impl Route {
    pub async fn find(
        target: &Target,
        scheme: &str,
        network: &Network,
        host_proxy: &Matcher,
        holder: &Holder,
    ) -> Result<Self, Failure> {
        let uri = format!("{scheme}://{target}").parse().ok();
        let proxy = uri.and_then(|uri| host_proxy.intercept(&uri));
        let resolved = match target.literal() {
            Some(ip) => Ok(vec![ip]),
            None if target.is_allowed(network) => in_time(resolve(&target.host, holder)).await,
            None => Ok(Vec::new()),
        };
        let Some(proxy) = proxy else {
            return check(target, &resolved?, network).map(Self::Direct);
        };
        let is_named = target.is_named_in(network);
        let (mut onward, mut address) = (target.to_string(), None);
        // Behind some proxies no outside name resolves. Only a name that the operator gave is then passed on.
        if resolved.is_ok() || !is_named {
            let mut permitted = check(target, &resolved?, network)?;
            if permitted[0].is_private() {
                return Ok(Self::Direct(permitted));
            }
            if !is_named {
                permitted.sort_by_key(|it| it.address().is_ipv6());
                onward = permitted[0].address().to_string();
                address = Some(permitted[0].address().ip());
            }
        }
        let uri = proxy.uri();
        if uri.scheme_str() != Some("http") {
            return Err(io::Error::other("the host's own proxy is not an http:// one").into());
        }
        Ok(Self::HostProxy {
            proxy: format!(
                "{}:{}",
                uri.host().unwrap_or_default(),
                uri.port_u16().unwrap_or(80)
            ),
            credentials: proxy.basic_auth().cloned(),
            onward,
            address,
        })
    }

    /// Connects to the target, or to the host's proxy.
    pub async fn first_hop(&self) -> io::Result<TcpStream> {
        let socket = match self {
            Self::Direct(permitted) => in_time(first_to_answer(permitted)).await?,
            Self::HostProxy { proxy, .. } => in_time(TcpStream::connect(proxy)).await?,
        };
        socket.set_nodelay(true)?;
        Ok(socket)
    }

    /// Connects all the way to the target.
    pub async fn open(&self) -> Result<Opened, Failure> {
        let socket = self.first_hop().await?;
        let Self::HostProxy {
            credentials,
            onward,
            address,
            ..
        } = self
        else {
            return Ok(Opened {
                address: Some(socket.peer_addr()?.ip()),
                socket,
                early: Bytes::new(),
            });
        };
        let mut connect = Request::connect(onward).header(header::HOST, onward);
        if let Some(credentials) = credentials {
            connect = connect.header(header::PROXY_AUTHORIZATION, credentials);
        }
        let answer = send(
            socket,
            connect.body(Body::empty()).map_err(Failure::unreachable)?,
        )
        .await?;
        if !answer.status().is_success() {
            return Err(io::Error::other(format!(
                "the host's own proxy answered {}",
                answer.status()
            ))
            .into());
        }
        let tunnel = hyper::upgrade::on(answer)
            .await
            .map_err(Failure::unreachable)?;
        let tunnel = tunnel
            .downcast::<TokioIo<TcpStream>>()
            .map_err(|_| io::Error::other("the tunnel is no socket"))?;
        Ok(Opened {
            socket: tunnel.io.into_inner(),
            early: tunnel.read_buf,
            address: *address,
        })
    }
}

pub struct Opened {
    pub socket: TcpStream,
    /// What the target has said already.
    pub early: Bytes,
    /// The address that was checked, unless the name was passed on.
    pub address: Option<IpAddr>,
}

/// Sends one HTTP/1 request.
pub async fn send(
    socket: TcpStream,
    request: Request<Body>,
) -> Result<Response<Incoming>, Failure> {
    let mut client = hyper::client::conn::http1::Builder::new();
    let handshake = client
        .preserve_header_case(true)
        .handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(Failure::unreachable)?;
    tokio::spawn(connection.with_upgrades());
    sender
        .send_request(request)
        .await
        .map_err(Failure::unreachable)
}

async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, work).await?
}

async fn first_to_answer(permitted: &[Permitted]) -> io::Result<TcpStream> {
    let (mut waiting, mut trying) = (permitted.iter().peekable(), FuturesUnordered::new());
    loop {
        trying.extend(waiting.next().map(|it| TcpStream::connect(it.address())));
        let is_last = waiting.peek().is_none();
        tokio::select! {
            Some(tried) = trying.next() => if tried.is_ok() || (is_last && trying.is_empty()) {
                return tried;
            },
            () = sleep(HEAD_START), if !is_last => {}
        }
    }
}
