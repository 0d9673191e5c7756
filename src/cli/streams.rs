//! The local input, output and signals that a run is joined to.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
};

use berth_client::{Channel, Chunk, MAX_CHUNK};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot},
};

use super::terminal;

type Sinks = [Box<dyn Write + Send>; 2];

/// What a run is joined to. Each side has a thread, since files and terminals cannot be polled.
pub struct Streams {
    pub input: Option<mpsc::Receiver<io::Result<Chunk>>>,
    /// Stdout and stderr, until there is something to write and their thread starts.
    sinks: Option<Sinks>,
    writer: Option<(mpsc::Sender<Chunk>, oneshot::Receiver<io::Result<()>>)>,
    pub resizes: Option<Signal>,
    pub interrupts: Option<Signal>,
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

    /// Where output goes. `None` once it has [finished](Self::finish).
    pub fn writer(&mut self) -> Option<&mpsc::Sender<Chunk>> {
        if let Some(sinks) = self.sinks.take() {
            self.writer = Some(write_in_thread(sinks));
        }
        self.writer.as_ref().map(|(chunks, _)| chunks)
    }

    /// Waits until all output is written.
    pub async fn finish(&mut self) -> io::Result<()> {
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

fn write_in_thread(sinks: Sinks) -> (mpsc::Sender<Chunk>, oneshot::Receiver<io::Result<()>>) {
    let (chunks, received) = mpsc::channel(8);
    let (done, written) = oneshot::channel();
    std::thread::spawn(move || done.send(write_all(received, sinks)));
    (chunks, written)
}

fn write_all(mut chunks: mpsc::Receiver<Chunk>, [mut stdout, mut stderr]: Sinks) -> io::Result<()> {
    let mut is_enlarged = false;
    while let Some(chunk) = chunks.blocking_recv() {
        // A pipe of the usual size would wake its reader several times for each large chunk.
        if chunk.size() > 64 << 10 && !is_enlarged {
            rustix::pipe::fcntl_setpipe_size(io::stdout(), 1 << 20).ok();
            is_enlarged = true;
        }
        if chunk.channel() == Channel::Stderr {
            stderr.write_all(chunk.data())?;
        } else {
            stdout.write_all(chunk.data())?;
        }
    }
    Ok(())
}
