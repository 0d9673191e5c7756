//! The files that a run left in its artifacts folder. On a cluster, only its conversation's Pod can read them.

use std::{io, path::PathBuf};

use axum::{Json, body::Body, response::Response};
use berth_image::{files, tools};
use berth_specs::*;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::io::ReaderStream;

use super::{
    Api, Result, State,
    caller::Caller,
    extract::{Named, Query, not_json},
    files::{output_of, streamed},
    runs::{bytes_response, own},
};
use crate::{
    engine::ARTIFACTS,
    runs::RunError,
    util::blocking,
    wire::{Artifact, Items, Status},
};

/// How many artifacts a listing holds, and how many bytes of it are taken from a Pod.
const MAX_ARTIFACTS: usize = 10_000;
const MAX_LISTING: usize = 64 << 20;

fn folder(api: &Api, run: &Run) -> PathBuf {
    let role = run.status.access.as_ref().map_or(Some(Role::Standard), |access| access.role);
    api.layout.artifacts(&run.spec.conversation, role)
}

pub async fn list(api: State, caller: Caller, Named(name): Named) -> Result<Json<Items<Artifact>>> {
    let run = own(&api, &caller, &name).await?;
    let files = if api.storage.engine.is_cluster() {
        list_in_pod(&api, &caller, &run).await?
    } else {
        let folder = folder(&api, &run);
        match blocking(move || files::list(&folder, (*name).as_ref(), MAX_ARTIFACTS)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            listed => {
                listed.map_err(|error| Status::conflict(format!("cannot list the artifacts: {error}")))?
            }
        }
    };
    Ok(Json(Items { items: files.into_iter().map(|(path, size)| Artifact { path, size }).collect() }))
}

async fn list_in_pod(api: &Api, caller: &Caller, run: &Run) -> Result<Vec<(String, u64)>> {
    let arguments = ["artifacts", ARTIFACTS, &run.metadata.name, &MAX_ARTIFACTS.to_string()];
    let (mut output, mut json) =
        (output_of(api, caller, &run.spec.conversation, &arguments, None).await?, Vec::new());
    loop {
        match output.next().await {
            Ok(Some(bytes)) if json.len() < MAX_LISTING => json.extend(bytes),
            Ok(_) => return serde_json::from_slice(&json).map_err(not_json),
            Err(RunError::Tool { code: Some(tools::NOT_FOUND), .. }) => return Ok(Vec::new()),
            Err(error) => return Err(error.into()),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct ArtifactQuery {
    /// As the listing gives it.
    path: String,
}

pub async fn fetch(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(ArtifactQuery { path }): Query<ArtifactQuery>,
) -> Result<Response> {
    let run = own(&api, &caller, &name).await?;
    if api.storage.engine.is_cluster() {
        let arguments = ["artifact", ARTIFACTS, &name, &path];
        return streamed(output_of(&api, &caller, &run.spec.conversation, &arguments, None).await?).await;
    }
    let file = files::file_in(&folder(&api, &run), (*name).as_ref(), path.as_ref()).map_err(|error| {
        Status::new(404, "NotFound", format!("run/{name} has no artifact {path}: {error}"))
    })?;
    Ok(bytes_response(Body::from_stream(ReaderStream::with_capacity(
        tokio::fs::File::from_std(file),
        1 << 18,
    ))))
}
