//! Ways in to the daemon: tokens, its TLS address and the web page.

use berth_specs::Principal;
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
