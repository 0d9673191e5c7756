//! What an engine still has and Berth no longer needs. It is on record until its removal has been confirmed.

use std::sync::Arc;

use berth_engines::Place;
use berth_host::{blocking, files::storage_failed};
use berth_specs::{EngineChoice, Name, Refusal, json::to_json};
use serde::{Deserialize, Serialize};

use super::{database::Database, kept::KeptStorage, tables::rows};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Discarded {
    Volume(String),
    Claim(String),
    /// On an engine that the Runtime no longer names.
    Container {
        name: String,
        engine: EngineChoice,
        socket: std::path::PathBuf,
    },
}

impl Discarded {
    pub fn of(place: &Place) -> Option<Self> {
        match place {
            Place::Folder => None,
            Place::Volume(name) => Some(Self::Volume(name.clone())),
            Place::Claim(name) => Some(Self::Claim(name.clone())),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Volume(name) | Self::Claim(name) | Self::Container { name, .. } => name,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Volume(_) => "volume",
            Self::Claim(_) => "claim",
            Self::Container { .. } => "container",
        }
    }
}

pub struct DiscardList {
    database: Database,
    kept: Arc<KeptStorage>,
}

impl DiscardList {
    pub(super) fn new(database: &Database, kept: Arc<KeptStorage>) -> Self {
        Self {
            database: database.clone(),
            kept,
        }
    }

    /// A volume is discarded before a tree leaves it, or as a restore makes it. For as long as a tree is in
    /// it, that means nothing.
    pub async fn add(&self, conversation: &Name, thing: &Discarded) -> Result<(), Refusal> {
        let row = [to_json(thing), conversation.to_string()];
        self.database
            .execute("REPLACE INTO discarded VALUES (?1, ?2)", row)
            .await
            .map_err(storage_failed)
    }

    /// Takes it off the list.
    pub async fn settle(&self, thing: &Discarded) -> Result<(), Refusal> {
        let row = [to_json(thing)];
        self.database
            .execute("DELETE FROM discarded WHERE thing = ?1", row)
            .await
            .map_err(storage_failed)
    }

    /// Each thing that is to be removed, with the conversation that it was made for.
    pub async fn all(&self) -> Result<Vec<(Name, Discarded)>, Refusal> {
        let database = self.database.clone();
        let read =
            move || database.read(|db| rows(db, "SELECT conversation, thing FROM discarded"));
        let mut all = Vec::new();
        for [conversation, thing] in blocking(read).await.map_err(storage_failed)? {
            let thing: Discarded = serde_json::from_str(&thing).map_err(storage_failed)?;
            if !self
                .kept
                .has_tree(|place| place.volume() == Some(thing.name()))
            {
                all.push((conversation.parse().map_err(storage_failed)?, thing));
            }
        }
        Ok(all)
    }
}
