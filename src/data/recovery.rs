//! Opens the store, also after its database has been lost or damaged, and adopts the HOMEs that it does not know.

use std::{collections::HashSet, fs, sync::Arc};

use anyhow::Result;
use berth_engines::{Holds, Kept, Place, home};
use berth_host::{
    files::{private_folder, replace_file, unless_missing},
    layout::Layout,
};
use berth_specs::{Event, Key, Name, Severity, counted, json::to_json};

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
    let store = match open(layout, start) {
        Err(error) if start == Start::Recover && state::is_damage(&error) => {
            set_aside(layout)?;
            open(layout, start)?
        }
        opened => opened?,
    };
    let marker = Marker::of(layout, &store.install);
    let is_new = store.facts.get::<Marker>(markers::FACT).is_none();
    unless_missing(fs::remove_file(layout.state.join(markers::MOVED)))?;
    store.facts.set(markers::FACT, to_json(&marker)).await?;
    marker.write()?;
    if fs::read_to_string(layout.secret()).ok().as_ref() != Some(&store.secret) {
        replace_file(&layout.secret(), store.secret.as_bytes(), 0o600)?;
    }

    let found = unknown_homes(layout, &store);
    let adopted = counted(found.len(), "conversation");
    let tell = |severity, reason, message| {
        store
            .history
            .record(Event::new(severity, &Key::runtime(), reason, message))
    };
    if is_new && store.facts.is_recovered() {
        let message = format!(
            "made a new database, and adopted the HOMEs of {adopted}. Each goes to the record with its platform and id. \
             Apply your specs again, unless the daemon follows a folder, and create new tokens"
        );
        tell(Severity::Warning, "Recovered", message);
    } else if !found.is_empty() {
        tell(
            Severity::Warning,
            "HomesAdopted",
            format!("adopted the HOMEs of {adopted}, which the database lacked"),
        );
    } else if is_new {
        tell(
            Severity::Normal,
            "Installed",
            format!("created a new, empty install: {}", marker.settings()),
        );
    }
    if !found.is_empty() {
        store.kept.adopt(found).await?;
    }
    Ok(store)
}

fn open(layout: &Layout, start: Start) -> Result<Arc<Store>> {
    if start == Start::Recover && Offline::is_damaged(layout) {
        set_aside(layout)?;
    }
    // The new database keeps the install's id and secret, so that its containers and their runs stay its own.
    let witnesses = match start {
        Start::Usual => vec![],
        Start::NewInstall => vec![&layout.state],
        Start::Recover => vec![&layout.state, &layout.homes, &layout.workspaces],
    };
    let marker = witnesses
        .into_iter()
        .find_map(|folder| Marker::read(folder));
    let lost = marker.map(|marker| LostInstall {
        install: marker.install,
        secret: fs::read_to_string(layout.secret()).ok(),
    });
    if start == Start::Usual || (start == Start::Recover && !Offline::facts(layout)?.is_empty()) {
        markers::check(layout)?;
    }
    private_folder(&layout.state)
        .map_err(|error| anyhow::anyhow!("cannot create {}: {error}", layout.state.display()))?;
    Store::open(layout, lost.as_ref())
}

fn set_aside(layout: &Layout) -> Result<()> {
    let aside = state::set_aside(&layout.database)?;
    tracing::warn!("the damaged database is now {}", aside.display());
    Ok(())
}

/// The HOMEs on disk that the store has no record of.
fn unknown_homes(layout: &Layout, store: &Store) -> Vec<Kept> {
    let catalog = store.catalog();
    let (mut found, mut names) = (Vec::new(), HashSet::new());
    for entry in fs::read_dir(&layout.homes).into_iter().flatten().flatten() {
        let Some(folder) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse::<Name>().ok())
        else {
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
        let is_free = |name: &&Name| {
            let is_anothers = catalog
                .settings(name)
                .is_some_and(|settings| settings.identity != identity);
            !is_anothers && store.kept.named(name).is_none() && !names.contains(*name)
        };
        let name = catalog
            .with_identity(&identity)
            .into_iter()
            .chain([&folder])
            .find(is_free)
            .cloned();
        let name = name.unwrap_or_else(|| other_name(&folder, &identity));
        names.insert(name.clone());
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
