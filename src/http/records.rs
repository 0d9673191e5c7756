//! Writing records one at a time: create, replace, patch and delete.

use std::sync::Arc;

use axum::{
    Extension, Json,
    http::{HeaderMap, StatusCode, header},
};
use berth_specs::{Catalog, Flag, Key, Kind, Metadata, Name, Record, Text, json::json_size};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{MAX_BODY, Named, Payload, Query},
    patch,
};
use crate::state::{Body, Edit, Object, Outcome, Resource, Write, WriteError};

/// Past this many conversations, connectors can add none.
const MAX_CONVERSATIONS: usize = 100_000;

pub type Written = Json<Arc<Object>>;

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
    pub fn dry_run() -> Self {
        Self {
            dry_run: "All".into(),
            ..Self::default()
        }
    }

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
