//! Saves asking the engine for an image while the file that holds its tags has not changed.
//!
//! Looking at that file is an observation of its own, so this relies on no event. It takes microseconds,
//! where the engine takes longer than the rest of a warm turn.

use std::{
    collections::HashMap,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use berth_specs::ImageRef;
use parking_lot::Mutex;

use super::{client::Host, resolve::Image};

/// A file can change again within one tick of the clock that stamps it.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(u64, SystemTime);

#[derive(Default)]
pub struct Tags {
    /// Every change of a tag replaces it. `None` for a store, such as containerd's, that has no such file.
    file: Option<PathBuf>,
    answers: Mutex<HashMap<ImageRef, (Stamp, Image)>>,
}

impl Tags {
    pub fn of(host: &Host, is_podman: bool) -> Self {
        let file = match (is_podman, host.storage_driver.as_str()) {
            (true, "overlay") => Some("overlay-images/images.json"),
            (false, "overlay2") => Some("image/overlay2/repositories.json"),
            _ => None,
        };
        Self { file: file.map(|file| host.storage.join(file)), answers: Mutex::default() }
    }

    /// To be taken before the engine is asked. `None` if the file says nothing that can be relied on.
    pub fn stamp(&self) -> Option<Stamp> {
        let found = self.file.as_ref()?.metadata().ok()?;
        let changed = found.modified().ok().filter(|time| time.elapsed().is_ok_and(|age| age > TICK))?;
        Some(Stamp(found.ino(), changed))
    }

    pub fn recall(&self, reference: &ImageRef, stamp: Stamp) -> Option<Image> {
        self.answers.lock().get(reference).filter(|(then, _)| *then == stamp).map(|(_, image)| image.clone())
    }

    /// Each listing does this, so that the engine itself is still asked at every resync.
    pub fn forget(&self) {
        self.answers.lock().clear();
    }

    pub fn note(&self, reference: ImageRef, stamp: Stamp, image: Image) {
        self.answers.lock().insert(reference, (stamp, image));
    }
}
