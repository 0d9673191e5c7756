//! `exec`: runs a command, and answers with all of its output at once.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Extension, Json,
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_client::api::Executed;
use berth_host::blocking;
use berth_specs::Flag;
use berth_specs::{Fault, Run, RunRequest, RunStatus, json::to_json};
use berth_supervisor::protocol::Channel;
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::Query;
use super::{
    Api, Result, State,
    caller::Caller,
    conversations::start,
    error::ApiError,
    extract::{Named, Payload},
};
use crate::{
    shares::{Holder, Pool, Share},
    work::{
        runs::{Mode, Piece},
        threads::Route,
    },
};

/// How much output an answer holds. Each of stdout and stderr gets its first [`EACH_CHANNEL`] in any case.
const MAX_OUTPUT: usize = 8 << 20;
const EACH_CHANNEL: usize = 1 << 20;
/// Past this much output, a run waits for one of the large buffers.
const SMALL_OUTPUT: usize = 256 << 10;
/// How much text is escaped at a time. As JSON it can be six times as long.
const PIECE: usize = 16 << 10;

/// The large buffers: 24 in all, and 4 for one conversation.
pub struct Buffers(Arc<Pool>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Pool::new(24, 4))
    }
}

#[derive(Default)]
struct Collected {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    truncated: bool,
    buffer: Option<Share>,
}

impl Collected {
    fn size(&self) -> usize {
        self.stdout.len() + self.stderr.len()
    }

    fn push(&mut self, channel: Channel, data: &[u8]) {
        let room = MAX_OUTPUT.saturating_sub(self.size());
        let kept = if channel == Channel::Stderr {
            &mut self.stderr
        } else {
            &mut self.stdout
        };
        let room = room.max(EACH_CHANNEL.saturating_sub(kept.len()));
        self.truncated |= data.len() > room;
        kept.extend_from_slice(&data[..data.len().min(room)]);
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExecQuery {
    /// Gives `stdout` and `stderr` in Base64, and so exactly.
    base64: Flag,
}

pub async fn exec(
    api: State,
    Extension(route): Extension<Route>,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<ExecQuery>,
    Payload(request): Payload<RunRequest>,
) -> Result<Response> {
    if request.stdin == Some(true) {
        return Err(ApiError::invalid(
            "",
            Fault::at("stdin", "needs a WebSocket; see the `run` route"),
        ));
    }
    let run = start(&api, &caller, &name, request, Mode::Collected, route).await?;
    let (mut collected, run) = collect(&api, run).await?;
    if let Some(failure) = ApiError::of_failed(&run) {
        return Err(failure);
    }
    match collected.buffer.take() {
        None => Ok(Json(executed(collected, &run, query)).into_response()),
        Some(buffer) => Ok(in_pieces(
            blocking(move || executed(collected, &run, query)).await,
            buffer,
        )),
    }
}

async fn collect(api: &Api, run: Arc<Run>) -> Result<(Collected, Arc<Run>)> {
    let holder = Holder::new(&run.spec.platform, &run.spec.conversation);
    let mut output = api.runs.output(run, None).await?;
    let mut collected = Collected {
        truncated: output.offset() > 0,
        ..Collected::default()
    };
    loop {
        let chunk = match output.next().await? {
            Piece::Data(chunk) => chunk,
            Piece::End(run) => return Ok((collected, run)),
        };
        if collected.buffer.is_none() && collected.size() + chunk.data().len() > SMALL_OUTPUT {
            collected.buffer = Some(api.listening.buffers.0.take(&holder).await);
        }
        collected.push(chunk.channel(), chunk.data());
    }
}

fn executed(collected: Collected, run: &Run, query: ExecQuery) -> Executed {
    let text = |bytes: Vec<u8>| {
        if query.base64.0 {
            BASE64_STANDARD.encode(bytes)
        } else {
            String::from_utf8_lossy(&bytes).into_owned()
        }
    };
    Executed {
        exit_code: run.status.exit_code.unwrap_or(RunStatus::FAILED),
        stdout: text(collected.stdout),
        stderr: text(collected.stderr),
        truncated: collected.truncated,
        run: run.metadata.name.clone(),
        phase: run.status.phase,
    }
}

/// The same JSON that `answer` has, written only as fast as the client reads, and with other work in between.
fn in_pieces(mut answer: Executed, buffer: Share) -> Response {
    let [stdout, stderr] = [&mut answer.stdout, &mut answer.stderr].map(std::mem::take);
    let frame = to_json(&answer);
    // These are its only two empty strings.
    let mut frame = frame
        .split("\"\"")
        .map(str::to_owned)
        .collect::<Vec<_>>()
        .into_iter();
    let mut next_part = || frame.next().unwrap_or_default();
    let pieces = [next_part() + "\""]
        .into_iter()
        .chain(escaped(stdout))
        .chain([format!("\"{}\"", next_part())])
        .chain(escaped(stderr))
        .chain([format!("\"{}", next_part())]);
    let body = stream::iter(pieces).then(move |piece| {
        let _held_until_the_end = &buffer;
        async {
            tokio::task::yield_now().await;
            Ok::<_, Infallible>(piece)
        }
    });
    (
        [(header::CONTENT_TYPE, "application/json")],
        Body::from_stream(body),
    )
        .into_response()
}

/// The inside of a JSON string.
fn escaped(text: String) -> impl Iterator<Item = String> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let end = text.floor_char_boundary(start + PIECE);
        let piece = Some(&text[start..end]).filter(|piece| !piece.is_empty())?;
        start = end;
        let quoted = to_json(&piece);
        Some(quoted[1..quoted.len() - 1].to_owned())
    })
}
