//! Which HOME volumes should exist. Without this, one that has vanished would look like one not yet made.

use std::collections::BTreeMap;

use berth_specs::*;
use rusqlite::Connection;

use super::{Store, rows, storage_failed};

#[derive(Clone, Debug, PartialEq)]
pub struct Home {
    pub volume: String,
    /// An admin's turns have a HOME that no member has ever written.
    pub admin: bool,
    pub identity: Identity,
}

pub(super) fn load(connection: &Connection) -> anyhow::Result<BTreeMap<Name, Vec<Home>>> {
    let mut homes = BTreeMap::<Name, Vec<Home>>::new();
    for [conversation, volume, role, platform, id] in
        rows(connection, "SELECT conversation, volume, role, platform, id FROM homes")?
    {
        let name = |text: String| text.parse::<Name>().map_err(anyhow::Error::msg);
        homes.entry(name(conversation)?).or_default().push(Home {
            volume,
            admin: role == Role::Admin.as_str(),
            identity: Identity { platform: name(platform)?, id },
        });
    }
    Ok(homes)
}

impl Store {
    pub fn homes_of(&self, conversation: &Name) -> Vec<Home> {
        self.homes.lock().get(conversation).cloned().unwrap_or_default()
    }

    /// The conversation whose HOME belongs to this platform and id, also if it has been deleted.
    pub fn home_owner(&self, identity: &Identity) -> Option<Name> {
        self.homes
            .lock()
            .iter()
            .find(|(_, homes)| homes.iter().any(|home| home.identity == *identity))
            .map(|(name, _)| name.clone())
    }

    pub fn has_homes(&self) -> bool {
        !self.homes.lock().is_empty()
    }

    pub fn all_homes(&self) -> BTreeMap<Name, Vec<Home>> {
        self.homes.lock().clone()
    }

    /// Replaces all of a conversation's HOMEs, in one step.
    pub async fn set_homes(&self, conversation: &Name, homes: Vec<Home>) -> Result<(), Refusal> {
        let (name, rows) = (conversation.to_string(), homes.clone());
        let saved = self.database.commit(move |db| {
            db.execute("DELETE FROM homes WHERE conversation = ?1", [&name])?;
            rows.iter().try_for_each(|Home { volume, admin, identity }| {
                let role = if *admin { Role::Admin } else { Role::Standard };
                let row = [&name, volume, role.as_str(), &identity.platform, &identity.id];
                db.execute("INSERT INTO homes VALUES (?1, ?2, ?3, ?4, ?5)", row).map(drop)
            })
        });
        saved.await.map_err(storage_failed)?;
        let mut all = self.homes.lock();
        if homes.is_empty() {
            all.remove(conversation)
        } else {
            all.insert(conversation.clone(), homes)
        };
        Ok(())
    }
}
