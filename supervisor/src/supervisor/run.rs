//! One run: its life, its output and its input, each a loop of its own.

use std::{fs, io, os::fd::OwnedFd, time::Duration};
use std::{os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc};

use rustix::process::{Pid, Signal};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};

use super::senders::Senders;
use super::{
    freeze, kernel,
    pipe::{self, Reader, Writer},
    seccomp::Filter,
    spawn::{self, Ends},
    tree::Tree,
};
use super::{
    meter::{Meter, Tally},
    reaper::Reaped,
};
use crate::protocol::{
    Cause, Channel, Chunk, Exit, Finish, KILL_GRACE, Launch, Message, Outbox, Stream,
};

/// How much delivered output is kept for a client whose connection lost some.
const HISTORY: u64 = 1 << 20;
/// How long output may still arrive from a run's children once its first process has exited.
const LINGER: Duration = Duration::from_millis(250);
/// How often a tree that is being ended is looked at.
const ENDING_POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub enum Order {
    Signal { signal: i32, tree: bool },
    End(i32),
    Resize(u16, u16),
    Exited(ExitStatus),
}

/// A handle on a run. Dropping it ends the run's loops.
pub struct Run {
    pub note: String,
    pub tally: Arc<Tally>,
    /// The first process, until it is reaped.
    pub pid: Option<Pid>,
    orders: mpsc::UnboundedSender<Order>,
    outputs: mpsc::UnboundedSender<(Stream, u64)>,
    inputs: mpsc::UnboundedSender<Stream>,
}

impl Run {
    pub fn start(
        launch: Launch,
        filter: Option<Filter>,
        meter: &Meter,
        senders: &mut Senders,
    ) -> Self {
        let (orders, ordered) = mpsc::unbounded_channel();
        let (outputs, output_streams) = mpsc::unbounded_channel();
        let (inputs, input_streams) = mpsc::unbounded_channel();
        let (exit, exited) = oneshot::channel();
        let tally = meter.open();
        let tree = tally.tree;
        let mut outbox = Outbox::with_history(HISTORY);

        let earlier_kills = kernel::out_of_memory_kills();
        let (pid, ends) = match spawn::spawn(&launch, tree, filter, senders) {
            Ok((pid, mut ends)) => {
                meter.expose_to_oom_killer(pid);
                let life = Life {
                    pid,
                    tree,
                    terminal: ends.terminal.take(),
                    orders: ordered,
                    tally: tally.clone(),
                    earlier_kills,
                };
                let timeout = launch.timeout;
                tokio::spawn(
                    async move { life.live(timeout).await.map(|status| exit.send(status)) },
                );
                (Some(pid), ends)
            }
            Err(error) => {
                let program = launch.command.first().map_or("", String::as_str);
                outbox.push(Chunk::new(
                    Channel::Stderr,
                    format!("berth: cannot run {program:?}: {error}\n").as_bytes(),
                ));
                exit.send(failure_to_start(&error)).ok();
                (None, Ends::default())
            }
        };
        let context = spawn::context_file(&launch);
        let (artifacts, terminal) = (launch.artifacts, launch.terminal.is_some());
        let exited = async move {
            let exit = exited.await.ok();
            if let Some(context) = context {
                fs::remove_file(context).ok();
            }
            exit
        };
        tokio::spawn(async move {
            pump_output([ends.stdout, ends.stderr], outbox, output_streams, exited).await;
            // Only an empty folder goes, and only now, so that no turn waits for that.
            if let Some(artifacts) = artifacts {
                fs::remove_dir(artifacts).ok();
            }
        });
        tokio::spawn(pump_input(ends.stdin, terminal, input_streams));
        Self {
            note: launch.note,
            tally,
            pid,
            orders,
            outputs,
            inputs,
        }
    }

    pub fn order(&self, order: Order) {
        self.orders.send(order).ok();
    }

    pub fn exited(&mut self, reaped: &Reaped) {
        self.pid = None;
        self.tally.observe(reaped.cpu, reaped.peak_memory);
        self.order(Order::Exited(reaped.status));
    }

    pub fn attach_output(&self, stream: Stream, offset: u64) {
        self.outputs.send((stream, offset)).ok();
    }

    pub fn attach_input(&self, stream: Stream) {
        self.inputs.send(stream).ok();
    }
}

fn failure_to_start(error: &io::Error) -> Exit {
    let (code, cause) = match error.kind() {
        io::ErrorKind::NotFound => (127, Cause::Itself),
        io::ErrorKind::WouldBlock => (126, Cause::OutOfProcesses),
        _ => (126, Cause::Itself),
    };
    Exit {
        code,
        cause,
        ..Exit::default()
    }
}

struct Life {
    pid: Pid,
    tree: Tree,
    tally: Arc<Tally>,
    terminal: Option<OwnedFd>,
    orders: mpsc::UnboundedReceiver<Order>,
    /// The kills for lack of memory that came before this run, and say nothing about its end.
    earlier_kills: u64,
}

impl Life {
    /// Follows orders until the first process has exited and, if the run was ended, all the others too.
    async fn live(mut self, timeout: Option<Duration>) -> Option<Exit> {
        let mut deadline = timeout.map(|timeout| Instant::now() + timeout);
        let mut cause = Cause::Itself;
        let status = loop {
            let (why, signal) = tokio::select! {
                order = self.orders.recv() => match order? {
                    Order::Exited(status) => break status,
                    Order::End(signal) => (Cause::Ended, Signal::from_named_raw(signal)),
                    other => {
                        self.follow(other);
                        continue;
                    }
                },
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    (Cause::TimedOut, Some(if cause == Cause::Itself { Signal::TERM } else { Signal::KILL }))
                }
            };
            // The first process may have changed its mark, but it is still the run.
            if !self.tree.signal(signal) || signal == Some(Signal::KILL) {
                self.signal_first(signal);
            }
            if !freeze::is_frozen() {
                self.tree.signal(Some(Signal::CONT));
            }
            if cause == Cause::Itself {
                (cause, deadline) = (why, Some(Instant::now() + KILL_GRACE));
            } else if why == Cause::TimedOut {
                deadline = Some(Instant::now() + ENDING_POLL);
            }
        };
        if let Some(deadline) = deadline.filter(|_| cause != Cause::Itself) {
            self.end_the_rest(deadline).await;
        }
        let signal = status.signal();
        let code = status
            .code()
            .or(signal.map(|signal| 128 + signal))
            .unwrap_or(255);
        // A shell exits with the same status when its command is killed.
        let was_killed = code == 128 + Signal::KILL.as_raw()
            && kernel::out_of_memory_kills() > self.earlier_kills;
        if cause == Cause::Itself && (was_killed || self.tally.has_lost_a_process()) {
            cause = Cause::OutOfMemory;
        }
        Some(Exit {
            code: code as u8,
            cause,
            used: self.tally.used(),
        })
    }

    fn signal_first(&self, signal: Option<Signal>) {
        if let Some(signal) = signal {
            rustix::process::kill_process(self.pid, signal).ok();
        }
    }

    fn follow(&self, order: Order) {
        match order {
            Order::Signal { signal, tree: true } => {
                self.tree.signal(Signal::from_named_raw(signal));
            }
            Order::Signal {
                signal,
                tree: false,
            } => {
                self.signal_first(Signal::from_named_raw(signal));
            }
            Order::Resize(columns, rows) => {
                if let Some(terminal) = &self.terminal {
                    pipe::resize(terminal, (columns, rows)).ok();
                }
            }
            Order::End(_) | Order::Exited(_) => {}
        }
    }

    /// A shell's background jobs ignore INT, so what outlives the first process gets a TERM as well.
    async fn end_the_rest(&self, kill_at: Instant) {
        let mut signal = Some(Signal::TERM);
        while self.tree.signal(signal) && Instant::now() < kill_at + KILL_GRACE {
            sleep(ENDING_POLL).await;
            signal = (Instant::now() >= kill_at).then_some(Signal::KILL);
        }
    }
}

async fn read(pipe: &mut Option<Reader>) -> Option<Chunk> {
    let chunk = pipe.as_mut()?.read().await;
    pipe.take_if(|_| chunk.is_none());
    chunk
}

/// Reads output while there is room for it, and sends it to whichever stream was attached last.
async fn pump_output(
    [mut stdout, mut stderr]: [Option<Reader>; 2],
    mut outbox: Outbox,
    mut streams: mpsc::UnboundedReceiver<(Stream, u64)>,
    exited: impl Future<Output = Option<Exit>>,
) {
    let mut exited = std::pin::pin!(exited);
    let (mut exit, mut linger_until) = (None, Instant::now());
    let mut stream: Option<Stream> = None;
    loop {
        if let Some(attached) = &stream {
            while let Some(chunk) = outbox.next_unsent() {
                attached.send(Message::Data(chunk));
            }
        }
        let open = stdout.is_some() || stderr.is_some();
        if let Some(exit) = &exit
            && !open
            && let Some(done) = stream.take()
        {
            done.send(Message::Finish(Finish::Exit(Exit::clone(exit))));
        }
        let room = outbox.has_room();
        tokio::select! {
            attached = streams.recv() => {
                let Some((attached, offset)) = attached else { return };
                match outbox.rewind(offset) {
                    Ok(()) => stream = Some(attached),
                    Err((oldest, newest)) => attached.send(Message::Finish(Finish::Expired { oldest, newest })),
                }
            }
            message = Stream::recv_from(&mut stream) => if let Message::Ack(offset) = message {
                outbox.acknowledge(offset);
            },
            chunk = read(&mut stdout), if room && stdout.is_some() => if let Some(chunk) = chunk {
                outbox.push(chunk);
            },
            chunk = read(&mut stderr), if room && stderr.is_some() => if let Some(chunk) = chunk {
                outbox.push(chunk);
            },
            status = &mut exited, if exit.is_none() => {
                let Some(status) = status else { return };
                (exit, linger_until) = (Some(status), Instant::now() + LINGER);
            }
            () = sleep_until(linger_until), if exit.is_some() && open => {
                for mut pipe in [stdout.take(), stderr.take()].into_iter().flatten() {
                    for chunk in pipe.read_rest() {
                        outbox.push(chunk);
                    }
                    // Leftover processes would die of SIGPIPE if nobody read what they write.
                    tokio::spawn(async move { while pipe.read().await.is_some() {} });
                }
            }
        }
    }
}

/// Writes what the last attached stream sends. An acknowledged byte is in the pipe, or nobody wants it.
async fn pump_input(
    mut stdin: Option<Writer>,
    terminal: bool,
    mut streams: mpsc::UnboundedReceiver<Stream>,
) {
    let mut stream: Option<Stream> = None;
    let (mut written, mut pending) = (0, bytes::Bytes::new());
    let mut is_within_a_line = false;
    loop {
        let write = async { stdin.as_ref()?.write(&pending).await.ok() };
        tokio::select! {
            attached = streams.recv() => {
                let Some(attached) = attached else { return };
                attached.send(Message::Ack(written));
                (stream, pending) = (Some(attached), bytes::Bytes::new());
            }
            count = write, if !pending.is_empty() => {
                written += pending.split_to(count.unwrap_or(pending.len())).len() as u64;
                if let Some(stream) = stream.as_ref().filter(|_| pending.is_empty()) {
                    stream.send(Message::Ack(written));
                }
            }
            message = Stream::recv_from(&mut stream), if pending.is_empty() => match message {
                Message::Data(chunk) => {
                    pending = chunk.into_tagged().slice(1..);
                    is_within_a_line = pending.last().map_or(is_within_a_line, |last| !b"\r\n".contains(last));
                }
                Message::Finish(_) => if let Some(closed) = stdin.take().filter(|_| terminal) {
                    // A terminal cannot be half closed; it is sent the end-of-file key. Within a line, that only ends the line.
                    let keys: &[u8] = if is_within_a_line { b"\x04\x04" } else { b"\x04" };
                    tokio::spawn(async move { closed.write(keys).await });
                },
                _ => {}
            },
        }
    }
}
