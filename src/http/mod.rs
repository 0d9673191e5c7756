//! The HTTP API, in the shape of Kubernetes'. [`routes`] lists all of it.

mod apply;
mod artifacts;
mod caller;
mod connection;
mod conversations;
mod discovery;
mod ensure;
mod error;
mod exec;
mod extract;
mod files;
mod health;
mod leases;
mod linger;
mod listen;
mod local;
mod openapi;
mod page;
pub mod patch;
mod read;
mod records;
mod route;
mod routes;
mod runs;
mod secrets;
mod snapshots;
mod storage;
mod stream;
mod table;
mod threads;
mod tls;
mod tokens;
mod top;

use std::sync::{Arc, OnceLock};

use berth_client::api::Address;
use berth_controllers::Controller;
use berth_host::layout::Layout;
use tokio::sync::{Semaphore, watch};

use crate::{
    data::Storage,
    links::Links,
    state::Store,
    work::{
        leases::Leases,
        runs::{Launcher, Runs, Sweeper},
        threads::Threads,
    },
};

pub use self::{listen::bind, tls::Listen};

/// What the handlers work with.
pub struct Api {
    pub layout: Layout,
    pub metrics: Arc<crate::metrics::Metrics>,
    pub store: Arc<Store>,
    pub controller: Controller,
    pub runs: Arc<Runs>,
    pub launcher: Launcher,
    pub sweeper: Sweeper,
    pub threads: Arc<Threads>,
    pub leases: Arc<Leases>,
    pub links: Arc<Links>,
    pub storage: Arc<Storage>,
    /// Whether every run from before the restart has been adopted or given up.
    pub recovered: watch::Receiver<bool>,
    pub listening: Listening,
}

#[derive(Default)]
pub struct Listening {
    address: OnceLock<Address>,
    /// The page serves the same routes on a port of its own.
    router: OnceLock<axum::Router<Arc<Api>>>,
    page: page::Page,
    buffers: exec::Buffers,
    /// What is left of each caller's share of open watches.
    watches: parking_lot::Mutex<std::collections::HashMap<berth_specs::Principal, Arc<Semaphore>>>,
}

type State = axum::extract::State<Arc<Api>>;
type Result<T> = std::result::Result<T, error::ApiError>;
