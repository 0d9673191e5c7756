//! Snapshots, undo and fork.

use axum::{Extension, Json, extract::Path, http::StatusCode};
use berth_client::api::{
    Changes, Fork, Items, NewSnapshot, OnBehalf, RestoreSnapshot, Rewound, Snapshot, Undo,
};
use berth_host::blocking;
use berth_specs::{API_VERSION, Claim, Fault, Identity, Kind, Name, Sender};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::runtime::Handle;

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Payload, Query},
    records::{self, WriteQuery, Written},
};
use crate::data::snapshots::{Goal, Selection};

const MAX_MESSAGE: usize = 1024;

/// The operator may also reach what a deleted conversation has left.
fn must_see(api: &Api, caller: &Caller, name: &Name) -> Result<()> {
    if caller.is_operator() {
        Ok(())
    } else {
        caller.workplace(api, name, None).map(drop)
    }
}

/// Where members can only read the workspace, they cannot take back what admins have written either.
fn must_be_able_to_write(
    api: &Api,
    caller: &Caller,
    name: &Name,
    sender: Option<&Sender>,
) -> Result<()> {
    if caller.is_operator() || !caller.workplace(api, name, sender)?.host_home {
        return Ok(());
    }
    let claim = Claim::of(sender, &caller.principal);
    if claim.is_some_and(|claim| api.store.catalog().policy().admin(&claim).is_some()) {
        return Ok(());
    }
    Err(ApiError::forbidden(format!(
        "{name} has the host home, so only an admin may restore or delete its snapshots"
    )))
}

fn conversation_and_id(Path((name, id)): Path<(String, String)>) -> Result<(Name, String)> {
    Ok((
        name.parse()
            .map_err(|why| ApiError::new(404, "NotFound", why))?,
        id,
    ))
}

pub async fn list(api: State, caller: Caller, Named(name): Named) -> Result<Json<Items<Snapshot>>> {
    must_see(&api, &caller, &name)?;
    Ok(Json(Items {
        items: api.storage.list_snapshots(&name).await?,
    }))
}

pub async fn create(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(wanted): Payload<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    must_see(&api, &caller, &name)?;
    let message = wanted.message.as_deref().unwrap_or_default().to_owned();
    if message.len() > MAX_MESSAGE {
        return Err(ApiError::invalid(
            "",
            Fault::at("message", format!("is longer than {MAX_MESSAGE} bytes")),
        ));
    }
    Ok((
        StatusCode::CREATED,
        Json(api.storage.create_snapshot(&name, message).await?),
    ))
}

pub async fn delete(
    api: State,
    caller: Caller,
    path: Path<(String, String)>,
    Query(OnBehalf { sender }): Query<OnBehalf>,
) -> Result<Json<Snapshot>> {
    let (name, id) = conversation_and_id(path)?;
    must_be_able_to_write(&api, &caller, &name, sender.as_ref())?;
    api.storage.make_room_for(&caller.principal);
    Ok(Json(api.storage.delete_snapshot(&name, id).await?))
}

#[derive(Deserialize, JsonSchema)]
pub struct DiffQuery {
    /// The id of another snapshot. By default, the present files.
    to: Option<String>,
}

pub async fn diff(
    api: State,
    caller: Caller,
    path: Path<(String, String)>,
    Query(query): Query<DiffQuery>,
) -> Result<Json<Changes>> {
    let (name, id) = conversation_and_id(path)?;
    must_see(&api, &caller, &name)?;
    Ok(Json(api.storage.diff_snapshots(&name, id, query.to).await?))
}

pub async fn restore(
    api: State,
    caller: Caller,
    path: Path<(String, String)>,
    Payload(wanted): Payload<RestoreSnapshot>,
) -> Result<Json<Rewound>> {
    let (name, id) = conversation_and_id(path)?;
    must_be_able_to_write(&api, &caller, &name, wanted.sender.as_ref())?;
    let selection = Selection::new(wanted.only, &wanted.paths)
        .map_err(|why| ApiError::invalid("", Fault::at("paths", why)))?;
    Ok(Json(
        api.storage
            .rewind(
                &name,
                Goal::Snapshot(id, selection),
                caller.principal,
                wanted.confirm,
            )
            .await?,
    ))
}

pub async fn undo(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(wanted): Payload<Undo>,
) -> Result<Json<Rewound>> {
    must_be_able_to_write(&api, &caller, &name, wanted.sender.as_ref())?;
    Ok(Json(
        api.storage
            .rewind(
                &name,
                Goal::Undo(wanted.run),
                caller.principal,
                wanted.confirm,
            )
            .await?,
    ))
}

/// The new record goes the way of any that the caller creates, so it can have nothing that they could not declare.
pub async fn fork(
    api: State,
    caller: Caller,
    Named(source): Named,
    Payload(wanted): Payload<Fork>,
) -> Result<(StatusCode, Written)> {
    let platform = caller.workplace(&api, &source, None)?.identity.platform;
    let original = caller.find(
        &api,
        crate::state::Resource::Records(Kind::Conversation),
        &source,
    )?;
    let Fork { name, id, snapshot } = wanted;
    let identity = Identity {
        platform,
        id: id.as_deref().unwrap_or(&name).to_owned(),
    };
    let mut spec = json!(api.store.catalog().conversation(&source));
    (spec["id"], spec["state"]) = (json!(id), json!(null));
    if caller.is_operator() {
        spec["workspace"] = json!(null);
    }
    let metadata = json!({"name": name, "labels": original.body.metadata().labels});
    let record = json!({"apiVersion": API_VERSION, "kind": Kind::Conversation, "metadata": metadata, "spec": spec});

    let storage = api.storage.clone();
    let create = move |query| {
        records::create(
            api.clone(),
            Extension(Kind::Conversation),
            caller.clone(),
            Query(query),
            Payload(record.clone()),
        )
    };
    drop(create(WriteQuery::dry_run()).await?);
    blocking(move || {
        let mut created = Err(ApiError::conflict("nothing was written"));
        let declare = || created = Handle::current().block_on(create(WriteQuery::default()));
        storage.fork(&source, snapshot.as_deref(), &name, &identity, declare)?;
        created
    })
    .await
}
