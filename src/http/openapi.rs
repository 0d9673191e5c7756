//! The OpenAPI 3 document, made from the routes and their types.

use berth_client::api::Status;
use berth_specs::{
    ConversationStatus, EventRecord, ImageStatus, Kind, LeaseRecord, Name, Run, RuntimeStatus,
    Thread, schema,
};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::route::{Content, Route};
use crate::state::Resource;

pub fn document(routes: &[Route]) -> Value {
    let generator = &mut SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    let mut paths = json!({});
    for route in routes {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route, generator);
    }
    let mut schemas: Map<String, Value> = Resource::all()
        .map(|it| (it.kind().to_owned(), resource(it, generator)))
        .collect();
    schemas.insert("Status".into(), Status::json_schema(generator).to_value());
    let mut document = json!({
        "openapi": "3.0.3",
        "info": {"title": "Berth", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    });
    to_openapi(&mut document);
    document
}

fn group_version_kind(resource: Resource) -> Value {
    json!({"group": "berth", "version": "v1", "kind": resource.kind()})
}

fn resource(resource: Resource, generator: &mut SchemaGenerator) -> Value {
    let mut schema = match resource {
        Resource::Records(kind) => schema::of_kind(kind),
        Resource::Runs => Run::json_schema(generator).to_value(),
        Resource::Leases => LeaseRecord::json_schema(generator).to_value(),
        Resource::Threads => Thread::json_schema(generator).to_value(),
        Resource::Events => EventRecord::json_schema(generator).to_value(),
    };
    let fields = &mut schema["properties"];
    match resource {
        Resource::Records(Kind::Conversation) => {
            fields["status"] = ConversationStatus::json_schema(generator).to_value()
        }
        Resource::Records(Kind::Runtime) => {
            fields["status"] = RuntimeStatus::json_schema(generator).to_value()
        }
        Resource::Records(Kind::Image) => {
            fields["status"] = ImageStatus::json_schema(generator).to_value()
        }
        _ => {}
    }
    if matches!(resource, Resource::Records(_)) {
        fields["status"]["readOnly"] = json!(true);
    } else {
        (fields["apiVersion"], fields["kind"]) =
            (json!({"type": "string"}), json!({"type": "string"}));
    }
    schema["x-kubernetes-group-version-kind"] = json!([group_version_kind(resource)]);
    schema
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn content(content: Content, generator: &mut SchemaGenerator) -> Option<Value> {
    let as_json = |schema: Value| json!({"application/json": {"schema": schema}});
    Some(match content {
        Content::Nothing | Content::WebSocket => return None,
        Content::Json(schema) => as_json(
            Some(schema(generator).to_value())
                .filter(Value::is_object)
                .unwrap_or(json!({"type": "object"})),
        ),
        Content::One(resource) => as_json(reference(resource.kind())),
        Content::List(resource) => as_json(json!({"type": "object", "properties": {
            "metadata": {"type": "object", "properties": {"resourceVersion": {"type": "string"}, "continue": {"type": "string"}}},
            "items": {"type": "array", "items": reference(resource.kind())},
        }})),
        Content::Patch => json!({
            "application/merge-patch+json": {"schema": {"type": "object"}},
            "application/json-patch+json": {"schema": {"type": "array", "items": {"type": "object"}}},
        }),
        Content::Text => json!({"text/plain": {"schema": {"type": "string"}}}),
        Content::Bytes => {
            json!({"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}})
        }
    })
}

fn operation(route: &Route, generator: &mut SchemaGenerator) -> Value {
    let names = route
        .path
        .split('/')
        .filter_map(|step| step.strip_prefix('{')?.strip_suffix('}'));
    let in_path = names.map(
        |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}),
    );
    let query = route
        .query
        .map(|schema| schema(generator).to_value())
        .unwrap_or_default();
    let parameter = |(name, schema): (&String, &Value)| {
        let required = query["required"]
            .as_array()
            .is_some_and(|names| names.contains(&json!(name)));
        json!({"name": name, "in": "query", "required": required, "description": schema["description"].as_str().unwrap_or_default(), "schema": schema})
    };
    let parameters: Vec<Value> = in_path
        .chain(
            query["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .map(parameter),
        )
        .collect();
    let words = route
        .path
        .trim_start_matches(berth_client::api::ROOT)
        .replace("{name}", "one");
    let mut operation = json!({
        "operationId": Name::slug(&format!("{} {words}", route.method), 100),
        "summary": route.summary,
        "x-berth-operator-only": route.operator_only,
        "parameters": parameters,
        "responses": {"default": {"description": "A failure", "content": {"application/json": {"schema": reference("Status")}}}},
    });
    match content(route.gives, generator) {
        Some(content) => {
            let codes = if route.method == "POST" {
                &["200", "201"][..]
            } else {
                &["200"]
            };
            for code in codes.iter() {
                operation["responses"][code] =
                    json!({"description": "Success", "content": content});
            }
        }
        None => {
            operation["responses"]["101"] =
                json!({"description": "A WebSocket, as docs/api.md describes it"})
        }
    }
    if let Some(content) = content(route.takes, generator) {
        operation["requestBody"] = json!({"content": content});
    }
    if let Content::One(resource) | Content::List(resource) = route.gives
        && route
            .path
            .trim_end_matches("/{name}")
            .ends_with(&format!("v1/{}", resource.plural()))
    {
        operation["x-kubernetes-group-version-kind"] = group_version_kind(resource);
    }
    operation
}

/// Rewrites what JSON Schema has and OpenAPI 3.0, which Kubernetes clients read, lacks.
fn to_openapi(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                to_openapi(item);
            }
        }
        Value::Object(schema) => {
            if let Some(Value::Array(mut types)) = schema.get("type").cloned() {
                let nullable = types.extract_if(.., |it| it == "null").count() > 0;
                let each: Vec<Value> = types
                    .iter()
                    .map(|it| json!({"type": it, "nullable": nullable}))
                    .collect();
                schema.shift_remove("type");
                match &types[..] {
                    // A blank list or map may also be spelled "", which a client has no use for.
                    [first, rest @ ..]
                        if rest.is_empty()
                            || schema
                                .shift_remove("maxLength")
                                .is_some_and(|most| most == 0) =>
                    {
                        schema.extend([
                            ("type".to_owned(), first.clone()),
                            ("nullable".to_owned(), json!(nullable)),
                        ]);
                    }
                    _ => drop(schema.insert("anyOf".into(), each.into())),
                }
            }
            if let Some(only) = schema.shift_remove("const") {
                schema.insert("enum".into(), json!([only]));
            }
            for (exclusive, bound) in [
                ("exclusiveMinimum", "minimum"),
                ("exclusiveMaximum", "maximum"),
            ] {
                if let Some(limit) = schema.get_mut(exclusive).filter(|limit| limit.is_number()) {
                    let limit = std::mem::replace(limit, json!(true));
                    schema.insert(bound.into(), limit);
                }
            }
            if let Some(Value::Object(patterns)) = schema.shift_remove("patternProperties") {
                schema.extend(
                    patterns
                        .into_iter()
                        .map(|(_, values)| ("additionalProperties".to_owned(), values)),
                );
            }
            if let Some(members) = schema.shift_remove("prefixItems") {
                schema.insert("items".into(), json!({"anyOf": members}));
            }
            if schema.get("items").is_some_and(|items| !items.is_object()) {
                schema.insert("items".into(), json!({}));
            }
            schema.retain(|keyword, value| {
                !(matches!(keyword.as_str(), "examples" | "propertyNames")
                    || (keyword == "default" && !value.is_object()))
            });
            for value in schema.values_mut() {
                to_openapi(value);
            }
        }
        _ => {}
    }
}
