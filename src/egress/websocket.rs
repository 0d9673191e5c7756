//! Carries a connection on after an HTTP upgrade.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt, TryStreamExt};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message, Utf8Bytes,
        protocol::{Role, WebSocketConfig},
    },
};

use super::{
    container::{Container, Policy},
    credentials::Credentials,
    guard::Target,
    mask::Mask,
    request::RECHECK,
};

/// The largest message on a connection to a host that has a secret.
const MAX_MESSAGE: usize = 16 << 20;

/// It ends when the network's settings change, or a placeholder that opened it no longer counts.
pub async fn relay(
    near: OnUpgrade,
    far: OnUpgrade,
    container: Arc<Container>,
    target: Target,
    then: Policy,
    credentials: Credentials,
) {
    let Ok((near, far)) = tokio::try_join!(near, far) else {
        return;
    };
    let (mut near, mut far) = (TokioIo::new(near), TokioIo::new(far));
    let copy = async {
        if credentials.mask.is_empty() {
            tokio::io::copy_bidirectional(&mut near, &mut far)
                .await
                .ok();
        } else {
            relay_messages(near, far, &credentials.mask).await;
        }
    };
    let holds = |now: Policy| {
        now.network == then.network && credentials.still_count(&container, &now, &target)
    };
    let withdrawn = async {
        while container.policy().is_ok_and(holds) {
            tokio::time::sleep(RECHECK).await;
        }
    };
    tokio::select! {
        () = copy => {}
        () = withdrawn => {}
    }
}

/// Whole messages pass, so no split into frames hides a value. Each side's pings are answered here.
async fn relay_messages(near: TokioIo<Upgraded>, far: TokioIo<Upgraded>, mask: &Mask) {
    let config = Some(
        WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE))
            .read_buffer_size(16 << 10),
    );
    let (mut to_near, mut from_near) = WebSocketStream::from_raw_socket(near, Role::Server, config)
        .await
        .split();
    let (mut to_far, mut from_far) = WebSocketStream::from_raw_socket(far, Role::Client, config)
        .await
        .split();
    let outward = async {
        while let Ok(Some(message)) = from_near.try_next().await {
            if !message.is_pong() && to_far.send(message).await.is_err() {
                break;
            }
        }
    };
    let inward = async {
        while let Ok(Some(message)) = from_far.try_next().await {
            if let Some(message) = hidden(message, mask)
                && to_near.send(message).await.is_err()
            {
                break;
            }
        }
    };
    tokio::select! {
        () = outward => {}
        () = inward => {}
    }
}

fn hidden(message: Message, mask: &Mask) -> Option<Message> {
    let in_text =
        |text: Utf8Bytes| Utf8Bytes::try_from(mask.hide_all(text.into())).unwrap_or_default();
    match message {
        Message::Text(text) => Some(Message::Text(in_text(text))),
        Message::Binary(data) => Some(Message::Binary(mask.hide_all(data))),
        Message::Close(mut frame) => {
            if let Some(frame) = &mut frame {
                frame.reason = in_text(frame.reason.clone());
            }
            Some(Message::Close(frame))
        }
        Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => None,
    }
}
