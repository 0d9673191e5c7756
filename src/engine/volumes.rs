//! What backups, restores and purges need from an engine.

use std::{collections::HashMap, path::Path};

use berth_specs::*;
use tokio::io::DuplexStream;

use crate::store::Volume;

pub fn copy_failed(volume: &str, why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::StorageFailed, format!("the copy of the volume {volume} failed: {why}"))
}

pub trait Volumes {
    /// Whether this install made the volume. `None` if there is none of that name.
    async fn is_ours(&self, volume: &str) -> Result<Option<bool>, Refusal>;

    /// This install's volumes that a restore made.
    async fn restored(&self) -> Result<Vec<String>, Refusal>;

    /// How many bytes each volume takes. One that has vanished is left out.
    async fn measure(&self, volumes: &[String]) -> Result<HashMap<String, u64>, Refusal>;

    /// Writes the volume as a tar archive, with one folder at its top.
    async fn read(&self, conversation: &Name, volume: &str, to: DuplexStream) -> Result<(), Refusal>;

    /// What the paths of an archive for [`Self::fill`] start with.
    async fn top(&self) -> Result<&'static Path, Refusal>;

    /// Unpacks a tar archive into a restore's volume. A container must be able to mount it with those `beside`.
    async fn fill(
        &self,
        conversation: &Name,
        volume: &Volume,
        beside: &[Volume],
        from: DuplexStream,
    ) -> Result<(), Refusal>;

    /// Records `all` as a conversation's volumes, of which those in `new` have just been made.
    async fn adopt(&self, conversation: &Name, all: Vec<Volume>, new: &[Volume]) -> Result<(), Refusal>;

    /// Removes a volume of this install, which none of its conversations' containers may still use.
    async fn remove_volume(&self, volume: &str) -> Result<(), Refusal>;

    /// Fails if the volume has vanished, before an engine could make an empty one.
    async fn must_have(&self, volume: &str) -> Result<(), Refusal> {
        match self.is_ours(volume).await? {
            Some(true) => Ok(()),
            _ => Err(Refusal::new(Reason::HomeMissing, format!("the volume {volume} has vanished"))),
        }
    }
}
