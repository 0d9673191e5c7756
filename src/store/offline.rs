//! Reads the database from outside the daemon, whether one is running or not, and changes nothing.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use berth_specs::Catalog;

use super::{database, facts, records};
use crate::layout::Layout;

#[derive(Default)]
pub struct Offline {
    pub catalog: Catalog,
    pub facts: BTreeMap<String, String>,
}

impl Offline {
    /// Empty if no daemon has run yet.
    pub fn read(layout: &Layout) -> Result<Self> {
        let read = || match database::open_to_read(&layout.database)? {
            Some(connection) => {
                anyhow::Ok(Self { catalog: records::load(&connection)?, facts: facts(&connection)? })
            }
            None => Ok(Self::default()),
        };
        read().with_context(|| format!("cannot read the database {}", layout.database.display()))
    }
}
