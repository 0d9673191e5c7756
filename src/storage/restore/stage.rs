//! Unpacks a backup's parts beside what is there.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    io::{self, BufWriter, Read, Write},
    iter::Peekable,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use berth_image::files::{self, Unpacker, open_root};
use berth_specs::*;
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

use super::{Staged, restored_folder};
use crate::{
    engine::{User, Volumes},
    layout::{private_folder, unless_missing},
    storage::{Storage, archive::*},
    store::{Holds, Volume},
    util::secret,
};

impl Storage {
    /// Unpacks each part, and returns the backup's notes.
    pub(super) fn stage<R: Read>(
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
}
