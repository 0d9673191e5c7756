//! Every route, once: the router, the access check and the OpenAPI document are all made from this list.

use std::sync::Arc;

use Content::{Bytes, List, One, Text, WebSocket};
use axum::response::IntoResponse;
use axum::{
    Json, Router,
    body::Body,
    extract::Request,
    http::Method,
    middleware::{self, Next},
    response::Response,
};
use berth_client::api::{
    Address, Applied, Apply, Artifact, Clear, Executed, Health, Items, Link, OnBehalf, PageRequest,
    Pull, Pulled, ROOT, Removal, Restored, Revoked, SignalRequest, Stop, Sudo, Token, TokenRequest,
    Used,
};
use berth_client::api::{
    Changes, Fork, NewSnapshot, RepositoryBackup, RepositoryRestore, RestoreSnapshot, Rewound,
    Snapshot, Undo,
};
use berth_client::api::{Consumer, Total};
use berth_client::api::{FileInfo, Park};
use berth_client::api::{NewToken, NewValue, Refused, StoredValue, TokenInfo};
use berth_specs::{Kind, RunRequest};
use futures_util::StreamExt;
use hyper::body::Body as _;
use serde_json::Value;

use super::secrets;
use super::snapshots;
use super::{
    Api, Result, apply, artifacts,
    caller::Caller,
    conversations, discovery, ensure,
    error::ApiError,
    files, health, leases, openapi, page, read, records,
    route::{Content, Route, json, route},
    runs, storage, stream, threads, tokens,
};
use super::{exec, top};
use crate::{state::Resource, work::threads::Route as RunRoute};

const GET: Method = Method::GET;
const POST: Method = Method::POST;

fn of_resource(resource: Resource) -> Vec<Route> {
    let (all, one, singular) = (
        resource.plural(),
        format!("{}/{{name}}", resource.plural()),
        resource.singular(),
    );
    let mut routes = vec![
        route(GET, &all, &format!("List or watch {all}"), read::list)
            .query::<read::ListQuery>()
            .gives(List(resource))
            .with(resource),
        route(GET, &one, &format!("Read one {singular}"), read::get)
            .gives(One(resource))
            .with(resource),
    ];
    let Resource::Records(kind) = resource else {
        return routes;
    };
    let writes = [
        route(
            POST,
            &all,
            &format!("Create one {singular}"),
            records::create,
        )
        .takes(One(resource)),
        route(
            Method::PUT,
            &one,
            &format!("Replace one {singular}"),
            records::replace,
        )
        .takes(One(resource)),
        route(
            Method::PATCH,
            &one,
            &format!("Patch one {singular}"),
            records::patch,
        )
        .takes(Content::Patch),
        route(
            Method::DELETE,
            &one,
            &format!("Delete one {singular}"),
            records::delete,
        )
        .takes(json::<records::DeleteOptions>()),
    ];
    let writes = writes.map(|route| Route {
        has_dry_run: true,
        ..route.query::<records::WriteQuery>()
    });
    routes.extend(writes.map(|route| route.gives(One(resource)).with(kind)));
    routes
        .into_iter()
        .map(|route| route.operator_only(kind != Kind::Conversation))
        .collect()
}

fn that_start_runs(way: RunRoute) -> [Route; 3] {
    let (at, place) = match way {
        RunRoute::General => ("conversations/{name}", "in its container"),
        RunRoute::Thread => ("conversations/{name}/thread", "wherever the thread runs"),
    };
    let exec = route(
        POST,
        &format!("{at}/exec"),
        &format!("Run a command {place}"),
        exec::exec,
    )
    .query::<exec::ExecQuery>();
    let detach = route(
        POST,
        &format!("{at}/runs"),
        &format!("Start a detached run {place}"),
        conversations::detach,
    );
    [
        exec.takes(json::<RunRequest>()).gives(json::<Executed>()),
        detach
            .query::<conversations::DetachQuery>()
            .takes(json::<RunRequest>())
            .gives(One(Resource::Runs)),
        route(
            GET,
            &format!("{at}/run"),
            &format!("Stream a run {place}"),
            stream::run,
        )
        .gives(WebSocket),
    ]
    .map(|route| route.with(way))
}

#[rustfmt::skip]
pub fn all() -> Vec<Route> {
    let (conversation, run, lease) = (One(Resource::Records(Kind::Conversation)), One(Resource::Runs), One(Resource::Leases));
    let thread = One(Resource::Threads);
    let open = [
        route(GET, "/version", "Berth's version", discovery::version),
        route(GET, "/livez", "Whether the daemon's loop answers", health::live).gives(Text),
        route(GET, "/readyz", "Whether the daemon has started and its engine answers", health::ready).gives(Text),
        route(GET, "/metrics", "Prometheus metrics", health::metrics).gives(Text),
        route(GET, "/api/v1", "Discovery: the core group's resources", discovery::core_resources),
        route(GET, "/openapi/v2", "Nothing: kubectl asks before it applies a list", async || Vec::<u8>::new()).gives(Bytes),
        route(GET, "/api", "Discovery: the core group", discovery::core),
        route(GET, "/apis", "Discovery: all groups", discovery::groups),
        route(GET, "/apis/berth", "Discovery: Berth's group", discovery::group),
        route(GET, ROOT, "Discovery: Berth's resources", discovery::resources),
        route(GET, "/openapi/v3", "Where the OpenAPI document is", discovery::documents),
        route(GET, "/openapi/v3/apis/berth/v1", "The OpenAPI document", async || Json(openapi::document(&all()))),

        route(POST, "ensure", "Find or create the conversation for a platform and id", ensure::ensure)
            .takes(json::<ensure::Ensure>()).gives(conversation),
        route(POST, "conversations/{name}/wake", "Start its container", conversations::wake)
            .takes(json::<OnBehalf>()).gives(conversation),
        route(POST, "conversations/{name}/stop", "Stop its containers", conversations::stop).takes(json::<Stop>()),
        route(GET, "conversations/{name}/thread", "Read a thread", threads::get)
            .query::<threads::ThreadQuery>().gives(thread),
        route(POST, "conversations/{name}/thread/sudo", "Switch a thread to or from the host", threads::sudo)
            .takes(json::<Sudo>()).gives(thread),
        route(GET, "conversations/{name}/forward", "Connect to a port inside", stream::forward)
            .query::<stream::ForwardQuery>().gives(WebSocket),
        route(GET, "conversations/{name}/ssh", "Connect to an SSH server inside", stream::ssh)
            .query::<OnBehalf>().gives(WebSocket),
        route(GET, "conversations/{name}/files", "Download a file or a folder", files::download)
            .query::<files::FileQuery>().gives(Bytes),
        route(Method::DELETE, "conversations/{name}/files", "Remove a file or a folder", files::remove)
            .query::<files::RemoveQuery>(),
        route(GET, "conversations/{name}/files/stat", "Describe a file or a folder", files::stat)
            .query::<files::PathQuery>().gives(json::<FileInfo>()),
        route(GET, "conversations/{name}/files/list", "List a folder", files::list)
            .query::<files::PathQuery>().gives(json::<Items<FileInfo>>()),
        route(POST, "conversations/{name}/files/folder", "Make a folder, and those above it", files::make_folder)
            .query::<files::PathQuery>(),
        route(POST, "conversations/{name}/files/rename", "Rename or move a file or a folder", files::rename)
            .query::<files::RenameQuery>(),
        route(Method::PUT, "conversations/{name}/files", "Upload a file or a folder", files::upload)
            .query::<files::FileQuery>().takes(Bytes),

        route(Method::DELETE, "runs/{name}", "Delete a finished run, with its log, artifacts and events", runs::delete).gives(run),
        route(GET, "runs/{name}/attach", "Stream a run from an offset", stream::attach)
            .query::<stream::AttachQuery>().gives(WebSocket),
        route(GET, "runs/{name}/logs", "Read a detached run's output", runs::logs).query::<runs::LogQuery>().gives(Bytes),
        route(GET, "runs/{name}/wait", "Wait for a run to end", runs::wait).query::<runs::WaitQuery>().gives(run),
        route(POST, "runs/{name}/signal", "Send a signal", runs::signal).takes(json::<SignalRequest>()).gives(run),
        route(POST, "runs/{name}/kill", "Cancel or end a run", runs::kill).takes(json::<SignalRequest>()).gives(run),
        route(POST, "runs/{name}/park", "Let go of a run's lease", runs::park).takes(json::<Park>()).gives(run),
        route(POST, "runs/{name}/resume", "Admit a parked run anew", runs::resume).takes(json::<OnBehalf>()).gives(run),
        route(GET, "runs/{name}/artifacts", "List a run's artifacts", artifacts::list).gives(json::<Items<Artifact>>()),
        route(GET, "runs/{name}/artifact", "Fetch one artifact", artifacts::fetch).query::<artifacts::ArtifactQuery>().gives(Bytes),

        route(GET, "conversations/{name}/snapshots", "List its snapshots, oldest first", snapshots::list).gives(json::<Items<Snapshot>>()),
        route(POST, "conversations/{name}/snapshots", "Take a snapshot", snapshots::create)
            .takes(json::<NewSnapshot>()).gives(json::<Snapshot>()),
        route(Method::DELETE, "conversations/{name}/snapshots/{id}", "Delete a snapshot", snapshots::delete)
            .query::<OnBehalf>().gives(json::<Snapshot>()),
        route(GET, "conversations/{name}/snapshots/{id}/diff", "What has changed since a snapshot", snapshots::diff)
            .query::<snapshots::DiffQuery>().gives(json::<Changes>()),
        route(POST, "conversations/{name}/snapshots/{id}/restore", "Restore a snapshot", snapshots::restore)
            .takes(json::<RestoreSnapshot>()).gives(json::<Rewound>()),
        route(POST, "conversations/{name}/undo", "Take back what a run did to the workspace", snapshots::undo)
            .takes(json::<Undo>()).gives(json::<Rewound>()),
        route(POST, "conversations/{name}/fork", "Make a new conversation with a copy of the files", snapshots::fork)
            .takes(json::<Fork>()).gives(Content::One(Resource::Records(Kind::Conversation))),
        route(Method::PUT, "secrets/{name}/value", "Store a Secret's value", secrets::set).takes(json::<NewValue>()),
        route(Method::DELETE, "secrets/{name}/value", "Delete a stored value", secrets::delete).query::<OnBehalf>(),
        route(POST, "leases", "Take a lease", leases::take)
            .query::<leases::TakeQuery>().takes(json::<leases::NewLease>()).gives(lease),
        route(POST, "leases/{name}/renew", "Renew a lease", leases::renew).gives(lease),
        route(Method::DELETE, "leases/{name}", "Release or cancel a lease", leases::release).gives(lease),
    ];
    let operators = [
        route(POST, "apply", "Write many records, all or none", apply::apply)
            .takes(json::<Apply<Value>>()).gives(json::<Applied>()),
        route(POST, "tokens", "Create a token", tokens::create).takes(json::<NewToken>()).gives(json::<Token>()),
        route(GET, "tokens", "List the tokens", tokens::list).gives(json::<Items<TokenInfo>>()),
        route(POST, "tokens/{name}/revoke", "Revoke one token", tokens::revoke_named).gives(json::<Revoked>()),
        route(POST, "repository/backup", "Back up to a restic repository", storage::back_up_to_repository)
            .takes(json::<RepositoryBackup>()).gives(json::<Snapshot>()),
        route(POST, "repository/restore", "Restore from a restic repository", storage::restore_from_repository)
            .takes(json::<RepositoryRestore>()).gives(json::<Restored>()),
        route(GET, "secret-values", "Which values are stored", secrets::list).gives(json::<Items<StoredValue>>()),
        route(GET, "network/refused", "What the proxy has refused lately", secrets::refused)
            .query::<secrets::RefusedQuery>().gives(json::<Items<Refused>>()),
        route(POST, "tokens/revoke", "Revoke all of someone's tokens", tokens::revoke)
            .takes(json::<TokenRequest>()).gives(json::<Revoked>()),
        route(GET, "audit", "Read the audit log of sudo threads", threads::audit)
            .query::<threads::AuditQuery>().gives(json::<Items<berth_specs::Audited>>()),
        route(GET, "storage/usage", "What each conversation keeps on disk", storage::usage).gives(json::<Items<Used>>()),
        route(POST, "storage/prune", "Remove what is no longer needed", storage::prune)
            .takes(json::<Clear>()).gives(json::<Items<Removal>>()),
        route(POST, "conversations/{name}/purge", "Delete its storage, or reset its HOME", storage::purge)
            .takes(json::<Clear>()).gives(json::<Items<Removal>>()),
        route(POST, "pull", "On Kubernetes, take what an image's tag now stands for", storage::pull)
            .takes(json::<Pull>()).gives(json::<Items<Pulled>>()),
        route(GET, "backup", "A backup, as a tar archive", storage::backup).query::<storage::BackupQuery>().gives(Bytes),
        route(POST, "restore/survey", "What the backup with this manifest would overwrite", storage::survey)
            .query::<storage::RestoreQuery>().takes(json::<Value>()).gives(json::<Restored>()),
        route(POST, "restore", "Restore a backup", storage::restore)
            .query::<storage::RestoreQuery>().takes(Bytes).gives(json::<Restored>()),
        route(GET, "health", "The host and its containers", health::health).gives(json::<Health>()),
        route(GET, "top", "What each conversation uses now", top::live).gives(json::<Items<Consumer>>()),
        route(GET, "top/totals", "What each conversation's runs have used", top::totals)
            .query::<top::TotalsQuery>().gives(json::<Items<Total>>()),
        route(POST, "dashboard", "A link to the web page", page::link).takes(json::<PageRequest>()).gives(json::<Link>()),
        route(GET, "address", "Where the daemon serves TLS", tokens::address).gives(json::<Address>()),
    ];
    let starting = [RunRoute::General, RunRoute::Thread].into_iter().flat_map(that_start_runs);
    let operators = operators.map(|route| route.operator_only(true));
    Resource::all().flat_map(of_resource).chain(open).chain(starting).chain(operators).collect()
}

/// Serves requests that carry a [`Caller`], and refuses all others.
pub fn router() -> Router<Arc<Api>> {
    let mut router = Router::new();
    for route in all() {
        let Route {
            operator_only,
            has_dry_run,
            ..
        } = route;
        let guard =
            move |caller, request, next| guard(caller, operator_only, has_dry_run, request, next);
        router = router.route(
            &route.path,
            route.handler.route_layer(middleware::from_fn(guard)),
        );
    }
    router
        .fallback(async |_: Caller| {
            ApiError::new(
                404,
                "NotFound",
                "no such route; see /openapi/v3/apis/berth/v1",
            )
        })
        .method_not_allowed_fallback(async |_: Caller| {
            ApiError::new(405, "MethodNotAllowed", "the route has no such method")
        })
}

/// Keeps connectors off the operator's routes, lets no dry run do real work, and ends whatever is open when
/// its token is revoked.
async fn guard(
    caller: Caller,
    operator_only: bool,
    has_dry_run: bool,
    request: Request,
    next: Next,
) -> Result<Response> {
    if request
        .extensions()
        .get::<super::connection::PastItsShare>()
        .is_some()
    {
        let error = ApiError::new(
            429,
            "TooManyRequests",
            "this caller has too many connections open",
        );
        return Ok(([(axum::http::header::CONNECTION, "close")], error).into_response());
    }
    if operator_only {
        caller.must_be_operator("use this route")?;
    }
    if !has_dry_run
        && request
            .uri()
            .query()
            .unwrap_or_default()
            .split('&')
            .any(|it| it.starts_with("dryRun"))
    {
        return Err(ApiError::no_dry_run());
    }
    let revoked = |caller: &Caller| {
        let revoked = caller.revoked();
        async {
            revoked.await;
            ApiError::revoked()
        }
    };
    let response = tokio::select! {
        response = next.run(request) => response,
        status = revoked(&caller) => return Err(status),
    };
    if caller.token.is_none() || response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    let cut = futures_util::stream::once(revoked(&caller))
        .map(|status| Some(Err(axum::Error::new(status))));
    Ok(response.map(|body| {
        let whole = body
            .into_data_stream()
            .map(Some)
            .chain(futures_util::stream::iter([None]));
        Body::from_stream(
            futures_util::stream::select(whole, cut).scan((), |(), item| std::future::ready(item)),
        )
    }))
}
