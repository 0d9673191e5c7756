//! Runs over WebSocket.
//!
//! A binary message is one byte that names a channel (0 stdin, 1 stdout, 2 stderr) and then data. Text
//! messages are [`FromRun`] and [`ToRun`].

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{
        FromRequestParts,
        ws::{Message, WebSocket, WebSocketUpgrade},
    },
    http::request::Parts,
    response::Response,
};
use berth_client::api::{FromRun, MAX_MESSAGE, OnBehalf, ToRun};
use berth_specs::{Flag, Name, Run, RunRequest, Sender, json::to_json};
use berth_supervisor::{
    protocol::{Channel, Chunk},
    tools::Tool,
};
use futures_util::{
    SinkExt, StreamExt,
    stream::{SplitSink, SplitStream},
};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Api, Result, State,
    caller::Caller,
    conversations::start,
    error::ApiError,
    extract::{Named, Query, parse},
    files,
    runs::{must_have_log, own, signal_of, start_offset},
};
use crate::work::{
    runs::{Input, Live, Mode, Output, Piece, ToolCall},
    threads::Route,
};

/// How long a client gets to say what to run, and to close once the run has ended.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a silent client is pinged. A dead one that is not being read shows only when written to.
const PING: Duration = Duration::from_secs(5);

pub struct Upgrade(WebSocketUpgrade);

impl<S: Send + Sync> FromRequestParts<S> for Upgrade {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let upgrade = WebSocketUpgrade::from_request_parts(parts, state).await;
        let upgrade = upgrade.map_err(|error| {
            ApiError::bad_request(format!(
                "this route speaks WebSocket: {}",
                error.body_text()
            ))
        })?;
        Ok(Self(
            upgrade
                .max_message_size(MAX_MESSAGE)
                .max_frame_size(MAX_MESSAGE)
                .read_buffer_size(32 << 10),
        ))
    }
}

/// What a socket is joined to.
struct Attachment {
    run: Arc<Run>,
    /// `None` if the run has ended.
    live: Option<Arc<Live>>,
    output: Output,
    stdin: bool,
}

impl Attachment {
    async fn new(api: &Api, run: Arc<Run>, offset: Option<u64>, stdin: bool) -> Result<Self> {
        Ok(Self {
            live: api.runs.live(&run.metadata.name).ok(),
            output: api.runs.output(run.clone(), offset).await?,
            stdin: stdin && run.spec.stdin,
            run,
        })
    }
}

impl Upgrade {
    /// Calls a tool, and joins the socket to it.
    fn call(
        self,
        api: Arc<Api>,
        caller: Caller,
        name: Name,
        tool: Tool,
        sender: Option<Sender>,
    ) -> Result<Response> {
        caller.workplace(&api, &name, sender.as_ref())?;
        Ok(self.0.on_upgrade(move |socket| async move {
            let called = files::call(&api, &caller, &name, &tool, sender).await;
            let attached = called.map(|ToolCall { live, output }| Attachment {
                run: live.run(),
                live: Some(live),
                output,
                stdin: true,
            });
            relay(socket, &caller, attached).await;
        }))
    }
}

/// The client's first message.
async fn read_request(socket: &mut WebSocket) -> Result<RunRequest> {
    match timeout(CLIENT_TIMEOUT, socket.recv()).await {
        Ok(Some(Ok(Message::Text(request)))) => parse(request.as_bytes()),
        Ok(Some(Err(error))) => Err(ApiError::bad_request(format!(
            "cannot read the run's request: {error}"
        ))),
        _ => Err(ApiError::bad_request(
            "the first message has to be the run's request, as text",
        )),
    }
}

pub async fn run(
    api: State,
    Extension(route): Extension<Route>,
    caller: Caller,
    Named(name): Named,
    upgrade: Upgrade,
) -> Result<Response> {
    match route {
        Route::General => caller.workplace(&api, &name, None)?,
        Route::Thread => super::threads::admit(&api, &caller, &name, None, None).await?,
    };
    Ok(upgrade.0.on_upgrade(move |mut socket| async move {
        let attached = async {
            let request = read_request(&mut socket).await?;
            let run = start(&api, &caller, &name, request, Mode::Attached, route).await?;
            Attachment::new(&api, run, Some(0), true).await
        };
        let attached = attached.await;
        relay(socket, &caller, attached).await;
    }))
}

#[derive(Deserialize, JsonSchema)]
pub struct ForwardQuery {
    /// A port on the container's loopback.
    port: u16,
    sender: Option<Sender>,
}

pub async fn forward(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<ForwardQuery>,
    upgrade: Upgrade,
) -> Result<Response> {
    upgrade.call(
        api.0,
        caller,
        name,
        Tool::Connect { port: query.port },
        query.sender,
    )
}

pub async fn ssh(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(OnBehalf { sender }): Query<OnBehalf>,
    upgrade: Upgrade,
) -> Result<Response> {
    upgrade.call(api.0, caller, name, Tool::Ssh, sender)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AttachQuery {
    /// How many bytes of output the client already has. By default, it starts at the oldest that is kept.
    offset: Option<u64>,
    /// Instead of `offset`: starts at most this many bytes before the end of the run's log.
    tail: Option<u64>,
    /// Takes over the run's input. The first `input` message says how much the run has had.
    stdin: Flag,
    /// Ends at the end of the log as it stands, without waiting for the run.
    snapshot: Flag,
    /// Fails unless the run keeps a log.
    log: Flag,
}

pub async fn attach(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<AttachQuery>,
    upgrade: Upgrade,
) -> Result<Response> {
    let run = own(&api, &caller, &name).await?;
    if query.log.0 || query.snapshot.0 {
        must_have_log(&run)?;
    }
    let offset = start_offset(&api, &run, query.offset, query.tail).await?;
    let mut attachment = Attachment::new(&api, run, offset, query.stdin.0).await?;
    if query.snapshot.0 {
        attachment.output.stop_following();
    }
    Ok(upgrade
        .0
        .on_upgrade(move |socket| async move { relay(socket, &caller, Ok(attachment)).await }))
}

fn text(message: &FromRun) -> Message {
    Message::Text(to_json(message).into())
}

async fn relay(socket: WebSocket, caller: &Caller, attached: Result<Attachment>) {
    let (mut sink, mut source) = socket.split();
    let ended = async {
        let Attachment {
            run,
            live,
            output,
            stdin,
        } = attached?;
        let (acknowledge, acknowledged) = watch::channel(0);
        tokio::select! {
            biased;
            () = caller.revoked() => Err(ApiError::revoked()),
            sent = send(&mut sink, run, output, live.as_deref(), acknowledged) => sent,
            received = receive(&mut source, live.clone(), stdin, acknowledge) => received,
        }
    };
    let last = ended
        .await
        .err()
        .map(|ApiError(status)| text(&FromRun::Error { status }));
    // Reading on until the client closes keeps a reset from overtaking the last messages.
    let goodbye = async {
        for message in last.into_iter().chain([Message::Close(None)]) {
            sink.send(message).await.ok();
        }
        while let Some(Ok(_)) = source.next().await {}
    };
    timeout(CLIENT_TIMEOUT, goodbye).await.ok();
}

/// Sends output, status and acknowledgements until the run has ended or the client has gone.
async fn send(
    sink: &mut SplitSink<WebSocket, Message>,
    run: Arc<Run>,
    mut output: Output,
    live: Option<&Live>,
    mut acknowledged: watch::Receiver<u64>,
) -> Result<()> {
    let mut changes = live.map(Live::subscribe);
    let mut message = text(&FromRun::Started {
        run: run.metadata.name.clone(),
        offset: output.offset(),
    });
    let mut first = Some(live.map_or(run, Live::run)).filter(|run| !run.status.phase.is_final());
    while sink.send(message).await.is_ok() {
        let status = async {
            if let Some(first) = first.take() {
                return Some(first);
            }
            let changes = changes.as_mut()?;
            changes.changed().await.ok()?;
            Some(changes.borrow_and_update().clone()).filter(|run| !run.status.phase.is_final())
        };
        message = tokio::select! {
            biased;
            Some(run) = status => text(&FromRun::Status { run }),
            Ok(()) = acknowledged.changed() => text(&FromRun::Input { offset: *acknowledged.borrow_and_update() }),
            piece = output.next() => match piece? {
                Piece::Data(chunk) => Message::Binary(chunk.into_tagged()),
                Piece::End(run) => {
                    sink.send(text(&FromRun::End { run })).await.ok();
                    return Ok(());
                }
            },
            () = sleep(PING) => Message::Ping(Default::default()),
        };
    }
    Ok(())
}

/// Takes input and orders until the client has gone.
async fn receive(
    source: &mut SplitStream<WebSocket>,
    live: Option<Arc<Live>>,
    stdin: bool,
    acknowledge: watch::Sender<u64>,
) -> Result<()> {
    let mut input = live.clone().filter(|_| stdin).map(Input::new);
    // Reading stops only for input that has no room, so a client that keeps to the window is always heard.
    let mut held: Option<Chunk> = None;
    loop {
        if let Some(input) = &mut input
            && input.has_room()
            && let Some(chunk) = held.take()
        {
            input.push(chunk);
        }
        let has_input = input.is_some();
        tokio::select! {
            progress = async { input.as_mut()?.progress().await }, if has_input => match progress {
                Some(offset) => drop(acknowledge.send_replace(offset)),
                None => (input, held) = (None, None),
            },
            message = source.next(), if held.is_none() => match (message, &live) {
                (None | Some(Err(_) | Ok(Message::Close(_))), _) => return Ok(()),
                (Some(Ok(Message::Binary(tagged))), _) => {
                    let chunk = Chunk::from_tagged(tagged).filter(|chunk| chunk.channel() == Channel::Stdin);
                    let chunk = chunk.ok_or_else(|| ApiError::bad_request("input starts with a zero byte, which names stdin"))?;
                    held = has_input.then_some(chunk);
                }
                (Some(Ok(Message::Text(order))), Some(live)) => match parse(order.as_bytes())? {
                    ToRun::Eof => if let Some(input) = &mut input {
                        input.close();
                    },
                    ToRun::Resize(size) => live.resize(size),
                    ToRun::Signal(request) => live.signal(signal_of(&request)?, request.tree),
                    ToRun::Kill(request) => live.kill(Some(signal_of(&request)?)),
                },
                _ => {}
            },
        }
    }
}
