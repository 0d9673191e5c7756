//! A connection to one host. Its bytes pass as they are, unless the host has a secret or rules.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use berth_specs::Network;
use berth_supervisor::protocol::MAX_CHUNK;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    io::{
        AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader,
        copy_bidirectional_with_sizes,
    },
    time::{sleep, timeout},
};

use super::{
    container::{Connection, Container, Policy},
    dial::{Failure, Opened, Route, still_permits},
    guard::Target,
    request::{self, IDLE, RECHECK, Scheme},
};

/// After this much silence from the client, the server is asked whether it is the one to speak first.
const FIRST_WORD: Duration = Duration::from_millis(200);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub enum Far {
    Connected(Opened),
    /// What the client speaks decides whether this is used.
    ToInspect(Route),
}

/// Does all that can fail before the client is told to go ahead.
pub async fn prepare(container: &Container, target: &Target) -> Result<Far, Failure> {
    let policy = container.policy()?;
    let route = container.route(target, "https", &policy.network).await?;
    if policy.inspects(target) {
        return Ok(Far::ToInspect(route));
    }
    route.open().await.map(Far::Connected)
}

pub async fn carry(connection: Arc<Connection>, target: Target, near: impl Io, far: Far) {
    match far {
        Far::Connected(far) => {
            join(&connection.container, &target, near, far, Policy::inspects).await
        }
        Far::ToInspect(route) => {
            if let Err(failure) = inspect(&connection, &target, BufReader::new(near), route).await {
                connection.container.report(&target, &failure);
            }
        }
    }
}

async fn inspect(
    connection: &Arc<Connection>,
    target: &Target,
    mut near: BufReader<impl Io>,
    route: Route,
) -> Result<(), Failure> {
    let container = &connection.container;
    let mut far = None;
    if timeout(FIRST_WORD, near.fill_buf()).await.is_err() {
        let opened = route.open().await?;
        let mut byte = [0];
        if opened.early.is_empty() {
            tokio::select! {
                _ = near.fill_buf() => {}
                _ = opened.socket.peek(&mut byte) => {}
            }
        }
        far = Some(opened);
    }
    match scheme_of(near.buffer()) {
        Some(Scheme::Http) => {
            drop(far);
            serve_requests(connection, Scheme::Http, target, near).await;
        }
        Some(Scheme::Https) => {
            drop(far);
            let acceptor = container
                .shared
                .tls
                .acceptor(&container.shared.secrets, &target.host)
                .await?;
            let near = acceptor.accept(near).await.map_err(|error| {
                Failure::refused(format!("TLS with the program failed, perhaps since it does not trust Berth's authority: {error}"))
            })?;
            serve_requests(connection, Scheme::Https, target, near).await;
        }
        None if takes_only_http(&container.policy()?, target) => {
            return Err(Failure::refused(
                "it has rules, or takes a secret in clear text, and so is reached only by HTTP",
            ));
        }
        // Such as SSH to a host that has a secret for HTTPS.
        None => {
            let far = match far {
                Some(far) => far,
                None => route.open().await?,
            };
            join(container, target, near, far, takes_only_http).await;
        }
    }
    Ok(())
}

/// Anything else would get round the rules, or round the mask on answers in clear text.
fn takes_only_http(policy: &Policy, target: &Target) -> bool {
    policy.has_rules_for(target)
        || (target.is_private_in(&policy.network) && policy.inspects(target))
}

/// What a client speaks, by its first bytes: a TLS handshake, or a method in capitals.
fn scheme_of(start: &[u8]) -> Option<Scheme> {
    let mut first_word = start.iter().take_while(|byte| **byte != b' ');
    match start.first()? {
        0x16 => Some(Scheme::Https),
        _ => first_word
            .all(u8::is_ascii_uppercase)
            .then_some(Scheme::Http),
    }
}

async fn serve_requests(
    connection: &Arc<Connection>,
    scheme: Scheme,
    target: &Target,
    near: impl Io,
) {
    let (connection, target) = (connection.clone(), Arc::new(target.clone()));
    let service = service_fn(move |request| {
        let (connection, target) = (connection.clone(), target.clone());
        async move {
            Ok::<_, Infallible>(
                request::forward_from_tunnel(&connection, scheme, &target, request).await,
            )
        }
    });
    let mut server = auto::Builder::new(TokioExecutor::new());
    server
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .half_close(true);
    server
        .http1()
        .preserve_header_case(true)
        .auto_date_header(false);
    server
        .serve_connection_with_upgrades(TokioIo::new(near), service)
        .await
        .ok();
}

/// Copies both ways, until the settings no longer allow that or say that it `must_end`.
async fn join(
    container: &Container,
    target: &Target,
    mut near: impl Io,
    Opened {
        mut socket,
        early,
        address,
    }: Opened,
    must_end: fn(&Policy, &Target) -> bool,
) {
    let copy = async {
        near.write_all(&early).await?;
        copy_bidirectional_with_sizes(&mut near, &mut socket, MAX_CHUNK / 2, MAX_CHUNK).await
    };
    tokio::select! {
        _ = copy => {}
        () = withdrawn(container, target, address, must_end) => {}
    }
}

async fn withdrawn(
    container: &Container,
    target: &Target,
    address: Option<IpAddr>,
    must_end: fn(&Policy, &Target) -> bool,
) {
    let mut checked: Option<Network> = None;
    loop {
        sleep(RECHECK).await;
        let Ok(policy) = container.policy() else {
            return;
        };
        let is_permitted = checked.as_ref() == Some(&policy.network)
            || still_permits(&policy.network, target, address);
        if !is_permitted || must_end(&policy, target) {
            return;
        }
        checked = Some(policy.network);
    }
}
