//! Finds a connector's conversation by its platform and id, or creates it.

use axum::{Extension, Json, http::StatusCode};
use berth_host::hashing::digest;
use berth_specs::{
    API_VERSION, Identity, Kind, Labels, Name, PlatformId, Text, Timeout, Variables,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    Api, Result, State,
    caller::Caller,
    extract::{Payload, Query},
    records::{WriteQuery, Written, create},
};
use crate::state::Resource;

/// A conversation that should exist.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Ensure {
    platform: Name,
    id: PlatformId,
    /// What people call it, such as a channel's name. A new record's name starts with this.
    title: Option<Text>,
    /// These apply only if it has to be created.
    labels: Option<Labels>,
    profile: Option<Name>,
    idle_timeout: Option<Timeout>,
    env: Option<Variables>,
}

pub async fn ensure(
    api: State,
    caller: Caller,
    Payload(wanted): Payload<Ensure>,
) -> Result<(StatusCode, Written)> {
    let Ensure {
        platform,
        id,
        title,
        labels,
        profile,
        idle_timeout,
        env,
    } = wanted;
    let identity = Identity {
        platform: platform.clone(),
        id: id.to_string(),
    };
    let find = || {
        let name = api.store.catalog().with_identity(&identity)?.clone();
        caller
            .find(&api, Resource::Records(Kind::Conversation), &name)
            .ok()
            .map(|found| (StatusCode::OK, Json(found)))
    };
    if let Some(found) = find() {
        return Ok(found);
    }
    let name = free_name(&api, &identity, title.as_deref());
    let spec = json!({"platform": platform, "id": id, "profile": profile, "idleTimeout": idle_timeout, "env": env});
    let record = json!({"apiVersion": API_VERSION, "kind": Kind::Conversation, "metadata": {"name": name, "labels": labels}, "spec": spec});
    match create(
        api.clone(),
        Extension(Kind::Conversation),
        caller.clone(),
        Query(WriteQuery::default()),
        Payload(record),
    )
    .await
    {
        Ok(created) => Ok(created),
        // Someone else may have been quicker.
        Err(status) => find().ok_or(status),
    }
}

/// A name that no record has. A conversation that was deleted gets its name back.
fn free_name(api: &Api, identity: &Identity, title: Option<&str>) -> Name {
    let catalog = api.store.catalog();
    let is_free = |name: &Name| catalog.conversation(name).is_none();
    if let Some(former) = api.store.kept.name_of(identity).filter(is_free) {
        return former;
    }
    let Identity { platform, id } = identity;
    let readable = Name::slug(&format!("{platform} {}", title.unwrap_or(id)), 32);
    let mut hash = digest(&[platform, id]);
    let mut clashes = 0;
    loop {
        let name = Name::with_suffix(&readable, &hash[..20]);
        if is_free(&name) {
            return name;
        }
        clashes += 1;
        hash = digest(&[platform, id, &clashes.to_string()]);
    }
}
