//! A stand-in socket in front of a real engine, which can be told to misbehave.

use std::{os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc, time::Duration};

use axum::body::Body;
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;

use super::*;

/// What to do with one request.
pub enum Fault {
    None,
    Status(u16),
    /// Answers, and never ends the body.
    Silence,
    /// Carries the request out only after this long, also if the caller has given up.
    Delay(f64),
    /// Carries the request out only once the token is cancelled.
    Until(CancellationToken),
    Rewrite(fn(&mut Value)),
}

type Rule = Box<dyn Fn(&str) -> Fault + Send>;

#[derive(Clone)]
pub struct Relay {
    engine: PathBuf,
    socket: PathBuf,
    rule: Arc<Mutex<Rule>>,
    /// Each request so far, as its method and path.
    pub seen: Arc<Mutex<Vec<String>>>,
}

impl Relay {
    /// Points the daemon at a socket that is not there until [`open`](Self::open).
    pub fn before(berth: &mut Berth) -> Self {
        Self::to(berth.engine, berth)
    }

    pub fn to(engine: &Engine, berth: &mut Berth) -> Self {
        let socket = berth.path("relay.sock");
        berth.env.push((
            "CONTAINER_HOST",
            format!("unix://{}", socket.display()).into(),
        ));
        Self {
            engine: engine.socket.clone(),
            socket,
            rule: Arc::new(Mutex::new(Box::new(|_| Fault::None))),
            seen: Arc::default(),
        }
    }

    pub fn open(self) -> Self {
        let (relay, listener) = (
            self.clone(),
            std::os::unix::net::UnixListener::bind(&self.socket).unwrap(),
        );
        fs::set_permissions(&self.socket, fs::Permissions::from_mode(0o666)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let serve = async move {
            let listener = UnixListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let relay = relay.clone();
                let service =
                    service_fn(move |request| tokio::spawn(relay.clone().answer(request)));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        };
        in_background(serve);
        self
    }

    pub fn rule(&self, rule: impl Fn(&str) -> Fault + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }

    pub fn count(&self, part: &str) -> usize {
        self.seen
            .lock()
            .iter()
            .filter(|request| request.contains(part))
            .count()
    }

    async fn answer(self, request: Request<Incoming>) -> Response<Body> {
        let line = format!("{} {}", request.method(), request.uri().path());
        let fault = self.rule.lock()(&line);
        self.seen.lock().push(line);
        let (head, body) = request.into_parts();
        let body = Body::from(body.collect().await.unwrap().to_bytes());
        match fault {
            Fault::Status(code) => {
                return Response::builder()
                    .status(code)
                    .body(Body::empty())
                    .unwrap();
            }
            Fault::Silence => {
                return Response::new(Body::from_stream(futures_util::stream::pending::<
                    std::io::Result<Vec<u8>>,
                >()));
            }
            Fault::Delay(seconds) => tokio::time::sleep(Duration::from_secs_f64(seconds)).await,
            Fault::Until(ref released) => released.cancelled().await,
            Fault::None | Fault::Rewrite(_) => {}
        }
        let socket = UnixStream::connect(&self.engine).await.unwrap();
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket))
            .await
            .unwrap();
        tokio::spawn(connection);
        let response = sender
            .send_request(Request::from_parts(head, body))
            .await
            .unwrap();
        let Fault::Rewrite(rewrite) = fault else {
            return response.map(Body::new);
        };
        let status = response.status();
        let mut json =
            serde_json::from_slice(&response.collect().await.unwrap().to_bytes()).unwrap();
        rewrite(&mut json);
        Response::builder()
            .status(status)
            .body(json.to_string().into())
            .unwrap()
    }
}
