//! A stream as an ordinary two-way byte pipe, for connections that need not outlive the link.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};
use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Channel, Chunk, Finish, MAX_CHUNK, Message, Stream};

/// How many bytes may be on their way in each direction.
const WINDOW: u64 = 512 << 10;
/// The same, for chunks.
const WINDOW_CHUNKS: usize = 1024;

#[derive(Debug)]
pub struct Tunnel {
    stream: Stream,
    unread: VecDeque<Bytes>,
    received: u64,
    consumed: u64,
    sent: u64,
    /// Where each chunk ends that the peer has not yet dealt with.
    in_flight: VecDeque<u64>,
    acknowledged: u64,
    /// Whether the peer has sent all that it will.
    finished: bool,
    broken: bool,
    is_delivered: Arc<AtomicBool>,
}

impl Tunnel {
    pub fn new(stream: Stream) -> Self {
        let (unread, in_flight) = Default::default();
        Self {
            stream,
            unread,
            received: 0,
            consumed: 0,
            sent: 0,
            in_flight,
            acknowledged: 0,
            finished: false,
            broken: false,
            is_delivered: Arc::new(true.into()),
        }
    }

    /// Says at any later time whether the peer has read all that was written.
    pub fn delivery(&self) -> impl Fn() -> bool + use<> {
        let is_delivered = self.is_delivered.clone();
        move || is_delivered.load(Relaxed)
    }

    /// Takes in what has arrived. Reading and writing share a task, so each wakes it for the other.
    fn pump(&mut self, context: &mut Context) {
        while !self.broken
            && let Poll::Ready(message) = self.stream.poll_recv(context)
        {
            match message {
                Some(Message::Data(chunk))
                    if self.received - self.consumed <= WINDOW
                        && self.unread.len() <= WINDOW_CHUNKS =>
                {
                    self.received += chunk.size();
                    self.unread.extend(
                        Some(chunk.into_tagged().slice(1..)).filter(|data| !data.is_empty()),
                    );
                }
                Some(Message::Ack(offset)) => {
                    self.acknowledged = offset.min(self.sent);
                    self.in_flight.retain(|end| *end > offset);
                    self.is_delivered.store(self.in_flight.is_empty(), Relaxed);
                }
                Some(Message::Finish(_)) => self.finished = true,
                _ => self.broken = true,
            }
            context.waker().wake_by_ref();
        }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.pump(context);
        let Some(next) = self.unread.front_mut() else {
            return match (self.finished, self.broken) {
                (true, _) => Poll::Ready(Ok(())),
                (_, true) => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
                _ => Poll::Pending,
            };
        };
        let data = next.split_to(next.len().min(buffer.remaining()));
        buffer.put_slice(&data);
        self.consumed += data.len() as u64;
        if self.unread.pop_front_if(|next| next.is_empty()).is_some() {
            self.stream.send(Message::Ack(self.consumed));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.pump(context);
        if self.broken {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        } else if self.sent - self.acknowledged >= WINDOW || self.in_flight.len() >= WINDOW_CHUNKS {
            return Poll::Pending;
        }
        let data = &data[..data.len().min(MAX_CHUNK)];
        let end = self.sent + data.len() as u64;
        self.sent = end;
        self.in_flight.push_back(end);
        self.is_delivered.store(false, Relaxed);
        self.stream
            .send(Message::Data(Chunk::new(Channel::Stdout, data)));
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.stream.send(Message::Finish(Finish::Done));
        Poll::Ready(Ok(()))
    }
}
