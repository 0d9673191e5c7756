//! Follows a folder of specs.
//!
//! File events only say when to look. The folder is then applied as a whole, and only if all of it can be
//! read, so a broken, empty or unreadable file, or a folder that has gone, keeps the last good records.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use berth_host::{blocking, files::Stamp};
use berth_specs::{
    Condition, Event, Fault, Key, Problem, RuntimeStatus, Severity, Truth,
    load::{Loaded, spec_files},
};
use notify::{RecursiveMode, Watcher};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::state::{Edit, Manager, Store, Write, WriteError};

/// Changes are applied once the folder has been quiet this long, or at the latest after `LONGEST_DELAY`.
const QUIET: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// A record is deleted only if it is still missing this much later: editors and git remove, then write.
const DELETE_DELAY: Duration = Duration::from_secs(1);
const CONDITION: &str = RuntimeStatus::SPECS_APPLIED;

/// What each file held when it was last read.
#[derive(Default)]
struct Cache(HashMap<PathBuf, (Option<Stamp>, Loaded)>);

pub struct Follower {
    folder: PathBuf,
    store: Arc<Store>,
    cache: Cache,
    watcher: notify::RecommendedWatcher,
    watched: BTreeSet<PathBuf>,
    changed: Arc<Notify>,
    /// The records that the folder lacks, and since when.
    missing: HashMap<Key, Instant>,
}

impl Follower {
    /// Applies the folder once.
    pub async fn start(folder: &Path, store: Arc<Store>) -> Result<Self> {
        let changed = Arc::new(Notify::new());
        let notifier = changed.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            if !event.is_ok_and(|event| event.kind.is_access()) {
                notifier.notify_one();
            }
        })?;
        let (cache, watched, missing) = Default::default();
        let mut follower = Self {
            folder: folder.to_owned(),
            store,
            cache,
            watcher,
            watched,
            changed,
            missing,
        };
        follower.sync().await;
        Ok(follower)
    }

    pub async fn follow(mut self, resync: Duration) {
        loop {
            let delay = if self.missing.is_empty() {
                resync
            } else {
                DELETE_DELAY
            };
            if timeout(delay, self.changed.notified()).await.is_ok() {
                let settle =
                    async { while timeout(QUIET, self.changed.notified()).await.is_ok() {} };
                tokio::select! {
                    () = settle => {}
                    () = sleep(LONGEST_DELAY) => {}
                }
            }
            self.sync().await;
        }
    }

    async fn sync(&mut self) {
        let (folder, mut cache) = (self.folder.clone(), std::mem::take(&mut self.cache));
        let (loaded, folders);
        (self.cache, loaded, folders) = blocking(move || {
            let (loaded, folders) = cache.read(&folder);
            (cache, loaded, folders)
        })
        .await;
        self.watch(folders);
        let problems = match loaded.problems.is_empty() {
            true => self.apply(&loaded).await,
            false => {
                self.missing.clear();
                loaded.problems
            }
        };
        self.report(&problems);
    }

    /// Watches each folder by itself. Doing so anew follows one that has been replaced.
    fn watch(&mut self, folders: BTreeSet<PathBuf>) {
        for gone in self.watched.difference(&folders) {
            self.watcher.unwatch(gone).ok();
        }
        for folder in &folders {
            self.watcher.watch(folder, RecursiveMode::NonRecursive).ok();
        }
        // Whatever was written to a new folder before it was watched would go unnoticed.
        if !folders.is_subset(&self.watched) {
            self.changed.notify_one();
        }
        self.watched = folders;
    }

    async fn apply(&mut self, loaded: &Loaded) -> Vec<Problem> {
        let catalog = self.store.catalog();
        let declared: HashSet<Key> = loaded
            .records
            .iter()
            .map(|sourced| sourced.record.key())
            .collect();
        let missing = catalog
            .iter()
            .filter(|record| Manager::Folder.manages(record))
            .map(|record| record.key());
        let since = |key: Key| {
            (
                key.clone(),
                self.missing.get(&key).copied().unwrap_or_else(Instant::now),
            )
        };
        self.missing = missing
            .filter(|key| !declared.contains(key))
            .map(since)
            .collect();
        let mut taken = Vec::new();
        // A file with no record may have been cut short, and the missing records may be its own.
        if let Some(blank) = self.cache.blank().filter(|_| !self.missing.is_empty()) {
            self.missing.clear();
            taken.push(Problem::in_file(
                &blank.to_string_lossy(),
                "is empty, so nothing is deleted; to delete records, delete the file too",
            ));
        } else if self
            .missing
            .values()
            .any(|since| since.elapsed() < DELETE_DELAY)
        {
            return Vec::new();
        }

        let mut edits: Vec<_> = self
            .missing
            .drain()
            .map(|(key, _)| Edit::Delete(key))
            .collect();
        for sourced in &loaded.records {
            let (record, old) = (&sourced.record, catalog.get(&sourced.record.key()));
            match old.and_then(|old| Manager::Folder.conflict(old)) {
                Some(_) => taken.push(sourced.problem(&Fault::at(
                    "metadata.name",
                    "is managed by `cli`; `berth delete` it to hand it to the folder",
                ))),
                None if old.is_some_and(|old| {
                    old.says_the_same(record) && Manager::Folder.manages(old)
                }) => {}
                None if old.is_some_and(|old| {
                    self.store
                        .records
                        .would_undo_a_change(&Manager::Folder, record, old)
                }) =>
                {
                    taken.push(sourced.problem(&Fault::at(
                        "metadata.resourceVersion",
                        "the record has changed since; export it again, or remove this line to overwrite the change",
                    )));
                }
                None => edits.push(record.clone().into_declared().into()),
            }
        }
        let write = Write {
            manager: Manager::Folder,
            force: false,
            dry_run: false,
        };
        match self.store.records.write(write, |_| Ok(edits)).await {
            Ok(_) => taken,
            Err(WriteError::Invalid(clashes)) => loaded.place(&clashes),
            Err(other) => vec![Problem::in_file(&self.folder.to_string_lossy(), other)],
        }
    }

    fn report(&self, problems: &[Problem]) {
        let (severity, condition) = match problems {
            [] if !self.missing.is_empty() => return,
            [] => (
                Severity::Normal,
                Condition::new(
                    CONDITION,
                    Truth::True,
                    "SpecsApplied",
                    format!("{} is applied", self.folder.display()),
                ),
            ),
            [first, rest @ ..] => {
                let more = if rest.is_empty() {
                    String::new()
                } else {
                    format!(" (and {} more)", rest.len())
                };
                let condition = Condition::new(
                    CONDITION,
                    Truth::False,
                    "SpecsInvalid",
                    format!("{}{more}", first.headline()),
                );
                let remedy = format!(
                    "The last good records are kept. Run: berth validate {}",
                    self.folder.display()
                );
                (
                    Severity::Warning,
                    Condition {
                        remedy: Some(remedy),
                        ..condition
                    },
                )
            }
        };
        let event = Event::new(
            severity,
            &Key::runtime(),
            &condition.reason,
            &condition.message,
        );
        if self.store.statuses.set_condition(condition) {
            self.store.history.record(event);
        }
    }
}

impl Cache {
    /// A file that holds no record.
    fn blank(&self) -> Option<&PathBuf> {
        self.0
            .iter()
            .filter(|(_, (_, loaded))| loaded.records.is_empty())
            .map(|(file, _)| file)
            .min()
    }

    /// Everything in the folder, and the folders in which a change could alter that.
    fn read(&mut self, folder: &Path) -> (Loaded, BTreeSet<PathBuf>) {
        let found = spec_files(folder);
        let mut all = Loaded::default();
        all.problems = found.problems;
        let mut earlier = std::mem::take(&mut self.0);
        for file in found.files {
            let now = stamp(&file);
            let (stamp, loaded) = earlier
                .remove(&file)
                .filter(|(then, _)| now.is_some() && *then == now)
                .unwrap_or_else(|| (now, read_file(&file)));
            all.extend(&loaded);
            self.0.insert(file, (stamp, loaded));
        }
        if self.0.is_empty() && all.problems.is_empty() {
            all.problems.push(Problem::in_file(
                &folder.to_string_lossy(),
                "holds no spec file",
            ));
        }
        all.refuse_duplicates();
        // The folder, or a link on the way to it, may be swapped.
        let above = folder
            .ancestors()
            .filter(|path| *path == folder || path.is_symlink() || !path.exists())
            .filter_map(Path::parent);
        let linked = found
            .links
            .iter()
            .filter_map(|link| Some(link.canonicalize().ok()?.parent()?.to_owned()));
        let folders = found
            .folders
            .into_iter()
            .chain(above.map(Path::to_owned))
            .chain(linked);
        (
            all,
            folders
                .filter_map(|folder| folder.canonicalize().ok())
                .collect(),
        )
    }
}

fn stamp(file: &Path) -> Option<Stamp> {
    Stamp::of(&fs::metadata(file).ok()?, QUIET / 2)
}

fn read_file(file: &Path) -> Loaded {
    let mut loaded = Loaded::default();
    loaded.add_file(file);
    loaded
}
