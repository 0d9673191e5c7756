//! Bearer tokens. Only their hashes are kept.

use std::collections::HashMap;

use berth_client::api::{NewToken, Token, TokenInfo};
use berth_host::{
    files::storage_failed,
    hashing::{digest, secret},
};
use berth_specs::{Catalog, Key, Kind, Principal};
use berth_specs::{Name, Reason, Refusal, Timestamp};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::watch;

use super::{WriteError, WriteLock, database::Database, tables::rows};

pub struct Tokens {
    database: Database,
    writing: WriteLock,
    catalog: watch::Receiver<Catalog>,
    /// Each token by its hash, with a channel that closes when it is revoked.
    by_hash: Mutex<HashMap<String, (TokenInfo, watch::Sender<()>)>>,
}

impl Tokens {
    pub(super) fn load(
        database: &Database,
        connection: &Connection,
        writing: WriteLock,
        catalog: watch::Receiver<Catalog>,
    ) -> anyhow::Result<Self> {
        let mut by_hash = HashMap::new();
        for [hash, principal, name, created_at, expires_at] in rows(
            connection,
            "SELECT hash, principal, name, created_at, expires_at FROM tokens",
        )? {
            let info = TokenInfo {
                name: name.parse().map_err(anyhow::Error::msg)?,
                principal: principal.parse().map_err(anyhow::Error::msg)?,
                created_at: created_at.parse().ok(),
                expires_at: expires_at.parse().ok(),
            };
            by_hash.insert(hash, (info, watch::Sender::new(())));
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
            .extract_if(|_, (info, _)| principals.contains(&info.principal))
            .count()
    }

    /// Which token this is, and a channel that closes when it is revoked.
    pub fn authenticate(&self, token: &str) -> Option<(TokenInfo, watch::Receiver<()>)> {
        let all = self.by_hash.lock();
        let (info, live) = all.get(&digest(&[token]))?;
        let is_valid = info.expires_at.is_none_or(|time| Timestamp::now() < time);
        is_valid.then(|| (info.clone(), live.subscribe()))
    }

    /// By name. An expired token is listed until it is revoked.
    pub fn list(&self) -> Vec<TokenInfo> {
        let mut all: Vec<TokenInfo> = self
            .by_hash
            .lock()
            .values()
            .map(|(info, _)| info.clone())
            .collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub async fn create(&self, wanted: NewToken) -> Result<Token, WriteError> {
        let _writing = self.writing.lock().await;
        if let Principal::Connector(name) = &wanted.principal
            && self.catalog.borrow().connector(name).is_none()
        {
            return Err(WriteError::NotFound(Key::new(Kind::Connector, name)));
        }
        let name = wanted
            .name
            .unwrap_or_else(|| Name::with_suffix("token", &secret()[..8]));
        if self.list().iter().any(|it| it.name == name) {
            return Err(Refusal::new(
                Reason::Busy,
                format!("there is already a token called {name}; revoke it first, even if it has expired"),
            )
            .into());
        }
        let now = Timestamp::now();
        let info = TokenInfo {
            name: name.clone(),
            principal: wanted.principal,
            created_at: Some(now),
            expires_at: wanted.expires_in.map(|span| now + span.0),
        };
        let token = format!("berth_{}", secret());
        let hash = digest(&[&token]);
        let expires_at = info
            .expires_at
            .map(|time| time.to_string())
            .unwrap_or_default();
        let row = [
            hash.clone(),
            info.principal.to_string(),
            name.to_string(),
            now.to_string(),
            expires_at,
        ];
        self.database
            .execute("INSERT INTO tokens VALUES (?1, ?2, ?3, ?4, ?5)", row)
            .await
            .map_err(storage_failed)?;
        self.by_hash
            .lock()
            .insert(hash, (info, watch::Sender::new(())));
        Ok(Token { token, name })
    }

    /// Says whether there was such a token.
    pub async fn revoke_named(&self, name: &Name) -> Result<bool, WriteError> {
        let _writing = self.writing.lock().await;
        let count = self
            .by_hash
            .lock()
            .extract_if(|_, (info, _)| info.name == *name)
            .count();
        self.database
            .execute("DELETE FROM tokens WHERE name = ?1", [name.to_string()])
            .await
            .map_err(storage_failed)?;
        Ok(count > 0)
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
