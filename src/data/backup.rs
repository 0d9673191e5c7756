//! Writes a backup. It runs on a thread of its own, and asks the daemon for each conversation in turn.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use berth_engines::{Holds, Kept};
use berth_host::hashing::Hashed;
use berth_specs::{
    Name, Reason, Refusal, Thread, Timestamp,
    json::{json_size, raw_json},
};
use berth_supervisor::files::{ArchiveWriter, BUFFER, Pass, Sink};
use serde_json::value::RawValue;
use tokio::runtime::Handle;

use super::{
    Storage,
    archive::{CHECKSUM, FORMAT, MANIFEST, MAX_MANIFEST, MAX_RECORDS, Manifest, NOTES, Part},
    tree::{OpenTree, Trees, read_all},
};
use crate::state::{Body, Resource};

/// This much of what is read during a pause waits in memory, so that a slow reader does not prolong the pause.
const PAUSE_BUFFER: usize = 64 << 20;

/// Adds a file to an archive, without ever holding its text.
fn add_json(
    archive: &mut ArchiveWriter<impl Write>,
    name: &str,
    value: &impl serde::Serialize,
) -> io::Result<()> {
    archive.add_own_file(name, json_size(value), |to| {
        let mut to = BufWriter::new(to);
        serde_json::to_writer(&mut to, value)?;
        to.flush()
    })
}

/// `add_trees` returns the archive's notes.
pub(super) fn write_archive<W: Write, E: From<io::Error>>(
    manifest: &Manifest,
    to: W,
    add_trees: impl FnOnce(&mut ArchiveWriter<BufWriter<Hashed<W>>>) -> Result<Vec<String>, E>,
) -> Result<(), E> {
    let mut archive = ArchiveWriter::new(BufWriter::with_capacity(BUFFER, Hashed::new(to)));
    add_json(&mut archive, MANIFEST, manifest)?;
    let notes = add_trees(&mut archive)?;
    add_json(&mut archive, NOTES, &notes)?;
    archive.add_own_file(CHECKSUM, Hashed::<()>::LINE_LENGTH, |to| {
        to.flush()?;
        to.write_all(to.get_ref().checksum().as_bytes())
    })?;
    archive.finish()?;
    Ok(())
}

impl Storage {
    /// What a backup of everything, or of `only` one conversation, starts with.
    pub async fn manifest(&self, only: Option<&Name>) -> Result<Manifest, Refusal> {
        let all = match only {
            None => self.conversations(),
            Some(name) => {
                let nothing =
                    || Refusal::new(Reason::NotFound, format!("Berth keeps nothing for {name}"));
                [(name.clone(), self.conversation(name)?.ok_or_else(nothing)?)].into()
            }
        };
        let mut audit = self.store.audit.entries(0, u32::MAX).await?;
        audit.retain(|entry| only.is_none_or(|only| all[only].goes_by(&entry.conversation)));
        let renamed = all.iter().filter(|(name, kept)| kept.folder != **name);
        let manifest = Manifest {
            format: FORMAT,
            created: Timestamp::now(),
            conversations: all
                .iter()
                .map(|(name, kept)| (name.clone(), kept.identity.clone()))
                .collect(),
            folders: renamed
                .map(|(name, kept)| (name.clone(), kept.folder.clone()))
                .collect(),
            records: self.records_to_back_up(only),
            values_left_out: self
                .store
                .secret_values
                .list()
                .into_iter()
                .map(|it| it.secret)
                .collect(),
            threads: self.threads_of(&all),
            audit,
        };
        if manifest.records.len() > MAX_RECORDS || json_size(&manifest) > MAX_MANIFEST {
            let message = format!(
                "one backup holds at most {MAX_RECORDS} records, and {} MiB of records and audit log",
                MAX_MANIFEST >> 20
            );
            return Err(Refusal::new(Reason::Unsupported, message)
                .remedy("Back up conversations one by one, with --conversation"));
        }
        Ok(manifest)
    }

    /// Every record, or those that `only` one conversation needs.
    fn records_to_back_up(&self, only: Option<&Name>) -> Vec<Box<RawValue>> {
        let catalog = self.store.catalog();
        let needed = only.map(|name| catalog.needed_by(name));
        let mut records = Vec::new();
        for record in catalog.iter() {
            if needed
                .as_ref()
                .is_none_or(|keys| keys.contains(&record.key()))
            {
                records.push(raw_json(record));
            }
        }
        records
    }

    fn threads_of(&self, conversations: &BTreeMap<Name, Arc<Kept>>) -> Vec<Thread> {
        let mut threads = Vec::new();
        for object in self.store.view.all(Resource::Threads) {
            if let Body::Thread(thread) = &object.body
                && conversations.contains_key(&thread.spec.conversation)
            {
                threads.push(Thread::clone(thread));
            }
        }
        threads
    }

    /// Live work gets `wait` to end, and is paused if it has not. Only a failure to write is an error: whatever
    /// else goes wrong is noted in the archive.
    pub fn back_up(&self, manifest: &Manifest, wait: Duration, to: impl Write) -> io::Result<()> {
        write_archive(manifest, to, |archive| {
            let mut notes = Vec::new();
            for (name, identity) in &manifest.conversations {
                let lacks = self.add_conversation(
                    name,
                    &self.store.kept.of(name, identity),
                    wait,
                    archive.get_mut(),
                )?;
                notes.extend(lacks.into_iter().map(|lack| format!("{name}: {lack}")));
            }
            Ok(notes)
        })
    }

    /// Returns what is left out.
    fn add_conversation(
        &self,
        name: &Name,
        kept: &Arc<Kept>,
        wait: Duration,
        to: &mut impl Write,
    ) -> io::Result<Vec<String>> {
        let _in_use = self.in_use.of(&kept.folder).blocking_lock_owned();
        let kept = self.current(kept);
        let (trees, mut lacks) = self.open_trees(&kept, |part| Some(part.path(name)));
        if trees.is_empty() {
            return Ok(lacks);
        }
        let (readable, failures) =
            self.read_early(&kept, trees, &mut ArchiveWriter::new(&mut *to))?;
        lacks.extend(failures);
        let mut archive = ArchiveWriter::new(BufWriter::with_capacity(PAUSE_BUFFER, to));
        lacks.extend(self.read_paused(&kept, readable, "backup", wait, &mut archive)?);
        archive
            .into_inner()
            .into_inner()
            .map_err(io::IntoInnerError::into_error)?;
        Ok(lacks)
    }

    /// Returns the trees that are ready for their paused pass, and why the others are not.
    pub(super) fn read_early(
        &self,
        kept: &Kept,
        trees: Trees,
        sink: &mut dyn Sink,
    ) -> io::Result<(Trees, Vec<String>)> {
        let early = Pass::Early {
            has_processes: !self.containers_up(kept).is_empty(),
        };
        let (mut readable, mut lacks) = (Vec::new(), Vec::new());
        for (top, mut tree) in trees {
            // An early pass lacks something only if a helper has failed.
            match &tree.read(&top, early, sink)?[..] {
                [] => readable.push((top, tree)),
                failure => lacks.extend_from_slice(failure),
            }
        }
        Ok((readable, lacks))
    }

    /// Returns what is left out.
    pub(super) fn read_paused(
        &self,
        kept: &Kept,
        mut trees: Trees,
        purpose: &str,
        wait: Duration,
        sink: &mut dyn Sink,
    ) -> io::Result<Vec<String>> {
        let pause = Handle::current().block_on(self.pause(kept, purpose, wait));
        let mut lacks = read_all(&mut trees, Pass::Paused, sink)?;
        lacks.extend(Handle::current().block_on(pause.end()).err());
        Ok(lacks)
    }

    /// Each of a conversation's trees for which `top_of` gives a path, in their order, and a note for each that cannot be opened.
    pub(super) fn open_trees(
        &self,
        kept: &Kept,
        top_of: impl Fn(Part) -> Option<PathBuf>,
    ) -> (Trees, Vec<String>) {
        let (mut trees, mut lacks) = (Vec::new(), Vec::new());
        let mut add = |part: Part, opened: Result<OpenTree, Refusal>| match (top_of(part), opened) {
            (Some(top), Ok(tree)) => trees.push((top, tree)),
            (Some(top), Err(refusal)) => lacks.push(format!(
                "{} is left out: {}",
                top.display(),
                refusal.message
            )),
            (None, _) => {}
        };
        for tree in &kept.trees {
            let part = match tree.holds {
                Holds::Home => Part::Home,
                Holds::AdminHome => Part::AdminHome,
                Holds::Workspace => Part::Workspace,
            };
            add(part, self.open_tree(kept, tree));
        }
        let own = self.folder(kept, Holds::Workspace);
        if kept.place(Holds::Workspace).is_none() {
            match self.must_see_workspace(&own) {
                Ok(()) if own.is_dir() => add(Part::Workspace, Ok(OpenTree::at(own))),
                Err(refusal) if !kept.trees.is_empty() => add(Part::Workspace, Err(refusal)),
                _ => {}
            }
        }
        if self.shared_workspace(&kept.name).is_some() {
            add(
                Part::SharedWorkspace,
                self.provisioner
                    .engine()
                    .and_then(|engine| engine.checked_workspace(kept))
                    .map(OpenTree::at),
            );
        }
        trees.sort_by(|(a, _), (b, _)| a.cmp(b));
        (trees, lacks)
    }
}
