//! Reads a backup's entries, and hands each to the conversation that it belongs to.

use std::{collections::BTreeMap, io::Read, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use berth_engines::Kept;
use berth_specs::Name;
use berth_supervisor::files::{ArchiveReader, Entry};

use super::unpack::{StagedTree, Unpacker};
use crate::data::{
    Storage,
    archive::{Manifest, NOTES, Part, read_notes},
};

/// All that has been unpacked.
#[derive(Default)]
pub struct Staged {
    pub conversations: BTreeMap<Name, BTreeMap<Part, StagedTree>>,
    /// What the backup lacks, or could not be written here.
    pub lacks: Vec<String>,
    pub notes: Vec<String>,
}

impl Staged {
    fn add(&mut self, unpacker: Unpacker) -> Result<()> {
        let name = unpacker.name().clone();
        let unpacked = unpacker.finish()?;
        self.lacks.extend(unpacked.lacks);
        self.notes.extend(unpacked.note);
        self.conversations.insert(name, unpacked.trees);
        Ok(())
    }
}

impl Storage {
    /// Unpacks the conversations that have `targets`, and reads on to the end of the backup's notes.
    pub(super) fn stage(
        &self,
        archive: &mut ArchiveReader<impl Read>,
        manifest: &Manifest,
        targets: &BTreeMap<Name, Arc<Kept>>,
        only: Option<&Name>,
    ) -> Result<Staged> {
        let mut staged = Staged::default();
        let mut current: Option<Unpacker> = None;
        while let Some(entry) = next_tree_entry(archive)? {
            let path = entry.path.clone();
            let (name, part, inner) = locate(&path)?;
            let Some(kept) = targets.get(&name) else {
                continue;
            };
            if let Some(previous) = current.take_if(|current| *current.name() != name) {
                staged.add(previous)?;
            }
            ensure!(
                !staged.conversations.contains_key(&name),
                "it holds {name} twice"
            );
            current
                .get_or_insert_with(|| Unpacker::new(self, &name, kept, manifest.format))
                .add(part, inner, entry, archive, None)
                .with_context(|| format!("the {} of {name}", part.holds()))?;
        }
        if let Some(last) = current {
            staged.add(last)?;
        }
        staged
            .lacks
            .extend(recorded_lacks(archive, manifest, only)?);
        Ok(staged)
    }
}

/// `None` at the notes, which follow the last tree.
fn next_tree_entry(archive: &mut ArchiveReader<impl Read>) -> Result<Option<Entry>> {
    let entry = archive.next_entry()?.context("it ends early")?;
    Ok((entry.path != Path::new(NOTES)).then_some(entry))
}

pub(super) fn locate(path: &Path) -> Result<(Name, Part, &Path)> {
    Part::of(path).with_context(|| {
        format!(
            "it holds {}, which belongs to no conversation",
            path.display()
        )
    })
}

/// What the backup says that it lacks, of all conversations or of `only` one.
fn recorded_lacks(
    archive: &mut ArchiveReader<impl Read>,
    manifest: &Manifest,
    only: Option<&Name>,
) -> Result<Vec<String>> {
    let mut lacks = read_notes(archive)?;
    // The notes of format 1 do not start with a conversation's name, so any of them may apply.
    if let Some(only) = only
        && manifest.format != 1
    {
        let prefix = format!("{only}: ");
        lacks.retain(|lack| lack.starts_with(&prefix));
    }
    Ok(lacks)
}
