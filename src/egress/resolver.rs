//! Looks names up with the host's resolver, so that one container's slow names hold up no other's.

use std::{
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, LazyLock},
    thread,
};

use tokio::sync::oneshot;

use crate::shares::{Holder, Pool};

static LOOKUPS: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::new(512, 16));

pub async fn resolve(host: &str, holder: &Holder) -> io::Result<Vec<IpAddr>> {
    let (host, share) = (host.to_owned(), LOOKUPS.take(holder).await);
    let (reply, answer) = oneshot::channel();
    // A look-up cannot be cancelled, so it gets a thread that nothing else waits for, which keeps the share.
    thread::Builder::new().spawn(move || {
        let found = (host, 0).to_socket_addrs();
        reply
            .send(found.map(|all| all.map(|it| it.ip()).collect()))
            .ok();
        drop(share);
    })?;
    answer.await.map_err(io::Error::other)?
}
