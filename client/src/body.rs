//! A body that blocking code writes.

use std::{
    io::{self, Write},
    time::Duration,
};

use berth_supervisor::files::BUFFER;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use tokio::{
    runtime::Handle,
    sync::mpsc::{self, error::SendTimeoutError},
};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A body that is all there.
pub fn body_of(content: impl Into<Bytes>) -> Body {
    Full::new(content.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

/// A body that `write` makes on a thread of its own. A failure breaks it off, which no reader takes for its
/// end. So does a reader who takes nothing for `stall_timeout`.
pub fn body_from(
    stall_timeout: Duration,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Body {
    struct Pipe(mpsc::Sender<Bytes>, Duration);
    impl Write for Pipe {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            // The channel counts pieces, so large ones would let the writer run far ahead of the reader.
            let data = &data[..data.len().min(BUFFER)];
            match Handle::current()
                .block_on(self.0.send_timeout(Bytes::copy_from_slice(data), self.1))
            {
                Ok(()) => Ok(data.len()),
                Err(SendTimeoutError::Timeout(_)) => {
                    Err(io::Error::other("its reader has stalled"))
                }
                Err(SendTimeoutError::Closed(_)) => Err(io::ErrorKind::BrokenPipe.into()),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let (sender, mut pieces) = mpsc::channel(4);
    let written = tokio::task::spawn_blocking(move || write(&mut Pipe(sender, stall_timeout)));
    let verdict = stream::once(async { written.await?.map(|()| Bytes::new()) });
    let data = stream::poll_fn(move |context| pieces.poll_recv(context))
        .map(Ok)
        .chain(verdict);
    StreamBody::new(data.map_ok(Frame::data)).boxed_unsync()
}
