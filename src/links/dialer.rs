//! Calls the supervisor of a Pod.

use std::{fs, io, net::IpAddr, time::Duration};

use berth_controllers::ContainerName;
use berth_image::{pod::tls, protocol::Connection};
use berth_specs::{Reason, Refusal};
use tokio::sync::watch;

use super::{Links, Presence};
use crate::{
    layout::{private_folder, replace_file},
    util::digest,
};

/// The file that holds a Pod's address, so that its runs go on after a restart even if the cluster's API is down.
const ADDRESS: &str = "address";

pub struct Dialer {
    address: IpAddr,
    key: String,
}

pub fn not_isolated() -> Refusal {
    Refusal::new(
        Reason::Unsupported,
        "the cluster does not enforce NetworkPolicy, so it cannot give any network.mode",
    )
    .remedy("Install a network plugin that enforces it, and see that no other policy opens Berth's Pods")
}

impl Links {
    /// What each Pod's key is derived from.
    pub fn pod_secret(&self) -> String {
        digest(&[&self.secret, "pods"])
    }

    pub(super) fn dialer(&self, pod: &ContainerName) -> Option<Dialer> {
        let address = fs::read_to_string(self.layout.link(pod).join(ADDRESS)).ok()?.parse().ok()?;
        Some(Dialer { address, key: tls::key(&self.pod_secret(), &pod.0) })
    }

    /// Keeps a connection to the Pod from now on.
    pub fn call(&self, pod: &ContainerName, address: IpAddr) -> io::Result<()> {
        if self.dialer(pod).is_some_and(|dialer| dialer.address == address) {
            return Ok(());
        }
        private_folder(&self.layout.link(pod))?;
        replace_file(&self.layout.link(pod).join(ADDRESS), address.to_string().as_bytes(), 0o600)?;
        self.listen(pod)
    }
}

impl Dialer {
    /// A Pod that is not isolated counts as silent, which gives its policy until the grace ends to take hold.
    pub async fn call(&self, presence: &watch::Sender<Presence>) -> Connection {
        loop {
            match tls::call(self.address, &self.key).await {
                Some(call) => return Connection::over(call),
                None => drop(presence.send_replace(Presence::Exposed)),
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
