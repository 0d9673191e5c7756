//! Frames: a length, a stream, a type and a payload. Numbers are big-endian.
//!
//! ```text
//! | length of the payload: u32 | stream: u32 | type: u8 | payload |
//! ```

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::codec::Decoder;

use super::{Control, Finish, Purpose};

const HEADER: usize = 9;
/// The most bytes in one [`Chunk`].
pub const MAX_CHUNK: usize = 256 << 10;
/// The largest payload. A greeting lists every live run, and a launch holds a command and its variables.
const MAX_PAYLOAD: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
}

/// Some bytes of one channel, behind one byte that names the channel. The API's WebSocket messages have
/// the same shape, so the daemon passes chunks on as they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk(Bytes);

impl Chunk {
    pub fn new(channel: Channel, data: &[u8]) -> Self {
        Self([&[channel as u8], data].concat().into())
    }

    /// `None` unless `tagged` starts with a channel's number.
    pub fn from_tagged(tagged: Bytes) -> Option<Self> {
        tagged
            .first()
            .is_some_and(|&channel| channel <= Channel::Stderr as u8)
            .then_some(Self(tagged))
    }

    pub fn into_tagged(self) -> Bytes {
        self.0
    }

    pub fn channel(&self) -> Channel {
        [Channel::Stdin, Channel::Stdout, Channel::Stderr][usize::from(self.0[0])]
    }

    pub fn data(&self) -> &[u8] {
        &self.0[1..]
    }

    /// How far this chunk moves a stream's offset.
    pub fn size(&self) -> u64 {
        self.data().len() as u64
    }
}

/// Where chunks are read into, so that they need no copy afterwards.
#[derive(Debug, Default)]
pub struct ChunkBuffer(BytesMut);

impl ChunkBuffer {
    /// Room for the next chunk's data.
    pub fn room(&mut self, channel: Channel) -> impl BufMut {
        self.0.clear();
        if self.0.capacity() < MAX_CHUNK / 4 {
            self.0.reserve(MAX_CHUNK + 1);
        }
        self.0.put_u8(channel as u8);
        let room = (self.0.capacity() - 1).min(MAX_CHUNK);
        (&mut self.0).limit(room)
    }

    /// What was put in the room, if anything was.
    pub fn take(&mut self) -> Option<Chunk> {
        (self.0.len() > 1).then(|| Chunk(self.0.split().freeze()))
    }

    /// The next bytes of `reader`, or `None` at its end. Safe to cancel.
    pub async fn read(
        &mut self,
        reader: &mut (impl AsyncRead + Unpin),
        channel: Channel,
    ) -> io::Result<Option<Chunk>> {
        reader.read_buf(&mut self.room(channel)).await?;
        Ok(self.take())
    }
}

#[derive(Clone, Debug)]
pub enum Message {
    Control(Control),
    Open(Purpose),
    Data(Chunk),
    /// Everything before this offset has been dealt with.
    Ack(u64),
    Finish(Finish),
    /// The sender has dropped the stream.
    Close,
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub stream: u32,
    pub message: Message,
}

impl Frame {
    /// The header and the payload, apart, so that data is written without being copied.
    pub fn encode(self) -> ([u8; HEADER], Bytes) {
        fn json(value: &impl Serialize) -> Bytes {
            // Only a path that is not UTF-8 fails, and the peer skips the empty message.
            serde_json::to_vec(value).unwrap_or_default().into()
        }
        let (kind, payload) = match self.message {
            Message::Control(control) => (0, json(&control)),
            Message::Open(purpose) => (1, json(&purpose)),
            Message::Data(chunk) => (2, chunk.0),
            Message::Ack(offset) => (3, Bytes::copy_from_slice(&offset.to_be_bytes())),
            Message::Finish(finish) => (4, json(&finish)),
            Message::Close => (5, Bytes::new()),
        };
        let mut header = [0; HEADER];
        let mut fields = &mut header[..];
        fields.put_u32(payload.len() as u32);
        fields.put_u32(self.stream);
        fields.put_u8(kind);
        (header, payload)
    }
}

/// Cuts a byte stream into frames, and skips those that it does not understand.
#[derive(Debug, Default)]
pub struct Codec;

impl Decoder for Codec {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, source: &mut BytesMut) -> io::Result<Option<Frame>> {
        fn json<T: DeserializeOwned>(payload: &[u8]) -> Option<T> {
            serde_json::from_slice(payload).ok()
        }
        while let Some(mut header) = source.get(..HEADER) {
            let (length, stream, kind) =
                (header.get_u32() as usize, header.get_u32(), header.get_u8());
            if length > MAX_PAYLOAD {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "a frame is too long",
                ));
            }
            if source.len() < HEADER + length {
                // Memory follows the bytes that arrive, not the length that is claimed.
                source.reserve((HEADER + length - source.len()).min(MAX_CHUNK + HEADER));
                break;
            }
            source.advance(HEADER);
            let payload = source.split_to(length).freeze();
            let message = match kind {
                0 => json(&payload).map(Message::Control),
                1 => json(&payload).map(Message::Open),
                2 => Chunk::from_tagged(payload).map(Message::Data),
                3 => payload
                    .first_chunk()
                    .map(|offset| Message::Ack(u64::from_be_bytes(*offset))),
                4 => json(&payload).map(Message::Finish),
                5 => Some(Message::Close),
                _ => None,
            };
            if let Some(message) = message {
                return Ok(Some(Frame { stream, message }));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wire(stream: u32, message: Message) -> Vec<u8> {
        let (header, payload) = Frame { stream, message }.encode();
        [&header[..], &payload].concat()
    }

    #[test]
    fn a_frame_that_arrives_byte_by_byte_is_read_whole() {
        let chunk = Chunk::new(Channel::Stderr, b"oops");
        let mut source = BytesMut::new();
        let mut frames = Vec::new();
        for byte in wire(7, Message::Data(chunk.clone())) {
            source.put_u8(byte);
            frames.extend(Codec.decode(&mut source).unwrap());
        }
        assert!(
            matches!(&frames[..], [Frame { stream: 7, message: Message::Data(read) }] if *read == chunk)
        );
    }

    #[test]
    fn frames_and_messages_from_a_newer_peer_are_skipped() {
        let mut source =
            BytesMut::from(&b"\0\0\0\x01\0\0\0\0\x63x\0\0\0\x10\0\0\0\0\0{\"type\":\"Later\"}"[..]);
        source.extend(wire(3, Message::Ack(9)));
        assert!(matches!(
            Codec.decode(&mut source),
            Ok(Some(Frame {
                stream: 3,
                message: Message::Ack(9)
            }))
        ));
    }

    #[test]
    fn a_claimed_length_neither_allocates_nor_passes_the_limit() {
        let mut source = BytesMut::from(&b"\0\xff\xff\xff\0\0\0\0\x02"[..]);
        assert!(Codec.decode(&mut source).unwrap().is_none());
        assert!(source.capacity() < 2 * MAX_CHUNK);
        assert!(
            Codec
                .decode(&mut BytesMut::from(&[0xff; HEADER][..]))
                .is_err()
        );
    }
}
