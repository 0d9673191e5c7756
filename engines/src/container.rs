//! What a conversation's container is on every engine.

use std::{collections::BTreeMap, path::Path};

use berth_controllers::{Fingerprint, ImageId};
use berth_host::hashing::digest;
use berth_specs::{
    Access, ContainerSpec, Grant, HOME, Limits, MountFact, NetworkMode, Place, Reason, Refusal,
    Role, Settings, json::to_json,
};
use berth_supervisor::protocol::{self, KernelLimits, Ticket};
use serde_json::Value;

use super::User;

/// Where Berth's folders appear in a container.
pub const BINARY: &str = "/.berth/bin";
pub const LINK: &str = "/.berth/link";
pub const GATEWAY_SOCKET: &str = "/.berth/gateway/gateway.sock";
pub const ARTIFACTS: &str = "/.berth/artifacts";

/// Lets the supervisor, which has no capability, listen on ports such as 53 and 443 of its own loopback.
pub const LOW_PORTS: (&str, &str) = ("net.ipv4.ip_unprivileged_port_start", "0");

pub const VARIABLES: [(&str, &str); 3] = [
    ("HOME", HOME),
    ("USER", User::NAME),
    ("LOGNAME", User::NAME),
];

pub fn ticket(spec: &ContainerSpec) -> Ticket {
    let Limits { memory, cpus, pids } = spec.limits;
    let limits = KernelLimits {
        memory: memory.map(|memory| memory.0.0),
        milli_cpus: cpus.map(|cpus| u64::from(cpus.0)),
        pids: pids.map(|pids| u64::from(pids.0)),
        nproc: None,
    };
    Ticket {
        limits,
        proxy: spec.network_mode == NetworkMode::Proxy,
        ..Ticket::default()
    }
}

/// The host's time zone, such as `Europe/Zurich`.
pub fn zone() -> Option<String> {
    Some(
        std::fs::read_link("/etc/localtime")
            .ok()?
            .to_str()?
            .split_once("zoneinfo/")?
            .1
            .to_owned(),
    )
}

pub fn access(
    settings: &Settings,
    image: &ImageId,
    role: Role,
    user: User,
    mounts: Vec<MountFact>,
) -> Access {
    Access {
        runtime: Place::Container,
        user: User::NAME.into(),
        uid: user.uid,
        rootless: false,
        host_home: match role {
            Role::Standard => Grant::None,
            Role::Reader => Grant::ReadOnly,
            Role::Admin => Grant::ReadWrite,
        },
        mounts,
        limits: settings.limits,
        role: Some(role),
        image_id: Some(image.0.clone()),
        network: Some(settings.network.clone()),
    }
}

/// Of the engine's `request`, and of `more` fields that status is to name if they differ.
pub fn fingerprint(
    request: &Value,
    spec: &ContainerSpec,
    image: &ImageId,
    more: &[(&str, String)],
) -> Fingerprint {
    let mut fields = BTreeMap::new();
    for (field, value) in spec.plain_fields().iter().chain(more) {
        fields.insert(field.to_string(), value.clone());
    }
    let hash = digest(&[
        &request.to_string(),
        &to_json(&fields),
        spec.role.as_str(),
        &protocol::VERSION.to_string(),
    ]);
    Fingerprint {
        hash: hash[..32].to_owned(),
        image: image.clone(),
        fields,
    }
}

/// An engine gives each `VOLUME` of an image storage that goes with the container. Inside a tree that is
/// meant to be `kept`, that would lose files without a word.
pub fn refuse_volumes_within<'a>(
    mut volumes: impl Iterator<Item = &'a Path>,
    kept: &[&Path],
) -> Result<(), Refusal> {
    let is_within =
        |volume: &&Path| !kept.contains(volume) && kept.iter().any(|tree| volume.starts_with(tree));
    volumes.find(is_within).map_or(Ok(()), |volume| {
        let message = format!(
            "the image's VOLUME {} would lose the files written under it",
            volume.display()
        );
        Err(Refusal::new(Reason::UnsafeMount, message).remedy("Remove that VOLUME from the image"))
    })
}

pub fn unenforceable(limit: &str, why: &str) -> Refusal {
    Refusal::new(Reason::LimitUnenforceable, format!("this host cannot enforce limits.{limit}: {why}")).remedy(format!(
        "Set limits.{limit} to unlimited, or give the engine that cgroup controller (rootless Podman needs cgroup v2 with delegation). Run: berth doctor"
    ))
}
