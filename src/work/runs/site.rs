//! Where a run is launched, and what it is told there: in a container, or for a sudo thread on the host.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use berth_controllers::{Blueprint, ContainerName};
use berth_engines::{ARTIFACTS, GATEWAY_SOCKET};
use berth_host::hashing::digest;
use berth_specs::{Access, Network, NetworkMode, Role, Run, RunRequest, json::to_json};
use berth_supervisor::protocol::{GATEWAY_PORT, Launch, PROXY_PORT};

/// Like the run's own facts, these are Berth's to set.
const PLACES: [&str; 3] = [
    "BERTH_WORKSPACE",
    "BERTH_GATEWAY_ADDRESS",
    "BERTH_GATEWAY_SOCKET",
];

pub struct Site {
    pub supervisor: ContainerName,
    pub access: Arc<Access>,
    /// A digest of the spec's variables. A parked run that has others is not resumed.
    pub env_digest: String,
    pub directory: PathBuf,
    /// The folder that holds each run's artifacts folder.
    pub artifacts: PathBuf,
    pub env: BTreeMap<String, String>,
}

impl Site {
    pub fn in_container(blueprint: &Blueprint) -> Self {
        let Blueprint {
            name,
            role,
            settings,
            workspace,
            access,
            ..
        } = blueprint;
        let mut env = BTreeMap::new();
        if settings.network.mode == NetworkMode::Proxy {
            env = proxy_variables(&settings.network);
        }
        for (name, value) in &settings.env {
            env.insert(name.to_string(), value.to_string());
        }
        env.insert("BERTH_WORKSPACE".into(), workspace.display().to_string());
        if settings.gateway_sockets.is_some() {
            match role {
                Role::Reader => env.insert(
                    "BERTH_GATEWAY_ADDRESS".into(),
                    format!("127.0.0.1:{GATEWAY_PORT}"),
                ),
                _ => env.insert("BERTH_GATEWAY_SOCKET".into(), GATEWAY_SOCKET.into()),
            };
        }
        let env_digest = digest(&[&to_json(&env)])[..16].to_owned();
        Self {
            supervisor: name.clone(),
            access: access.clone(),
            env_digest,
            directory: workspace.clone(),
            artifacts: ARTIFACTS.into(),
            env,
        }
    }

    /// What launches `run` here. `note` is what the supervisor is to keep for it.
    pub fn launch(self, run: &Run, request: RunRequest, note: String) -> Launch {
        let artifacts = self.artifacts.join(&*run.metadata.name);
        // Each step overrides the ones before it.
        let mut env = BTreeMap::new();
        if request.terminal.is_some() {
            env.insert("TERM".to_owned(), "xterm-256color".to_owned());
        }
        env.extend(self.env.clone());
        for (name, value) in request.env.iter().flatten() {
            env.insert(name.to_string(), value.to_string());
        }
        env.extend(
            self.env
                .into_iter()
                .filter(|(name, _)| PLACES.contains(&name.as_str())),
        );
        env.insert(
            "BERTH_CONVERSATION".into(),
            run.spec.conversation.to_string(),
        );
        env.insert("BERTH_RUN".into(), run.metadata.name.to_string());
        env.insert("BERTH_ARTIFACTS".into(), artifacts.display().to_string());
        env.insert("BERTH_ACCESS".into(), to_json(&self.access));
        Launch {
            run: run.metadata.name.to_string(),
            note,
            command: request.command.iter().map(ToString::to_string).collect(),
            env,
            context: request.context.as_deref().map(str::to_owned),
            directory: self.directory,
            artifacts: Some(artifacts),
            stdin: run.spec.stdin,
            terminal: request.terminal.map(|size| (size.columns, size.rows)),
            timeout: request.timeout.map(|span| span.0),
            ..Launch::default()
        }
    }
}

/// The variables that lead programs to the proxy.
fn proxy_variables(network: &Network) -> BTreeMap<String, String> {
    // `localhost` is always the container. 127.0.0.1 means the host's if the operator has opened that.
    let opens_loopback = network
        .allow_private
        .iter()
        .any(|it| it.0.ip().to_canonical().is_loopback());
    let own = if opens_loopback {
        "localhost"
    } else {
        "localhost,127.0.0.1,::1"
    };
    let url = format!("http://127.0.0.1:{PROXY_PORT}");
    let mut env = BTreeMap::from([("NODE_USE_ENV_PROXY".into(), "1".into())]);
    for (name, value) in [
        ("http_proxy", &*url),
        ("https_proxy", &url),
        ("all_proxy", &url),
        ("no_proxy", own),
    ] {
        env.insert(name.to_owned(), value.to_owned());
        env.insert(name.to_uppercase(), value.to_owned());
    }
    env
}
