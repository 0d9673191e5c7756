//! Removes the logs and artifacts of runs that are long over.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use berth_image::files;
use berth_specs::*;

use super::{Runs, log};
use crate::{
    layout::unless_missing,
    store::{Body, Resource, storage_failed},
    util::blocking,
};

impl Runs {
    /// A key gives the same name each time, and the files of a forgotten run must not pass for the new one's.
    pub(super) async fn clear_files_of(&self, run: &Run) -> Result<(), Refusal> {
        let log = log::folder(&self.layout, &run.metadata.name);
        let artifacts =
            self.layout.every_artifacts(&run.spec.conversation).map(|it| it.join(&*run.metadata.name));
        let cleared = blocking(move || {
            artifacts.iter().for_each(|folder| drop(files::remove(folder)));
            unless_missing(files::remove(&log))
        });
        cleared.await.map_err(storage_failed)
    }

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
