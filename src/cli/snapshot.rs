//! `berth snapshot`, `berth undo` and `berth fork`

use anyhow::Result;
use berth_client::{
    ApiClient,
    api::{
        self, ChangeKind, Changes, Items, NewSnapshot, RestoreSnapshot, Rewound, Snapshot,
        SnapshotPart,
    },
    path,
};
use berth_specs::{Name, PlatformId, Text, counted, printable};
use clap::{Args, Subcommand};
use serde_json::Value;

use super::{
    client::local_client,
    output::{self, columns, confirm, report_lacks},
};

/// How many files and runs a question names.
const MOST_ASKED: usize = 30;

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save a conversation's HOME and workspace as they are, and print the snapshot's id
    Create {
        /// The conversation
        name: Name,
        /// What to remember it by
        #[arg(short, long, value_name = "TEXT")]
        message: Option<Text>,
    },
    /// List a conversation's snapshots, oldest first
    List {
        /// The conversation
        name: Name,
        #[command(flatten)]
        form: output::Form,
    },
    /// List the files that have changed since a snapshot
    Diff {
        #[command(flatten)]
        which: Which,
        /// Compare with this snapshot, and not with the present files
        #[arg(value_name = "ID", value_parser = snapshot_id)]
        other: Option<String>,
        #[command(flatten)]
        form: output::Form,
    },
    /// Bring a snapshot's files back. The present ones are saved in a snapshot first
    Restore {
        #[command(flatten)]
        which: Which,
        /// Only this part
        #[arg(long, value_parser = ["home", "workspace"])]
        only: Option<String>,
        /// Only this file or folder, from the workspace or after '~/' from HOME. Can be repeated
        #[arg(long = "path", value_name = "PATH")]
        paths: Vec<Text>,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Delete a snapshot, and free its space
    Delete(Which),
}

#[derive(Args)]
pub struct Which {
    /// The conversation
    name: Name,
    /// As `berth snapshot list` shows it
    #[arg(value_parser = snapshot_id)]
    id: String,
}

fn snapshot_id(text: &str) -> Result<String, &'static str> {
    let is_id = text.len() >= 4 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_id
        .then(|| text.to_ascii_lowercase())
        .ok_or("a snapshot's id looks like 4f2a9c1e")
}

impl Which {
    fn route(&self) -> String {
        format!("conversations/{}/snapshots/{}", self.name, self.id)
    }
}

impl SnapshotCommand {
    pub async fn run(self) -> Result<u8> {
        let client = local_client()?;
        match self {
            Self::Create { name, message } => {
                let snapshot: Snapshot = client
                    .post(
                        &format!("conversations/{name}/snapshots"),
                        &NewSnapshot { message },
                    )
                    .await?;
                output::line(snapshot.id)?;
                return Ok(report_lacks(&snapshot.lacks));
            }
            Self::List { name, form } => {
                let all: Items<Snapshot> = client
                    .get(&format!("conversations/{name}/snapshots"))
                    .await?;
                form.print(&all, || table(&all.items))?;
            }
            Self::Diff { which, other, form } => {
                let changes: Changes = client
                    .get(&path(
                        format_args!("{}/diff", which.route()),
                        &[("to", other)],
                    ))
                    .await?;
                form.print(&changes, || {
                    list(&changes, ["added", "modified", "removed"], usize::MAX)
                })?;
            }
            Self::Restore {
                which,
                only,
                paths,
                yes,
            } => {
                let only = only.map(|part| {
                    if part == "home" {
                        SnapshotPart::Home
                    } else {
                        SnapshotPart::Workspace
                    }
                });
                let (route, wanted) = (
                    format!("{}/restore", which.route()),
                    RestoreSnapshot {
                        only,
                        paths,
                        sender: None,
                        confirm: yes,
                    },
                );
                let rewound = client.post(&route, &wanted).await?;
                return conclude(&client, &which.name, rewound, wanted).await;
            }
            Self::Delete(which) => {
                client.delete(&which.route()).await?;
                output::line(format_args!("snapshot {} is deleted", which.id))?;
            }
        }
        Ok(0)
    }
}

fn table(all: &[Snapshot]) -> String {
    let mut rows = vec![["ID", "TIME", "CAUSE", "MESSAGE"].map(String::from).into()];
    for Snapshot {
        id,
        time,
        cause,
        message,
        lacks,
    } in all
    {
        let warning = if lacks.is_empty() { "" } else { "(not whole) " };
        rows.push(vec![
            id.clone(),
            time.to_string(),
            cause.clone(),
            format!("{warning}{}", printable(message)),
        ]);
    }
    columns(rows)
}

/// `verbs` are for what is added, modified and removed.
fn list(changes: &Changes, verbs: [&str; 3], most: usize) -> String {
    let mut text = String::new();
    for item in changes.items.iter().take(most) {
        let verb = match item.change {
            ChangeKind::Added => verbs[0],
            ChangeKind::Modified => verbs[1],
            ChangeKind::Removed => verbs[2],
        };
        text += &format!("{verb:11} {}\n", printable(&item.path));
    }
    match changes.total - changes.items.len().min(most) {
        0 => text,
        more => format!("{text}and {more} more\n"),
    }
}

fn summary(rewound: &Rewound) -> String {
    let mut text = format!(
        "To snapshot {}, of {}.\n",
        rewound.snapshot.id, rewound.snapshot.time
    );
    if rewound.snapshot.cause == "BeforeRestore" {
        text += "This takes back an undo or a restore.\n";
    }
    let (earlier, latest) = rewound
        .runs
        .split_at(rewound.runs.len().saturating_sub(MOST_ASKED));
    if !earlier.is_empty() {
        text += &format!(
            "take back   {}, and:\n",
            counted(earlier.len(), "earlier run")
        );
    }
    for run in latest {
        let words: Vec<&str> = run.command.iter().map(|word| &**word).collect();
        text += &format!(
            "take back   run/{}: {:.60}\n",
            run.name,
            printable(&words.join(" "))
        );
    }
    text + &list(
        &rewound.changes,
        ["bring back", "revert", "remove"],
        MOST_ASKED,
    )
}

/// Takes the first answer, which unless `wanted` was confirmed is a preview to ask about.
async fn conclude(
    client: &ApiClient,
    name: &Name,
    mut rewound: Rewound,
    wanted: RestoreSnapshot,
) -> Result<u8> {
    output::print(summary(&rewound))?;
    if !wanted.confirm && rewound.changes.total > 0 {
        confirm(
            &format!(
                "This makes {}. A folder that is removed goes with all that it holds.",
                counted(rewound.changes.total, "change")
            ),
            false,
        )?;
        let route = format!(
            "conversations/{name}/snapshots/{}/restore",
            rewound.snapshot.id
        );
        rewound = client
            .post(
                &route,
                &RestoreSnapshot {
                    confirm: true,
                    ..wanted
                },
            )
            .await?;
    }
    match &rewound.before {
        Some(before) => output::line(format_args!(
            "Done. To take this back, run: berth snapshot restore {name} {before}"
        ))?,
        None => output::line("Nothing differs.")?,
    }
    Ok(report_lacks(&rewound.snapshot.lacks))
}

#[derive(Args)]
#[command(
    after_help = "It needs `snapshots: {auto: true}` in the spec. HOME stays as it is, so the agent's history still says what happened. \
    A second undo takes the first one back; to go further, use --run."
)]
pub struct Undo {
    /// The conversation
    name: Name,
    /// Go back to before this run
    #[arg(long, value_parser = super::run::run_name)]
    run: Option<Name>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

impl Undo {
    pub async fn run(self) -> Result<u8> {
        let (client, Self { name, run, yes }) = (local_client()?, self);
        let rewound = client
            .post(
                &format!("conversations/{name}/undo"),
                &api::Undo {
                    run,
                    sender: None,
                    confirm: yes,
                },
            )
            .await?;
        let wanted = RestoreSnapshot {
            only: Some(SnapshotPart::Workspace),
            confirm: yes,
            ..Default::default()
        };
        conclude(&client, &name, rewound, wanted).await
    }
}

#[derive(Args)]
pub struct Fork {
    /// The conversation to copy
    name: Name,
    /// The new conversation's name
    new: Name,
    /// Copy this snapshot, and not the present files
    #[arg(long, value_name = "ID", value_parser = snapshot_id)]
    snapshot: Option<String>,
    /// The platform's id for the new conversation [default: its name]
    #[arg(long)]
    id: Option<PlatformId>,
}

impl Fork {
    pub async fn run(self) -> Result<()> {
        let Self {
            name,
            new,
            snapshot,
            id,
        } = self;
        let wanted = api::Fork {
            name: new.clone(),
            id,
            snapshot,
        };
        local_client()?
            .post::<Value>(&format!("conversations/{name}/fork"), &wanted)
            .await?;
        output::line(format_args!("conversation/{new} is forked from {name}"))
    }
}
