//! Storing the values of Secrets, and reading what the proxy has refused.

use axum::Json;
use berth_client::api::{Items, NewValue, OnBehalf, Refused, StoredValue};
use berth_specs::{Event, Fault, Key, Kind, Name, Principal, Sender, Severity};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Payload, Query},
};
use crate::{secrets::clean_value, state::Resource};

/// A connector may touch only the personal values of its own platforms' users, in the Secrets that it lists.
fn must_be_allowed(
    api: &Api,
    caller: &Caller,
    secret: &Name,
    sender: Option<&Sender>,
) -> Result<()> {
    let Principal::Connector(connector) = &caller.principal else {
        return Ok(());
    };
    let catalog = api.store.catalog();
    let listed = catalog
        .connector(connector)
        .and_then(|spec| spec.secrets.as_ref());
    if !listed.is_some_and(|all| all.contains(secret)) {
        return Err(ApiError::forbidden(format!(
            "connector/{connector} does not list the secret {secret}"
        )));
    }
    if !sender.is_some_and(|sender| caller.covers(&catalog, sender.platform())) {
        let message =
            format!("connector/{connector} may change only the values of its own platforms' users");
        return Err(ApiError::forbidden(message));
    }
    Ok(())
}

fn record(
    api: &Api,
    caller: &Caller,
    secret: &Name,
    sender: Option<&Sender>,
    verb: &str,
) -> Json<Value> {
    let whose = sender.map_or("the shared value".into(), |sender| {
        format!("the value of {sender}")
    });
    let message = format!("{} {verb} {whose}", caller.principal);
    let event = Event::new(
        Severity::Normal,
        &Key::new(Kind::Secret, secret),
        "ValueChanged",
        message,
    );
    api.store.history.record(event);
    Json(json!({"secret": secret, "sender": sender}))
}

pub async fn set(
    api: State,
    caller: Caller,
    Named(name): Named,
    Payload(NewValue { value, sender }): Payload<NewValue>,
) -> Result<Json<Value>> {
    must_be_allowed(&api, &caller, &name, sender.as_ref())?;
    let catalog = api.store.catalog();
    let Some(spec) = catalog.secret(&name) else {
        return Err(ApiError::not_found(Resource::Records(Kind::Secret), &name));
    };
    if sender.is_some() && !spec.is_personal() {
        return Err(ApiError::conflict(format!(
            "secret/{name} takes no one's own value; give it `personal: true`"
        )));
    }
    if sender.is_none() && (spec.file().is_some() || spec.command().is_some()) {
        return Err(ApiError::conflict(format!(
            "secret/{name} gets its value as `from` says; change it there"
        )));
    }
    let value = clean_value(value.as_bytes())
        .map_err(|why| ApiError::invalid("", Fault::at("value", why)))?;
    api.store
        .secret_values
        .set(&name, sender.as_ref(), &value)
        .await?;
    Ok(record(&api, &caller, &name, sender.as_ref(), "set"))
}

pub async fn delete(
    api: State,
    caller: Caller,
    Named(name): Named,
    Query(OnBehalf { sender }): Query<OnBehalf>,
) -> Result<Json<Value>> {
    must_be_allowed(&api, &caller, &name, sender.as_ref())?;
    if !api
        .store
        .secret_values
        .delete(&name, sender.as_ref())
        .await?
    {
        return Err(ApiError::new(
            404,
            "NotFound",
            format!("secret/{name} has no such value stored"),
        ));
    }
    Ok(record(&api, &caller, &name, sender.as_ref(), "deleted"))
}

pub async fn list(api: State) -> Json<Items<StoredValue>> {
    Json(Items {
        items: api.store.secret_values.list(),
    })
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RefusedQuery {
    /// Only this one.
    conversation: Option<Name>,
}

pub async fn refused(
    api: State,
    caller: Caller,
    Query(query): Query<RefusedQuery>,
) -> Result<Json<Items<Refused>>> {
    if let Some(name) = &query.conversation {
        caller.workplace(&api, name, None)?;
    }
    let folder = query
        .conversation
        .map(|name| api.store.kept.folder_of(&name));
    Ok(Json(Items {
        items: api.store.refusals.list(folder.as_ref()),
    }))
}
