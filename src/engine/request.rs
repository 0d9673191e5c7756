//! The request that creates a container, and the fingerprint that is taken of it.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use berth_controllers::*;
use berth_image::protocol::{self, KernelLimits, Ticket};
use berth_specs::*;
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::{
    Client, Local,
    accounts::User,
    label,
    mounts::{self, Checked, Folders},
};
use crate::{
    links::unenforceable,
    util::{blocking, digest, to_json},
};

/// Where Berth's folders appear in a container.
pub const BINARY: &str = "/.berth/bin";
const LINK: &str = "/.berth/link";
pub const ARTIFACTS: &str = "/.berth/artifacts";

/// Open files that a run gets, and that it may raise its limit to.
const OPEN_FILES: (u64, u64) = (65_536, 524_288);

pub struct CreateRequest {
    pub blueprint: Blueprint,
    /// In the engine's JSON.
    pub body: Value,
    pub ticket: Ticket,
}

fn bind(source: &Path, target: &Path, read_only: bool) -> Value {
    json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": read_only})
}

impl Local {
    /// Checks the host anew, and says how the container of one role would be created.
    pub(super) async fn request(
        &self,
        client: &Client,
        settings: Arc<Settings>,
        image: &ImageId,
        role: Role,
    ) -> Result<CreateRequest, Refusal> {
        let (layout, catalog, checked) = (self.layout.clone(), self.store.catalog(), settings.clone());
        let (socket, storage) = (client.info.socket.clone(), client.host.storage.clone());
        let folders = blocking(move || {
            mounts::Policy {
                layout: &layout,
                catalog: &catalog,
                engine_socket: socket.as_ref(),
                engine_storage: &storage,
            }
            .check(&checked)
        })
        .await?;
        if settings.limits.cpus.is_some_and(|cpus| cpus.0 > client.host.cpus * 1000) {
            let refusal = unenforceable("cpus", &format!("it has only {} CPUs", client.host.cpus));
            return Err(refusal.remedy("Lower limits.cpus"));
        }

        let mut body = self.body(client, &settings, image, role, &folders);
        let fingerprint = fingerprint(&body, &settings, image, role, &folders);
        let name = ContainerName(
            format!("berth-{}-{}-{}", settings.name, &fingerprint.hash[..8], self.store.install).into(),
        );
        self.add_identity(client, &mut body, &name, &settings.name, role, &fingerprint);

        let Limits { memory, cpus, pids } = settings.limits;
        let pids = pids.map(|pids| u64::from(pids.0));
        let limits = KernelLimits {
            memory: memory.map(|memory| memory.0.0),
            milli_cpus: cpus.map(|cpus| u64::from(cpus.0)),
            pids,
            nproc: pids.filter(|_| client.info.rootless),
        };
        let mounts =
            folders.mounts.iter().chain([&folders.workspace]).map(|mount| mount.expected().clone()).collect();
        let ticket = Ticket { limits, mounts, ..Ticket::default() };
        let workspace = folders.workspace.target().to_owned();
        Ok(CreateRequest {
            blueprint: Blueprint { name, role, fingerprint, settings, workspace },
            body,
            ticket,
        })
    }

    fn body(
        &self,
        client: &Client,
        settings: &Settings,
        image: &ImageId,
        role: Role,
        folders: &Folders,
    ) -> Value {
        let User { uid, gid } = User::current();
        let Limits { memory, cpus, pids } = settings.limits;
        let shared = || folders.mounts.iter().chain([&folders.workspace]);
        let own = [
            bind(&self.layout.supervisor(), BINARY.as_ref(), true),
            bind(&folders.artifacts, ARTIFACTS.as_ref(), false),
        ];
        let mounts: Vec<Value> =
            shared().map(|it| bind(it.source(), it.target(), it.is_read_only())).chain(own).collect();

        // Debian's /root is closed to others, which would hide whatever is mounted in it.
        let hidden =
            shared().any(|mount| mount.target().parent().is_some_and(|parent| parent.starts_with("/root")));
        let mask = if client.is_podman() { "mode=755,size=64k,notmpcopyup" } else { "mode=755,size=64k" };
        // SELinux would keep the supervisor from the daemon's socket, whatever the socket's label.
        let unlabelled = client.host.has_security_option("selinux").then_some("label=disable");
        // Without a delegated cgroup, rootless Podman cannot even be asked for a process limit.
        let has_cgroup = !client.info.rootless
            || (client.host.cgroup_version == "2" && client.host.cgroup_driver == "systemd");
        let no_limit = if client.is_podman() { -1 } else { 0 };
        json!({
            "Image": image,
            "Hostname": settings.name,
            "User": format!("{uid}:{gid}"),
            "Entrypoint": self.supervisor.command(BINARY),
            "Cmd": [berth_image::supervisor::COMMAND, LINK],
            "WorkingDir": "/",
            "Env": [format!("HOME={HOME}"), format!("USER={}", User::NAME), format!("LOGNAME={}", User::NAME)],
            "Healthcheck": {"Test": ["NONE"]},
            // The supervisor handles no signal that a run could forge. Berth asks it to stop instead.
            "StopSignal": "SIGKILL",
            // Docker then skips most of a start's cost, and still gives a namespace with loopback up.
            "NetworkDisabled": true,
            "HostConfig": {
                "NetworkMode": "none",
                "IpcMode": "private",
                "UsernsMode": User::namespace(client),
                "CapDrop": ["ALL"],
                "SecurityOpt": Vec::from_iter(["no-new-privileges"].into_iter().chain(unlabelled)),
                "Init": false,
                "LogConfig": {"Type": "none"},
                "Memory": memory.map(|memory| memory.0.0),
                "MemorySwap": memory.map(|memory| memory.0.0),
                "CpuPeriod": cpus.map(|_| 100_000),
                "CpuQuota": cpus.map(|cpus| cpus.0 * 100),
                "PidsLimit": has_cgroup.then(|| pids.map_or(no_limit, |pids| i64::from(pids.0))),
                "Binds": [format!("{}:{HOME}:nocopy", self.home_volume(&settings.name, role))],
                "Mounts": mounts,
                "Tmpfs": hidden.then(|| json!({"/root": mask})),
            },
        })
    }

    /// Adds what follows from the fingerprint, and what depends on how the daemon happened to be started.
    fn add_identity(
        &self,
        client: &Client,
        body: &mut Value,
        name: &ContainerName,
        conversation: &Name,
        role: Role,
        fingerprint: &Fingerprint,
    ) {
        body["Labels"] = json!({
            label::INSTALL: self.store.install,
            label::CONVERSATION: conversation,
            label::CONTAINER: name,
            label::ROLE: role,
            label::FINGERPRINT: to_json(fingerprint),
        });
        let link = self.layout.link(name);
        let etc = ["passwd", "group", "hosts"]
            .map(|file| bind(&link.join(file), &Path::new("/etc").join(file), true));
        let host = &mut body["HostConfig"];
        host["Mounts"]
            .as_array_mut()
            .into_iter()
            .for_each(|mounts| mounts.extend(etc.iter().cloned().chain([bind(&link, LINK.as_ref(), true)])));
        if client.is_podman() {
            let pids = fingerprint.fields.get("limits.pids").and_then(|pids| pids.parse().ok());
            host["Ulimits"] = podman_ulimits(pids.filter(|_| client.info.rootless));
        }
    }
}

/// Podman's default ulimits can be above what it may set, which fails the start. With a user namespace for
/// each container, `nproc` also enforces the process limit where there is no cgroup to do so.
fn podman_ulimits(processes: Option<u64>) -> Value {
    let within = |resource, wanted: u64| getrlimit(resource).maximum.map_or(wanted, |most| most.min(wanted));
    let processes = within(Resource::Nproc, processes.unwrap_or(4_194_304));
    json!([
        {"Name": "nofile", "Soft": within(Resource::Nofile, OPEN_FILES.0), "Hard": within(Resource::Nofile, OPEN_FILES.1)},
        {"Name": "nproc", "Soft": processes, "Hard": processes},
    ])
}

fn fingerprint(
    body: &Value,
    settings: &Settings,
    image: &ImageId,
    role: Role,
    folders: &Folders,
) -> Fingerprint {
    fn limit(limit: Option<impl ToString>) -> String {
        limit.map_or("unlimited".into(), |limit| limit.to_string())
    }
    // A folder that was deleted and made again is another folder, which a running container would not see.
    let folder = |mounts: &[Checked]| {
        let each: Vec<_> = mounts
            .iter()
            .map(|it| (it.source(), it.target(), it.is_read_only(), it.expected().inode))
            .collect();
        digest(&[&to_json(&each)])[..12].to_owned()
    };
    let fields = [
        ("limits.memory", limit(settings.limits.memory)),
        ("limits.cpus", limit(settings.limits.cpus)),
        ("limits.pids", limit(settings.limits.pids)),
        ("mounts", folder(&folders.mounts)),
        ("workspace", folder(std::slice::from_ref(&folders.workspace))),
    ];
    let fields = BTreeMap::from(fields.map(|(field, value)| (field.to_owned(), value)));
    let hash = digest(&[&body.to_string(), &to_json(&fields), role.as_str(), &protocol::VERSION.to_string()]);
    Fingerprint { hash: hash[..32].to_owned(), image: image.clone(), fields }
}
