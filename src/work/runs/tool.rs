//! The input and output of one of the supervisor's tools.

use std::sync::Arc;

use berth_specs::{Run, RunPhase};
use berth_supervisor::protocol::{Channel, Chunk};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

use super::{
    error::RunError,
    input::Input,
    live::Live,
    output::{Output, Piece},
};

/// How much of what a tool writes to stderr is kept as its error.
const MAX_ERRORS: usize = 4096;

/// A tool that has been started. Dropping this ends it.
pub struct ToolCall {
    pub live: Arc<Live>,
    pub output: Output,
}

impl ToolCall {
    pub(super) fn new(live: Arc<Live>) -> Self {
        live.claim();
        Self {
            output: Output::from_supervisor(live.clone(), 0),
            live,
        }
    }

    pub fn into_output(self) -> ToolOutput {
        ToolOutput {
            output: self.output,
            errors: Vec::new(),
        }
    }

    /// Gives the tool all of `source` and waits for it to succeed. If `source` fails, it sees no end of input.
    pub async fn feed<E: ToString>(
        self,
        source: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<u64, RunError> {
        let mut input = Input::new(self.live.clone());
        let mut output = self.into_output();
        let mut source = std::pin::pin!(source.fuse());
        let (mut size, mut open) = (0, true);
        loop {
            let wants_more = open && input.has_room() && !source.is_done();
            tokio::select! {
                done = output.next() => if done?.is_none() {
                    return Ok(size);
                },
                progress = input.progress(), if open => open = progress.is_some(),
                data = source.next(), if wants_more => match data {
                    Some(Ok(data)) => {
                        size += data.len() as u64;
                        input.push(Chunk::new(Channel::Stdin, &data));
                    }
                    Some(Err(error)) => return Err(RunError::Tool { why: error.to_string(), code: None }),
                    None => input.close(),
                },
            }
        }
    }
}

/// A tool's stdout. If it fails, what it wrote to stderr is the error.
pub struct ToolOutput {
    output: Output,
    errors: Vec<u8>,
}

impl ToolOutput {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Bytes>, RunError> {
        loop {
            match self.output.next().await? {
                Piece::Data(chunk) if chunk.channel() == Channel::Stdout => {
                    return Ok(Some(chunk.into_tagged().slice(1..)));
                }
                Piece::Data(chunk) => {
                    let room = MAX_ERRORS - self.errors.len();
                    self.errors.extend(chunk.data().iter().take(room));
                }
                Piece::End(run) if run.status.exit_code == Some(0) => return Ok(None),
                Piece::End(run) => return Err(self.failure(run)),
            }
        }
    }

    fn failure(&self, run: Arc<Run>) -> RunError {
        if matches!(run.status.phase, RunPhase::Refused | RunPhase::Lost) {
            return RunError::Failed(run);
        }
        let errors = String::from_utf8_lossy(&self.errors);
        let why = match errors.trim().trim_start_matches("berth: ") {
            "" => "it was ended",
            said => said,
        };
        RunError::Tool {
            why: why.into(),
            code: run.status.exit_code,
        }
    }
}
