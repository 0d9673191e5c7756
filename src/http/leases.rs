//! Taking, renewing and releasing leases.

use std::sync::Arc;

use axum::{Json, http::StatusCode};
use berth_specs::{Flag, Labels, LeaseSpec};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Payload, Query},
    records::DeleteOptions,
};
use crate::state::{Body, Object, Resource};

/// A lease to take. Berth names it.
#[derive(Deserialize, JsonSchema)]
pub struct NewLease {
    metadata: Option<NewMetadata>,
    spec: LeaseSpec,
}

#[derive(Deserialize, JsonSchema)]
struct NewMetadata {
    labels: Option<Labels>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TakeQuery {
    /// Answers only once the lease is held, or fails with the refusal.
    wait: Flag,
}

pub async fn take(
    api: State,
    caller: Caller,
    Query(query): Query<TakeQuery>,
    Payload(NewLease { metadata, spec }): Payload<NewLease>,
) -> Result<(StatusCode, Json<Arc<Object>>)> {
    let settings = caller.workplace(&api, &spec.conversation, spec.sender.as_ref())?;
    api.storage.admit(&caller.principal, &settings.name).await?;
    let name = api
        .leases
        .take(
            &settings,
            spec,
            metadata.and_then(|it| it.labels),
            caller.principal.clone(),
        )
        .await?;
    if query.wait.0 {
        api.leases.until_decided(&name).await;
    }
    let object = caller.find(&api, Resource::Leases, &name)?;
    match &object.body {
        Body::Lease(lease)
            if query.wait.0
                && let Some(refusal) = &lease.status.refusal =>
        {
            Err(refusal.clone().into())
        }
        _ => Ok((StatusCode::CREATED, Json(object))),
    }
}

pub async fn renew(api: State, caller: Caller, Named(name): Named) -> Result<Json<Arc<Object>>> {
    caller.find_own(&api, Resource::Leases, &name)?;
    api.leases.renew(&name).await?;
    caller.find(&api, Resource::Leases, &name).map(Json)
}

pub async fn release(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(options): Payload<DeleteOptions>,
) -> Result<Json<Arc<Object>>> {
    let lease = caller.find_own(&api, Resource::Leases, &name)?;
    if options.is_dry_run() {
        return Err(ApiError::no_dry_run());
    }
    api.leases.release(&name).await?;
    Ok(Json(lease))
}
