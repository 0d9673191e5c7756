//! Writes a backup. It runs on a thread of its own, and asks the daemon for each conversation in turn.

use std::{
    io::{self, BufReader, BufWriter, Read, Write},
    path::Path,
    time::Duration,
};

use anyhow::Context;
use berth_image::files::{NOTE, Packer, open_root, split};
use berth_specs::*;
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

use super::{Storage, archive::*};
use crate::{
    engine::{User, Volumes},
    hashed::{Hashed, checksum},
    store::{Body, Resource, Volume},
    util::{json_size, raw_json},
};

/// Adds a file to an archive, without ever holding its text.
fn add_json(archive: &mut impl Write, name: &str, value: &impl serde::Serialize) -> io::Result<()> {
    let (size, mut archive) = (json_size(value), BufWriter::new(archive));
    archive.write_all(file_header(name, size)?.as_bytes())?;
    serde_json::to_writer(&mut archive, value)?;
    archive.write_all(&[0; 512][..size.next_multiple_of(512) - size])?;
    archive.flush()
}

impl Storage {
    /// What a backup of everything, or of `only` one conversation, starts with.
    pub async fn manifest(&self, only: Option<&Name>) -> Result<Manifest, Refusal> {
        let (catalog, mut conversations) = (self.store.catalog(), self.owners());
        conversations.retain(|name, _| only.is_none_or(|only| only == name));
        if let Some(name) = only.filter(|_| conversations.is_empty()) {
            return Err(Refusal::new(Reason::NotFound, format!("Berth keeps nothing for {name}")));
        }
        let needed = only.map(|name| catalog.needed_by(name));
        let records =
            catalog.iter().filter(|record| needed.as_ref().is_none_or(|keys| keys.contains(&record.key())));
        let threads =
            self.store.view.all(Resource::Threads).into_iter().filter_map(|object| match &object.body {
                Body::Thread(thread) => {
                    Some(Thread::clone(thread)).filter(|it| conversations.contains_key(&it.spec.conversation))
                }
                _ => None,
            });
        let (records, threads) = (records.map(raw_json).collect(), threads.collect());
        let mut audit = self.store.audited(0, u32::MAX).await?;
        audit.retain(|entry| only.is_none_or(|only| *only == entry.conversation));
        let manifest =
            Manifest { format: FORMAT, created: Timestamp::now(), conversations, records, threads, audit };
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

    /// Each conversation gets `wait` to finish its work. One that does not is copied as it is, and named.
    pub fn back_up(&self, manifest: &Manifest, wait: Duration, to: impl Write) -> anyhow::Result<()> {
        let hashed = Hashed::new(BufWriter::with_capacity(BUFFER, to));
        let (hash, mut packer, mut notes) = (hashed.1.clone(), Packer::new(hashed), Vec::new());
        add_json(packer.archive.get_mut(), MANIFEST, manifest)?;
        for (name, identity) in &manifest.conversations {
            let (own, shared) = (self.layout.own_workspace(name, identity), self.shared_workspace(name));
            if self.store.volumes_of(name).is_empty() && !own.exists() && shared.is_none() {
                continue;
            }
            let _still = match Handle::current().block_on(self.hold_still(name, "backup", wait)) {
                Ok(still) => Some(still),
                Err(refusal) if refusal.reason == Reason::Busy => {
                    notes.push(format!("{name} {WAS_BUSY}"));
                    None
                }
                Err(refusal) => return Err(refusal.into()),
            };
            let volumes = self.store.volumes_of(name);
            for volume in &volumes {
                match Handle::current().block_on(self.engine.must_have(&volume.name)) {
                    Err(refusal) if refusal.reason == Reason::HomeMissing => {
                        notes.push(format!("{name}: {}", refusal.message))
                    }
                    _ => self
                        .add_volume(&mut packer.archive, name, volume, &mut notes)
                        .with_context(|| format!("the {} of {name}", volume.holds))?,
                }
            }
            if let Some(refusal) = self.must_see_workspace(&own).err().filter(|_| shared.is_none()) {
                notes.push(format!("the workspace of {name} is left out: {}", refusal.message));
            }
            let is_folder = own.is_dir() && volumes.iter().all(|it| Part::from(it.holds) != Part::Workspace);
            let mut trees = Vec::from_iter(is_folder.then_some((own, Part::Workspace)));
            match shared.map(|_| self.engine.local.checked_workspace(name, identity)) {
                Some(Ok(shared)) => trees.push((shared, Part::SharedWorkspace)),
                Some(Err(refusal)) => {
                    notes.push(format!("the workspace of {name} is left out: {}", refusal.message))
                }
                None => {}
            }
            for (tree, part) in trees {
                let (parent, folder) = split(&tree)?;
                notes.extend(packer.add_even_if_locked(&open_root(parent)?, folder, &part.path(name))?);
            }
        }
        add_json(packer.archive.get_mut(), NOTES, &notes)?;
        let out = packer.archive.get_mut();
        out.write_all(file_header(CHECKSUM, checksum(&hash).len())?.as_bytes())?;
        out.write_all(format!("{:\0<512}", checksum(&hash)).as_bytes())?;
        Ok(packer.archive.into_inner()?.flush()?)
    }

    fn add_volume(
        &self,
        to: &mut tar::Builder<impl Write>,
        name: &Name,
        volume: &Volume,
        notes: &mut Vec<String>,
    ) -> anyhow::Result<()> {
        let (reader, writer) = tokio::io::duplex(4 * BUFFER);
        let (engine, conversation, source) = (self.engine.clone(), name.clone(), volume.name.clone());
        let read = Handle::current().spawn(async move { engine.read(&conversation, &source, writer).await });
        let (top, User { uid, gid }) = (Part::from(volume.holds).path(name), User::current());
        let rename =
            |path: &Path| Some(top.iter().chain(path.iter().skip(1)).collect::<std::path::PathBuf>());
        let copy = || {
            let mut from = tar::Archive::new(BufReader::with_capacity(BUFFER, SyncIoBridge::new(reader)));
            for entry in from.entries()? {
                let mut entry = entry?;
                if entry.path()? == Path::new(NOTE) {
                    notes.push(format!(
                        "the {} of {name}: {}",
                        volume.holds,
                        io::read_to_string(entry.take(4096))?
                    ));
                    continue;
                }
                let path = rename(&entry.path()?).unwrap_or_default();
                copy_entry(&mut entry, to, &path, (uid, gid), rename)?;
            }
            // An engine that fails half way just stops, and only a whole archive ends in a second empty block.
            match io::copy(&mut from.into_inner(), &mut io::sink())? {
                0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the engine's copy ended early")),
                _ => Ok(()),
            }
        };
        // If the engine gave up, that is why the copy ended early.
        let copied = copy();
        match (copied, Handle::current().block_on(read)?) {
            // No byte has been read. One lost node must not cost every other conversation its backup.
            (_, Err(refusal)) if refusal.reason == Reason::Unschedulable => {
                notes.push(format!("the {} of {name} is left out: {}", volume.holds, refusal.message));
                Ok(())
            }
            (Err(error), _) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
            (copied, read) => Ok(read.map(|()| copied)??),
        }
    }
}
