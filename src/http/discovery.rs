//! What Kubernetes clients ask first: which groups, versions and resources there are.

use axum::Json;
use berth_specs::API_VERSION;
use serde_json::{Value, json};

use crate::state::Resource;

pub async fn version() -> Json<Value> {
    let (major, minor) = (
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
    );
    Json(
        json!({"major": major, "minor": minor, "gitVersion": concat!("v", env!("CARGO_PKG_VERSION")), "platform": "linux"}),
    )
}

/// Berth has nothing in Kubernetes' core group.
pub async fn core() -> Json<Value> {
    Json(json!({"kind": "APIVersions", "versions": [], "serverAddressByClientCIDRs": []}))
}

pub async fn core_resources() -> Json<Value> {
    Json(json!({"kind": "APIResourceList", "groupVersion": "v1", "resources": []}))
}

pub async fn groups() -> Json<Value> {
    Json(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": [group().await.0]}))
}

pub async fn group() -> Json<Value> {
    let version = json!({"groupVersion": API_VERSION, "version": "v1"});
    Json(
        json!({"apiVersion": "v1", "kind": "APIGroup", "name": "berth", "versions": [version], "preferredVersion": version}),
    )
}

pub async fn resources() -> Json<Value> {
    let describe = |resource: Resource| {
        let writes: &[&str] = match resource {
            Resource::Records(_) => &["create", "update", "patch", "delete"],
            Resource::Leases => &["create", "delete"],
            Resource::Runs => &["delete"],
            _ => &[],
        };
        json!({
            "name": resource.plural(),
            "singularName": resource.singular(),
            "kind": resource.kind(),
            "namespaced": false,
            "shortNames": resource.short_names(),
            "verbs": ([&["get", "list", "watch"], writes].concat()),
        })
    };
    let resources: Vec<Value> = Resource::all().map(describe).collect();
    Json(
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API_VERSION, "resources": resources}),
    )
}

pub async fn documents() -> Json<Value> {
    Json(json!({"paths": {"apis/berth/v1": {"serverRelativeURL": "/openapi/v3/apis/berth/v1"}}}))
}
