//! Removes the logs and artifacts of runs that are long over.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use berth_specs::*;

use super::Runs;
use crate::store::{Body, Resource};

impl Runs {
    /// Forgets old runs, and returns the folders that no kept run needs.
    pub fn expired_files(&self) -> Vec<PathBuf> {
        let is_old = |time: Timestamp| Timestamp::now().since(time) > Run::KEPT;
        for object in self.store.view.all(Resource::Runs) {
            if matches!(&object.body, Body::Run(run) if run.status.finished_at.is_some_and(is_old)) {
                self.store.forget(Resource::Runs, &object.body.metadata().name);
            }
        }
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_forgotten = |entry: &fs::DirEntry| {
            entry.file_name().to_string_lossy().parse().ok().and_then(|name| self.get(&name)).is_none()
        };
        let is_stale = |entry: &fs::DirEntry| {
            // A run can set a folder's mtime to any date, but not its ctime.
            let touched = entry.metadata().map(|it| it.mtime().min(it.ctime()).max(0) as u64);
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
