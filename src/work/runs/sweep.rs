//! Removes finished runs: one that someone deletes, and those that are older than the Runtime's `keepRuns`.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use berth_host::{
    blocking,
    files::{storage_failed, unless_missing},
};
use berth_specs::{Kind, Reason, Refusal, Run, Timestamp};
use berth_supervisor::files;
use tokio::time::{sleep, timeout};

use super::Runs;
use crate::state::{Body, Resource};

/// How often the disk is searched for logs and artifacts that belong to no run.
const SEARCH_PERIOD: Duration = Duration::from_secs(3600);
/// Runs that expire this close together go in one pass.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

impl Runs {
    /// Removes a finished run's log, its artifacts, the events that name it, and its record. All of that is off
    /// the disk when this returns, but for artifacts on a cluster, which the conversation's next Pod removes.
    pub async fn erase(&self, run: &Run) -> Result<(), Refusal> {
        let name = &run.metadata.name;
        // A retry with the run's key must not start a run of the same name meanwhile.
        let _keying = self.keying.lock().await;
        if self.live(name).is_ok()
            || self
                .get(name)
                .is_some_and(|run| !run.status.phase.is_final())
        {
            return Err(
                Refusal::new(Reason::Busy, format!("run/{name} has not ended"))
                    .remedy(format!("Wait for it, or end it with: berth kill {name}")),
            );
        }
        // The record goes last, so that a failure leaves a run that can be erased again.
        self.remove_files_of(run).await?;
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

    /// Removes a run's log and its artifacts on this host.
    pub(super) async fn remove_files_of(&self, run: &Run) -> Result<(), Refusal> {
        let name = &run.metadata.name;
        let mut folders = vec![self.layout.run_log(name)];
        folders.extend(
            self.layout
                .every_artifacts(&self.store.kept.folder_of(&run.spec.conversation))
                .map(|all| all.join(&**name)),
        );
        blocking(move || {
            for folder in folders {
                unless_missing(files::remove(&folder)).map_err(|error| {
                    storage_failed(format_args!("{}: {error}", folder.display()))
                })?;
            }
            Ok(())
        })
        .await
    }

    /// Removes each run when it expires, and now and then the files that no run claims. Never returns.
    pub async fn keep_sweeping(self: &Arc<Self>) {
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
                let runs = self.clone();
                blocking(move || {
                    for path in runs.expired_files() {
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
        for object in self.store.view.all(Resource::Runs) {
            let Body::Run(run) = &object.body else {
                continue;
            };
            let Some(finished_at) = run.status.finished_at else {
                continue;
            };
            if finished_at + kept > now {
                next = next.min(finished_at + kept);
                continue;
            }
            let (name, _keying) = (&run.metadata.name, self.keying.lock().await);
            // Since the listing, its key may have started another run of this name.
            if self.get(name).as_ref() != Some(run) {
                continue;
            }
            if let Err(refusal) = self.remove_files_of(run).await {
                tracing::warn!(run = %name, "its files are left for a later search: {refusal}");
            }
            self.store.history.forget(Resource::Runs, name);
        }
        next
    }

    /// The logs and artifacts that no kept run needs.
    pub fn expired_files(&self) -> Vec<PathBuf> {
        let kept = self.kept_for();
        let is_old = |time: Timestamp| Timestamp::now().since(time) > kept;
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_forgotten = |entry: &fs::DirEntry| {
            entry
                .file_name()
                .to_string_lossy()
                .parse()
                .ok()
                .and_then(|name| self.get(&name))
                .is_none()
        };
        let is_stale = |entry: &fs::DirEntry| {
            // A run can set a folder's mtime to any date, but not its ctime.
            let touched = entry
                .metadata()
                .map(|it| it.mtime().min(it.ctime()).max(0) as u64);
            touched.is_ok_and(|seconds| is_old(Timestamp::EPOCH + Duration::from_secs(seconds)))
        };
        let artifacts = entries(self.layout.all_artifacts())
            .flat_map(|conversation| entries(conversation.path()))
            .filter(is_stale);
        entries(self.layout.run_logs())
            .chain(artifacts)
            .filter(is_forgotten)
            .map(|entry| entry.path())
            .collect()
    }
}
