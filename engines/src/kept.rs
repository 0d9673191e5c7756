//! What a conversation keeps, and where. A HOME or a workspace is called a tree.

use berth_host::hashing::digest;
use berth_specs::{EngineChoice, Identity, Name, Role, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Known;

/// One conversation's storage. It outlives the record, until a purge.
#[derive(Clone, Debug, PartialEq)]
pub struct Kept {
    /// What its record is called, or was last.
    pub name: Name,
    pub identity: Identity,
    /// What its folders are called: the name under which it first kept anything.
    pub folder: Name,
    /// Runs and containers from before a rename may still go by these.
    pub former_names: Vec<Name>,
    /// Those that have been made. A workspace on the host is not among them.
    pub trees: Vec<Tree>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    pub holds: Holds,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holds {
    Home,
    /// An admin's turns have a HOME that no member has ever written.
    #[serde(rename = "admin")]
    AdminHome,
    Workspace,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// On this host.
    Folder,
    /// A volume of Podman or Docker, which version 0.1 made and which has not been moved yet.
    Volume(String),
    /// A claim on the cluster.
    Claim(String),
}

impl Holds {
    pub const HOMES: [Self; 2] = [Self::Home, Self::AdminHome];
    pub const ALL: [Self; 3] = [Self::Home, Self::AdminHome, Self::Workspace];

    pub fn home_of(role: Role) -> Self {
        if role == Role::Admin {
            Self::AdminHome
        } else {
            Self::Home
        }
    }

    /// In the name of a folder or a claim.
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
        f.write_str(match self {
            Self::Home => "HOME",
            Self::AdminHome => "admins' HOME",
            Self::Workspace => "workspace",
        })
    }
}

impl Place {
    /// The engine that holds it, given the one that holds volumes. `None` for a folder.
    pub fn holder(&self, of_volumes: impl FnOnce() -> Option<Known>) -> Option<EngineChoice> {
        match self {
            Self::Folder => None,
            Self::Volume(_) => Some(of_volumes().map_or(EngineChoice::Auto, |known| known.name)),
            Self::Claim(_) => Some(EngineChoice::Kubernetes),
        }
    }

    /// The engine's name for it.
    pub fn volume(&self) -> Option<&str> {
        match self {
            Self::Folder => None,
            Self::Volume(name) | Self::Claim(name) => Some(name),
        }
    }
}

impl Kept {
    pub fn place(&self, holds: Holds) -> Option<&Place> {
        self.trees
            .iter()
            .find(|tree| tree.holds == holds)
            .map(|tree| &tree.place)
    }

    pub fn set_place(&mut self, holds: Holds, place: Option<Place>) {
        self.trees.retain(|tree| tree.holds != holds);
        self.trees.extend(place.map(|place| Tree { holds, place }));
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        [&self.name].into_iter().chain(&self.former_names)
    }

    pub fn goes_by(&self, name: &str) -> bool {
        self.names().any(|own| **own == *name)
    }

    pub fn has_old_volume(&self) -> bool {
        self.trees
            .iter()
            .any(|tree| matches!(tree.place, Place::Volume(_)))
    }

    /// A thread's own name, which is also that of the folder in which its runs on the host start.
    pub fn thread_name(&self, thread: &str) -> Name {
        let Identity { platform, id } = &self.identity;
        Name::with_suffix(
            &self.folder,
            &digest(&[&self.folder, platform, id, thread])[..20],
        )
    }
}

/// One of this install's volumes or claims, as its engine lists it.
pub struct ListedVolume {
    pub place: Place,
    /// What the folders of its conversation are called.
    pub folder: Name,
    /// Those that version 0.1 made do not say.
    pub identity: Option<Identity>,
    pub created: Option<Timestamp>,
    /// A claim takes its whole size, however full it is.
    pub capacity: Option<u64>,
}

impl ListedVolume {
    pub fn name(&self) -> &str {
        self.place.volume().unwrap_or_default()
    }

    /// Its name says that, just before the install's id.
    pub fn holds(&self) -> Option<Holds> {
        let word = self.name().rsplit('-').nth(1)?;
        Holds::ALL.into_iter().find(|holds| holds.word() == word)
    }
}
