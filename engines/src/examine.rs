//! What `berth doctor` finds out about the engine.

use std::{path::PathBuf, time::Duration};

use berth_host::layout::Layout;
use berth_specs::{Catalog, EngineInfo, ImageRef, Refusal};
use rustix::process::geteuid;

use crate::{
    Builder, Known,
    finding::{Finding, ok, refused, warn},
    local::{EngineClient, is_in_a_pod},
};

pub struct Examination {
    pub engine: Vec<Finding>,
    /// Whether each image in use is current.
    pub images: Vec<Finding>,
    pub account: Account,
    /// Where the engine keeps its images, if that is on this host.
    pub storage: Option<PathBuf>,
}

/// What the engine needs of the account that runs the daemon.
#[derive(Clone, Copy, PartialEq)]
pub enum Account {
    /// Containers run on other machines.
    Nothing,
    /// Only that it may use the engine.
    Access,
    /// All that it takes to run containers without root.
    Rootless,
}

/// `last` is the engine that the daemon used last. It `holds_homes` until those of version 0.1 have been moved.
pub async fn examine(
    layout: &Layout,
    catalog: &Catalog,
    last: Option<Known>,
    holds_homes: bool,
    timeout: Duration,
) -> Examination {
    let policy = catalog.policy();
    let alone = |finding, account| Examination {
        engine: vec![finding],
        images: Vec::new(),
        account,
        storage: None,
    };
    if policy.is_on_cluster() {
        let finding = match examine_cluster(timeout).await {
            Ok(info) => answers(&info),
            Err(refusal) => refused("engine", refusal),
        };
        return alone(finding, Account::Nothing);
    }
    let builder = match Builder::connect(layout, policy.engine, last, timeout).await {
        Ok(builder) => builder,
        Err(refusal) if geteuid().is_root() || is_in_a_pod() => {
            return alone(refused("engine", refusal), Account::Access);
        }
        Err(refusal) => return alone(refused("engine", refusal), Account::Rootless),
    };
    let client = &builder.client;
    Examination {
        engine: of_local_engine(client, holds_homes),
        images: of_images(&builder, catalog, layout).await,
        account: if client.info.rootless {
            Account::Rootless
        } else {
            Account::Access
        },
        storage: Some(client.host.storage.clone()),
    }
}

#[cfg(feature = "kubernetes")]
async fn examine_cluster(timeout: Duration) -> Result<EngineInfo, Refusal> {
    crate::kubernetes::examine(timeout).await
}

#[cfg(not(feature = "kubernetes"))]
async fn examine_cluster(_: Duration) -> Result<EngineInfo, Refusal> {
    Err(crate::choice::built_without_kubernetes())
}

fn answers(info: &EngineInfo) -> Finding {
    ok(
        "engine",
        format!("{} {} at {}", info.name, info.version, info.socket),
    )
}

fn of_local_engine(client: &EngineClient, holds_homes: bool) -> Vec<Finding> {
    let mut findings = vec![answers(&client.info)];
    findings.push(if client.info.rootless {
        ok("rootless", "the engine runs without root")
    } else {
        let message = "the engine runs as root, so whoever escapes a container may gain root";
        warn("rootless", message, "Use Podman under an ordinary account")
    });
    findings.push(of_storage_driver(client, holds_homes));
    // Podman then accepts limits and ignores them, whatever systemd has delegated.
    if client.info.rootless
        && client.host.cgroup_version == "2"
        && client.host.cgroup_driver != "systemd"
    {
        let message = "Podman does not use systemd's cgroups, so memory and CPU limits refuse work";
        let fix =
            "Install dbus-user-session, run `sudo loginctl enable-linger $USER`, and log in again";
        findings.push(warn("cgroups", message, fix));
    }
    findings
}

fn of_storage_driver(client: &EngineClient, holds_homes: bool) -> Finding {
    let driver = &client.host.storage_driver;
    if driver != "vfs" {
        return ok("storage driver", driver);
    }
    let change = if client.is_podman() {
        "run podman system reset, which deletes ALL of this account's images, containers and volumes. \
         Set driver = \"overlay\" in storage.conf"
    } else {
        "give Docker the storage driver overlay2"
    };
    let fix = if holds_homes {
        "Let the HOMEs move out of the engine's volumes first, then run berth doctor again".into()
    } else {
        format!(
            "Stop the daemon, {change}, then run: berth image build. HOMEs and workspaces are not affected"
        )
    };
    warn(
        "storage driver",
        "vfs copies the whole image for each container",
        fix,
    )
}

async fn of_images(builder: &Builder, catalog: &Catalog, layout: &Layout) -> Vec<Finding> {
    let mut references = catalog.image_references();
    if catalog.iter().next().is_none() {
        references.insert(ImageRef::built_in());
    }
    let mut findings = Vec::new();
    for reference in references {
        findings.push(
            match builder.resolve(&reference, catalog, &layout.home).await {
                Ok(_) => ok("image", format!("{reference} is current")),
                Err(refusal) => refused("image", refusal),
            },
        );
    }
    findings
}
