//! Layering: built-in defaults, then Runtime defaults, then the Profile, then the Conversation.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Rule;
use crate::{BackupsSpec, SnapshotPolicy};
use crate::{
    ClusterSpec, Count, Cpus, Endpoint, EngineChoice, EnvName, Flag, HostPath, HostPattern,
    Identity, ImageRef, Memory, Mount, Name, NetworkMode, Pids, Principal, ProfileSpec, Record,
    Run, RuntimeSpec, SUDO_PLATFORM, Sender, Size, Span, State, Text, kinds::Layer,
};

/// The Runtime, with every default filled in.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub engine: EngineChoice,
    pub cluster: ClusterSpec,
    pub max_running: usize,
    pub max_concurrent_runs: Option<usize>,
    pub wait_timeout: Span,
    pub min_free_disk: Size,
    pub keep_runs: Span,
    pub admin_host_home: bool,
    pub admins: Vec<Sender>,
    /// The connectors with `speaksForAdmins`, each with its platforms.
    #[serde(skip)]
    pub admin_connectors: BTreeMap<Name, Vec<Name>>,
    pub shared_folders: Vec<HostPath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backups: Option<BackupsSpec>,
}

impl Policy {
    pub const MAX_RUNNING: usize = 8;
    pub const WAIT_TIMEOUT: Duration = Duration::from_secs(5 * 60);
    pub const MIN_FREE_DISK: Size = Size(1 << 30);

    pub fn is_on_cluster(&self) -> bool {
        self.engine == EngineChoice::Kubernetes
    }

    /// Whether the claim is that of a current admin, made by someone who may make it.
    pub fn admin<'a>(&self, claim: &'a Claim) -> Option<Admin<'a>> {
        let trusted = match &claim.by {
            Principal::Operator => true,
            Principal::Connector(name) => self
                .admin_connectors
                .get(name)
                .is_some_and(|all| all.iter().any(|it| &**it == claim.sender.platform())),
        };
        (trusted && self.admins.contains(&claim.sender)).then_some(Admin(&claim.sender))
    }

    /// The same, for a sudo thread, which only Slack has.
    pub fn sudoer<'a>(&self, claim: &'a Claim) -> Option<Admin<'a>> {
        self.admin(claim)
            .filter(|_| claim.sender.platform() == SUDO_PLATFORM)
    }
}

/// Someone's word for whose work something is. It grants nothing until [`Policy::admin`] has checked it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub sender: Sender,
    pub by: Principal,
}

impl Claim {
    pub fn of(sender: Option<&Sender>, by: &Principal) -> Option<Self> {
        sender.map(|sender| Self {
            sender: sender.clone(),
            by: by.clone(),
        })
    }
}

/// Proof that a sender has just been found to be an admin. Only [`Policy::admin`] makes one.
#[derive(Debug)]
pub struct Admin<'a>(&'a Sender);

impl Admin<'_> {
    pub fn sender(&self) -> &Sender {
        self.0
    }
}

impl From<&RuntimeSpec> for Policy {
    fn from(spec: &RuntimeSpec) -> Self {
        Self {
            engine: spec.engine.unwrap_or(EngineChoice::Auto),
            cluster: spec.cluster.clone().unwrap_or_default(),
            max_running: spec
                .max_running
                .map_or(Self::MAX_RUNNING, |count| count.0 as usize),
            max_concurrent_runs: spec
                .max_concurrent_runs
                .and_then(|limit| limit.0)
                .map(|count| count.0 as usize),
            wait_timeout: spec.wait_timeout.unwrap_or(Span(Self::WAIT_TIMEOUT)),
            min_free_disk: spec.min_free_disk.unwrap_or(Self::MIN_FREE_DISK),
            keep_runs: spec.keep_runs.unwrap_or(Span(Run::KEPT)),
            admin_host_home: spec.admin_host_home.unwrap_or_default().0,
            admins: spec.admins.clone().unwrap_or_default(),
            admin_connectors: BTreeMap::new(),
            shared_folders: spec.shared_folders.clone().unwrap_or_default(),
            backups: spec.backups.as_deref().cloned(),
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::from(&RuntimeSpec::default())
    }
}

/// The limits on a container. One that is absent is not limited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Cpus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<Pids>,
}

impl Limits {
    pub const PIDS: Pids = Count(1024);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    pub mode: NetworkMode,
    /// If absent, every public host is allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<HostPattern>>,
    pub allow_private: Vec<Endpoint>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
}

/// A conversation, with all its layers applied.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    #[serde(skip)]
    pub name: Name,
    #[serde(skip)]
    pub generation: u64,
    #[serde(flatten)]
    pub identity: Identity,
    pub state: State,
    /// Whether both switches that grant the host home are on.
    pub host_home: bool,
    /// With the host home, who may write it. What a former admin left running must not stay beside the others.
    #[serde(skip)]
    pub admins: BTreeSet<Sender>,
    pub workspace: Option<HostPath>,
    /// In its canonical spelling.
    pub image: ImageRef,
    pub idle_timeout: Option<Span>,
    pub limits: Limits,
    /// Berth enforces this one itself, so a change recreates nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_limit: Option<Size>,
    pub shared_memory: Memory,
    /// Sorted by target, so a parent is mounted before what lies in it.
    pub mounts: Vec<Mount>,
    pub env: BTreeMap<EnvName, Text>,
    pub network: Network,
    pub secrets: BTreeSet<Name>,
    pub snapshots: SnapshotPolicy,
    pub gateway_sockets: Option<HostPath>,
}

impl Settings {
    pub const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
    pub const SHARED_MEMORY: Memory = Memory(Size(512 << 20));

    /// `None` unless `record` is a conversation.
    pub(crate) fn layer(
        record: &Record,
        runtime: Option<&RuntimeSpec>,
        profile: Option<&ProfileSpec>,
    ) -> Option<Self> {
        let spec = record.conversation()?;
        let granted = |flag: Option<Flag>| flag.unwrap_or_default().0;
        let host_home =
            granted(spec.admin) && granted(runtime.and_then(|runtime| runtime.admin_host_home));
        let admins = runtime
            .and_then(|runtime| runtime.admins.as_ref())
            .filter(|_| host_home);
        let mut settings = Self {
            name: record.metadata.name.clone(),
            generation: record.metadata.generation.unwrap_or_default(),
            identity: record.identity()?,
            state: spec.state.unwrap_or(State::OnDemand),
            host_home,
            admins: admins.into_iter().flatten().cloned().collect(),
            workspace: spec.workspace.clone(),
            image: ImageRef::built_in(),
            idle_timeout: Some(Span(Self::IDLE_TIMEOUT)),
            limits: Limits {
                pids: Some(Limits::PIDS),
                ..Limits::default()
            },
            disk_limit: None,
            shared_memory: Self::SHARED_MEMORY,
            mounts: Vec::new(),
            env: BTreeMap::new(),
            secrets: BTreeSet::new(),
            snapshots: SnapshotPolicy::default(),
            gateway_sockets: runtime.and_then(|runtime| runtime.gateway_sockets.clone()),
            network: Network {
                mode: NetworkMode::Proxy,
                allow: None,
                allow_private: Vec::new(),
                rules: Vec::new(),
            },
        };
        let defaults = runtime.and_then(|runtime| runtime.defaults.as_ref());
        for layer in [defaults, profile]
            .into_iter()
            .flatten()
            .map(ProfileSpec::layer)
            .chain([spec.layer()])
        {
            settings.apply(&layer);
        }
        settings.mounts.sort_by(|a, b| a.target.cmp(&b.target));
        Some(settings)
    }

    fn apply(&mut self, layer: &Layer) {
        fn set<T>(slot: &mut T, value: Option<T>) {
            if let Some(value) = value {
                *slot = value;
            }
        }
        set(&mut self.image, layer.image.map(ImageRef::canonical));
        set(
            &mut self.idle_timeout,
            layer.idle_timeout.map(|limit| limit.0),
        );
        if let Some(limits) = layer.limits {
            set(&mut self.limits.memory, limits.memory.map(|limit| limit.0));
            set(&mut self.limits.cpus, limits.cpus.map(|limit| limit.0));
            set(&mut self.limits.pids, limits.pids.map(|limit| limit.0));
            set(&mut self.shared_memory, limits.shared_memory);
            set(&mut self.disk_limit, limits.disk.map(|limit| limit.0));
        }
        for mount in layer.mounts {
            self.mounts.retain(|earlier| earlier.target != mount.target);
            self.mounts.push(Mount {
                read_only: Some(Flag(mount.is_read_only())),
                ..mount.clone()
            });
        }
        self.env
            .extend(layer.env.into_iter().flat_map(|env| env.0.clone()));
        if let Some(snapshots) = layer.snapshots {
            set(&mut self.snapshots.auto, snapshots.auto.map(|flag| flag.0));
            set(&mut self.snapshots.keep, snapshots.keep);
        }
        match layer.secrets {
            Some([]) => self.secrets.clear(),
            Some(names) => self.secrets.extend(names.iter().cloned()),
            None => {}
        }
        if let Some(network) = layer.network {
            set(&mut self.network.rules, network.rules.clone());
            set(&mut self.network.mode, network.mode);
            set(
                &mut self.network.allow,
                network
                    .allow
                    .as_ref()
                    .map(|list| list.hosts().map(<[_]>::to_vec)),
            );
            set(
                &mut self.network.allow_private,
                network.allow_private.clone(),
            );
        }
    }
}
