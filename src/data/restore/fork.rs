//! Gives a new conversation a copy of another's files. The copy is staged and put in place as a restored one is.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use berth_engines::Kept;
use berth_specs::{Event, Identity, Key, Kind, Name, Reason, Refusal, Severity};
use berth_supervisor::files::{Entry, Sink};
use tokio::runtime::Handle;

use super::{
    stage::locate,
    unpack::{StagedTree, Unpacker},
};
use crate::{
    data::{
        Storage,
        archive::{FORMAT, Part},
        intents::Intent,
        remove_tree,
        snapshots::{as_refusal, workspace_of},
    },
    repository::Index,
};

/// Takes entries whose paths are as in an archive.
struct Staging<'a>(Unpacker<'a>);

impl Staging<'_> {
    fn stage(
        &mut self,
        entry: &Entry,
        content: &mut dyn Read,
        original: Option<&File>,
    ) -> io::Result<()> {
        let added = locate(&entry.path)
            .and_then(|(_, part, inner)| self.0.add(part, inner, entry.clone(), content, original));
        added.map_err(|error| io::Error::other(format!("{error:#}")))
    }
}

impl Sink for Staging<'_> {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        self.stage(entry, content, None)
    }

    fn add_file(
        &mut self,
        entry: &Entry,
        content: &mut dyn Read,
        original: &File,
    ) -> io::Result<()> {
        self.stage(entry, content, Some(original))
    }
}

impl Storage {
    /// `declare` writes the new record once the copy is whole. If it writes none, the copy is dropped. This blocks.
    pub fn fork(
        &self,
        source: &Name,
        snapshot: Option<&str>,
        name: &Name,
        identity: &Identity,
        declare: impl FnOnce(),
    ) -> Result<(), Refusal> {
        let _staged_trees_stay = self.rearranging.blocking_read();
        let nothing = || {
            Refusal::new(
                Reason::NotFound,
                format!("Berth keeps nothing for {source}"),
            )
        };
        let (source, kept) = (
            self.conversation(source)?.ok_or_else(nothing)?,
            self.store.kept.of(name, identity),
        );
        let in_use = self.in_use.of(&kept.folder).try_lock_owned();
        if in_use.is_err()
            || self.store.kept.named(name).is_some()
            || self.store.kept.name_of(identity).is_some()
        {
            let message = format!("Berth still keeps files for {name}, or for its id");
            return Err(Refusal::new(Reason::Busy, message).remedy(format!(
                "Choose another name, or run: berth storage purge {name}"
            )));
        }
        let fork = || {
            let trees = self.stage_fork(&source, snapshot, &kept)?;
            self.sync_disks()?;
            let intent = Intent::Fork {
                name: name.clone(),
                identity: identity.clone(),
                trees: trees.clone(),
            };
            Handle::current().block_on(self.set_intent(&kept.folder, Some(intent)))?;
            declare();
            self.finish_fork(&kept, trees)
        };
        let forked = fork();
        if forked.is_err() && !self.has_intent(&kept.folder) {
            for (folder, part) in self
                .layout
                .staging()
                .iter()
                .zip([Part::Home, Part::Workspace])
            {
                remove_tree(&folder.join(format!("{name}.{}", part.word()))).ok();
            }
        }
        forked.map_err(as_refusal)
    }

    /// A shared workspace becomes the fork's own. An admin's HOME is never copied.
    fn stage_fork(
        &self,
        source: &Arc<Kept>,
        snapshot: Option<&str>,
        kept: &Arc<Kept>,
    ) -> Result<BTreeMap<Part, StagedTree>> {
        let _in_use = self.in_use.of(&source.folder).blocking_lock_owned();
        let (source, name) = (self.current(source), &kept.name);
        let mut staging = Staging(Unpacker::new(self, name, kept, FORMAT));
        let mut lacks = match snapshot {
            Some(id) => self.stage_snapshot(&source, id, name, &mut staging)?,
            None => self.stage_present(&source, name, &mut staging)?,
        };
        let unpacked = staging.0.finish()?;
        lacks.extend(unpacked.lacks);
        ensure!(
            lacks.is_empty(),
            "nothing was made, since the copy would not be whole: {}",
            lacks.join("; ")
        );
        Ok(unpacked.trees)
    }

    fn stage_present(
        &self,
        source: &Kept,
        name: &Name,
        staging: &mut Staging,
    ) -> Result<Vec<String>> {
        let in_use = if self.shared_workspace(&source.name).is_some() {
            Part::SharedWorkspace
        } else {
            Part::Workspace
        };
        let (mut trees, mut lacks) = self.open_trees(source, |part| match part {
            Part::Home => Some(part.path(name)),
            _ => (part == in_use).then(|| Part::Workspace.path(name)),
        });
        if self.provisioner.abilities().host_folders {
            let size = trees
                .iter_mut()
                .map(|(_, tree)| tree.size())
                .sum::<io::Result<u64>>()?;
            self.must_have_room_for_a_fork(size)?;
        }
        let (trees, failures) = self.read_early(source, trees, staging)?;
        lacks.extend(failures);
        lacks.extend(self.read_paused(source, trees, "fork", Duration::ZERO, staging)?);
        Ok(lacks)
    }

    fn stage_snapshot(
        &self,
        source: &Arc<Kept>,
        id: &str,
        name: &Name,
        staging: &mut Staging,
    ) -> Result<Vec<String>> {
        let album = self.album(source, 0)?;
        let (snapshot, index) = (album.find(id)?, album.repository.index()?);
        let mut nodes = Vec::new();
        for (from, to) in [
            (Part::Home, Part::Home),
            (workspace_of(snapshot), Part::Workspace),
        ] {
            nodes.extend(
                index
                    .child(&Index::root(snapshot), from.word())?
                    .map(|node| (to, node)),
            );
        }
        if self.provisioner.abilities().host_folders {
            self.must_have_room_for_a_fork(
                nodes
                    .iter()
                    .map(|(_, node)| index.size(node))
                    .sum::<Result<u64>>()?,
            )?;
        }
        for (part, node) in nodes {
            index.replay(&node, &part.path(name), staging)?;
        }
        Ok(snapshot.details.lacks.clone())
    }

    fn must_have_room_for_a_fork(&self, size: u64) -> Result<(), Refusal> {
        self.layout
            .staging()
            .iter()
            .try_for_each(|folder| self.must_have_room(folder, size))
    }

    /// It can be repeated, from wherever a crash has left it.
    pub(in crate::data) fn finish_fork(
        &self,
        kept: &Arc<Kept>,
        trees: BTreeMap<Part, StagedTree>,
    ) -> Result<()> {
        if self.store.catalog().with_identity(&kept.identity).is_some() {
            let kept = self.put_on_record(kept)?;
            for (part, tree) in trees {
                self.place(&kept, part.holds(), tree)?;
            }
            self.sync_disks()?;
            self.store.history.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, &kept.name),
                "Forked",
                "it starts with a copy of another's files",
            ));
        } else {
            // A claim counts as discarded until it is placed, and goes with the next prune.
            for tree in trees.values() {
                if let StagedTree::Folder(folder) = tree {
                    remove_tree(folder)?;
                }
            }
        }
        Ok(Handle::current().block_on(self.set_intent(&kept.folder, None))?)
    }
}
