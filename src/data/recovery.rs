//! Opens the store, also after its database has been lost or damaged, and adopts the HOMEs that it does not know.
//!
//! This happens before the daemon serves anyone, so it may block.

use std::{collections::HashSet, fs, sync::Arc};

use anyhow::{Context, Result};
use berth_engines::{Holds, Kept, Place, home};
use berth_host::{
    files::{private_folder, replace_file, unless_missing},
    layout::Layout,
};
use berth_specs::{Event, Identity, Key, Name, Severity, counted, json::to_json};

use super::markers::{self, Marker};
use crate::state::{self, LostInstall, Offline, Store, other_name};

/// What the operator has allowed a start to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// Refuses paths that are not of one install.
    Usual,
    /// Takes the paths as they are.
    NewInstall,
    /// Replaces a database that is missing or damaged.
    Recover,
}

pub async fn open_store(layout: &Layout, start: Start) -> Result<Arc<Store>> {
    markers::must_be_in_place(layout)?;
    let store = match start {
        Start::Usual => {
            markers::check(layout)?;
            open(layout, None)?
        }
        Start::NewInstall => open(layout, Marker::read(&layout.state))?,
        Start::Recover => open_or_replace(layout)?,
    };
    let is_new = store.facts.get::<Marker>(markers::FACT).is_none();
    let had_secret = fs::read_to_string(layout.secret()).is_ok_and(|it| it == store.secret);

    // A start refuses a folder that lacks the marker which the database expects, so the markers come first.
    let marker = Marker::of(layout, &store.install);
    unless_missing(fs::remove_file(layout.state.join(markers::MOVED)))?;
    marker.write()?;
    store.facts.set(markers::FACT, to_json(&marker)).await?;
    if !had_secret {
        replace_file(&layout.secret(), store.secret.as_bytes(), 0o600)?;
    }

    let found = unknown_homes(layout, &store);
    let adopted = found.len();
    if adopted > 0 {
        store.kept.adopt(found).await?;
    }
    let tell = |severity, reason, message| {
        let event = Event::new(severity, &Key::runtime(), reason, message);
        store.history.record(event);
    };
    if is_new && store.facts.is_recovered() {
        tell(
            Severity::Warning,
            "Recovered",
            next_steps(adopted, had_secret),
        );
    } else if adopted > 0 {
        let conversations = counted(adopted, "conversation");
        let message = format!("adopted the HOMEs of {conversations}, which the database lacked");
        tell(Severity::Warning, "HomesAdopted", message);
    } else if is_new {
        let message = format!("created a new, empty install: {}", marker.settings());
        tell(Severity::Normal, "Installed", message);
    }
    Ok(store)
}

/// A new database keeps the id and the secret of the `earlier` install, so that its containers and their runs
/// stay its own.
fn open(layout: &Layout, earlier: Option<Marker>) -> Result<Arc<Store>> {
    let lost = earlier.map(|marker| LostInstall {
        install: marker.install,
        secret: fs::read_to_string(layout.secret()).ok(),
    });
    private_folder(&layout.state)
        .with_context(|| format!("cannot create {}", layout.state.display()))?;
    Store::open(layout, lost.as_ref())
}

/// A database that is sound is opened as at any other start.
fn open_or_replace(layout: &Layout) -> Result<Arc<Store>> {
    let mut is_damaged = Offline::is_damaged(layout);
    if !is_damaged && !Offline::facts(layout)?.is_empty() {
        match markers::check(layout).and_then(|()| open(layout, None)) {
            // Its pages are in order, but what they hold is not.
            Err(error) if state::is_damage(&error) => is_damaged = true,
            opened => return opened,
        }
    }
    let earlier = markers::of_lost_database(layout)?;
    if is_damaged {
        let aside = state::set_aside(&layout.database)?;
        tracing::warn!("the damaged database is now {}", aside.display());
    }
    open(layout, earlier)
}

/// What the operator is told after a recovery.
fn next_steps(adopted: usize, has_secret: bool) -> String {
    let mut message = format!(
        "made a new database, and adopted the HOMEs of {}. Each goes to the record with its platform and id; one \
         that is in a volume or a claim follows once its record is back under the same name. \
         Apply your specs again, unless the daemon follows a folder, and create new tokens",
        counted(adopted, "conversation")
    );
    if !has_secret {
        message += ". Containers that are up cannot be reached any more, so they are stopped once --grace has passed";
    }
    message
}

/// The HOMEs on disk that the store has no record of.
fn unknown_homes(layout: &Layout, store: &Store) -> Vec<Kept> {
    let mut found = Vec::new();
    let mut names_given = HashSet::new();
    for entry in fs::read_dir(&layout.homes).into_iter().flatten().flatten() {
        let Ok(folder) = entry.file_name().to_string_lossy().parse::<Name>() else {
            continue;
        };
        if store.kept.in_folder(&folder).is_some() {
            continue;
        }
        let identity = match home::owner(layout, &folder) {
            Ok(identity) => identity,
            Err(error) => {
                tracing::warn!(
                    "{} is not adopted, since it does not say whose it is: {error}",
                    entry.path().display()
                );
                continue;
            }
        };
        let name = name_for(store, &folder, &identity, &names_given);
        names_given.insert(name.clone());
        let mut kept = Kept {
            name,
            identity,
            folder,
            former_names: Vec::new(),
            trees: Vec::new(),
        };
        for holds in Holds::HOMES {
            if layout.home_folder(&kept.folder, holds.word()).is_dir() {
                kept.set_place(holds, Some(Place::Folder));
            }
        }
        found.push(kept);
    }
    found
}

/// The name of the record with this platform and id, or else the folder's, or else one that is made up.
fn name_for(store: &Store, folder: &Name, identity: &Identity, given: &HashSet<Name>) -> Name {
    let catalog = store.catalog();
    for name in catalog.with_identity(identity).into_iter().chain([folder]) {
        let is_anothers = catalog
            .settings(name)
            .is_some_and(|settings| settings.identity != *identity);
        if !is_anothers && store.kept.named(name).is_none() && !given.contains(name) {
            return name.clone();
        }
    }
    other_name(folder, identity)
}
