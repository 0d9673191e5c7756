//! `berth run`, `berth attach`, `berth logs` and `berth kill`

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, anyhow, bail};
use berth_client::{ApiClient, api::Items};
use berth_client::{api::SignalRequest, flag, path};
use berth_specs::Sender;
use berth_specs::{
    Name, PlatformId, Priority, Run, RunPhase, RunRequest, RunStatus, SessionId, Sessions, Size,
    Span, Text, printable,
};
use clap::Args;
use futures_util::future::join_all;

use super::{
    client::local_client,
    lifecycle::As,
    output,
    session::{LateStart, Session},
    streams::Streams,
    terminal,
};

#[derive(Args)]
#[command(
    after_help = "Exits with the command's status, or 124 if it timed out, 125 if Berth refused or failed, 126 if \
                        the command could not be started, and 127 if it was not found."
)]
pub struct RunArgs {
    /// The conversation
    name: Name,
    /// Pass standard input on
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Print the run's name and leave it running, with its output in a log
    #[arg(short, long)]
    detach: bool,
    /// Set a variable. With no value, it is taken from this environment, which keeps a secret out of `ps`
    #[arg(short, long, value_name = "K[=V]")]
    env: Vec<String>,
    /// Start in this folder: from the workspace, or after '~/' from HOME [default: the workspace]
    #[arg(short, long = "workdir", value_name = "DIR")]
    working_directory: Option<Text>,
    /// End the command after this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// Give up after queuing this long [default: the Runtime's waitTimeout]
    #[arg(long, value_name = "DURATION")]
    wait_timeout: Option<Span>,
    /// Queue behind people's turns
    #[arg(long)]
    background: bool,
    /// Label the run
    #[arg(short, long, value_name = "K=V")]
    label: Vec<String>,
    /// Run once: a later run with this key gets this one's output and status
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<PlatformId>,
    #[command(flatten)]
    r#as: As,
    /// The thread that this turn belongs to. A sudo thread runs it on the host
    #[arg(long)]
    thread: Option<PlatformId>,
    /// The thread's Claude Code session, for `berth sudo` to carry
    #[arg(long, value_name = "SESSION", requires = "thread")]
    claude: Option<SessionId>,
    /// The thread's Codex session, for `berth sudo` to carry
    #[arg(long, value_name = "SESSION", requires = "thread")]
    codex: Option<SessionId>,
    /// The visible conversation, which the run finds in $BERTH_CONTEXT if the thread is Fresh
    #[arg(long, value_name = "FILE", requires = "thread")]
    context: Option<std::path::PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<Text>,
}

fn pairs<K: std::str::FromStr<Err = String> + Ord>(
    given: &[String],
    fallback: fn(&str) -> Result<String, String>,
) -> Result<Option<BTreeMap<K, Text>>> {
    let pair = |text: &String| match text.split_once('=') {
        Some((name, value)) => Ok((name.parse()?, value.parse()?)),
        None => Ok((text.parse()?, fallback(text)?.parse()?)),
    };
    let pairs = given
        .iter()
        .map(pair)
        .collect::<Result<BTreeMap<_, _>, String>>()
        .map_err(|why| anyhow!(why))?;
    Ok(Some(pairs).filter(|pairs| !pairs.is_empty()))
}

fn read_context(file: std::path::PathBuf) -> Result<Text> {
    let text = std::fs::read_to_string(&file)
        .map_err(|error| error.to_string())
        .and_then(|text| text.parse());
    text.map_err(|why| anyhow!("{}: {why}", file.display()))
}

impl RunArgs {
    pub async fn run(self) -> Result<u8> {
        let client = local_client()?;
        let request = RunRequest {
            env: pairs(&self.env, |name| {
                std::env::var(name).map_err(|error| format!("-e {name}: {error}"))
            })?,
            labels: pairs(&self.label, |name| {
                Err(format!("--label {name} has no value; write {name}=VALUE"))
            })?,
            working_directory: self.working_directory,
            input: None,
            stdin: Some(self.interactive),
            terminal: self.tty.then(terminal::size),
            timeout: self.timeout,
            wait_timeout: self.wait_timeout,
            priority: self.background.then_some(Priority::Background),
            sender: self.r#as.sender,
            thread: self.thread,
            idempotency_key: self.idempotency_key,
            sessions: Some(Sessions {
                claude: self.claude,
                codex: self.codex,
            })
            .filter(|it| *it != Sessions::default()),
            context: self.context.map(read_context).transpose()?,
            command: self.command,
        };
        let place = format!(
            "conversations/{}{}",
            self.name,
            if request.thread.is_some() {
                "/thread"
            } else {
                ""
            }
        );
        if self.detach {
            let run: Run = client
                .post(&format!("{place}/runs?settle=true"), &request)
                .await?;
            if run.status.phase == RunPhase::Refused {
                return Ok(conclude(&run));
            }
            return output::line(&run.metadata.name).map(|()| 0);
        }
        let streams = Streams::standard(self.interactive, self.tty)?.owning();
        let run = Session::new(client, streams)
            .start(&format!("{place}/run"), Some(&request))
            .await?;
        Ok(conclude(&run))
    }
}

/// Says why a run ended, if Berth has something to say, and gives the status to exit with.
pub fn conclude(run: &Run) -> u8 {
    if let Some(explanation) = run.status.explanation() {
        eprintln!(
            "berth: {}: {}",
            run.spec.conversation,
            printable(&explanation)
        );
    }
    run.status.exit_code.unwrap_or(RunStatus::FAILED)
}

pub fn run_name(text: &str) -> Result<Name, String> {
    text.trim_start_matches("run/").parse()
}

#[derive(Args)]
#[command(
    after_help = "Ctrl-C leaves the run going, unless it has a terminal. `berth kill` ends it."
)]
pub struct Attach {
    #[arg(value_parser = run_name)]
    /// The run's name
    run: Name,
    /// Leave the run's input alone. By default, if it takes any, it gets this input and its end
    #[arg(long)]
    no_stdin: bool,
    /// Start at this byte of output [default: the oldest that is kept]
    #[arg(long)]
    offset: Option<u64>,
}

impl Attach {
    pub async fn run(self) -> Result<u8> {
        let client = local_client()?;
        let run: Arc<Run> = client
            .get(&format!("runs/{}/wait?timeoutSeconds=0", self.run))
            .await?;
        let streams = Streams::standard(run.spec.stdin && !self.no_stdin, run.spec.terminal)?;
        let path = path(
            format_args!("runs/{}/attach", self.run),
            &[
                ("offset", self.offset.map(|it| it.to_string())),
                ("stdin", flag(streams.has_input())),
            ],
        );
        Ok(conclude(
            &*Session::new(client, streams).start(&path, None).await?,
        ))
    }
}

#[derive(Args)]
#[command(
    after_help = "A long log loses its start. Without --tail or --offset, this then prints the rest and exits 1."
)]
pub struct Logs {
    /// The run's name
    #[arg(value_parser = run_name)]
    run: Name,
    /// Go on until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Print at most this much from the end, such as 500 (bytes) or 64k
    #[arg(long, value_name = "SIZE", value_parser = byte_count)]
    tail: Option<u64>,
    /// Start at this byte of output
    #[arg(long, conflicts_with = "tail")]
    offset: Option<u64>,
}

/// Unlike a size in a spec, a small number without a unit is no mistake here.
fn byte_count(text: &str) -> Result<u64, String> {
    text.parse()
        .or_else(|_| text.parse().map(|Size(bytes)| bytes))
}

impl Logs {
    pub async fn run(self) -> Result<()> {
        let path = path(
            format_args!("runs/{}/attach", self.run),
            &[
                ("log", flag(true)),
                ("snapshot", flag(!self.follow)),
                ("tail", self.tail.map(|bytes| bytes.to_string())),
                ("offset", self.offset.map(|offset| offset.to_string())),
            ],
        );
        let wants_all = self.tail.is_none() && self.offset.is_none();
        let late_start = if wants_all {
            LateStart::Fail
        } else {
            LateStart::Accept
        };
        let session = Session::new(local_client()?, Streams::standard(false, false)?);
        session
            .on_late_start(late_start)
            .start(&path, None)
            .await
            .map(drop)
    }
}

#[derive(Args)]
pub struct Kill {
    /// The run's name
    #[arg(value_parser = run_name, required_unless_present = "sender")]
    run: Option<Name>,
    /// Every run of this person that is queued, going or parked
    #[arg(long, value_name = "PLATFORM:USER", conflicts_with = "run")]
    sender: Option<Sender>,
    /// Only send this signal, such as HUP, to the run's first process
    #[arg(short, long)]
    signal: Option<String>,
    /// Send --signal to all of its processes
    #[arg(long, requires = "signal")]
    tree: bool,
}

impl Kill {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        let mut names = Vec::from_iter(self.run.clone());
        if let Some(sender) = &self.sender {
            let live = [(
                "fieldSelector",
                Some("status.phase in (Queued,Running)".into()),
            )];
            let Items::<Run> { mut items } = client.get(&path("runs", &live)).await?;
            items.retain(|run| run.spec.sender.as_ref() == Some(sender));
            if items.is_empty() {
                eprintln!("{sender} has no run going.");
            }
            names.extend(items.into_iter().map(|run| run.metadata.name));
        }
        // One failure spares none of the others.
        let outcomes = join_all(names.iter().map(|name| self.kill(&client, name))).await;
        outcomes.into_iter().collect()
    }

    async fn kill(&self, client: &ApiClient, name: &Name) -> Result<()> {
        let verb = if self.signal.is_some() {
            "signal"
        } else {
            "kill"
        };
        let request = SignalRequest {
            signal: self.signal.clone(),
            tree: self.tree,
        };
        let run: Run = client
            .post(&format!("runs/{name}/{verb}"), &request)
            .await?;
        match run.status.phase {
            RunPhase::Lost => bail!(
                "run/{name} is lost: {}",
                run.status.message.unwrap_or_default()
            ),
            phase => output::line(format_args!("run/{name} is {phase}")),
        }
    }
}
