//! `berth storage`

use std::path::PathBuf;

use anyhow::Result;
use berth_client::api::{AUDIT_LOG, Clear, Items, Removal, Used};
use berth_host::layout::Layout;
use berth_specs::human_size;
use berth_specs::{Name, printable};
use clap::{Args, Subcommand};

use super::{
    client::local_client,
    output::{self, INCOMPLETE, columns, confirm},
};
use crate::data::{
    markers::JOURNAL,
    relocate::{Move, Part},
};

#[derive(Subcommand)]
pub enum StorageCommand {
    /// List what each conversation keeps on disk, deleted ones included
    Usage {
        #[command(flatten)]
        form: output::Form,
    },
    /// List Berth's own outdated containers, superseded images and expired run files. Never a HOME
    Prune {
        /// Remove them
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        form: output::Form,
    },
    /// Delete all that is kept of a deleted conversation, or reset a stopped one's HOME. Never a shared folder
    #[command(
        after_help = "A deleted conversation loses its files, runs, logs, threads and events. Only the audit log's sudo \
                      entries stay. If anything else could not be removed, it is named and the exit status is 3."
    )]
    Purge {
        /// The conversation
        name: Name,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Move the state folder, the database, the HOMEs or the workspace root, while the daemon is stopped
    Move {
        #[command(flatten)]
        what: What,
        /// Say what would happen
        #[arg(long)]
        dry_run: bool,
        /// Changes nothing: the original goes only once its copy is verified, so nothing is asked
        #[arg(short, long, hide = true)]
        yes: bool,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct What {
    /// The new BERTH_DIR
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// The new BERTH_DB
    #[arg(long, value_name = "FILE")]
    database: Option<PathBuf>,
    /// The new BERTH_WORKSPACE_DIR
    #[arg(long, value_name = "DIR")]
    workspaces: Option<PathBuf>,
    /// The new BERTH_HOMES_DIR
    #[arg(long, value_name = "DIR")]
    homes: Option<PathBuf>,
    /// Finish a move that was interrupted
    #[arg(long)]
    resume: bool,
}

fn usage_table(all: &[Used]) -> String {
    let row = |Used {
                   conversation,
                   retained,
                   home,
                   workspace,
                   artifacts,
                   logs,
                   snapshots,
                   tmp,
                   images,
               }: &Used| {
        let state = if *retained { "deleted" } else { "" }.into();
        let sizes =
            [workspace, artifacts, logs, tmp, snapshots, images].map(|size| human_size(*size));
        [
            conversation.to_string(),
            home.map_or("missing".into(), human_size),
        ]
        .into_iter()
        .chain(sizes)
        .chain([state])
        .collect()
    };
    let heading = [
        "CONVERSATION",
        "HOME",
        "WORKSPACE",
        "ARTIFACTS",
        "LOGS",
        "TMP",
        "SNAPSHOTS",
        "IMAGES (SHARED)",
        "",
    ]
    .map(String::from)
    .into();
    format!(
        "{}\nIn all: {}, and the images",
        columns([heading].into_iter().chain(all.iter().map(row))),
        human_size(all.iter().map(Used::own).sum())
    )
}

fn removal_table(all: &[Removal], verb: &str) -> String {
    if all.is_empty() {
        return "Nothing to delete.".into();
    }
    columns(all.iter().map(
        |Removal {
             kind,
             name,
             size,
             kept,
         }| {
            let detail = kept.clone().or(size.map(human_size)).unwrap_or_default();
            [
                if kept.is_some() { "kept" } else { verb },
                kind,
                name,
                &detail,
            ]
            .map(|cell| printable(cell).into_owned())
            .into()
        },
    ))
}

impl StorageCommand {
    pub async fn run(self) -> Result<u8> {
        let client = local_client()?;
        let clear = async |route: &str, confirm| {
            client
                .post::<Items<Removal>>(route, &Clear { confirm })
                .await
        };
        match self {
            Self::Usage { form } => {
                let usage: Items<Used> = client.get("storage/usage").await?;
                form.print(&usage, || usage_table(&usage.items))
            }
            Self::Prune { yes, form } => {
                let found = clear("storage/prune", yes).await?;
                form.print(&found, || match (&found.items[..], yes) {
                    ([], _) => "Nothing to prune.".into(),
                    (all, true) => removal_table(all, "removed"),
                    (all, false) => {
                        removal_table(all, "would remove")
                            + "\nTo go ahead, run: berth storage prune --yes"
                    }
                })?;
                // An image that something else uses is rightly kept.
                let is_left = |removal: &Removal| removal.kept.is_some() && removal.kind == "files";
                return Ok(if found.items.iter().any(is_left) {
                    INCOMPLETE
                } else {
                    0
                });
            }
            Self::Purge { name, yes } => {
                let route = format!("conversations/{name}/purge");
                if !yes {
                    eprintln!(
                        "{}",
                        removal_table(&clear(&route, false).await?.items, "would delete")
                    );
                    confirm("This cannot be undone.", false)?;
                }
                let removals = clear(&route, true).await?.items;
                output::line(removal_table(&removals, "deleted"))?;
                let is_left =
                    |removal: &Removal| removal.kept.is_some() && removal.kind != AUDIT_LOG;
                return Ok(if removals.iter().any(is_left) {
                    INCOMPLETE
                } else {
                    0
                });
            }
            Self::Move { what, dry_run, .. } => relocate(what, dry_run).await,
        }
        .map(|()| 0)
    }
}

async fn relocate(
    What {
        state,
        database,
        workspaces,
        homes,
        ..
    }: What,
    dry_run: bool,
) -> Result<()> {
    let mut layout = Layout::from_env()?;
    // A crash just after the state folder was renamed leaves no trace at the old place.
    if let Some(to) = state
        .as_ref()
        .filter(|to| !layout.state.join(JOURNAL).exists() && to.join(JOURNAL).exists())
    {
        layout.state = std::path::absolute(to)?;
    }
    let wanted = [
        (Part::State, state),
        (Part::Database, database),
        (Part::Workspaces, workspaces),
        (Part::Homes, homes),
    ];
    let wanted = wanted.into_iter().find_map(|(part, to)| Some((part, to?)));
    let mut relocation = match (Move::interrupted(&layout), wanted) {
        // Giving the same command again also resumes.
        (Ok(under_way), Some((_, to))) if std::path::absolute(&to)? == under_way.to => under_way,
        (under_way, None) => under_way?,
        (_, Some((part, to))) => {
            let relocation = Move::plan(&layout, part, &to)?;
            output::line(relocation.describe()?)?;
            relocation
        }
    };
    if !dry_run {
        relocation.carry_out(&layout).await?;
    }
    let lead = if dry_run {
        "Nothing was changed. Afterwards"
    } else {
        "Moved. From now on"
    };
    output::line(format_args!(
        "{lead}, run Berth with:\n  {}",
        relocation.after.settings()
    ))
}
