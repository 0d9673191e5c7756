//! Get, list and watch, for every resource.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    body::Body as HttpBody,
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use berth_host::blocking;
use berth_specs::{
    API_VERSION, Catalog, Flag, Kind, LabelKey, Name, Selector, json::to_json, unknown,
};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};

use super::{
    Api, Result, State,
    caller::Caller,
    error::ApiError,
    extract::{Named, Query},
    table,
};
use crate::state::{self, Body, Change, Object, Resource};

/// How many watches one caller may have open.
const MAX_WATCHES: usize = 1000;
/// How many changes a watcher looks at, and how many bytes it writes, before it lets others have their turn.
const BATCH: usize = 256;
const BATCH_BYTES: usize = 32 << 10;

/// What a field selector may name.
fn selectable(resource: Resource) -> &'static [&'static str] {
    match resource {
        Resource::Records(Kind::Conversation) => &["metadata.name", "status.phase"],
        Resource::Runs => &[
            "metadata.name",
            "spec.conversation",
            "spec.sender",
            "status.phase",
        ],
        Resource::Leases => &["metadata.name", "spec.conversation", "status.phase"],
        Resource::Events => &["metadata.name", "object"],
        Resource::Records(_) | Resource::Threads => &["metadata.name"],
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ListQuery {
    /// Such as `team=eng,tier in (a,b)`.
    label_selector: String,
    /// On `metadata.name`, the `status.phase` of a conversation, a run or a lease, the `spec.conversation` of
    /// a run or a lease, the `spec.sender` of a run, or the `object` of an event.
    field_selector: String,
    /// How many items a page holds. By default, all.
    limit: u32,
    /// The `metadata.continue` of the page before.
    r#continue: String,
    /// Streams changes, one JSON object a line, instead of listing.
    watch: Flag,
    /// The version after which a watch starts. Without one, it starts with everything that there is.
    resource_version: String,
    /// Starts a watch with everything that there is, and marks the end of that with a bookmark.
    send_initial_events: Flag,
    /// Ends a watch after this long.
    timeout_seconds: u32,
}

/// What one caller has asked to see.
struct Filter {
    caller: Caller,
    labels: Selector,
    fields: Selector,
}

impl Filter {
    fn new(caller: Caller, resource: Resource, query: &ListQuery) -> Result<Self> {
        let parse = |text: &str| text.parse::<Selector>().map_err(ApiError::bad_request);
        let (labels, fields) = (parse(&query.label_selector)?, parse(&query.field_selector)?);
        let known = selectable(resource);
        if let Some(key) = fields.keys().find(|key| !known.contains(&&***key)) {
            return Err(ApiError::bad_request(unknown("field", key, known)));
        }
        Ok(Self {
            caller,
            labels,
            fields,
        })
    }

    fn keeps(&self, catalog: &Catalog, object: &Object) -> bool {
        let metadata = object.body.metadata();
        let field = |key: &LabelKey| match (&**key, &object.body) {
            ("metadata.name", _) => Some(&*metadata.name),
            ("spec.conversation", Body::Run(run)) => Some(&*run.spec.conversation),
            ("spec.sender", Body::Run(run)) => run.spec.sender.as_deref(),
            ("spec.conversation", Body::Lease(lease)) => Some(&*lease.spec.conversation),
            ("status.phase", Body::Record(_, Some(status)))
                if let state::Status::Conversation(status) = &**status =>
            {
                Some(status.phase.as_str())
            }
            ("status.phase", Body::Run(run)) => Some(run.status.phase.as_str()),
            ("status.phase", Body::Lease(lease)) => Some(lease.status.phase.as_str()),
            ("object", Body::Event(record)) => Some(record.event.object.as_str()),
            _ => None,
        };
        self.caller.sees(catalog, object)
            && self.fields.matches(field)
            && self
                .labels
                .matches(|key| metadata.labels.as_ref()?.get(key).map(|value| &**value))
    }
}

fn wants_table(headers: &HeaderMap) -> bool {
    headers
        .get(header::ACCEPT)
        .and_then(|accept| accept.to_str().ok())
        .is_some_and(|accept| accept.contains("as=Table"))
}

fn json_response(body: impl Into<HttpBody>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

pub async fn get(
    api: State,
    Extension(resource): Extension<Resource>,
    caller: Caller,
    Named(name): Named,
    headers: HeaderMap,
) -> Result<Response> {
    api.controller.publish().await;
    let object = caller.find(&api, resource, &name)?;
    Ok(match wants_table(&headers) {
        true => Json(table::of_one(&object)).into_response(),
        false => Json(object).into_response(),
    })
}

pub async fn list(
    api: State,
    Extension(resource): Extension<Resource>,
    caller: Caller,
    Query(query): Query<ListQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    let (filter, as_table) = (
        Filter::new(caller, resource, &query)?,
        wants_table(&headers),
    );
    api.controller.publish().await;
    if query.watch.0 {
        return watch(api.0, resource, filter, &query, as_table);
    }
    // Later pages report the first one's version, so a watch from it misses nothing that changed meanwhile.
    let parse =
        |(version, name): (&str, &str)| version.parse::<u64>().ok().zip(name.parse::<Name>().ok());
    let page = Some(&query.r#continue)
        .filter(|token| !token.is_empty())
        .map(|token| token.split_once('.').and_then(parse));
    let (first_version, after) = page
        .map(|page| page.ok_or_else(|| ApiError::bad_request("`continue` is not from a list")))
        .transpose()?
        .unzip();
    let limit = if query.limit == 0 {
        usize::MAX - 1
    } else {
        query.limit as usize
    };
    let catalog = api.store.catalog();
    let (mut items, version) = api
        .store
        .view
        .list(resource, after.as_ref(), limit + 1, |object| {
            filter.keeps(&catalog, object)
        });

    let version = first_version.unwrap_or(version);
    let mut metadata = json!({"resourceVersion": version.to_string()});
    if items.len() > limit {
        items.truncate(limit);
        metadata["continue"] = json!(format!(
            "{version}.{}",
            items[limit - 1].body.metadata().name
        ));
    }
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct List {
        api_version: &'static str,
        kind: String,
        metadata: serde_json::Value,
        items: Vec<Arc<Object>>,
    }
    Ok(json_response(
        blocking(move || match as_table {
            true => to_json(&table::of(resource, &items, metadata)),
            false => to_json(&List {
                api_version: API_VERSION,
                kind: format!("{}List", resource.kind()),
                metadata,
                items,
            }),
        })
        .await,
    ))
}

fn watch(
    api: Arc<Api>,
    resource: Resource,
    filter: Filter,
    query: &ListQuery,
    as_table: bool,
) -> Result<Response> {
    let share = api
        .listening
        .watches
        .lock()
        .entry(filter.caller.principal.clone())
        .or_insert_with(|| Arc::new(Semaphore::new(MAX_WATCHES)))
        .clone();
    let permit = share.try_acquire_owned().map_err(|_| {
        ApiError::new(
            429,
            "TooManyRequests",
            format!("{MAX_WATCHES} watches are already open"),
        )
    })?;
    let changed = api.store.view.subscribe(resource);
    let (backlog, version) = match query.resource_version.as_str() {
        given if matches!(given, "" | "0") || query.send_initial_events.0 => {
            let catalog = api.store.catalog();
            api.store.view.list(resource, None, usize::MAX, |object| {
                filter.keeps(&catalog, object)
            })
        }
        given => (
            Vec::new(),
            given
                .parse()
                .map_err(|_| ApiError::bad_request("`resourceVersion` is not a version"))?,
        ),
    };
    let bookmark = query.send_initial_events.0;
    let watcher = Watcher {
        api,
        resource,
        filter,
        as_table,
        changed,
        backlog: backlog.into_iter(),
        is_behind: false,
        bookmark,
        version: Some(version),
        _permit: permit,
    };
    let timeout = Some(query.timeout_seconds)
        .filter(|seconds| *seconds > 0)
        .map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    let lines = stream::unfold(watcher, |mut watcher| async {
        Some((Ok::<_, Infallible>(watcher.next().await?), watcher))
    });
    Ok(json_response(HttpBody::from_stream(
        lines.take_until(tokio::time::sleep(timeout)),
    )))
}

struct Watcher {
    api: Arc<Api>,
    resource: Resource,
    filter: Filter,
    as_table: bool,
    changed: watch::Receiver<()>,
    /// What there was at the start, and is still to be sent.
    backlog: std::vec::IntoIter<Arc<Object>>,
    is_behind: bool,
    bookmark: bool,
    /// `None` once the watch has ended.
    version: Option<u64>,
    _permit: OwnedSemaphorePermit,
}

fn line(kind: &str, object: &impl Serialize) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{}}}\n", to_json(object))
}

impl Watcher {
    /// The next lines.
    async fn next(&mut self) -> Option<String> {
        // Those that are behind catch up one at a time, so that a turn never waits for all of them.
        static CATCHING_UP: Mutex<()> = Mutex::const_new(());
        loop {
            if std::mem::take(&mut self.is_behind) {
                let _alone = CATCHING_UP.lock().await;
                tokio::task::yield_now().await;
            }
            let (version, catalog, mut lines) =
                (self.version?, self.api.store.catalog(), String::new());
            while lines.len() < BATCH_BYTES
                && let Some(object) = self.backlog.next()
            {
                lines.extend(self.describe(
                    &catalog,
                    &Change {
                        version,
                        before: None,
                        after: Some(object),
                    },
                ));
            }
            if !lines.is_empty() {
                self.is_behind = self.backlog.len() > 0;
                return Some(lines);
            }
            self.backlog = Default::default();
            if std::mem::take(&mut self.bookmark) {
                let metadata = json!({"resourceVersion": version.to_string(), "annotations": {"k8s.io/initial-events-end": "true"}});
                return Some(line(
                    "BOOKMARK",
                    &json!({"apiVersion": API_VERSION, "kind": self.resource.kind(), "metadata": metadata}),
                ));
            }
            let Ok(changes) = self.api.store.view.changes(self.resource, version, BATCH) else {
                self.version = None;
                let expired = ApiError::new(
                    410,
                    "Expired",
                    format!("version {version} is too old; list again"),
                );
                return Some(line("ERROR", &expired.0));
            };
            for change in &changes {
                self.version = Some(change.version);
                lines.extend(self.describe(&catalog, change));
                if lines.len() >= BATCH_BYTES {
                    break;
                }
            }
            self.is_behind = changes.len() == BATCH || lines.len() >= BATCH_BYTES;
            if !lines.is_empty() {
                return Some(lines);
            } else if changes.is_empty() {
                drop(catalog);
                self.changed.changed().await.ok()?;
            }
        }
    }

    /// An object that comes into the selection is added, and one that leaves it is deleted.
    fn describe(
        &self,
        catalog: &Catalog,
        Change {
            version,
            before,
            after,
        }: &Change,
    ) -> Option<String> {
        let [before, after] = [before, after].map(|side| {
            side.as_ref()
                .filter(|object| self.filter.keeps(catalog, object))
        });
        let (kind, object) = match (before, after) {
            (None, after) => ("ADDED", after?.clone()),
            (Some(_), Some(after)) => ("MODIFIED", after.clone()),
            (Some(before), None) => (
                "DELETED",
                Arc::new(Object {
                    version: *version,
                    body: before.body.clone(),
                }),
            ),
        };
        Some(match self.as_table {
            true => line(kind, &table::of_one(&object)),
            false => line(kind, &object),
        })
    }
}
