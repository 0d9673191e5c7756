//! Saves asking the engine for an image while the file that holds its tags has not changed.
//!
//! Looking at that file is an observation of its own, so this relies on no event. It takes microseconds,
//! where the engine takes longer than the rest of a warm turn.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use berth_host::files::Stamp;
use berth_specs::ImageRef;
use parking_lot::Mutex;
use serde::Deserialize;

pub type Labels = Option<HashMap<String, String>>;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Image {
    pub id: berth_controllers::ImageId,
    pub config: Option<Config>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    pub labels: Labels,
}

#[derive(Default)]
pub struct Tags {
    /// Every change of a tag replaces it. `None` for a store, such as containerd's, that has no such file.
    file: Option<PathBuf>,
    answers: Mutex<HashMap<ImageRef, (Stamp, Image)>>,
}

impl Tags {
    pub fn of(storage: &Path, driver: &str, is_podman: bool) -> Self {
        let file = match (is_podman, driver) {
            (true, "overlay") => Some("overlay-images/images.json"),
            (false, "overlay2") => Some("image/overlay2/repositories.json"),
            _ => None,
        };
        Self {
            file: file.map(|file| storage.join(file)),
            answers: Mutex::default(),
        }
    }

    /// To be taken before the engine is asked. `None` if the file says nothing that can be relied on.
    pub fn stamp(&self) -> Option<Stamp> {
        Stamp::of(
            &self.file.as_ref()?.metadata().ok()?,
            Duration::from_secs(1),
        )
    }

    pub fn recall(&self, reference: &ImageRef, stamp: Stamp) -> Option<Image> {
        self.answers
            .lock()
            .get(reference)
            .filter(|(then, _)| *then == stamp)
            .map(|(_, image)| image.clone())
    }

    /// Podman can have further stores, and this file says nothing of an image that is in one of those.
    pub fn note(&self, reference: ImageRef, stamp: Stamp, image: &Image) {
        let text = self
            .file
            .iter()
            .find_map(|file| fs::read_to_string(file).ok())
            .unwrap_or_default();
        if text.contains(image.id.0.trim_start_matches("sha256:")) {
            self.answers
                .lock()
                .insert(reference, (stamp, image.clone()));
        }
    }

    /// Each listing and each event of an image does this, so the engine itself is still asked at every resync.
    pub fn forget(&self) {
        self.answers.lock().clear();
    }
}
