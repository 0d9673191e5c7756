//! The files that a run left in its artifacts folder. On a cluster, only its conversation's Pod can read them.

use std::{io, path::PathBuf};

use axum::{Json, body::Body, response::Response};
use berth_client::api::{Artifact, Items};
use berth_engines::ARTIFACTS;
use berth_host::blocking;
use berth_specs::{Role, Run};
use berth_supervisor::{files, tools::Tool};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::io::ReaderStream;

use super::files::{ask, timestamp};
use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Query},
    files::streamed,
    runs::{bytes_response, own},
};

/// How many artifacts a listing may hold. One more is asked for, to tell a full listing from a short one.
const MAX_ARTIFACTS: usize = 10_000;

fn folder(api: &Api, run: &Run) -> PathBuf {
    let role = run
        .status
        .access
        .as_ref()
        .map_or(Some(Role::Standard), |access| access.role);
    api.layout
        .artifacts(&api.store.kept.folder_of(&run.spec.conversation), role)
}

fn cannot_list(why: impl std::fmt::Display) -> ApiError {
    ApiError::conflict(format!("cannot list the artifacts: {why}"))
}

pub async fn list(api: State, caller: Caller, Named(name): Named) -> Result<Json<Items<Artifact>>> {
    let run = own(&api, &caller, &name).await?;
    let files = if !api.storage.provisioner.abilities().host_folders {
        list_in_pod(&api, &caller, &run).await?
    } else {
        let folder = folder(&api, &run);
        match blocking(move || files::list(&folder, (*name).as_ref(), MAX_ARTIFACTS + 1)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(cannot_list)?,
        }
    };
    if files.len() > MAX_ARTIFACTS {
        return Err(cannot_list(format_args!(
            "run/{} has more than {MAX_ARTIFACTS}. Fetch each by its path, or have the run pack them in an archive",
            run.metadata.name
        )));
    }
    Ok(Json(Items {
        items: files
            .into_iter()
            .map(|(path, size, time)| Artifact {
                path,
                size,
                modified: timestamp(time),
            })
            .collect(),
    }))
}

async fn list_in_pod(api: &Api, caller: &Caller, run: &Run) -> Result<Vec<files::ListedFile>> {
    let tool = Tool::ListArtifacts {
        folder: ARTIFACTS.into(),
        run: run.metadata.name.to_string(),
        limit: MAX_ARTIFACTS + 1,
    };
    match ask(api, caller, &run.spec.conversation, &tool, None).await {
        Err(ApiError(status))
            if status.code == 404
                && api
                    .store
                    .catalog()
                    .conversation(&run.spec.conversation)
                    .is_some() =>
        {
            Ok(Vec::new())
        }
        listed => listed,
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
    if !api.storage.provisioner.abilities().host_folders {
        let tool = Tool::ReadArtifact {
            folder: ARTIFACTS.into(),
            run: name.to_string(),
            path,
        };
        return streamed(&api, &caller, &run.spec.conversation, &tool, None).await;
    }
    let (folder, run, wanted) = (folder(&api, &run), name.clone(), path.clone());
    let file = blocking(move || files::file_in(&folder, (*run).as_ref(), wanted.as_ref()))
        .await
        .map_err(|error| {
            ApiError::new(
                404,
                "NotFound",
                format!("run/{name} has no artifact {path}: {error}"),
            )
        })?;
    Ok(bytes_response(Body::from_stream(
        ReaderStream::with_capacity(tokio::fs::File::from_std(file), 1 << 18),
    )))
}
