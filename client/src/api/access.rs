//! Ways in to the daemon: tokens, its TLS address and the web page.

use berth_specs::Principal;
use berth_specs::{Name, Span, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// `operator` or `connector:NAME`.
    pub principal: Principal,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Token {
    /// Shown this once. Berth keeps only its hash.
    pub token: String,
    pub name: Name,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewToken {
    /// `operator` or `connector:NAME`.
    pub principal: Principal,
    /// What to list and revoke it by. By default Berth makes one up.
    pub name: Option<Name>,
    /// By default it does not expire.
    pub expires_in: Option<Span>,
}

/// A token, less the token itself.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenInfo {
    pub name: Name,
    pub principal: Principal,
    /// Null for one that version 0.1 made.
    pub created_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Revoked {
    pub revoked: usize,
}

/// How to reach the daemon over TLS.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Address {
    pub url: String,
    /// The certificate to trust, in PEM.
    pub certificate: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PageRequest {
    /// On loopback. By default, a free one.
    pub port: u16,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Link {
    pub url: String,
}
