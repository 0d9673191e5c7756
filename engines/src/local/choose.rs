//! Which engine to use, and Podman's service where it has none.

use std::{
    env,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use berth_specs::{EngineChoice, EngineInfo, Reason, Refusal};
use tokio::{
    io::AsyncReadExt,
    net::UnixStream,
    process::{Child, Command},
    time::{Instant, sleep},
};

use super::EngineClient;
use crate::{Earlier, Known};

const DOCKER_SOCKET: &str = "/var/run/docker.sock";
const SERVICE_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs the service, and ends it when its own input closes, which is when Berth exits in any way.
/// Rootless Podman serves from a child, so the whole group is ended. Each container has its own monitor, in
/// another group.
const SERVICE: &str = r#"exec 3<&0
podman system service --time 0 "unix://$1" </dev/null & service=$!
{ read -r _ <&3; kill 0; } 2>/dev/null & minder=$!
wait "$service"; kill "$minder" 2>/dev/null"#;

pub struct Chooser {
    service_socket: PathBuf,
    timeout: Duration,
    service: Option<Child>,
}

fn unavailable(message: impl std::fmt::Display, remedy: &str) -> Refusal {
    Refusal::new(Reason::EngineUnavailable, message).remedy(remedy)
}

/// Where Podman's own socket is, when systemd provides one.
fn podman_socket() -> PathBuf {
    let uid = rustix::process::geteuid();
    let own = || {
        env::var_os("XDG_RUNTIME_DIR")
            .map_or_else(|| format!("/run/user/{uid}").into(), PathBuf::from)
    };
    if uid.is_root() { "/run".into() } else { own() }.join("podman/podman.sock")
}

/// Every socket through which an engine on this host might be reached.
pub fn usual_sockets() -> [PathBuf; 4] {
    [
        podman_socket(),
        "/run/podman/podman.sock".into(),
        DOCKER_SOCKET.into(),
        "/run/containerd/containerd.sock".into(),
    ]
}

pub fn is_in_a_pod() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

async fn answers(socket: &Path) -> bool {
    UnixStream::connect(socket).await.is_ok()
}

impl Chooser {
    /// `service_socket` is where Podman's service is to listen if Berth has to start it.
    pub fn new(service_socket: PathBuf, timeout: Duration) -> Self {
        Self {
            service_socket,
            timeout,
            service: None,
        }
    }

    /// Connects to this very engine, whatever the environment names.
    pub async fn connect_to(&mut self, engine: &Known) -> Result<EngineClient, Refusal> {
        let mut socket = engine.socket.clone();
        if engine.name == EngineChoice::Podman && !answers(&socket).await {
            self.start_service().await?;
            socket.clone_from(&self.service_socket);
        }
        let client = EngineClient::connect(&socket, self.timeout).await?;
        if client.info.name != engine.name {
            let message = format!("{} no longer answers at {}", engine.name, socket.display());
            return Err(Refusal::new(Reason::EngineUnavailable, message));
        }
        Ok(client)
    }

    /// Only an explicit `choice` moves away from an engine that holds HOMEs. The last one in use has the images,
    /// so it stays unless the environment names a socket.
    pub async fn connect(
        &mut self,
        choice: EngineChoice,
        earlier: Earlier,
    ) -> Result<EngineClient, Refusal> {
        if earlier.has_claims && choice == EngineChoice::Auto {
            let remedy = "Set engine: kubernetes in the Runtime, or name another engine there to change over";
            return Err(unavailable("a Kubernetes cluster holds the HOMEs", remedy));
        }
        let is_named = ["CONTAINER_HOST", "DOCKER_HOST"]
            .iter()
            .any(|name| env::var(name).is_ok_and(|it| !it.is_empty()));
        let last = earlier
            .last
            .filter(|last| !is_named && last.name != EngineChoice::Kubernetes);
        let holder = earlier
            .has_volumes
            .or(last)
            .filter(|holder| [EngineChoice::Auto, holder.name].contains(&choice));
        let wanted = holder.as_ref().map_or(choice, |holder| holder.name);
        let socket = self
            .socket(choice, wanted, holder.map(|holder| holder.socket))
            .await?;
        let client = EngineClient::connect(&socket, self.timeout).await?;
        let EngineInfo {
            name,
            socket,
            rootless,
            ..
        } = &client.info;
        if *name == EngineChoice::Docker && *rootless {
            let message =
                "rootless Docker cannot give a container's user the daemon account's files";
            Err(unavailable(
                message,
                "Use rootless Podman, or Docker as root",
            ))
        } else if client.host.has_security_option("userns") {
            let message = "Docker with userns-remap would give each HOME to another user than the container's";
            Err(unavailable(
                message,
                "Use rootless Podman, or Docker without userns-remap",
            ))
        } else if [EngineChoice::Auto, *name].contains(&wanted) {
            Ok(client)
        } else if choice == EngineChoice::Auto {
            let remedy = format!(
                "Point CONTAINER_HOST or DOCKER_HOST at {wanted}, or set engine: {name} in the Runtime to change over"
            );
            Err(unavailable(
                format!(
                    "{socket} is {name}, but {wanted} holds HOMEs that have not been moved out of their volumes yet"
                ),
                &remedy,
            ))
        } else {
            Err(unavailable(
                format!("{socket} is {name}, but the Runtime asks for {wanted}"),
                "Correct the Runtime's engine, or the socket",
            ))
        }
    }

    async fn socket(
        &mut self,
        choice: EngineChoice,
        wanted: EngineChoice,
        known: Option<PathBuf>,
    ) -> Result<PathBuf, Refusal> {
        let variables: &[&str] = match choice {
            EngineChoice::Podman => &["CONTAINER_HOST"],
            EngineChoice::Docker => &["DOCKER_HOST"],
            _ => &["CONTAINER_HOST", "DOCKER_HOST"],
        };
        if let Some((name, url)) = variables
            .iter()
            .find_map(|name| Some((name, env::var(name).ok().filter(|url| !url.is_empty())?)))
        {
            let path = Some(url.strip_prefix("unix://").unwrap_or(&url))
                .filter(|path| path.starts_with('/'));
            let remote = || {
                unavailable(
                    format!("{name} is {url}, but Berth mounts this host's folders"),
                    "Name a local socket, as unix:///PATH",
                )
            };
            return path.map(PathBuf::from).ok_or_else(remote);
        }
        if wanted == EngineChoice::Docker {
            return Ok(known.unwrap_or_else(|| DOCKER_SOCKET.into()));
        }
        for socket in known
            .filter(|known| *known != self.service_socket)
            .into_iter()
            .chain([podman_socket()])
        {
            if answers(&socket).await {
                return Ok(socket);
            }
        }
        if env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join("podman").is_file())
        {
            self.start_service().await?;
            Ok(self.service_socket.clone())
        } else if wanted == EngineChoice::Auto && Path::new(DOCKER_SOCKET).exists() {
            Ok(DOCKER_SOCKET.into())
        } else {
            let missing = if wanted == EngineChoice::Auto {
                "neither Podman nor Docker was found"
            } else {
                "Podman was not found"
            };
            let remedy = match is_in_a_pod() {
                true => {
                    "In a Pod, set engine: kubernetes in the Runtime, and build images on another machine"
                }
                false => "Install Podman, for example with: sudo apt-get install podman uidmap",
            };
            Err(unavailable(missing, remedy))
        }
    }

    async fn start_service(&mut self) -> Result<(), Refusal> {
        if self
            .service
            .as_mut()
            .is_some_and(|it| matches!(it.try_wait(), Ok(None)))
            && answers(&self.service_socket).await
        {
            return Ok(());
        }
        let failed = |why: &str| {
            unavailable(
                format!("podman system service did not start: {}", why.trim()),
                "See that `podman info` works. Run: berth doctor",
            )
        };
        // The service of an earlier daemon removes its socket as it goes, and must not take ours with it.
        self.service = None;
        let deadline = Instant::now() + Duration::from_secs(3);
        while answers(&self.service_socket).await && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
        std::fs::remove_file(&self.service_socket).ok();

        let mut command = Command::new("sh");
        command
            .args(["-c", SERVICE, "podman-service"])
            .arg(&self.service_socket)
            .current_dir("/")
            .process_group(0);
        command
            .env_remove("NOTIFY_SOCKET")
            .env_remove("CONTAINER_HOST");
        let mut service = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| failed(&error.to_string()))?;
        let mut errors = service
            .stderr
            .take()
            .ok_or_else(|| failed("it has no output"))?;
        let deadline = Instant::now() + SERVICE_TIMEOUT;
        while !answers(&self.service_socket).await {
            if Instant::now() > deadline || !matches!(service.try_wait(), Ok(None)) {
                let mut why = vec![0; 4096];
                let size =
                    tokio::time::timeout(Duration::from_millis(100), errors.read(&mut why)).await;
                return Err(failed(&String::from_utf8_lossy(
                    &why[..size.map_or(0, Result::unwrap_or_default)],
                )));
            }
            sleep(Duration::from_millis(10)).await;
        }
        tokio::spawn(async move { tokio::io::copy(&mut errors, &mut tokio::io::sink()).await });
        tracing::info!(socket = %self.service_socket.display(), "started podman system service");
        self.service = Some(service);
        Ok(())
    }
}
