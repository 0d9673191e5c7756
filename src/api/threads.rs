//! Threads, and the switch that sends their turns to the host.

use axum::Json;
use berth_specs::*;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Api, Result, State,
    caller::Caller,
    extract::{Named, Payload, Query},
};
use crate::{
    runs::Switch,
    store::{Body, Object, storage_failed},
    wire::{Items, Sudo},
};

/// Lets only the operator, and a Slack connector that speaks for admins, use a thread's routes.
pub async fn admit(
    api: &Api,
    caller: &Caller,
    name: &Name,
    thread: Option<&PlatformId>,
    sender: Option<&Sender>,
) -> Result<Settings> {
    let settings = caller.workplace(api, name, sender)?;
    let catalog = api.store.catalog();
    let is_trusted = match &caller.principal {
        Principal::Operator => true,
        Principal::Connector(connector) => {
            caller.covers(&catalog, SUDO_PLATFORM)
                && catalog.policy().admin_connectors.contains_key(connector)
        }
    };
    if is_trusted {
        return Ok(settings);
    }
    let (by, thread, sender) = (caller.principal.clone(), thread.cloned(), sender.cloned());
    let refusal = Refusal::new(Reason::Forbidden, format!("{by} is no Slack connector with speaksForAdmins"));
    let entry = Audited {
        time: Timestamp::now(),
        action: String::new(),
        conversation: name.clone(),
        by,
        detail: String::new(),
        thread,
        sender,
    };
    Err(api.store.audit_refusal(entry, refusal).await.into())
}

fn shown(api: &Api, thread: Thread) -> Json<Object> {
    Json(Object { version: api.store.view.next_version(), body: Body::Thread(thread.into()) })
}

#[derive(Deserialize, JsonSchema)]
pub struct ThreadQuery {
    /// The platform's own id for it.
    thread: PlatformId,
}

pub async fn get(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(ThreadQuery { thread }): Query<ThreadQuery>,
) -> Result<Json<Object>> {
    let settings = admit(&api, &caller, &name, Some(&thread), None).await?;
    Ok(shown(&api, api.runs.thread(&settings, &thread)))
}

pub async fn sudo(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(Sudo { thread, sender, sudo, sessions }): Payload<Sudo>,
) -> Result<Json<Object>> {
    let settings = admit(&api, &caller, &name, Some(&thread), Some(&sender)).await?;
    // Until every supervisor has reported, the thread may have work that nobody knows of.
    api.recovered.clone().wait_for(|recovered| *recovered).await.ok();
    let switch = Switch {
        thread,
        sudo,
        claim: Claim { sender, by: caller.principal },
        sessions: sessions.unwrap_or_default(),
    };
    // A task of its own, so that a caller who hangs up does not cut the carry short.
    let thread = tokio::spawn(api.runs.clone().switch(settings, switch)).await.map_err(storage_failed)??;
    Ok(shown(&api, thread))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AuditQuery {
    /// How many of the oldest entries to pass over. An answer holds at most 1000.
    skip: u32,
}

pub async fn audit(api: State, Query(query): Query<AuditQuery>) -> Result<Json<Items<Audited>>> {
    Ok(Json(Items { items: api.store.audited(query.skip, 1000).await? }))
}
