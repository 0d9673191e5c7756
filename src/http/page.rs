//! Serves the web page on loopback, with the API behind it for whoever holds a link.
//!
//! A link carries its token in the fragment, and the page sends it as a header. No cookie is set, so no
//! other site, and no other port of this host, can act as the operator.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{
    Json,
    extract::Request,
    http::{HeaderMap, HeaderValue, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use berth_client::api::{Link, PageRequest};
use berth_host::hashing::{digest, secret};
use berth_specs::Principal;
use tokio::{net::TcpListener, sync::watch};

use super::{
    Api, Result, State, caller::Caller, connection::serve_tcp, error::ApiError, extract::Payload,
};

/// How long a link works.
const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!("../../web/", $name)))),+]
    };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "style.css",
    "api.js",
    "app.js",
    "charts.js",
    "detail.js",
    "dom.js",
    "fields.js",
    "format.js",
    "list.js",
    "overview.js",
    "parts.js",
    "settings.js",
    "state.js"
];

#[derive(Default)]
pub struct Page {
    address: tokio::sync::Mutex<Option<SocketAddr>>,
    /// Each link's token, hashed, with a channel that closes when the link expires.
    tokens: parking_lot::Mutex<std::collections::HashMap<String, watch::Sender<()>>>,
}

impl Page {
    /// Says how many links there were.
    pub fn sign_out_all(&self) -> usize {
        self.tokens.lock().drain().count()
    }
}

/// Makes a link, and starts listening if this is the first.
pub async fn link(
    api: State,
    Payload(PageRequest { port }): Payload<PageRequest>,
) -> Result<Json<Link>> {
    let mut listening = api.listening.page.address.lock().await;
    let address = match *listening {
        Some(address) if [0, address.port()].contains(&port) => address,
        Some(address) => {
            return Err(ApiError::conflict(format!(
                "the page is already served on port {}",
                address.port()
            )));
        }
        None => {
            let failed =
                |error| ApiError::conflict(format!("cannot listen on port {port}: {error}"));
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
                .await
                .map_err(failed)?;
            let address = listener.local_addr().map_err(failed)?;
            serve(listener, api.0.clone());
            *listening.insert(address)
        }
    };
    let (token, api) = (secret(), api.0.clone());
    let hash = digest(&[&token]);
    api.listening
        .page
        .tokens
        .lock()
        .insert(hash.clone(), watch::Sender::new(()));
    tokio::spawn(async move {
        tokio::time::sleep(LIFETIME).await;
        api.listening.page.tokens.lock().remove(&hash)
    });
    Ok(Json(Link {
        url: format!("http://{address}/#token={token}"),
    }))
}

fn serve(listener: TcpListener, api: Arc<Api>) {
    let mut router = api.listening.router.get().cloned().unwrap_or_default();
    for &(name, text) in FILES {
        let kind = match name.rsplit_once('.') {
            Some((_, "html")) => "text/html; charset=utf-8",
            Some((_, "css")) => "text/css; charset=utf-8",
            _ => "text/javascript; charset=utf-8",
        };
        let path = format!("/{}", name.trim_start_matches("index.html"));
        router = router.route(
            &path,
            get(async move || ([(header::CONTENT_TYPE, kind)], text)),
        );
    }
    let router = router
        .layer(middleware::from_fn(same_origin_only))
        .with_state(api.clone());
    let identify = move |token: &str| {
        let token = api
            .listening
            .page
            .tokens
            .lock()
            .get(&digest(&[token]))?
            .subscribe();
        Some(Caller {
            principal: Principal::Operator,
            token: Some(token),
            expires_at: None,
        })
    };
    tokio::spawn(serve_tcp(listener, None, router, Arc::new(identify)));
}

/// Any port will do, so that an SSH tunnel works. Any other name could be one that an attacker points here.
fn is_same_origin(headers: &HeaderMap) -> bool {
    let host = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok())
        .unwrap_or_default();
    let is_loopback = matches!(
        host.rsplit_once(':').map_or(host, |(name, _)| name),
        "127.0.0.1" | "localhost" | "[::1]"
    );
    is_loopback
        && headers
            .get(header::ORIGIN)
            .is_none_or(|origin| *origin == format!("http://{host}"))
}

async fn same_origin_only(request: Request, next: Next) -> Response {
    if !is_same_origin(request.headers()) {
        return ApiError::forbidden("requests from other origins are refused").into_response();
    }
    let mut response = next.run(request).await;
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
