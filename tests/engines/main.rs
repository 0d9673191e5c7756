//! Black-box tests of the `berth` binary on real engines, each a private instance that the tests start.
//!
//! They need root, to start those engines. `./dev test` arranges that and installs what they use.

#[macro_use]
mod support;

mod access;
mod agents;
mod api;
mod backup;
mod boundary;
mod capacity;
mod clients;
mod cluster;
mod connector;
#[cfg(feature = "testing")]
mod contract;
mod copies;
mod crashes;
mod direct;
mod disks;
mod engine_change;
mod engine_faults;
mod files;
mod healing;
mod host_home;
mod images;
mod leases;
mod mounts;
mod moves;
mod neighbours;
mod network;
mod operations;
mod page;
mod purge;
mod readme;
mod recovery;
mod recreation;
mod renames;
mod repository;
mod requests;
mod restarts;
mod runs;
mod rust_client;
mod scale;
mod secrets;
mod snapshots;
mod soak;
mod state;
mod storage;
mod streams;
mod sudo;
mod tokens;
mod trees;
mod upgrade;
mod watched_folder;
