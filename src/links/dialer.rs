//! Calls the supervisor of a Pod.

use std::{fs, io, net::IpAddr};

use berth_controllers::ContainerName;
use berth_engines::{Dialer, pod_secret};
use berth_host::files::{private_folder, replace_file};

use super::Links;

/// The file that holds a Pod's address, so that its runs go on after a restart even if the cluster's API is down.
const ADDRESS: &str = "address";

impl Links {
    /// What each Pod's key is derived from.
    pub fn pod_secret(&self) -> String {
        pod_secret(&self.secret)
    }

    pub(super) fn dialer(&self, pod: &ContainerName, address: IpAddr) -> Dialer {
        Dialer::new(&self.pod_secret(), pod, address)
    }

    pub(super) fn saved_address(&self, pod: &ContainerName) -> Option<IpAddr> {
        fs::read_to_string(self.layout.link(pod).join(ADDRESS))
            .ok()?
            .parse()
            .ok()
    }

    /// Keeps a connection to the Pod from now on.
    pub fn call(&self, pod: &ContainerName, address: IpAddr) -> io::Result<()> {
        if self
            .entries
            .lock()
            .get(pod)
            .is_some_and(|entry| entry.address == Some(address))
        {
            return Ok(());
        }
        private_folder(&self.layout.link(pod))?;
        replace_file(
            &self.layout.link(pod).join(ADDRESS),
            address.to_string().as_bytes(),
            0o600,
        )?;
        self.save_occupant(pod)?;
        self.listen(pod)
    }
}
