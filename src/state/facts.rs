//! Single named values about the install, such as its id and the engine that it used last.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use berth_host::{files::storage_failed, hashing};
use berth_specs::Refusal;
use parking_lot::Mutex;
use rusqlite::Connection;
use serde::de::DeserializeOwned;

use super::{database::Database, tables::rows};

/// What is still known of an install whose database is lost.
pub struct LostInstall {
    pub install: String,
    pub secret: Option<String>,
}

pub struct Facts {
    database: Database,
    by_name: Mutex<BTreeMap<String, String>>,
}

pub(super) fn read_all(connection: &Connection) -> Result<BTreeMap<String, String>> {
    let rows = rows(connection, "SELECT name, value FROM facts")?;
    Ok(rows.into_iter().map(Into::into).collect())
}

impl Facts {
    /// A new database gets an id and a secret here: those of `lost`, or else random ones.
    pub(super) fn load(
        database: &Database,
        connection: &Connection,
        lost: Option<&LostInstall>,
    ) -> Result<Self> {
        if !read_all(connection)?.contains_key("install") {
            let install = match lost {
                Some(lost) => lost.install.clone(),
                None => hashing::secret()[..12].to_owned(),
            };
            let secret = lost
                .and_then(|lost| lost.secret.clone())
                .unwrap_or_else(hashing::secret);
            let add = "INSERT INTO facts VALUES ('install', ?1), ('secret', ?2), ('recovered', ?3)";
            connection.execute(add, [install, secret, lost.is_some().to_string()])?;
        }
        Ok(Self {
            database: database.clone(),
            by_name: Mutex::new(read_all(connection)?),
        })
    }

    pub(super) fn install_and_secret(&self) -> Result<(String, String)> {
        self.text("install")
            .zip(self.text("secret"))
            .context("it does not say which install it belongs to")
    }

    /// Whether this database took the place of one that was lost.
    pub fn is_recovered(&self) -> bool {
        self.get("recovered").unwrap_or_default()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.by_name.lock().get(name).cloned()
    }

    /// A fact that was stored as JSON.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.by_name.lock().get(name)?).ok()
    }

    pub async fn set(&self, name: &'static str, value: String) -> Result<(), Refusal> {
        if self.by_name.lock().get(name) == Some(&value) {
            return Ok(());
        }
        let row = [name.to_owned(), value.clone()];
        self.database
            .execute("REPLACE INTO facts VALUES (?1, ?2)", row)
            .await
            .map_err(storage_failed)?;
        self.by_name.lock().insert(name.to_owned(), value);
        Ok(())
    }
}
