//! What the host and its containers use.

use berth_specs::{ImageStatus, Limits, Name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The host and its containers at this moment. Sizes are in bytes.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Health {
    pub cpus: usize,
    /// From 0 to 1, over all CPUs.
    pub cpu_busy: f64,
    pub memory: u64,
    pub memory_used: u64,
    pub disks: Vec<Disk>,
    pub min_free_disk: u64,
    pub running: usize,
    pub max_running: usize,
    pub runs: usize,
    /// How much work waits.
    pub queued: usize,
    /// That work in order, as far as it is among the first 100 leases of its conversation.
    pub queue: Vec<Waiter>,
    pub containers: Vec<ContainerHealth>,
    /// Every image that is in use, by reference.
    pub images: std::collections::BTreeMap<String, ImageStatus>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Disk {
    pub path: std::path::PathBuf,
    /// Which of `state`, `database`, `workspaces`, `homes` and `engine` lie on it.
    pub holds: Vec<String>,
    pub size: u64,
    pub free: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Waiter {
    pub conversation: Name,
    /// As `run/NAME` or `lease/NAME`.
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ContainerHealth {
    pub conversation: Name,
    pub container: String,
    pub cpus: f64,
    pub memory: u64,
    pub pids: u32,
    pub limits: Limits,
}
