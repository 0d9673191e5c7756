//! What it takes to turn one state of a tree into another.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{Index, Node};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Added,
    Modified,
    /// With all that it holds.
    Removed,
    /// A folder in which something changes, or whose time does.
    Visited,
}

pub struct Step {
    /// Within the tree.
    pub path: PathBuf,
    pub change: Change,
    /// What is to be there, or what is removed.
    pub node: Node,
    /// All that a folder is to hold, if something is removed from it.
    pub only: Option<Vec<OsString>>,
}

/// Of folders, this says nothing about what they hold.
fn looks_the_same(old: &Node, new: &Node) -> bool {
    let (before, after) = (&old.meta, &new.meta);
    old.node_type == new.node_type
        && old.content == new.content
        && (before.mode, before.mtime, before.links) == (after.mode, after.mtime, after.links)
        && before.extended_attributes == after.extended_attributes
}

struct Comparison<'a> {
    index: &'a Index,
    selection: &'a [PathBuf],
    steps: Vec<Step>,
}

impl Index {
    /// The steps from `old` to `new`, in the order in which they are taken. Only what lies at or under one of the
    /// paths in `selection` changes. With no `new`, the tree is emptied.
    pub fn compare(
        &self,
        old: Option<&Node>,
        new: Option<&Node>,
        selection: &[PathBuf],
    ) -> Result<Vec<Step>> {
        let mut comparison = Comparison {
            index: self,
            selection,
            steps: Vec::new(),
        };
        comparison.folders(Path::new(""), old, new)?;
        Ok(comparison.steps)
    }
}

impl Comparison<'_> {
    fn is_selected(&self, path: &Path) -> bool {
        self.selection
            .iter()
            .any(|selected| path.starts_with(selected))
    }

    fn push(&mut self, path: &Path, change: Change, node: &Node) {
        self.steps.push(Step {
            path: path.to_owned(),
            change,
            node: node.clone(),
            only: None,
        });
    }

    /// Says whether there is anything at `path` afterwards.
    fn entries(&mut self, path: &Path, old: Option<&Node>, new: Option<&Node>) -> Result<bool> {
        let (old_folder, new_folder) = (old.filter(|it| it.is_dir()), new.filter(|it| it.is_dir()));
        if !self.is_selected(path) {
            let count = self.steps.len();
            if self
                .selection
                .iter()
                .any(|selected| selected.starts_with(path))
            {
                self.folders(path, old_folder, new_folder)?;
            }
            return Ok(old.is_some() || self.steps.len() > count);
        }
        match (old, new) {
            _ if new_folder.is_some() => self.folders(path, old_folder, new_folder)?,
            (Some(old), None) => self.push(path, Change::Removed, old),
            (None, Some(new)) => self.push(path, Change::Added, new),
            (Some(old), Some(new)) if !looks_the_same(old, new) => {
                self.push(path, Change::Modified, new)
            }
            _ => {}
        }
        Ok(new.is_some())
    }

    fn folders(&mut self, path: &Path, old: Option<&Node>, new: Option<&Node>) -> Result<()> {
        let is_selected = self.is_selected(path);
        let Some(node) = (if is_selected {
            new.or(old)
        } else {
            old.or(new)
        }) else {
            return Ok(());
        };
        let is_as_it_was = old.map_or(!is_selected, |old| looks_the_same(old, node));
        let change = match old {
            None => Change::Added,
            Some(old) if old.meta.mode != node.meta.mode => Change::Modified,
            Some(_) => Change::Visited,
        };
        let place = self.steps.len();
        self.push(path, change, node);
        if old.map(|it| it.subtree) != new.map(|it| it.subtree) {
            self.steps[place].only = self.children(path, old, new)?;
        }
        if is_as_it_was && self.steps.len() == place + 1 {
            self.steps.pop();
        }
        Ok(())
    }

    /// Returns the names that are left, if any is removed.
    fn children(
        &mut self,
        path: &Path,
        old: Option<&Node>,
        new: Option<&Node>,
    ) -> Result<Option<Vec<OsString>>> {
        let mut pairs = BTreeMap::<OsString, [Option<Node>; 2]>::new();
        for (side, folder) in [old, new].into_iter().enumerate() {
            for node in folder.map_or(Ok(Vec::new()), |folder| self.index.children(folder))? {
                let pair = pairs.entry(node.name().into_owned()).or_default();
                pair[side] = Some(node);
            }
        }
        let (mut left, mut has_removed) = (Vec::new(), false);
        for (name, [old, new]) in pairs {
            if self.entries(&path.join(&name), old.as_ref(), new.as_ref())? {
                left.push(name);
            } else {
                has_removed |= old.is_some();
            }
        }
        Ok(has_removed.then_some(left))
    }
}
