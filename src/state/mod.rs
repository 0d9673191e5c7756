//! Berth's state: SQLite for what must last, and memory for everything that is read.
//!
//! A write that is acknowledged is committed first. Status and history follow within a second, so a
//! warm turn waits for no disk.

mod audit;
mod database;
mod discarded;
pub mod folder;
mod history;
mod kept;
pub mod metrics;
mod object;
mod offline;
mod records;
mod statuses;
mod tokens;
mod view;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use berth_controllers::{Controller, Measure, Report};
use berth_host::{files::storage_failed, hashing, layout::Layout};
use berth_specs::{Catalog, Event, Name, Refusal, Timestamp};
use parking_lot::Mutex;
use rusqlite::Connection;
use serde::de::DeserializeOwned;

use self::{database::Database, history::History, statuses::Statuses, tokens::Tokens};
use crate::state::metrics::Metrics;

pub use self::{
    database::{Lock, copies_of, is_damage, set_aside, with_suffix},
    discarded::Discarded,
    kept::{Holds, Kept, Place, Tree, other_name},
    object::{Body, Object, Resource, Status},
    offline::Offline,
    records::{Edit, Manager, Outcome, Write, WriteError},
    view::{Change, View},
};

pub struct Store {
    /// A random id that every container and claim of this install carries.
    pub install: String,
    /// What the keys of supervisors are derived from.
    pub secret: String,
    pub view: View,
    pub metrics: Metrics,
    database: Database,
    controller: Controller,
    catalog: Mutex<Catalog>,
    /// Held from the first look at a write until it has been committed and shown.
    writing: tokio::sync::Mutex<()>,
    facts: Mutex<BTreeMap<String, String>>,
    kept: Mutex<kept::KeptIndex>,
    statuses: Mutex<Statuses>,
    history: History,
    tokens: Tokens,
    _locks: [Lock; 2],
}

/// What is still known of an install whose database is lost.
pub struct LostInstall {
    pub install: String,
    pub secret: Option<String>,
}

/// Every row of a query, each column as text.
fn rows<const N: usize>(connection: &Connection, query: &str) -> Result<Vec<[String; N]>> {
    let mut statement = connection.prepare(query)?;
    let rows = statement.query_map([], |row| {
        (0..N)
            .map(|column| row.get(column))
            .collect::<Result<Vec<String>, _>>()
    })?;
    rows.map(|row| row?.try_into().ok().context("a row has too few columns"))
        .collect()
}

fn facts(connection: &Connection) -> Result<BTreeMap<String, String>> {
    Ok(rows(connection, "SELECT name, value FROM facts")?
        .into_iter()
        .map(Into::into)
        .collect())
}

/// The stored JSON of every object of one resource.
fn bodies(connection: &Connection, resource: Resource) -> Result<impl Iterator<Item = String>> {
    let query = format!(
        "SELECT body FROM objects WHERE resource = '{}'",
        resource.plural()
    );
    Ok(rows(connection, &query)?.into_iter().map(|[body]| body))
}

/// Stores an object's JSON, or with `None` deletes it.
fn save(
    connection: &Connection,
    resource: Resource,
    name: &Name,
    body: Option<String>,
) -> rusqlite::Result<()> {
    let (resource, name) = (resource.plural(), name.to_string());
    match body {
        Some(body) => connection
            .prepare_cached("REPLACE INTO objects VALUES (?1, ?2, ?3)")?
            .execute([resource, name, body]),
        None => connection
            .prepare_cached("DELETE FROM objects WHERE resource = ?1 AND name = ?2")?
            .execute([resource, name]),
    }
    .map(drop)
}

impl Store {
    /// A new database takes the place of `lost`, if that is given.
    pub fn open(
        layout: &Layout,
        controller: Controller,
        lost: Option<&LostInstall>,
    ) -> Result<Arc<Self>> {
        let state_lock = Lock::take(&layout.state.join("daemon.lock"), &layout.state)?;
        let (database, database_lock) = Database::open(&layout.database)?;
        let store = database.read(|connection| {
            if !facts(connection)?.contains_key("install") {
                let install = lost.map_or_else(
                    || hashing::secret()[..12].to_owned(),
                    |lost| lost.install.clone(),
                );
                let secret = lost
                    .and_then(|lost| lost.secret.clone())
                    .unwrap_or_else(hashing::secret);
                let add =
                    "INSERT INTO facts VALUES ('install', ?1), ('secret', ?2), ('recovered', ?3)";
                connection.execute(add, [install, secret, lost.is_some().to_string()])?;
            }
            let facts = facts(connection)?;
            let catalog = records::load(connection)?;
            let store = Self {
                install: facts["install"].clone(),
                secret: facts["secret"].clone(),
                view: View::new(
                    catalog
                        .iter()
                        .map(|record| records::written_at(record))
                        .max()
                        .unwrap_or_default(),
                ),
                metrics: Metrics::default(),
                database: database.clone(),
                controller,
                catalog: Mutex::new(catalog),
                writing: tokio::sync::Mutex::new(()),
                facts: Mutex::new(facts),
                kept: Mutex::new(kept::KeptIndex::load(connection)?),
                statuses: Mutex::default(),
                history: History::default(),
                tokens: Tokens::load(connection)?,
                _locks: [state_lock, database_lock],
            };
            store.load_history(connection)?;
            Ok(store)
        });
        let store = store.map_err(|error| database::cannot_read(&layout.database, error))?;
        store.show_all();
        Ok(Arc::new(store))
    }

    /// Leaves all that is stored in the database's one file, so that a copy of that is complete.
    pub async fn close(&self) -> Result<(), Refusal> {
        self.flush().await?;
        self.database.checkpoint().await.map_err(storage_failed)
    }

    /// Leaves no trace of what has been deleted: not in the database's free pages, its log, or what watches
    /// resume from.
    pub async fn scrub(&self) -> Result<(), Refusal> {
        self.flush().await?;
        self.view.forget_changes();
        self.database.vacuum().await.map_err(storage_failed)
    }

    /// Whether this database took the place of one that was lost.
    pub fn is_recovered(&self) -> bool {
        self.json_fact("recovered").unwrap_or_default()
    }

    pub fn catalog(&self) -> Catalog {
        self.catalog.lock().clone()
    }

    /// A fact that was stored as JSON.
    pub fn json_fact<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.facts.lock().get(name)?).ok()
    }

    pub async fn set_fact(&self, name: &'static str, value: String) -> Result<(), Refusal> {
        if self.facts.lock().get(name) != Some(&value) {
            let row = [name.to_owned(), value.clone()];
            let saved = self.database.commit(move |db| {
                db.execute("REPLACE INTO facts VALUES (?1, ?2)", row)
                    .map(drop)
            });
            saved.await.map_err(storage_failed)?;
            self.facts.lock().insert(name.to_owned(), value);
        }
        Ok(())
    }
}

impl berth_controllers::Store for Store {
    fn catalog(&self) -> Catalog {
        self.catalog()
    }

    fn last_active(&self, conversation: &Name) -> Option<Timestamp> {
        self.history.last_active(conversation)
    }

    fn publish(&self, report: Report) {
        self.history.note_activity(&report);
        self.show_report(report);
    }

    fn record(&self, event: Event) {
        self.record(event);
    }

    fn measure(&self, measure: Measure) {
        self.metrics.take(measure);
    }
}
