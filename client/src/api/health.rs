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

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    pub path: std::path::PathBuf,
    /// Which of `state`, `database`, `workspaces`, `homes`, `engine` and `shared` folders lie on it.
    pub holds: Vec<String>,
    pub size: u64,
    pub free: u64,
    /// Both are 0 on a file system with no fixed number of inodes.
    pub inodes: u64,
    pub free_inodes: u64,
    pub device: u64,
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
    /// Bytes a second through the proxy.
    #[serde(rename = "proxyRate")]
    pub proxy_rate: u64,
    pub limits: Limits,
}

/// What one conversation uses at this moment. Sizes are in bytes.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Consumer {
    pub conversation: Name,
    pub runs: usize,
    pub cpus: f64,
    pub memory: u64,
    pub pids: u32,
    /// Bytes a second through the proxy.
    pub proxy_rate: u64,
    /// As last measured. Null if it has not been.
    pub disk: Option<u64>,
}

/// What one conversation's finished runs have used together. The memory is the highest peak among them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Total {
    pub conversation: Name,
    pub runs: u64,
    #[serde(flatten)]
    pub usage: berth_specs::RunUsage,
}
