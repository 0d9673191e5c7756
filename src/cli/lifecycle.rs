//! `berth wait`, `berth wake` and `berth stop`

use anyhow::{Result, anyhow, bail};
use berth_client::{
    api::{OnBehalf, Stop},
    flag, path,
};
use berth_specs::{LeasePhase, Name, Phase, RunPhase, Sender, Span};
use clap::Args;
use serde_json::Value;

use super::{
    client::local_client,
    get::{selection, watch},
    output,
};
use crate::state::Resource;

// `--as`, which several verbs take.
#[derive(Args)]
pub struct As {
    /// The person that this is for
    #[arg(long = "as", value_name = "PLATFORM:USER")]
    pub sender: Option<Sender>,
}

impl As {
    pub fn query(&self) -> (&'static str, Option<String>) {
        ("sender", self.sender.as_ref().map(ToString::to_string))
    }
}

#[derive(Args)]
pub struct Wait {
    /// conversation or run, and its name
    #[arg(value_name = "KIND NAME", required = true)]
    words: Vec<String>,
    /// A phase such as Idle, Stopped or Exited, or condition=TYPE
    #[arg(long, value_name = "PHASE")]
    r#for: String,
    /// How long to wait before failing
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    timeout: Span,
}

impl Wait {
    pub async fn run(self) -> Result<()> {
        let (client, (resource, names)) = (local_client()?, selection(&self.words)?);
        let condition = self.r#for.strip_prefix("condition=");
        let phase = self.r#for.trim_start_matches("phase=");
        match resource {
            _ if names.is_empty() => {
                bail!("name what to wait for, as in: berth wait conversation NAME --for Idle")
            }
            _ if condition.is_some() => Ok(()),
            Resource::Runs => phase.parse::<RunPhase>().map(drop),
            Resource::Leases => phase.parse::<LeasePhase>().map(drop),
            _ => phase.parse::<Phase>().map(drop),
        }
        .map_err(|why| anyhow!("--for: {why}"))?;
        let is = |value: &Value, word: &str| {
            value
                .as_str()
                .is_some_and(|value| value.eq_ignore_ascii_case(word))
        };
        let conditions =
            |status: &Value| status["conditions"].as_array().cloned().unwrap_or_default();
        let holds = |status: &Value| match condition {
            Some(condition) => conditions(status)
                .iter()
                .any(|it| is(&it["type"], condition) && is(&it["status"], "True")),
            None => is(&status["phase"], phase),
        };

        let deadline = tokio::time::Instant::now() + self.timeout.0;
        for name in names {
            let object = format!("{}/{name}", resource.singular());
            let mut last = client
                .get::<Value>(&format!("{}/{name}", resource.plural()))
                .await?["status"]
                .take();
            if !holds(&last) {
                let path = path(
                    resource.plural(),
                    &[
                        ("fieldSelector", Some(format!("metadata.name={name}"))),
                        ("watch", flag(true)),
                    ],
                );
                let reached = watch(
                    &client,
                    &path,
                    "application/json",
                    |change, mut found: Value| {
                        last = found["status"].take();
                        match change {
                            "DELETED" => bail!("{object} was deleted"),
                            _ if !holds(&last) && last.get("exitCode").is_some() => {
                                bail!(
                                    "{object} has ended as {}",
                                    last["phase"].as_str().unwrap_or_default()
                                )
                            }
                            _ => Ok(holds(&last).then_some(())),
                        }
                    },
                );
                let Ok(reached) = tokio::time::timeout_at(deadline, reached).await else {
                    let problem = conditions(&last)
                        .into_iter()
                        .find(|it| is(&it["status"], "False"));
                    let why = problem
                        .and_then(|it| Some(format!(" ({})", it["message"].as_str()?)))
                        .unwrap_or_default();
                    bail!(
                        "{object} is still {}{why} after {}",
                        last["phase"].as_str().unwrap_or("not ready"),
                        self.timeout
                    );
                };
                reached?;
            }
            output::line(format_args!("{object} is {}", condition.unwrap_or(phase)))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Wake {
    /// The conversation
    name: Name,
    #[command(flatten)]
    r#as: As,
}

impl Wake {
    pub async fn run(self) -> Result<()> {
        local_client()?
            .post::<Value>(
                &format!("conversations/{}/wake", self.name),
                &OnBehalf {
                    sender: self.r#as.sender,
                },
            )
            .await?;
        output::line(format_args!("conversation/{} is awake", self.name))
    }
}

#[derive(Args)]
pub struct StopArgs {
    /// The conversation
    name: Name,
    /// End its runs and leases first. Without this, a conversation that has work is left alone
    #[arg(long)]
    force: bool,
}

impl StopArgs {
    pub async fn run(self) -> Result<()> {
        let (client, route) = (local_client()?, format!("conversations/{}", self.name));
        client
            .post::<Value>(&format!("{route}/stop"), &Stop { force: self.force })
            .await?;
        let is_kept_up = client
            .get::<Value>(&route)
            .await
            .is_ok_and(|it| it["spec"]["state"] == "Running");
        let then = if is_kept_up {
            ", and starts again because its state is Running"
        } else {
            ""
        };
        output::line(format_args!("conversation/{} stopped{then}", self.name))
    }
}
