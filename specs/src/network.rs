//! What a conversation may reach.

use std::{borrow::Cow, fmt, net::SocketAddr, str::FromStr};
use std::{
    net::{IpAddr, Ipv6Addr},
    num::NonZeroU16,
};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::kinds::spec;
use crate::{
    Lifted, Unlimited,
    scalar::{any_case, checked_text, keywords, scalar},
};

keywords!(
    /// How a container reaches the network.
    NetworkMode { Proxy = "Proxy", None = "None", Bridge = "Bridge" }
);

checked_text!(
    /// A host name, or `*.` and a domain for every name under it. With `:PORT`, only that port.
    HostPattern,
    check_host_pattern,
    { "type": "string", "pattern": r"^((\*\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*|\[[0-9A-Fa-f:.]+\])(:[1-9][0-9]{0,4})?$" }
);

fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    }
}

fn ipv6_in_brackets(host: &str) -> Option<Ipv6Addr> {
    host.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
}

fn check_host_pattern(text: &str) -> Result<(), String> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let (host, port) = split_port(text);
    let is_host = ipv6_in_brackets(host).is_some()
        || host
            .strip_prefix("*.")
            .unwrap_or(host)
            .split('.')
            .all(is_label);
    if is_host && port.is_none_or(|port| port.parse::<NonZeroU16>().is_ok()) {
        return Ok(());
    }
    Err(format!(
        "`{text}` is not a host name: write `example.com`, `\"*.example.com\"` or `example.com:5432`, with no scheme or path"
    ))
}

impl HostPattern {
    pub fn port(&self) -> Option<u16> {
        split_port(self).1?.parse().ok()
    }

    /// `host` is in lower case, with no brackets. `*.example.com` stands for every name under it, and not for itself.
    pub fn names(&self, host: &str) -> bool {
        let pattern = split_port(self).0.to_ascii_lowercase();
        match (pattern.strip_prefix('*'), host.parse::<IpAddr>()) {
            (Some(suffix), address) => address.is_err() && host.ends_with(suffix),
            (None, Ok(IpAddr::V6(address))) => ipv6_in_brackets(&pattern) == Some(address),
            (None, _) => host == pattern,
        }
    }

    /// Whether the two differ at most in their ports.
    pub fn has_host_of(&self, other: &Self) -> bool {
        split_port(self).0.eq_ignore_ascii_case(split_port(other).0)
    }

    /// Whether some name fits both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let names_its_host = |a: &Self, b: &Self| a.names(&split_port(b).0.to_ascii_lowercase());
        self.has_host_of(other) || names_its_host(self, other) || names_its_host(other, self)
    }

    pub(crate) fn is_address(&self) -> bool {
        self.starts_with('[') || split_port(self).0.parse::<IpAddr>().is_ok()
    }

    pub fn covers(&self, host: &str, port: u16) -> bool {
        self.names(host) && self.port().is_none_or(|own| own == port)
    }
}

checked_text!(
    /// An HTTP method, in any letter case.
    HttpMethod,
    |text: &str| match !text.is_empty() && text.chars().all(|c| c.is_ascii_alphabetic() || c == '-') {
        true => Ok(()),
        false => Err(format!("`{text}` is not an HTTP method, such as `GET`")),
    },
    { "type": "string", "pattern": "^[A-Za-z-]+$" }
);

checked_text!(
    /// A path, in which `*` stands for any text within one segment, and a segment `**` for any number of segments.
    PathPattern,
    |text: &str| match glob::Pattern::new(text) {
        Ok(_) if text.starts_with('/') && !text.contains('?') => Ok(()),
        _ => Err(format!("`{text}` is not a path such as `/repos/*/issues` or `/repos/acme/**`, with no query")),
    },
    { "type": "string", "pattern": "^/[^?]*$" }
);

impl PathPattern {
    pub fn matches(&self, path: &str) -> bool {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            ..glob::MatchOptions::new()
        };
        let fits = |pattern| {
            glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(path, options))
        };
        fits(self) || self.strip_suffix("/**").is_some_and(fits)
    }
}

spec! {
    /// Requests that a host may be sent.
    Rule
    required {
        /// The host, written as in `allow`.
        #[schemars(example = &"api.github.com")]
        host: HostPattern,
    }
    optional {
        /// Left out, every method.
        #[schemars(example = serde_json::json!(["GET"]))]
        methods: Vec<HttpMethod>,
        /// Left out, every path. `*` stands for any text within one segment, and `**` for any number of segments.
        #[schemars(example = serde_json::json!(["/repos/acme/**"]))]
        paths: Vec<PathPattern>,
    }
}

/// The hosts that the proxy may reach, or the keyword that lifts a list set by an earlier layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllowList {
    Only(Vec<HostPattern>),
    Unlimited,
}

impl AllowList {
    pub fn hosts(&self) -> Option<&[HostPattern]> {
        match self {
            Self::Only(hosts) => Some(hosts),
            Self::Unlimited => None,
        }
    }
}

impl Serialize for AllowList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Only(hosts) => hosts.serialize(serializer),
            Self::Unlimited => serializer.serialize_str(Unlimited::WORD),
        }
    }
}

// An untagged enum would not say which of the hosts is faulty.
impl<'de> Deserialize<'de> for AllowList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = AllowList;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "a list of hosts or `{}`", Unlimited::WORD)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<AllowList, E> {
                if text.eq_ignore_ascii_case(Unlimited::WORD) {
                    return Ok(AllowList::Unlimited);
                }
                Err(E::invalid_type(de::Unexpected::Str(text), &self))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, hosts: A) -> Result<AllowList, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(hosts)).map(AllowList::Only)
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

impl JsonSchema for AllowList {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "AllowList".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": ["array", "string"],
            "items": HostPattern::json_schema(generator),
            "pattern": format!("^{}$", any_case(Unlimited::WORD)),
        })
    }
}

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
