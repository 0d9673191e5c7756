//! What differs between two snapshots, or between one and the present files.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use berth_client::api::{ChangeKind, Changes, FileChange, SnapshotPart};
use berth_specs::{Name, Refusal, Text, Timestamp};
use serde::{Deserialize, Serialize};

use super::top_of;
use crate::{
    data::{Storage, archive::Part},
    repository::{Change, Index, Snapshot, Step},
};

const MOST_LISTED: usize = 10_000;

/// The paths that are meant in each tree. The empty path is all of it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Selection {
    home: Vec<PathBuf>,
    workspace: Vec<PathBuf>,
}

impl Selection {
    pub fn new(only: Option<SnapshotPart>, paths: &[Text]) -> Result<Self, String> {
        let mut selection = Self::default();
        for path in paths {
            let (list, inner) = match Path::new(&**path).strip_prefix("~") {
                Ok(_) if only == Some(SnapshotPart::Workspace) => {
                    return Err(format!("`{path}` is not in the workspace"));
                }
                Ok(inner) => (&mut selection.home, inner),
                Err(_) if only == Some(SnapshotPart::Home) => {
                    (&mut selection.home, Path::new(&**path))
                }
                Err(_) => (&mut selection.workspace, Path::new(&**path)),
            };
            let steps = inner.components().filter(|step| *step != Component::CurDir);
            if path.is_empty()
                || !steps
                    .clone()
                    .all(|step| matches!(step, Component::Normal(_)))
            {
                return Err(format!(
                    "`{path}` has to be a path from the workspace, or one from HOME after a quoted `~/`, with no `..`"
                ));
            }
            list.push(steps.collect());
        }
        if paths.is_empty() {
            selection
                .home
                .extend((only != Some(SnapshotPart::Workspace)).then(PathBuf::new));
            selection
                .workspace
                .extend((only != Some(SnapshotPart::Home)).then(PathBuf::new));
        }
        Ok(selection)
    }

    pub fn whole(only: Option<SnapshotPart>) -> Self {
        Self::new(only, &[]).unwrap_or_default()
    }

    pub fn is_partial(&self) -> bool {
        self.home
            .iter()
            .chain(&self.workspace)
            .any(|path| !path.is_empty())
    }

    pub fn has_workspace(&self) -> bool {
        !self.workspace.is_empty()
    }

    /// The first of its paths that neither snapshot has, which is then most likely mistyped.
    pub(super) fn first_unknown(
        &self,
        index: &Index,
        snapshots: [&Snapshot; 2],
    ) -> Result<Option<&Path>> {
        for (part, paths) in self.by_part(snapshots[0]) {
            for path in paths.iter().filter(|path| !path.is_empty()) {
                let whole = Path::new(part.word()).join(path);
                if !index.has(snapshots[0], &whole)? && !index.has(snapshots[1], &whole)? {
                    return Ok(Some(path));
                }
            }
        }
        Ok(None)
    }

    fn by_part(&self, snapshot: &Snapshot) -> [(Part, &[PathBuf]); 2] {
        [
            (Part::Home, &self.home),
            (workspace_of(snapshot), &self.workspace),
        ]
    }
}

/// The workspace that the conversation was using.
pub fn workspace_of(snapshot: &Snapshot) -> Part {
    if snapshot.details.subject.is_some() {
        Part::SharedWorkspace
    } else {
        Part::Workspace
    }
}

/// The steps for each tree that has any.
pub struct Plan(pub BTreeMap<Part, Vec<Step>>);

impl Plan {
    pub fn new(
        index: &Index,
        old: &Snapshot,
        new: &Snapshot,
        selection: &Selection,
    ) -> Result<Self> {
        let mut plan = BTreeMap::new();
        for (part, paths) in selection.by_part(old) {
            let before = index.child(&Index::root(old), part.word())?;
            let after = index.child(&Index::root(new), part.word())?;
            // A tree that could not be read was not empty.
            if !paths.is_empty() && (after.is_some() || new.details.lacks.is_empty()) {
                plan.insert(part, index.compare(before.as_ref(), after.as_ref(), paths)?);
            }
        }
        plan.retain(|_, steps| !steps.is_empty());
        Ok(Self(plan))
    }

    pub fn changes(&self) -> Changes {
        let mut changes = Changes::default();
        for (part, steps) in &self.0 {
            for step in steps.iter().filter(|step| !step.path.is_empty()) {
                let change = match step.change {
                    Change::Added => ChangeKind::Added,
                    Change::Modified => ChangeKind::Modified,
                    Change::Removed => ChangeKind::Removed,
                    Change::Visited => continue,
                };
                changes.total += 1;
                if changes.items.len() < MOST_LISTED {
                    let start = if *part == Part::Home { "~/" } else { "" };
                    let end = if step.node.is_dir() { "/" } else { "" };
                    changes.items.push(FileChange {
                        path: format!("{start}{}{end}", step.path.display()),
                        change,
                    });
                }
            }
        }
        changes
    }
}

impl Storage {
    /// From the snapshot `from` to the snapshot `to`, or to the present files.
    pub async fn diff_snapshots(
        self: &Arc<Self>,
        name: &Name,
        from: String,
        to: Option<String>,
    ) -> Result<Changes, Refusal> {
        self.with_files(name, move |storage, kept| {
            let album = storage.album(kept, storage.keep_free())?;
            let old = album.find(&from)?;
            let new = match to {
                Some(id) => album.find(&id)?.clone(),
                None => storage.live_draft(
                    &album,
                    &mut storage.open_trees(kept, top_of).0,
                    Timestamp::now(),
                )?,
            };
            Ok(Plan::new(
                &album.repository.index()?,
                old,
                &new,
                &Selection::whole(None),
            )?
            .changes())
        })
        .await
    }
}
