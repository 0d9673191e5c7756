//! One route: its handler, who may call it, and what the OpenAPI document says of it.

use std::sync::Arc;

use axum::{
    Extension,
    handler::Handler,
    http::Method,
    routing::{MethodFilter, MethodRouter, on},
};
use berth_client::api::ROOT;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::Api;
use crate::state::Resource;

pub type SchemaOf = fn(&mut SchemaGenerator) -> Schema;

/// What a request or an answer holds.
#[derive(Clone, Copy)]
pub enum Content {
    Nothing,
    Json(SchemaOf),
    One(Resource),
    List(Resource),
    Patch,
    Text,
    Bytes,
    WebSocket,
}

pub fn json<T: JsonSchema>() -> Content {
    Content::Json(SchemaGenerator::subschema_for::<T>)
}

pub struct Route {
    pub method: Method,
    pub path: String,
    pub summary: String,
    pub operator_only: bool,
    /// Whether it heeds `?dryRun`. Any other route refuses that.
    pub has_dry_run: bool,
    pub query: Option<SchemaOf>,
    pub takes: Content,
    pub gives: Content,
    pub handler: MethodRouter<Arc<Api>>,
}

/// A route that connectors may call too, within their scope. A relative path lies under [`ROOT`].
pub fn route<T: 'static>(
    method: Method,
    path: &str,
    summary: &str,
    handler: impl Handler<T, Arc<Api>>,
) -> Route {
    Route {
        handler: on(
            MethodFilter::try_from(method.clone()).unwrap_or(MethodFilter::GET),
            handler,
        ),
        path: if path.starts_with('/') {
            path.into()
        } else {
            format!("{ROOT}/{path}")
        },
        summary: summary.into(),
        operator_only: false,
        has_dry_run: false,
        query: None,
        takes: Content::Nothing,
        gives: json::<Value>(),
        method,
    }
}

impl Route {
    pub fn operator_only(self, operator_only: bool) -> Self {
        Self {
            operator_only,
            ..self
        }
    }

    pub fn query<T: JsonSchema>(self) -> Self {
        Self {
            query: Some(T::json_schema),
            ..self
        }
    }

    pub fn takes(self, takes: Content) -> Self {
        Self { takes, ..self }
    }

    pub fn gives(self, gives: Content) -> Self {
        Self { gives, ..self }
    }

    pub fn with(self, value: impl Clone + Send + Sync + 'static) -> Self {
        Self {
            handler: self.handler.layer(Extension(value)),
            ..self
        }
    }
}
