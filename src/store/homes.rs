//! Which HOME volumes should exist. Without this, one that has vanished would look like one not yet made.

use std::collections::BTreeMap;

use berth_specs::*;
use rusqlite::Connection;

use super::{Store, rows, storage_failed};

#[derive(Clone, Debug, PartialEq)]
pub struct Home {
    pub volume: String,
    pub identity: Identity,
}

pub(super) fn load(connection: &Connection) -> anyhow::Result<BTreeMap<Name, Vec<Home>>> {
    let mut homes = BTreeMap::<Name, Vec<Home>>::new();
    for [conversation, volume, platform, id] in
        rows(connection, "SELECT conversation, volume, platform, id FROM homes")?
    {
        let name = |text: String| text.parse::<Name>().map_err(anyhow::Error::msg);
        homes
            .entry(name(conversation)?)
            .or_default()
            .push(Home { volume, identity: Identity { platform: name(platform)?, id } });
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

    pub async fn add_home(&self, conversation: &Name, home: Home) -> Result<(), Refusal> {
        let Home { volume, identity } = home.clone();
        let row = [conversation.to_string(), volume, identity.platform.to_string(), identity.id];
        let saved = self
            .database
            .commit(move |db| db.execute("REPLACE INTO homes VALUES (?1, ?2, ?3, ?4)", row).map(drop));
        saved.await.map_err(storage_failed)?;
        let mut homes = self.homes.lock();
        let homes = homes.entry(conversation.clone()).or_default();
        homes.retain(|other| other.volume != home.volume);
        homes.push(home);
        Ok(())
    }
}
