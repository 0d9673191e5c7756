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

/// What is kept under one name. After a reset of its HOME, that may be no volume and only folders.
#[derive(Clone)]
pub(super) struct Kept {
    owner: Identity,
    volumes: Vec<Volume>,
}

pub(super) fn load(connection: &Connection) -> anyhow::Result<BTreeMap<Name, Kept>> {
    let name = |text: String| text.parse::<Name>().map_err(anyhow::Error::msg);
    let mut all = BTreeMap::new();
    for [conversation, platform, id] in rows(connection, "SELECT conversation, platform, id FROM owners")? {
        all.insert(
            name(conversation)?,
            Kept { owner: Identity { platform: name(platform)?, id }, volumes: Vec::new() },
        );
    }
    for [conversation, volume, holds] in rows(connection, "SELECT conversation, name, holds FROM volumes")? {
        let holds =
            [Holds::Home, Holds::AdminHome, Holds::Workspace].into_iter().find(|it| it.word() == holds);
        let known = all.get_mut(&name(conversation)?).zip(holds);
        let (kept, holds) = known.with_context(|| format!("the record of the volume {volume} is damaged"))?;
        kept.volumes.push(Volume { name: volume, holds, identity: kept.owner.clone() });
    }
    Ok(all)
}

impl Store {
    pub fn volumes_of(&self, conversation: &Name) -> Vec<Volume> {
        self.kept.lock().get(conversation).map(|kept| kept.volumes.clone()).unwrap_or_default()
    }

    pub fn all_volumes(&self) -> BTreeMap<Name, Vec<Volume>> {
        self.kept.lock().iter().map(|(name, kept)| (name.clone(), kept.volumes.clone())).collect()
    }

    pub fn has_homes(&self) -> bool {
        self.kept.lock().values().any(|kept| !kept.volumes.is_empty())
    }

    /// The platform and id whose storage is kept under the name, also if the conversation has been deleted.
    pub fn owner(&self, conversation: &Name) -> Option<Identity> {
        Some(self.kept.lock().get(conversation)?.owner.clone())
    }

    pub fn owners(&self) -> BTreeMap<Name, Identity> {
        self.kept.lock().iter().map(|(name, kept)| (name.clone(), kept.owner.clone())).collect()
    }

    pub fn home_owner(&self, identity: &Identity) -> Option<Name> {
        self.kept.lock().iter().find(|(_, kept)| kept.owner == *identity).map(|(name, _)| name.clone())
    }

    /// Replaces all of a conversation's volumes, in one step.
    pub async fn set_volumes(&self, conversation: &Name, volumes: Vec<Volume>) -> Result<(), Refusal> {
        let owner =
            volumes.first().map(|volume| volume.identity.clone()).or_else(|| self.owner(conversation));
        self.keep(conversation, owner.map(|owner| Kept { owner, volumes })).await
    }

    /// Frees the name for any platform and id.
    pub async fn disown(&self, conversation: &Name) -> Result<(), Refusal> {
        self.keep(conversation, None).await
    }

    async fn keep(&self, conversation: &Name, kept: Option<Kept>) -> Result<(), Refusal> {
        let (name, rows) = (conversation.to_string(), kept.clone());
        let saved = self.database.commit(move |db| {
            db.execute("DELETE FROM owners WHERE conversation = ?1", [&name])?;
            db.execute("DELETE FROM volumes WHERE conversation = ?1", [&name])?;
            let Some(Kept { owner, volumes }) = rows else { return Ok(()) };
            db.execute("INSERT INTO owners VALUES (?1, ?2, ?3)", [&*name, &owner.platform, &owner.id])?;
            let insert = |it: &Volume| {
                db.execute("INSERT INTO volumes VALUES (?1, ?2, ?3)", [&name, &it.name, it.holds.word()])
            };
            volumes.iter().try_for_each(|volume| insert(volume).map(drop))
        });
        saved.await.map_err(storage_failed)?;
        match kept {
            Some(kept) => self.kept.lock().insert(conversation.clone(), kept),
            None => self.kept.lock().remove(conversation),
        };
        Ok(())
    }
}
