//! The messages that travel as JSON.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};
use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
};

use serde::{Deserialize, Serialize};

/// Part of every container's fingerprint. Raise it when new work needs a newer supervisor.
pub const VERSION: u32 = 2;

pub const KEY_LENGTH: usize = 64;

/// The daemon's socket, in the folder that the supervisor is given.
pub const SOCKET: &str = "sock";
/// The [`Ticket`], in the same folder.
pub const TICKET: &str = "ticket";
/// A copy of the host's `/etc/localtime`, in the same folder.
pub const LOCALTIME: &str = "localtime";

/// Ports on a container's loopback.
pub const PROXY_PORT: u16 = 3128;
pub const GATEWAY_PORT: u16 = 3129;
/// `10.0.0.5.address.berth` stands for 10.0.0.5, to which a container has no route.
pub const ADDRESS_SUFFIX: &str = ".address.berth";
/// Where the supervisor answers DNS.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// How many connections each of them carries at once.
pub const MAX_TUNNELS: usize = 256;

/// What a supervisor reads as it starts. The daemon deletes it before the first run, so no run ever
/// sees the key, and a container that someone else starts finds no ticket and exits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ticket {
    /// The first [`KEY_LENGTH`] bytes of every connection. The daemon parses nothing before it has them.
    pub key: String,
    /// The limits that were asked of the engine.
    pub limits: KernelLimits,
    /// The folders that the daemon checked, and where each should have been mounted.
    pub mounts: Vec<Inode>,
    /// The same for the folder that is HOME.
    pub home: Option<Inode>,
    /// The host's time zone, such as `Europe/Zurich`.
    pub zone: Option<String>,
    /// Whether [`PROXY_PORT`] is to lead to the daemon's proxy.
    pub proxy: bool,
    /// Whether runs are kept from Unix sockets, and from writing to FIFOs in the `mounts`, which are then all
    /// read-only. That alone protects neither.
    pub no_unix_sockets: bool,
    /// The socket that [`GATEWAY_PORT`] is to lead to.
    pub gateway: Option<PathBuf>,
    /// Whether the supervisor is on the host, for one run, and not a container's PID 1.
    pub on_host: bool,
    /// In a Pod: its address, at which the supervisor waits for the daemon to call.
    pub address: Option<IpAddr>,
    /// In a Pod: the process limit that its init container ran into.
    pub pod_pids: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub target: PathBuf,
    pub device: u64,
    pub inode: u64,
}

/// A message on stream 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Control {
    /// The supervisor's first message on every connection.
    Hello(Box<Hello>),
    /// From the supervisor, when the count changes.
    Census(Census),
    Launch(Box<Launch>),
    /// Sends a signal to a run's first process, or to its whole tree.
    Signal {
        run: String,
        signal: i32,
        tree: bool,
    },
    /// Sends a signal to a run's tree, and KILL to whatever is left after [`KILL_GRACE`].
    End {
        run: String,
        signal: i32,
    },
    Resize {
        run: String,
        columns: u16,
        rows: u16,
    },
    /// Replaces what [`Hello`] reports about a run.
    Annotate {
        run: String,
        note: String,
    },
    /// The daemon has all of a finished run, so the supervisor may forget it.
    Release {
        run: String,
    },
    /// Stops every process, or lets them go on, as losing the connection also does. The supervisor reads its
    /// next message only once they have stopped.
    Freeze {
        frozen: bool,
    },
    /// Stops the processes that there are now, for lack of disk, or lets all such go on. Runs that are launched
    /// later start as usual, and losing the connection changes nothing.
    Pause {
        paused: bool,
    },
    /// Ends every process, and then the container.
    Shutdown,
}

/// How long processes get between a polite signal and KILL.
pub const KILL_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub version: u32,
    /// From the ticket, so that a daemon that has restarted can still compare.
    pub wanted: KernelLimits,
    pub limits: KernelLimits,
    /// Mount targets that do not hold the folder that the ticket names.
    pub wrong_mounts: Vec<PathBuf>,
    /// Why runs cannot be kept from writing to FIFOs in the mounts, if the ticket asks for that.
    pub landlock_failure: Option<String>,
    /// The note of every run that has not been released, by name.
    pub runs: BTreeMap<String, String>,
    pub census: Census,
}

/// The limits that the kernel has in force for the container, whatever its engine claims.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelLimits {
    pub memory: Option<u64>,
    pub milli_cpus: Option<u64>,
    pub pids: Option<u64>,
    /// `RLIMIT_NPROC`. It counts for each container only where each has its own user namespace.
    pub nproc: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Census {
    /// Processes that belong to no live run.
    pub leftovers: u32,
    /// Their threads, which is what a process limit counts.
    pub leftover_tasks: u32,
    /// Whether a [`Control::Pause`] is in force.
    pub is_paused: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub run: String,
    /// Whatever the daemon needs to adopt the run after a restart.
    pub note: String,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Text for the file that `$BERTH_CONTEXT` names, which lasts as long as the run.
    pub context: Option<String>,
    pub directory: PathBuf,
    /// Made before the run starts, and removed after it if it is empty.
    pub artifacts: Option<PathBuf>,
    pub stdin: bool,
    /// Columns and rows.
    pub terminal: Option<(u16, u16)>,
    pub timeout: Option<Duration>,
    /// Where it starts, if not in `directory`: a path from there, or from HOME after `~/`.
    pub working_directory: Option<String>,
    /// All of its standard input.
    pub input: Option<String>,
    /// Variables that count only if neither `env` nor the image has them.
    pub defaults: BTreeMap<String, String>,
    /// For the whole container, from now on.
    pub disk: DiskBounds,
    /// Also for the whole container.
    pub routes: Routes,
    /// Whose run it is. Different senders' runs cannot look into each other.
    pub sender: String,
    /// The certificate of Berth's authority, in PEM, if the run has to trust it.
    pub authority: Option<String>,
}

/// Where programs that know of no proxy can connect to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routes {
    /// The ports on which every name answers.
    pub ports: BTreeSet<u16>,
    /// The addresses on loopback that lead to the same ones on the host.
    pub loopback: Vec<SocketAddr>,
}

/// What the supervisor itself enforces: on single allocations, and while the daemon is away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskBounds {
    /// The bytes that a disk has to keep free.
    pub keep_free: u64,
    /// The conversation's `limits.disk`.
    pub limit: Option<u64>,
}

/// Leaves out the variables, which may be secrets.
impl std::fmt::Debug for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Launch")
            .field("run", &self.run)
            .finish_non_exhaustive()
    }
}

/// What a new stream is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Purpose {
    /// A run's output from `offset` on, and then its [`Exit`]. Replaces any earlier such stream.
    Output { run: String, offset: u64 },
    /// A run's input. The first answer acknowledges what the run has had so far.
    Input { run: String },
    /// From the supervisor: a connection to the proxy.
    Proxy,
    /// From the supervisor: a connection that a program has made to this host, knowing of no proxy.
    Connect { host: String, port: u16 },
    /// Answered with the container's [`Usage`].
    Usage,
    /// Answered with the container's [`Scratch`].
    Scratch,
}

/// What follows a stream's last byte.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Finish {
    Done,
    Exit(Exit),
    Usage(Usage),
    Scratch(Scratch),
    /// The offset that was asked for is not among those kept.
    Expired {
        oldest: u64,
        newest: u64,
    },
    /// The supervisor has no such run.
    NoSuchRun,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// As a shell reports it: 128 plus the signal's number for a process that was killed.
    pub code: u8,
    pub cause: Cause,
    pub used: Used,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Ended,
    TimedOut,
    OutOfMemory,
    OutOfProcesses,
    #[default]
    #[serde(other)]
    Itself,
}

/// What a container's processes use, counted without cgroups, which not every engine has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// Since the container started.
    pub cpu: Duration,
    /// In bytes, with shared pages split among their users.
    pub memory: u64,
    pub tasks: u32,
    /// Whether the supervisor is the only process.
    pub is_alone: bool,
    /// Since the container started.
    pub proxy_bytes: u64,
}

/// What one run has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Used {
    pub cpu: Duration,
    pub peak_memory: u64,
    pub proxy_bytes: u64,
}

/// What only the supervisor can see of a container's use of the disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scratch {
    /// What `/tmp` and `/var/tmp` hold.
    pub extent: crate::files::Extent,
    /// The bytes that its processes have written to any disk since it started.
    pub written: u64,
}
