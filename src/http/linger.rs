//! Lets a client finish sending a body that was answered early.
//!
//! Otherwise the connection closes under it, and it sees a broken pipe in place of the answer.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Lingering(Option<Incoming>);

impl Lingering {
    pub fn new(body: Incoming) -> Self {
        Self(Some(body))
    }
}

impl Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0
            .as_mut()
            .map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let Some((mut rest, runtime)) = self
            .0
            .take()
            .filter(|body| !body.is_end_stream())
            .zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(async move {
                tokio::time::timeout(LINGER_TIMEOUT, async {
                    while let Some(Ok(_)) = rest.frame().await {}
                })
                .await
            });
        }
    }
}
