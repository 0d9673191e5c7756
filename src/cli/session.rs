//! Joins local streams to a run's WebSocket, and picks up where it was if the daemon restarts.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use berth_specs::{Name, Run, RunRequest, json::to_json};
use berth_supervisor::protocol::{Channel, Chunk, MAX_CHUNK, Outbox};
use futures_util::{SinkExt, StreamExt};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_tungstenite::tungstenite::Message;

use super::{
    client::{Client, Socket, flag, path},
    terminal,
};
use crate::wire::{FromRun, MAX_MESSAGE, SignalRequest, Status, ToRun};

/// How long a daemon that has gone away is waited for.
const PATIENCE: Duration = Duration::from_secs(120);
const REDIAL: Duration = Duration::from_millis(50);

type Sinks = [Box<dyn Write + Send>; 2];

/// What a run is joined to. Each side has a thread, since files and terminals cannot be polled.
pub struct Streams {
    input: Option<mpsc::Receiver<io::Result<Chunk>>>,
    /// Stdout and stderr, until there is something to write and their thread starts.
    sinks: Option<Sinks>,
    writer: Option<(mpsc::Sender<Chunk>, oneshot::Receiver<io::Result<()>>)>,
    resizes: Option<Signal>,
    interrupts: Option<Signal>,
    _raw: Option<terminal::Raw>,
}

fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

impl Streams {
    pub fn new(
        input: Option<impl Read + Send + 'static>,
        output: impl Write + Send + 'static,
    ) -> io::Result<Self> {
        let sinks: Sinks = [Box::new(output), Box::new(unbuffered(io::stderr())?)];
        Ok(Self {
            input: input.map(read_in_thread),
            sinks: Some(sinks),
            writer: None,
            resizes: None,
            interrupts: None,
            _raw: None,
        })
    }

    pub fn standard(stdin: bool, is_terminal: bool) -> io::Result<Self> {
        Ok(Self {
            _raw: (stdin && is_terminal).then(terminal::Raw::enter).flatten(),
            resizes: is_terminal
                .then(|| signal(SignalKind::window_change()))
                .transpose()?,
            ..Self::new(
                stdin.then(|| unbuffered(io::stdin())).transpose()?,
                unbuffered(io::stdout())?,
            )?
        })
    }

    /// Makes Ctrl-C interrupt the run, and not just this client.
    pub fn owning(self) -> Self {
        Self {
            interrupts: signal(SignalKind::interrupt()).ok(),
            ..self
        }
    }

    pub fn has_input(&self) -> bool {
        self.input.is_some()
    }

    fn writer(&mut self) -> Option<&mpsc::Sender<Chunk>> {
        if let Some(sinks) = self.sinks.take() {
            self.writer = Some(write_in_thread(sinks));
        }
        self.writer.as_ref().map(|(chunks, _)| chunks)
    }

    /// Waits until all output is written.
    async fn finish(&mut self) -> io::Result<()> {
        let Some((chunks, written)) = self.writer.take() else {
            return Ok(());
        };
        drop(chunks);
        written.await.map_err(io::Error::other)?
    }
}

fn read_in_thread(mut input: impl Read + Send + 'static) -> mpsc::Receiver<io::Result<Chunk>> {
    let (chunks, received) = mpsc::channel(2);
    std::thread::spawn(move || {
        let mut buffer = vec![0; MAX_CHUNK];
        loop {
            let chunk = match input.read(&mut buffer) {
                Ok(0) => return,
                read => read.map(|count| Chunk::new(Channel::Stdin, &buffer[..count])),
            };
            if chunks.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    received
}

fn write_in_thread(
    [mut stdout, mut stderr]: Sinks,
) -> (mpsc::Sender<Chunk>, oneshot::Receiver<io::Result<()>>) {
    let ((chunks, mut received), (done, written)) = (mpsc::channel::<Chunk>(8), oneshot::channel());
    std::thread::spawn(move || {
        let mut is_enlarged = false;
        let mut write = |chunk: Chunk| {
            // A pipe of the usual size would wake its reader several times for each large chunk.
            if chunk.size() > 64 << 10 && !std::mem::replace(&mut is_enlarged, true) {
                rustix::pipe::fcntl_setpipe_size(io::stdout(), 1 << 20).ok();
            }
            if chunk.channel() == Channel::Stderr {
                &mut stderr
            } else {
                &mut stdout
            }
            .write_all(chunk.data())
        };
        done.send(std::iter::from_fn(|| received.blocking_recv()).try_for_each(&mut write))
    });
    (chunks, written)
}

async fn next_signal(signal: &mut Option<Signal>) -> Option<()> {
    signal.as_mut()?.recv().await
}

/// What a session does when the output that it gets does not start at the first byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LateStart {
    Warn,
    /// The user asked for that.
    Accept,
    /// Passes on what there is, and then fails.
    Fail,
}

pub struct Session {
    client: Client,
    streams: Streams,
    run: Option<Name>,
    late_start: LateStart,
    /// The offset of the first byte that this session got.
    first_offset: u64,
    /// How much output has been received.
    offset: u64,
    /// A chunk of it that the writer has no room for yet.
    unwritten: Option<Chunk>,
    /// Input that the run may not have had yet.
    outbox: Outbox,
    /// How much input the run had before this session.
    base: Option<u64>,
    takes_input: bool,
    interrupted: bool,
    told_of_queue: bool,
}

impl Session {
    pub fn new(client: Client, streams: Streams) -> Self {
        let takes_input = streams.has_input();
        Self {
            client,
            streams,
            run: None,
            late_start: LateStart::Warn,
            first_offset: 0,
            offset: 0,
            unwritten: None,
            outbox: Outbox::default(),
            base: None,
            takes_input,
            interrupted: false,
            told_of_queue: false,
        }
    }

    pub fn on_late_start(self, late_start: LateStart) -> Self {
        Self { late_start, ..self }
    }

    /// Opens `route`, sends `request` if there is one, and streams until the run has ended.
    pub async fn start(mut self, route: &str, request: Option<&RunRequest>) -> Result<Arc<Run>> {
        let request = request.map(to_json);
        let size = request.as_ref().map_or(0, String::len);
        ensure!(
            size <= MAX_MESSAGE,
            "the command, its variables and its context exceed {} MiB",
            MAX_MESSAGE >> 20
        );
        let mut socket = self.client.socket(route).await?;
        if let Some(request) = request {
            socket.send(Message::text(request)).await?;
        }
        let ended = loop {
            match self.relay(socket).await {
                Ok(Some(run)) => break Ok(run),
                Ok(None) => match self.reconnect().await {
                    Ok(next) => socket = next,
                    Err(error) => break Err(error),
                },
                Err(error) => break Err(error),
            }
        };
        self.streams.finish().await?;
        let run = ended?;
        if self.late_start == LateStart::Fail && self.first_offset > 0 {
            bail!(
                "the first {} bytes of the log of run/{} are no longer kept. To ask for only its end, add --tail SIZE",
                self.first_offset,
                run.metadata.name
            );
        }
        Ok(run)
    }

    async fn reconnect(&mut self) -> Result<Socket> {
        let run = self
            .run
            .as_ref()
            .ok_or_else(|| anyhow!("the daemon went away before it had taken the run"))?;
        let path = path(
            format_args!("runs/{run}/attach"),
            &[
                ("offset", Some(self.offset.to_string())),
                ("stdin", flag(self.takes_input)),
            ],
        );
        let deadline = Instant::now() + PATIENCE;
        loop {
            let connected = tokio::select! {
                connected = self.client.socket(&path) => connected,
                Some(()) = next_signal(&mut self.streams.interrupts) => bail!("interrupted while the daemon was away"),
            };
            match connected.map_err(anyhow::Error::downcast::<Status>) {
                Ok(socket) => return Ok(socket),
                Err(Ok(Status { code: 404, .. })) => bail!(
                    "the daemon restarted, and run/{run} was either still queued or lost with its container"
                ),
                Err(Ok(status)) => return Err(status.into()),
                Err(Err(error)) if Instant::now() > deadline => {
                    return Err(error.context(format!("lost touch with run/{run}")));
                }
                Err(Err(_)) => sleep(REDIAL).await,
            }
        }
    }

    /// Returns `None` if the connection ends before the run does.
    async fn relay(&mut self, socket: Socket) -> Result<Option<Arc<Run>>> {
        let (mut sink, mut source) = socket.split();
        // Sending has a future of its own, so that neither direction ever waits for the other.
        let (outgoing, mut queued) = mpsc::unbounded_channel();
        let mut sending = std::pin::pin!(async move {
            while let Some(message) = queued.recv().await
                && sink.send(message).await.is_ok()
            {}
            std::future::pending::<()>().await;
        });
        let order = |order: ToRun| drop(outgoing.send(Message::text(to_json(&order))));
        let (mut in_step, mut sent_end) = (false, false);
        loop {
            if in_step {
                std::iter::from_fn(|| self.outbox.next_unsent())
                    .for_each(|chunk| drop(outgoing.send(Message::Binary(chunk.into_tagged()))));
                if !self.streams.has_input() && !std::mem::replace(&mut sent_end, true) {
                    order(ToRun::Eof);
                }
            }
            let writer = self
                .unwritten
                .is_some()
                .then(|| self.streams.writer().cloned())
                .flatten();
            let Streams {
                input,
                resizes,
                interrupts,
                ..
            } = &mut self.streams;
            let wants_input = input.is_some() && self.outbox.has_room();
            tokio::select! {
                () = &mut sending => {}
                Some(room) = async { Some(writer.as_ref()?.reserve().await) } => match room.ok().zip(self.unwritten.take()) {
                    Some((room, chunk)) => room.send(chunk),
                    None => bail!("cannot write the output"),
                },
                chunk = async { input.as_mut()?.recv().await }, if wants_input => match chunk.transpose()? {
                    Some(chunk) => self.outbox.push(chunk),
                    None => *input = None,
                },
                Some(()) = next_signal(resizes) => order(ToRun::Resize(terminal::size())),
                Some(()) = next_signal(interrupts) => match std::mem::replace(&mut self.interrupted, true) {
                    false => order(ToRun::Kill(SignalRequest { signal: Some("INT".into()), tree: true })),
                    true => std::process::exit(130),
                },
                message = source.next(), if self.unwritten.is_none() => match message {
                    Some(Ok(Message::Binary(tagged))) => {
                        self.unwritten = Chunk::from_tagged(tagged);
                        self.offset += self.unwritten.as_ref().map_or(0, Chunk::size);
                    }
                    Some(Ok(Message::Text(text))) => match serde_json::from_str(&text) {
                        Ok(FromRun::Started { run, offset }) => {
                            self.begin(run, offset);
                            self.streams.resizes.iter().for_each(|_| order(ToRun::Resize(terminal::size())));
                        }
                        Ok(FromRun::Status { run }) => self.tell_of_queue(&run),
                        Ok(FromRun::Input { offset }) => self.acknowledge(offset, !std::mem::replace(&mut in_step, true))?,
                        Ok(FromRun::End { run }) => return Ok(Some(run)),
                        Ok(FromRun::Error { status }) => return Err(status.into()),
                        // From a newer daemon.
                        Err(_) => {}
                    },
                    Some(Ok(_)) => {}
                    None | Some(Err(_)) => return Ok(None),
                },
            }
        }
    }

    fn begin(&mut self, run: Name, offset: u64) {
        if self.run.replace(run).is_none() {
            self.first_offset = offset;
            if offset > 0 && self.late_start == LateStart::Warn {
                eprintln!("berth: the output starts at byte {offset}");
            }
        }
        self.offset = offset;
    }

    fn tell_of_queue(&mut self, run: &Run) {
        if let Some(why) = run
            .status
            .paused
            .as_ref()
            .filter(|_| io::IsTerminal::is_terminal(&io::stderr()))
        {
            eprint!("berth: paused for a moment: {why}\r\n");
        }
        if let Some(place) = run
            .status
            .queue_position
            .filter(|_| !self.told_of_queue && io::IsTerminal::is_terminal(&io::stderr()))
        {
            eprint!(
                "berth: {} is waiting for its turn, at place {place} in the queue\r\n",
                run.spec.conversation
            );
            self.told_of_queue = true;
        }
    }

    /// The first acknowledgement on a connection says where to send from.
    fn acknowledge(&mut self, offset: u64, is_first: bool) -> Result<()> {
        let ours = offset.saturating_sub(*self.base.get_or_insert(offset));
        if is_first {
            self.outbox
                .rewind(ours)
                .map_err(|_| anyhow!("someone else has written to the run's input"))?;
        }
        self.outbox.acknowledge(ours);
        Ok(())
    }
}
