//! Carries a client's input to a run.

use std::{sync::Arc, time::Duration};

use berth_supervisor::protocol::{Chunk, Finish, Message, Outbox, Purpose, Stream};

use super::live::Live;

/// Input waits here while its run is queued or parked.
pub struct Input {
    live: Arc<Live>,
    stream: Option<Stream>,
    /// How much input the run had before this began, once the supervisor has said.
    base: Option<u64>,
    /// Whether it has said so on this stream, which is where sending starts again.
    is_in_step: bool,
    outbox: Outbox,
    closing: bool,
}

impl Input {
    pub fn new(live: Arc<Live>) -> Self {
        Self {
            live,
            stream: None,
            base: None,
            is_in_step: false,
            outbox: Outbox::default(),
            closing: false,
        }
    }

    pub fn has_room(&self) -> bool {
        self.outbox.has_room()
    }

    pub fn push(&mut self, chunk: Chunk) {
        if chunk.size() > 0 {
            self.outbox.push(chunk);
        }
    }

    /// Ends the run's input after what has been pushed.
    pub fn close(&mut self) {
        self.closing = true;
    }

    /// Sends what has been pushed, and returns when the run has had more: with how much it has had in all.
    /// Returns `None` once nothing more can be sent this way. Safe to cancel.
    pub async fn progress(&mut self) -> Option<u64> {
        loop {
            if self.stream.is_none() {
                let run = self.live.run().metadata.name.to_string();
                self.stream = Some(self.live.link().await?.open(Purpose::Input { run }));
                self.is_in_step = false;
            }
            let stream = self.stream.as_mut()?;
            if self.is_in_step {
                self.live.until(|run| run.status.parked.is_none()).await;
                while let Some(chunk) = self.outbox.next_unsent() {
                    stream.send(Message::Data(chunk));
                }
                if self.closing {
                    stream.send(Message::Finish(Finish::Done));
                }
            }
            match stream.recv().await {
                Some(Message::Ack(offset)) => {
                    let ours = offset.saturating_sub(*self.base.get_or_insert(offset));
                    if !std::mem::replace(&mut self.is_in_step, true) {
                        self.outbox.rewind(ours).ok()?;
                    }
                    self.outbox.acknowledge(ours);
                    return Some(offset);
                }
                // A Pod's connection can break and come back while the daemon stays up.
                None if stream.is_cut() => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    self.stream = None;
                }
                _ => return None,
            }
        }
    }
}
