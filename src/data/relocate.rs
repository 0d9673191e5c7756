//! Moves the state folder, the database, the HOMEs or the workspace root, with the daemon stopped.
//!
//! The destination appears in one step, whole and verified, and only then is the source removed. A journal
//! keeps the daemon from starting in between, and every step can be repeated.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use berth_host::{
    files::{private_folder, replace_file, unless_missing},
    layout::Layout,
};
use berth_specs::human_size;
use berth_specs::json::to_json;
use berth_supervisor::files::{self, Owner, split};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{
    disk::disks,
    markers::{self, JOURNAL, MOVED, Marker},
    tree::OpenTree,
};
use crate::{
    links::{Links, News},
    state::{Lock, Offline, with_suffix},
};

/// How long the supervisors that are alive get to dial in.
const ROLL_CALL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    State,
    Database,
    Workspaces,
    Homes,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Move {
    part: Part,
    pub from: PathBuf,
    pub to: PathBuf,
    /// The install once the move is done.
    pub after: Marker,
    /// The inode of what may take the destination's name: the source, or its verified copy. Nothing else
    /// that is found there proves that the source can go.
    arrival: u64,
}

fn is_vacant(path: &Path) -> bool {
    let is_empty = |mut entries: fs::ReadDir| {
        entries.all(|entry| entry.is_ok_and(|it| it.file_name() == MOVED))
    };
    !path.exists() || fs::read_dir(path).is_ok_and(is_empty)
}

/// Where a copy lies until it is verified. Whatever is there is removed.
fn partial(to: &Path) -> PathBuf {
    with_suffix(to, ".partial")
}

impl Move {
    pub fn plan(layout: &Layout, part: Part, to: &Path) -> Result<Self> {
        markers::check(layout)?;
        let install = Offline::facts(layout)?
            .remove("install")
            .with_context(|| format!("there is no install at {}", layout.state.display()))?;
        let (mut after, to) = (
            Marker::of(layout, &install),
            to.canonicalize().or_else(|_| std::path::absolute(to))?,
        );
        let from = match part {
            Part::State => &layout.state,
            Part::Database => &layout.database,
            Part::Workspaces => &layout.workspaces,
            Part::Homes => &layout.homes,
        };
        for path in [&mut after.state, &mut after.database, &mut after.workspaces]
            .into_iter()
            .chain(&mut after.homes)
        {
            *path = path
                .strip_prefix(from)
                .map_or(path.clone(), |inner| to.iter().chain(inner).collect());
        }
        // An install of version 0.1 has none yet.
        private_folder(&layout.homes)?;
        ensure!(
            is_vacant(&to) && !(part == Part::Database && to.exists()),
            "{} already exists, and is not an empty folder",
            to.display()
        );
        let partial = partial(&to);
        ensure!(
            partial.symlink_metadata().is_err(),
            "{} is in the way of the copy; rename it",
            partial.display()
        );
        let holder = to
            .ancestors()
            .skip(1)
            .find(|folder| folder.exists())
            .unwrap_or(&to);
        ensure!(
            rustix::fs::access(holder, rustix::fs::Access::WRITE_OK).is_ok(),
            "cannot write in {}; name a path inside a folder that this account can write",
            holder.display()
        );
        ensure!(
            !to.starts_with(from),
            "{} lies in {}",
            to.display(),
            from.display()
        );
        ensure!(
            part == Part::State || after.state == layout.state,
            "the state folder lies in it; move that out first"
        );
        ensure!(
            !berth_host::files::mount_points()?
                .iter()
                .any(|it| it.starts_with(&to)
                    || from.canonicalize().is_ok_and(|from| it.starts_with(from))),
            "a disk is mounted at one of the two; name a folder on the disk instead"
        );
        Layout {
            state: after.state.clone(),
            ..layout.clone()
        }
        .check_length()?;
        Ok(Self {
            part,
            arrival: from.metadata()?.ino(),
            from: from.canonicalize()?,
            to,
            after,
        })
    }

    pub fn interrupted(layout: &Layout) -> Result<Self> {
        let state = fs::read_to_string(layout.state.join(MOVED))
            .map_or(layout.state.clone(), |to| to.trim().into());
        let journals = [&layout.state, &state].map(|state| fs::read(state.join(JOURNAL)));
        Ok(serde_json::from_slice(&journals.into_iter().flatten().next().context(
            "no move is under way here. If the state folder was being moved, give that command again",
        )?)?)
    }

    /// What will happen, in a line. Fails if there is no room.
    pub fn describe(&self) -> Result<String> {
        let (size, disks) = (
            files::size(&self.from),
            disks([("", &*self.from), ("", &*self.to)]),
        );
        if let Some(disk) = disks.get(1).filter(|disk| disk.free < size) {
            bail!(
                "{} takes {}, and only {} is free there",
                self.from.display(),
                human_size(size),
                human_size(disk.free)
            );
        }
        let how = if disks.len() == 1 {
            "renamed"
        } else {
            "copied, verified and then removed"
        };
        Ok(format!(
            "{} ({}) goes to {}: it is {how}",
            self.from.display(),
            human_size(size),
            self.to.display()
        ))
    }

    pub async fn carry_out(&mut self, layout: &Layout) -> Result<()> {
        let _lock = Lock::take(&layout.state.join("daemon.lock"), &layout.state)
            .context("stop the daemon first")?;
        let journal = layout.state.join(JOURNAL);
        if !journal.exists() && !layout.state.join(MOVED).exists() {
            if self.part != Part::Database {
                stop_containers(layout).await?;
            }
            Offline::settle(&layout.database, markers::FACT, &to_json(&self.after))?;
            self.note(&journal)?;
        }
        let has_arrived = !is_vacant(&self.to) && self.to.metadata()?.ino() == self.arrival;
        if !has_arrived && let Err(error) = self.transfer(&journal) {
            // Nothing has been removed, so the install is as it was.
            unless_missing(files::remove(&partial(&self.to)))?;
            let before = Marker::of(layout, &self.after.install);
            before.write()?;
            Offline::settle(&layout.database, markers::FACT, &to_json(&before))?;
            fs::remove_file(&journal)?;
            return Err(error.context("nothing was moved"));
        }
        self.after.write()?;
        if self.part == Part::State {
            fs::create_dir_all(&self.from)?;
            replace_file(
                &self.from.join(MOVED),
                format!("{}\n", self.to.display()).as_bytes(),
                0o644,
            )?;
            let rest = fs::read_dir(&self.from)?
                .flatten()
                .filter(|entry| entry.file_name() != MOVED);
            rest.into_iter()
                .try_for_each(|entry| files::remove(&entry.path()))?;
        } else {
            unless_missing(files::remove(&self.from))?;
        }
        Ok(unless_missing(fs::remove_file(
            self.after.state.join(JOURNAL),
        ))?)
    }

    fn note(&self, journal: &Path) -> io::Result<()> {
        replace_file(journal, to_json(self).as_bytes(), 0o600)
            .and_then(|()| File::open(journal)?.sync_all())
    }

    fn transfer(&mut self, journal: &Path) -> Result<()> {
        ensure!(
            is_vacant(&self.to),
            "{} is no longer empty",
            self.to.display()
        );
        fs::remove_file(self.to.join(MOVED)).ok();
        let partial = partial(&self.to);
        let (parent, _) = split(&partial)?;
        fs::create_dir_all(parent)?;
        match fs::rename(&self.from, &self.to) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            renamed => return Ok(renamed?),
        }
        OpenTree::at(self.from.clone()).copy_and_verify(&partial, Owner::Original)?;
        self.arrival = partial.metadata()?.ino();
        if self.part == Part::State {
            self.note(&partial.join(JOURNAL))?;
        }
        self.note(journal)?;
        fs::rename(&partial, &self.to)?;
        Ok(File::open(parent)?.sync_all()?)
    }
}

/// Containers outlive the daemon, and have the old paths mounted. Idle ones are stopped; work is not.
async fn stop_containers(layout: &Layout) -> Result<()> {
    let (tell, mut news) = tokio::sync::mpsc::unbounded_channel();
    let links = Links::open(layout, &Offline::facts(layout)?["secret"], tell)?;
    let (up, deadline) = (links.alive(|_| true)?, Instant::now() + ROLL_CALL);
    let mut silent = up.clone();
    while let Some(awaited) = silent.iter().next() {
        let (container, news) =
            timeout_at(deadline, news.recv()).await.ok().flatten().with_context(|| {
                format!(
                    "{awaited} is up and does not answer; it may be paused. Start the daemon, and stop it"
                )
            })?;
        if let News::Hello(hello) = news {
            let runs: Vec<String> = hello.runs.into_keys().collect();
            ensure!(
                runs.is_empty(),
                "work is still going ({}). Start the daemon, and let it finish or kill it",
                runs.join(", ")
            );
            silent.remove(&container);
        }
    }
    for container in up {
        ensure!(
            links.shut_down(&container).await,
            "{container} does not stop"
        );
    }
    Ok(())
}
