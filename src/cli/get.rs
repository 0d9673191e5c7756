//! `berth get` and `berth events`

use anyhow::{Result, anyhow, bail};
use berth_client::{
    ApiClient,
    api::{AS_TABLE, Items, Status, Table},
    flag, path,
};
use berth_specs::Sender;
use berth_specs::{Condition, Key, Kind, Metadata, Name, RuntimeStatus, Truth, printable};
use clap::Args;
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned, ser::Error};
use serde_json::{Value, value::RawValue};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use super::{
    client::local_client,
    output::{self, Format},
};
use crate::state::Resource;

/// Reads `KIND NAME...` or `KIND/NAME...`.
pub fn selection(words: &[String]) -> Result<(Resource, Vec<Name>)> {
    let first = words.first().map_or("", String::as_str);
    let kind = first.split('/').next().unwrap_or_default();
    let named = if kind == first {
        words.get(1..).unwrap_or_default()
    } else {
        words
    };
    let names = named.iter().map(|word| {
        word.strip_prefix(&format!("{kind}/"))
            .unwrap_or(word)
            .parse()
    });
    Ok((
        kind.parse().map_err(anyhow::Error::msg)?,
        names
            .collect::<Result<_, String>>()
            .map_err(anyhow::Error::msg)?,
    ))
}

#[derive(Deserialize)]
struct Change {
    r#type: String,
    object: Box<RawValue>,
}

/// Follows a watch, and calls `each` with the kind of change and the object until it returns something.
pub async fn watch<T: DeserializeOwned, R>(
    client: &ApiClient,
    path: &str,
    accept: &str,
    mut each: impl FnMut(&str, T) -> Result<Option<R>>,
) -> Result<R> {
    let mut lines = client.stream(path, accept).await?.lines();
    while let Some(line) = lines.next_line().await? {
        let Change { r#type, object } = serde_json::from_str(&line)?;
        if r#type == "ERROR" {
            return Err(serde_json::from_str::<Status>(object.get())?.into());
        }
        if let Some(result) = each(&r#type, serde_json::from_str(object.get())?)? {
            return Ok(result);
        }
    }
    bail!("the daemon ended the watch")
}

#[derive(Args)]
pub struct Get {
    /// conversations, profiles, runtimes, images, secrets, connectors, runs, leases, threads or events; then names, if any
    #[arg(value_name = "KIND [NAME]", required = true)]
    words: Vec<String>,
    /// Only those with these labels, such as team=eng
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Only this person's runs
    #[arg(long, value_name = "PLATFORM:USER")]
    sender: Option<Sender>,
    #[command(flatten)]
    how: How,
}

#[derive(Args)]
struct How {
    /// Another form than the usual columns
    #[arg(short, long, value_enum)]
    output: Option<Format>,
    /// Go on printing changes
    #[arg(short, long)]
    watch: bool,
}

impl Get {
    pub async fn run(self) -> Result<()> {
        let (client, (resource, names)) = (local_client()?, selection(&self.words)?);
        for name in &names {
            let object: Value = client.get(&format!("{}/{name}", resource.plural())).await?;
            if names.len() == 1
                && !self.how.watch
                && matches!(self.how.output, Some(Format::Json | Format::Yaml))
            {
                return self.how.print_whole(&object);
            }
        }
        let names: Vec<&str> = names.iter().map(|name| &**name).collect();
        let mut fields = Vec::new();
        fields
            .extend((!names.is_empty()).then(|| format!("metadata.name in ({})", names.join(","))));
        fields.extend(self.sender.map(|sender| format!("spec.sender={sender}")));
        let fields = Some(fields.join(","));
        if matches!(resource, Resource::Records(kind) if kind != Kind::Runtime) {
            warn_of_unapplied_specs(&client).await?;
        }
        self.how
            .list(&client, resource, self.selector, fields)
            .await
    }
}

/// What is listed may not be what the watched folder says, and whoever reads it should know.
async fn warn_of_unapplied_specs(client: &ApiClient) -> Result<()> {
    let runtime: Value = client.get("runtimes/default").await?;
    let status: RuntimeStatus = serde_json::from_value(runtime["status"].clone())?;
    for Condition {
        message, remedy, ..
    } in status
        .conditions
        .iter()
        .filter(|it| it.r#type == RuntimeStatus::SPECS_APPLIED && it.status == Truth::False)
    {
        eprintln!(
            "berth: the spec folder is not applied: {}. {}",
            printable(message),
            printable(remedy.as_deref().unwrap_or_default())
        );
    }
    Ok(())
}

#[derive(Deserialize)]
struct Named {
    metadata: Metadata,
}

impl Named {
    fn line(&self, resource: Resource) -> String {
        format!("{}/{}\n", resource.singular(), self.metadata.name)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct List {
    api_version: &'static str,
    kind: &'static str,
    items: Vec<Unread>,
}

/// An object that is read only while it is printed, so that a long list is never held as one tree.
#[derive(Deserialize)]
struct Unread(Box<RawValue>);

impl Serialize for Unread {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<Value>(self.0.get())
            .map_err(S::Error::custom)?
            .serialize(to)
    }
}

impl How {
    fn print_whole(&self, value: &impl Serialize) -> Result<()> {
        match self.output {
            Some(Format::Yaml) => output::print(serde_yaml::to_string(value)?),
            _ => output::json(value),
        }
    }

    async fn list(
        &self,
        client: &ApiClient,
        resource: Resource,
        labels: Option<String>,
        fields: Option<String>,
    ) -> Result<()> {
        let path = |watch: bool, version: Option<String>| {
            let query = [
                ("labelSelector", labels.clone()),
                ("fieldSelector", fields.clone()),
                ("watch", flag(watch)),
                ("resourceVersion", version),
            ];
            path(resource.plural(), &query)
        };
        match (self.output, self.watch) {
            (None | Some(Format::Wide), _) => {
                let mut body = Vec::new();
                client
                    .stream(&path(false, None), AS_TABLE)
                    .await?
                    .read_to_end(&mut body)
                    .await?;
                let table: Table = serde_json::from_slice(&body)?;
                let (heading, rows) = self.cells(&table);
                if rows.is_empty() && !self.watch {
                    eprintln!("No {} found.", resource.plural());
                    return Ok(());
                }
                // Later rows are laid out under the widest cells so far.
                let mut widest = rows
                    .iter()
                    .fold(heading.clone(), |widest, row| wider(widest, row));
                output::line(output::columns([heading].into_iter().chain(rows)))?;
                let print = |change: &str, table: Table| {
                    for mut row in self.cells(&table).1 {
                        widest = wider(std::mem::take(&mut widest), &row);
                        row.extend((change == "DELETED").then(|| "(deleted)".to_owned()));
                        output::line(
                            output::columns([widest.clone(), row])
                                .lines()
                                .last()
                                .unwrap_or_default(),
                        )?;
                    }
                    Ok(None)
                };
                let version = table.metadata["resourceVersion"]
                    .as_str()
                    .map(str::to_owned);
                if self.watch {
                    watch(client, &path(true, version), AS_TABLE, print).await
                } else {
                    Ok(())
                }
            }
            (Some(Format::Name), true) => {
                let print =
                    |_: &str, object: Named| output::print(object.line(resource)).map(|()| None);
                watch(client, &path(true, None), "application/json", print).await
            }
            (Some(Format::Name), false) => {
                let Items::<Named> { items } = client.get(&path(false, None)).await?;
                output::print(
                    items
                        .iter()
                        .map(|object| object.line(resource))
                        .collect::<String>(),
                )
            }
            (Some(format), true) => {
                watch(
                    client,
                    &path(true, None),
                    "application/json",
                    |_, object: Value| {
                        output::print(if format == Format::Yaml { "---\n" } else { "" })?;
                        self.print_whole(&object).map(|()| None)
                    },
                )
                .await
            }
            (Some(_), false) => {
                let Items { items } = client.get(&path(false, None)).await?;
                self.print_whole(&List {
                    api_version: "v1",
                    kind: "List",
                    items,
                })
            }
        }
    }

    /// The heading and the rows, with the columns that this form shows.
    fn cells(&self, table: &Table) -> (Vec<String>, Vec<Vec<String>>) {
        let shown = |cells: &mut dyn Iterator<Item = String>| {
            let with_columns = cells.zip(&table.column_definitions);
            with_columns
                .filter(|(_, column)| column.priority == 0 || self.output == Some(Format::Wide))
                .map(|(cell, _)| cell)
                .collect()
        };
        let heading = shown(
            &mut table
                .column_definitions
                .iter()
                .map(|column| column.name.to_uppercase()),
        );
        (
            heading,
            table
                .rows
                .iter()
                .map(|row| shown(&mut row.cells.iter().cloned()))
                .collect(),
        )
    }
}

fn wider(widest: Vec<String>, row: &[String]) -> Vec<String> {
    widest
        .into_iter()
        .zip(row)
        .map(|(widest, cell)| {
            if cell.len() > widest.len() {
                cell.clone()
            } else {
                widest
            }
        })
        .collect()
}

#[derive(Args)]
pub struct Events {
    /// Only the events of this conversation, or of KIND/NAME
    #[arg(value_name = "NAME")]
    name: Option<String>,
    /// The same, as kubectl spells it
    #[arg(long, value_name = "KIND/NAME", conflicts_with = "name", hide = true)]
    r#for: Option<String>,
    #[command(flatten)]
    how: How,
}

impl Events {
    pub async fn run(self) -> Result<()> {
        let key = |name: String| {
            if name.contains('/') {
                name
            } else {
                format!("conversation/{name}")
            }
            .parse::<Key>()
            .map_err(|why| anyhow!(why))
        };
        let fields = self
            .name
            .or(self.r#for)
            .map(key)
            .transpose()?
            .map(|key| format!("object={key}"));
        self.how
            .list(&local_client()?, Resource::Events, None, fields)
            .await
    }
}
