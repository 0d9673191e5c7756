//! What the daemon and a supervisor say to each other.
//!
//! One byte stream carries frames. Frames for stream 0 are [`Control`] messages; either side may open
//! further [`Stream`]s, each with its own flow control. The protocol grows only by addition: a frame,
//! message or field that one side does not know is skipped, so runs under an older supervisor outlive
//! an upgrade of the daemon.

mod frame;
mod link;
mod messages;
mod outbox;
mod tunnel;

pub use frame::{Channel, Chunk, ChunkBuffer, Codec, Frame, MAX_CHUNK, Message};
pub use link::{Connection, Incoming, Link, Request, Stream};
pub use messages::{
    ADDRESS_SUFFIX, Cause, Census, Control, DiskBounds, Exit, Finish, GATEWAY_PORT, Hello, Inode,
    KEY_LENGTH, KILL_GRACE, KernelLimits, LOCALTIME, Launch, MAX_TUNNELS, NAME_SERVER, PROXY_PORT,
    Purpose, Routes, SOCKET, Scratch, TICKET, Ticket, Usage, Used, VERSION,
};
pub use outbox::Outbox;
pub use tunnel::Tunnel;
