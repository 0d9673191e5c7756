//! Runs of the supervisor's own tools.

use berth_engines::BINARY;
use berth_specs::{Run, RunPhase, RunRequest, Sender};
use berth_supervisor::{
    protocol::{Channel, Chunk},
    tools,
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

use super::{Input, Output, Piece, RunError, Runs};

impl Runs {
    /// A request to run one of [`tools`].
    pub fn tool_request(
        &self,
        arguments: &[&str],
        sender: Option<Sender>,
        stdin: bool,
    ) -> Result<RunRequest, RunError> {
        let program = self.supervisor.command(BINARY);
        let words = program
            .iter()
            .map(String::as_str)
            .chain([tools::COMMAND])
            .chain(arguments.iter().copied());
        let command = words
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map_err(|why| RunError::Tool { why, code: None })?;
        Ok(RunRequest {
            sender,
            stdin: Some(stdin),
            ..RunRequest::new(command)
        })
    }

    /// The streams of a tool's run that has just been started.
    pub fn tool(&self, run: std::sync::Arc<Run>) -> Result<Tool, RunError> {
        let input = Input::new(self.live(&run.metadata.name)?);
        Ok(Tool {
            input,
            output: ToolOutput {
                output: self.output(run, None)?,
                errors: Vec::new(),
            },
        })
    }
}

pub struct Tool {
    input: Input,
    pub output: ToolOutput,
}

impl Tool {
    /// Gives the tool all of `source` and waits for it to succeed. If `source` fails, it sees no end of input.
    pub async fn feed<E: ToString>(
        mut self,
        source: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<u64, RunError> {
        let (mut source, mut size, mut open) = (std::pin::pin!(source.fuse()), 0, true);
        loop {
            let wants_more = open && self.input.has_room() && !source.is_done();
            tokio::select! {
                done = self.output.next() => if done?.is_none() {
                    return Ok(size);
                },
                progress = self.input.progress(), if open => open = progress.is_some(),
                data = source.next(), if wants_more => match data {
                    Some(Ok(data)) => {
                        size += data.len() as u64;
                        self.input.push(Chunk::new(Channel::Stdin, &data));
                    }
                    Some(Err(error)) => return Err(RunError::Tool { why: error.to_string(), code: None }),
                    None => self.input.close(),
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
                Piece::Data(chunk) => self.errors.extend(
                    chunk
                        .data()
                        .iter()
                        .take(4096usize.saturating_sub(self.errors.len())),
                ),
                Piece::End(run) if run.status.exit_code == Some(0) => return Ok(None),
                Piece::End(run)
                    if matches!(run.status.phase, RunPhase::Refused | RunPhase::Lost) =>
                {
                    return Err(RunError::Failed(run));
                }
                Piece::End(run) => {
                    let said = String::from_utf8_lossy(&self.errors);
                    let why = Some(said.trim().trim_start_matches("berth: "))
                        .filter(|why| !why.is_empty())
                        .unwrap_or("it was ended");
                    return Err(RunError::Tool {
                        why: why.into(),
                        code: run.status.exit_code,
                    });
                }
            }
        }
    }
}
