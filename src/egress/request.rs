//! Passes one HTTP request on, and its answer back.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use berth_supervisor::protocol::ADDRESS_SUFFIX;
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, Method, Request, StatusCode, Version,
    body::Incoming,
    header::{self, HeaderValue},
    http::request::Parts,
};

use super::{
    container::{Connection, Container, Policy},
    credentials::Credentials,
    dial::{self, Failure, Route},
    guard::Target,
    rules, websocket,
};

/// How long a connection may sit between requests.
pub const IDLE: Duration = Duration::from_secs(120);
/// How often an open connection is held against the conversation's settings.
pub const RECHECK: Duration = Duration::from_secs(1);

const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }

    /// The target as a `Host` header has it.
    fn authority(self, target: &Target) -> String {
        let whole = target.to_string();
        whole
            .strip_suffix(&format!(":{}", self.default_port()))
            .unwrap_or(&whole)
            .to_owned()
    }
}

/// Records a failure, and gives the answer that explains it.
pub fn failed(container: &Container, target: &Target, failure: &Failure) -> Response {
    container.report(target, failure);
    match failure {
        Failure::Refused { .. } => (
            StatusCode::FORBIDDEN,
            format!("berth: refused to connect to {target}: {failure}\n"),
        ),
        Failure::Unreachable(_) => (
            StatusCode::BAD_GATEWAY,
            format!("berth: cannot reach {target}: {failure}\n"),
        ),
    }
    .into_response()
}

/// A server that hosts many sites goes by `Host`, so another one there could lead a secret to a stranger's site.
pub async fn forward_from_tunnel(
    connection: &Arc<Connection>,
    scheme: Scheme,
    target: &Target,
    request: Request<Incoming>,
) -> Response {
    let in_headers = request
        .headers()
        .get_all(header::HOST)
        .iter()
        .map(|host| host.to_str().unwrap_or_default());
    let mut hosts = in_headers.chain(request.uri().authority().map(|it| it.as_str()));
    let is_target = |host: &str| {
        Target::parse(
            &host.replace(ADDRESS_SUFFIX, ""),
            Some(scheme.default_port()),
        )
        .as_ref()
            == Some(target)
    };
    if request.method() == Method::CONNECT || !hosts.all(is_target) {
        let failure = Failure::refused(
            "the request names another host than the one that it has connected to",
        );
        return failed(&connection.container, target, &failure);
    }
    drop(hosts);
    forward(connection, scheme, target, request).await
}

pub async fn forward(
    connection: &Arc<Connection>,
    scheme: Scheme,
    target: &Target,
    request: Request<Incoming>,
) -> Response {
    let answer = try_to_forward(connection, scheme, target, request).await;
    answer.unwrap_or_else(|failure| failed(&connection.container, target, &failure))
}

async fn try_to_forward(
    connection: &Arc<Connection>,
    scheme: Scheme,
    target: &Target,
    mut request: Request<Incoming>,
) -> Result<Response, Failure> {
    let container = &connection.container;
    let policy = container.policy()?;
    // One HTTP/2 connection carries many requests, and each may need a connection of its own from here on.
    let share = match request.version() {
        Version::HTTP_2 => Some(
            container
                .take_share()
                .ok_or_else(|| Failure::refused("it has too many requests open"))?,
        ),
        _ => None,
    };
    let near = hyper::upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    let is_inspected = policy.inspects(target);
    let upgrade = prepare_headers(&mut head, is_inspected);
    let mut path = head
        .uri
        .path_and_query()
        .map_or("/", |it| it.as_str())
        .to_owned();
    if policy.has_rules_for(target) {
        let judged = rules::judge(&policy.network.rules, target, &mut head, &path);
        if judged.is_err() {
            // No rule would help with a host that is refused in any case.
            container.route(target, "https", &policy.network).await?;
        }
        path = judged?;
    }
    let credentials = Credentials::insert(
        container,
        &policy,
        scheme,
        target,
        &mut head.headers,
        &mut path,
    )
    .await?;

    let request = Request::from_parts(head, Body::new(body));
    let mut answer = send(container, &policy, scheme, target, &path, request).await?;
    if upgrade && answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        let far = hyper::upgrade::on(&mut answer);
        let mut answer = answer.map(|_| Body::empty());
        credentials.mask.hide_in_head(&mut answer);
        let (container, target) = (container.clone(), target.clone());
        connection.clone().spawn(websocket::relay(
            near,
            far,
            container,
            target,
            policy,
            credentials,
        ));
        return Ok(answer);
    }
    let mut answer = credentials.mask.hide_in_answer(answer)?;
    drop_hop_by_hop(answer.headers_mut());
    Ok(answer.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held_until_the_end = &share;
            error
        }))
    }))
}

/// Says whether the request asks for an upgrade that is passed on. Of those, the proxy can follow only WebSocket.
fn prepare_headers(head: &mut Parts, is_inspected: bool) -> bool {
    let headers = &mut head.headers;
    let upgrade = headers.get(header::UPGRADE).cloned();
    let upgrade =
        upgrade.filter(|it| !is_inspected || it.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let wants_trailers = headers.get(header::TE).is_some_and(|it| it == "trailers");
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    drop_hop_by_hop(headers);
    headers.remove(header::HOST);
    if wants_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if is_chunked {
        headers.insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        );
    }
    if let Some(protocol) = &upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol.clone());
    }
    // HTTP/2 splits cookies into many headers, and HTTP/1 allows only one.
    let cookies: Vec<&[u8]> = headers
        .get_all(header::COOKIE)
        .iter()
        .map(HeaderValue::as_bytes)
        .collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
    head.version = Version::HTTP_11;
    upgrade.is_some()
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let lists = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|list| list.to_str().ok());
    let named: Vec<String> = lists
        .flat_map(|list| list.split(','))
        .map(|name| name.trim().to_owned())
        .collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// The server hears of the host that was checked, whatever the request's own header said.
async fn send(
    container: &Container,
    policy: &Policy,
    scheme: Scheme,
    target: &Target,
    path: &str,
    mut request: Request<Body>,
) -> Result<hyper::Response<Incoming>, Failure> {
    let authority = scheme.authority(target);
    if scheme == Scheme::Https {
        *request.uri_mut() = format!("https://{authority}{path}")
            .parse()
            .map_err(Failure::unreachable)?;
        return container
            .upstream(&policy.network)
            .await?
            .send(request)
            .await;
    }
    let route = container.route(target, "http", &policy.network).await?;
    request.headers_mut().insert(
        header::HOST,
        authority.parse().map_err(Failure::unreachable)?,
    );
    let (socket, uri) = match &route {
        // Few proxies pass an upgrade on, but through a tunnel.
        Route::HostProxy {
            onward,
            credentials,
            ..
        } if !request.headers().contains_key(header::UPGRADE) => {
            let credentials = credentials
                .clone()
                .map(|it| (header::PROXY_AUTHORIZATION, it));
            request.headers_mut().extend(credentials);
            (route.first_hop().await?, format!("http://{onward}{path}"))
        }
        _ => (route.open().await?.socket, path.to_owned()),
    };
    *request.uri_mut() = uri.parse().map_err(Failure::unreachable)?;
    dial::send(socket, request).await
}
