//! What Berth's own binary does in a Pod, apart from supervising.
//!
//! A Pod shares no folder with the daemon. So an init container from Berth's image [prepares](prepare) what
//! a local engine would mount, and the daemon calls the supervisor over [TLS](tls). Helper Pods describe
//! an image, or [serve the files](helper) in a claim.

mod helper;
mod prepare;
pub mod tls;

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use self::prepare::Setup;
use crate::install::Installed;

/// The argument that makes the `berth` binary do one of these.
pub const COMMAND: &str = "pod";

/// The variables of a container that runs Berth's own image.
pub mod variable {
    /// The install's secret. No container of a user's image has it.
    pub const SECRET: &str = "BERTH_SECRET";
    pub const NAME: &str = "BERTH_POD_NAME";
    pub const ADDRESS: &str = "BERTH_POD_IP";
    pub const SETUP: &str = "BERTH_SETUP";
}

/// Where such a container has its volumes.
pub mod mount {
    pub const BINARY: &str = "/pod/bin";
    pub const LINK: &str = "/pod/link";
    pub const HOME: &str = "/pod/home";
    pub const WORKSPACE: &str = "/pod/workspace";
    pub const CLAIM: &str = "/pod/claim";
}

/// Folders in a claim. Runs see only these, so the top stays as the cluster made it, and the kubelet has
/// no reason to change the modes of all that lies under it.
pub const FILES: &str = "files";
pub const ARTIFACTS: &str = "artifacts";
pub const TMP: &str = "tmp";

/// What a helper Pod finds in an image.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Description {
    pub passwd: String,
    pub group: String,
    /// Every mount point, among which are the image's `VOLUME`s.
    pub volumes: Vec<PathBuf>,
}

pub fn main(arguments: &[String]) -> io::Result<()> {
    match arguments.concat().as_str() {
        "install" => Installed::copy_to(mount::BINARY.as_ref()).map(drop),
        "prepare" => prepare::prepare(serde_json::from_str(&read(variable::SETUP)?)?),
        "describe" => describe(),
        "serve-claim" => helper::serve(),
        _ => Err(io::Error::other("no such subcommand")),
    }
}

fn read(variable: &str) -> io::Result<String> {
    std::env::var(variable).map_err(|error| io::Error::other(format!("{variable}: {error}")))
}

/// This Pod's address and key.
fn identity() -> io::Result<(IpAddr, String)> {
    let address = read(variable::ADDRESS)?.parse().map_err(io::Error::other)?;
    Ok((
        address,
        tls::key(&read(variable::SECRET)?, &read(variable::NAME)?),
    ))
}

/// Answers in the termination message, which holds 4 KiB.
fn describe() -> io::Result<()> {
    let read = |file| fs::read_to_string(file).unwrap_or_default();
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let points = mounts
        .lines()
        .filter_map(|line| line.split(' ').nth(1))
        .map(Path::new);
    let is_the_runtimes = |point: &&Path| {
        ["/dev", "/etc", "/proc", "/sys"]
            .iter()
            .any(|it| point.starts_with(it))
    };
    let description = Description {
        passwd: read("/etc/passwd"),
        group: read("/etc/group"),
        volumes: points
            .filter(|point| !is_the_runtimes(point))
            .map(Into::into)
            .collect(),
    };
    match serde_json::to_vec(&description)? {
        answer if answer.len() <= 4096 => fs::write("/dev/termination-log", answer),
        _ => Err(io::Error::other(
            "the image's /etc/passwd and /etc/group are more than 3.5 KiB together",
        )),
    }
}
