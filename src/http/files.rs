//! Files in a container. Each request is a run of one of the supervisor's tools, and holds a lease.

use axum::{Json, body::Body, response::Response};
use berth_client::api::DOWNLOAD_FAILED;
use berth_specs::{Event, Flag, Key, Kind, Name, Sender, Severity};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Api, Result, State,
    caller::Caller,
    conversations::start,
    error::ApiError,
    extract::{Named, Query},
    runs::bytes_response,
};
use crate::work::runs::{Mode, Route, ToolOutput};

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
    let arguments = [if query.archive.0 { "pack" } else { "read" }, &query.path];
    streamed(&api, &caller, &name, &arguments, query.sender).await
}

/// Runs a tool that takes no input.
pub async fn output_of(
    api: &Api,
    caller: &Caller,
    conversation: &Name,
    arguments: &[&str],
    sender: Option<Sender>,
) -> Result<ToolOutput> {
    let request = api.runs.tool_request(arguments, sender, false)?;
    Ok(api
        .runs
        .tool(
            start(
                api,
                caller,
                conversation,
                request,
                Mode::Service,
                Route::General,
            )
            .await?,
        )?
        .output)
}

/// Answers with a tool's output. Its first bytes decide the status. A later failure breaks the body off, which
/// no client takes for its end, and leaves an event with the last argument, which is a path, and the cause.
pub async fn streamed(
    api: &Api,
    caller: &Caller,
    conversation: &Name,
    arguments: &[&str],
    sender: Option<Sender>,
) -> Result<Response> {
    let mut output = output_of(api, caller, conversation, arguments, sender).await?;
    let Some(first) = output.next().await? else {
        return Ok(bytes_response(Body::empty()));
    };
    let (store, key) = (
        api.store.clone(),
        Key::new(Kind::Conversation, conversation),
    );
    let path = arguments.last().copied().unwrap_or_default().to_owned();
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
    let arguments: &[&str] = if query.archive.0 {
        &["sparing", "unpack", &query.path, &query.name]
    } else {
        &["sparing", "write", &query.path]
    };
    let overwrites = query.overwrite.is_none_or(|it| it.0);
    let request = api.runs.tool_request(
        &arguments[usize::from(overwrites)..],
        query.sender.clone(),
        true,
    )?;
    let tool = api
        .runs
        .tool(start(&api, &caller, &name, request, Mode::Service, Route::General).await?)?;
    Ok(Json(
        json!({"path": query.path, "bytes": tool.feed(body.into_data_stream()).await?}),
    ))
}
