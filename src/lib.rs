//! The daemon and the `berth` command.
//!
//! A request comes in through [`http`]. A record goes to [`state`], and a run or a lease to [`work`], which asks
//! the loop in `berth_controllers` for a container and talks to its supervisor through [`links`]. [`data`] looks
//! after what conversations keep on disk, and [`egress`] is their way to the network. [`shares`] keeps them
//! from crowding each other out. [`daemon`] puts these
//! together, and [`cli`] is the command line. docs/architecture.md has the whole map.

pub mod authority;
pub mod cli;
#[cfg(any(test, feature = "testing"))]
pub mod contract;
pub mod daemon;
pub mod data;
pub mod egress;
pub mod http;
pub mod links;
pub mod metrics;
pub mod repository;
pub mod secrets;
pub mod shares;
pub mod state;
#[cfg(test)]
mod tests;
pub mod work;
