//! What runs inside a Berth container.
//!
//! The [`supervisor`] is each container's PID 1. It dials the daemon, and the two speak the
//! [`protocol`] over that one connection. Copies, forwarded ports and SSH are runs of the [`tools`].

pub mod files;
pub mod history;
pub mod install;
#[cfg(feature = "cluster")]
pub mod pod;
pub mod protocol;
pub mod supervisor;
pub mod tools;
