//! Usage, prune, purge, pull, backup and restore.

use std::{io, time::Duration};

use axum::{Json, body::Body, extract::Request, response::Response};
use berth_client::api::{RepositoryBackup, RepositoryRestore, Snapshot};
use berth_client::{
    api::{BACKUP_FAILED, Clear, Items, Pull, Pulled, Removal, Restored, Used},
    body_from,
};
use berth_host::{blocking, files::storage_failed};
use berth_specs::{Event, Flag, ImageRef, Key, Name, Severity, Span};
use futures_util::TryStreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{
    Result, State,
    error::ApiError,
    extract::{Named, Payload, Query, not_json, read_body},
    runs::bytes_response,
};
use crate::data::{RestoreOptions, archive::MAX_MANIFEST};

/// How long the reader of a backup may pause. A conversation may be paused meanwhile.
const STALLED: Duration = Duration::from_secs(120);

pub async fn usage(api: State) -> Result<Json<Items<Used>>> {
    api.controller.publish().await;
    crate::data::disk::make_room(&api.layout);
    Ok(Json(Items {
        items: api.storage.usage().await?,
    }))
}

/// Each of these two has a task of its own, so that a caller who hangs up does not leave it half done.
pub async fn prune(
    api: State,
    Payload(Clear { confirm }): Payload<Clear>,
) -> Result<Json<Items<Removal>>> {
    Ok(Json(Items {
        items: tokio::spawn(api.storage.clone().prune(!confirm))
            .await
            .map_err(storage_failed)??,
    }))
}

pub async fn purge(
    api: State,
    Named(name): Named,
    Payload(Clear { confirm }): Payload<Clear>,
) -> Result<Json<Items<Removal>>> {
    Ok(Json(Items {
        items: tokio::spawn(api.storage.clone().purge(name, !confirm))
            .await
            .map_err(storage_failed)??,
    }))
}

/// Every image is tried, and the first that failed is the answer.
pub async fn pull(
    api: State,
    Payload(Pull { reference }): Payload<Pull>,
) -> Result<Json<Items<Pulled>>> {
    let references = reference.map_or_else(
        || api.store.catalog().image_references(),
        |it| [it.canonical()].into(),
    );
    let pull = |reference: ImageRef| {
        let engine = api.storage.provisioner.clone();
        tokio::spawn(async move {
            engine.pull(&reference).await.map(|id| Pulled {
                reference,
                image_id: id.0,
            })
        })
    };
    let pulled = futures_util::future::try_join_all(references.into_iter().map(pull))
        .await
        .map_err(storage_failed)?;
    api.controller.images_changed();
    Ok(Json(Items {
        items: pulled.into_iter().collect::<std::result::Result<_, _>>()?,
    }))
}

#[derive(Deserialize, JsonSchema)]
pub struct BackupQuery {
    /// Only this one.
    conversation: Option<Name>,
    /// How long live work gets to end before it is paused. By default no time.
    wait: Option<Span>,
}

pub async fn backup(api: State, Query(query): Query<BackupQuery>) -> Result<Response> {
    let (manifest, storage) = (
        api.storage.manifest(query.conversation.as_ref()).await?,
        api.storage.clone(),
    );
    let wait = query.wait.map_or(Duration::ZERO, |span| span.0);
    let archive = body_from(STALLED, move |writer| {
        storage.back_up(&manifest, wait, writer).map_err(|error| {
            storage.store.history.record(Event::new(
                Severity::Warning,
                &Key::runtime(),
                BACKUP_FAILED,
                format!("{error:#}"),
            ));
            error
        })
    });
    Ok(bytes_response(Body::new(archive)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreQuery {
    /// Only this one of those in the backup.
    conversation: Option<Name>,
    /// Whether records, HOMEs and workspaces that are there may be replaced.
    #[serde(default)]
    overwrite: Flag,
    /// Whether they may be replaced by a backup that lacks something.
    #[serde(default)]
    allow_incomplete: Flag,
}

fn refused(error: anyhow::Error) -> ApiError {
    ApiError::new(409, "RestoreRefused", format!("{error:#}"))
}

/// Says what restoring the backup with this manifest would do.
pub async fn survey(
    api: State,
    Query(query): Query<RestoreQuery>,
    request: Request,
) -> Result<Json<Restored>> {
    let body = read_body(request, MAX_MANIFEST).await?;
    blocking(move || {
        let mut manifest = serde_json::from_slice(&body).map_err(not_json)?;
        drop(body);
        Ok(Json(
            api.storage
                .survey(&mut manifest, query.conversation.as_ref())
                .map_err(refused)?
                .restored,
        ))
    })
    .await
}

pub async fn restore(
    api: State,
    Query(query): Query<RestoreQuery>,
    body: Body,
) -> Result<Json<Restored>> {
    let archive = SyncIoBridge::new(StreamReader::new(
        body.into_data_stream().map_err(io::Error::other),
    ));
    let options = RestoreOptions {
        only: query.conversation,
        overwrite: query.overwrite.0,
        allow_incomplete: query.allow_incomplete.0,
    };
    blocking(move || api.storage.restore(archive, &options))
        .await
        .map(Json)
        .map_err(refused)
}

pub async fn back_up_to_repository(
    api: State,
    Payload(wanted): Payload<RepositoryBackup>,
) -> Result<Json<Snapshot>> {
    let backup = blocking(move || api.storage.back_up_to_repository(wanted, None)).await;
    backup
        .map(Json)
        .map_err(|error| ApiError::new(409, BACKUP_FAILED, format!("{error:#}")))
}

pub async fn restore_from_repository(
    api: State,
    Payload(wanted): Payload<RepositoryRestore>,
) -> Result<Json<Restored>> {
    blocking(move || api.storage.restore_from_repository(wanted))
        .await
        .map(Json)
        .map_err(refused)
}
