//! Carries a client's input to a run.

use std::sync::Arc;

use berth_image::protocol::{Chunk, Finish, Message, Outbox, Purpose, Stream};

use super::Live;

/// Input waits here while its run is queued or parked.
pub struct Input {
    live: Arc<Live>,
    stream: Option<Stream>,
    /// How much input the run had before this began, once the supervisor has said.
    base: Option<u64>,
    outbox: Outbox,
    closing: bool,
}

impl Input {
    pub fn new(live: Arc<Live>) -> Self {
        Self { live, stream: None, base: None, outbox: Outbox::default(), closing: false }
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
        if self.stream.is_none() {
            let run = self.live.run().metadata.name.to_string();
            self.stream = Some(self.live.link().await?.open(Purpose::Input { run }));
        }
        let stream = self.stream.as_mut()?;
        if self.base.is_some() {
            self.live.until(|run| run.status.parked.is_none()).await;
            std::iter::from_fn(|| self.outbox.next_unsent())
                .for_each(|chunk| stream.send(Message::Data(chunk)));
            if std::mem::take(&mut self.closing) {
                stream.send(Message::Finish(Finish::Done));
            }
        }
        let Message::Ack(offset) = stream.recv().await? else { return None };
        self.outbox.acknowledge(offset.saturating_sub(*self.base.get_or_insert(offset)));
        Some(offset)
    }
}
