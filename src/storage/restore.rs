//! Restores a backup. Everything is unpacked beside what is there, and takes its place only once the whole
//! archive has been read and its checksum holds.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    io::{self, BufReader, BufWriter, Read, Write},
    iter::Peekable,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use berth_image::files::{self, Unpacker, open_root};
use berth_specs::*;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

use super::{Storage, archive::*};
use crate::{
    engine::{User, Volumes},
    layout::{private_folder, unless_missing},
    store::{Body, Holds, Manager, Volume, Write as WriteOptions, WriteError},
    util::secret,
    wire::Restored,
};

/// How long a conversation's work is waited for before its storage is replaced.
const WAIT: Duration = Duration::from_secs(60);

/// The records that one conversation cannot do without.
pub fn needed_by(catalog: &Catalog, name: &Name) -> Vec<Key> {
    let profile = catalog
        .conversation(name)
        .and_then(|spec| spec.profile.as_ref())
        .map(|name| Key::new(Kind::Profile, name));
    profile.into_iter().chain([Key::new(Kind::Conversation, name)]).collect()
}

/// What has been unpacked for one conversation.
#[derive(Default)]
struct Staged {
    volumes: Vec<Volume>,
    workspaces: BTreeMap<Part, PathBuf>,
}

impl Storage {
    /// Narrows a manifest to `only` one conversation, and says what restoring it would write and overwrite.
    pub async fn survey(
        &self,
        manifest: &mut Manifest,
        only: Option<&Name>,
    ) -> Result<(Vec<Record>, Restored)> {
        let read = |raw: &serde_json::value::RawValue| {
            Ok(Record::from_value(serde_json::from_str(raw.get())?, None)?.into_declared())
        };
        let archived: Catalog = manifest.records.iter().map(|raw| read(raw)).collect::<Result<_>>()?;
        manifest.conversations.retain(|name, _| only.is_none_or(|only| only == name));
        ensure!(
            only.is_none() || !manifest.conversations.is_empty(),
            "the backup does not hold that conversation"
        );
        manifest.threads.retain(|thread| manifest.conversations.contains_key(&thread.spec.conversation));
        manifest.audit.retain(|entry| only.is_none_or(|only| *only == entry.conversation));

        let (current, needed) = (self.store.catalog(), only.map(|name| needed_by(&archived, name)));
        let is_partial = only.is_some() || archived.runtime().is_none();
        let mut restored = Restored {
            conversations: manifest.conversations.keys().cloned().collect(),
            ..Restored::default()
        };
        let mut records = Vec::new();
        for record in archived.iter().filter(|it| needed.as_ref().is_none_or(|keys| keys.contains(&it.key())))
        {
            let mut record = Record::clone(record);
            // This host's engine stays, whichever the backup was taken from.
            if let Spec::Runtime(spec) = &mut record.spec {
                let RuntimeSpec { engine, cluster, .. } = current.runtime().cloned().unwrap_or_default();
                (spec.engine, spec.cluster) = (engine, cluster);
                if spec.is_on_cluster() {
                    let note = |(field, what)| {
                        format!("the Runtime's {field} is left out: a cluster cannot give {what}")
                    };
                    restored.notes.extend(spec.take_host_only().into_iter().map(note));
                }
            }
            match current.get(&record.key()) {
                // One conversation's backup must not change the others.
                Some(old) if old.says_the_same(&record) || (is_partial && record.kind() == Kind::Profile) => {
                }
                Some(old) if Manager::Folder.manages(old) => {
                    restored.notes.push(format!("{} is left as the spec folder has it", old.key()))
                }
                old => {
                    restored.overwrites.extend(old.map(|old| old.key().to_string()));
                    records.push(record);
                }
            }
        }
        let owners = self.owners();
        for (name, identity) in &manifest.conversations {
            ensure!(
                owners.get(name).is_none_or(|it| it == identity),
                "{name} is another conversation here. Delete and purge it, or restore others one by one"
            );
            restored.overwrites.extend(
                self.store.volumes_of(name).iter().map(|volume| format!("the {} of {name}", volume.holds)),
            );
            restored.overwrites.extend(
                has_content(&self.layout.own_workspace(name, identity))
                    .then(|| format!("the workspace of {name}")),
            );
        }
        restored.overwrites.dedup();
        self.write_records(records.clone(), true).await?;
        Ok((records, restored))
    }

    async fn write_records(&self, records: Vec<Record>, dry_run: bool) -> Result<(), WriteError> {
        let write = WriteOptions { manager: Manager::Restore, force: true, dry_run };
        self.store.write(write, |_| Ok(records.into_iter().map(Into::into).collect())).await.map(drop)
    }

    pub fn restore(&self, from: impl Read, only: Option<&Name>, overwrite: bool) -> Result<Restored> {
        let daemon = Handle::current();
        let _alone = daemon.block_on(self.rearranging.lock());
        let hashed = Hashed::new(BufReader::with_capacity(BUFFER, from));
        let (hash, mut archive) = (hashed.1.clone(), tar::Archive::new(hashed));
        let mut entries = archive.entries()?.peekable();
        let mut manifest = Manifest::read(entries.next())?;
        let check = |manifest: &mut Manifest| {
            let (records, restored) = daemon.block_on(self.survey(manifest, only))?;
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
        for volume in daemon.block_on(self.unfinished_volumes())? {
            daemon.block_on(self.engine.remove_volume(&volume))?;
        }
        unless_missing(files::remove(&self.layout.staging()))?;
        restored
    }

    /// Unpacks each part, and returns the backup's notes.
    fn stage<R: Read>(
        &self,
        entries: &mut Peekable<tar::Entries<R>>,
        manifest: &Manifest,
        staged: &mut BTreeMap<Name, Staged>,
    ) -> Result<Vec<String>> {
        let (mut seen, mut notes) = (BTreeSet::new(), Vec::new());
        loop {
            let path = match entries.peek() {
                Some(Ok(entry)) => entry.path()?.into_owned(),
                _ => {
                    return Err(entries
                        .next()
                        .and_then(Result::err)
                        .map_or_else(|| anyhow::anyhow!("it ends early"), Into::into));
                }
            };
            if path == Path::new(NOTES) {
                let archived =
                    serde_json::from_reader(entries.next().context("it ends early")??.take(16 << 20))?;
                return Ok([archived, notes].concat());
            }
            let (name, part, _) = Part::of(&path)
                .with_context(|| format!("it holds {}, which belongs to no conversation", path.display()))?;
            ensure!(seen.insert((name.clone(), part)), "it holds {} twice", part.path(&name).display());
            let inner = |path: &Path| {
                Part::of(path).filter(|it| (&it.0, it.1) == (&name, part)).map(|(.., inner)| inner)
            };
            let is_in_part = |entry: &io::Result<tar::Entry<R>>| {
                entry.as_ref().is_ok_and(|it| it.path().is_ok_and(|path| inner(&path).is_some()))
            };
            let mut tree = std::iter::from_fn(|| entries.next_if(is_in_part)).flatten();
            let Some(identity) = manifest.conversations.get(&name) else {
                tree.for_each(drop);
                continue;
            };
            let staged = staged.entry(name.clone()).or_default();
            let holds = match part {
                Part::Home => Holds::Home,
                Part::AdminHome => Holds::AdminHome,
                Part::Workspace | Part::SharedWorkspace => Holds::Workspace,
            };
            let what = || format!("the {holds} of {name}");
            if holds == Holds::Workspace && !self.engine.is_cluster() {
                let folder =
                    self.stage_workspace(&format!("{name}.{part:?}"), &mut tree).with_context(what)?;
                staged.workspaces.insert(part, folder);
                continue;
            }
            let (same, beside): (Vec<_>, Vec<_>) = staged.volumes.drain(..).partition(|it| it.holds == holds);
            let volume = same.into_iter().next().unwrap_or_else(|| Volume {
                name: format!("berth-{name}-{:.8}-{}-{}", secret(), holds.word(), self.store.install),
                holds,
                identity: identity.clone(),
            });
            let aside = PathBuf::from_iter((part == Part::SharedWorkspace).then(restored_folder));
            if part == Part::SharedWorkspace {
                notes.push(format!("the shared workspace of {name} is in {} in its own", aside.display()));
            }
            let placed = |path: &Path| inner(path).map(|inner| aside.iter().chain(&inner).collect());
            self.stage_volume(&name, &volume, &beside, &mut tree, placed).with_context(what)?;
            staged.volumes = [beside, vec![volume]].concat();
        }
    }

    fn stage_workspace<'a, R: Read + 'a>(
        &self,
        folder: &str,
        tree: &mut dyn Iterator<Item = tar::Entry<'a, R>>,
    ) -> Result<PathBuf> {
        let (staging, User { uid, gid }) = (self.layout.staging(), User::current());
        let path = staging.join(folder);
        private_folder(&staging).and_then(|()| unless_missing(files::remove(&path)))?;
        let mut unpacker = Unpacker::new(open_root(&staging)?, folder, 3).owned_by(uid, gid);
        for mut entry in tree {
            unpacker.add(&mut entry)?;
        }
        unpacker.finish()?;
        ensure!(fs::symlink_metadata(&path)?.is_dir(), "it is no folder");
        Ok(path)
    }

    /// Fills a new volume. The engine unpacks as root, so nothing is passed on that lies behind a link.
    fn stage_volume<'a, R: Read + 'a>(
        &self,
        name: &Name,
        volume: &Volume,
        beside: &[Volume],
        tree: &mut dyn Iterator<Item = tar::Entry<'a, R>>,
        inner: impl Fn(&Path) -> Option<PathBuf>,
    ) -> Result<()> {
        let (daemon, (reader, writer)) = (Handle::current(), tokio::io::duplex(4 * BUFFER));
        let top = daemon.block_on(self.engine.top())?;
        let (engine, name, volume, beside) =
            (self.engine.clone(), name.clone(), volume.clone(), beside.to_vec());
        let filled = daemon.spawn(async move { engine.fill(&name, &volume, &beside, reader).await });
        let (mut to, User { uid, gid }) =
            (tar::Builder::new(BufWriter::with_capacity(BUFFER, SyncIoBridge::new(writer))), User::current());
        let mut links = HashSet::new();
        let mut send = || {
            for mut entry in &mut *tree {
                let confined =
                    |path: &Path| inner(path).filter(|inner| !inner.ancestors().any(|it| links.contains(it)));
                let Some(path) = confined(&entry.path()?) else {
                    bail!("{} lies behind a link", entry.path()?.display())
                };
                if !path.as_os_str().is_empty() {
                    copy_entry(&mut entry, &mut to, &top.join(&path), (uid, gid), |target| {
                        Some(
                            top.join(
                                inner(target)
                                    .filter(|it| !it.ancestors().skip(1).any(|it| links.contains(it)))?,
                            ),
                        )
                    })?;
                    let is_link = |entry: &tar::Entry<R>| {
                        entry
                            .link_name()
                            .ok()
                            .flatten()
                            .and_then(|target| inner(&target))
                            .is_some_and(|it| links.contains(&it))
                    };
                    if entry.header().entry_type().is_symlink() || is_link(&entry) {
                        links.insert(path);
                    }
                }
            }
            to.finish().and_then(|()| to.get_mut().flush()).map_err(Into::into)
        };
        let sent: Result<()> = send();
        drop(to);
        // If the engine gave up, that is why sending failed.
        match (daemon.block_on(filled)?, sent) {
            (_, Err(error))
                if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) =>
            {
                Err(error)
            }
            (filled, sent) => filled.map_err(Into::into).and(sent),
        }
    }

    fn commit(
        &self,
        manifest: Manifest,
        records: Vec<Record>,
        staged: &BTreeMap<Name, Staged>,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let daemon = Handle::current();
        // What is about to be removed must not be the only copy that a power cut would leave.
        for disk in self.disks() {
            disk.path
                .ancestors()
                .find_map(|path| fs::File::open(path).ok())
                .map(rustix::fs::syncfs)
                .transpose()?;
        }
        daemon.block_on(self.write_records(records, false))?;
        for (name, Staged { volumes, workspaces }) in staged {
            daemon.block_on(self.remove_containers(name))?;
            let is_replaced = |old: &Volume| {
                volumes.iter().any(|new| new.holds == old.holds) || workspaces.contains_key(&old.holds.into())
            };
            let (replaced, kept): (Vec<_>, Vec<_>) =
                self.store.volumes_of(name).into_iter().partition(is_replaced);
            daemon.block_on(self.engine.adopt(name, [kept, volumes.clone()].concat(), volumes))?;
            for old in replaced {
                daemon.block_on(self.engine.remove_volume(&old.name))?;
            }
            for (part, staged) in workspaces {
                let identity = &manifest.conversations[name];
                match part {
                    Part::SharedWorkspace => notes.extend(self.place_shared(name, identity, staged)?),
                    _ => self.place_own(&self.layout.own_workspace(name, identity), staged)?,
                }
            }
            self.store.record(Event::new(
                Severity::Normal,
                &Key::new(Kind::Conversation, name),
                "Restored",
                format!("from a backup of {}", manifest.created),
            ));
        }
        for mut thread in manifest.threads {
            if thread.status.sudo && self.engine.is_cluster() {
                let ThreadSpec { conversation, id, .. } = &thread.spec;
                notes.push(format!(
                    "sudo is off in the thread {id} of {conversation}: a cluster has no sudo threads"
                ));
                let reason = Some("its history stayed on the host".into());
                thread.status = ThreadStatus { sudo: false, history: History::Fresh, reason };
            }
            self.store.put(Body::Thread(Arc::new(thread)));
        }
        daemon.block_on(self.store.merge_audit(manifest.audit))?;
        Ok(daemon.block_on(self.store.flush())?)
    }

    fn place_own(&self, own: &Path, staged: &Path) -> Result<()> {
        ensure!(!self.holds_shared(own), "a shared folder, or another disk, lies in {}", own.display());
        fs::create_dir_all(own.parent().unwrap_or(own))?;
        let how = if own.exists() { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        Ok(renameat_with(CWD, staged, CWD, own, how)?)
    }

    /// A shared folder is filled only if it is empty. Others may be working in it, so it is never replaced.
    fn place_shared(&self, name: &Name, identity: &Identity, staged: &Path) -> Result<Option<String>> {
        let fill = || {
            ensure!(self.shared_workspace(name).is_some(), "the spec names none");
            let checked = self.engine.local.checked_workspace(name, identity)?;
            ensure!(!has_content(&checked), "{} is not empty", checked.display());
            let mut packer = files::Packer::new(tempfile::tempfile_in(self.layout.staging())?);
            packer.add_even_if_locked(&open_root(staged)?, ".".as_ref(), "top".as_ref())?;
            let (mut archive, User { uid, gid }) = (packer.archive.into_inner()?, User::current());
            io::Seek::rewind(&mut archive)?;
            let (parent, folder) = checked.parent().zip(checked.file_name()).context("it is the root")?;
            Ok(Unpacker::new(open_root(parent)?, folder, 1)
                .owned_by(uid, gid)
                .unpack(BufReader::new(archive))?)
        };
        let Err(why): Result<()> = fill() else { return Ok(None) };
        let aside = self.layout.own_workspace(name, identity).join(restored_folder());
        self.place_own(&aside, staged)?;
        Ok(Some(format!(
            "the workspace of {name} is in {}, and not in the shared folder: {why}",
            aside.display()
        )))
    }
}

/// Where in a conversation's own workspace a shared one goes that cannot be put back.
fn restored_folder() -> String {
    format!("restored-{:.8}", secret())
}

fn has_content(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}
