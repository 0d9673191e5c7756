//! The `spec` of each kind of record. These comments are the field reference that users read.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Rule;
use crate::{
    AllowList, ClusterSpec, Count, Cpus, Endpoint, EnvName, Flag, HostPath, ImageRef, Limit,
    Limits, Memory, Name, NetworkMode, Pids, PlatformId, Policy, Run, Sender, Settings, Size, Span,
    Target, Text, Timeout, scalar::keywords,
};
use crate::{BackupsSpec, SnapshotsSpec};

/// Declares a spec: unknown fields are errors, and a field in `optional` may be left out or blank.
macro_rules! spec {
    (
        $(#[$meta:meta])* $type:ident
        $(required { $($(#[$required_meta:meta])* $required:ident: $required_type:ty,)* })?
        optional { $($(#[$optional_meta:meta])* $optional:ident: $optional_type:ty,)* }
    ) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        $(#[$meta])*
        #[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a map of fields")]
        pub struct $type {
            $($($(#[$required_meta])* pub $required: $required_type,)*)?
            $(
                $(#[$optional_meta])*
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $optional: Option<$optional_type>,
            )*
        }
    };
}

/// Declares a spec that ends in the fields of a Profile. Serde's `flatten` would let unknown fields by.
macro_rules! layer {
    ($(#[$meta:meta])* $type:ident $(required $required:tt)? optional { $($optional:tt)* }) => {
        spec! {
            $(#[$meta])* $type $(required $required)?
            optional {
                $($optional)*
                /// The image that containers are created from. It is never pulled or built during a turn.
                #[schemars(extend("default" = ImageRef::built_in()), example = &"team/tools:latest")]
                image: ImageRef,
                /// How long a container stays up after its last lease ends, or `never`.
                #[schemars(extend("default" = Span(Settings::IDLE_TIMEOUT)), example = &"30m", example = &"never")]
                idle_timeout: Timeout,
                /// What one container may use. A limit that the host cannot enforce refuses work.
                limits: LimitsSpec,
                /// Host folders to mount. Layers merge by `target`.
                mounts: Vec<Mount>,
                /// Variables for every run, exactly as typed. Layers merge by name. Not for secrets.
                #[schemars(example = serde_json::json!({"LOG_LEVEL": "debug"}))]
                env: Variables,
                /// What the container may reach.
                network: NetworkSpec,
                /// The Secrets that runs may use. Layers add up, and an empty list drops the inherited ones.
                #[schemars(example = serde_json::json!(["github"]))]
                secrets: Vec<Name>,
                /// Whether Berth takes a snapshot after each turn, and how long it keeps those.
                snapshots: SnapshotsSpec,
            }
        }

        impl $type {
            pub(crate) fn layer(&self) -> Layer<'_> {
                Layer {
                    image: self.image.as_ref(),
                    idle_timeout: self.idle_timeout,
                    limits: self.limits.as_ref(),
                    mounts: self.mounts.as_deref().unwrap_or_default(),
                    env: self.env.as_ref(),
                    network: self.network.as_ref(),
                    secrets: self.secrets.as_deref(),
                    snapshots: self.snapshots.as_ref(),
                }
            }
        }
    };
}

pub(crate) use spec;

/// The fields that Runtime defaults, a Profile and a Conversation share.
pub(crate) struct Layer<'a> {
    pub image: Option<&'a ImageRef>,
    pub idle_timeout: Option<Timeout>,
    pub limits: Option<&'a LimitsSpec>,
    pub mounts: &'a [Mount],
    pub env: Option<&'a Variables>,
    pub network: Option<&'a NetworkSpec>,
    pub secrets: Option<&'a [Name]>,
    pub snapshots: Option<&'a SnapshotsSpec>,
}

/// Variables by name. A blank value inherits; `""` is the empty text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "BTreeMap<EnvName, Option<Text>>")]
#[schemars(inline)]
pub struct Variables(pub BTreeMap<EnvName, Text>);

impl From<BTreeMap<EnvName, Option<Text>>> for Variables {
    fn from(given: BTreeMap<EnvName, Option<Text>>) -> Self {
        Self(
            given
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .collect(),
        )
    }
}

keywords!(
    /// Which container engine Berth uses.
    EngineChoice { Auto = "auto", Podman = "podman", Docker = "docker", Kubernetes = "kubernetes" }
);

keywords!(
    /// When a conversation's container runs.
    State { OnDemand = "OnDemand", Running = "Running", Stopped = "Stopped" }
);

spec! {
    /// Settings for the whole host. There is at most one Runtime, named `default`.
    #[derive(Default)]
    RuntimeSpec
    optional {
        /// `auto` takes `CONTAINER_HOST` or `DOCKER_HOST` if set, else Podman, else Docker, and then stays
        /// with the engine that it has used before. The other values insist on one.
        #[schemars(extend("default" = "auto"))]
        engine: EngineChoice,
        /// How the cluster is set up, for `engine: kubernetes`.
        cluster: ClusterSpec,
        /// How many containers may be up at once. Those that are starting or stopping count.
        #[schemars(extend("default" = Policy::MAX_RUNNING))]
        max_running: Count<1>,
        /// How many runs may be going at once, over all conversations.
        #[schemars(extend("default" = "unlimited"), example = 4)]
        max_concurrent_runs: Limit<Count<1>>,
        /// How long work may queue for a slot or a run permit before it is refused.
        #[schemars(extend("default" = Span(Policy::WAIT_TIMEOUT)))]
        wait_timeout: Span,
        /// The free space to keep on each disk. A conversation that is about to use it is paused. If something
        /// else has, only an operator's work is admitted.
        #[schemars(extend("default" = Policy::MIN_FREE_DISK))]
        min_free_disk: Size,
        /// How long a finished run is kept, with its log, its artifacts and its idempotency key.
        #[schemars(extend("default" = Span(Run::KEPT)), example = &"1h")]
        keep_runs: Span,
        /// Whether conversations with `admin: true` get the daemon account's home folder.
        #[schemars(extend("default" = false))]
        admin_host_home: Flag,
        /// The organization's admins, as `PLATFORM:USER`.
        #[schemars(example = serde_json::json!(["slack:U024BE7LH"]))]
        admins: Vec<Sender>,
        /// Host folders under which `mounts` and `workspace` may point.
        #[schemars(example = serde_json::json!(["/srv/shared"]))]
        shared_folders: Vec<HostPath>,
        /// A folder for a gateway's control sockets. What listens at `NAME/gateway.sock` in it can be reached
        /// from the conversation `NAME` alone, at `$BERTH_GATEWAY_SOCKET`.
        #[schemars(example = &"/run/gateway")]
        gateway_sockets: HostPath,
        /// Backups to a restic repository, on a schedule.
        backups: Box<BackupsSpec>,
        /// What every conversation starts from. The fields are those of a Profile.
        defaults: ProfileSpec,
    }
}

layer! {
    /// Settings that many conversations share.
    #[derive(Default)]
    ProfileSpec
    optional {}
}

layer! {
    /// One chat conversation, and the container that it gets.
    ConversationSpec
    required {
        /// The chat platform, as a DNS label. It cannot be changed.
        #[schemars(example = &"slack", example = &"teams", example = &"google-chat")]
        platform: Name,
    }
    optional {
        /// The platform's own id for the conversation; by default the record's name. It cannot be changed.
        #[schemars(example = &"C024BE91L")]
        id: PlatformId,
        /// The Profile that this conversation builds on.
        #[schemars(example = &"builder")]
        profile: Name,
        /// `OnDemand` starts a container for work and stops it when idle. `Running` keeps one up.
        /// `Stopped` lets live work finish and refuses new work.
        #[schemars(extend("default" = "OnDemand"))]
        state: State,
        /// Whether this is an Admin conversation, which gets the host home while `adminHostHome` is on.
        #[schemars(extend("default" = false))]
        admin: Flag,
        /// The working directory, mounted at its host path. It must exist under `sharedFolders`. By default
        /// Berth makes `PLATFORM/NAME` under `BERTH_WORKSPACE_DIR`. Changing it moves no files.
        #[schemars(example = &"/srv/shared/backend")]
        workspace: HostPath,
    }
}

spec! {
    /// What one container may use. `unlimited` lifts an inherited limit.
    LimitsSpec
    optional {
        /// Memory, swap included. Units are powers of 1024, and `m` is MiB.
        #[schemars(extend("default" = "unlimited"), example = &"512m", example = &"2Gi")]
        memory: Limit<Memory>,
        /// Processor time, in CPUs.
        #[schemars(extend("default" = "unlimited"), example = 1.5, example = &"500m")]
        cpus: Limit<Cpus>,
        /// Processes and threads.
        #[schemars(extend("default" = Limits::PIDS))]
        pids: Limit<Pids>,
        /// The size of `/dev/shm`. What is used of it counts as memory.
        #[schemars(extend("default" = Settings::SHARED_MEMORY), example = &"2g")]
        shared_memory: Memory,
        /// All that the conversation keeps: HOME, workspace, `/tmp`, artifacts, run logs and snapshots. Past it, its runs
        /// are paused.
        #[schemars(extend("default" = "unlimited"), example = &"20g")]
        disk: Limit<Size>,
    }
}

spec! {
    /// A host folder, mounted in the container.
    Mount
    required {
        /// The folder on the host. It must exist and, with links resolved, lie under `sharedFolders`.
        #[schemars(example = &"/srv/shared/handbook")]
        source: HostPath,
        /// Where it appears in the container. No target may lie in another.
        #[schemars(example = &"/mnt/handbook")]
        target: Target,
    }
    optional {
        /// Whether runs are kept from writing to it.
        #[schemars(extend("default" = false))]
        read_only: Flag,
    }
}

impl Mount {
    /// The first mount whose target is, or lies in, another's. A run could bend the inner one with a link.
    pub(crate) fn first_clash(mounts: &[Self]) -> Option<(usize, String)> {
        let mut sorted: Vec<_> = mounts.iter().map(|mount| &mount.target).zip(0..).collect();
        sorted.sort();
        let [(outer, _), (inner, index)] = sorted
            .array_windows()
            .find(|[a, b]| b.0.as_path().starts_with(a.0.as_path()))?;
        Some((
            *index,
            format!("the mount target `{inner}` clashes with the target `{outer}`"),
        ))
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only.unwrap_or_default().0
    }
}

spec! {
    /// What a container may reach.
    #[schemars(extend("not" = {
        "type": "object",
        "required": ["mode", "allow"],
        "properties": {"mode": {"type": "string", "pattern": "^[Bb][Rr][Ii][Dd][Gg][Ee]$"}, "allow": {"type": "array"}},
    }))]
    NetworkSpec
    optional {
        /// `Proxy` reaches public hosts through the daemon, `None` reaches nothing, and `Bridge` joins an
        /// engine network.
        #[schemars(extend("default" = "Proxy"))]
        mode: NetworkMode,
        /// The only hosts that the proxy reaches, each on any port or as `HOST:PORT`. Left out, every public host; empty, none. `unlimited` lifts an
        /// inherited list, which `Bridge` requires.
        #[schemars(example = serde_json::json!(["*.example.com", "example.com"]), example = &"unlimited")]
        allow: AllowList,
        /// Each exact private `ADDRESS:PORT` that the proxy may reach.
        #[schemars(example = serde_json::json!(["127.0.0.1:5432"]))]
        allow_private: Vec<Endpoint>,
        /// Limits on methods and paths. A host with rules allows only what one of them matches.
        rules: Vec<Rule>,
    }
}

spec! {
    /// How an image reference is built, and so when it is stale.
    ImageSpec
    required {
        /// The reference that conversations name in `image`.
        #[schemars(example = &"team/tools:latest")]
        reference: ImageRef,
    }
    optional {
        /// What it is built from.
        build: BuildSpec,
    }
}

spec! {
    /// The inputs of a build. A change to any of them makes the image stale.
    #[derive(Default)]
    BuildSpec
    optional {
        /// The folder to build in. Its `.containerignore` or `.dockerignore` applies. Left out, the sources
        /// of the runtime image that Berth carries.
        #[schemars(example = &"./tools")]
        context: HostPath,
        /// The build file, relative to the context. A context that has only a `Dockerfile` uses that.
        #[schemars(extend("default" = "Containerfile"))]
        containerfile: Text,
        /// Build arguments. Not for secrets: an image's history keeps them.
        #[schemars(example = serde_json::json!({"BASE_IMAGE": "team/debian:12"}))]
        args: Variables,
        /// A PEM file of further certificate authorities, as behind a company proxy. It joins the context as
        /// `extra-ca.crt`, which the runtime image trusts.
        #[schemars(example = &"/etc/ssl/certs/company.pem")]
        ca_bundle: HostPath,
    }
}

spec! {
    /// What one gateway's tokens may do.
    ConnectorSpec
    required {
        /// The platforms whose conversations it sees, declares and runs work in.
        #[schemars(example = serde_json::json!(["slack"]))]
        platforms: Vec<Name>,
    }
    optional {
        /// The Profiles that it may name. The first is its default.
        #[schemars(example = serde_json::json!(["builder"]))]
        profiles: Vec<Name>,
        /// Whether a sender that it names can count as an admin.
        #[schemars(extend("default" = false))]
        speaks_for_admins: Flag,
        /// The personal Secrets whose values it may set and delete, for the users of its own platforms.
        #[schemars(example = serde_json::json!(["github"]))]
        secrets: Vec<Name>,
    }
}
