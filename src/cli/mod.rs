//! The command line. Each group of verbs has a file; all but the offline ones are clients of the API.

mod apply;
mod backup;
mod client;
mod copy;
mod describe;
mod doctor;
mod get;
mod health;
mod hold;
mod image;
mod init;
mod lifecycle;
mod output;
mod repository;
mod run;
mod schema;
mod secret;
mod serve;
mod session;
mod snapshot;
mod storage;
mod streams;
mod sudo;
mod terminal;
mod tokens;
mod top;
mod tunnel;
mod validate;

use std::process::ExitCode;

use anyhow::Result;
use berth_specs::{RunStatus, printable};
use clap::{Parser, Subcommand};

/// Gives each chat conversation of an AI-agent gateway its own long-lived container.
#[derive(Parser)]
#[command(name = "berth", version, after_help = SETTINGS, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const SETTINGS: &str = "Environment:
  BERTH_DIR            State, sockets, logs and artifacts [default: ~/.berth]
  BERTH_DB             The database [default: BERTH_DIR/berth.db]
  BERTH_HOMES_DIR      HOMEs [default: BERTH_DIR/homes]
  BERTH_WORKSPACE_DIR  Workspaces [default: ~/Berth]";

// Only the verb that is called has its arguments set up, which every turn would otherwise wait for.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Write a starter folder of specs
    Init(init::Init),
    /// Run the daemon
    Serve(serve::Serve),
    /// Check specs, with no daemon
    Validate(validate::Validate),
    /// Show what applying specs would change. Exits 1 on a difference, 2 on an error
    Diff(apply::DiffArgs),
    /// Write records, all or none
    Apply(apply::ApplyArgs),
    /// Delete records or finished runs. A conversation's work finishes, and its storage is kept
    Delete(apply::Delete),
    /// List records, runs or leases
    Get(get::Get),
    /// Show a record with its events, or a run or a lease
    Describe(describe::Describe),
    /// Show what Berth has done, and why
    Events(get::Events),
    /// Wait until a conversation or a run is in a phase
    Wait(lifecycle::Wait),
    /// Start a conversation's container
    Wake(lifecycle::Wake),
    /// Stop a conversation's containers
    Stop(lifecycle::StopArgs),
    /// Run a command in a conversation
    Run(run::RunArgs),
    /// Follow a run to its end, and exit as it does
    Attach(run::Attach),
    /// Print a detached run's output
    Logs(run::Logs),
    /// Cancel a queued run, or end a running one
    Kill(run::Kill),
    /// Copy files into or out of a conversation
    Cp(copy::Cp),
    /// Open a shell in a conversation with OpenSSH
    Ssh(tunnel::Ssh),
    /// Forward a local port to one inside a conversation
    Forward(tunnel::Forward),
    /// Take back what the last run did to a conversation's workspace
    Undo(snapshot::Undo),
    /// Take, compare and restore snapshots of a conversation's files
    #[command(subcommand)]
    Snapshot(snapshot::SnapshotCommand),
    /// Make a new conversation with the same settings and a copy of the files
    Fork(snapshot::Fork),
    /// Switch a Slack thread between its container and the host
    #[command(subcommand)]
    Sudo(sudo::SudoCommand),
    /// Build images, or see whether they are current
    #[command(subcommand)]
    Image(image::Image),
    /// Measure, clear or move what Berth keeps on disk
    #[command(subcommand)]
    Storage(storage::StorageCommand),
    /// Write the records, HOMEs and workspaces to an archive or a restic repository. Exits 3 if it had to leave something out
    Backup(backup::Backup),
    /// Bring back what a backup holds
    Restore(backup::Restore),
    /// Check this host, and say how to fix what is wrong. Exits 1 if a check fails
    Doctor(doctor::Doctor),
    /// Show the host's and each container's use of CPU, memory and disk
    Health(health::HealthArgs),
    /// Show what each conversation uses now, or has used
    Top(top::Top),
    /// Print a link to the web page
    Dashboard(health::Dashboard),
    /// Store the values of Secrets, which runs can use and cannot read
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    /// See what the proxy has refused
    #[command(subcommand)]
    Network(secret::NetworkCommand),
    /// Create, list or revoke tokens for --listen
    #[command(subcommand)]
    Token(tokens::TokenCommand),
    /// Print a config for kubectl, with a new token
    Kubeconfig(tokens::Kubeconfig),
    /// Print the JSON Schema of one kind, or of any record
    Schema(schema::Schema),
    /// Describe a kind or one of its fields
    Explain(schema::Explain),
    /// Print completions for a shell
    Completions(schema::Completions),
}

impl Command {
    /// What the process exits with if Berth itself fails.
    fn failure(&self) -> u8 {
        match self {
            Self::Run(_) | Self::Attach(_) => RunStatus::FAILED,
            Self::Diff(_) => 2,
            _ => 1,
        }
    }

    /// Returns the exit status.
    async fn run(self) -> Result<u8> {
        match self {
            Self::Validate(command) => return command.run(),
            Self::Diff(command) => return command.run().await,
            Self::Run(command) => return command.run().await,
            Self::Attach(command) => return command.run().await,
            Self::Ssh(command) => return command.run().await,
            Self::Image(command) => return command.run().await,
            Self::Doctor(command) => return command.run().await,
            Self::Backup(command) => return command.run().await,
            Self::Storage(command) => return command.run().await,
            Self::Restore(command) => return command.run().await,
            Self::Undo(command) => return command.run().await,
            Self::Snapshot(command) => return command.run().await,
            Self::Fork(command) => command.run().await,
            Self::Init(command) => command.run(),
            Self::Serve(command) => command.run().await,
            Self::Apply(command) => command.run().await,
            Self::Delete(command) => command.run().await,
            Self::Get(command) => command.run().await,
            Self::Describe(command) => command.run().await,
            Self::Events(command) => command.run().await,
            Self::Wait(command) => command.run().await,
            Self::Wake(command) => command.run().await,
            Self::Stop(command) => command.run().await,
            Self::Logs(command) => command.run().await,
            Self::Kill(command) => command.run().await,
            Self::Cp(command) => command.run().await,
            Self::Forward(command) => command.run().await,
            Self::Sudo(command) => command.run().await,
            Self::Top(command) => command.run().await,
            Self::Health(command) => command.run().await,
            Self::Dashboard(command) => command.run().await,
            Self::Secret(command) => command.run().await,
            Self::Network(command) => command.run().await,
            Self::Token(command) => command.run().await,
            Self::Kubeconfig(command) => command.run().await,
            Self::Schema(command) => command.run(),
            Self::Explain(command) => command.run(),
            Self::Completions(command) => command.run::<Cli>(),
        }
        .map(|()| 0)
    }
}

pub fn main() -> ExitCode {
    let command = Cli::try_parse()
        .map(|cli| cli.command)
        .unwrap_or_else(|error| {
            // As with `docker exec`, a mistake in calling Berth must not look like the command's own status.
            let is_run = error.use_stderr()
                && std::env::args_os()
                    .nth(1)
                    .is_some_and(|verb| verb == "run" || verb == "attach");
            error.print().ok();
            std::process::exit(if is_run {
                RunStatus::FAILED.into()
            } else {
                error.exit_code()
            })
        });
    let failure = command.failure();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // Each conversation whose mount hangs keeps a few of these waiting.
        .max_blocking_threads(256)
        .build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(Box::pin(command.run()));
        // Dropping the daemon's tasks would end the runs that they stand for.
        std::mem::forget(runtime);
        outcome
    });
    ExitCode::from(
        outcome.unwrap_or_else(|error| match error.downcast_ref::<std::io::Error>() {
            Some(closed) if closed.kind() == std::io::ErrorKind::BrokenPipe => 141,
            _ => {
                let lines: Vec<_> = format!("{error:#}")
                    .lines()
                    .map(|line| printable(line).into_owned())
                    .collect();
                eprintln!("berth: {}", lines.join("\n"));
                failure
            }
        }),
    )
}
