//! Trees that an engine holds: claims on a cluster, and the volumes in which version 0.1 kept HOMEs.

use berth_specs::{Identity, Name, Timestamp};

use crate::state::Holds;

/// One of this install's volumes or claims, as its engine lists it.
pub struct ListedVolume {
    pub name: String,
    /// What the folders of its conversation are called.
    pub folder: Name,
    /// Those that version 0.1 made do not say.
    pub identity: Option<Identity>,
    pub created: Option<Timestamp>,
    /// A claim takes its whole size, however full it is.
    pub capacity: Option<u64>,
}

impl ListedVolume {
    /// Its name says that, just before the install's id.
    pub fn holds(&self) -> Option<Holds> {
        let word = self.name.rsplit('-').nth(1)?;
        Holds::ALL.into_iter().find(|holds| holds.word() == word)
    }
}

/// A claim's name. `tag` sets it apart from others of the same conversation.
pub fn claim_name(folder: &Name, tag: Option<&str>, holds: Holds, install: &str) -> String {
    let tag = tag.map(|tag| format!("-{tag}")).unwrap_or_default();
    format!("berth-{folder}{tag}-{}-{install}", holds.word())
}
