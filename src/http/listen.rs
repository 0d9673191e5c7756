//! The two ways in: the Unix socket for the daemon account, and TLS for holders of a token.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc};

use anyhow::{Context, Result};
use axum::Router;
use berth_host::files::unless_missing;
use berth_specs::Principal;
use hyper::{Request, body::Incoming, server::conn::http1};
use tokio::net::UnixListener;

use super::{
    Api,
    caller::Caller,
    connection::{pause_after, serve, serve_tcp},
    routes,
    tls::{self, Listen},
};

/// Binds the sockets, and returns what serves them.
pub async fn bind(api: Api, listen: Option<Listen>) -> Result<impl Future<Output = ()>> {
    let api = Arc::new(api);
    let router = api
        .listening
        .router
        .get_or_init(routes::router)
        .clone()
        .with_state(api.clone());
    let remote = match listen {
        Some(listen) => Some(tls::bind(&api, listen).await?),
        None => None,
    };
    let path = api.layout.socket();
    unless_missing(fs::remove_file(&path))?;
    let local = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    Ok(async move {
        if let Some((listener, tls)) = remote {
            let identify = move |token: &str| {
                api.store
                    .tokens
                    .authenticate(token)
                    .map(|(principal, token)| Caller {
                        principal,
                        token: Some(token),
                    })
            };
            tokio::spawn(serve_tcp(
                listener,
                Some(tls),
                router.clone(),
                Arc::new(identify),
            ));
        }
        serve_local(local, router).await;
    })
}

async fn serve_local(listener: UnixListener, router: Router) {
    let account = rustix::process::geteuid().as_raw();
    loop {
        match listener.accept().await {
            Ok((socket, _))
                if socket.peer_cred().is_ok_and(|peer| {
                    [account, 0].contains(&peer.uid()) && !is_contained(peer.pid())
                }) =>
            {
                rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20).ok();
                let operator = |_: &Request<Incoming>| {
                    Some(Caller {
                        principal: Principal::Operator,
                        token: None,
                    })
                };
                tokio::spawn(serve(
                    socket,
                    router.clone(),
                    http1::Builder::new(),
                    operator,
                ));
            }
            Ok(_) => {}
            Err(error) => pause_after(&error).await,
        }
    }
}

/// Whether a process is one of Berth's runs in a container. It shares the daemon's account under rootless
/// Podman, so a link to this socket in a mounted folder would otherwise make it the operator.
fn is_contained(pid: Option<i32>) -> bool {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
    pid.filter(|pid| *pid > 0).is_some_and(|pid| {
        namespace(&pid.to_string()) != namespace("self")
            && berth_supervisor::supervisor::may_be_a_run(pid)
    })
}
