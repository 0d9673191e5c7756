//! What callers have conversations do: runs, and the leases that keep a container up.

pub mod leases;
pub mod locks;
mod names;
pub mod runs;
pub mod sudo;
pub mod threads;
