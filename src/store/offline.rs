//! Reads the database from outside the daemon, whether one is running or not.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use berth_specs::Catalog;

use super::{database, facts, records};
use crate::layout::Layout;

#[derive(Default)]
pub struct Offline {
    pub catalog: Catalog,
    pub facts: BTreeMap<String, String>,
    pub has_homes: bool,
}

impl Offline {
    /// Sets a fact and leaves the whole database in its one file, ready to be moved. No daemon may be running.
    pub fn settle(path: &std::path::Path, fact: &str, value: &str) -> Result<()> {
        let (database, _lock) = database::Database::open(path)?;
        database.read(|connection| {
            connection.execute("REPLACE INTO facts VALUES (?1, ?2)", [fact, value])?;
            Ok(connection.pragma_update(None, "journal_mode", "DELETE")?)
        })
    }

    /// Empty if no daemon has run yet.
    pub fn read(layout: &Layout) -> Result<Self> {
        let read = || match database::open_to_read(&layout.database)? {
            Some(connection) => anyhow::Ok(Self {
                catalog: records::load(&connection)?,
                facts: facts(&connection)?,
                has_homes: !super::volumes::load(&connection)?.is_empty(),
            }),
            None => Ok(Self::default()),
        };
        read().with_context(|| format!("cannot read the database {}", layout.database.display()))
    }
}
