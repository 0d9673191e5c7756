//! Threads, and the switch that sends their turns to the host.

use axum::Json;
use berth_client::api::{Items, Sudo};
use berth_host::files::storage_failed;
use berth_specs::{
    Audited, Claim, Name, PlatformId, Principal, Reason, Refusal, SUDO_PLATFORM, Sender, Settings,
    Thread, Timestamp,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Api, Result, State,
    caller::Caller,
    extract::{Named, Payload, Query},
};
use crate::{
    state::{Body, Object},
    work::sudo::{self, Switch},
};

/// Only the operator, and a Slack connector that speaks for admins, may use a thread's routes.
fn must_be_trusted(api: &Api, caller: &Caller) -> std::result::Result<(), Refusal> {
    let (catalog, by) = (api.store.catalog(), &caller.principal);
    let Principal::Connector(connector) = by else {
        return Ok(());
    };
    if caller.covers(&catalog, SUDO_PLATFORM)
        && catalog.policy().admin_connectors.contains_key(connector)
    {
        return Ok(());
    }
    Err(Refusal::new(
        Reason::Forbidden,
        format!("{by} is no Slack connector with speaksForAdmins"),
    ))
}

/// Lets a caller switch a thread or work in it, or audits the refusal.
pub async fn admit(
    api: &Api,
    caller: &Caller,
    name: &Name,
    thread: Option<&PlatformId>,
    sender: Option<&Sender>,
) -> Result<Settings> {
    let settings = caller.workplace(api, name, sender)?;
    let Err(refusal) = must_be_trusted(api, caller) else {
        return Ok(settings);
    };
    let (by, thread, sender) = (caller.principal.clone(), thread.cloned(), sender.cloned());
    let entry = Audited {
        time: Timestamp::now(),
        action: String::new(),
        conversation: name.clone(),
        by,
        detail: String::new(),
        thread,
        sender,
        count: None,
    };
    Err(api.store.audit.add_refusal(entry, refusal).await.into())
}

fn shown(api: &Api, thread: Thread) -> Json<Object> {
    Json(Object {
        version: api.store.view.next_version(),
        body: Body::Thread(thread.into()),
    })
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
    let settings = caller.workplace(&api, &name, None)?;
    must_be_trusted(&api, &caller)?;
    Ok(shown(&api, api.threads.get(&settings, &thread)))
}

pub async fn sudo(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(Sudo {
        thread,
        sender,
        sudo,
        sessions,
    }): Payload<Sudo>,
) -> Result<Json<Object>> {
    let settings = admit(&api, &caller, &name, Some(&thread), Some(&sender)).await?;
    // Until every supervisor has reported, the thread may have work that nobody knows of.
    api.recovered
        .clone()
        .wait_for(|recovered| *recovered)
        .await
        .ok();
    let switch = Switch {
        thread,
        sudo,
        claim: Claim {
            sender,
            by: caller.principal,
        },
        sessions: sessions.unwrap_or_default(),
    };
    // A task of its own, so that a caller who hangs up does not cut the carry short.
    let thread = tokio::spawn(sudo::switch(api.launcher.clone(), settings, switch))
        .await
        .map_err(storage_failed)??;
    Ok(shown(&api, thread))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AuditQuery {
    /// How many of the oldest entries to pass over. An answer holds at most 1000.
    skip: u32,
}

pub async fn audit(api: State, Query(query): Query<AuditQuery>) -> Result<Json<Items<Audited>>> {
    Ok(Json(Items {
        items: api.store.audit.entries(query.skip, 1000).await?,
    }))
}
