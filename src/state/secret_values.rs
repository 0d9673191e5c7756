//! The values of Secrets that Berth stores. The database has them only encrypted, and never has the key.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_client::api::StoredValue;
use berth_host::{blocking, files::storage_failed};
use berth_specs::{Name, Refusal, Sender, Timestamp};
use parking_lot::Mutex;
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    rand::{self, SystemRandom},
};
use rusqlite::Connection;

use super::{database::Database, tables::rows};

/// A Secret, and the sender whose own value this is.
type Slot = (Name, Option<Sender>);

pub struct SecretValues {
    database: Database,
    key_file: PathBuf,
    /// `None` until a value has been stored, and if its file is lost.
    key: Mutex<Option<LessSafeKey>>,
    /// When each was set, and its nonce and ciphertext.
    sealed: Mutex<BTreeMap<Slot, (Timestamp, Vec<u8>)>>,
    writing: tokio::sync::Mutex<()>,
}

/// The key is not the one that the value was stored with.
pub struct WrongKey;

fn read_key(file: &Path) -> Option<LessSafeKey> {
    UnboundKey::new(&CHACHA20_POLY1305, &fs::read(file).ok()?)
        .ok()
        .map(LessSafeKey::new)
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rand::SecureRandom::fill(&SystemRandom::new(), &mut bytes)
        .map_err(|_| io::Error::other("no random numbers"))?;
    Ok(bytes)
}

/// The key is on disk before anything is encrypted with it.
fn make_key(file: &Path) -> io::Result<LessSafeKey> {
    let folder = file.parent().unwrap_or(file);
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    partial.write_all(&random::<32>()?)?;
    partial.as_file().sync_all()?;
    partial.persist_noclobber(file)?;
    File::open(folder)?.sync_all()?;
    read_key(file).ok_or_else(|| io::Error::other("cannot read the new key"))
}

fn columns((secret, sender): &Slot) -> [String; 2] {
    [
        secret.to_string(),
        sender.as_deref().unwrap_or_default().to_owned(),
    ]
}

/// A value that is moved to another row does not decrypt.
fn bound_to(slot: &Slot) -> Aad<String> {
    Aad::from(columns(slot).join("\n"))
}

impl SecretValues {
    pub(super) fn load(
        database: &Database,
        connection: &Connection,
        key_file: PathBuf,
    ) -> anyhow::Result<Self> {
        let mut sealed = BTreeMap::new();
        for [secret, sender, set_at, text] in rows(
            connection,
            "SELECT secret, sender, set_at, sealed FROM secret_values",
        )? {
            let slot = (
                secret.parse().map_err(anyhow::Error::msg)?,
                sender.parse().ok(),
            );
            let set_at = set_at.parse().ok().context("a secret's time is damaged")?;
            sealed.insert(slot, (set_at, BASE64_STANDARD.decode(text)?));
        }
        Ok(Self {
            database: database.clone(),
            key: Mutex::new(read_key(&key_file)),
            key_file,
            sealed: Mutex::new(sealed),
            writing: Default::default(),
        })
    }

    pub fn get(&self, secret: &Name, sender: Option<&Sender>) -> Option<Result<String, WrongKey>> {
        let slot = (secret.clone(), sender.cloned());
        let mut sealed = self.sealed.lock().get(&slot)?.1.clone();
        let mut open = || {
            let (nonce, text) = sealed.split_first_chunk_mut::<NONCE_LEN>()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let value = self
                .key
                .lock()
                .as_ref()?
                .open_in_place(nonce, bound_to(&slot), text)
                .ok()?;
            String::from_utf8(value.to_vec()).ok()
        };
        Some(open().ok_or(WrongKey))
    }

    pub fn list(&self) -> Vec<StoredValue> {
        let describe = |((secret, sender), (set_at, _)): (&Slot, &(Timestamp, _))| StoredValue {
            secret: secret.clone(),
            sender: sender.clone(),
            set_at: *set_at,
        };
        self.sealed.lock().iter().map(describe).collect()
    }

    pub async fn set(
        &self,
        secret: &Name,
        sender: Option<&Sender>,
        value: &str,
    ) -> Result<(), Refusal> {
        let _writing = self.writing.lock().await;
        if self.key.lock().is_none() {
            let file = self.key_file.clone();
            let made = blocking(move || make_key(&file)).await;
            let failed =
                |error| storage_failed(format_args!("{}: {error}", self.key_file.display()));
            *self.key.lock() = Some(made.map_err(failed)?);
        }
        let slot = (secret.clone(), sender.cloned());
        let sealed = self
            .seal(&slot, value)
            .ok_or_else(|| storage_failed("cannot encrypt the value"))?;
        let ([secret, sender], now) = (columns(&slot), Timestamp::now());
        let row = [
            secret,
            sender,
            now.to_string(),
            BASE64_STANDARD.encode(&sealed),
        ];
        let stored = self
            .database
            .execute("REPLACE INTO secret_values VALUES (?1, ?2, ?3, ?4)", row);
        stored.await.map_err(storage_failed)?;
        self.sealed.lock().insert(slot, (now, sealed));
        Ok(())
    }

    fn seal(&self, slot: &Slot, value: &str) -> Option<Vec<u8>> {
        let (nonce, mut text) = (random::<NONCE_LEN>().ok()?, value.as_bytes().to_vec());
        let key = self.key.lock();
        key.as_ref()?
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                bound_to(slot),
                &mut text,
            )
            .ok()?;
        Some([&nonce[..], &text].concat())
    }

    /// Says whether there was such a value.
    pub async fn delete(&self, secret: &Name, sender: Option<&Sender>) -> Result<bool, Refusal> {
        let _writing = self.writing.lock().await;
        let slot = (secret.clone(), sender.cloned());
        let deleted = self.database.execute(
            "DELETE FROM secret_values WHERE secret = ?1 AND sender = ?2",
            columns(&slot),
        );
        deleted.await.map_err(storage_failed)?;
        Ok(self.sealed.lock().remove(&slot).is_some())
    }
}
