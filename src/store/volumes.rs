//! Which volumes should exist. Without this, one that has vanished would look like one not yet made.

use std::collections::BTreeMap;

use anyhow::Context;
use berth_specs::*;
use rusqlite::Connection;

use super::{Store, rows, storage_failed};

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub name: String,
    pub holds: Holds,
    pub identity: Identity,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holds {
    Home,
    /// An admin's turns have a HOME that no member has ever written.
    AdminHome,
    /// Only on a cluster. On a host, it is a folder.
    Workspace,
}

impl Holds {
    /// In a volume's name, and in the database.
    pub fn word(self) -> &'static str {
        match self {
            Self::Home => "home",
            Self::AdminHome => "admin",
            Self::Workspace => "workspace",
        }
    }
}

impl std::fmt::Display for Holds {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(if *self == Self::Workspace { "workspace" } else { "HOME" })
    }
}

pub(super) fn load(connection: &Connection) -> anyhow::Result<BTreeMap<Name, Vec<Volume>>> {
    let mut volumes = BTreeMap::<Name, Vec<Volume>>::new();
    for [conversation, volume, holds, platform, id] in
        rows(connection, "SELECT conversation, name, holds, platform, id FROM volumes")?
    {
        let name = |text: String| text.parse::<Name>().map_err(anyhow::Error::msg);
        let known =
            [Holds::Home, Holds::AdminHome, Holds::Workspace].into_iter().find(|it| it.word() == holds);
        volumes.entry(name(conversation)?).or_default().push(Volume {
            holds: known.with_context(|| format!("the volume {volume} holds an unknown {holds}"))?,
            name: volume,
            identity: Identity { platform: name(platform)?, id },
        });
    }
    Ok(volumes)
}

impl Store {
    pub fn volumes_of(&self, conversation: &Name) -> Vec<Volume> {
        self.volumes.lock().get(conversation).cloned().unwrap_or_default()
    }

    /// The conversation whose HOME belongs to this platform and id, also if it has been deleted.
    pub fn home_owner(&self, identity: &Identity) -> Option<Name> {
        self.volumes
            .lock()
            .iter()
            .find(|(_, volumes)| volumes.iter().any(|it| it.identity == *identity))
            .map(|(name, _)| name.clone())
    }

    pub fn has_homes(&self) -> bool {
        !self.volumes.lock().is_empty()
    }

    pub fn all_volumes(&self) -> BTreeMap<Name, Vec<Volume>> {
        self.volumes.lock().clone()
    }

    /// Replaces all of a conversation's volumes, in one step.
    pub async fn set_volumes(&self, conversation: &Name, volumes: Vec<Volume>) -> Result<(), Refusal> {
        let (name, rows) = (conversation.to_string(), volumes.clone());
        let saved = self.database.commit(move |db| {
            db.execute("DELETE FROM volumes WHERE conversation = ?1", [&name])?;
            rows.iter().try_for_each(|Volume { name: volume, holds, identity }| {
                let row = [&name, volume, holds.word(), &identity.platform, &identity.id];
                db.execute("INSERT INTO volumes VALUES (?1, ?2, ?3, ?4, ?5)", row).map(drop)
            })
        });
        saved.await.map_err(storage_failed)?;
        let mut all = self.volumes.lock();
        if volumes.is_empty() {
            all.remove(conversation)
        } else {
            all.insert(conversation.clone(), volumes)
        };
        Ok(())
    }
}
