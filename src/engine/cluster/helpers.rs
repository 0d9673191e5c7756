//! Helper Pods. They run no user work, hold no slot and carry no conversation's label.

use std::sync::{Arc, Weak};

use berth_image::pod::{mount, tls};
use berth_specs::*;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Client, Cluster, Kind,
    manifests::{claim_volume, merged, mounted},
    pod::Pod,
    pods::POLICY_DELAY,
};
use crate::{engine::label, links::not_isolated, util::secret};

impl Cluster {
    /// Removes those that a crash or a failed call left behind.
    pub(super) async fn remove_helpers(&self, client: &Client) -> Result<(), Refusal> {
        for helper in client
            .list(Kind::Pod, &format!("{}={},!{}", label::INSTALL, self.store.install, label::OWNER))
            .await?
        {
            if !self.helpers.lock().iter().filter_map(Weak::upgrade).any(|name| *name == helper.metadata.name)
            {
                client.delete(Kind::Pod, &helper, true).await?;
            }
        }
        self.helpers.lock().retain(|name| name.strong_count() > 0);
        Ok(())
    }

    /// Does `work` with a new helper that has `more` than every Pod has, and then deletes it.
    pub(super) async fn with_helper<T, F>(
        &self,
        more: Value,
        work: impl FnOnce(Pod) -> F,
    ) -> Result<T, Refusal>
    where
        F: Future<Output = Result<T, Refusal>>,
    {
        let name = Arc::new(format!("berth-helper-{:.12}-{}", secret(), self.store.install));
        self.helpers.lock().push(Arc::downgrade(&name));
        let pod = self.create_pod(self.pod(&name, NetworkMode::None, more), NetworkMode::None).await?;
        let pod = pod.ok_or_else(|| {
            Refusal::new(Reason::StartFailed, format!("there is a Pod called {name} already"))
        })?;
        let outcome = work(pod.clone()).await;
        self.client().await?.delete(Kind::Pod, &pod, true).await.and(outcome)
    }

    /// A helper that does `errand` in the first of `claims`. The others only decide where it can run.
    pub(super) fn hatch(&self, errand: &str, claims: &[&str], more: Value) -> Result<Value, Refusal> {
        let volumes: Vec<_> = claims
            .iter()
            .zip(0..)
            .map(|(claim, index)| claim_volume(&format!("claim-{index}"), claim))
            .collect();
        let container = self.errand(errand, vec![mounted("claim-0", mount::HATCH)])?;
        Ok(merged(json!({"spec": {"containers": [container], "volumes": volumes}}), more))
    }

    pub(super) async fn call(&self, hatch: &Pod) -> Result<tls::Call, Refusal> {
        let address = self.follow(hatch, |pod| Ok(pod.address())).await?;
        let key = tls::key(&self.links.pod_secret(), &hatch.name().0);
        let called = async {
            let mut exposed_since = None;
            loop {
                match tls::call(address, &key).await {
                    Some(call) => return Ok(tls::patient(call)),
                    None if exposed_since.get_or_insert_with(Instant::now).elapsed() > POLICY_DELAY => {
                        return Err(not_isolated());
                    }
                    None => sleep(POLICY_DELAY / 20).await,
                }
            }
        };
        tokio::select! {
            called = called => called,
            failed = self.follow(hatch, |_| Ok(None)) => failed,
        }
    }
}
