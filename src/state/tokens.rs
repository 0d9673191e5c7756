//! Bearer tokens. Only their hashes are kept.

use std::collections::HashMap;

use berth_host::{
    files::storage_failed,
    hashing::{digest, secret},
};
use berth_specs::{Catalog, Key, Kind, Principal};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::watch;

use super::{WriteError, WriteLock, database::Database, tables::rows};

pub struct Tokens {
    database: Database,
    writing: WriteLock,
    catalog: watch::Receiver<Catalog>,
    /// Each token's principal by its hash, with a channel that closes when it is revoked.
    by_hash: Mutex<HashMap<String, (Principal, watch::Sender<()>)>>,
}

impl Tokens {
    pub(super) fn load(
        database: &Database,
        connection: &Connection,
        writing: WriteLock,
        catalog: watch::Receiver<Catalog>,
    ) -> anyhow::Result<Self> {
        let mut by_hash = HashMap::new();
        for [hash, principal] in rows(connection, "SELECT hash, principal FROM tokens")? {
            let principal = principal.parse().map_err(anyhow::Error::msg)?;
            by_hash.insert(hash, (principal, watch::Sender::new(())));
        }
        Ok(Self {
            database: database.clone(),
            writing,
            catalog,
            by_hash: Mutex::new(by_hash),
        })
    }

    pub(super) fn forget(&self, principals: &[Principal]) -> usize {
        self.by_hash
            .lock()
            .extract_if(|_, (principal, _)| principals.contains(principal))
            .count()
    }

    /// Whose token this is, and a channel that closes when it is revoked.
    pub fn authenticate(&self, token: &str) -> Option<(Principal, watch::Receiver<()>)> {
        self.by_hash
            .lock()
            .get(&digest(&[token]))
            .map(|(principal, live)| (principal.clone(), live.subscribe()))
    }

    pub async fn create(&self, principal: Principal) -> Result<String, WriteError> {
        let _writing = self.writing.lock().await;
        if let Principal::Connector(name) = &principal
            && self.catalog.borrow().connector(name).is_none()
        {
            return Err(WriteError::NotFound(Key::new(Kind::Connector, name)));
        }
        let token = format!("berth_{}", secret());
        let row = [digest(&[&token]), principal.to_string()];
        let hash = row[0].clone();
        self.database
            .execute("INSERT INTO tokens VALUES (?1, ?2)", row)
            .await
            .map_err(storage_failed)?;
        self.by_hash
            .lock()
            .insert(hash, (principal, watch::Sender::new(())));
        Ok(token)
    }

    /// Revokes every token of `principal`, and says how many there were.
    pub async fn revoke(&self, principal: Principal) -> Result<usize, WriteError> {
        let _writing = self.writing.lock().await;
        let count = self.forget(std::slice::from_ref(&principal));
        self.database
            .commit(move |db| delete(db, &principal))
            .await
            .map_err(storage_failed)?;
        Ok(count)
    }
}

pub(super) fn delete(connection: &Connection, principal: &Principal) -> rusqlite::Result<()> {
    connection
        .execute(
            "DELETE FROM tokens WHERE principal = ?1",
            [principal.to_string()],
        )
        .map(drop)
}
