//! JSON Schema, `explain` and the field reference, all made from the types.

use std::fmt::Write;

use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use crate::SecretSpec;
use crate::{
    API_VERSION, ConnectorSpec, ConversationSpec, ImageSpec, Kind, Metadata, Name, ProfileSpec,
    RuntimeSpec, record::Manifest, scalar, unknown,
};

fn manifest<S: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    Manifest::<Metadata, S>::json_schema(generator)
}

/// The schema of one kind of record, with nothing left to a `$ref`.
pub fn of_kind(kind: Kind) -> Value {
    let generator = &mut SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    let mut schema = match kind {
        Kind::Runtime => manifest::<RuntimeSpec>(generator),
        Kind::Profile => manifest::<ProfileSpec>(generator),
        Kind::Image => manifest::<ImageSpec>(generator),
        Kind::Secret => manifest::<SecretSpec>(generator),
        Kind::Connector => manifest::<ConnectorSpec>(generator),
        Kind::Conversation => manifest::<ConversationSpec>(generator),
    }
    .to_value();
    let fields = &mut schema["properties"];
    fields["apiVersion"]["const"] = json!(API_VERSION);
    fields["kind"]["examples"] = json!([kind]);
    fields["kind"]["pattern"] = json!(kind_pattern(kind));
    fields["status"]["readOnly"] = json!(true);
    allow_blanks(&mut fields["spec"]);
    match kind {
        Kind::Runtime => fields["metadata"]["properties"]["name"]["const"] = json!(Name::runtime()),
        Kind::Image => {
            fields["spec"]["properties"]["reference"]["not"] =
                json!({"type": "string", "pattern": "@"})
        }
        _ => {}
    }
    if fields["spec"].get("required").is_none() {
        fields["spec"]["type"] = json!(["object", "null"]);
        schema["required"] = json!(["apiVersion", "kind", "metadata"]);
    }
    schema["description"] = schema["properties"]["spec"]["description"].clone();
    schema["title"] = json!(kind);
    schema
}

fn kind_pattern(kind: Kind) -> String {
    format!("^{}$", scalar::any_case(kind.as_str()))
}

/// Lets each field that may be left out also be `""`, as the reader does.
fn allow_blanks(schema: &mut Value) {
    let required = schema
        .get("required")
        .and_then(Value::as_array)
        .cloned()
        .unwrap_or_default();
    if let Some(items) = schema.get_mut("items") {
        allow_blanks(items);
    }
    for (name, field) in schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
    {
        allow_blanks(field);
        if required.contains(&json!(name)) {
            continue;
        }
        field
            .as_object_mut()
            .map(|field| field.shift_remove("minLength"));
        if let Some(pattern) = field["pattern"].as_str() {
            field["pattern"] = json!(format!("^$|{pattern}"));
        } else if let Some(types) = field
            .get_mut("type")
            .and_then(Value::as_array_mut)
            .filter(|types| !types.contains(&json!("string")))
        {
            types.push(json!("string"));
            field["maxLength"] = json!(0);
        }
    }
}

/// A schema file: for one kind, or for any record.
pub fn document(kind: Option<Kind>) -> Value {
    let mut schema = json!({"$schema": "http://json-schema.org/draft-07/schema#"});
    let body = kind.map(of_kind).unwrap_or_else(|| {
        let is = |kind: Kind| json!({"type": "object", "required": ["kind"], "properties": {"kind": {"type": "string", "pattern": kind_pattern(kind)}}});
        json!({
            "title": "Berth record",
            "description": "A record of any kind.",
            "type": "object",
            "required": ["apiVersion", "kind", "metadata"],
            "properties": {"apiVersion": {"const": API_VERSION}, "kind": Kind::json_schema(&mut SchemaGenerator::default())},
            "allOf": Kind::ALL.iter().map(|&kind| json!({"if": is(kind), "then": of_kind(kind)})).collect::<Vec<_>>(),
        })
    });
    if let Some(fields) = schema.as_object_mut() {
        fields.extend(body.as_object().cloned().unwrap_or_default());
    }
    schema
}

/// One field of a schema, for people.
struct Field<'a> {
    name: &'a str,
    schema: &'a Value,
    required: bool,
}

fn fields(schema: &Value) -> Vec<Field<'_>> {
    let schema = schema.get("items").unwrap_or(schema);
    let is_required = |name: &str| {
        schema["required"]
            .as_array()
            .is_some_and(|names| names.contains(&json!(name)))
    };
    let all = schema["properties"].as_object().into_iter().flatten();
    all.map(|(name, schema)| Field {
        name,
        schema,
        required: is_required(name),
    })
    .collect()
}

fn spelled(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

impl Field<'_> {
    fn shape(&self) -> &'static str {
        let types = self.schema["type"].to_string();
        let shapes = [
            ("array", "list"),
            ("object", "map"),
            ("[\"boolean", "boolean"),
            ("[\"integer", "number"),
            ("string", "text"),
        ];
        shapes
            .iter()
            .find(|(word, _)| types.contains(word))
            .map_or("any", |(_, shape)| shape)
    }

    fn description(&self) -> String {
        self.schema["description"]
            .as_str()
            .unwrap_or_default()
            .replace('\n', " ")
    }

    fn default(&self) -> Option<String> {
        self.schema
            .get("default")
            .filter(|value| !value.is_null())
            .map(spelled)
    }

    fn examples(&self) -> Vec<String> {
        self.schema["examples"]
            .as_array()
            .into_iter()
            .flatten()
            .map(spelled)
            .collect()
    }
}

/// Describes `KIND` or `KIND.FIELD`, and the fields under it. The `spec` in a path may be left out.
pub fn explain(kind: Kind, path: &[&str]) -> Result<String, String> {
    let schema = of_kind(kind);
    let in_spec = path
        .first()
        .is_none_or(|first| schema["properties"].get(first).is_none());
    let mut field = Field {
        name: kind.as_str(),
        schema: &schema,
        required: true,
    };
    let mut walked = vec![];
    for step in in_spec.then_some(&"spec").into_iter().chain(path) {
        let known = fields(field.schema);
        let names: Vec<&str> = known.iter().map(|field| field.name).collect();
        field = known
            .into_iter()
            .find(|field| field.name.eq_ignore_ascii_case(step))
            .ok_or_else(|| unknown("field", step, &names))?;
        walked.push(field.name);
    }
    let mut text = format!(
        "KIND:     {kind}\nFIELD:    {} <{}>\n",
        walked.join("."),
        field.shape()
    );
    text.extend(
        field
            .default()
            .map(|default| format!("DEFAULT:  {default}\n")),
    );
    text.extend(
        Some(field.examples())
            .filter(|all| !all.is_empty())
            .map(|all| format!("EXAMPLES: {}\n", all.join(", "))),
    );
    let indented = |field: &Field, indent: &str| {
        field.schema["description"]
            .as_str()
            .unwrap_or_default()
            .lines()
            .map(|line| format!("{indent}{line}\n"))
            .collect::<String>()
    };
    text += &format!("\nDESCRIPTION:\n{}", indented(&field, "  "));
    for (index, inner) in fields(field.schema).iter().enumerate() {
        let marks = [
            inner.required.then(|| " (required)".to_owned()),
            inner.default().map(|it| format!(" (default: {it})")),
        ];
        let heading = if index == 0 { "\nFIELDS:\n" } else { "\n" };
        text += &format!(
            "{heading}  {} <{}>{}\n{}",
            inner.name,
            inner.shape(),
            marks.into_iter().flatten().collect::<String>(),
            indented(inner, "    ")
        );
    }
    Ok(text)
}

/// The field reference, in Markdown.
pub fn reference() -> String {
    fn rows(text: &mut String, prefix: &str, schema: &Value, skip: &[&str]) {
        for field in fields(schema)
            .iter()
            .filter(|field| !skip.contains(&field.name))
        {
            let default = if field.required {
                "required".into()
            } else {
                field
                    .default()
                    .map(|it| format!("`{it}`"))
                    .unwrap_or_default()
            };
            let examples: Vec<String> = field
                .examples()
                .iter()
                .map(|example| format!("`{example}`"))
                .collect();
            writeln!(
                text,
                "| `{prefix}{}` | {} | {default} | {} | {} |",
                field.name,
                field.shape(),
                field.description(),
                examples.join(", ")
            )
            .ok();
            if field.name != "defaults" {
                rows(
                    text,
                    &format!(
                        "{prefix}{}{}.",
                        field.name,
                        if field.shape() == "list" { "[]" } else { "" }
                    ),
                    field.schema,
                    &[],
                );
            }
        }
    }
    let mut text = "# Field reference\n\nGenerated from the record types by `./dev generate`. `berth explain` prints the same.\n".to_owned();
    let mut section = |title: &str, intro: &str, schema: &Value, skip: &[&str]| {
        let about = Field {
            name: title,
            schema,
            required: true,
        }
        .description();
        write!(text, "\n## {title}\n\n{about}{intro}\n\n| Field | Type | Default | Meaning | Examples |\n|---|---|---|---|---|\n").ok();
        rows(&mut text, "", schema, skip);
    };
    let profile = of_kind(Kind::Profile);
    let shared: Vec<&str> = fields(&profile["properties"]["spec"])
        .iter()
        .map(|field| field.name)
        .collect();
    section("metadata", "", &profile["properties"]["metadata"], &[]);
    for &kind in Kind::ALL {
        match kind {
            Kind::Conversation => section(
                kind.as_str(),
                " It may also set every field of a Profile.",
                &of_kind(kind)["properties"]["spec"],
                &shared,
            ),
            _ => section(kind.as_str(), "", &of_kind(kind)["properties"]["spec"], &[]),
        }
    }
    text
}
