//! The CLI's side of the API, over the daemon's Unix socket.

use std::{error::Error, io, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use axum::body::Body;
use berth_host::layout::Layout;
use berth_specs::{Event, Key, Timestamp, json::to_json};
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use hyper::{Method, Request, Response, body::Incoming, header};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::AsyncBufRead, net::UnixStream};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, protocol::WebSocketConfig},
};
use tokio_util::io::StreamReader;

use crate::wire::{Items, ROOT, Status};

/// How reading an answer fails when the daemon has broken it off.
const BROKEN_OFF: io::ErrorKind = io::ErrorKind::ConnectionAborted;

pub type Socket = WebSocketStream<UnixStream>;

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

/// A path under the API's root with a query. Pairs whose value is `None` are left out.
pub fn path(path: impl std::fmt::Display, query: &[(&str, Option<String>)]) -> String {
    format!(
        "{path}?{}",
        serde_urlencoded::to_string(query).unwrap_or_default()
    )
}

/// `Some("true")` for a flag that is set.
pub fn flag(set: bool) -> Option<String> {
    set.then(|| "true".into())
}

impl Client {
    pub fn new() -> Result<Self> {
        Ok(Self {
            socket: Layout::from_env()?.socket(),
        })
    }

    async fn connect(&self) -> Result<UnixStream> {
        UnixStream::connect(&self.socket)
            .await
            .map_err(|error| match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                    anyhow!(
                        "no daemon is listening on {}. Run: berth serve",
                        self.socket.display()
                    )
                }
                _ => anyhow!(
                    "cannot reach the daemon at {}: {error}",
                    self.socket.display()
                ),
            })
    }

    /// Sends a request. An answer that is no success becomes a [`Status`] error.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Body,
    ) -> Result<Response<Incoming>> {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?)).await?;
        tokio::spawn(connection);
        let request = Request::builder()
            .method(method)
            .uri(format!("{ROOT}/{path}"))
            .header(header::HOST, "berth")
            .header(header::ACCEPT, accept);
        let response =
            sender
                .send_request(request.body(body)?)
                .await
                .map_err(|error| match error.source() {
                    // The body could not be made, as when a file to send is unreadable.
                    Some(cause) if error.is_user() => anyhow!("{cause}"),
                    _ => anyhow!("the daemon did not answer: {:#}", anyhow::Error::new(error)),
                })?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(read::<Status>(response).await?.into())
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        read(
            self.send(Method::GET, path, "application/json", Body::empty())
                .await?,
        )
        .await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        read(
            self.send(Method::POST, path, "application/json", to_json(body).into())
                .await?,
        )
        .await
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, "application/json", Body::empty())
            .await
            .map(drop)
    }

    /// An answer's body, as it arrives.
    pub async fn stream(
        &self,
        path: &str,
        accept: &str,
    ) -> Result<impl AsyncBufRead + Send + Unpin + use<>> {
        let response = self.send(Method::GET, path, accept, Body::empty()).await?;
        let broken_off = |_| io::Error::new(BROKEN_OFF, "the daemon broke off its answer");
        Ok(StreamReader::new(
            response.into_data_stream().map_err(broken_off),
        ))
    }

    /// A [`stream`](Self::stream) that breaks off cannot say why, so the daemon leaves an event of `reason`, whose
    /// message is `prefix` and the cause.
    pub async fn explain(
        &self,
        error: io::Error,
        object: &Key,
        reason: &str,
        prefix: &str,
    ) -> anyhow::Error {
        let query = [("fieldSelector", Some(format!("object={object}")))];
        let is_recent = |event: &&Event| {
            event.reason == reason && Timestamp::now().since(event.time).as_secs() < 10
        };
        if error.kind() == BROKEN_OFF
            && let Ok(Items { items }) = self.get(&path("events", &query)).await
            && let Some(cause) = items
                .iter()
                .rev()
                .filter(is_recent)
                .find_map(|it| it.message.strip_prefix(prefix))
        {
            return anyhow!("{cause}");
        }
        error.into()
    }

    pub async fn socket(&self, path: &str) -> Result<Socket> {
        let url = format!("ws://berth{ROOT}/{path}");
        let config = WebSocketConfig::default().read_buffer_size(64 << 10);
        match tokio_tungstenite::client_async_with_config(url, self.connect().await?, Some(config))
            .await
        {
            Ok((socket, _)) => Ok(socket),
            Err(tungstenite::Error::Http(response)) => {
                let status = response
                    .body()
                    .as_deref()
                    .and_then(|body| serde_json::from_slice::<Status>(body).ok());
                Err(status
                    .unwrap_or_else(|| {
                        Status::new(response.status().as_u16(), "Unknown", response.status())
                    })
                    .into())
            }
            Err(error) => Err(anyhow!("the daemon did not answer: {error}")),
        }
    }
}

pub async fn read<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = response
        .collect()
        .await
        .context("the daemon broke off its answer")?
        .to_bytes();
    serde_json::from_slice(&body).context("cannot read the daemon's answer")
}
