//! Finds who is at the other end of a connection on the container's loopback.

use std::{collections::HashMap, fs, path::Path, time::Duration};

use parking_lot::Mutex;
use tokio::{net::TcpStream, time::Instant};

use super::tree::{Tree, processes, tree_of};

/// How long one reading of the kernel's table serves all who ask whether their client is still there.
const FRESH: Duration = Duration::from_millis(200);

/// A client's own port, and the one that it has connected to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer(u16, u16);

type Sockets = HashMap<Peer, u64>;

/// The inode of each socket that a process still has open.
fn open_sockets() -> Sockets {
    let read = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let port =
            |index: usize| u16::from_str_radix(fields.get(index)?.rsplit(':').next()?, 16).ok();
        let inode = fields.get(9)?.parse().ok().filter(|inode| *inode != 0)?;
        Some((Peer(port(1)?, port(2)?), inode))
    };
    let mut sockets = Sockets::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        sockets.extend(
            fs::read_to_string(table)
                .unwrap_or_default()
                .lines()
                .filter_map(read),
        );
    }
    sockets
}

impl Peer {
    pub fn of(socket: &TcpStream) -> Option<Self> {
        Some(Self(
            socket.peer_addr().ok()?.port(),
            socket.local_addr().ok()?.port(),
        ))
    }

    /// A client that has closed its socket and one that has only finished sending look alike on the wire.
    pub fn is_open(self) -> bool {
        static LAST: Mutex<Option<(Instant, Sockets)>> = Mutex::new(None);
        let mut last = LAST.lock();
        last.take_if(|(time, _)| time.elapsed() > FRESH);
        let (_, sockets) = last.get_or_insert_with(|| (Instant::now(), open_sockets()));
        sockets.contains_key(&self)
    }

    /// The run whose process has the socket open.
    pub fn tree(self) -> Option<Tree> {
        let socket = format!("socket:[{}]", open_sockets().get(&self)?);
        let has_socket = |pid: &_| {
            let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
                .into_iter()
                .flatten()
                .flatten();
            descriptors
                .any(|it| fs::read_link(it.path()).is_ok_and(|target| target == Path::new(&socket)))
        };
        let mut newest_first: Vec<_> = processes().filter(|pid| !pid.is_init()).collect();
        newest_first.reverse();
        newest_first.into_iter().find(has_socket).and_then(tree_of)
    }
}
