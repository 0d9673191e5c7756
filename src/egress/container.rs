//! Whom the proxy serves: a container with its conversation's settings, and each of its connections.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_client::api::Refused;
use berth_controllers::ContainerName;
use berth_specs::{Event, Key, Kind, Name, Network, NetworkMode, SecretSpec, Severity, Timestamp};
use berth_supervisor::protocol::{MAX_TUNNELS, Stream};
use futures_util::{
    FutureExt,
    future::{self, BoxFuture},
};
use hyper_util::client::proxy::matcher::Matcher;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::{
    dial::{Failure, Route},
    guard::Target,
    mask::Sent,
    tls::Tls,
    upstream::Upstream,
};
use crate::{
    links::Occupant,
    secrets::Secrets,
    shares::{Holder, Pool, Share},
    state::Store,
    work::runs::Runs,
};

/// At most this many of a container's refusals become events in a minute, each for another target.
const EVENTS_A_MINUTE: usize = 10;
/// How long a client's last bytes get to reach the server once it has gone.
const LINGER: Duration = Duration::from_secs(1);

/// What all containers share.
pub struct Shared {
    pub store: Arc<Store>,
    pub secrets: Arc<Secrets>,
    pub tls: Tls,
    pub sent: Sent,
    runs: Arc<Runs>,
    host_proxy: Arc<Matcher>,
    connections: Arc<Pool>,
}

impl Shared {
    pub fn new(store: Arc<Store>, secrets: Arc<Secrets>, runs: Arc<Runs>) -> Self {
        // Each connection takes a descriptor, and half of those are left to the rest of the daemon.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(1 << 20) as usize;
        Self {
            store,
            secrets,
            tls: Tls::default(),
            sent: Sent::default(),
            runs,
            host_proxy: Arc::new(Matcher::from_env()),
            connections: Pool::new(descriptors / 2, 2 * MAX_TUNNELS),
        }
    }
}

/// What a container may do at one moment.
pub struct Policy {
    pub network: Network,
    secrets: Vec<(Name, SecretSpec)>,
}

impl Policy {
    pub fn secrets_for(&self, target: &Target) -> Vec<&(Name, SecretSpec)> {
        let is_for_target =
            |spec: &SecretSpec| spec.hosts.iter().any(|host| target.is_covered_by(host));
        self.secrets
            .iter()
            .filter(|(_, spec)| is_for_target(spec))
            .collect()
    }

    pub fn has_rules_for(&self, target: &Target) -> bool {
        self.network
            .rules
            .iter()
            .any(|rule| rule.host.names(&target.host))
    }

    /// Whether the proxy has to see the requests themselves.
    pub fn inspects(&self, target: &Target) -> bool {
        self.has_rules_for(target) || !self.secrets_for(target).is_empty()
    }
}

pub struct Container {
    pub shared: Arc<Shared>,
    pub name: ContainerName,
    occupant: Occupant,
    holder: Holder,
    /// As last declared, which still holds while a deleted conversation drains.
    declared: Mutex<Option<(Network, Vec<Name>)>>,
    /// The kept connections, and the settings that allowed them.
    upstream: Mutex<Option<(Network, Upstream)>>,
    reported: Mutex<Vec<(Target, Instant)>>,
}

impl Container {
    pub fn new(shared: Arc<Shared>, name: &ContainerName, occupant: Occupant) -> Arc<Self> {
        let container = Self {
            shared,
            name: name.clone(),
            holder: Holder::new(&occupant.identity.platform, &occupant.conversation),
            occupant,
            declared: Mutex::default(),
            upstream: Mutex::default(),
            reported: Mutex::default(),
        };
        container.policy().ok();
        Arc::new(container)
    }

    /// What the conversation is called by now.
    pub fn conversation(&self) -> Name {
        let catalog = self.shared.store.catalog();
        catalog
            .with_identity(&self.occupant.identity)
            .unwrap_or(&self.occupant.conversation)
            .clone()
    }

    pub fn policy(&self) -> Result<Policy, Failure> {
        let catalog = self.shared.store.catalog();
        let mut declared = self.declared.lock();
        if let Some(name) = catalog.with_identity(&self.occupant.identity)
            && let Some(settings) = catalog.settings(name)
        {
            *declared = Some((settings.network, settings.secrets.into_iter().collect()));
        } else if declared.is_none() {
            *declared = self.as_launched();
        }
        let (network, names) = declared
            .clone()
            .filter(|(network, _)| network.mode != NetworkMode::None)
            .ok_or_else(|| {
                Failure::refused("the conversation is deleted, or its network is None")
            })?;
        let with_spec = |name: Name| Some((name.clone(), catalog.secret(&name)?.clone()));
        Ok(Policy {
            network,
            secrets: names.into_iter().filter_map(with_spec).collect(),
        })
    }

    /// What the latest run was given. Nothing else is left of a conversation that was deleted before a restart.
    fn as_launched(&self) -> Option<(Network, Vec<Name>)> {
        let runs = self.shared.runs.live_in(std::slice::from_ref(&self.name));
        let latest = runs
            .iter()
            .map(|live| live.run())
            .max_by_key(|run| run.status.started_at)?;
        let network = latest.status.access.as_ref()?.network.clone()?;
        Some((network, latest.status.secrets.clone().unwrap_or_default()))
    }

    pub async fn route(
        &self,
        target: &Target,
        scheme: &str,
        network: &Network,
    ) -> Result<Route, Failure> {
        Route::find(
            target,
            scheme,
            network,
            &self.shared.host_proxy,
            &self.holder,
        )
        .await
    }

    /// A change of the settings drops the connections that were kept, since the guard has not seen them under it.
    pub async fn upstream(&self, network: &Network) -> Result<Upstream, Failure> {
        let config = self.shared.tls.client().await?;
        let mut kept = self.upstream.lock();
        kept.take_if(|(then, _)| then != network);
        let new = || Upstream::new(config, network, &self.shared.host_proxy, &self.holder);
        Ok(kept
            .get_or_insert_with(|| (network.clone(), new()))
            .1
            .clone())
    }

    /// One of the container's share of connections.
    pub fn take_share(&self) -> Option<Share> {
        self.shared.connections.try_take(&self.holder)
    }

    /// Records a refusal, for the operator and for the run.
    pub fn report(&self, target: &Target, failure: &Failure) {
        let (store, conversation) = (&self.shared.store, self.conversation());
        let (reason, remedy) = match failure {
            Failure::Refused { reason, remedy } => (reason.clone(), remedy.clone()),
            Failure::Unreachable(error) => (format!("it cannot be reached: {error}"), None),
        };
        if matches!(failure, Failure::Refused { .. }) && self.may_record_event(target) {
            let about = Key::new(Kind::Conversation, &conversation);
            let message = format!("refused to connect to {target}: {reason}");
            store.history.record(Event::new(
                Severity::Warning,
                &about,
                "NetworkRefused",
                message,
            ));
        }
        let folder = store.kept.folder_of(&conversation);
        let (target, last) = (target.to_string(), Timestamp::now());
        store.refusals.add(
            folder,
            Refused {
                conversation,
                target,
                reason,
                remedy,
                count: 1,
                last,
            },
        );
    }

    /// A run that tries without end must not push everything else out of the events.
    fn may_record_event(&self, target: &Target) -> bool {
        let mut reported = self.reported.lock();
        reported.retain(|(_, time)| time.elapsed() < Duration::from_secs(60));
        let is_new = reported.len() < EVENTS_A_MINUTE
            && reported.iter().all(|(earlier, _)| earlier != target);
        if is_new {
            reported.push((target.clone(), Instant::now()));
        }
        is_new
    }
}

/// One connection from a run.
pub struct Connection {
    pub container: Arc<Container>,
    closed: future::Shared<BoxFuture<'static, ()>>,
    _share: Share,
}

impl Connection {
    /// `None` if the container has its whole share of connections.
    pub fn admit(container: Arc<Container>, stream: &Stream) -> Option<Arc<Self>> {
        let closed = stream.closed().boxed().shared();
        Some(Arc::new(Self {
            _share: container.take_share()?,
            container,
            closed,
        }))
    }

    /// Does `work` until it ends, or the run's end of the connection has gone.
    pub async fn while_open(&self, work: impl Future<Output = ()>) {
        let gone = async {
            self.closed.clone().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            () = work => {}
            () = gone => {}
        }
    }

    /// The same in a task of its own, for what follows an HTTP upgrade.
    pub fn spawn(self: Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(async move { self.while_open(work).await });
    }
}
