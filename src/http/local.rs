//! The Unix socket, on which the daemon account is the operator.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use axum::{Router, http::Request};
use berth_host::files::unless_missing;
use berth_specs::Principal;
use hyper::{body::Incoming, server::conn::http1};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    net::{UnixListener, UnixStream, unix::SocketAddr},
};

use super::{
    caller::Caller,
    connection::{pause_after, serve},
};

/// A socket that comes back if someone deletes it.
pub struct LocalListener {
    path: PathBuf,
    listener: UnixListener,
    /// Readable once something has gone from its folder. `None` if the account has no watch left.
    removals: Option<pipe::Receiver>,
}

fn listen_at(path: &Path) -> io::Result<UnixListener> {
    unless_missing(fs::remove_file(path))?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

fn watch_removals(folder: &Path) -> io::Result<pipe::Receiver> {
    let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(
        &watcher,
        folder,
        WatchFlags::DELETE | WatchFlags::MOVED_FROM,
    )?;
    pipe::Receiver::from_owned_fd_unchecked(watcher)
}

impl LocalListener {
    pub fn bind(path: PathBuf) -> Result<Self> {
        let listener =
            listen_at(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let removals = path.parent().and_then(|folder| watch_removals(folder).ok());
        Ok(Self {
            path,
            listener,
            removals,
        })
    }

    async fn accept(&mut self) -> io::Result<(UnixStream, SocketAddr)> {
        loop {
            let mut events = [0; 4096];
            let removed = async { Some(self.removals.as_mut()?.read(&mut events).await) };
            tokio::select! {
                accepted = self.listener.accept() => return accepted,
                Some(removal) = removed => removal?,
            };
            if !self.path.exists() {
                tracing::warn!("{} was deleted; listening there again", self.path.display());
                self.listener = listen_at(&self.path)?;
            }
        }
    }
}

pub async fn serve_local(mut listener: LocalListener, router: Router) {
    let account = rustix::process::geteuid().as_raw();
    loop {
        match listener.accept().await {
            Ok((socket, _))
                if socket.peer_cred().is_ok_and(|peer| {
                    [account, 0].contains(&peer.uid()) && !is_contained(peer.pid())
                }) =>
            {
                rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20).ok();
                let operator = |_: &mut Request<Incoming>| {
                    Some(Caller {
                        principal: Principal::Operator,
                        token: None,
                        expires_at: None,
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
