//! A conversation's volumes are made once, and never silently replaced.

use berth_specs::*;

use super::{HOME_ENGINE, Known, Volumes};
use crate::{
    store::{Holds, Store, Volume},
    util::to_json,
};

/// The store's fact that lists the names which turned out to be taken.
const TAKEN: &str = "taken-volume-names";

fn taken(store: &Store) -> Vec<String> {
    store.json_fact(TAKEN).unwrap_or_default()
}

/// The volume that a conversation has for `holds`, or is to get.
pub fn volume(store: &Store, settings: &Settings, holds: Holds) -> Volume {
    let recorded = store.volumes_of(&settings.name).into_iter().find(|it| it.holds == holds);
    let free = || {
        let (usual, taken) =
            (format!("berth-{}-{}-{}", settings.name, holds.word(), store.install), taken(store));
        let others = (2..).map(|number| format!("{usual}.{number}"));
        [usual.clone()].into_iter().chain(others).find(|name| !taken.contains(name)).unwrap_or_default()
    };
    Volume { name: recorded.map_or_else(free, |it| it.name), holds, identity: settings.identity.clone() }
}

/// Whether the volume has been made. Fails if it has, and is no longer there.
pub async fn exists(
    engine: &impl Volumes,
    store: &Store,
    conversation: &Name,
    volume: &Volume,
) -> Result<bool, Refusal> {
    let Some(recorded) = recorded(store, conversation, volume) else { return Ok(false) };
    confirm(conversation, &recorded, volume, engine.is_ours(&volume.name).await?).map(|()| true)
}

pub fn recorded(store: &Store, conversation: &Name, volume: &Volume) -> Option<Volume> {
    store.volumes_of(conversation).into_iter().find(|it| it.name == volume.name)
}

/// Fails unless the `recorded` volume is the one that is `wanted`, and the engine still has it as ours.
pub fn confirm(
    conversation: &Name,
    recorded: &Volume,
    wanted: &Volume,
    is_ours: Option<bool>,
) -> Result<(), Refusal> {
    let problem = match is_ours {
        _ if recorded != wanted => "belongs to an earlier conversation with another id",
        Some(true) => return Ok(()),
        Some(false) => "has been replaced by one that Berth did not make",
        None => "has vanished, or is on another engine than the Runtime now names",
    };
    let first = if wanted.holds == Holds::Workspace { "delete the conversation and " } else { "" };
    Err(Refusal::new(Reason::HomeMissing, format!("the {} volume {} {problem}", wanted.holds, wanted.name))
        .remedy(format!(
            "Restore it with `berth restore`, or {first}start afresh with: berth storage purge {conversation}"
        )))
}

/// Records a volume that has just been made, and is known to be ours.
pub async fn record(
    engine: &impl Volumes,
    store: &Store,
    conversation: &Name,
    new: &Volume,
) -> Result<(), Refusal> {
    let new = std::slice::from_ref(new);
    engine.adopt(conversation, [&store.volumes_of(conversation), new].concat(), new).await
}

/// Stores `all` as a conversation's volumes, and which engine holds them.
pub async fn save(
    store: &Store,
    engine: &EngineInfo,
    conversation: &Name,
    all: Vec<Volume>,
) -> Result<(), Refusal> {
    store.set_fact(HOME_ENGINE, to_json(&Known::from(engine))).await?;
    store.set_volumes(conversation, all).await
}

/// Docker leaves a volume without its labels if it dies while it makes one. That proves no ownership, so the
/// volume is left alone, and the next attempt takes another name.
pub async fn check_name(engine: &impl Volumes, store: &Store, volume: &Volume) -> Result<(), Refusal> {
    if engine.is_ours(&volume.name).await? == Some(true) {
        return Ok(());
    }
    store.set_fact(TAKEN, to_json(&[taken(store), vec![volume.name.clone()]].concat())).await?;
    let message = format!("the name {} is taken by a volume without this install's label", volume.name);
    Err(Refusal::new(Reason::StartFailed, message).remedy("Try again; Berth will take another name"))
}
