//! Requests to the API. Each has a connection of its own.

use std::{
    error::Error,
    fmt::Display,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_specs::{Event, Key, Timestamp, json::to_json};
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use hyper::{Method, Request, Response, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::AsyncBufRead;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, client::IntoClientRequest, protocol::WebSocketConfig},
};
use tokio_util::io::StreamReader;

use crate::{
    api::{Items, ROOT, Status},
    body::{Body, body_of},
    error::{ClientError, Result},
    transport::{Connection, Tls, Transport},
};

/// How reading an answer fails when the daemon has broken it off.
const BROKEN_OFF: io::ErrorKind = io::ErrorKind::ConnectionAborted;
const JSON: &str = "application/json";

pub type Socket = WebSocketStream<Connection>;

/// A client of one daemon. Every path that it takes lies under [`ROOT`], such as `conversations/eng`.
#[derive(Clone)]
pub struct ApiClient {
    transport: Arc<Transport>,
}

/// A path with a query. Pairs whose value is `None` are left out.
pub fn path(path: impl Display, query: &[(&str, Option<String>)]) -> String {
    format!(
        "{path}?{}",
        serde_urlencoded::to_string(query).unwrap_or_default()
    )
}

/// `Some("true")` for a flag that is set.
pub fn flag(set: bool) -> Option<String> {
    set.then(|| "true".into())
}

impl ApiClient {
    /// Calls the daemon on its Unix socket, as the operator.
    pub fn unix(socket: impl Into<PathBuf>) -> Self {
        Self {
            transport: Arc::new(Transport::Unix(socket.into())),
        }
    }

    /// Calls the daemon at `https://HOST[:PORT]`, as whoever the token was made for. It trusts only the certificates
    /// in `ca_file`, or with none given the host's own.
    pub fn tls(url: &str, token: &str, ca_file: Option<&Path>) -> Result<Self> {
        let tls = Tls::new(url, token, ca_file)?;
        Ok(Self {
            transport: Arc::new(Transport::Tls(tls)),
        })
    }

    /// Sends a request. An answer that is no success becomes [`ClientError::Status`].
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Body,
    ) -> Result<Response<Incoming>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{ROOT}/{path}"))
            .header(header::HOST, self.transport.authority())
            .header(header::ACCEPT, accept)
            .body(body)
            .map_err(|error| cannot_ask(path, error))?;
        self.transport.authorize(request.headers_mut());
        let connection = TokioIo::new(self.transport.connect().await?);
        let (mut sender, connection) = http1::handshake(connection).await.map_err(not_sent)?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await.map_err(not_sent)?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(read_json::<Status>(response).await?.into())
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        read_json(self.send(Method::GET, path, JSON, body_of("")).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let body = body_of(to_json(body));
        read_json(self.send(Method::POST, path, JSON, body).await?).await
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        read_json(
            self.send(Method::PUT, path, JSON, body_of(to_json(body)))
                .await?,
        )
        .await
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, JSON, body_of("")).await?;
        Ok(())
    }

    /// An answer's body, as it arrives.
    pub async fn stream(
        &self,
        path: &str,
        accept: &str,
    ) -> Result<impl AsyncBufRead + Send + Unpin + use<>> {
        let response = self.send(Method::GET, path, accept, body_of("")).await?;
        let broken_off = |_| io::Error::new(BROKEN_OFF, "the daemon broke off its answer");
        Ok(StreamReader::new(
            response.into_data_stream().map_err(broken_off),
        ))
    }

    /// Finds out why reading a [`stream`](Self::stream) failed with `error`. An answer that breaks off cannot say
    /// why, so the daemon leaves an event of `reason` on `object`, whose message is `prefix` and the cause.
    pub async fn explain(
        &self,
        error: io::Error,
        object: &Key,
        reason: &str,
        prefix: &str,
    ) -> io::Error {
        if error.kind() != BROKEN_OFF {
            return error;
        }
        let events = path(
            "events",
            &[("fieldSelector", Some(format!("object={object}")))],
        );
        let Ok(Items::<Event> { items }) = self.get(&events).await else {
            return error;
        };
        for event in items.iter().rev() {
            if event.reason == reason
                && Timestamp::now().since(event.time).as_secs() < 10
                && let Some(cause) = event.message.strip_prefix(prefix)
            {
                return io::Error::other(cause);
            }
        }
        error
    }

    pub(crate) async fn socket(&self, path: &str) -> Result<Socket> {
        let mut request = format!("ws://{}{ROOT}/{path}", self.transport.authority())
            .into_client_request()
            .map_err(|error| cannot_ask(path, error))?;
        self.transport.authorize(request.headers_mut());
        let config = WebSocketConfig::default().read_buffer_size(64 << 10);
        let connection = self.transport.connect().await?;
        match tokio_tungstenite::client_async_with_config(request, connection, Some(config)).await {
            Ok((socket, _)) => Ok(socket),
            Err(tungstenite::Error::Http(response)) => {
                let code = response.status();
                let body = response.body().as_deref().unwrap_or_default();
                let status = serde_json::from_slice(body)
                    .unwrap_or_else(|_| Status::new(code.as_u16(), "Unknown", code));
                Err(ClientError::Status(status))
            }
            Err(error) => Err(ClientError::NoAnswer(error.to_string().into())),
        }
    }
}

/// Reads the whole of an answer.
pub async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = response.collect().await.map_err(ClientError::BrokenOff)?;
    serde_json::from_slice(&body.to_bytes()).map_err(ClientError::Unreadable)
}

fn cannot_ask(path: &str, why: impl Display) -> ClientError {
    ClientError::Invalid(format!("cannot ask for {path}: {why}"))
}

fn not_sent(error: hyper::Error) -> ClientError {
    match error.source() {
        Some(cause) if error.is_user() => ClientError::RequestBody(cause.to_string()),
        _ => ClientError::NoAnswer(error.into()),
    }
}
