//! A conversation's volumes are made once, and never silently replaced.

use berth_specs::*;

use super::Volumes;
use crate::store::{Holds, Store, Volume};

/// The volume that a conversation has for `holds`, or is to get.
pub fn volume(store: &Store, settings: &Settings, holds: Holds) -> Volume {
    let recorded = store.volumes_of(&settings.name).into_iter().find(|it| it.holds == holds);
    let name = recorded
        .map_or_else(|| format!("berth-{}-{}-{}", settings.name, holds.word(), store.install), |it| it.name);
    Volume { name, holds, identity: settings.identity.clone() }
}

/// Whether the volume has been made. Fails if it has, and is no longer there.
pub async fn exists(
    engine: &impl Volumes,
    store: &Store,
    conversation: &Name,
    volume: &Volume,
) -> Result<bool, Refusal> {
    let Some(recorded) = store.volumes_of(conversation).into_iter().find(|it| it.name == volume.name) else {
        return Ok(false);
    };
    let problem = match engine.is_ours(&volume.name).await? {
        _ if recorded != *volume => "belongs to an earlier conversation with another id",
        Some(true) => return Ok(true),
        Some(false) => "has been replaced by one that Berth did not make",
        None => "has vanished",
    };
    let first = if volume.holds == Holds::Workspace { "delete the conversation and " } else { "" };
    Err(Refusal::new(Reason::HomeMissing, format!("the {} volume {} {problem}", volume.holds, volume.name))
        .remedy(format!(
            "Restore it with `berth restore`, or {first}start afresh with: berth storage purge {conversation}"
        )))
}

/// Records a volume that has just been made, unless its name turns out to be a stranger's.
pub async fn record(
    engine: &impl Volumes,
    store: &Store,
    conversation: &Name,
    new: &Volume,
) -> Result<(), Refusal> {
    check_name(engine, new).await?;
    let new = std::slice::from_ref(new);
    engine.adopt(conversation, [&store.volumes_of(conversation), new].concat(), new).await
}

pub async fn check_name(engine: &impl Volumes, volume: &Volume) -> Result<(), Refusal> {
    if engine.is_ours(&volume.name).await? == Some(true) {
        return Ok(());
    }
    let message = format!("the name {} is taken by a volume that Berth did not make", volume.name);
    Err(Refusal::new(Reason::HomeMissing, message).remedy("Remove that volume"))
}
