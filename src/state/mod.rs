//! Berth's state: SQLite for what must last, and memory for everything that is read.
//!
//! A write that is acknowledged is committed first. Status and history follow within a second, so a
//! warm turn waits for no disk. [`Store`] only opens the parts; each owns its own data.

mod audit;
mod database;
mod discarded;
mod facts;
pub mod folder;
mod history;
mod kept;
mod object;
mod offline;
mod records;
mod refusals;
mod reporter;
mod secret_values;
mod statuses;
mod tables;
mod tokens;
mod totals;
mod view;
mod write;

use std::sync::Arc;

use anyhow::Result;
use berth_host::{files::storage_failed, layout::Layout};
use berth_specs::{Catalog, Refusal};
use rusqlite::Connection;
use tokio::sync::watch;

use self::{
    audit::AuditLog, database::Database, discarded::DiscardList, facts::Facts, history::History,
    kept::KeptStorage, records::Records, statuses::Statuses, tokens::Tokens,
};
pub use self::{
    database::{Lock, copies_of, is_damage, set_aside, with_suffix},
    discarded::Discarded,
    facts::LostInstall,
    kept::other_name,
    object::{Body, Object, Resource, Status},
    offline::Offline,
    reporter::Reporter,
    view::{Change, View},
    write::{Edit, Manager, Outcome, Write, WriteError},
};

/// Held from the first look at a write of records, storage or tokens until it has been committed and shown.
/// Each of the three is checked against the others.
type WriteLock = Arc<tokio::sync::Mutex<()>>;

pub struct Store {
    /// A random id that every container and claim of this install carries.
    pub install: String,
    /// What the keys of supervisors are derived from.
    pub secret: String,
    /// Every object as readers and watchers see it.
    pub view: Arc<View>,
    /// What operators and connectors have declared.
    pub records: Arc<Records>,
    pub statuses: Arc<Statuses>,
    /// Runs, leases, threads and events.
    pub history: Arc<History>,
    /// Where each conversation's HOME and workspace are.
    pub kept: Arc<KeptStorage>,
    /// What is still to be removed from an engine.
    pub discarded: DiscardList,
    pub tokens: Arc<Tokens>,
    pub audit: AuditLog,
    pub secret_values: secret_values::SecretValues,
    pub refusals: refusals::Refusals,
    pub totals: totals::Totals,
    pub facts: Facts,
    database: Database,
    _locks: [Lock; 2],
}

impl Store {
    /// A new database takes the place of `lost`, if that is given.
    pub fn open(layout: &Layout, lost: Option<&LostInstall>) -> Result<Arc<Self>> {
        let state_lock = Lock::take(&layout.state.join("daemon.lock"), &layout.state)?;
        let (database, database_lock) = Database::open(&layout.database)?;
        let locks = [state_lock, database_lock];
        let loaded =
            database.read(|connection| Self::load(layout, &database, connection, lost, locks));
        let store = loaded.map_err(|error| database::cannot_read(&layout.database, error))?;
        store.statuses.show_all();
        Ok(Arc::new(store))
    }

    fn load(
        layout: &Layout,
        database: &Database,
        connection: &Connection,
        lost: Option<&LostInstall>,
        locks: [Lock; 2],
    ) -> Result<Self> {
        let facts = Facts::load(database, connection, lost)?;
        let (install, secret) = facts.install_and_secret()?;
        let declared = records::load(connection)?;
        let latest = declared
            .iter()
            .map(|record| records::written_at(record))
            .max();
        let view = Arc::new(View::new(latest.unwrap_or_default()));
        let (catalog, writing) = (watch::Sender::new(declared), WriteLock::default());

        let statuses = Arc::new(Statuses::new(view.clone(), catalog.subscribe()));
        let history = Arc::new(History::load(
            database,
            connection,
            view.clone(),
            catalog.subscribe(),
        )?);
        let kept = Arc::new(KeptStorage::load(
            database,
            connection,
            writing.clone(),
            catalog.subscribe(),
        )?);
        let tokens = Arc::new(Tokens::load(
            database,
            connection,
            writing.clone(),
            catalog.subscribe(),
        )?);
        let records = Arc::new(Records {
            install: install.clone(),
            database: database.clone(),
            catalog,
            writing,
            listener: Default::default(),
            view: view.clone(),
            statuses: statuses.clone(),
            history: history.clone(),
            kept: kept.clone(),
            tokens: tokens.clone(),
        });
        Ok(Self {
            install,
            secret,
            discarded: DiscardList::new(database, kept.clone()),
            audit: AuditLog::new(database, history.clone()),
            secret_values: secret_values::SecretValues::load(
                database,
                connection,
                layout.secrets_key(),
            )?,
            refusals: Default::default(),
            totals: totals::Totals::new(database),
            view,
            records,
            statuses,
            history,
            kept,
            tokens,
            facts,
            database: database.clone(),
            _locks: locks,
        })
    }

    /// The records as they are declared by now. A copy is cheap.
    pub fn catalog(&self) -> Catalog {
        self.records.catalog()
    }

    /// Leaves all that is stored in the database's one file, so that a copy of that is complete.
    pub async fn close(&self) -> Result<(), Refusal> {
        self.history.flush().await?;
        self.totals.flush().await?;
        self.database.checkpoint().await.map_err(storage_failed)
    }

    /// Leaves no trace of what has been deleted: not in the database's free pages, its log, or what watches
    /// resume from.
    pub async fn scrub(&self) -> Result<(), Refusal> {
        self.history.flush().await?;
        self.view.forget_changes();
        self.database.vacuum().await.map_err(storage_failed)
    }
}
