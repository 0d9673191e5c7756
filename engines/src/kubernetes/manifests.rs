//! The objects that Berth writes. Every Pod meets the restricted Pod Security Standard and has no token.

use std::{path::Path, sync::Arc};

use berth_controllers::{Blueprint, ContainerName, ImageId};
use berth_specs::{
    ClusterSpec, ContainerSpec, Grant, HOME, Limits, MountFact, Name, NetworkMode, Refusal, Role,
    Settings, Size, json::to_json,
};
use berth_supervisor::pod::{self, Setup, mount, tls, variable};
use serde_json::{Value, json};

use super::{Cluster, own_image};
use crate::{
    Holds, Kept, Place, User,
    container::{self, ARTIFACTS, BINARY, LINK, VARIABLES},
    label,
};

/// The label that picks a Pod's NetworkPolicy.
const NETWORK: &str = "berth.network";
/// The label of all Pods that mount one conversation's claims.
const CLAIMS: &str = "berth.claims";
/// The annotation that says what a claim was made to ask for. The cluster fills in defaults.
pub const ASKED: &str = "berth.asked";
/// The annotation from which a new database learns whose a claim is.
pub const IDENTITY: &str = "berth.identity";
const SETUP: &str = "berth.setup";

const ETC: [&str; 2] = ["passwd", "group"];

pub fn merged(mut base: Value, more: Value) -> Value {
    json_patch::merge(&mut base, &more);
    base
}

fn hardened(container: Value) -> Value {
    let context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    merged(
        json!({"securityContext": context, "terminationMessagePolicy": "FallbackToLogsOnError"}),
        container,
    )
}

pub fn claim_volume(name: &str, claim: &str) -> Value {
    json!({"name": name, "persistentVolumeClaim": {"claimName": claim}})
}

pub fn mounted(volume: &str, at: impl AsRef<Path>) -> Value {
    json!({"name": volume, "mountPath": at.as_ref()})
}

fn part_of(volume: &str, part: &str, at: impl AsRef<Path>) -> Value {
    merged(mounted(volume, at), json!({"subPath": part}))
}

fn read_only(mount: Value) -> Value {
    merged(mount, json!({"readOnly": true}))
}

/// The claims of HOME and the workspace.
fn claims_of(kept: &Kept) -> [&str; 2] {
    [Holds::Home, Holds::Workspace].map(|holds| {
        kept.place(holds)
            .and_then(Place::volume)
            .unwrap_or_default()
    })
}

impl Cluster {
    fn own_name(&self, what: &str) -> String {
        format!("berth-{what}-{}", self.context.install)
    }

    pub(super) fn secret(&self) -> Value {
        let metadata = json!({"name": self.own_name("keys"), "labels": {label::INSTALL: self.context.install}});
        json!({"metadata": metadata, "immutable": true, "stringData": {"secret": self.context.supervisors.pod_secret()}})
    }

    /// Only the daemon may call in. It is a Pod that Berth did not make, or a machine outside the cluster.
    pub(super) fn policy(&self, mode: NetworkMode) -> Value {
        let pods = json!({"podSelector": {"matchExpressions": [{"key": label::INSTALL, "operator": "DoesNotExist"}]}});
        let interfaces = if_addrs::get_if_addrs()
            .unwrap_or_default()
            .into_iter()
            .filter(|it| !it.is_loopback());
        let own = interfaces.map(|it| json!({"ipBlock": {"cidr": format!("{}/{}", it.ip(), if it.ip().is_ipv4() { 32 } else { 128 })}}));
        json!({
            "metadata": {"name": self.own_name(&mode.as_str().to_lowercase()), "labels": {label::INSTALL: self.context.install}},
            "spec": {
                "podSelector": {"matchLabels": {label::INSTALL: self.context.install, NETWORK: mode}},
                "policyTypes": ["Ingress", "Egress"],
                "ingress": [{"from": Vec::from_iter(own.chain([pods])), "ports": [{"protocol": "TCP", "port": tls::PORT}]}],
                // The proxy's traffic goes back over the daemon's own connection.
                "egress": if mode == NetworkMode::Bridge { json!([{}]) } else { json!([]) },
            },
        })
    }

    /// The class and the size that the Runtime asks for.
    fn class_and_size(&self, holds: Holds) -> (Option<impl serde::Serialize>, Option<Size>) {
        let ClusterSpec {
            storage_class,
            home_size,
            workspace_size,
            ..
        } = self.context.catalog().policy().cluster;
        (
            storage_class,
            if holds == Holds::Workspace {
                workspace_size
            } else {
                home_size
            },
        )
    }

    pub(super) fn asked(&self, holds: Holds) -> String {
        to_json(&self.class_and_size(holds))
    }

    pub(super) fn claim(&self, kept: &Kept, holds: Holds, name: &str) -> Value {
        let (storage_class, size) = self.class_and_size(holds);
        json!({
            "metadata": {
                "name": name,
                "labels": {label::INSTALL: self.context.install, label::CONVERSATION: kept.folder},
                "annotations": {ASKED: self.asked(holds), IDENTITY: to_json(&kept.identity)},
            },
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": storage_class,
                "resources": {"requests": {"storage": size.unwrap_or(ClusterSpec::CLAIM_SIZE).0.to_string()}},
            },
        })
    }

    /// What every Pod has, and `more`.
    pub(super) fn pod(&self, name: &str, network: NetworkMode, more: Value) -> Value {
        let User { uid, gid } = User::FIRST;
        let base = json!({
            "metadata": {
                "name": name,
                "labels": {label::INSTALL: self.context.install, NETWORK: network},
                // An autoscaler would otherwise end live work to save a node.
                "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"},
            },
            "spec": {
                "restartPolicy": "Never",
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                // The supervisor handles no signal that a run could forge, so waiting for it gains nothing.
                "terminationGracePeriodSeconds": 1,
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": uid,
                    "runAsGroup": gid,
                    "fsGroup": gid,
                    "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
            },
        });
        merged(base, more)
    }

    /// Keeps a Pod on the node of any other that has the same `group` of claims, as ReadWriteOnce demands.
    pub(super) fn beside_its_claims(&self, group: &str) -> Value {
        let selector =
            json!({"matchLabels": {label::INSTALL: self.context.install, CLAIMS: group}});
        let together =
            json!([{"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]);
        json!({
            "metadata": {"labels": {CLAIMS: group}},
            "spec": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": together}}},
        })
    }

    /// For what Berth itself runs, since a ResourceQuota admits no container without. Testing the process
    /// limit takes memory for each thread.
    pub(super) fn helper_resources(&self) -> Value {
        let threads = self
            .context
            .catalog()
            .policy()
            .cluster
            .pod_pids_limit
            .map_or(0, |pids| u64::from(pids.0));
        json!({"requests": {"cpu": "10m", "memory": "4Mi"}, "limits": {"cpu": "1", "memory": format!("{}Mi", 128 + threads / 16)}})
    }

    /// A container of Berth's own image. Only these are given the secret.
    pub(super) fn berth_container(
        &self,
        subcommand: &str,
        mounts: Vec<Value>,
    ) -> Result<Value, Refusal> {
        let field = |name, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        Ok(hardened(json!({
            "name": "berth",
            "image": own_image()?,
            "imagePullPolicy": "IfNotPresent",
            "command": ["berth", pod::COMMAND, subcommand],
            "resources": self.helper_resources(),
            "env": [
                {"name": variable::SECRET, "valueFrom": {"secretKeyRef": {"name": self.own_name("keys"), "key": "secret"}}},
                field(variable::NAME, "metadata.name"),
                field(variable::ADDRESS, "status.podIP"),
                // In a variable's own value, the kubelet would expand `$(...)`.
                field(variable::SETUP, &format!("metadata.annotations['{SETUP}']")),
            ],
            "volumeMounts": mounts,
        })))
    }

    /// A container of a user's image, which runs the binary that a [`Self::berth_container`] has left for it.
    pub(super) fn agent_container(
        &self,
        image: &str,
        arguments: [&str; 2],
        mounts: Vec<Value>,
    ) -> Value {
        hardened(json!({
            "name": "agent",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": self.context.supervisor.command(BINARY),
            "args": arguments,
            "workingDir": "/",
            "env": VARIABLES.map(|(name, value)| json!({"name": name, "value": value})),
            "volumeMounts": Vec::from_iter([read_only(mounted("bin", BINARY))].into_iter().chain(mounts)),
        }))
    }

    /// The part of a conversation's Pod that its fingerprint is taken of. Berth's own image is not in it.
    fn shape(&self, spec: &ContainerSpec, image: &ImageId, kept: &Kept) -> Value {
        let ([home, workspace], folder) = (
            claims_of(kept),
            self.context
                .layout
                .own_workspace(&kept.folder, &kept.identity),
        );
        let mut mounts = vec![
            mounted("link", LINK),
            mounted("shm", "/dev/shm"),
            part_of("home", pod::FILES, HOME),
            part_of("workspace", pod::FILES, &folder),
            part_of("workspace", pod::ARTIFACTS, ARTIFACTS),
        ];
        mounts.extend(ETC.map(|file| read_only(part_of("bin", file, format!("/etc/{file}")))));
        // Debian's /root is closed to others, which would hide a workspace in it.
        mounts.extend(
            folder
                .starts_with("/root")
                .then(|| mounted("root", "/root")),
        );
        let Limits { memory, cpus, .. } = spec.limits;
        let limits = json!({"memory": memory.map(|it| it.0.0.to_string()), "cpu": cpus.map(|it| format!("{}m", it.0))});
        let agent = self.agent_container(
            &image.0,
            [berth_supervisor::supervisor::COMMAND, LINK],
            mounts,
        );
        let shape = json!({
            "hostname": spec.conversation,
            "containers": [merged(agent, json!({"resources": {"limits": limits}}))],
            "volumes": [
                claim_volume("home", home),
                claim_volume("workspace", workspace),
                {"name": "bin", "emptyDir": {}},
                {"name": "root", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": spec.shared_memory.0.0.to_string()}},
                // The ticket holds the Pod's key, so it never touches a disk.
                {"name": "link", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
            ],
        });
        if spec.network_mode != NetworkMode::Proxy {
            return shape;
        }
        let (name, value) = container::LOW_PORTS;
        let own_name_server = json!({
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [berth_supervisor::protocol::NAME_SERVER]},
            "securityContext": {"sysctls": [{"name": name, "value": value}]},
        });
        merged(shape, own_name_server)
    }

    pub fn blueprint(
        &self,
        settings: Arc<Settings>,
        image: &ImageId,
        kept: &Kept,
    ) -> Result<Blueprint, Refusal> {
        let (role, workspace) = (
            Role::Standard,
            self.context
                .layout
                .own_workspace(&kept.folder, &kept.identity),
        );
        let volumes = self.pins.describe(image)?.volumes;
        container::refuse_volumes_within(
            volumes.iter().map(AsRef::as_ref),
            &[&workspace, HOME.as_ref()],
        )?;
        let spec = settings.container_spec(role);
        let fingerprint =
            container::fingerprint(&self.shape(&spec, image, kept), &spec, image, &[]);
        let [home, claim] = claims_of(kept);
        let mounts = [
            (&home, HOME.as_ref()),
            (&claim, &*workspace),
            (&claim, ARTIFACTS.as_ref()),
        ]
        .map(|(volume, target)| MountFact {
            source: volume.into(),
            target: target.into(),
            mode: Grant::ReadWrite,
        });
        let access = container::access(&settings, image, role, User::FIRST, mounts.into()).into();
        let name = ContainerName::new(&settings.name, &fingerprint, &self.context.install);
        Ok(Blueprint {
            name,
            role,
            fingerprint,
            settings,
            workspace,
            access,
            mount_inodes: None,
        })
    }

    /// `beside` are the conversation's other Pods.
    pub(super) fn conversation_pod(
        &self,
        blueprint: &Blueprint,
        kept: &Kept,
        kept_runs: &[Name],
        beside: Vec<ContainerName>,
    ) -> Result<Value, Refusal> {
        let Blueprint {
            name,
            role,
            fingerprint,
            settings,
            ..
        } = blueprint;
        let described = self.pins.describe(&fingerprint.image)?;
        let with_user =
            |(file, text): (&str, String)| (file.into(), User::FIRST.add_to(file, &text));
        let setup = Setup {
            ticket: berth_supervisor::protocol::Ticket {
                zone: container::zone(),
                ..container::ticket(&settings.container_spec(blueprint.role))
            },
            etc: ETC
                .into_iter()
                .zip([described.passwd, described.group])
                .map(with_user)
                .collect(),
            tmp: beside
                .iter()
                .chain([name])
                .map(ToString::to_string)
                .collect(),
            pod_pids_limit: settings
                .limits
                .pids
                .and(self.context.catalog().policy().cluster.pod_pids_limit)
                .map(|it| it.0.into()),
            kept_runs: kept_runs
                .iter()
                .map(|run| Setup::run_suffix(run).to_owned())
                .collect(),
        };
        let mounts = [
            ("bin", mount::BINARY),
            ("link", mount::LINK),
            ("home", mount::HOME),
            ("workspace", mount::WORKSPACE),
        ];
        let mut spec = self.shape(
            &settings.container_spec(blueprint.role),
            &fingerprint.image,
            kept,
        );
        spec["initContainers"] = json!([self.berth_container(
            "prepare",
            mounts.map(|(volume, at)| mounted(volume, at)).into()
        )?]);
        let tmp = part_of("workspace", &format!("{}/{name}", pod::TMP), "/tmp");
        if let Some(mounts) = spec["containers"][0]["volumeMounts"].as_array_mut() {
            mounts.push(tmp);
        }
        let metadata = json!({
            "labels": {label::OWNER: self.context.install, label::CONVERSATION: settings.name, label::ROLE: role},
            "annotations": {label::FINGERPRINT: to_json(fingerprint), SETUP: to_json(&setup)},
        });
        let pod = self.pod(
            &name.0,
            settings.network.mode,
            json!({"metadata": metadata, "spec": spec}),
        );
        Ok(merged(pod, self.beside_its_claims(&kept.folder)))
    }
}
