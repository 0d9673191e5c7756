//! A server of the test's own on loopback. It serves a folder, echoes tunnels and credentials, and stands in for
//! models and for a git host.

use std::{
    io::Write,
    net::SocketAddr,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
};

use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use berthd::authority::{Authority, tls_server};
use futures_util::{SinkExt, StreamExt, stream};
use http_body_util::BodyExt;
use hyper::{
    Request, Response,
    body::Incoming,
    http::{request::Parts, response::Builder},
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::derive_accept_key, protocol::Role},
};

use super::*;

/// The only credential that a [secure](Server::secure) server's models and git accept.
pub const KEY: &str = "sk-real/0c4f1e+7a9b";

#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    folder: PathBuf,
    tls: Option<TlsAcceptor>,
    /// Each request so far: its first line, its headers and its body.
    seen: Arc<Mutex<Vec<String>>>,
}

impl Server {
    pub fn start(folder: &Path) -> Self {
        Self::on("127.0.0.1:0", folder)
    }

    pub fn on(address: &str, folder: &Path) -> Self {
        Self::listen(address, folder, None)
    }

    /// Serves `names` with TLS, on port 443 of a loopback address of its own.
    pub fn secure(authority: &Authority, names: &[&str], folder: &Path) -> Self {
        let (certificate, key) = authority.issue(names).unwrap();
        let config = tls_server().unwrap().with_no_client_auth();
        let mut config = config
            .with_single_cert(vec![certificate.into()], key.into())
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let address = format!(
            "127.{}.{}.{}:443",
            fastrand::u8(1..128),
            fastrand::u8(..),
            fastrand::u8(1..255)
        );
        Self::listen(&address, folder, Some(Arc::new(config).into()))
    }

    fn listen(address: &str, folder: &Path, tls: Option<TlsAcceptor>) -> Self {
        let listener = std::net::TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            folder: folder.into(),
            tls,
            seen: Arc::default(),
        };
        let serving = server.clone();
        in_background(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let server = serving.clone();
                socket.set_nodelay(true).ok();
                tokio::spawn(async move {
                    match server.tls.clone() {
                        Some(tls) => server.serve(tls.accept(socket).await.ok()?).await,
                        None => server.serve(socket).await,
                    }
                });
            }
        });
        server
    }

    async fn serve(
        self,
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Option<()> {
        let service = service_fn(move |request| self.clone().answer(request));
        auto::Builder::new(TokioExecutor::new())
            .serve_connection_with_upgrades(TokioIo::new(socket), service)
            .await
            .ok()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The requests since this was last called.
    pub fn take_requests(&self) -> String {
        std::mem::take(&mut *self.seen.lock()).join("\n")
    }

    async fn answer(self, mut request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let bytes = body.collect().await?.to_bytes();
        let body = String::from_utf8_lossy(&bytes);
        self.seen.lock().push(format!(
            "{} {} {:?} {:?} {body}",
            head.method, head.uri, head.version, head.headers
        ));
        let (path, answer) = (head.uri.path(), Response::builder());
        let is_guarded =
            self.tls.is_some() && (path.starts_with("/v1/") || path.starts_with("/git/"));
        let response = match path {
            _ if head.method == "CONNECT" => {
                tokio::spawn(async {
                    let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.ok()?));
                    tokio::io::copy(&mut from, &mut to).await.ok()
                });
                answer.body(Body::empty())
            }
            _ if is_guarded && !credential(&head).ends_with(KEY) => answer
                .status(401)
                .header("www-authenticate", "Basic")
                .body(Body::empty()),
            _ if head.headers.contains_key("sec-websocket-key") => {
                self.websocket(&head, upgrade).body(Body::empty())
            }
            "/v1/messages" => events(&models::claude(&body)),
            "/v1/responses" => events(&models::codex(&body)),
            "/endless" => answer.body(Body::from_stream(stream::repeat_with(|| {
                std::io::Result::Ok(vec![b'x'; 4096])
            }))),
            "/one-event" => answer.body(Body::from_stream(
                stream::iter([std::io::Result::Ok("data: first\n\n")]).chain(stream::pending()),
            )),
            "/redirect" => answer
                .status(307)
                .header("location", head.uri.query().unwrap())
                .body(Body::empty()),
            _ if path.starts_with("/echo") => echo(&head),
            _ if path.starts_with("/git/") => self.git(&head, &bytes),
            _ => match fs::read(self.folder.join(&path[1..])) {
                Ok(file) => answer.body(file.into()),
                Err(_) => answer.status(404).body(Body::empty()),
            },
        };
        Ok(response.unwrap())
    }

    /// At `/echo` it says the credential, in one message, and closes. Elsewhere it is Codex's model.
    fn websocket(self, head: &Parts, upgrade: OnUpgrade) -> Builder {
        let echoed = (head.uri.path() == "/echo").then(|| credential(head));
        tokio::spawn(async move {
            let socket = TokioIo::new(upgrade.await.ok()?);
            let mut socket = WebSocketStream::from_raw_socket(socket, Role::Server, None).await;
            if let Some(echoed) = echoed {
                socket.send(format!("<{echoed}>").into()).await.ok()?;
                return socket.close(None).await.ok();
            }
            while let Some(message) = socket.next().await {
                if let Message::Text(request) = message.ok()? {
                    self.seen.lock().push(request.to_string());
                    for event in models::codex(&request) {
                        socket.send(event.to_string().into()).await.ok()?;
                    }
                }
            }
            None
        });
        let accept = derive_accept_key(head.headers["sec-websocket-key"].as_bytes());
        Response::builder()
            .status(101)
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-accept", accept)
    }

    /// Git's own server, for the repositories in the folder.
    fn git(&self, head: &Parts, body: &[u8]) -> hyper::http::Result<Response<Body>> {
        let mut backend = Command::new("git");
        backend
            .args(["-c", "safe.directory=*", "http-backend"])
            .env("GIT_PROJECT_ROOT", &self.folder)
            .envs([
                ("GIT_HTTP_EXPORT_ALL", "1"),
                ("REMOTE_USER", "agent"),
                ("REQUEST_METHOD", head.method.as_str()),
                ("PATH_INFO", &head.uri.path()["/git".len()..]),
                ("QUERY_STRING", head.uri.query().unwrap_or_default()),
                ("CONTENT_TYPE", header(head, "content-type")),
            ]);
        let mut backend = backend
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        backend.stdin.take().unwrap().write_all(body).unwrap();
        let output = backend.wait_with_output().unwrap().stdout;
        let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
        let mut answer = Response::builder();
        for line in String::from_utf8_lossy(&output[..end]).lines() {
            let (name, value) = line.split_once(": ").unwrap();
            answer = answer.header(name, value);
        }
        answer.body(output[end + 4..].to_vec().into())
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers
        .get(name)
        .map_or("", |value| value.to_str().unwrap())
}

/// From whichever place the request has one.
fn credential(head: &Parts) -> String {
    let authorization = header(head, "authorization");
    match authorization.strip_prefix("Basic ") {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap(),
        None if head.headers.contains_key("x-api-key") => header(head, "x-api-key").into(),
        None if authorization.is_empty() => head.uri.query().unwrap_or_default().into(),
        None => authorization.into(),
    }
}

fn events(events: &[Value]) -> hyper::http::Result<Response<Body>> {
    let stream: String = events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", text(&event["type"])))
        .collect();
    Response::builder()
        .header("content-type", "text/event-stream")
        .body(stream.into())
}

/// Says the credential in a header and in the body: whole, compressed, or a byte at a time.
fn echo(head: &Parts) -> hyper::http::Result<Response<Body>> {
    let said = format!("<{}>", credential(head));
    let answer = Response::builder().header("x-echo", &said);
    match head.uri.path() {
        "/echo/gzip" => {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
            encoder.write_all(said.as_bytes()).unwrap();
            answer
                .header("content-encoding", "gzip")
                .body(encoder.finish().unwrap().into())
        }
        "/echo/split" => answer.body(Body::from_stream(stream::iter(said.into_bytes()).then(
            |byte| async move {
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
                std::io::Result::Ok(vec![byte])
            },
        ))),
        _ => answer.body(said.into()),
    }
}
