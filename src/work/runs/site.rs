//! Where a run is launched, and what it is told there: in a container, or for a sudo thread on the host.

use std::net::SocketAddr;
use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use berth_controllers::{Blueprint, ContainerName};
use berth_engines::{ARTIFACTS, GATEWAY_SOCKET};
use berth_host::hashing::digest;
use berth_specs::{Access, Network, NetworkMode, Role, Run, RunRequest, json::to_json};
use berth_specs::{Endpoint, HostPattern, Name};
use berth_supervisor::protocol::Routes;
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
    pub secrets: Vec<Name>,
    /// Whether the proxy opens TLS for it.
    pub needs_authority: bool,
    pub routes: Routes,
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
        let (mut env, mut routes, mut secrets) = (BTreeMap::new(), Routes::default(), Vec::new());
        if settings.network.mode == NetworkMode::Proxy {
            env = proxy_variables();
            routes = routes_for(&settings.network);
            secrets.extend(settings.secrets.iter().cloned());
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
        let env_digest = digest(&[&to_json(&env), &to_json(&secrets)])[..16].to_owned();
        Self {
            supervisor: name.clone(),
            access: access.clone(),
            env_digest,
            directory: workspace.clone(),
            artifacts: ARTIFACTS.into(),
            env,
            needs_authority: !secrets.is_empty() || !settings.network.rules.is_empty(),
            secrets,
            routes,
        }
    }

    /// What launches `run` here. `note` is what the supervisor is to keep for it.
    pub fn launch(self, run: &Run, request: RunRequest, note: String) -> Launch {
        let artifacts = self.artifacts.join(&*run.metadata.name);
        // Each step overrides the ones before it.
        let mut env = self.env.clone();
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
        for (name, value) in [
            ("BERTH_SENDER", run.spec.sender.as_deref()),
            ("BERTH_THREAD", run.spec.thread.as_deref()),
        ] {
            env.remove(name);
            env.extend(value.map(|value| (name.to_owned(), value.to_owned())));
        }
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
            working_directory: request.working_directory.as_deref().map(str::to_owned),
            input: request.input,
            defaults: BTreeMap::from_iter(
                request
                    .terminal
                    .map(|_| ("TERM".to_owned(), "xterm-256color".to_owned())),
            ),
            artifacts: Some(artifacts),
            stdin: run.spec.stdin,
            terminal: request.terminal.map(|size| (size.columns, size.rows)),
            timeout: request.timeout.map(|span| span.0),
            routes: self.routes,
            sender: run.spec.sender.as_deref().unwrap_or_default().to_owned(),
            ..Launch::default()
        }
    }
}

fn routes_for(network: &Network) -> Routes {
    let mut routes = Routes {
        ports: [22, 80, 443].into(),
        loopback: Vec::new(),
    };
    routes
        .ports
        .extend(network.allow.iter().flatten().filter_map(HostPattern::port));
    for Endpoint(address) in &network.allow_private {
        routes.ports.insert(address.port());
        let ip = address.ip().to_canonical();
        if ip.is_loopback() {
            routes.loopback.push(SocketAddr::new(ip, address.port()));
        }
    }
    routes
}

/// The variables that lead programs to the proxy. Through it they reach every port, and are told why it refuses.
fn proxy_variables() -> BTreeMap<String, String> {
    let own = "localhost,127.0.0.1,0.0.0.0,::1";
    let url = format!("http://127.0.0.1:{PROXY_PORT}");
    let mut env = BTreeMap::from([
        ("NODE_USE_ENV_PROXY".into(), "1".into()),
        ("BERTH_REFUSED".into(), format!("{url}/refused")),
    ]);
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
