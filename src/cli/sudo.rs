//! `berth sudo`

use anyhow::Result;
use berth_client::{
    ApiClient,
    api::{Items, Sudo},
    path,
};
use berth_specs::{Audited, Name, PlatformId, Sender, SessionId, Sessions, Thread, printable};
use clap::{Args, Subcommand};

use super::{client::local_client, lifecycle::As, output};

#[derive(Subcommand)]
pub enum SudoCommand {
    /// Run a Slack thread's turns on the host, as the daemon account
    On(Switch),
    /// Run them in the container again
    Off(Switch),
    /// Say where a thread's turns run
    Status {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        _sender: As,
    },
    /// Print the audit log: every switch, refusal and host run
    Log {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub struct Which {
    /// The conversation
    name: Name,
    /// The platform's id for the thread
    #[arg(long)]
    thread: PlatformId,
}

#[derive(Args)]
pub struct Switch {
    #[command(flatten)]
    which: Which,
    /// The admin who asks
    #[arg(long = "as", value_name = "PLATFORM:USER")]
    sender: Sender,
    /// The thread's Claude Code session, to carry across [default: the last one given]
    #[arg(long, value_name = "SESSION")]
    claude: Option<SessionId>,
    /// The thread's Codex session, to carry across [default: the last one given]
    #[arg(long, value_name = "SESSION")]
    codex: Option<SessionId>,
}

impl SudoCommand {
    pub async fn run(self) -> Result<()> {
        let (client, sudo) = (local_client()?, matches!(self, Self::On(_)));
        let Thread { spec, status, .. } = match self {
            Self::On(switch) | Self::Off(switch) => {
                let Switch {
                    which: Which { name, thread },
                    sender,
                    claude,
                    codex,
                } = switch;
                let request = Sudo {
                    thread,
                    sender,
                    sudo,
                    sessions: Some(Sessions { claude, codex }),
                };
                client
                    .post(&format!("conversations/{name}/thread/sudo"), &request)
                    .await?
            }
            Self::Status {
                which: Which { name, thread },
                ..
            } => {
                client
                    .get(&path(
                        format_args!("conversations/{name}/thread"),
                        &[("thread", Some(thread.to_string()))],
                    ))
                    .await?
            }
            Self::Log { json } => return log(&client, json).await,
        };
        let place = if status.sudo {
            "on: its turns run on the host"
        } else {
            "off: its turns run in the container"
        };
        let reason = status
            .reason
            .map(|reason| format!(" ({})", printable(&reason)))
            .unwrap_or_default();
        output::line(format_args!(
            "{} thread {}: sudo is {place}\nHistory: {}{reason}",
            spec.conversation,
            printable(&spec.id),
            status.history
        ))
    }
}

async fn log(client: &ApiClient, json: bool) -> Result<()> {
    let mut skip = 0;
    loop {
        let Items::<Audited> { items } = client.get(&format!("audit?skip={skip}")).await?;
        if items.is_empty() {
            return Ok(());
        }
        skip += items.len();
        for entry in &items {
            let Audited {
                time,
                action,
                conversation,
                by,
                detail,
                thread,
                sender,
                count,
            } = entry;
            let times = count
                .map(|count| format!(" ({count} times)"))
                .unwrap_or_default();
            let (thread, sender) = (
                thread.as_deref().unwrap_or("-"),
                sender.as_deref().unwrap_or("-"),
            );
            let text = format!(
                "{time} {action} {conversation} thread={thread} sender={sender} by={by} {detail}{times}"
            );
            output::line(if json {
                berth_specs::json::to_json(entry)
            } else {
                printable(text.trim_end()).into_owned()
            })?;
        }
    }
}
