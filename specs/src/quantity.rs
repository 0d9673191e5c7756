//! Amounts of memory, processor time and processes.

use std::{borrow::Cow, fmt, marker::PhantomData, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::scalar::{self, any_case, scalar};

const MIB: u64 = 1 << 20;
const UNITS: [(&str, u64); 4] = [("t", 1 << 40), ("g", 1 << 30), ("m", MIB), ("k", 1 << 10)];
const NUMBER: &str = r"([0-9]+\.?[0-9]*|\.[0-9]+)";
/// Looks ahead to refuse zero in any unit.
const NOT_ZERO: &str = "^(?![ 0.]*[A-Za-z ]*$)";

/// Splits `1.5 GB` into 1.5 and `gb`.
fn number_and_unit(text: &str) -> Result<(f64, String), String> {
    let text = text.trim();
    if text.contains(',') {
        return Err(format!(
            "`{text}` holds a comma; if it marks decimals, write `{}`",
            text.replace(',', ".")
        ));
    }
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let number = number
        .parse()
        .map_err(|_| format!("`{text}` does not start with a positive number"))?;
    Ok((number, unit.trim().to_ascii_lowercase()))
}

/// A number of bytes. Units are powers of 1024 however they are spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = number_and_unit(text)?;
        if unit.is_empty() && number > 0.0 && number < Memory::LEAST as f64 {
            let likely = if number < 64.0 { "g" } else { "m" };
            return Err(format!(
                "`{text}` has no unit, so it counts bytes; did you mean `{number}{likely}`?"
            ));
        }
        let prefix = unit.strip_suffix('b').unwrap_or(&unit);
        let named = UNITS
            .iter()
            .find(|(name, _)| prefix.strip_suffix('i').unwrap_or(prefix) == *name);
        let bytes = match named {
            Some((_, scale)) => number * *scale as f64,
            None if prefix.is_empty() => number,
            None => {
                return Err(format!(
                    "`{text}` has an unknown unit: write a size such as `512m` or `2g`"
                ));
            }
        };
        if bytes > (1u64 << 53) as f64 {
            return Err(format!("`{text}` is more than any machine has"));
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match UNITS
            .iter()
            .find(|(_, scale)| self.0 > 0 && self.0.is_multiple_of(*scale))
        {
            Some((unit, scale)) => write!(f, "{}{unit}", self.0 / scale),
            None => write!(f, "{}b", self.0),
        }
    }
}

fn size_pattern() -> String {
    format!(r" *({NUMBER} *([KMGTkmgt][Ii]?[Bb]?|[Bb])|0|[1-9][0-9]{{6,}}) *$")
}

scalar!(Size, {
    "type": ["string", "integer"],
    "pattern": format!("^{}", size_pattern()),
    "minimum": 0,
    "not": { "type": "integer", "minimum": 1, "exclusiveMaximum": Memory::LEAST },
});

/// A memory limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Memory(pub Size);

impl Memory {
    /// The least that Docker accepts.
    const LEAST: u64 = 6 * MIB;
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Size(..Self::LEAST) => Err(format!(
                "`{text}` is below 6m, the least that a container starts with"
            )),
            size => Ok(Self(size)),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

scalar!(Memory, {
    "type": ["string", "integer"],
    "pattern": format!("{NOT_ZERO}{}", size_pattern()),
    "minimum": Memory::LEAST,
});

/// Processor time, in thousandths of a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus(pub u32);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = number_and_unit(text)?;
        let millis = match unit.as_str() {
            "" => number * 1000.0,
            "m" => number,
            _ => {
                return Err(format!(
                    "`{text}` is not a number of CPUs, such as `1.5` or `500m`"
                ));
            }
        };
        match millis.round() {
            millis @ 10.0..=4_096_000.0 => Ok(Self(millis as u32)),
            _ => Err(format!("`{text}` is not between 0.01 and 4096 CPUs")),
        }
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", f64::from(self.0) / 1000.0)
    }
}

scalar!(Cpus, {
    "type": ["string", "number"],
    "pattern": format!("{NOT_ZERO} *{NUMBER} *[Mm]? *$"),
    "minimum": 0.01,
    "maximum": 4096,
});

/// A whole number, at least `LEAST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Count<const LEAST: u32>(pub u32);

/// A number of processes and threads. Starting a container takes a few.
pub type Pids = Count<16>;

impl<const LEAST: u32> Count<LEAST> {
    /// The most process ids that Linux has.
    const MOST: u32 = 4_194_304;
}

impl<const LEAST: u32> FromStr for Count<LEAST> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text
            .trim()
            .parse()
            .ok()
            .filter(|count| (LEAST..=Self::MOST).contains(count));
        count.map(Self).ok_or_else(|| {
            format!(
                "`{text}` is not a whole number from {LEAST} to {}",
                Self::MOST
            )
        })
    }
}

impl<const LEAST: u32> fmt::Display for Count<LEAST> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de, const LEAST: u32> Deserialize<'de> for Count<LEAST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar::deserialize(deserializer)
    }
}

impl<const LEAST: u32> JsonSchema for Count<LEAST> {
    fn inline_schema() -> bool {
        true
    }
    fn schema_name() -> Cow<'static, str> {
        format!("Count{LEAST}").into()
    }
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let too_few: Vec<String> = (0..LEAST).map(|count| count.to_string()).collect();
        json_schema!({
            "type": ["integer", "string"],
            "pattern": format!("^(?! *0*({}) *$) *[0-9]+ *$", too_few.join("|")),
            "minimum": LEAST,
            "maximum": Self::MOST,
        })
    }
}

/// The keyword that lifts a limit.
pub trait Lifted {
    const WORD: &str;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unlimited {}

impl Lifted for Unlimited {
    const WORD: &str = "unlimited";
}

/// An amount, or the keyword that lifts one set by an earlier layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit<T, W = Unlimited>(pub Option<T>, PhantomData<W>);

impl<T, W> From<Option<T>> for Limit<T, W> {
    fn from(amount: Option<T>) -> Self {
        Self(amount, PhantomData)
    }
}

impl<T: FromStr<Err = String>, W: Lifted> FromStr for Limit<T, W> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case(W::WORD) {
            return Ok(None.into());
        }
        let means_none = text.starts_with(|c: char| !c.is_ascii_digit()) || text == "0";
        text.parse()
            .map(|amount| Some(amount).into())
            .map_err(|error| match means_none {
                true => format!("{error} (for no limit, write `{}`)", W::WORD),
                false => error,
            })
    }
}

impl<T: Serialize, W: Lifted> Serialize for Limit<T, W> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(amount) => amount.serialize(serializer),
            None => serializer.serialize_str(W::WORD),
        }
    }
}

impl<'de, T: FromStr<Err = String>, W: Lifted> Deserialize<'de> for Limit<T, W> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar::deserialize(deserializer)
    }
}

impl<T: JsonSchema, W: Lifted> JsonSchema for Limit<T, W> {
    fn inline_schema() -> bool {
        true
    }
    fn schema_name() -> Cow<'static, str> {
        format!("{}Limit", T::schema_name()).into()
    }
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = T::json_schema(generator);
        let amount = schema
            .get("pattern")
            .and_then(|pattern| pattern.as_str())
            .unwrap_or_default();
        let pattern = format!("{amount}|^{}$", any_case(W::WORD));
        schema.insert("pattern".into(), pattern.into());
        schema
    }
}

/// A size for people, such as `1.50 GiB`.
pub fn human_size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}
