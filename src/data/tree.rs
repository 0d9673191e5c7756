//! One HOME or workspace, open for reading wherever it is. Everything here blocks.

use std::time::{Duration, SystemTime};
use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use berth_engines::User;
use berth_engines::{Kept, Place, Tree, home};
use berth_host::files::unless_missing;
use berth_specs::Refusal;
use berth_supervisor::files::{
    self, BUFFER, Owner, Pass, RemoteTree, Sink, TreeDigest, TreeReader, TreeWriter,
};
use tokio::{io::DuplexStream, runtime::Handle, task::JoinHandle};
use tokio_util::io::SyncIoBridge;

use super::{Storage, provisioner::Provisioner};

/// How far behind the clock of a cluster's node may be.
const CLOCK_SKEW: Duration = Duration::from_secs(1);

/// A helper container or Pod that serves one tree. It ends when this is dropped.
pub struct Helper {
    connection: Option<RemoteTree<SyncIoBridge<DuplexStream>>>,
    task: Option<JoinHandle<Result<(), Refusal>>>,
}

impl Helper {
    /// See [`berth_engines::Volumes::serve_volume`].
    pub fn start(provisioner: &Arc<Provisioner>, volumes: Vec<String>, group: String) -> Self {
        let (ours, theirs) = tokio::io::duplex(4 * BUFFER);
        let provisioner = provisioner.clone();
        let task = Handle::current().spawn(async move {
            provisioner
                .engine()?
                .serve_volume(&volumes, &group, theirs)
                .await
        });
        Self {
            connection: Some(RemoteTree::new(SyncIoBridge::new(ours))),
            task: Some(task),
        }
    }

    /// If the helper did not come up, that is why the call failed.
    pub fn call<T>(
        &mut self,
        call: impl FnOnce(&mut RemoteTree<SyncIoBridge<DuplexStream>>) -> io::Result<T>,
    ) -> io::Result<T> {
        let connection = self
            .connection
            .as_mut()
            .ok_or_else(|| io::Error::other("its helper has gone"))?;
        call(connection).map_err(|error| {
            self.end()
                .map_or(error, |refusal| io::Error::other(refusal.message))
        })
    }

    /// Waits until the helper has been removed, and says what went wrong with it.
    fn end(&mut self) -> Option<Refusal> {
        self.connection = None;
        Handle::current().block_on(self.task.take()?).ok()?.err()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.end();
    }
}

pub enum OpenTree {
    Folder(PathBuf, TreeReader),
    Remote(Box<Helper>),
}

impl OpenTree {
    pub fn at(folder: PathBuf) -> Self {
        Self::Folder(folder, TreeReader::default())
    }

    pub fn size(&mut self) -> io::Result<u64> {
        match self {
            Self::Folder(folder, _) => Ok(files::size(folder)),
            Self::Remote(helper) => helper.call(RemoteTree::size),
        }
    }

    /// Gives `sink` the entries of one pass, under `top`, and returns what they lack. Only the sink's failures
    /// are errors.
    pub fn read(&mut self, top: &Path, pass: Pass, sink: &mut dyn Sink) -> io::Result<Vec<String>> {
        let helper = match self {
            Self::Folder(folder, reader) => {
                return Ok(reader.read(folder, top, pass, sink)?.into_lines());
            }
            Self::Remote(helper) => helper,
        };
        let mut sink_failure = None;
        let read = helper.call(|remote| {
            remote
                .read(top, pass, sink)
                .unwrap_or_else(|error| Err(sink_failure.insert(error).kind().into()))
        });
        match (sink_failure, read) {
            (Some(error), _) => Err(error),
            (None, Ok(problems)) => Ok(problems.into_lines()),
            (None, Err(error)) => Ok(vec![format!(
                "{} is left out, or is not whole: {error}",
                top.display()
            )]),
        }
    }

    /// Changes the tree in place, by the entries that `fill` gives. Their paths have no top folder. It returns once they are on disk.
    pub fn write(&mut self, fill: impl FnOnce(&mut dyn Sink) -> Result<()>) -> Result<()> {
        let problems = match self {
            Self::Folder(folder, _) => {
                let User { uid, gid } = User::current();
                let mut writer = TreeWriter::exact(folder, 0, Owner::User { uid, gid })?;
                fill(&mut writer)?;
                let problems = writer.finish()?;
                rustix::fs::syncfs(files::open_root(folder)?)?;
                problems
            }
            Self::Remote(helper) => helper.call(|remote| {
                remote.begin_writing(false)?;
                fill(remote).map_err(io::Error::other)?;
                remote.finish_writing()
            })?,
        };
        Ok(problems.into_result()?)
    }

    /// Reads all of a tree that nothing writes to.
    fn read_whole(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let lacks = self.read(".".as_ref(), Pass::Paused, sink)?;
        ensure!(lacks.is_empty(), "{}", lacks.join("; "));
        Ok(())
    }

    pub fn digest(&mut self) -> Result<[u8; 32]> {
        let mut digest = TreeDigest::default();
        self.read_whole(&mut digest)?;
        Ok(digest.finish())
    }

    /// Makes a copy at `to`, in place of whatever is there, and returns its digest once it is on disk and
    /// equals the original.
    pub fn copy_and_verify(&mut self, to: &Path, owner: Owner) -> Result<[u8; 32]> {
        unless_missing(files::remove(to))?;
        let mut writer = TreeWriter::exact(to, 0, owner)?;
        self.read_whole(&mut writer)?;
        writer.finish()?.into_result()?;
        rustix::fs::syncfs(files::open_root(files::split(to)?.0)?)?;
        let copied = Self::at(to.to_owned()).digest()?;
        ensure!(
            self.digest()? == copied,
            "the copy differs from the original, which may have changed meanwhile"
        );
        Ok(copied)
    }
}

/// A conversation's trees, each with the path that a copy gives it.
pub type Trees = Vec<(PathBuf, OpenTree)>;

/// Returns what the pass lacks.
pub fn read_all(trees: &mut Trees, pass: Pass, sink: &mut dyn Sink) -> io::Result<Vec<String>> {
    let mut lacks = Vec::new();
    for (top, tree) in trees {
        lacks.extend(tree.read(top, pass, sink)?);
    }
    Ok(lacks)
}

impl Storage {
    /// A pass that takes the trees as of `since`, unless something changes them.
    pub(super) fn live_pass(&self, kept: &Kept, mut since: SystemTime) -> Pass {
        if !self.provisioner.abilities().host_folders {
            since -= CLOCK_SKEW;
        }
        Pass::Live {
            since,
            has_processes: Handle::current().block_on(self.has_processes(kept)),
        }
    }

    /// Fails if the tree has vanished, or is on an engine that is not in use.
    pub(super) fn open_tree(&self, kept: &Kept, tree: &Tree) -> Result<OpenTree, Refusal> {
        let daemon = Handle::current();
        let Some(volume) = tree.place.volume() else {
            let folder = self.folder(kept, tree.holds);
            if !folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                return Err(home::missing(
                    kept,
                    tree.holds,
                    format!("at {} has vanished", folder.display()),
                ));
            }
            return Ok(OpenTree::at(folder));
        };
        daemon.block_on(self.provisioner.must_have(kept, tree))?;
        if let Some(folder) = daemon.block_on(self.provisioner.engine()?.volume_folder(volume))? {
            return Ok(OpenTree::at(folder));
        }
        let mut volumes = vec![volume.to_owned()];
        for other in kept.trees.iter().filter(|other| *other != tree) {
            if let Place::Claim(claim) = &other.place
                && daemon
                    .block_on(self.provisioner.must_have(kept, other))
                    .is_ok()
            {
                volumes.push(claim.clone());
            }
        }
        Ok(OpenTree::Remote(Box::new(Helper::start(
            &self.provisioner,
            volumes,
            kept.folder.to_string(),
        ))))
    }
}
