//! What a conversation may reach.

use std::{fmt, net::SocketAddr, str::FromStr};

use crate::scalar::{checked_text, keywords, scalar};

keywords!(
    /// How a container reaches the network.
    NetworkMode { Proxy = "Proxy", None = "None", Bridge = "Bridge" }
);

checked_text!(
    /// A host name, or `*.` and a domain for every name under it.
    HostPattern,
    |text: &str| {
        let label = |label: &str| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        match text.strip_prefix("*.").unwrap_or(text).split('.').all(label) {
            true => Ok(()),
            false => Err(format!("`{text}` is not a host name: write `example.com` or `\"*.example.com\"`, with no scheme, port or path")),
        }
    },
    { "type": "string", "pattern": r"^(\*\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$" }
);

/// One exact `ADDRESS:PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint(pub SocketAddr);

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.parse().map(Self);
        address.map_err(|_| {
            format!("`{text}` is not ADDRESS:PORT, such as `127.0.0.1:5432` or `\"[::1]:5432\"`")
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

scalar!(Endpoint, { "type": "string", "pattern": r"^([0-9]{1,3}(\.[0-9]{1,3}){3}|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}$" });
