//! Files in a container. Each request is a call of one of the supervisor's tools, and holds a lease.

use axum::{Json, body::Body, response::Response};
use berth_client::api::DOWNLOAD_FAILED;
use berth_specs::{Event, Flag, Key, Kind, Name, Sender, Severity};
use berth_supervisor::tools::Tool;
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Query},
    runs::bytes_response,
};
use crate::work::runs::ToolCall;

#[derive(Deserialize, JsonSchema)]
pub struct FileQuery {
    /// In the container. A relative path starts at the workspace, and `~/` at HOME.
    path: String,
    /// Whether the body is a tar archive with one entry at its top, and not one file's content.
    #[serde(default)]
    archive: Flag,
    /// What an uploaded archive's top entry is called if `path` is a folder. Empty merges it into `path`.
    #[serde(default)]
    name: String,
    /// If false, an upload is refused when something is where it would go. By default it replaces files.
    overwrite: Option<Flag>,
    sender: Option<Sender>,
}

pub async fn download(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<FileQuery>,
) -> Result<Response> {
    let path = query.path;
    let tool = if query.archive.0 {
        Tool::Pack { path }
    } else {
        Tool::Read { path }
    };
    streamed(&api, &caller, &name, &tool, query.sender).await
}

/// The one way in which the API calls a tool.
pub async fn call(
    api: &Api,
    caller: &Caller,
    conversation: &Name,
    tool: &Tool,
    sender: Option<Sender>,
) -> Result<ToolCall> {
    let settings = caller.workplace(api, conversation, sender.as_ref())?;
    api.storage.admit(&caller.principal, conversation).await?;
    Ok(api
        .launcher
        .call(&settings, tool, sender, caller.principal.clone())?)
}

/// Answers with a tool's output. Its first bytes decide the status. A later failure breaks the body off, which
/// no client takes for its end, and leaves an event with the path and the cause.
pub async fn streamed(
    api: &Api,
    caller: &Caller,
    conversation: &Name,
    tool: &Tool,
    sender: Option<Sender>,
) -> Result<Response> {
    let mut output = call(api, caller, conversation, tool, sender)
        .await?
        .into_output();
    let Some(first) = output.next().await? else {
        return Ok(bytes_response(Body::empty()));
    };
    let (store, key) = (
        api.store.clone(),
        Key::new(Kind::Conversation, conversation),
    );
    let path = tool.path().unwrap_or_default().to_owned();
    let rest = stream::try_unfold(output, |mut output| async {
        Ok::<_, ApiError>(output.next().await?.map(|bytes| (bytes, output)))
    })
    .inspect_err(move |ApiError(status)| {
        store.history.record(Event::new(
            Severity::Warning,
            &key,
            DOWNLOAD_FAILED,
            format!("{path}: {}", status.message),
        ))
    });
    Ok(bytes_response(Body::from_stream(
        stream::once(async { Ok(first) }).chain(rest),
    )))
}

pub async fn upload(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<FileQuery>,
    body: Body,
) -> Result<Json<Value>> {
    let path = query.path.clone();
    let overwrite = query.overwrite.is_none_or(|it| it.0);
    let tool = if query.archive.0 {
        Tool::Unpack {
            path,
            name: query.name,
            overwrite,
        }
    } else {
        Tool::Write { path, overwrite }
    };
    let upload = call(&api, &caller, &name, &tool, query.sender).await?;
    let bytes = upload.feed(body.into_data_stream()).await?;
    Ok(Json(json!({"path": query.path, "bytes": bytes})))
}
