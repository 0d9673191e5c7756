//! Removes finished runs: one that someone deletes, and those that are older than the Runtime's `keepRuns`.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use berth_host::{
    blocking,
    files::{storage_failed, unless_missing},
    layout::Layout,
};
use berth_specs::Name;
use berth_specs::{Kind, Reason, Refusal, Run, Timestamp};
use berth_supervisor::files;
use tokio::time::{sleep, timeout};

use super::registry::Runs;
use crate::state::{Body, Resource, Store};

/// How often the disk is searched for logs and artifacts that belong to no run.
const SEARCH_PERIOD: Duration = Duration::from_secs(3600);
/// How many bytes of finished runs' logs one conversation keeps.
const LOGS_FOR_EACH: u64 = 1 << 30;
/// Runs that expire this close together go in one pass.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Sweeper {
    pub layout: Layout,
    pub store: Arc<Store>,
    pub runs: Arc<Runs>,
}

impl Sweeper {
    /// Removes a finished run's log, its artifacts, the events that name it, and its record. All of that is off
    /// the disk when this returns, but for artifacts on a cluster, which the conversation's next Pod removes.
    pub async fn erase(&self, run: &Run) -> Result<(), Refusal> {
        let name = &run.metadata.name;
        // A retry with the run's key must not start a run of the same name meanwhile.
        let _naming = self.runs.naming.of(name).lock_owned().await;
        if self.runs.live(name).is_ok()
            || self
                .runs
                .get(name)
                .is_some_and(|run| !run.status.phase.is_final())
        {
            return Err(
                Refusal::new(Reason::Busy, format!("run/{name} has not ended"))
                    .remedy(format!("Wait for it, or end it with: berth kill {name}")),
            );
        }
        // The record goes last, so that a failure leaves a run that can be erased again.
        remove_files_of(&self.layout, &self.store, run).await?;
        for object in self.store.view.all(Resource::Events) {
            // A run's name ends in a random suffix, so no other text holds it by chance.
            if let Body::Event(record) = &object.body
                && record.event.message.contains(&**name)
            {
                self.store
                    .history
                    .forget(Resource::Events, &record.metadata.name);
            }
        }
        self.store.history.forget(Resource::Runs, name);
        self.store.history.flush().await
    }

    /// Removes each run when it expires, and now and then the files that no run claims. Never returns.
    pub async fn keep_sweeping(&self) {
        let expire = async {
            loop {
                let kept = self.kept_for();
                let next = self.remove_expired(kept).await;
                // The cap makes up for a clock that is set forward, or a host that was suspended.
                let wait = next
                    .since(Timestamp::now())
                    .clamp(SHORTEST_WAIT, SEARCH_PERIOD);
                timeout(wait, self.until_kept_for_changes(kept)).await.ok();
            }
        };
        let search = async {
            loop {
                let Self { layout, store, .. } = self.clone();
                blocking(move || {
                    for path in unclaimed_files(&layout, &store) {
                        files::remove(&path).ok();
                    }
                })
                .await;
                sleep(SEARCH_PERIOD).await;
            }
        };
        tokio::join!(expire, search);
    }

    fn kept_for(&self) -> Duration {
        self.store.catalog().policy().keep_runs.0
    }

    async fn until_kept_for_changes(&self, from: Duration) {
        let mut runtime = self.store.view.subscribe(Resource::Records(Kind::Runtime));
        while self.kept_for() == from && runtime.changed().await.is_ok() {}
    }

    /// Removes the runs that ended more than `kept` ago, and returns the earliest time at which another can expire.
    async fn remove_expired(&self, kept: Duration) -> Timestamp {
        let now = Timestamp::now();
        let mut next = now + kept;
        for run in &self.runs.all() {
            let Some(finished_at) = run.status.finished_at else {
                continue;
            };
            if finished_at + kept > now {
                next = next.min(finished_at + kept);
                continue;
            }
            let name = &run.metadata.name;
            let _naming = self.runs.naming.of(name).lock_owned().await;
            // Since the listing, its key may have started another run of this name.
            if self.runs.get(name).as_ref() != Some(run) {
                continue;
            }
            if let Err(refusal) = remove_files_of(&self.layout, &self.store, run).await {
                tracing::warn!(run = %name, "its files are left for a later search: {refusal}");
            }
            self.store.history.forget(Resource::Runs, name);
        }
        next
    }
}

/// Removes the oldest logs of a conversation's finished runs, past [`LOGS_FOR_EACH`]. Their records and keys stay.
pub async fn trim_logs(layout: Layout, runs: Arc<Runs>, conversation: Name) {
    let mut finished = runs.all();
    finished.retain(|run| {
        run.spec.conversation == conversation && run.spec.detached && run.status.phase.is_final()
    });
    finished.sort_by_key(|run| std::cmp::Reverse(run.status.finished_at));
    let mut total = 0;
    for run in finished {
        total += run
            .status
            .output_bytes
            .unwrap_or(0)
            .min(super::log::LARGEST);
        let name = &run.metadata.name;
        let _naming = runs.naming.of(name).lock_owned().await;
        if total > LOGS_FOR_EACH && runs.get(name).as_ref() == Some(&run) {
            let folder = layout.run_log(name);
            blocking(move || files::remove(&folder)).await.ok();
        }
    }
}

/// Removes a run's log and its artifacts on this host.
pub async fn remove_files_of(layout: &Layout, store: &Store, run: &Run) -> Result<(), Refusal> {
    let name = &run.metadata.name;
    let mut folders = vec![layout.run_log(name)];
    folders.extend(
        layout
            .every_artifacts(&store.kept.folder_of(&run.spec.conversation))
            .map(|all| all.join(&**name)),
    );
    blocking(move || {
        for folder in folders {
            unless_missing(files::remove(&folder))
                .map_err(|error| storage_failed(format_args!("{}: {error}", folder.display())))?;
        }
        Ok(())
    })
    .await
}

/// The logs and artifacts that no kept run needs. This reads the disk.
pub fn unclaimed_files(layout: &Layout, store: &Store) -> Vec<PathBuf> {
    let kept = store.catalog().policy().keep_runs.0;
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let has_record = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().parse();
        name.is_ok_and(|name| store.view.get(Resource::Runs, &name).is_some())
    };
    let is_old = |entry: &fs::DirEntry| {
        entry.metadata().is_ok_and(|metadata| {
            // A run can set a folder's mtime to any date, but not its ctime.
            let seconds = metadata.mtime().min(metadata.ctime()).max(0) as u64;
            Timestamp::now().since(Timestamp::EPOCH + Duration::from_secs(seconds)) > kept
        })
    };
    let old_artifacts = entries(layout.all_artifacts())
        .flat_map(|conversation| entries(conversation.path()))
        .filter(is_old);
    entries(layout.run_logs())
        .chain(old_artifacts)
        .filter(|entry| !has_record(entry))
        .map(|entry| entry.path())
        .collect()
}
