//! Reads a run's output, from its supervisor or from its log.

use std::{path::PathBuf, sync::Arc, time::Duration};

use berth_specs::Run;
use berth_supervisor::protocol::{Chunk, Finish, Message, Purpose, Stream};
use tokio::sync::oneshot;

use super::{
    error::{Expired, RunError},
    live::{Live, Order},
    log,
};

#[derive(Debug)]
pub enum Piece {
    Data(Chunk),
    End(Arc<Run>),
}

pub struct Output {
    offset: u64,
    source: Source,
}

enum Source {
    Supervisor(Tap),
    Log(log::Reader, Option<Arc<Live>>, Arc<Run>),
    Ended(Arc<Run>),
}

impl Output {
    /// The run must have been [claimed](Live::claim). Dropping this before the end kills the run.
    pub(super) fn from_supervisor(live: Arc<Live>, offset: u64) -> Self {
        Self {
            offset,
            source: Source::Supervisor(Tap {
                live,
                stream: None,
                acknowledged: offset,
                finished: None,
                expired: false,
            }),
        }
    }

    pub(super) async fn from_log(
        folder: PathBuf,
        run: Arc<Run>,
        live: Option<Arc<Live>>,
        offset: Option<u64>,
    ) -> Result<Self, RunError> {
        let reader = log::Reader::open(folder, offset).await?;
        Ok(Self {
            offset: reader.offset(),
            source: Source::Log(reader, live, run),
        })
    }

    /// An attached run keeps nothing once it has ended, so only a client that had it all may come back.
    pub(super) fn after_the_end(run: Arc<Run>, offset: u64) -> Result<Self, RunError> {
        match run.status.output_bytes {
            Some(size) if size != offset => Err(Expired {
                offset,
                oldest: size,
                newest: size,
            }
            .into()),
            _ => Ok(Self {
                offset,
                source: Source::Ended(run),
            }),
        }
    }

    /// Where the next piece starts. Offsets count stdout and stderr together.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Makes a log end where it now does, and not where its run does.
    pub fn stop_following(&mut self) {
        if let Source::Log(_, live, _) = &mut self.source {
            *live = None;
        }
    }

    /// The next piece. Asking for it says that the last one has been delivered. Safe to cancel.
    pub async fn next(&mut self) -> Result<Piece, RunError> {
        let piece = match &mut self.source {
            Source::Supervisor(tap) => tap.next(self.offset).await?,
            Source::Log(reader, live, run) => {
                follow(reader, self.offset, live.as_deref(), run).await?
            }
            Source::Ended(run) => Piece::End(run.clone()),
        };
        if let Piece::Data(chunk) = &piece {
            self.offset += chunk.size();
        }
        Ok(piece)
    }

    /// Reads to the end, and keeps nothing.
    pub(super) async fn discard(mut self) {
        loop {
            match self.next().await {
                Ok(Piece::Data(_)) => {}
                Err(RunError::Expired(Expired { oldest, .. })) => self.offset = oldest,
                _ => return,
            }
        }
    }
}

async fn follow(
    reader: &mut log::Reader,
    offset: u64,
    live: Option<&Live>,
    run: &Arc<Run>,
) -> Result<Piece, RunError> {
    // Subscribed first, so that no write after the look at the log is missed.
    let mut logged = live.map(|live| live.logged.subscribe());
    loop {
        // Looked at first too: a log is complete once its run has ended.
        let now = live.map_or_else(|| run.clone(), Live::run);
        match (reader.next().await?, live.zip(logged.as_mut())) {
            (Some(chunk), _) => return Ok(Piece::Data(chunk)),
            (None, Some((live, logged))) if !now.status.phase.is_final() => {
                tokio::select! {
                    _ = logged.changed() => {}
                    _ = live.ended() => {}
                }
            }
            (None, _) => match now.status.output_bytes {
                Some(newest) if newest != offset => {
                    return Err(Expired {
                        offset,
                        oldest: newest,
                        newest,
                    }
                    .into());
                }
                _ => return Ok(Piece::End(now)),
            },
        }
    }
}

/// The one reader of a supervisor's output. It opens its stream anew whenever the supervisor redials.
struct Tap {
    live: Arc<Live>,
    stream: Option<Stream>,
    acknowledged: u64,
    /// Held from the last byte until the reader is dropped.
    finished: Option<oneshot::Sender<()>>,
    /// A client that asks for what is gone has not abandoned the run.
    expired: bool,
}

impl Tap {
    async fn next(&mut self, offset: u64) -> Result<Piece, Expired> {
        while self.finished.is_none() {
            let Some(stream) = &mut self.stream else {
                let Some(link) = self.live.link().await else {
                    break;
                };
                let run = self.live.run().metadata.name.to_string();
                self.stream = Some(link.open(Purpose::Output { run, offset }));
                self.acknowledged = offset;
                self.expired = false;
                continue;
            };
            if std::mem::replace(&mut self.acknowledged, offset) != offset {
                stream.send(Message::Ack(offset));
            }
            let message = tokio::select! {
                biased;
                message = stream.recv() => message,
                _ = self.live.ended() => break,
            };
            match message {
                Some(Message::Data(chunk)) => return Ok(Piece::Data(chunk)),
                Some(Message::Finish(Finish::Expired { oldest, newest })) => {
                    (self.stream, self.expired) = (None, true);
                    return Err(Expired {
                        offset,
                        oldest,
                        newest,
                    });
                }
                Some(Message::Finish(finish)) => {
                    let (finished, passed_on) = oneshot::channel();
                    self.finished = Some(finished);
                    self.live.order(Order::Finished(finish, offset, passed_on));
                }
                Some(_) => {}
                None => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    self.stream = None;
                }
            }
        }
        Ok(Piece::End(self.live.ended().await))
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        if self.expired {
            self.live.unclaim();
        } else if self.finished.is_none() && !self.live.run().status.phase.is_final() {
            self.live.kill(None);
            // The next reader is made inside the task. A runtime that is shutting down drops the task unstarted,
            // and dropping a reader there would lead back here without end.
            let (live, offset) = (self.live.clone(), self.acknowledged);
            tokio::spawn(async move { Output::from_supervisor(live, offset).discard().await });
        }
    }
}
