//! The proxy through which containers reach the network.
//!
//! ```text
//! a program that knows of no proxy ─────────────▶ tunnel ──▶ bytes, as they are
//!                                                  ▲   └──▶ TLS opened ─┐   for a host with a secret or rules
//! a program that does ──▶ explicit ──── CONNECT ───┘                    ▼
//!                             └──────── a whole URL ───────────────▶ request ──▶ upstream
//! ```
//!
//! [`guard`] says where a connection may go, and [`dial`] makes it. A [`request`] is judged by the [`rules`], gets its
//! [`credentials`], and has them taken out of its answer again by a [`mask`].

mod container;
mod credentials;
mod dial;
mod explicit;
pub mod guard;
pub mod mask;
mod request;
mod resolver;
pub mod rules;
mod tls;
mod tunnel;
mod upstream;
mod websocket;

use std::{collections::HashMap, sync::Arc, time::Duration};

use berth_controllers::ContainerName;
use berth_supervisor::protocol::{Stream, Tunnel};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::{
    container::{Connection, Container, Shared},
    guard::Target,
};
use crate::{links::Occupant, secrets::Secrets, state::Store, work::runs::Runs};

/// How long a connection waits to be told whose container it comes from.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Proxy {
    shared: Arc<Shared>,
    containers: Mutex<HashMap<ContainerName, watch::Sender<Option<Arc<Container>>>>>,
}

impl Proxy {
    pub fn new(store: Arc<Store>, secrets: Arc<Secrets>, runs: Arc<Runs>) -> Self {
        Self {
            shared: Arc::new(Shared::new(store, secrets, runs)),
            containers: Mutex::default(),
        }
    }

    /// Says whose a container is. Its connections wait for this.
    pub fn welcome(&self, name: &ContainerName, occupant: Occupant) {
        let container = Container::new(self.shared.clone(), name, occupant);
        self.containers
            .lock()
            .entry(name.clone())
            .or_default()
            .send_replace(Some(container));
    }

    pub fn forget(&self, name: &ContainerName) {
        self.containers.lock().remove(name);
    }

    /// Serves a connection that a run has made to its proxy port.
    pub fn serve(&self, name: &ContainerName, stream: Stream) {
        self.accept(name, stream, explicit::serve);
    }

    /// Serves a connection that a run has made to `host`. One that is refused is reset.
    pub fn connect(&self, name: &ContainerName, host: &str, port: u16, stream: Stream) {
        let Some(target) = Target::new(host, port) else {
            return;
        };
        self.accept(
            name,
            stream,
            async move |connection, near| match tunnel::prepare(&connection.container, &target)
                .await
            {
                Ok(far) => tunnel::carry(connection, target, near, far).await,
                Err(failure) => connection.container.report(&target, &failure),
            },
        );
    }

    fn accept<F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &ContainerName,
        stream: Stream,
        serve: impl FnOnce(Arc<Connection>, Tunnel) -> F + Send + 'static,
    ) {
        let mut container = self
            .containers
            .lock()
            .entry(name.clone())
            .or_default()
            .subscribe();
        tokio::spawn(async move {
            let welcomed = async { container.wait_for(Option::is_some).await.ok()?.clone() };
            if let Ok(Some(container)) = tokio::time::timeout(WELCOME_TIMEOUT, welcomed).await
                && let Some(connection) = Connection::admit(container, &stream)
            {
                connection
                    .while_open(serve(connection.clone(), Tunnel::new(stream)))
                    .await;
            }
        });
    }
}
