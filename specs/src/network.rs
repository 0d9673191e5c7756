//! What a conversation may reach.

use std::{borrow::Cow, fmt, net::SocketAddr, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{
    Lifted, Unlimited,
    scalar::{any_case, checked_text, keywords, scalar},
};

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
