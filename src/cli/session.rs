//! Joins a run to local [`Streams`], and tells the user what happens to it.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
};

use anyhow::{Result, bail};
use berth_client::{
    ApiClient, Chunk, RunEvent, RunStream,
    api::{SignalRequest, ToRun},
};
use berth_specs::Reason;
use berth_specs::{Run, RunRequest};
use tokio::signal::unix::Signal;

use super::{streams::Streams, terminal};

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
    client: ApiClient,
    streams: Streams,
    late_start: LateStart,
    /// The offset of the first byte that this session got.
    first_offset: u64,
    interrupted: bool,
    told_of_queue: bool,
}

impl Session {
    pub fn new(client: ApiClient, streams: Streams) -> Self {
        Self {
            client,
            streams,
            late_start: LateStart::Warn,
            first_offset: 0,
            interrupted: false,
            told_of_queue: false,
        }
    }

    pub fn on_late_start(self, late_start: LateStart) -> Self {
        Self { late_start, ..self }
    }

    /// Opens `route`, sends `request` if there is one, and streams until the run has ended.
    pub async fn start(mut self, route: &str, request: Option<&RunRequest>) -> Result<Arc<Run>> {
        let stream =
            RunStream::open(&self.client, route, request, self.streams.has_input()).await?;
        let ended = self.relay(stream).await;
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

    async fn relay(&mut self, mut stream: RunStream) -> Result<Arc<Run>> {
        // Output that the writer has no room for yet. No more is read meanwhile, but input and signals go on.
        let mut unwritten: Option<Chunk> = None;
        loop {
            let writer = if unwritten.is_some() {
                self.streams.writer().cloned()
            } else {
                None
            };
            let Streams {
                input,
                resizes,
                interrupts,
                ..
            } = &mut self.streams;
            let wants_input = input.is_some() && stream.has_room();
            tokio::select! {
                Some(room) = async { Some(writer.as_ref()?.reserve().await) } => match (room, unwritten.take()) {
                    (Ok(room), Some(chunk)) => room.send(chunk),
                    _ => bail!("cannot write the output"),
                },
                chunk = async { input.as_mut()?.recv().await }, if wants_input => match chunk.transpose()? {
                    Some(chunk) => stream.write(chunk),
                    None => {
                        *input = None;
                        stream.close_input();
                    }
                },
                Some(()) = next_signal(resizes) => self.send_size(&stream),
                Some(()) = next_signal(interrupts) => self.interrupt(&stream)?,
                event = stream.next(), if unwritten.is_none() => match event? {
                    RunEvent::Started { offset, .. } => {
                        self.note_start(offset);
                        self.send_size(&stream);
                    }
                    RunEvent::Reconnected => self.send_size(&stream),
                    RunEvent::Output(chunk) => unwritten = Some(chunk),
                    RunEvent::Status(run) => self.tell_why_it_waits(&run),
                    RunEvent::InputTaken => {}
                    RunEvent::End(run) => return Ok(run),
                },
            }
        }
    }

    fn send_size(&self, stream: &RunStream) {
        if self.streams.resizes.is_some() {
            stream.send(&ToRun::Resize(terminal::size()));
        }
    }

    /// The first Ctrl-C interrupts the run, and the second ends this client.
    fn interrupt(&mut self, stream: &RunStream) -> Result<()> {
        if !stream.is_connected() {
            bail!("interrupted while the daemon was away");
        }
        if self.interrupted {
            std::process::exit(130);
        }
        self.interrupted = true;
        stream.send(&ToRun::Kill(SignalRequest {
            signal: Some("INT".into()),
            tree: true,
        }));
        Ok(())
    }

    fn note_start(&mut self, offset: u64) {
        self.first_offset = offset;
        if offset > 0 && self.late_start == LateStart::Warn {
            eprintln!("berth: the output starts at byte {offset}");
        }
    }

    fn tell_why_it_waits(&mut self, run: &Run) {
        let is_terminal = io::stderr().is_terminal();
        // A pause for lack of disk lasts until someone acts, so a script's log has to show it too.
        if let Some(why) = &run.status.paused
            && (is_terminal || why.starts_with(Reason::DiskLimit.as_str()))
        {
            eprint!("berth: run/{} is paused: {why}\r\n", run.metadata.name);
        }
        if !is_terminal {
            return;
        }
        if let Some(place) = run.status.queue_position
            && !self.told_of_queue
        {
            eprint!(
                "berth: {} is waiting for its turn, at place {place} in the queue\r\n",
                run.spec.conversation
            );
            self.told_of_queue = true;
        }
    }
}

async fn next_signal(signal: &mut Option<Signal>) -> Option<()> {
    signal.as_mut()?.recv().await
}
