//! Files in a container. Each request is a run of one of the supervisor's tools, and holds a lease.

use axum::{Json, body::Body, response::Response};
use berth_image::{
    protocol::{Channel, Chunk},
    tools,
};
use berth_specs::*;
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Api, Result, State,
    caller::Caller,
    conversations::start,
    extract::{Named, Query},
    runs::bytes_response,
};
use crate::{
    engine::BINARY,
    runs::{Input, Mode, Output, Piece},
    wire::Status,
};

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
    sender: Option<Sender>,
}

/// A request to run one of [`tools`].
pub fn tool(api: &Api, arguments: &[&str], sender: Option<Sender>, stdin: bool) -> Result<RunRequest> {
    let program = api.supervisor.command(BINARY);
    let words = program.iter().map(String::as_str).chain([tools::COMMAND]).chain(arguments.iter().copied());
    let command =
        words.map(str::parse).collect::<std::result::Result<_, _>>().map_err(Status::bad_request)?;
    Ok(RunRequest { sender, stdin: Some(stdin), ..RunRequest::new(command) })
}

/// A tool's stdout. If it fails, what it wrote to stderr is the error.
pub struct ToolOutput {
    output: Output,
    errors: Vec<u8>,
}

impl ToolOutput {
    pub fn new(output: Output) -> Self {
        Self { output, errors: Vec::new() }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<bytes::Bytes>> {
        loop {
            match self.output.next().await? {
                Piece::Data(chunk) if chunk.channel() == Channel::Stdout => {
                    return Ok(Some(chunk.into_tagged().slice(1..)));
                }
                Piece::Data(chunk) => {
                    self.errors.extend(chunk.data().iter().take(4096usize.saturating_sub(self.errors.len())))
                }
                Piece::End(run) if run.status.exit_code == Some(0) => return Ok(None),
                Piece::End(run) => {
                    let why = String::from_utf8_lossy(&self.errors);
                    let why = Some(why.trim().trim_start_matches("berth: "))
                        .filter(|why| !why.is_empty())
                        .unwrap_or("the copy was ended");
                    return Err(Status::of_failed(&run).unwrap_or_else(|| match run.status.exit_code {
                        Some(tools::NOT_FOUND) => Status::new(404, "NotFound", why),
                        _ => Status::conflict(why),
                    }));
                }
            }
        }
    }
}

pub async fn download(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<FileQuery>,
) -> Result<Response> {
    let request =
        tool(&api, &[if query.archive.0 { "pack" } else { "read" }, &query.path], query.sender, false)?;
    let mut output =
        ToolOutput::new(api.runs.output(start(&api, &caller, &name, request, Mode::Service).await?, None)?);
    // The first bytes decide the status. A later failure breaks the body off, which no client takes for its end.
    let Some(first) = output.next().await? else { return Ok(bytes_response(Body::empty())) };
    let rest = stream::try_unfold(output, |mut output| async {
        Ok::<_, Status>(output.next().await?.map(|bytes| (bytes, output)))
    });
    Ok(bytes_response(Body::from_stream(stream::once(async { Ok(first) }).chain(rest))))
}

pub async fn upload(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<FileQuery>,
    body: Body,
) -> Result<Json<Value>> {
    let arguments: &[&str] =
        if query.archive.0 { &["unpack", &query.path, &query.name] } else { &["write", &query.path] };
    let run = start(&api, &caller, &name, tool(&api, arguments, query.sender.clone(), true)?, Mode::Service)
        .await?;
    let mut input = Input::new(api.runs.live(&run.metadata.name)?);
    let mut output = ToolOutput::new(api.runs.output(run, None)?);
    let (mut body, mut size, mut open) = (body.into_data_stream().fuse(), 0, true);
    loop {
        let wants_more = open && input.has_room() && !body.is_done();
        tokio::select! {
            done = output.next() => if done?.is_none() {
                return Ok(Json(json!({"path": query.path, "bytes": size})));
            },
            progress = input.progress(), if open => open = progress.is_some(),
            data = body.next(), if wants_more => match data.transpose().map_err(Status::bad_request)? {
                Some(data) => {
                    size += data.len();
                    input.push(Chunk::new(Channel::Stdin, &data));
                }
                None => input.close(),
            },
        }
    }
}
