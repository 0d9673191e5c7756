//! Writing and listing records.

use berth_specs::{Diff, Verb, at_most};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Many records to write at once, all or none.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Apply<R> {
    #[serde(
        deserialize_with = "at_most::<100_000, _, _>",
        bound(deserialize = "R: Deserialize<'de>")
    )]
    #[schemars(with = "Vec<R>")]
    pub items: Vec<R>,
    /// Records to delete, as `conversation/NAME`.
    #[serde(default)]
    pub delete: Vec<String>,
    /// Also deletes every record that this manager applied before and that is not among the items.
    #[serde(default)]
    pub prune: bool,
    /// Takes records over from other managers, and writes items whose `resourceVersion` is stale.
    #[serde(default)]
    pub force: bool,
    /// Changes nothing, and answers with the diff.
    #[serde(default)]
    pub dry_run: bool,
    /// In a dry run, takes the items for the watched folder's if it manages any of them.
    #[serde(default)]
    pub as_folder: bool,
}

/// What an apply did, or would do.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    /// Each record that changed, as `conversation/NAME`, and how.
    pub changed: Vec<(String, Verb)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<Diff>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Items<T> {
    pub items: Vec<T>,
}

/// A list laid out in columns, as `kubectl get` asks for one.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Table {
    pub api_version: String,
    pub kind: String,
    pub metadata: Value,
    pub column_definitions: Vec<Column>,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub r#type: String,
    pub format: String,
    pub description: String,
    /// Above 0, it shows only in the wide form.
    pub priority: u8,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub cells: Vec<String>,
    pub object: Box<serde_json::value::RawValue>,
}

/// The media type that asks for a [`Table`].
pub const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
