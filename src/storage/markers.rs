//! Ties the state folder, the database and the workspace root together, so that a changed path is noticed
//! before it becomes a second, empty install.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::{
    layout::{Layout, MARKER, replace_file},
    store::Offline,
    util::to_json,
};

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
}

impl Marker {
    pub fn of(layout: &Layout, install: &str) -> Self {
        let Layout { state, database, workspaces, .. } = layout.clone();
        Self { install: install.into(), state, database, workspaces }
    }

    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(MARKER)).ok()?).ok()
    }

    pub fn write(&self) -> Result<()> {
        for folder in [&self.state, &self.workspaces]
            .into_iter()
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
        let Self { state, database, workspaces, .. } = self;
        format!(
            "BERTH_DIR={} BERTH_DB={} BERTH_WORKSPACE_DIR={}",
            state.display(),
            database.display(),
            workspaces.display()
        )
    }
}

/// Refuses paths that do not belong to one install. Moving a whole part by hand is fine: it takes its marker.
pub fn check(layout: &Layout) -> Result<()> {
    let Layout { state, workspaces, .. } = layout;
    if let Ok(to) = fs::read_to_string(state.join(MOVED)) {
        bail!("{} has been moved. Set BERTH_DIR={}", state.display(), to.trim());
    } else if state.join(JOURNAL).exists() {
        bail!("a move was interrupted. Finish it with: berth storage move --resume");
    }
    let Offline { facts, has_homes, catalog } = Offline::read(layout)?;
    let last: Option<Marker> = facts.get(FACT).and_then(|json| serde_json::from_str(json).ok());
    let stray = |marker: &Marker, what: String| {
        bail!(
            "{what}. That install last ran with:\n  {}\nStart with those, move it with `berth storage move`, or pass --new-install to start afresh",
            marker.settings()
        )
    };
    for folder in [state, workspaces] {
        if let Some(marker) =
            Marker::read(folder).filter(|marker| Some(&marker.install) != facts.get("install"))
        {
            return stray(
                &marker,
                format!(
                    "{} belongs to an install whose database is not {}",
                    folder.display(),
                    layout.database.display()
                ),
            );
        }
    }
    let Some(last) = last else { return Ok(()) };
    if Marker::read(state).is_none() && Marker::read(&last.state).is_some() {
        return stray(&last, format!("the database's state folder is not {}", state.display()));
    } else if Marker::read(workspaces).is_none()
        && (has_homes || catalog.of_kind(berth_specs::Kind::Conversation).next().is_some())
    {
        return stray(&last, format!("the workspaces are not in {}", workspaces.display()));
    }
    Ok(())
}
