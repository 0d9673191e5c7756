//! `berth schema`, `berth explain` and `berth completions`

use anyhow::{Result, anyhow};
use berth_specs::{Kind, schema, unknown};
use clap::{Args, CommandFactory};

use super::output;
use crate::state::Resource;

fn kind(text: &str) -> Result<Kind, String> {
    match text.parse() {
        Ok(Resource::Records(kind)) => Ok(kind),
        _ => Err(unknown(
            "kind",
            text,
            &Kind::ALL
                .iter()
                .map(|kind| kind.as_str())
                .collect::<Vec<_>>(),
        )),
    }
}

#[derive(Args)]
pub struct Schema {
    /// Runtime, Profile, Conversation, Image or Connector
    #[arg(value_parser = kind)]
    kind: Option<Kind>,
}

impl Schema {
    pub fn run(self) -> Result<()> {
        output::json(&schema::document(self.kind))
    }
}

#[derive(Args)]
pub struct Explain {
    /// Such as conversation, or conversation.limits.memory
    #[arg(value_name = "KIND[.FIELD]")]
    field: String,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let path: Vec<&str> = self.field.split('.').collect();
        output::print(
            kind(path[0])
                .and_then(|kind| schema::explain(kind, &path[1..]))
                .map_err(|why| anyhow!(why))?,
        )
    }
}

#[derive(Args)]
pub struct Completions {
    /// The shell that is to read them
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run<Cli: CommandFactory>(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "berth", &mut script);
        output::print(String::from_utf8_lossy(&script))
    }
}
