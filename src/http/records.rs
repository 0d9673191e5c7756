//! Writing records: create, replace, patch, delete, apply and ensure.

use std::{collections::HashSet, sync::Arc};

use axum::{
    Extension, Json,
    extract::Request,
    http::{HeaderMap, StatusCode, header},
};
use berth_client::api::{Applied, Apply};
use berth_host::{blocking, hashing::digest};
use berth_specs::{
    API_VERSION, Catalog, Diff, Flag, Identity, Key, Kind, Labels, Metadata, Name, PlatformId,
    Record, Text, Timeout, Variables, Verb, json::json_size,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{MAX_BODY, Named, Payload, Query, not_json, read_body},
    patch,
};
use crate::state::{Body, Edit, Manager, Object, Outcome, Resource, Store, Write, WriteError};

/// The largest apply.
const MAX_APPLY: usize = 64 << 20;
/// Past this many conversations, connectors can add none.
const MAX_CONVERSATIONS: usize = 100_000;

type Written = Json<Arc<Object>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WriteQuery {
    /// `All` checks the write and changes nothing.
    dry_run: String,
    /// Takes the record over from another manager. For the operator only.
    force: Flag,
    /// Tells kubectl to leave validation to the daemon. Unknown fields are errors whatever this says.
    field_validation: String,
}

impl WriteQuery {
    fn write(&self, caller: &Caller) -> Result<Write> {
        if self.force.0 {
            caller.must_be_operator("take a record over")?;
        }
        Ok(Write {
            manager: caller.manager(),
            force: self.force.0,
            dry_run: !self.dry_run.is_empty(),
        })
    }
}

/// Reads a body as a record of `kind`, and of `name` if the path gives one.
fn read(body: Value, kind: Kind, name: Option<&Name>) -> Result<Record> {
    let object = format!(
        "{}/{}",
        kind.as_str().to_lowercase(),
        body["metadata"]["name"].as_str().unwrap_or_default()
    );
    let record =
        Record::from_value(body, None).map_err(|fault| ApiError::invalid(&object, fault))?;
    if record.kind() != kind || name.is_some_and(|name| *name != record.metadata.name) {
        return Err(ApiError::bad_request(format!(
            "the body is {}, which the path does not name",
            record.key()
        )));
    }
    Ok(record)
}

/// The record that the caller is about to change. The Runtime is there also when it is not declared.
fn existing(caller: &Caller, catalog: &Catalog, key: &Key) -> Result<Arc<Record>> {
    let in_scope = |record: &Arc<Record>| {
        caller.covers(
            catalog,
            record.conversation().map_or("", |spec| &spec.platform),
        )
    };
    let implied = || (*key == Key::runtime()).then(|| Arc::new(Record::undeclared_runtime()));
    catalog
        .get(key)
        .cloned()
        .or_else(implied)
        .filter(in_scope)
        .ok_or_else(|| WriteError::NotFound(key.clone()).into())
}

/// Writes the one record that `decide` makes, and answers with it as it then stands.
async fn put(
    api: &Api,
    caller: Caller,
    write: Write,
    decide: impl FnOnce(&Caller, &Catalog) -> Result<Record> + Send + 'static,
) -> Result<Written> {
    let (dry_run, (named, key)) = (write.dry_run, std::sync::mpsc::channel());
    let outcome = api.store.records.write(write, move |catalog| {
        let mut record = decide(&caller, catalog)?;
        caller.vet(catalog, &mut record)?;
        // Patches could otherwise grow it without end.
        if json_size(&record) > MAX_BODY {
            return Err(ApiError::too_large("the record", MAX_BODY));
        }
        if !caller.is_operator()
            && catalog.get(&record.key()).is_none()
            && catalog.count(Kind::Conversation) >= MAX_CONVERSATIONS
        {
            return Err(ApiError::forbidden(format!(
                "there are already {MAX_CONVERSATIONS} conversations"
            )));
        }
        named.send(record.key()).ok();
        Ok::<_, ApiError>(vec![record.into()])
    });
    let Outcome { after, .. } = outcome.await?;
    let record = key
        .try_recv()
        .ok()
        .and_then(|key| after.get(&key).cloned())
        .ok_or_else(|| ApiError::conflict("nothing was written"))?;
    Ok(Json(
        match api
            .store
            .view
            .get(Resource::Records(record.kind()), &record.metadata.name)
        {
            Some(shown) if !dry_run => shown,
            // `kubectl diff` compares this with what is shown, so only the write may differ.
            Some(ref shown) if let Body::Record(_, status) = &shown.body => Arc::new(Object {
                version: shown.version,
                body: Body::Record(record, status.clone()),
            }),
            _ => unshown(record),
        },
    ))
}

fn unshown(record: Arc<Record>) -> Arc<Object> {
    let version = record
        .metadata
        .resource_version
        .as_deref()
        .and_then(|version| version.parse().ok())
        .unwrap_or_default();
    Arc::new(Object {
        version,
        body: Body::Record(record, None),
    })
}

pub async fn create(
    api: State,
    Extension(kind): Extension<Kind>,
    caller: Caller,
    Query(query): Query<WriteQuery>,
    Payload(body): Payload<Value>,
) -> Result<(StatusCode, Written)> {
    let (write, record) = (query.write(&caller)?, read(body, kind, None)?);
    let created = put(&api, caller, write, move |_, catalog| {
        match catalog.get(&record.key()) {
            Some(_) => Err(WriteError::Exists(record.key()).into()),
            None => Ok(record),
        }
    });
    Ok((StatusCode::CREATED, created.await?))
}

pub async fn replace(
    api: State,
    Extension(kind): Extension<Kind>,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<WriteQuery>,
    Payload(body): Payload<Value>,
) -> Result<Written> {
    let (write, record) = (query.write(&caller)?, read(body, kind, Some(&name))?);
    put(&api, caller, write, move |caller, catalog| {
        let uid = existing(caller, catalog, &record.key())?
            .metadata
            .uid
            .clone();
        match record.metadata.uid.is_some()
            && record.metadata.resource_version.is_some()
            && record.metadata.uid != uid
        {
            true => Err(WriteError::Stale(record.key()).into()),
            false => Ok(record),
        }
    })
    .await
}

pub async fn patch(
    api: State,
    Extension(kind): Extension<Kind>,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<WriteQuery>,
    headers: HeaderMap,
    Payload(patch): Payload<Value>,
) -> Result<Written> {
    if headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|it| it.as_bytes().starts_with(b"application/apply-patch"))
    {
        return Err(ApiError::new(
            415,
            "UnsupportedMediaType",
            "server-side apply is not supported; send a merge patch",
        ));
    }
    let write = query.write(&caller)?;
    put(&api, caller, write, move |caller, catalog| {
        let record = json!(existing(caller, catalog, &Key::new(kind, &name))?);
        read(patch::apply(record, patch)?, kind, Some(&name))
    })
    .await
}

/// Kubernetes' `DeleteOptions`, as far as they apply.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeleteOptions {
    dry_run: Option<Vec<String>>,
    preconditions: Option<Preconditions>,
}

impl DeleteOptions {
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
            .as_ref()
            .is_some_and(|stages| !stages.is_empty())
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Preconditions {
    uid: Option<Text>,
    resource_version: Option<Text>,
}

pub async fn delete(
    api: State,
    Extension(kind): Extension<Kind>,
    caller: Caller,
    Named(name): Named,
    Query(query): Query<WriteQuery>,
    Payload(options): Payload<DeleteOptions>,
) -> Result<Written> {
    let mut write = query.write(&caller)?;
    write.dry_run |= options.is_dry_run();
    let key = Key::new(kind, &name);
    let deleted = key.clone();
    api.storage.make_room_for(&caller.principal);
    let outcome = api.store.records.write(write, move |catalog| {
        let Metadata {
            uid,
            resource_version,
            ..
        } = &existing(&caller, catalog, &deleted)?.metadata;
        let Preconditions {
            uid: wanted,
            resource_version: seen,
        } = options.preconditions.unwrap_or_default();
        let number = |version: &Option<Text>| {
            version
                .as_deref()
                .map(|version| version.parse::<u64>().unwrap_or_default())
        };
        if (wanted.is_some() && wanted != *uid)
            || (seen.is_some() && number(&seen) < number(resource_version))
        {
            return Err(WriteError::Stale(deleted).into());
        }
        Ok::<_, ApiError>(vec![Edit::Delete(deleted)])
    });
    let record = outcome
        .await?
        .before
        .get(&key)
        .cloned()
        .ok_or(WriteError::NotFound(key))?;
    api.controller.settled(&name).await;
    Ok(Json(unshown(record)))
}

pub async fn apply(api: State, caller: Caller, request: Request) -> Result<Json<Applied>> {
    let body = read_body(request, MAX_APPLY).await?;
    let Apply {
        items,
        delete,
        prune,
        force,
        dry_run,
        as_folder,
    } = blocking(move || read_apply(&body)).await?;
    let catalog = api.store.catalog();
    let is_folders = |item: &Record| {
        catalog
            .get(&item.key())
            .is_some_and(|old| Manager::Folder.manages(old))
    };
    let manager = if dry_run && as_folder && items.iter().any(is_folders) {
        Manager::Folder
    } else {
        caller.manager()
    };
    let write = Write {
        manager: manager.clone(),
        force,
        dry_run,
    };
    if items.is_empty() {
        api.storage.make_room_for(&caller.principal);
    }
    let store = api.store.clone();
    let outcome = api.store.records.write(write, move |catalog| {
        if !force {
            refuse_stale(&store, catalog, &manager, &items)?;
        }
        let mut doomed = delete
            .iter()
            .map(|key| key.parse().map_err(ApiError::bad_request))
            .collect::<Result<Vec<Key>>>()?;
        if prune {
            let kept: HashSet<Key> = items
                .iter()
                .map(Record::key)
                .chain(doomed.iter().cloned())
                .collect();
            doomed.extend(
                catalog
                    .iter()
                    .filter(|it| manager.manages(it))
                    .map(|it| it.key())
                    .filter(|key| !kept.contains(key)),
            );
        }
        let writes = items
            .into_iter()
            .map(|item| Edit::from(item.into_declared()));
        Ok::<_, ApiError>(writes.chain(doomed.into_iter().map(Edit::Delete)).collect())
    });
    let Outcome {
        before,
        after,
        changed,
    } = outcome.await?;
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
    Ok(Json(applied))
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

/// A conversation that should exist.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Ensure {
    platform: Name,
    id: PlatformId,
    /// What people call it, such as a channel's name. A new record's name starts with this.
    title: Option<Text>,
    /// These apply only if it has to be created.
    labels: Option<Labels>,
    profile: Option<Name>,
    idle_timeout: Option<Timeout>,
    env: Option<Variables>,
}

pub async fn ensure(
    api: State,
    caller: Caller,
    Payload(wanted): Payload<Ensure>,
) -> Result<(StatusCode, Written)> {
    let Ensure {
        platform,
        id,
        title,
        labels,
        profile,
        idle_timeout,
        env,
    } = wanted;
    let identity = Identity {
        platform: platform.clone(),
        id: id.to_string(),
    };
    let find = || {
        let name = api.store.catalog().with_identity(&identity)?.clone();
        caller
            .find(&api, Resource::Records(Kind::Conversation), &name)
            .ok()
            .map(|found| (StatusCode::OK, Json(found)))
    };
    if let Some(found) = find() {
        return Ok(found);
    }
    // A conversation that was deleted gets its name back.
    let readable = Name::slug(
        &format!("{platform} {}", title.as_deref().unwrap_or(&id)),
        32,
    );
    let derived = (0..).map(|clashes| {
        let hash = if clashes == 0 {
            digest(&[&platform, &id])
        } else {
            digest(&[&platform, &id, &clashes.to_string()])
        };
        Name::with_suffix(&readable, &hash[..20])
    });
    let catalog = api.store.catalog();
    let name = api
        .store
        .kept
        .name_of(&identity)
        .into_iter()
        .chain(derived)
        .find(|name| catalog.conversation(name).is_none());
    let spec = json!({"platform": platform, "id": id, "profile": profile, "idleTimeout": idle_timeout, "env": env});
    let record = json!({"apiVersion": API_VERSION, "kind": Kind::Conversation, "metadata": {"name": name, "labels": labels}, "spec": spec});
    match create(
        api.clone(),
        Extension(Kind::Conversation),
        caller.clone(),
        Query(WriteQuery::default()),
        Payload(record),
    )
    .await
    {
        Ok(created) => Ok(created),
        // Someone else may have been quicker.
        Err(status) => find().ok_or(status),
    }
}
