//! `berth secret` and `berth network`

use std::io::{self, IsTerminal, Read};

use anyhow::{Result, anyhow};
use berth_client::{
    api::{Items, NewValue, Refused, StoredValue},
    path,
};
use berth_specs::{Name, SecretSpec, Sender, printable};
use clap::{Args, Subcommand};

use serde_json::Value;

use super::{
    client::local_client,
    output::{self, columns},
};
use crate::secrets::clean_value;

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store a Secret's value, which is read from standard input
    Set(Whose),
    /// List the Secrets, and where each has its value. No command shows a value
    List,
    /// Delete a stored value. The Secret record stays
    Delete(Whose),
}

#[derive(Args)]
pub struct Whose {
    /// The name of a Secret record
    name: Name,
    /// This person's own value, in a Secret with `personal: true`
    #[arg(long = "for", value_name = "PLATFORM:USER")]
    sender: Option<Sender>,
}

impl SecretCommand {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        match self {
            Self::Set(Whose { name, sender }) => {
                let value = NewValue {
                    value: read_value(&name)?,
                    sender,
                };
                client
                    .put::<Value>(&format!("secrets/{name}/value"), &value)
                    .await?;
                output::line(format_args!("secret/{name} is set"))
            }
            Self::Delete(Whose { name, sender }) => {
                let query = [("sender", sender.map(|it| it.to_string()))];
                let route = path(format_args!("secrets/{name}/value"), &query);
                client.delete(&route).await?;
                output::line(format_args!("the value is deleted from secret/{name}"))
            }
            Self::List => {
                let records: Items<Value> = client.get("secrets").await?;
                let stored: Items<StoredValue> = client.get("secret-values").await?;
                output::line(table(&records.items, &stored.items)?)
            }
        }
    }
}

fn read_value(name: &Name) -> Result<String> {
    let mut bytes = Vec::new();
    if io::stdin().is_terminal() {
        bytes = rpassword::prompt_password(format!("The value of secret/{name}: "))?.into_bytes();
    } else {
        io::stdin().take(1 << 20).read_to_end(&mut bytes)?;
    }
    clean_value(&bytes).map_err(|why| anyhow!("the value {why}"))
}

fn table(records: &[Value], stored: &[StoredValue]) -> Result<String> {
    let mut rows = Vec::new();
    for record in records {
        let name = record["metadata"]["name"].as_str().unwrap_or_default();
        let spec: SecretSpec = serde_json::from_value(record["spec"].clone())?;
        let state = match (spec.file(), spec.command()) {
            (Some(file), _) => format!("from {}", printable(&file.to_string())),
            (_, Some(_)) => "from a command".into(),
            _ if stored
                .iter()
                .any(|it| *it.secret == *name && it.sender.is_none()) =>
            {
                continue;
            }
            _ => "not set".into(),
        };
        rows.push(vec![name.to_owned(), "everyone".into(), state]);
    }
    for it in stored {
        let whose = it.sender.as_deref().unwrap_or("everyone");
        rows.push(vec![
            it.secret.to_string(),
            whose.into(),
            format!("set at {}", it.set_at),
        ]);
    }
    rows.sort();
    rows.insert(0, ["SECRET", "FOR", "VALUE"].map(String::from).into());
    Ok(columns(rows))
}

#[derive(Subcommand)]
pub enum NetworkCommand {
    /// List what the proxy has refused in the last day, with the line under `network:` that would allow it
    Refused {
        /// Only this conversation
        name: Option<Name>,
        #[command(flatten)]
        form: output::Form,
    },
}

impl NetworkCommand {
    pub async fn run(self) -> Result<()> {
        let Self::Refused { name, form } = self;
        let route = path(
            "network/refused",
            &[("conversation", name.map(|it| it.to_string()))],
        );
        let refused: Items<Refused> = local_client()?.get(&route).await?;
        form.print(&refused, || {
            let mut rows = vec![
                [
                    "HOST",
                    "CONVERSATION",
                    "TIMES",
                    "LAST",
                    "TO ALLOW IT, OR WHY",
                ]
                .map(String::from)
                .into(),
            ];
            for it in &refused.items {
                let advice = printable(it.remedy.as_ref().unwrap_or(&it.reason)).into_owned();
                rows.push(vec![
                    it.target.clone(),
                    it.conversation.to_string(),
                    it.count.to_string(),
                    it.last.to_string(),
                    advice,
                ]);
            }
            columns(rows)
        })
    }
}
