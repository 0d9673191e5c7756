//! Reads the database from outside the daemon, whether one is running or not.

use std::collections::BTreeMap;

use anyhow::Result;
use berth_host::layout::Layout;
use berth_specs::Catalog;
use rusqlite::Connection;

use super::{database, facts, records};

#[derive(Default)]
pub struct Offline {
    pub catalog: Catalog,
    pub facts: BTreeMap<String, String>,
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
        query(layout, |connection| {
            Ok(Self {
                catalog: records::load(connection)?,
                facts: facts::read_all(connection)?,
            })
        })
    }

    /// The facts alone, which is quick however many records there are.
    pub fn facts(layout: &Layout) -> Result<BTreeMap<String, String>> {
        query(layout, facts::read_all)
    }

    /// Whether any conversation is declared or has storage.
    pub fn has_conversations(layout: &Layout) -> Result<bool> {
        let any = "SELECT EXISTS (SELECT 1 FROM owners UNION ALL SELECT 1 FROM objects WHERE resource = 'conversations')";
        query(layout, |connection| {
            Ok(connection.query_row(any, [], |row| row.get(0))?)
        })
    }

    /// Whether Podman or Docker holds a HOME that version 0.1 made. The database may still be in that version's format.
    pub fn has_homes_in_volumes(layout: &Layout) -> Result<bool> {
        const IN_FORMAT_1: &str = "SELECT EXISTS (SELECT 1 FROM volumes, facts
            WHERE facts.name = 'home-engine' AND facts.value ->> '$.name' != 'kubernetes')";
        query(layout, |connection| {
            if connection.table_exists(None, "volumes")? {
                return Ok(connection.query_row(IN_FORMAT_1, [], |row| row.get(0))?);
            }
            let any = "SELECT EXISTS (SELECT 1 FROM owners, json_each(trees)
                WHERE value ->> '$.place.volume' IS NOT NULL)";
            Ok(connection.query_row(any, [], |row| row.get(0))?)
        })
    }

    /// Whether SQLite finds any page out of order.
    pub fn is_damaged(layout: &Layout) -> bool {
        let check = |db: &Connection| {
            Ok(db.query_row("PRAGMA quick_check", [], |row| row.get::<_, String>(0))? != "ok")
        };
        query(layout, check).unwrap_or_else(|error| database::is_damage(&error))
    }
}

/// Gives the default if no daemon has run yet.
fn query<T: Default>(layout: &Layout, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    let answer = database::open_to_read(&layout.database).and_then(|opened| match opened {
        Some(connection) => read(&connection),
        None => Ok(T::default()),
    });
    answer.map_err(|error| database::cannot_read(&layout.database, error))
}
