//! What conversations keep on disk: measuring it, clearing it, and copying it.

pub mod disk;

use std::sync::Arc;

use crate::{engine::Local, layout::Layout, wire::Disk};

pub struct Storage {
    pub layout: Layout,
    pub engine: Arc<Local>,
}

impl Storage {
    pub fn disks(&self) -> Vec<Disk> {
        let Layout { state, database, workspaces, .. } = &self.layout;
        let own = [("state", &**state), ("database", database), ("workspaces", workspaces)];
        disk::disks(own.into_iter().chain(self.engine.storage().as_deref().map(|path| ("engine", path))))
    }
}
