//! Listing, starting and deleting the Pods of this install's conversations.

use std::{pin::pin, time::Duration};

use berth_controllers::{Blueprint, ContainerName, Listed};
use berth_host::files::storage_failed;
use berth_specs::{Name, NetworkMode, Reason, Refusal, Span};
use futures_util::{StreamExt, TryStreamExt};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{
    Cluster, Kind,
    dialer::not_isolated,
    pod::{KUBELET_TIMEOUT, Pod},
};
use crate::{Changed, Kept, Presence, label};

/// How long a new Pod's NetworkPolicy gets to take hold.
pub const POLICY_DELAY: Duration = Duration::from_secs(5);

/// What is known of one Pod. A listing that was asked for before `at` knows no better.
pub struct Observation {
    at: Instant,
    /// `None` once Berth has deleted it.
    pod: Option<Pod>,
}

impl Cluster {
    fn owned(&self) -> String {
        format!(
            "{0}={2},{1}={2}",
            label::OWNER,
            label::INSTALL,
            self.context.install
        )
    }

    pub(super) fn last_seen(&self, name: &ContainerName) -> Option<Pod> {
        self.seen.lock().get(name)?.pod.clone()
    }

    fn pods_of(&self, conversation: &Name) -> Vec<Pod> {
        let is_meant =
            |pod: &&Pod| pod.label(label::CONVERSATION) == Some(conversation) && !pod.has_ended();
        self.seen
            .lock()
            .values()
            .filter_map(|it| it.pod.as_ref())
            .filter(is_meant)
            .cloned()
            .collect()
    }

    /// Notes how a Pod was `at` some time, and keeps a connection to it for as long as it has an address.
    fn observe(&self, name: &ContainerName, pod: Option<Pod>, at: Instant) -> Result<(), Refusal> {
        let mut seen = self.seen.lock();
        if seen.get(name).is_some_and(|newer| newer.at > at) {
            return Ok(());
        }
        let linked = match pod.as_ref().map(|pod| (pod.address(), pod.has_ended())) {
            Some((Some(address), _)) => self.context.supervisors.call(name, address),
            Some((None, false)) => Ok(()),
            // The supervisor's last words may still be on their way.
            Some((None, true)) if self.context.supervisors.is_connected(name) => Ok(()),
            Some((None, true)) | None => self.context.supervisors.close(name),
        };
        seen.insert(name.clone(), Observation { at, pod });
        linked.map_err(storage_failed)
    }

    pub(super) async fn list_pods(&self) -> Result<Vec<Listed>, Refusal> {
        let (client, asked) = (self.client().await?, Instant::now());
        let pods: Vec<Pod> = client
            .list(Kind::Pod, &self.owned())
            .await?
            .into_iter()
            .map(Pod)
            .collect();
        self.seen
            .lock()
            .retain(|_, it| it.pod.is_some() || it.at > asked);
        for pod in &pods {
            if let Err(refusal) = self.observe(&pod.name(), Some(pod.clone()), asked) {
                tracing::warn!(pod = %pod.name(), "cannot call the supervisor: {}", refusal.message);
            }
        }
        self.context
            .supervisors
            .close_unlisted(&|name| self.last_seen(name).is_some());
        Ok(pods.iter().filter_map(Pod::listed).collect())
    }

    /// Keeps the Pod's last state, since that says why it went. Says whether this is news to the loop, which
    /// the steps of Berth's own starts and stops are not.
    fn take_event(&self, now: Pod, is_gone: bool) -> bool {
        let gist = |pod: &Pod| {
            (
                pod.listed().map(|it| it.state),
                pod.is_being_deleted(),
                pod.is_on_lost_node(),
            )
        };
        match self
            .seen
            .lock()
            .get_mut(&now.name())
            .map(|observation| &mut observation.pod)
        {
            Some(Some(known)) if known.is(&now) => {
                let is_news = is_gone || gist(known) != gist(&now);
                *known = now;
                is_news
            }
            Some(_) => false,
            None => !is_gone,
        }
    }

    /// Also keeps the policies in place, and clears stray helpers away.
    pub async fn read_pod_events(&self, notify: &(dyn Fn(Changed) + Sync)) -> Result<(), Refusal> {
        let client = self.client().await?;
        let pods = client
            .pod_events(&self.owned())
            .try_for_each(async |(pod, is_gone)| {
                if self.take_event(Pod(pod), is_gone) {
                    notify(Changed::Containers);
                }
                Ok(())
            });
        let policies = async {
            loop {
                for mode in NetworkMode::ALL {
                    client.apply(Kind::Policy, self.policy(*mode)).await?;
                }
                self.remove_helpers(client).await?;
                tokio::time::sleep(Duration::from_secs(60)).await;
            }
        };
        tokio::select! {
            ended = pods => ended,
            failed = policies => failed,
        }
    }

    pub fn refuse_lost_node(&self, conversation: &Name) -> Result<(), Refusal> {
        let is_lost = |pod: &Pod| {
            pod.is_on_lost_node() && !self.context.supervisors.is_connected(&pod.name())
        };
        self.pods_of(conversation)
            .into_iter()
            .find(is_lost)
            .map_or(Ok(()), |pod| Err(pod.node_lost()))
    }

    /// Writes the objects that every Pod relies on.
    pub(super) async fn provide_secret_and_policy(
        &self,
        network: NetworkMode,
    ) -> Result<(), Refusal> {
        let client = self.client().await?;
        let (secret, policy) = (
            client.create(Kind::Secret, self.secret()),
            client.apply(Kind::Policy, self.policy(network)),
        );
        tokio::try_join!(secret, policy).map(drop)
    }

    pub(super) async fn create_pod(
        &self,
        name: &str,
        manifest: serde_json::Value,
    ) -> Result<Pod, Refusal> {
        self.client()
            .await?
            .create(Kind::Pod, manifest)
            .await?
            .map(Pod)
            .ok_or_else(|| {
                Refusal::new(
                    Reason::StartFailed,
                    format!("there is a Pod called {name} already"),
                )
                .remedy("Try again")
            })
    }

    /// Follows a new Pod until `look` has what it waits for, or the Pod turns out not to come up.
    pub(super) async fn follow<T>(
        &self,
        pod: &Pod,
        mut look: impl FnMut(&Pod) -> Result<Option<T>, Refusal>,
    ) -> Result<T, Refusal> {
        let failed =
            |why: String| Refusal::new(Reason::StartFailed, why).remedy("Run: kubectl get events");
        let (began, mut states) = (Instant::now(), pin!(self.client().await?.follow(pod)));
        let mut pod = pod.clone();
        loop {
            if let Some(found) = look(&pod)? {
                return Ok(found);
            }
            if let Some(refusal) = pod.failure() {
                return Err(refusal);
            }
            // A node may have to pull the image, and attach the volumes.
            let limit = self.context.timeout * if pod.unschedulable().is_some() { 1 } else { 10 };
            tokio::select! {
                state = states.next() => match state.flatten() {
                    Some(state) => pod = Pod(state),
                    None => return Err(failed("its Pod was deleted as it started".into())),
                },
                () = sleep_until(began + limit) => {
                    let late = || failed(format!("its Pod did not come up in {}", Span(limit)));
                    return Err(pod.unschedulable().unwrap_or_else(late));
                }
            }
        }
    }

    pub async fn start_pod(
        &self,
        blueprint: &Blueprint,
        kept: &Kept,
        kept_runs: &[Name],
    ) -> Result<(), Refusal> {
        let Blueprint { name, settings, .. } = blueprint;
        self.provide_secret_and_policy(settings.network.mode)
            .await?;
        // A Pod that has ended keeps its name until it is deleted.
        self.delete_pod(name, true).await?;
        let beside = kept
            .names()
            .flat_map(|name| self.pods_of(name))
            .map(|pod| pod.name())
            .collect();
        let pod = self
            .create_pod(
                &name.0,
                self.conversation_pod(blueprint, kept, kept_runs, beside)?,
            )
            .await?;
        let arrived = wait_for_supervisor(self.context.supervisors.presence(name));
        let failed = self.follow(&pod, |pod| {
            self.observe(name, Some(pod.clone()), Instant::now())
                .map(|()| None)
        });
        let outcome = tokio::select! {
            biased;
            arrived = arrived => arrived,
            failed = failed => failed,
        };
        if outcome.is_err() {
            self.delete_pod(name, true).await?;
        }
        outcome
    }

    /// Unless nothing in it can still be working, this waits until its kubelet has ended it.
    pub(super) async fn delete_pod(
        &self,
        name: &ContainerName,
        is_quiet: bool,
    ) -> Result<(), Refusal> {
        let (client, pod) = (self.client().await?, self.last_seen(name));
        if let Some(pod) = pod.as_ref().filter(|_| !is_quiet) {
            client.delete(Kind::Pod, pod, false).await?;
            // With a margin, so that the next listing finds it overdue too.
            let limit = KUBELET_TIMEOUT + Duration::from_secs(2);
            timeout(limit, client.follow(pod).any(async |state| state.is_none()))
                .await
                .map_err(|_| pod.node_lost())?;
        } else if let Some(pod) = pod {
            self.observe(name, None, Instant::now())?;
            client.delete(Kind::Pod, &pod, true).await?;
        }
        self.observe(name, None, Instant::now())
    }
}

/// Waits until a new Pod's supervisor has connected, and its NetworkPolicy is seen to hold.
async fn wait_for_supervisor(mut presence: watch::Receiver<Presence>) -> Result<(), Refusal> {
    presence
        .wait_for(|it| !matches!(it, Presence::Absent))
        .await
        .ok();
    let isolated = presence.wait_for(|it| !matches!(it, Presence::Exposed));
    let Ok(outcome) = timeout(POLICY_DELAY, isolated).await else {
        return Err(not_isolated());
    };
    match outcome.as_deref() {
        Ok(Presence::Connected(_)) => Ok(()),
        Ok(Presence::Rejected(refusal)) => Err(refusal.clone()),
        _ => Err(
            Refusal::new(Reason::StartFailed, "its Pod ended as it started")
                .remedy("Run: kubectl get events"),
        ),
    }
}
