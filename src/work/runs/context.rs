//! What it takes to start a run and to see it through.

use std::{sync::Arc, time::Duration};

use berth_controllers::Controller;
use berth_host::layout::Layout;
use berth_supervisor::install::Installed;

use super::registry::Runs;
use crate::metrics::Metrics;
use crate::secrets::Secrets;
use crate::{links::Links, state::Store, work::threads::Threads};

pub struct Context {
    pub layout: Layout,
    pub store: Arc<Store>,
    pub controller: Controller,
    pub links: Arc<Links>,
    pub runs: Arc<Runs>,
    pub threads: Arc<Threads>,
    pub supervisor: Installed,
    pub metrics: Arc<Metrics>,
    pub secrets: Arc<Secrets>,
    /// How long after a restart a run's client gets to come back.
    pub grace: Duration,
}
