//! Where a run is launched, and what it is told there: in a container, or for a sudo thread on the host.

use std::{collections::BTreeMap, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use berth_controllers::{Blueprint, ContainerName};
use berth_engines::{ARTIFACTS, GATEWAY_SOCKET, Presence};
use berth_host::{
    files::{private_folder, storage_failed},
    hashing::digest,
};
use berth_specs::{
    Access, Admin, Audited, Grant, Name, NetworkMode, Place, Reason, Refusal, Role, Run,
    RunRequest, json::to_json,
};
use berth_supervisor::{
    protocol::{GATEWAY_PORT, Launch, PROXY_PORT, Ticket},
    supervisor,
};

use super::Runs;

/// All that a host run gets of the daemon's environment.
const HOST_VARIABLES: [&str; 7] = [
    "PATH",
    "USER",
    "LOGNAME",
    "SHELL",
    "LANG",
    "TZ",
    "XDG_RUNTIME_DIR",
];
/// Like the run's own facts, these are Berth's to set.
const PLACES: [&str; 3] = [
    "BERTH_WORKSPACE",
    "BERTH_GATEWAY_ADDRESS",
    "BERTH_GATEWAY_SOCKET",
];
const HOST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Site {
    pub supervisor: ContainerName,
    pub access: Arc<Access>,
    /// A digest of the spec's variables. A parked run that has others is not resumed.
    pub env_digest: String,
    directory: PathBuf,
    artifacts: PathBuf,
    env: BTreeMap<String, String>,
}

impl Site {
    pub fn in_container(
        Blueprint {
            name,
            role,
            settings,
            workspace,
            access,
            ..
        }: &Blueprint,
    ) -> Self {
        let mut env = BTreeMap::new();
        if settings.network.mode == NetworkMode::Proxy {
            // `localhost` is always the container. 127.0.0.1 means the host's if the operator has opened that.
            let opens_loopback = settings
                .network
                .allow_private
                .iter()
                .any(|it| it.0.ip().to_canonical().is_loopback());
            let (url, own) = (
                format!("http://127.0.0.1:{PROXY_PORT}"),
                if opens_loopback {
                    "localhost"
                } else {
                    "localhost,127.0.0.1,::1"
                },
            );
            for (name, value) in [
                ("http_proxy", &*url),
                ("https_proxy", &url),
                ("all_proxy", &url),
                ("no_proxy", own),
            ] {
                env.extend(
                    [name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned())),
                );
            }
            env.insert("NODE_USE_ENV_PROXY".into(), "1".into());
        }
        env.extend(
            settings
                .env
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string())),
        );
        env.insert("BERTH_WORKSPACE".into(), workspace.display().to_string());
        env.extend(settings.gateway_sockets.as_ref().map(|_| match role {
            Role::Reader => (
                "BERTH_GATEWAY_ADDRESS".into(),
                format!("127.0.0.1:{GATEWAY_PORT}"),
            ),
            _ => ("BERTH_GATEWAY_SOCKET".into(), GATEWAY_SOCKET.into()),
        }));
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
        let own = [
            ("BERTH_CONVERSATION", run.spec.conversation.to_string()),
            ("BERTH_RUN", run.metadata.name.to_string()),
            ("BERTH_ARTIFACTS", artifacts.display().to_string()),
            ("BERTH_ACCESS", to_json(&self.access)),
        ];
        let own = own.map(|(name, value)| (name.to_owned(), value));
        let terminal = request
            .terminal
            .map(|_| ("TERM".to_owned(), "xterm-256color".to_owned()));
        let places: Vec<_> = self
            .env
            .clone()
            .into_iter()
            .filter(|(name, _)| PLACES.contains(&name.as_str()))
            .collect();
        let given = request
            .env
            .iter()
            .flatten()
            .map(|(name, value)| (name.to_string(), value.to_string()));
        Launch {
            run: run.metadata.name.to_string(),
            note,
            command: request.command.iter().map(ToString::to_string).collect(),
            env: terminal
                .into_iter()
                .chain(self.env)
                .chain(given)
                .chain(own)
                .chain(places)
                .collect(),
            context: request.context.as_deref().map(str::to_owned),
            directory: self.directory,
            artifacts: Some(artifacts),
            stdin: run.spec.stdin,
            terminal: request.terminal.map(|size| (size.columns, size.rows)),
            timeout: request.timeout.map(|span| span.0),
        }
    }
}

impl Runs {
    /// Starts a supervisor on the host for one run. This is the only way there, and it takes an [`Admin`].
    ///
    /// A member could have planted hooks in the workspace or the spec's variables, so it gets neither.
    pub(super) async fn host_site(
        &self,
        admin: Admin<'_>,
        run: &Run,
        thread: &Name,
    ) -> Result<Site, Refusal> {
        let name = &run.metadata.name;
        let command = run
            .spec
            .command
            .iter()
            .map(|word| &**word)
            .collect::<Vec<_>>()
            .join(" ");
        let entry = Audited {
            sender: Some(admin.sender().clone()),
            ..Audited::of(run, "HostRun", format!("run/{name}: {command}"))
        };
        self.store.audit.add(entry).await?;

        let (supervisor, directory) = (ContainerName::on_host(name), self.layout.thread(thread));
        let artifacts = self
            .layout
            .artifacts(&self.store.kept.folder_of(&run.spec.conversation), None);
        [&directory, &artifacts]
            .into_iter()
            .try_for_each(|folder| private_folder(folder))
            .map_err(storage_failed)?;
        let mut presence = self
            .links
            .expect(
                &supervisor,
                Ticket {
                    on_host: true,
                    ..Ticket::default()
                },
            )
            .map_err(storage_failed)?;
        let program = self
            .supervisor
            .command(&self.layout.supervisor().to_string_lossy());
        let mut command = tokio::process::Command::new(&program[0]);
        command
            .args(&program[1..])
            .arg(supervisor::COMMAND)
            .arg(self.layout.link(&supervisor))
            .current_dir("/");
        command.env_clear().env("HOME", &self.layout.home).envs(
            HOST_VARIABLES
                .iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        let started = async {
            let mut child = command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .ok()?;
            tokio::spawn(async move { child.wait().await });
            presence
                .wait_for(|it| matches!(it, Presence::Connected(_)))
                .await
                .ok()
                .map(drop)
        };
        if !matches!(
            tokio::time::timeout(HOST_TIMEOUT, started).await,
            Ok(Some(()))
        ) {
            self.links.close(&supervisor).ok();
            return Err(Refusal::new(
                Reason::StartFailed,
                "the supervisor did not start on the host",
            )
            .remedy("See that BERTH_DIR is not mounted noexec"));
        }
        let uid = rustix::process::geteuid();
        let user = std::env::var("USER").unwrap_or_else(|_| uid.to_string());
        let access = Access {
            runtime: Place::Host,
            user,
            uid: uid.as_raw(),
            rootless: !uid.is_root(),
            host_home: Grant::ReadWrite,
            ..Access::default()
        };
        Ok(Site {
            supervisor,
            access: Arc::new(access),
            env_digest: String::new(),
            directory,
            artifacts,
            env: BTreeMap::new(),
        })
    }
}
