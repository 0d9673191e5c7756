//! The values of Secrets, and what the proxy has refused.

use berth_specs::{Name, Sender, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewValue {
    /// No route ever gives it back.
    pub value: String,
    /// The person whose own value this is. Left out, everyone's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Sender>,
}

/// That a value is stored.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredValue {
    pub secret: Name,
    pub sender: Option<Sender>,
    pub set_at: Timestamp,
}

/// A connection or a request that the proxy has refused.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Refused {
    pub conversation: Name,
    /// As `HOST:PORT`.
    pub target: String,
    pub reason: String,
    /// What to add under `network` in the spec to allow it, if anything would.
    pub remedy: Option<String>,
    pub count: u64,
    pub last: Timestamp,
}
