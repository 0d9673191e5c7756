//! Writing many records at once, all or none.

use std::collections::HashSet;

use axum::{Json, extract::Request};
use berth_client::api::{Applied, Apply};
use berth_host::blocking;
use berth_specs::{Catalog, Diff, Key, Kind, Record, Verb};
use serde_json::value::RawValue;

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{MAX_BODY, not_json, read_body},
};
use crate::state::{Edit, Manager, Outcome, Store, Write};

/// The largest apply.
const MAX_APPLY: usize = 64 << 20;

pub async fn apply(api: State, caller: Caller, request: Request) -> Result<Json<Applied>> {
    let body = read_body(request, MAX_APPLY).await?;
    let apply = blocking(move || read_apply(&body)).await?;
    let (manager, dry_run) = (manager_of(&api, &caller, &apply), apply.dry_run);
    if apply.items.is_empty() {
        api.storage.make_room_for(&caller.principal);
    }
    let write = Write {
        manager: manager.clone(),
        force: apply.force,
        dry_run,
    };
    let store = api.store.clone();
    let decide = move |catalog: &Catalog| {
        if !apply.force {
            refuse_stale(&store, catalog, &manager, &apply.items)?;
        }
        edits(catalog, &manager, apply)
    };
    let outcome = api.store.records.write(write, decide).await?;
    Ok(Json(answer(&api, outcome, dry_run).await))
}

/// A dry run may ask what the watched folder would do with its own records.
fn manager_of(api: &Api, caller: &Caller, apply: &Apply<Record>) -> Manager {
    let catalog = api.store.catalog();
    let is_folders = |item: &Record| {
        catalog
            .get(&item.key())
            .is_some_and(|old| Manager::Folder.manages(old))
    };
    if apply.dry_run && apply.as_folder && apply.items.iter().any(is_folders) {
        Manager::Folder
    } else {
        caller.manager()
    }
}

fn edits(catalog: &Catalog, manager: &Manager, apply: Apply<Record>) -> Result<Vec<Edit>> {
    let mut doomed = Vec::new();
    for key in &apply.delete {
        doomed.push(key.parse::<Key>().map_err(ApiError::bad_request)?);
    }
    if apply.prune {
        let named: HashSet<Key> = apply
            .items
            .iter()
            .map(Record::key)
            .chain(doomed.clone())
            .collect();
        for record in catalog.iter() {
            if manager.manages(record) && !named.contains(&record.key()) {
                doomed.push(record.key());
            }
        }
    }
    let writes = apply
        .items
        .into_iter()
        .map(|item| Edit::from(item.into_declared()));
    Ok(writes.chain(doomed.into_iter().map(Edit::Delete)).collect())
}

async fn answer(api: &Api, outcome: Outcome, dry_run: bool) -> Applied {
    let Outcome {
        before,
        after,
        changed,
    } = outcome;
    let verb = |key: &Key| Verb::between(before.get(key).is_some(), after.get(key).is_some());
    let mut applied = Applied {
        changed: changed
            .iter()
            .map(|key| (key.to_string(), verb(key)))
            .collect(),
        diff: None,
    };
    if dry_run {
        let effects = Some(api.controller.preview(after.clone()).await);
        applied.diff = Some(Diff {
            effects,
            ..blocking(move || Diff::between(&before, &after)).await
        });
    } else {
        for key in changed
            .iter()
            .filter(|key| key.kind == Kind::Conversation && verb(key) == Verb::Deleted)
        {
            api.controller.settled(&key.name).await;
        }
    }
    applied
}

/// Fails if one of the `items` would undo a newer change. Another manager's record is refused later, as that.
fn refuse_stale(
    store: &Store,
    catalog: &Catalog,
    manager: &Manager,
    items: &[Record],
) -> Result<()> {
    for item in items {
        let key = item.key();
        let Some(current) = catalog.get(&key) else {
            continue;
        };
        if manager.conflict(current).is_none()
            && store.records.would_undo_a_change(manager, item, current)
        {
            return Err(ApiError::conflict(format!(
                "{key} has changed since its resourceVersion; export it again, or overwrite the change with --force"
            )));
        }
    }
    Ok(())
}

/// One record at a time, so that a large apply is never held as one tree.
fn read_apply(body: &[u8]) -> Result<Apply<Record>> {
    let Apply::<&RawValue> {
        items,
        delete,
        prune,
        force,
        dry_run,
        as_folder,
    } = serde_json::from_slice(body).map_err(not_json)?;
    let read = |(index, item): (usize, &RawValue)| {
        if item.get().len() > MAX_BODY {
            return Err(ApiError::too_large(
                &format!("record {}", index + 1),
                MAX_BODY,
            ));
        }
        let record = Record::from_value(serde_json::from_str(item.get()).map_err(not_json)?, None);
        record.map_err(|fault| ApiError::invalid(&format!("items/{index}"), fault))
    };
    Ok(Apply {
        items: items
            .into_iter()
            .enumerate()
            .map(read)
            .collect::<Result<_>>()?,
        delete,
        prune,
        force,
        dry_run,
        as_folder,
    })
}
