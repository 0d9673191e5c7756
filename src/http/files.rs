//! Files in a container. Each request is a call of one of the supervisor's tools, and holds a lease.

use std::time::Duration;

use axum::{Json, body::Body, response::Response};
use berth_client::api::DOWNLOAD_FAILED;
use berth_client::api::{FileInfo, Items};
use berth_specs::Timestamp;
use berth_specs::{Event, Flag, Key, Kind, Name, Sender, Severity};
use berth_supervisor::tools::Described;
use berth_supervisor::tools::Tool;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::fs::FileType;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Query},
    runs::bytes_response,
};
use crate::work::runs::ToolCall;

/// How many bytes of JSON are taken from a tool.
const MAX_ANSWER: usize = 64 << 20;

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

/// Calls a tool that prints JSON, or nothing.
pub async fn ask<T: DeserializeOwned>(
    api: &Api,
    caller: &Caller,
    conversation: &Name,
    tool: &Tool,
    sender: Option<Sender>,
) -> Result<T> {
    let mut output = call(api, caller, conversation, tool, sender)
        .await?
        .into_output();
    let mut json = Vec::new();
    while let Some(bytes) = output.next().await? {
        json.extend(bytes);
        if json.len() > MAX_ANSWER {
            return Err(ApiError::conflict(format!(
                "the listing exceeds {} MiB",
                MAX_ANSWER >> 20
            )));
        }
    }
    serde_json::from_slice(if json.is_empty() { b"{}" } else { &json }).map_err(ApiError::conflict)
}

/// A run can give a file any time. One that RFC 3339 cannot spell is moved to the nearest that it can.
pub fn timestamp((seconds, nanoseconds): (i64, i64)) -> Timestamp {
    const END_OF_9999: i64 = 253_402_300_799;
    Timestamp::EPOCH
        + Duration::new(
            seconds.clamp(0, END_OF_9999) as u64,
            nanoseconds.clamp(0, 999_999_999) as u32,
        )
}

fn file_info(file: Described) -> FileInfo {
    let kind = match FileType::from_raw_mode(file.mode) {
        FileType::RegularFile => "file",
        FileType::Directory => "folder",
        FileType::Symlink => "link",
        _ => "other",
    };
    FileInfo {
        name: file.name,
        kind: kind.into(),
        size: file.size,
        mode: file.mode & 0o7777,
        modified: timestamp(file.modified),
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct PathQuery {
    /// In the container. A relative path starts at the workspace, and `~/` at HOME.
    path: String,
    sender: Option<Sender>,
}

pub async fn stat(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(PathQuery { path, sender }): Query<PathQuery>,
) -> Result<Json<FileInfo>> {
    Ok(Json(file_info(
        ask(&api, &caller, &name, &Tool::Stat { path }, sender).await?,
    )))
}

pub async fn list(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(PathQuery { path, sender }): Query<PathQuery>,
) -> Result<Json<Items<FileInfo>>> {
    let files: Vec<Described> = ask(&api, &caller, &name, &Tool::List { path }, sender).await?;
    Ok(Json(Items {
        items: files.into_iter().map(file_info).collect(),
    }))
}

pub async fn make_folder(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(PathQuery { path, sender }): Query<PathQuery>,
) -> Result<Json<Value>> {
    ask(&api, &caller, &name, &Tool::MakeFolder { path }, sender)
        .await
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
pub struct RenameQuery {
    path: String,
    /// The whole new path, on the same mount.
    to: String,
    /// Whether something that is there may be replaced.
    #[serde(default)]
    overwrite: Flag,
    sender: Option<Sender>,
}

pub async fn rename(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<RenameQuery>,
) -> Result<Json<Value>> {
    let tool = Tool::Rename {
        path: query.path,
        to: query.to,
        overwrite: query.overwrite.0,
    };
    ask(&api, &caller, &name, &tool, query.sender)
        .await
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
pub struct RemoveQuery {
    path: String,
    /// Whether a folder goes with all that it holds.
    #[serde(default)]
    recursive: Flag,
    sender: Option<Sender>,
}

pub async fn remove(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<RemoveQuery>,
) -> Result<Json<Value>> {
    let tool = Tool::Remove {
        path: query.path,
        recursive: query.recursive.0,
    };
    ask(&api, &caller, &name, &tool, query.sender)
        .await
        .map(Json)
}
