//! Ties the state folder, the database, the HOMEs and the workspace root together, so that a changed path is noticed
//! before it becomes a second, empty install.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use berth_host::{
    files::{private_folder, replace_file},
    layout::{Layout, MARKER},
};
use berth_specs::json::to_json;
use serde::{Deserialize, Serialize};

use crate::state::Offline;

/// In a state folder, while a move is under way.
pub const JOURNAL: &str = "move.json";
/// In a state folder that has been moved: where to.
pub const MOVED: &str = "MOVED";
/// The store's fact that repeats the marker.
pub const FACT: &str = "paths";

/// Where one install's parts were when it last ran or was moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub install: String,
    pub state: PathBuf,
    pub database: PathBuf,
    pub workspaces: PathBuf,
    /// Version 0.1 had none.
    pub homes: Option<PathBuf>,
}

impl Marker {
    pub fn of(layout: &Layout, install: &str) -> Self {
        let Layout {
            state,
            database,
            workspaces,
            homes,
            ..
        } = layout.clone();
        Self {
            install: install.into(),
            state,
            database,
            workspaces,
            homes: Some(homes),
        }
    }

    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(MARKER)).ok()?).ok()
    }

    pub fn write(&self) -> Result<()> {
        if let Some(homes) = &self.homes {
            private_folder(homes).with_context(|| format!("cannot create {}", homes.display()))?;
        }
        for folder in [&self.state, &self.workspaces]
            .into_iter()
            .chain(&self.homes)
            .filter(|folder| Self::read(folder).as_ref() != Some(self))
        {
            let written = fs::create_dir_all(folder)
                .and_then(|()| replace_file(&folder.join(MARKER), to_json(self).as_bytes(), 0o600));
            written.with_context(|| format!("cannot write in {}", folder.display()))?;
        }
        Ok(())
    }

    /// The settings that lead to this install.
    pub fn settings(&self) -> String {
        let Self {
            state,
            database,
            workspaces,
            homes,
            ..
        } = self;
        let homes = homes
            .as_ref()
            .map(|homes| format!(" BERTH_HOMES_DIR={}", homes.display()))
            .unwrap_or_default();
        format!(
            "BERTH_DIR={} BERTH_DB={} BERTH_WORKSPACE_DIR={}{homes}",
            state.display(),
            database.display(),
            workspaces.display()
        )
    }
}

/// Refuses a state folder that has been moved, or is in the middle of a move.
pub fn must_be_in_place(layout: &Layout) -> Result<()> {
    if let Ok(to) = fs::read_to_string(layout.state.join(MOVED)) {
        bail!(
            "{} has been moved. Set BERTH_DIR={}",
            layout.state.display(),
            to.trim()
        );
    } else if layout.state.join(JOURNAL).exists() {
        bail!("a move was interrupted. Finish it with: berth storage move --resume");
    }
    Ok(())
}

/// Refuses paths that do not belong to one install. Moving a whole part by hand is fine: it takes its marker.
pub fn check(layout: &Layout) -> Result<()> {
    must_be_in_place(layout)?;
    let Layout {
        state,
        workspaces,
        homes,
        database,
        ..
    } = layout;
    let facts = Offline::facts(layout)?;
    for folder in [state, homes, workspaces] {
        let Some(marker) = Marker::read(folder) else {
            continue;
        };
        if facts.is_empty() && marker.database == *database {
            bail!(
                "the database {} is missing or empty, and {} belongs to its install. If its disk is not mounted, mount it. If it \
                 is lost, put a copy back, or run `berth serve --recover`, which adopts every HOME into a new one",
                database.display(),
                folder.display()
            );
        } else if Some(&marker.install) != facts.get("install") {
            let what = format!(
                "{} belongs to an install whose database is not {}",
                folder.display(),
                database.display()
            );
            return Err(stray(&marker, &what));
        }
    }
    let Some(last) = facts
        .get(FACT)
        .and_then(|json| serde_json::from_str::<Marker>(json).ok())
    else {
        return Ok(());
    };
    if Marker::read(state).is_none() && Marker::read(&last.state).is_some() {
        return Err(stray(
            &last,
            &format!("the database's state folder is not {}", state.display()),
        ));
    }
    if Offline::has_conversations(layout)? {
        must_see_roots(layout, &last)?;
    }
    Ok(())
}

/// The install whose database is to be replaced, if any folder tells of one. Refuses paths with which a new
/// database would leave a part of it behind.
pub fn of_lost_database(layout: &Layout) -> Result<Option<Marker>> {
    let folders = [&layout.state, &layout.homes, &layout.workspaces];
    let Some(last) = folders.into_iter().find_map(|folder| Marker::read(folder)) else {
        return Ok(None);
    };
    if last.database != layout.database && last.database.exists() {
        let what = format!("the database is not {}", layout.database.display());
        return Err(stray(&last, &what));
    }
    must_see_roots(layout, &last)?;
    Ok(Some(last))
}

/// Empty folders in the place of a disk that is not mounted would pass for workspaces and HOMEs never made.
fn must_see_roots(layout: &Layout, last: &Marker) -> Result<()> {
    let mut roots = vec![("workspaces", &layout.workspaces)];
    if last.homes.is_some() {
        roots.push(("HOMEs", &layout.homes));
    }
    for (what, root) in roots {
        if Marker::read(root).is_none() {
            let what = format!("the {what} are not in {}", root.display());
            return Err(stray(last, &what));
        }
    }
    Ok(())
}

fn stray(marker: &Marker, what: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{what}. That install last ran with:\n  {}\nStart with those, move it with `berth storage move`, or pass --new-install to start afresh",
        marker.settings()
    )
}
