//! What differs on Kubernetes: how the cluster is set up, and what it cannot give.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    EngineChoice, Fault, ImageRef, Pids, RuntimeSpec, Size, Text, kinds::spec, scalar::checked_text,
};

checked_text!(
    /// A registry's host, and optionally a path in it.
    Registry,
    |text: &str| {
        let is_host = text.split('/').next().is_some_and(|host| host.contains(['.', ':']));
        match is_host && format!("{text}/image").parse::<ImageRef>().is_ok() {
            true => Ok(()),
            false => Err(format!("`{text}` is not a registry and a path, such as `registry.example/team`")),
        }
    },
    { "type": "string", "pattern": r"^[A-Za-z0-9][A-Za-z0-9.-]*(\.[A-Za-z0-9.-]*|:[0-9]+)(/[a-z0-9][a-z0-9._-]*)*$" }
);

spec! {
    /// How the cluster is set up. Only `engine: kubernetes` reads this.
    #[derive(Default)]
    ClusterSpec
    optional {
        /// The `podPidsLimit` of the kubelets, which is the only process limit that a cluster has. No
        /// `limits.pids` may be lower. Each Pod tests it as it starts.
        #[schemars(example = 1024)]
        pod_pids_limit: Pids,
        /// Where `berth image build` pushes its builds, and the nodes pull them.
        #[schemars(example = &"registry.example/team")]
        registry: Registry,
        /// The StorageClass of new claims; by default the cluster's own default.
        #[schemars(example = &"standard")]
        storage_class: Text,
        /// What a new HOME's claim asks for.
        #[schemars(extend("default" = ClusterSpec::CLAIM_SIZE))]
        home_size: Size,
        /// What a new workspace's claim asks for. It also holds artifacts and `/tmp`.
        #[schemars(extend("default" = ClusterSpec::CLAIM_SIZE))]
        workspace_size: Size,
    }
}

impl ClusterSpec {
    pub const CLAIM_SIZE: Size = Size(10 << 30);

    /// Why the kubelets would not hold a container to `pids`.
    pub(crate) fn lacks(&self, pids: Pids) -> Option<String> {
        match self.pod_pids_limit {
            Some(enforced) if enforced.0 <= pids.0 => None,
            Some(enforced) => Some(format!(
                "Kubernetes cannot enforce `limits.pids` of {pids}, since the kubelets allow {enforced}; raise it, or set it to `unlimited`"
            )),
            None => Some(format!(
                "Kubernetes enforces `limits.pids` ({pids}) only through the kubelets' `podPidsLimit`; state that in the Runtime's `cluster.podPidsLimit`, or set `limits.pids` to `unlimited`"
            )),
        }
    }
}

/// Says that `field` asks for something that only a single host has.
pub(crate) fn host_only(field: &str, what: &str) -> Fault {
    Fault::at(
        field,
        format!(
            "`engine: kubernetes` cannot give {what}; remove `{}`",
            field.trim_start_matches("spec.")
        ),
    )
}

impl RuntimeSpec {
    pub fn is_on_cluster(&self) -> bool {
        self.engine == Some(EngineChoice::Kubernetes)
    }

    /// Takes out what a cluster cannot give, and returns each such field with what it stands for.
    pub fn take_host_only(&mut self) -> Vec<(&'static str, &'static str)> {
        let fields = [
            (
                self.admin_host_home.take().is_some_and(|it| it.0),
                "spec.adminHostHome",
                "the host home",
            ),
            (
                self.admins.take().is_some_and(|it| !it.is_empty()),
                "spec.admins",
                "sudo threads or the host home",
            ),
            (
                self.shared_folders.take().is_some_and(|it| !it.is_empty()),
                "spec.sharedFolders",
                "host folders",
            ),
            (
                self.gateway_sockets.take().is_some(),
                "spec.gatewaySockets",
                "sockets in a host folder",
            ),
        ];
        fields
            .into_iter()
            .filter_map(|(is_set, field, what)| is_set.then_some((field, what)))
            .collect()
    }
}
