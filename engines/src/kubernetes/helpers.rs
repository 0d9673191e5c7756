//! Helper Pods. They run no user work, hold no slot and carry no conversation's label.

use std::sync::{Arc, Weak};

use berth_host::hashing::secret;
use berth_specs::{NetworkMode, Refusal};
use berth_supervisor::pod::{mount, tls};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Cluster, ClusterClient, Dialer, Kind,
    dialer::not_isolated,
    manifests::{claim_volume, merged, mounted},
    pod::Pod,
    pods::POLICY_DELAY,
};
use crate::label;

impl Cluster {
    /// Removes those that a crash or a failed call left behind.
    pub(super) async fn remove_helpers(&self, client: &ClusterClient) -> Result<(), Refusal> {
        let selector = format!(
            "{}={},!{}",
            label::INSTALL,
            self.context.install,
            label::OWNER
        );
        for helper in client.list(Kind::Pod, &selector).await? {
            if !self.is_helper_in_use(&helper.metadata.name) {
                client.delete(Kind::Pod, &helper, true).await?;
            }
        }
        self.helpers.lock().retain(|name| name.strong_count() > 0);
        Ok(())
    }

    fn is_helper_in_use(&self, name: &str) -> bool {
        let helpers = self.helpers.lock();
        helpers
            .iter()
            .filter_map(Weak::upgrade)
            .any(|helper| *helper == name)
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
        let name = Arc::new(format!(
            "berth-helper-{:.12}-{}",
            secret(),
            self.context.install
        ));
        self.helpers.lock().push(Arc::downgrade(&name));
        self.provide_secret_and_policy(NetworkMode::None).await?;
        let pod = self
            .create_pod(&name, self.pod(&name, NetworkMode::None, more))
            .await?;
        let outcome = work(pod.clone()).await;
        self.client()
            .await?
            .delete(Kind::Pod, &pod, true)
            .await
            .and(outcome)
    }

    /// A helper that serves the files in the first of `claims`. The others only decide where it can run, so that
    /// any that is still unbound lands with the rest.
    pub(super) fn claim_helper(&self, claims: &[String], group: &str) -> Result<Value, Refusal> {
        let volumes: Vec<_> = claims
            .iter()
            .zip(0..)
            .map(|(claim, index)| claim_volume(&format!("claim-{index}"), claim))
            .collect();
        let container =
            self.berth_container("serve-claim", vec![mounted("claim-0", mount::CLAIM)])?;
        Ok(merged(
            json!({"spec": {"containers": [container], "volumes": volumes}}),
            self.beside_its_claims(group),
        ))
    }

    pub(super) async fn call(&self, helper: &Pod) -> Result<tls::Call, Refusal> {
        let address = self.follow(helper, |pod| Ok(pod.address())).await?;
        let dialer = Dialer::new(
            &self.context.supervisors.pod_secret(),
            &helper.name(),
            address,
        );
        let mut exposed_since = None;
        let called = dialer.call(|| {
            let is_overdue =
                exposed_since.get_or_insert_with(Instant::now).elapsed() > POLICY_DELAY;
            if is_overdue {
                Err(not_isolated())
            } else {
                Ok(())
            }
        });
        tokio::select! {
            called = called => called.map(tls::without_send_timeout),
            failed = self.follow(helper, |_| Ok(None)) => failed,
        }
    }
}
