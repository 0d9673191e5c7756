//! A private engine, seen through its own API and CLI and never through Berth.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::OnceLock,
};

use serde::Deserialize;

use super::*;

pub const BUSYBOX: &str = "berth-test/busybox:latest";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Docker,
    Podman,
    Cluster,
    /// Docker for a daemon that is not root, under the same account as [`Kind::Podman`].
    DockerThroughGroup,
    PodmanWithDefaultLocks,
    TwoNodes,
    ClusterWithoutPolicies,
    PodmanAsRoot,
    DockerWithBridge,
    PodmanWithBridge,
}

/// A cluster has no socket, and its daemons run as root.
#[derive(Deserialize)]
pub struct Engine {
    pub dir: PathBuf,
    #[serde(default)]
    pub socket: PathBuf,
    #[serde(default)]
    pub uid: u32,
    #[serde(default)]
    pub gid: u32,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(skip)]
    pub is_podman: bool,
    #[serde(skip)]
    pub cluster: Option<Cluster>,
    /// The script cleans up once its input closes, which is at the latest when the tests exit.
    #[serde(skip)]
    script: Option<Child>,
}

impl Engine {
    pub fn shared(kind: Kind) -> &'static Self {
        static ENGINES: [OnceLock<Engine>; 4] = [const { OnceLock::new() }; 4];
        let engine = ENGINES[kind as usize].get_or_init(|| Self::start(kind));
        if let Some(cluster) = &engine.cluster {
            cluster.enter();
        }
        engine
    }

    /// An engine that the test may end or prune.
    pub fn start(kind: Kind) -> Self {
        Self::start_with(kind, &[])
    }

    /// A new engine of the same kind as this one, with `options` of scripts/engine.
    pub fn another(&self, options: &[&str]) -> Self {
        Self::start_with(
            if self.is_podman {
                Kind::Podman
            } else {
                Kind::Docker
            },
            options,
        )
    }

    fn start_with(kind: Kind, options: &[&str]) -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "these tests start engines, which takes root: run ./dev test"
        );
        let (script, arguments): (_, &[&str]) = match kind {
            Kind::Docker => ("engine", &["docker"]),
            Kind::Podman => ("engine", &["podman"]),
            Kind::DockerThroughGroup => ("engine", &["docker-group"]),
            Kind::PodmanWithDefaultLocks => ("engine", &["podman-default-locks"]),
            Kind::PodmanAsRoot => ("engine", &["podman-root"]),
            Kind::DockerWithBridge => ("engine", &["docker-bridge"]),
            Kind::PodmanWithBridge => ("engine", &["podman-bridge"]),
            Kind::Cluster => ("cluster", &["1"]),
            Kind::TwoNodes => ("cluster", &["2"]),
            Kind::ClusterWithoutPolicies => ("cluster", &["1", "--no-network-policy"]),
        };
        let mut command = Command::new(repository().join("scripts").join(script));
        let mut child = command
            .args(arguments)
            .args(options)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let ready = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the engine did not start")
            .unwrap();
        let mut engine: Self = serde_json::from_str(&ready).unwrap();
        (engine.is_podman, engine.script) = (arguments[0].starts_with("podman"), Some(child));
        if script == "cluster" {
            let cluster: &Cluster = engine.cluster.insert(serde_json::from_str(&ready).unwrap());
            cluster.enter();
            engine.env = cluster.prepare(env!("CARGO_BIN_EXE_berth").as_ref()).into();
        }
        // The checkout may be closed to the engine's account.
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_berth"))
            .arg(engine.binary())
            .ok();
        engine
    }

    pub fn is_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn other(&self) -> &'static Self {
        Self::shared(if self.is_podman || self.is_cluster() {
            Kind::Docker
        } else {
            Kind::Podman
        })
    }

    pub fn binary(&self) -> PathBuf {
        self.dir.join("berth")
    }

    pub fn is_rootless(&self) -> bool {
        self.is_podman && self.uid != 0
    }

    /// Who owns what a run writes.
    pub fn container_user(&self) -> u32 {
        if self.uid == 0 { 1000 } else { self.uid }
    }

    /// A command under the engine's account, with nothing of this machine's own settings.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(&self.env);
        command
            .uid(self.uid)
            .gid(self.gid)
            .current_dir(&self.dir)
            .stdin(Stdio::null());
        command
    }

    pub fn cli(&self, arguments: &str) -> Command {
        if let Some(cluster) = &self.cluster {
            return cluster.kubectl(arguments);
        }
        let mut command = self.command(if self.is_podman { "podman" } else { "docker" });
        command.args(arguments.split(' '));
        command
    }

    pub fn api(&self) -> Api {
        self.cluster
            .as_ref()
            .map_or_else(|| Api::unix(&self.socket, ""), Cluster::api)
    }

    /// Sends a signal to a container's PID 1, from outside.
    pub fn signal(&self, container: &str, signal: &str) {
        let pid = match &self.cluster {
            Some(cluster) => cluster.supervisor_of(container),
            None => {
                self.api().get(&format!("/containers/{container}/json"))["State"]["Pid"].to_string()
            }
        };
        Command::new("kill").args(["-s", signal, &pid]).ok();
    }

    pub fn kill(&self, container: &str) {
        match self.cluster {
            Some(_) => self.signal(container, "KILL"),
            None => drop(self.cli(&format!("kill {container}")).ok()),
        }
    }

    pub fn remove(&self, container: &str) {
        self.cli(&format!(
            "{} {container}",
            if self.is_cluster() {
                "delete pod"
            } else {
                "rm -f"
            }
        ))
        .ok();
    }

    /// The engine's own events from now on, until it restarts: each container's id, and whether it came up.
    pub fn ups_and_downs(&self, install: &str) -> impl Iterator<Item = (String, bool)> + use<> {
        // Naming the start makes up for the time that curl takes to connect.
        let path = match self.is_cluster() {
            true => format!(
                "pods?watch=1&resourceVersion={}",
                text(&self.api().get("pods?limit=1")["metadata"]["resourceVersion"])
            ),
            false => format!(
                "/events?since={}",
                std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
            ),
        };
        let (mut events, install) = (
            Job::spawn(self.api().curl("GET", &path).args(["--max-time", "0"])),
            install.to_owned(),
        );
        std::iter::from_fn(move || serde_json::from_str(&events.line()).ok()).filter_map(
            move |event: Value| {
                let (actor, pod) = (&event["Actor"], &event["object"]["metadata"]);
                let name = actor["Attributes"]["name"]
                    .as_str()
                    .or(pod["name"].as_str())?;
                let is_up = match event["Action"].as_str().or(event["type"].as_str())? {
                    "start" | "ADDED" => true,
                    "die" | "died" | "DELETED" => false,
                    _ => return None,
                };
                let is_meant = name.ends_with(&install) && !name.starts_with("berth-helper-");
                is_meant.then(|| {
                    (
                        text(if pod.is_null() {
                            &actor["ID"]
                        } else {
                            &pod["uid"]
                        }),
                        is_up,
                    )
                })
            },
        )
    }

    /// Makes an image, or moves its tag, so that `/version` in it says `version`.
    pub fn make_image(&self, reference: &str, version: &str) {
        let folder = tempfile::tempdir().unwrap();
        let tar = folder.path().join("image.tar");
        fs::copy(self.dir.join("busybox.tar"), &tar).unwrap();
        fs::write(folder.path().join("version"), version).unwrap();
        fs::create_dir_all(folder.path().join("home/agent")).unwrap();
        Command::new("tar")
            .arg("-rf")
            .arg(&tar)
            .arg("-C")
            .arg(folder.path())
            .args(["version", "home"])
            .ok();
        self.import(&tar, reference);
    }

    pub fn import(&self, tar: &Path, reference: &str) {
        match &self.cluster {
            Some(cluster) => cluster.script("push").arg(reference).arg(tar).ok(),
            None => self
                .cli(&format!("import - {reference}"))
                .stdin(fs::File::open(tar).unwrap())
                .ok(),
        };
    }

    /// Ends the engine's processes. Its script starts another.
    pub fn restart(&self) {
        let pid = || fs::read_to_string(self.dir.join("engine/pid")).unwrap();
        let before = pid();
        Command::new("kill")
            .args(["--", &format!("-{}", before.trim())])
            .ok();
        eventually("the engine is back", || {
            pid() != before && self.api().send("GET", "/_ping", None).0 == 200
        });
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.script.take().map(|mut script| script.wait());
    }
}
