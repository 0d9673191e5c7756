//! Black-box tests of the `berth` binary on real engines, each a private instance that the tests start.
//!
//! They need root, to start those engines. `./dev test` arranges that and installs what they use.

#[macro_use]
mod support;

mod access;
mod api;
mod boundary;
mod capacity;
mod engine_faults;
mod files;
mod healing;
mod images;
mod leases;
mod mounts;
mod recreation;
mod restarts;
mod runs;
mod state;
mod streams;
mod watched_folder;
