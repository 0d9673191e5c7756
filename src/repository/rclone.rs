//! A repository on any remote that rclone reaches. As restic does, this speaks HTTP/2 to a child's standard streams,
//! so no port is opened.

use std::{
    collections::VecDeque,
    io::{self, Read, Seek},
    ops::Range,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, StatusCode, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustic_core::{FileType, Id};
use serde::Deserialize;
use tokio::runtime::Handle;

use super::Shelf;

const TIMEOUT: Duration = Duration::from_mins(10);
/// A pack holds many files, and a request for each would take far longer than fetching it whole.
const KEPT_PACKS: usize = 4;

pub struct Rclone {
    child: Child,
    log: std::fs::File,
    runtime: Handle,
    sender: http2::SendRequest<Full<Bytes>>,
    packs: Mutex<VecDeque<(Id, Bytes)>>,
}

impl Rclone {
    /// It has the daemon's environment, and so that account's rclone config.
    pub fn start(remote: &str, folder: &Path) -> anyhow::Result<Self> {
        let ((ours, theirs), log, runtime) = (
            UnixStream::pair()?,
            tempfile::tempfile()?,
            Handle::current(),
        );
        let mut command = Command::new("rclone");
        command
            .args([
                "serve",
                "restic",
                "--stdio",
                "--b2-hard-delete",
                "--",
                remote,
            ])
            .current_dir(folder);
        command
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(log.try_clone()?);
        ours.set_nonblocking(true)?;
        let (sender, connection) = runtime.block_on(async {
            let socket = TokioIo::new(tokio::net::UnixStream::from_std(ours)?);
            anyhow::Ok(http2::handshake(TokioExecutor::new(), socket).await?)
        })?;
        runtime.spawn(connection);
        let child = command
            .spawn()
            .context("cannot run rclone, which has to be on the daemon's PATH")?;
        Ok(Self {
            child,
            log,
            runtime,
            sender,
            packs: Mutex::default(),
        })
    }

    /// `None` if there is no such file.
    fn call(&self, method: Method, path: &str, body: Bytes) -> io::Result<Option<Bytes>> {
        let request = Request::builder()
            .method(method)
            .uri(format!("http://rclone/{path}"));
        let request = request.header("accept", "application/vnd.x.restic.rest.v2");
        let exchange = async {
            let answer = self
                .sender
                .clone()
                .send_request(request.body(Full::new(body))?)
                .await?;
            match answer.status() {
                StatusCode::NOT_FOUND => Ok(None),
                status if status.is_success() => Ok(Some(answer.collect().await?.to_bytes())),
                status => anyhow::bail!("{status}"),
            }
        };
        let outcome = self
            .runtime
            .block_on(async { tokio::time::timeout(TIMEOUT, exchange).await? });
        outcome.map_err(|error| {
            io::Error::other(format!("rclone failed ({error}): {}", self.last_words()))
        })
    }

    fn last_words(&self) -> String {
        let (mut log, mut text) = (&self.log, String::new());
        log.rewind()
            .and_then(|()| log.read_to_string(&mut text))
            .ok();
        text.lines().last().unwrap_or_default().to_owned()
    }

    fn must_call(&self, method: Method, kind: FileType, id: &Id, body: Bytes) -> io::Result<Bytes> {
        let path = match kind {
            FileType::Config => "config".into(),
            _ => format!("{}/{}", kind.dirname(), id.to_hex().as_str()),
        };
        self.call(method, &path, body)?
            .ok_or_else(|| io::Error::other(format!("{path} is missing")))
    }
}

impl Drop for Rclone {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

impl Shelf for Rclone {
    fn has_config(&self) -> io::Result<bool> {
        Ok(self.call(Method::GET, "config", Bytes::new())?.is_some())
    }

    fn list(&self, kind: FileType) -> io::Result<Vec<(Id, u32)>> {
        #[derive(Deserialize)]
        struct Listed {
            name: String,
            size: u32,
        }
        let Some(answer) = self.call(Method::GET, &format!("{}/", kind.dirname()), Bytes::new())?
        else {
            return Err(io::Error::other(format!(
                "rclone cannot list it: {}",
                self.last_words()
            )));
        };
        let files: Vec<Listed> = serde_json::from_slice(&answer)?;
        Ok(files
            .into_iter()
            .filter_map(|file| Some((file.name.parse().ok()?, file.size)))
            .collect())
    }

    fn read(&self, kind: FileType, id: &Id, range: Option<Range<usize>>) -> io::Result<Bytes> {
        let fetch = || self.must_call(Method::GET, kind, id, Bytes::new());
        let Some(range) = range else {
            return fetch();
        };
        let mut packs = self.packs.lock();
        let kept = packs
            .iter()
            .position(|(kept, _)| kept == id)
            .and_then(|place| packs.remove(place));
        let pack = kept.map_or_else(fetch, |(_, pack)| Ok(pack))?;
        packs.push_front((*id, pack.clone()));
        packs.truncate(KEPT_PACKS);
        let part = pack
            .get(range)
            .ok_or_else(|| io::Error::other(format!("the pack {id} is cut short")))?;
        Ok(pack.slice_ref(part))
    }

    fn write(&self, kind: FileType, id: &Id, content: Bytes) -> io::Result<()> {
        self.must_call(Method::POST, kind, id, content).map(drop)
    }

    fn remove(&self, kind: FileType, id: &Id) -> io::Result<()> {
        self.must_call(Method::DELETE, kind, id, Bytes::new())
            .map(drop)
    }
}
