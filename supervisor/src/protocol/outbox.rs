//! The sending half of flow control: bytes are kept until the receiver has dealt with them.

use std::collections::VecDeque;

use super::Chunk;

/// Chunks that are too small to deserve a frame of their own while they wait.
const SMALL: u64 = 4096;

#[derive(Debug, Default)]
pub struct Outbox {
    /// Each chunk with the offset of its first byte.
    chunks: VecDeque<(u64, Chunk)>,
    acknowledged: u64,
    sent: u64,
    end: u64,
    /// How many acknowledged bytes are kept all the same, for a receiver that lost some on the way.
    history: u64,
}

impl Outbox {
    /// How many bytes may be unacknowledged before the writer has to wait.
    pub const WINDOW: u64 = 1 << 20;
    /// The same, for chunks.
    pub const WINDOW_CHUNKS: usize = 1024;

    pub fn with_history(history: u64) -> Self {
        Self {
            history,
            ..Self::default()
        }
    }

    pub fn has_room(&self) -> bool {
        let waiting = self.chunks.len() - self.index_of(self.acknowledged);
        self.end - self.acknowledged < Self::WINDOW && waiting < Self::WINDOW_CHUNKS
    }

    pub fn push(&mut self, chunk: Chunk) {
        let size = chunk.size();
        match self.chunks.back_mut() {
            Some((at, last))
                if *at >= self.sent
                    && last.channel() == chunk.channel()
                    && last.size() + size <= SMALL =>
            {
                *last = Chunk::new(chunk.channel(), &[last.data(), chunk.data()].concat());
            }
            _ => self.chunks.push_back((self.end, chunk)),
        }
        self.end += size;
    }

    /// The next chunk that has not been sent.
    pub fn next_unsent(&mut self) -> Option<Chunk> {
        let (at, chunk) = self.chunks.get(self.index_of(self.sent))?;
        let skipped = (self.sent - at) as usize;
        self.sent = at + chunk.size();
        Some(if skipped == 0 {
            chunk.clone()
        } else {
            Chunk::new(chunk.channel(), &chunk.data()[skipped..])
        })
    }

    pub fn acknowledge(&mut self, offset: u64) {
        self.acknowledged = offset.clamp(self.acknowledged, self.sent);
        let keep_from = self.index_of(self.acknowledged.saturating_sub(self.history));
        let too_many = self
            .index_of(self.acknowledged)
            .saturating_sub(4 * Self::WINDOW_CHUNKS);
        self.chunks.drain(..keep_from.max(too_many));
    }

    /// Sends again from `offset`, or gives the range of offsets that would do.
    pub fn rewind(&mut self, offset: u64) -> Result<(), (u64, u64)> {
        let oldest = self.chunks.front().map_or(self.end, |(at, _)| *at);
        if !(oldest..=self.end).contains(&offset) {
            return Err((oldest, self.end));
        }
        (self.acknowledged, self.sent) = (offset, offset);
        Ok(())
    }

    /// The position of the chunk that holds the byte at `offset`.
    fn index_of(&self, offset: u64) -> usize {
        self.chunks
            .partition_point(|(at, chunk)| at + chunk.size() <= offset)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Channel, *};

    fn drain(outbox: &mut Outbox) -> Vec<u8> {
        std::iter::from_fn(|| outbox.next_unsent())
            .flat_map(|chunk| chunk.data().to_vec())
            .collect()
    }

    #[test]
    fn a_receiver_that_comes_and_goes_gets_every_byte_once() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut outbox, mut written, mut received) =
                (Outbox::default(), Vec::<u8>::new(), Vec::<u8>::new());
            for _ in 0..100 {
                match random.u8(..4) {
                    0 | 1 if outbox.has_room() => {
                        let data: Vec<u8> =
                            (0..random.usize(1..3000)).map(|_| random.u8(..)).collect();
                        written.extend(&data);
                        outbox.push(Chunk::new(
                            random.choice([Channel::Stdout, Channel::Stderr]).unwrap(),
                            &data,
                        ));
                    }
                    2 => {
                        received.extend(drain(&mut outbox));
                        outbox.acknowledge(random.u64(..=received.len() as u64));
                    }
                    _ => {
                        let in_flight = drain(&mut outbox);
                        received.extend(&in_flight[..random.usize(..=in_flight.len())]);
                        outbox.rewind(received.len() as u64).unwrap();
                    }
                }
            }
            received.extend(drain(&mut outbox));
            assert!(received == written, "seed {seed}");
        }
    }

    #[test]
    fn a_full_window_stops_the_writer_and_an_old_offset_is_refused() {
        let mut outbox = Outbox::default();
        outbox.push(Chunk::new(
            Channel::Stdout,
            &vec![0; Outbox::WINDOW as usize],
        ));
        assert!(!outbox.has_room());
        drain(&mut outbox);
        outbox.acknowledge(Outbox::WINDOW);
        assert!(outbox.has_room());
        assert_eq!(outbox.rewind(5), Err((Outbox::WINDOW, Outbox::WINDOW)));
    }
}
