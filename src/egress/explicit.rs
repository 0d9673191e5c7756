//! The HTTP proxy that the proxy variables name.

use std::{convert::Infallible, sync::Arc};

use axum::response::{IntoResponse, Response};
use berth_specs::printable;
use berth_supervisor::protocol::{PROXY_PORT, Tunnel};
use hyper::{
    Method, Request, StatusCode, body::Incoming, server::conn::http1, service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::{
    container::{Connection, Container},
    guard::Target,
    request::{self, IDLE, Scheme},
    tunnel,
};

pub async fn serve(connection: Arc<Connection>, near: Tunnel) {
    let service = service_fn(move |request| {
        let connection = connection.clone();
        async move { Ok::<_, Infallible>(answer(connection, request).await) }
    });
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .half_close(true);
    server.preserve_header_case(true).auto_date_header(false);
    server
        .serve_connection(TokioIo::new(near), service)
        .with_upgrades()
        .await
        .ok();
}

async fn answer(connection: Arc<Connection>, request: Request<Incoming>) -> Response {
    let uri = request.uri();
    let is_for_us = uri
        .authority()
        .is_none_or(|it| *it == *format!("127.0.0.1:{PROXY_PORT}"));
    if is_for_us && uri.path() == "/refused" {
        return refusals(&connection.container).into_response();
    }
    let scheme = match uri.scheme_str() {
        Some("http" | "ws") => Some(Scheme::Http),
        Some("https" | "wss") => Some(Scheme::Https),
        _ => None,
    };
    let target = uri
        .authority()
        .and_then(|it| Target::parse(it.as_str(), scheme.map(Scheme::default_port)));
    match (target, scheme) {
        (Some(target), _) if request.method() == Method::CONNECT => {
            connect(connection, target, request).await
        }
        (Some(target), Some(scheme)) => {
            request::forward(&connection, scheme, &target, request).await
        }
        _ => {
            let usage = "berth: this is a proxy; send CONNECT HOST:PORT, or a whole URL\n";
            (StatusCode::BAD_REQUEST, usage).into_response()
        }
    }
}

async fn connect(
    connection: Arc<Connection>,
    target: Target,
    request: Request<Incoming>,
) -> Response {
    let far = match tunnel::prepare(&connection.container, &target).await {
        Ok(far) => far,
        Err(failure) => return request::failed(&connection.container, &target, &failure),
    };
    connection.clone().spawn(async move {
        if let Ok(near) = hyper::upgrade::on(request).await {
            tunnel::carry(connection, target, TokioIo::new(near), far).await;
        }
    });
    Response::default()
}

/// What `$BERTH_REFUSED` answers: why the conversation's connections have failed, the latest last.
fn refusals(container: &Container) -> String {
    let store = &container.shared.store;
    let mut all = store
        .refusals
        .list(Some(&store.kept.folder_of(&container.conversation())));
    all.sort_by_key(|it| it.last);
    all.iter()
        .map(|it| format!("{} {}: {}\n", it.last, it.target, printable(&it.reason)))
        .collect()
}
