//! What recreates a container. Engines make a container and its fingerprint from a [`ContainerSpec`], and `diff`
//! compares two, so a setting that is not in it can change under a running container.

use std::collections::BTreeSet;

use crate::Memory;
use crate::{HostPath, ImageRef, Limits, Mount, Name, NetworkMode, Role, Sender, Settings};

/// The settings that a container cannot change without being recreated.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerSpec {
    pub conversation: Name,
    pub role: Role,
    pub image: ImageRef,
    pub limits: Limits,
    pub shared_memory: Memory,
    pub mounts: Vec<Mount>,
    pub workspace: Option<HostPath>,
    pub network_mode: NetworkMode,
    pub gateway_sockets: Option<HostPath>,
    pub host_home: bool,
    /// Empty unless this is the admins' container.
    pub admins: BTreeSet<Sender>,
}

impl Settings {
    pub fn container_spec(&self, role: Role) -> ContainerSpec {
        ContainerSpec {
            conversation: self.name.clone(),
            role,
            image: self.image.clone(),
            limits: self.limits,
            shared_memory: self.shared_memory,
            mounts: self.mounts.clone(),
            workspace: self.workspace.clone(),
            network_mode: self.network.mode,
            gateway_sockets: self.gateway_sockets.clone(),
            host_home: self.host_home,
            admins: match role {
                Role::Admin => self.admins.clone(),
                Role::Standard | Role::Reader => BTreeSet::new(),
            },
        }
    }

    /// The fields in which any container for `other` would differ from one for these settings.
    pub fn container_differences(&self, other: &Self) -> Vec<&'static str> {
        // The admins' container depends on all that the others do.
        let spec = self.container_spec(Role::Admin);
        spec.differences(&other.container_spec(Role::Admin))
    }
}

impl ContainerSpec {
    /// The fields in which the same container's `other` spec differs.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        // With no `..`, a new field does not compile until it is compared.
        let Self {
            conversation: _,
            role: _,
            image,
            limits,
            shared_memory,
            mounts,
            workspace,
            network_mode,
            gateway_sockets,
            host_home,
            admins,
        } = self;
        let comparisons = [
            ("image", *image != other.image),
            (
                "limits",
                *limits != other.limits || *shared_memory != other.shared_memory,
            ),
            ("mounts", *mounts != other.mounts),
            ("workspace", *workspace != other.workspace),
            ("network.mode", *network_mode != other.network_mode),
            ("gatewaySockets", *gateway_sockets != other.gateway_sockets),
            ("host-home access", *host_home != other.host_home),
            (
                "admins",
                *host_home == other.host_home && *admins != other.admins,
            ),
        ];
        let mut fields = Vec::new();
        for (field, differs) in comparisons {
            if differs {
                fields.push(field);
            }
        }
        fields
    }

    /// The values that a fingerprint keeps as they are. It has the others as the engine and the host resolve them.
    pub fn plain_fields(&self) -> [(&'static str, String); 5] {
        let Limits { memory, cpus, pids } = self.limits;
        [
            ("limits.memory", or_unlimited(memory)),
            ("limits.cpus", or_unlimited(cpus)),
            ("limits.pids", or_unlimited(pids)),
            ("limits.sharedMemory", self.shared_memory.to_string()),
            ("network.mode", self.network_mode.to_string()),
        ]
    }
}

pub fn or_unlimited(limit: Option<impl ToString>) -> String {
    limit.map_or("unlimited".into(), |limit| limit.to_string())
}
