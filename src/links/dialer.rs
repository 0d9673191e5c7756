//! Calls the supervisor of a Pod.

use std::{fs, io, net::IpAddr, time::Duration};

use berth_controllers::ContainerName;
use berth_host::{
    files::{private_folder, replace_file},
    hashing::digest,
};
use berth_specs::{Reason, Refusal};
use berth_supervisor::pod::tls;

use super::Links;

/// The file that holds a Pod's address, so that its runs go on after a restart even if the cluster's API is down.
const ADDRESS: &str = "address";

pub struct Dialer {
    pub(super) address: IpAddr,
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

    pub fn dialer(&self, pod: &ContainerName, address: IpAddr) -> Dialer {
        Dialer {
            address,
            key: tls::key(&self.pod_secret(), &pod.0),
        }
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
            .posts
            .lock()
            .get(pod)
            .is_some_and(|post| post.address == Some(address))
        {
            return Ok(());
        }
        private_folder(&self.layout.link(pod))?;
        replace_file(
            &self.layout.link(pod).join(ADDRESS),
            address.to_string().as_bytes(),
            0o600,
        )?;
        self.listen(pod)
    }
}

impl Dialer {
    /// Calls until the Pod answers and is isolated. `exposed` hears of each time that it is not, and may give up.
    pub async fn call<E>(
        &self,
        mut exposed: impl FnMut() -> Result<(), E>,
    ) -> Result<tls::Call, E> {
        loop {
            match tls::call(self.address, &self.key).await {
                Some(call) => return Ok(call),
                None => exposed()?,
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
