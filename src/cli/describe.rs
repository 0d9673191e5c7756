//! `berth describe`

use anyhow::{Result, bail};
use berth_client::{api::Items, path};
use berth_specs::human_size;
use berth_specs::{Event, Kind, Name, printable};
use clap::Args;
use serde_json::Value;

use super::{client::local_client, get::selection, output};
use crate::state::Resource;

/// How many of a record's latest events are shown.
const EVENTS: usize = 20;
/// The fields that count bytes.
const SIZES: [&str; 2] = ["Disk used", "Peak memory"];

#[derive(Args)]
pub struct Describe {
    /// A kind and a name, or KIND/NAME
    #[arg(value_name = "KIND NAME", required = true)]
    words: Vec<String>,
}

impl Describe {
    pub async fn run(self) -> Result<()> {
        let (client, (resource, mut names)) = (local_client()?, selection(&self.words)?);
        if names.is_empty() && resource == Resource::Records(Kind::Runtime) {
            names.push(Name::runtime());
        } else if names.is_empty() {
            bail!(
                "name what to describe, as in: berth describe {} NAME",
                resource.singular()
            );
        }
        for name in names {
            let object: Value = client.get(&format!("{}/{name}", resource.plural())).await?;
            let about = [(
                "fieldSelector",
                Some(format!("object={}/{name}", resource.singular())),
            )];
            let Items::<Event> { items: events } = client.get(&path("events", &about)).await?;
            output::print(describe(
                &object,
                &events[events.len().saturating_sub(EVENTS)..],
            ))?;
        }
        Ok(())
    }
}

fn describe(object: &Value, events: &[Event]) -> String {
    let mut rows = Vec::new();
    let hidden = ["resourceVersion", "uid", "apiVersion", "kind", "metadata"];
    for (name, value) in [&object["metadata"], object]
        .into_iter()
        .filter_map(Value::as_object)
        .flatten()
    {
        if !hidden.contains(&name.as_str()) {
            add(
                &mut rows,
                0,
                &title(name),
                value,
                !matches!(name.as_str(), "labels" | "annotations"),
            );
        }
    }
    let event = |event: &Event| {
        vec![
            format!("  {}", event.time),
            event.r#type.to_string(),
            event.reason.clone(),
            printable(&event.message).into_owned(),
        ]
    };
    let events = if events.is_empty() {
        String::new()
    } else {
        format!("Events:\n{}\n", output::columns(events.iter().map(event)))
    };
    format!("{}\n{events}", output::columns(rows))
}

/// `idleTimeout` as `Idle timeout`.
fn title(field: &str) -> String {
    let letter = |(index, c): (usize, char)| match index {
        0 => c.to_ascii_uppercase().to_string(),
        _ if c.is_ascii_uppercase() => format!(" {}", c.to_ascii_lowercase()),
        _ => c.to_string(),
    };
    field.chars().enumerate().map(letter).collect()
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text).into_owned(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// Adds the rows for one value. `titled` says whether its keys are Berth's fields and not a user's names.
fn add(rows: &mut Vec<Vec<String>>, depth: usize, name: &str, value: &Value, titled: bool) {
    let label = format!("{}{}:", "  ".repeat(depth), printable(name));
    match value {
        Value::Array(items) if items.is_empty() => rows.push(vec![label, "(none)".into()]),
        Value::Object(fields)
            if titled && fields.contains_key("reason") && fields.contains_key("type") =>
        {
            let [kind, status, reason, message] =
                ["type", "status", "reason", "message"].map(|field| text(&value[field]));
            rows.push(vec![
                format!("{}{kind}:", "  ".repeat(depth)),
                format!("{status} ({reason}) {message}"),
            ]);
            rows.extend(
                fields
                    .get("remedy")
                    .map(|remedy| vec![String::new(), text(remedy)]),
            );
        }
        Value::Object(fields) => {
            rows.push(vec![label]);
            for (name, value) in fields {
                add(
                    rows,
                    depth + 1,
                    &if titled { title(name) } else { name.clone() },
                    value,
                    !matches!(name.as_str(), "env" | "args"),
                );
            }
        }
        Value::Array(items) if items.iter().all(Value::is_object) => {
            rows.push(vec![label]);
            for (item, number) in items.iter().zip(1..) {
                add(rows, depth + 1, &number.to_string(), item, true);
            }
        }
        Value::Number(bytes) if SIZES.contains(&name) => {
            rows.push(vec![label, human_size(bytes.as_u64().unwrap_or(0))])
        }
        other => rows.push(vec![label, text(other)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_names_are_not_taken_for_a_condition() {
        let pairs = serde_json::json!({"type": "bug", "reason": "slow"});
        let shown = describe(
            &serde_json::json!({"metadata": {"labels": pairs}, "spec": {"env": pairs}}),
            &[],
        );
        assert_eq!(shown.matches("reason:").count(), 2, "{shown}");
    }
}
