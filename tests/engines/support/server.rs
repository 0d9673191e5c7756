//! A server of the test's own on loopback. It serves a folder, echoes tunnels, and stands in for models.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use axum::body::Body;
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::*;

#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    folder: PathBuf,
    /// Each request so far: its first line, its headers and its body.
    seen: Arc<Mutex<Vec<String>>>,
}

impl Server {
    pub fn start(folder: &Path) -> Self {
        Self::on("127.0.0.1:0", folder)
    }

    pub fn on(address: &str, folder: &Path) -> Self {
        let listener = std::net::TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            folder: folder.into(),
            seen: Arc::default(),
        };
        let serving = server.clone();
        in_background(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let server = serving.clone();
                let service = service_fn(move |request| server.clone().answer(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service)
                        .with_upgrades(),
                );
            }
        });
        server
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
        let body = body.collect().await?.to_bytes();
        self.seen.lock().push(format!(
            "{} {} {:?} {}",
            head.method,
            head.uri,
            head.headers,
            String::from_utf8_lossy(&body)
        ));
        let events = |events: Vec<Value>| {
            let stream: String = events
                .iter()
                .map(|event| format!("event: {}\ndata: {event}\n\n", text(&event["type"])))
                .collect();
            Response::builder()
                .header("content-type", "text/event-stream")
                .body(stream.into())
        };
        let response = match head.uri.path() {
            _ if head.method == "CONNECT" => {
                tokio::spawn(async {
                    let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.ok()?));
                    tokio::io::copy(&mut from, &mut to).await.ok()
                });
                Ok(Response::default())
            }
            "/v1/messages" => events(claude_reply()),
            "/v1/responses" => events(codex_reply()),
            "/endless" => Ok(Response::new(Body::from_stream(
                futures_util::stream::repeat_with(|| std::io::Result::Ok(vec![b'x'; 4096])),
            ))),
            path => match fs::read(self.folder.join(&path[1..])) {
                Ok(file) => Ok(Response::new(file.into())),
                Err(_) => Response::builder().status(404).body(Body::empty()),
            },
        };
        Ok(response.unwrap())
    }
}

fn claude_reply() -> Vec<Value> {
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let id = format!("msg_{}", fastrand::u64(..));
    vec![
        json!({"type": "message_start", "message": {"id": id, "type": "message", "role": "assistant", "model": "stand-in", "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "noted"}}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn codex_reply() -> Vec<Value> {
    let item = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "noted"}]});
    vec![
        json!({"type": "response.created", "response": {"id": "1"}}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": "1"}}),
    ]
}
