//! What can be done to a conversation: wake it, stop it, and start runs in it.

use std::sync::Arc;

use axum::{Extension, Json, http::StatusCode};
use berth_client::api::{OnBehalf, Stop};
use berth_controllers::{Hold, Request};
use berth_specs::Settings;
use berth_specs::{Claim, Fault, Flag, Kind, Name, Run, RunPhase, RunRequest, json::to_json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Payload, Query},
    threads,
};
use crate::{
    state::{Object, Resource},
    work::{runs::Mode, threads::Route},
};

/// A supervisor keeps each run's record, and hands all of them back in one message.
const MAX_LABELS: usize = 4096;
/// The longest argument or variable that Linux passes to a program.
const MAX_WORD: usize = 128 << 10;

const CONVERSATIONS: Resource = Resource::Records(Kind::Conversation);

pub async fn wake(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(OnBehalf { sender }): Payload<OnBehalf>,
) -> Result<Json<Arc<Object>>> {
    caller.workplace(&api, &name, sender.as_ref())?;
    api.storage.admit(&caller.principal, &name).await?;
    let request = Request {
        claim: Claim::of(sender.as_ref(), &caller.principal),
        ..Request::new("wake", &name, Hold::Pin)
    };
    api.controller.request(request).granted().await?;
    api.controller.publish().await;
    caller.find(&api, CONVERSATIONS, &name).map(Json)
}

pub async fn stop(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(Stop { force }): Payload<Stop>,
) -> Result<Json<serde_json::Value>> {
    if force {
        caller.must_be_operator("stop by force")?;
    }
    // A deleted conversation may still be draining.
    if !(caller.is_operator() && api.store.statuses.is_active(&name)) {
        caller.workplace(&api, &name, None)?;
    }
    api.controller.stop(&name, force).await?;
    Ok(Json(serde_json::json!({"stopped": name})))
}

fn fault_in(request: &RunRequest, settings: &Settings) -> Option<Fault> {
    let too_long = format!(
        "is longer than the {} KiB that Linux allows; send it as `input`, or upload it as a file",
        MAX_WORD >> 10
    );
    let mut variables = request.env.iter().flatten().chain(&settings.env);
    if request
        .command
        .first()
        .is_none_or(|program| program.is_empty())
    {
        Some(Fault::at("command", "names no program"))
    } else if let Some(index) = request
        .command
        .iter()
        .position(|word| word.len() >= MAX_WORD)
    {
        Some(Fault::at(&format!("command.{index}"), too_long))
    } else if let Some((name, _)) =
        variables.find(|(name, value)| name.len() + 1 + value.len() >= MAX_WORD)
    {
        Some(Fault::at(&format!("env.{name}"), too_long))
    } else if request.input.is_some() && (request.stdin == Some(true) || request.terminal.is_some())
    {
        Some(Fault::at("input", "cannot go with `stdin` or `terminal`"))
    } else if to_json(&request.labels).len() > MAX_LABELS {
        Some(Fault::at(
            "labels",
            format!("are more than {MAX_LABELS} bytes in all"),
        ))
    } else {
        None
    }
}

/// The one way in which the API starts a run.
pub async fn start(
    api: &Api,
    caller: &Caller,
    name: &Name,
    request: RunRequest,
    mode: Mode,
    route: Route,
) -> Result<Arc<Run>> {
    let settings = match (route, &request.thread) {
        (Route::General, _) => caller.workplace(api, name, request.sender.as_ref())?,
        (Route::Thread, Some(thread)) => {
            threads::admit(api, caller, name, Some(thread), request.sender.as_ref()).await?
        }
        (Route::Thread, None) => {
            return Err(ApiError::invalid(
                "",
                Fault::at("thread", "is needed on a thread's route"),
            ));
        }
    };
    if let Some(fault) = fault_in(&request, &settings) {
        return Err(ApiError::invalid("", fault));
    }
    api.storage.admit(&caller.principal, name).await?;
    Ok(api
        .launcher
        .start(&settings, request, caller.principal.clone(), mode, route)
        .await?)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DetachQuery {
    /// Answers only once the run has started, has been refused, or has a place in the queue.
    settle: Flag,
}

pub async fn detach(
    api: State,
    Extension(route): Extension<Route>,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<DetachQuery>,
    Payload(request): Payload<RunRequest>,
) -> Result<(StatusCode, Json<Arc<Object>>)> {
    let run = start(&api, &caller, &name, request, Mode::Detached, route).await?;
    let is_settled = |run: &Run| {
        !query.settle.0
            || run.status.phase != RunPhase::Queued
            || run.status.queue_position.is_some()
    };
    let run = api.runs.wait(run, is_settled).await;
    Ok((
        StatusCode::CREATED,
        Json(caller.find(&api, Resource::Runs, &run.metadata.name)?),
    ))
}
