//! Calls the supervisor of a Pod.

use std::{net::IpAddr, time::Duration};

use berth_controllers::ContainerName;
use berth_host::hashing::digest;
use berth_specs::{Reason, Refusal};
use berth_supervisor::pod::tls;

/// What each Pod's key is derived from, in an install with this secret.
pub fn pod_secret(secret: &str) -> String {
    digest(&[secret, "pods"])
}

pub struct Dialer {
    pub address: IpAddr,
    key: String,
}

impl Dialer {
    pub fn new(pod_secret: &str, pod: &ContainerName, address: IpAddr) -> Self {
        Self {
            address,
            key: tls::key(pod_secret, &pod.0),
        }
    }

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

pub fn not_isolated() -> Refusal {
    Refusal::new(Reason::Unsupported, "the cluster does not enforce NetworkPolicy, so it cannot give any network.mode")
        .remedy("Install a network plugin that enforces it, and see that no other policy opens Berth's Pods")
}
