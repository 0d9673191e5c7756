//! The request that creates a container, and the fingerprint that is taken of it.

use std::collections::BTreeMap;
use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_controllers::{Blueprint, ContainerName, ImageId};
use berth_host::{blocking, hashing::digest};
use berth_specs::{
    Access, ContainerSpec, Grant, HOME, Limits, MountFact, NetworkMode, Reason, Refusal, Role,
    Sender, Settings, json::to_json, or_unlimited,
};
use berth_supervisor::protocol::{KernelLimits, Ticket};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::{EngineClient, Local};
use crate::{
    Kept, User,
    container::{
        self, ARTIFACTS, BINARY, GATEWAY_SOCKET, LINK, VARIABLES, fingerprint, unenforceable,
    },
    label,
    mounts::{self, Checked, Folders, Home},
};

const GATEWAY: &str = "/.berth/gateway";

/// Open files that a run gets, and that it may raise its limit to.
const OPEN_FILES: (u64, u64) = (berth_supervisor::supervisor::OPEN_FILES, 524_288);

pub struct CreateRequest {
    pub blueprint: Blueprint,
    /// In the engine's JSON.
    pub body: Value,
    pub ticket: Ticket,
    /// Where mounts land in a read-only folder of Berth's own, and whether each is a folder.
    pub mount_points: Vec<(PathBuf, bool)>,
}

/// Adds a bind mount to a request's `HostConfig`.
///
/// Podman turns a structured mount into comma-separated text, so a path with a comma has to go in the
/// other form, in which colons separate.
pub fn bind(
    client: &EngineClient,
    host: &mut Value,
    source: &Path,
    target: &Path,
    read_only: bool,
) -> Result<(), Refusal> {
    let holds = |marks: &[char]| {
        [source, target]
            .iter()
            .any(|path| path.to_string_lossy().contains(marks))
    };
    let (list, mount) = match (client.is_podman() && holds(&[',', '"']), holds(&[':'])) {
        (false, _) => (
            "Mounts",
            json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only}),
        ),
        (true, false) => (
            "Binds",
            json!(format!(
                "{}:{}:{}",
                source.display(),
                target.display(),
                if read_only { "ro" } else { "rw" }
            )),
        ),
        (true, true) => {
            let message = format!(
                "cannot mount {}: Podman takes no path with both a colon and a comma or quote",
                source.display()
            );
            return Err(Refusal::new(Reason::UnsafeMount, message)
                .remedy("Rename the folder or the target"));
        }
    };
    if let Some(list) = host[list].as_array_mut() {
        list.push(mount);
    }
    Ok(())
}

impl Local {
    /// Checks the host anew, and says how the container of one role would be created.
    pub(super) async fn request(
        &self,
        client: &EngineClient,
        settings: Arc<Settings>,
        image: &ImageId,
        role: Role,
        kept: &Arc<Kept>,
    ) -> Result<CreateRequest, Refusal> {
        let spec = settings.container_spec(role);
        let (layout, catalog, checked) = (
            self.context.layout.clone(),
            self.context.catalog(),
            spec.clone(),
        );
        let (socket, storage) = (client.info.socket.clone(), client.host.storage.clone());
        let kept = kept.clone();
        let folders = blocking(move || {
            mounts::Policy {
                layout: &layout,
                catalog: &catalog,
                engine_socket: socket.as_ref(),
                engine_storage: &storage,
            }
            .check(&checked, &kept)
        })
        .await?;
        let kept: Vec<&Path> = folders
            .shared()
            .map(Checked::target)
            .chain([HOME.as_ref()])
            .collect();
        self.refuse_volumes_within(image, &kept)?;
        if settings
            .limits
            .cpus
            .is_some_and(|cpus| cpus.0 > client.host.cpus * 1000)
        {
            let refusal = unenforceable("cpus", &format!("it has only {} CPUs", client.host.cpus));
            return Err(refusal.remedy("Lower limits.cpus"));
        }

        let mut body = self.body(client, &spec, image);
        let host = &mut body["HostConfig"];
        match &folders.home {
            Home::Folder(home) => bind(client, host, home.source(), home.target(), false)?,
            Home::Volume(volume) => host["Binds"] = json!([format!("{volume}:{HOME}:nocopy")]),
        }
        bind(client, host, &folders.artifacts, ARTIFACTS.as_ref(), false)?;
        bind(
            client,
            host,
            &self.context.layout.supervisor(),
            BINARY.as_ref(),
            true,
        )?;
        if let Some(folder) = &folders.gateway {
            bind(client, host, folder, GATEWAY.as_ref(), true)?;
        }
        for mount in folders.shared() {
            bind(
                client,
                host,
                mount.source(),
                mount.target(),
                mount.is_read_only(),
            )?;
        }
        let fingerprint = fingerprint(
            &body,
            &spec,
            image,
            &host_fields(client, &folders, &spec.admins),
        );
        let name = ContainerName::new(&settings.name, &fingerprint, &self.context.install);

        // The rest follows from the fingerprint, or from how the daemon happened to be started.
        body["Labels"] = json!({
            label::INSTALL: self.context.install,
            label::OWNER: self.context.install,
            label::CONVERSATION: settings.name,
            label::CONTAINER: name,
            label::ROLE: role,
            label::FINGERPRINT: to_json(&fingerprint),
        });
        let (host, link) = (&mut body["HostConfig"], self.context.layout.link(&name));
        bind(client, host, &link, LINK.as_ref(), true)?;
        let resolver = (spec.network_mode == NetworkMode::Proxy).then_some("resolv.conf");
        for file in ["passwd", "group", "hosts"].into_iter().chain(resolver) {
            bind(
                client,
                host,
                &link.join(file),
                &Path::new("/etc").join(file),
                true,
            )?;
        }
        // Debian's /root is closed to others, which would hide whatever is mounted in it.
        let in_root = |it: &Checked| {
            Some((
                link.join("root")
                    .join(it.target().strip_prefix("/root").ok()?),
                it.source().is_dir(),
            ))
        };
        let mount_points: Vec<_> = folders.shared().filter_map(in_root).collect();
        if !mount_points.is_empty() && folders.shared().all(|it| it.target() != Path::new("/root"))
        {
            bind(client, host, &link.join("root"), "/root".as_ref(), true)?;
        }
        host["Ulimits"] = json!(ulimits(client));

        let usual = container::ticket(&spec);
        let no_unix_sockets = role == Role::Reader;
        let ticket = Ticket {
            // With a user namespace for each container, this holds even where there is no cgroup.
            limits: KernelLimits {
                nproc: usual.limits.pids.filter(|_| client.info.rootless),
                ..usual.limits
            },
            mounts: folders
                .shared()
                .map(|mount| mount.expected().clone())
                .collect(),
            home: folders.home.folder().map(|home| home.expected().clone()),
            gateway: folders
                .gateway
                .as_ref()
                .filter(|_| no_unix_sockets)
                .map(|_| GATEWAY_SOCKET.into()),
            no_unix_sockets,
            ..usual
        };
        let access = Arc::new(self.access(client, &settings, image, role, &folders));
        let workspace = folders.workspace.target().to_owned();
        Ok(CreateRequest {
            blueprint: Blueprint {
                name,
                role,
                fingerprint,
                settings,
                workspace,
                access,
                mount_inodes: folders.mount_inodes,
            },
            body,
            ticket,
            mount_points,
        })
    }

    fn access(
        &self,
        client: &EngineClient,
        settings: &Settings,
        image: &ImageId,
        role: Role,
        folders: &Folders,
    ) -> Access {
        let fact = |source: &Path, target: &Path, mode| MountFact {
            source: source.into(),
            target: target.into(),
            mode,
        };
        let shared = |it: &Checked| {
            if it.source() == self.context.layout.empty() {
                fact(it.target(), it.target(), Grant::None)
            } else if it.is_read_only() {
                fact(it.source(), it.target(), Grant::ReadOnly)
            } else {
                fact(it.source(), it.target(), Grant::ReadWrite)
            }
        };
        let own = [
            fact(folders.home.source(), HOME.as_ref(), Grant::ReadWrite),
            fact(&folders.artifacts, ARTIFACTS.as_ref(), Grant::ReadWrite),
        ];
        let gateway = folders
            .gateway
            .iter()
            .map(|folder| fact(folder, GATEWAY.as_ref(), Grant::ReadOnly));
        let mounts = folders
            .shared()
            .map(shared)
            .chain(own)
            .chain(gateway)
            .collect();
        Access {
            rootless: client.info.rootless,
            ..container::access(settings, image, role, User::current(), mounts)
        }
    }

    fn body(&self, client: &EngineClient, spec: &ContainerSpec, image: &ImageId) -> Value {
        let User { uid, gid } = User::current();
        let Limits { memory, cpus, pids } = spec.limits;
        // Without a delegated cgroup, rootless Podman cannot even be asked for a process limit.
        let has_cgroup = !client.info.rootless
            || (client.host.cgroup_version == "2" && client.host.cgroup_driver == "systemd");
        let bridge = (spec.network_mode == NetworkMode::Bridge)
            .then(|| self.network_name(client, &spec.conversation));
        let sysctls = (spec.network_mode == NetworkMode::Proxy)
            .then(|| BTreeMap::from([container::LOW_PORTS]));
        let no_limit = if client.is_podman() { -1 } else { 0 };
        json!({
            "Image": image,
            "Hostname": spec.conversation,
            "User": format!("{uid}:{gid}"),
            "Entrypoint": self.context.supervisor.command(BINARY),
            "Cmd": [berth_supervisor::supervisor::COMMAND, LINK],
            "WorkingDir": "/",
            "Env": VARIABLES.map(|(name, value)| format!("{name}={value}")),
            "Healthcheck": {"Test": ["NONE"]},
            // The supervisor handles no signal that a run could forge. Berth asks it to stop instead.
            "StopSignal": "SIGKILL",
            // Docker then skips most of a start's cost, and still gives a namespace with loopback up.
            "NetworkDisabled": bridge.is_none(),
            "HostConfig": {
                "NetworkMode": bridge.as_deref().unwrap_or("none"),
                "IpcMode": "private",
                "ShmSize": spec.shared_memory.0.0,
                "Sysctls": sysctls,
                "UsernsMode": client.user_namespace(),
                "CapDrop": ["ALL"],
                "SecurityOpt": security_options(client),
                "Init": false,
                "LogConfig": {"Type": "none"},
                "Memory": memory.map(|memory| memory.0.0),
                "MemorySwap": memory.map(|memory| memory.0.0),
                "CpuPeriod": cpus.map(|_| 100_000),
                "CpuQuota": cpus.map(|cpus| cpus.0 * 100),
                "PidsLimit": has_cgroup.then(|| pids.map_or(no_limit, |pids| i64::from(pids.0))),
                "Binds": [],
                "Mounts": [],
            },
        })
    }
}

pub fn security_options(client: &EngineClient) -> Vec<&'static str> {
    // SELinux would keep the supervisor from the daemon's socket, whatever the socket's label.
    let unlabelled = client
        .host
        .has_security_option("selinux")
        .then_some("label=disable");
    ["no-new-privileges"]
        .into_iter()
        .chain(unlabelled)
        .collect()
}

/// As root, Podman's default ulimits can be above what it may set, which fails the start.
pub fn ulimits(client: &EngineClient) -> Option<Value> {
    if !client.is_podman() || client.info.rootless {
        return None;
    }
    let within = |resource, wanted: u64| {
        getrlimit(resource)
            .maximum
            .map_or(wanted, |most| most.min(wanted))
    };
    let pid_max = std::fs::read_to_string("/proc/sys/kernel/pid_max")
        .ok()
        .and_then(|most| most.trim().parse().ok());
    let processes = within(Resource::Nproc, pid_max.unwrap_or(32_768));
    Some(json!([
        {"Name": "nofile", "Soft": within(Resource::Nofile, OPEN_FILES.0), "Hard": within(Resource::Nofile, OPEN_FILES.1)},
        {"Name": "nproc", "Soft": processes, "Hard": processes},
    ]))
}

/// The parts of a fingerprint that only a container on this host has.
fn host_fields(
    client: &EngineClient,
    folders: &Folders,
    admins: &BTreeSet<Sender>,
) -> [(&'static str, String); 6] {
    // A folder that was deleted and made again is another folder, which a running container would not see.
    let folder = |mounts: &[Checked]| {
        let each: Vec<_> = mounts
            .iter()
            .map(|it| (it.source(), it.target(), it.is_read_only(), it.identity()))
            .collect();
        digest(&[&to_json(&each)])[..12].to_owned()
    };
    [
        ("admins", digest(&[&to_json(admins)])[..12].to_owned()),
        (
            "gatewaySockets",
            or_unlimited(
                folders
                    .gateway
                    .as_ref()
                    .and_then(|it| it.metadata().ok())
                    .map(|it| it.ino()),
            ),
        ),
        ("engine", client.info.name.to_string()),
        ("HOME", folder(folders.home.folder().cloned().as_slice())),
        ("mounts", folder(&folders.mounts)),
        (
            "workspace",
            folder(std::slice::from_ref(&folders.workspace)),
        ),
    ]
}
