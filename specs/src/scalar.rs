//! Scalars that are read from their spelling, whichever type YAML or JSON gave them.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{Deserializer, Serialize, Serializer, de};

/// Reads a string, number or boolean through `T`'s `FromStr`.
pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<T, D::Error> {
    struct Spelling<T>(PhantomData<T>);

    impl<T: FromStr<Err = String>> de::Visitor<'_> for Spelling<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a single value (quote it if it is text)")
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
        fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
            self.visit_str(&value.to_string())
        }
        fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
            self.visit_str(&value.to_string())
        }
        fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
            self.visit_str(&value.to_string())
        }
        fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
            self.visit_str(&value.to_string())
        }
    }

    deserializer.deserialize_any(Spelling(PhantomData))
}

/// Gives a type with `FromStr` its `Deserialize` and its schema, and with `Display` its `Serialize`.
macro_rules! scalar {
    ($type:ty, $schema:tt) => {
        $crate::scalar::scalar!(read $type, $schema);

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
    (read $type:ty, $schema:tt) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::scalar::deserialize(deserializer)
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Declares a string that `$check` has accepted.
macro_rules! checked_text {
    ($(#[$meta:meta])* $type:ident, $check:expr, $schema:tt) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(std::sync::Arc<str>);

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $check(text).map(|()| Self(text.into()))
            }
        }

        impl std::ops::Deref for $type {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        $crate::scalar::scalar!($type, $schema);
    };
}

/// Declares an enum that is read from its keywords in any letter case.
macro_rules! keywords {
    ($(#[$meta:meta])* $type:ident { $($(#[$doc:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $type {
            $($(#[$doc])* $variant),+
        }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|word| word.as_str().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| $crate::problem::unknown("value", text, &[$($word),+]))
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        $crate::scalar::scalar!($type, {
            "type": "string",
            "examples": [$($word),+],
            "pattern": format!("^({})$", [$($crate::scalar::any_case($word)),+].join("|")),
        });
    };
}

pub(crate) use {checked_text, keywords, scalar};

/// A regular expression for `words` in any letter case. JSON Schema patterns have no flag for it.
pub(crate) fn any_case(words: &str) -> String {
    let letter = |c: char| match c.is_ascii_alphabetic() {
        true => format!("[{}{}]", c.to_ascii_uppercase(), c.to_ascii_lowercase()),
        false => c.to_string(),
    };
    words.chars().map(letter).collect()
}

checked_text!(
    /// Any text, kept exactly as it was typed.
    Text,
    |text: &str| if text.contains('\0') { Err("text cannot hold a NUL character".to_owned()) } else { Ok(()) },
    { "type": ["string", "number", "boolean"], "pattern": "^[^\\u0000]*$" }
);

/// `true` or `false`, also spelled `yes` or `no`, `on` or `off`, `1` or `0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flag(pub bool);

impl FromStr for Flag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(Self(true)),
            "false" | "no" | "off" | "0" => Ok(Self(false)),
            _ => Err(format!("`{text}` is neither `true` nor `false`")),
        }
    }
}

impl Serialize for Flag {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bool(self.0)
    }
}

scalar!(read Flag, {
    "type": ["boolean", "string", "integer"],
    "minimum": 0,
    "maximum": 1,
    "pattern": format!("^({})$", any_case("true|false|yes|no|on|off|0|1")),
});
