//! What can be done to a run: wait for it, signal it, park it, read its log, and delete it.

use std::sync::Arc;

use axum::{
    Json,
    body::Body as HttpBody,
    http::header,
    response::{IntoResponse, Response},
};
use berth_client::api::Park;
use berth_client::api::{OnBehalf, SignalRequest};
use berth_host::files::storage_failed;
use berth_specs::Timestamp;
use berth_specs::{Fault, Flag, Name, Reason, Refusal, Run, RunPhase};
use berth_supervisor::protocol::Channel;
use futures_util::stream;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Payload, Query},
    records::DeleteOptions,
};
use crate::{
    state::{Object, Resource},
    work::runs::{Piece, RunError, signal_number},
};

type Shown = Result<Json<Arc<Object>>>;

/// The caller's own run. Just after a restart, its supervisor may still have to report it.
pub async fn own(api: &Api, caller: &Caller, name: &Name) -> Result<Arc<Run>> {
    let (mut recovered, mut changed) = (
        api.recovered.clone(),
        api.store.view.subscribe(Resource::Runs),
    );
    while !*recovered.borrow()
        && api.runs.live(name).is_err()
        && api
            .runs
            .get(name)
            .is_none_or(|run| !run.status.phase.is_final())
    {
        tokio::select! {
            _ = recovered.changed() => {}
            _ = changed.changed() => {}
        }
    }
    caller.find_own(api, Resource::Runs, name)?;
    api.runs
        .get(name)
        .ok_or_else(|| ApiError::not_found(Resource::Runs, name))
}

pub fn signal_of(request: &SignalRequest) -> Result<i32> {
    signal_number(request.signal.as_deref().unwrap_or("TERM"))
        .map_err(|why| ApiError::invalid("", Fault::at("signal", why)))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WaitQuery {
    /// Answers after this long even if the run has not ended.
    timeout_seconds: Option<u32>,
}

pub async fn wait(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<WaitQuery>,
) -> Shown {
    let ended = api.runs.wait(own(&api, &caller, &name).await?, |_| false);
    let limit = query
        .timeout_seconds
        .map_or(std::time::Duration::MAX, |seconds| {
            std::time::Duration::from_secs(seconds.into())
        });
    tokio::time::timeout(limit, ended).await.ok();
    caller.find(&api, Resource::Runs, &name).map(Json)
}

pub async fn kill(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(request): Payload<SignalRequest>,
) -> Shown {
    let signal = signal_of(&request)?;
    own(&api, &caller, &name).await?;
    if let Ok(live) = api.runs.live(&name) {
        live.kill(Some(signal));
        live.ended().await;
    }
    caller.find(&api, Resource::Runs, &name).map(Json)
}

pub async fn delete(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(options): Payload<DeleteOptions>,
) -> Shown {
    let run = own(&api, &caller, &name).await?;
    let shown = caller.find(&api, Resource::Runs, &name)?;
    if options.is_dry_run() {
        return Err(ApiError::no_dry_run());
    }
    api.storage.make_room_for(&caller.principal);
    // A task of its own, so that a caller who hangs up cannot leave a run half erased.
    let sweeper = api.sweeper.clone();
    tokio::spawn(async move { sweeper.erase(&run).await })
        .await
        .map_err(storage_failed)??;
    Ok(Json(shown))
}

pub async fn signal(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(request): Payload<SignalRequest>,
) -> Shown {
    let signal = signal_of(&request)?;
    if own(&api, &caller, &name).await?.status.phase == RunPhase::Queued {
        return Err(ApiError::conflict(format!(
            "run/{name} is still queued; kill it to cancel it"
        )));
    }
    api.runs.live(&name)?.signal(signal, request.tree);
    caller.find(&api, Resource::Runs, &name).map(Json)
}

pub async fn park(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(Park { ttl }): Payload<Park>,
) -> Shown {
    own(&api, &caller, &name).await?;
    api.runs
        .live(&name)?
        .park(ttl.map(|ttl| Timestamp::now() + ttl.0))
        .await?;
    caller.find(&api, Resource::Runs, &name).map(Json)
}

pub async fn resume(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(OnBehalf { sender }): Payload<OnBehalf>,
) -> Shown {
    let run = own(&api, &caller, &name).await?;
    caller.workplace(&api, &run.spec.conversation, sender.as_ref())?;
    api.storage
        .admit(&caller.principal, &run.spec.conversation)
        .await?;
    match async { api.runs.live(&name)?.resume(sender).await }.await {
        Ok(()) => caller.find(&api, Resource::Runs, &name).map(Json),
        Err(ended @ RunError::Ended(_)) => Err(Refusal::new(Reason::NewRunNeeded, ended)
            .remedy("Start a new run")
            .into()),
        Err(other) => Err(other.into()),
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LogQuery {
    /// Where to start, counting stdout and stderr together. By default, at the oldest byte that is kept.
    offset: Option<u64>,
    /// Instead of `offset`: starts at most this many bytes before the end of the log.
    tail: Option<u64>,
    /// Goes on until the run ends.
    follow: Flag,
    /// Only this one. By default both, as they came.
    channel: Option<LogChannel>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum LogChannel {
    Stdout = Channel::Stdout as isize,
    Stderr = Channel::Stderr as isize,
}

pub fn must_have_log(run: &Run) -> Result<()> {
    let why = || {
        ApiError::conflict(format!(
            "run/{} keeps no log; only a detached run does",
            run.metadata.name
        ))
    };
    if run.spec.detached {
        Ok(())
    } else {
        Err(why())
    }
}

/// Where the output starts that a query's `offset` or `tail` asks for.
pub async fn start_offset(
    api: &Api,
    run: &Run,
    offset: Option<u64>,
    tail: Option<u64>,
) -> Result<Option<u64>> {
    let Some(bytes) = tail else { return Ok(offset) };
    if offset.is_some() {
        return Err(ApiError::bad_request("give `offset` or `tail`, not both"));
    }
    must_have_log(run)?;
    Ok(Some(api.runs.start_of_tail(run, bytes).await?))
}

pub fn bytes_response(body: HttpBody) -> Response {
    (
        [
            (header::CONTENT_TYPE, "application/octet-stream"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ],
        body,
    )
        .into_response()
}

pub async fn logs(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<LogQuery>,
) -> Result<Response> {
    let run = own(&api, &caller, &name).await?;
    must_have_log(&run)?;
    let offset = start_offset(&api, &run, query.offset, query.tail).await?;
    let mut output = api.runs.output(run, offset).await?;
    if !query.follow.0 {
        output.stop_following();
    }
    let start = [("berth-offset", output.offset().to_string())];
    let pieces = stream::try_unfold(output, move |mut output| async move {
        loop {
            match output.next().await? {
                Piece::Data(chunk)
                    if query
                        .channel
                        .is_some_and(|only| only as u8 != chunk.channel() as u8) => {}
                Piece::Data(chunk) => {
                    return Ok::<_, RunError>(Some((chunk.into_tagged().slice(1..), output)));
                }
                Piece::End(_) => return Ok(None),
            }
        }
    });
    Ok((start, bytes_response(HttpBody::from_stream(pieces))).into_response())
}
