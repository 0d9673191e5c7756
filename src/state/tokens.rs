//! Bearer tokens. Only their hashes are kept.

use std::collections::HashMap;

use berth_host::{
    files::storage_failed,
    hashing::{digest, secret},
};
use berth_specs::{Key, Kind, Principal};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::watch;

use super::{Store, WriteError, rows};

/// Each token's principal by its hash, with a channel that closes when it is revoked.
pub(super) struct Tokens(Mutex<HashMap<String, (Principal, watch::Sender<()>)>>);

impl Tokens {
    pub fn load(connection: &Connection) -> anyhow::Result<Self> {
        let entry = |[hash, principal]: [String; 2]| {
            Ok((
                hash,
                (
                    principal.parse().map_err(anyhow::Error::msg)?,
                    watch::Sender::new(()),
                ),
            ))
        };
        let tokens = rows(connection, "SELECT hash, principal FROM tokens")?
            .into_iter()
            .map(entry);
        Ok(Self(Mutex::new(tokens.collect::<anyhow::Result<_>>()?)))
    }

    pub fn forget(&self, principals: &[Principal]) -> usize {
        self.0
            .lock()
            .extract_if(|_, (principal, _)| principals.contains(principal))
            .count()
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

impl Store {
    /// Whose token this is, and a channel that closes when it is revoked.
    pub fn authenticate(&self, token: &str) -> Option<(Principal, watch::Receiver<()>)> {
        self.tokens
            .0
            .lock()
            .get(&digest(&[token]))
            .map(|(principal, live)| (principal.clone(), live.subscribe()))
    }

    pub async fn create_token(&self, principal: Principal) -> Result<String, WriteError> {
        let _writing = self.writing.lock().await;
        if let Principal::Connector(name) = &principal
            && self.catalog().connector(name).is_none()
        {
            return Err(WriteError::NotFound(Key::new(Kind::Connector, name)));
        }
        let token = format!("berth_{}", secret());
        let row = [digest(&[&token]), principal.to_string()];
        let hash = row[0].clone();
        self.database
            .commit(move |db| {
                db.execute("INSERT INTO tokens VALUES (?1, ?2)", row)
                    .map(drop)
            })
            .await
            .map_err(storage_failed)?;
        self.tokens
            .0
            .lock()
            .insert(hash, (principal, watch::Sender::new(())));
        Ok(token)
    }

    /// Revokes every token of `principal`, and says how many there were.
    pub async fn revoke_tokens(&self, principal: Principal) -> Result<usize, WriteError> {
        let _writing = self.writing.lock().await;
        let count = self.tokens.forget(std::slice::from_ref(&principal));
        self.database
            .commit(move |db| delete(db, &principal))
            .await
            .map_err(storage_failed)?;
        Ok(count)
    }
}
