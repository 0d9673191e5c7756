//! Restores a backup. Everything is unpacked beside what is there, and takes its place only once the whole
//! archive has been read and its checksum holds.

mod commit;
mod stage;
mod survey;

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use berth_image::files;
use berth_specs::*;
use tokio::runtime::Handle;

use crate::{
    engine::Volumes,
    hashed::{Hashed, checksum},
    layout::unless_missing,
    storage::{REPLACED, Storage, archive::*},
    store::Volume,
    util::secret,
    wire::Restored,
};

/// How long a conversation's work is waited for before its storage is replaced.
const WAIT: Duration = Duration::from_secs(60);

/// What has been unpacked for one conversation.
#[derive(Default)]
struct Staged {
    volumes: Vec<Volume>,
    workspaces: BTreeMap<Part, PathBuf>,
}

impl Storage {
    pub fn restore(&self, from: impl Read, only: Option<&Name>, overwrite: bool) -> Result<Restored> {
        let daemon = Handle::current();
        let _alone = daemon.block_on(self.rearranging.lock());
        let hashed = Hashed::new(BufReader::with_capacity(BUFFER, from));
        let (hash, mut archive) = (hashed.1.clone(), tar::Archive::new(hashed));
        let mut entries = archive.entries()?.peekable();
        let mut manifest = Manifest::read(entries.next())?;
        let check = |manifest: &mut Manifest| {
            let (records, restored) = self.survey(manifest, only)?;
            ensure!(
                overwrite || restored.overwrites.is_empty(),
                "it would overwrite {}",
                restored.overwrites.join(", ")
            );
            Ok((records, restored))
        };
        check(&mut manifest)?;

        let mut staged = BTreeMap::new();
        let unpacked = self.stage(&mut entries, &manifest, &mut staged).and_then(|notes| {
            let (expected, mut found) = (entries.peek().map(|_| checksum(&hash)), String::new());
            let last = entries
                .next()
                .transpose()?
                .filter(|entry| entry.path().is_ok_and(|path| path == Path::new(CHECKSUM)));
            last.context("it ends before its checksum")?.take(1024).read_to_string(&mut found)?;
            ensure!(
                Some(found) == expected && entries.next().is_none(),
                "its checksum does not match, so it has been altered or damaged"
            );
            Ok(notes)
        });
        drop(entries);
        let restored = unpacked.and_then(|notes| {
            // Whoever sends it may only find it damaged at the very end.
            io::copy(&mut archive.into_inner(), &mut io::sink())?;
            let _still: Vec<_> = staged
                .keys()
                .map(|name| daemon.block_on(self.hold_still(name, "restore", WAIT)))
                .collect::<Result<_, _>>()?;
            let (records, mut restored) = check(&mut manifest)?;
            restored.notes.extend(notes);
            self.commit(manifest, records, &staged, &mut restored.notes)
                .context("it was cut short while it put things in place; restore again")?;
            Ok(restored)
        });
        let cleared = self.clear_away().err();
        let left = cleared
            .map(|error| format!("something is left over ({error:#}). Run: berth storage prune --yes"));
        restored
            .map(|restored| Restored { notes: restored.notes.into_iter().chain(left).collect(), ..restored })
    }

    fn clear_away(&self) -> Result<()> {
        let daemon = Handle::current();
        unless_missing(files::remove(&self.layout.staging()))?;
        for volume in daemon.block_on(self.unfinished_volumes())? {
            daemon.block_on(self.engine.remove_volume(&volume))?;
        }
        Ok(daemon.block_on(self.store.set_fact(REPLACED, "[]".into()))?)
    }
}

/// Where in a conversation's own workspace a shared one goes that cannot be put back.
fn restored_folder() -> String {
    format!("restored-{:.8}", secret())
}

fn has_content(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}
