//! Many streams over one connection. A stream whose reader is slow holds up no other.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use bytes::{Buf, BytesMut};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
    sync::mpsc,
    task::JoinHandle,
};
use tokio_util::codec::FramedRead;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Codec, Control, Frame, Message, Outbox, Purpose};

/// What may wait unread in one stream. A peer that keeps to its window stays far below this.
const MAX_UNREAD: usize = 8 << 20;
/// How many streams the peer may have open.
const MAX_STREAMS: usize = 4096;

#[derive(Debug)]
struct Inbox {
    messages: mpsc::UnboundedSender<Message>,
    unread: Arc<AtomicUsize>,
    _closes: DropGuard,
}

#[derive(Debug)]
struct Shared {
    frames: mpsc::UnboundedSender<Frame>,
    /// `None` once the connection has ended.
    inboxes: Mutex<Option<HashMap<u32, Inbox>>>,
    next_stream: AtomicU32,
}

/// The sending side of a connection. Whatever is sent after the connection has ended is dropped.
#[derive(Clone, Debug)]
pub struct Link(Arc<Shared>);

/// The receiving side of a connection. Streams get their messages only while [`next`](Self::next) is
/// polled, and dropping this ends them all.
pub struct Incoming {
    link: Link,
    frames: FramedRead<Box<dyn AsyncRead + Send + Unpin>, Codec>,
    writer: JoinHandle<io::Result<()>>,
}

/// What the peer has started.
#[derive(Debug)]
pub enum Request {
    Control(Control),
    Open(Purpose, Stream),
}

/// The two halves of a byte stream to the peer.
pub struct Connection(
    Box<dyn AsyncRead + Send + Unpin>,
    Box<dyn AsyncWrite + Send + Unpin>,
);

impl From<UnixStream> for Connection {
    fn from(socket: UnixStream) -> Self {
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, Outbox::WINDOW as usize).ok();
        let (reader, writer) = socket.into_split();
        Self(Box::new(reader), Box::new(writer))
    }
}

impl Connection {
    pub fn over(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self(Box::new(reader), Box::new(writer))
    }

    /// Speaks the protocol. The supervisor numbers its streams evenly, and the daemon oddly.
    pub fn speak(self, is_supervisor: bool) -> (Link, Incoming) {
        let (frames, queued) = mpsc::unbounded_channel();
        let next_stream = AtomicU32::new(if is_supervisor { 2 } else { 1 });
        let link = Link(Arc::new(Shared {
            frames,
            inboxes: Mutex::new(Some(HashMap::new())),
            next_stream,
        }));
        let incoming = Incoming {
            link: link.clone(),
            frames: FramedRead::new(self.0, Codec),
            writer: tokio::spawn(write_frames(queued, self.1)),
        };
        (link, incoming)
    }
}

/// Small frames that are ready together share one write; large ones are written without a copy.
async fn write_frames(
    mut queued: mpsc::UnboundedReceiver<Frame>,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let (mut frames, mut pending) = (Vec::new(), BytesMut::new());
    while queued.recv_many(&mut frames, 64).await > 0 {
        for (header, payload) in frames.drain(..).map(Frame::encode) {
            pending.extend_from_slice(&header);
            if payload.len() < 4096 {
                pending.extend_from_slice(&payload);
            } else {
                writer
                    .write_all_buf(&mut (&mut pending).chain(payload))
                    .await?;
            }
        }
        writer.write_all_buf(&mut pending).await?;
        writer.flush().await?;
    }
    Ok(())
}

impl Link {
    pub fn send(&self, control: Control) {
        self.send_on(0, Message::Control(control));
    }

    pub fn open(&self, purpose: Purpose) -> Stream {
        let stream = self.register(self.0.next_stream.fetch_add(2, Relaxed));
        stream.send(Message::Open(purpose));
        stream
    }

    fn send_on(&self, stream: u32, message: Message) {
        self.0.frames.send(Frame { stream, message }).ok();
    }

    fn register(&self, id: u32) -> Stream {
        let (sender, messages) = mpsc::unbounded_channel();
        let unread = Arc::<AtomicUsize>::default();
        let closed = CancellationToken::new();
        let closes = closed.clone().drop_guard();
        if let Some(inboxes) = self.0.inboxes.lock().as_mut() {
            inboxes.insert(
                id,
                Inbox {
                    messages: sender,
                    unread: unread.clone(),
                    _closes: closes,
                },
            );
        }
        Stream {
            id,
            link: self.clone(),
            messages,
            unread,
            closed,
        }
    }

    fn forget(&self, id: u32) -> bool {
        self.0
            .inboxes
            .lock()
            .as_mut()
            .is_some_and(|inboxes| inboxes.remove(&id).is_some())
    }
}

impl Incoming {
    /// The peer's next request, or `None` once it has hung up. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Option<Request>> {
        let broken = |rule| io::Error::new(io::ErrorKind::InvalidData, rule);
        while let Some(Frame { stream, message }) = self.frames.next().await.transpose()? {
            let guard = self.link.0.inboxes.lock();
            let Some(inboxes) = guard.as_ref() else { break };
            match (message, inboxes.get(&stream)) {
                (Message::Control(control), _) => return Ok(Some(Request::Control(control))),
                (Message::Open(purpose), None) if inboxes.len() < MAX_STREAMS => {
                    drop(guard);
                    return Ok(Some(Request::Open(purpose, self.link.register(stream))));
                }
                (Message::Open(_), _) => self.link.send_on(stream, Message::Close),
                (Message::Close, _) => {
                    drop(guard);
                    self.link.forget(stream);
                }
                (message, Some(inbox)) => {
                    if inbox.unread.fetch_add(weight(&message), Relaxed) > MAX_UNREAD {
                        return Err(broken("the peer ignores flow control"));
                    }
                    inbox.messages.send(message).ok();
                }
                (_, None) => {}
            }
        }
        Ok(None)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.writer.abort();
        self.link.0.inboxes.lock().take();
    }
}

fn weight(message: &Message) -> usize {
    size_of::<Message>()
        + if let Message::Data(chunk) = message {
            chunk.data().len()
        } else {
            0
        }
}

/// One stream. Dropping it tells the peer.
#[derive(Debug)]
pub struct Stream {
    id: u32,
    link: Link,
    messages: mpsc::UnboundedReceiver<Message>,
    closed: CancellationToken,
    unread: Arc<AtomicUsize>,
}

impl Stream {
    pub fn send(&self, message: Message) {
        self.link.send_on(self.id, message);
    }

    /// Ends once the stream is closed, from either side, whether or not anyone reads it.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.closed.clone().cancelled_owned()
    }

    /// Whether the whole connection has ended, and not just this stream.
    pub fn is_cut(&self) -> bool {
        self.link.0.inboxes.lock().is_none()
    }

    /// The next message, or `None` once the peer has dropped the stream or the connection has ended.
    pub async fn recv(&mut self) -> Option<Message> {
        std::future::poll_fn(|context| self.poll_recv(context)).await
    }

    pub(super) fn poll_recv(&mut self, context: &mut Context) -> Poll<Option<Message>> {
        let taken = |message: &Message| _ = self.unread.fetch_sub(weight(message), Relaxed);
        self.messages
            .poll_recv(context)
            .map(|message| message.inspect(taken))
    }

    /// Like [`recv`](Self::recv) on a stream that may be absent. A stream that ends is taken away.
    pub async fn recv_from(slot: &mut Option<Self>) -> Message {
        if let Some(stream) = slot {
            match stream.recv().await {
                Some(message) => return message,
                None => *slot = None,
            }
        }
        std::future::pending().await
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.link.forget(self.id) {
            self.send(Message::Close);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Channel, Chunk, MAX_CHUNK},
        *,
    };

    #[tokio::test]
    async fn a_peer_that_ignores_its_window_is_cut_off() {
        let (ours, theirs) = tokio::net::UnixStream::pair().unwrap();
        let (_link, mut incoming) = Connection::from(ours).speak(false);
        let (peer, _peer_incoming) = Connection::from(theirs).speak(true);
        let flood = peer.open(Purpose::Input { run: "one".into() });
        let chunk = Chunk::new(Channel::Stdout, &vec![0; MAX_CHUNK]);
        for _ in 0..64 {
            flood.send(Message::Data(chunk.clone()));
        }

        let _unread = incoming.next().await.unwrap();
        assert_eq!(
            incoming.next().await.unwrap_err().to_string(),
            "the peer ignores flow control"
        );
    }
}
