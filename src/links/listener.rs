//! One container's socket, which lets in only the holder of its key.

use std::{
    collections::VecDeque,
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::PathBuf,
};

use berth_host::{files::unless_missing, hashing::digest};
use berth_supervisor::protocol::{KEY_LENGTH, SOCKET, TICKET};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    task::JoinSet,
};

/// How many callers may be waited on for a key. The one who has kept it waiting longest makes room.
const MAX_CALLERS: usize = 32;

pub struct Listener {
    folder: PathBuf,
    key_digest: String,
    socket: Option<UnixListener>,
}

impl Listener {
    pub fn open(folder: PathBuf, key: String) -> io::Result<Self> {
        let mut listener = Self {
            folder,
            key_digest: digest(&[&key]),
            socket: None,
        };
        listener.socket = Some(listener.bind()?);
        Ok(listener)
    }

    fn bind(&self) -> io::Result<UnixListener> {
        // A socket's path holds 107 bytes, so the folder is named by its descriptor.
        let folder = File::open(&self.folder)?;
        let socket = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd());
        unless_missing(fs::remove_file(&socket))?;
        let listener = UnixListener::bind(&socket)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    /// Waits for the supervisor, and stops listening until this is called again.
    pub async fn admit(&mut self) -> io::Result<UnixStream> {
        let listener = match self.socket.take() {
            Some(bound) => bound,
            None => self.bind()?,
        };
        let (mut callers, mut order) = (JoinSet::new(), VecDeque::new());
        loop {
            tokio::select! {
                biased;
                Some(caller) = callers.join_next() => if let Ok(Some(socket)) = caller {
                    return Ok(socket);
                },
                accepted = listener.accept() => {
                    order.push_back(callers.spawn(check_key(accepted?.0, self.key_digest.clone())));
                    if order.len() > MAX_CALLERS && let Some(oldest) = order.pop_front() {
                        oldest.abort();
                    }
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    pub fn withdraw_ticket(&self) -> io::Result<()> {
        unless_missing(fs::remove_file(self.folder.join(TICKET)))
    }
}

/// Digests are compared, so the time that this takes says nothing about the key.
async fn check_key(mut socket: UnixStream, key_digest: String) -> Option<UnixStream> {
    let mut key = [0; KEY_LENGTH];
    socket.read_exact(&mut key).await.ok()?;
    (digest(&[str::from_utf8(&key).ok()?]) == key_digest).then_some(socket)
}
