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
    PodmanAsRoot,
    DockerWithBridge,
    PodmanWithBridge,
}

#[derive(Deserialize)]
pub struct Engine {
    pub socket: PathBuf,
    pub dir: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub env: BTreeMap<String, String>,
    #[serde(skip)]
    pub is_podman: bool,
    /// The script cleans up once its input closes, which is at the latest when the tests exit.
    #[serde(skip)]
    script: Option<Child>,
}

impl Engine {
    pub fn shared(kind: Kind) -> &'static Self {
        static ENGINES: [OnceLock<Engine>; 2] = [const { OnceLock::new() }; 2];
        ENGINES[kind as usize].get_or_init(|| Self::start(kind))
    }

    /// An engine that the test may end or prune.
    pub fn start(kind: Kind) -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "these tests start engines, which takes root: run ./dev test"
        );
        let name = ["docker", "podman", "podman-root", "docker-bridge", "podman-bridge"][kind as usize];
        let mut command = Command::new(repository().join("scripts/engine"));
        let mut script =
            command.arg(name).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ready = BufReader::new(script.stdout.take().unwrap()).lines().next();
        let mut engine: Self =
            serde_json::from_str(&ready.expect("the engine did not start").unwrap()).unwrap();
        (engine.is_podman, engine.script) = (name.starts_with("podman"), Some(script));
        // The checkout may be closed to the engine's account.
        Command::new("cp").arg(env!("CARGO_BIN_EXE_berth")).arg(engine.binary()).ok();
        engine
    }

    pub fn other(&self) -> &'static Self {
        Self::shared(if self.is_podman { Kind::Docker } else { Kind::Podman })
    }

    pub fn binary(&self) -> PathBuf {
        self.dir.join("berth")
    }

    pub fn is_rootless(&self) -> bool {
        self.uid != 0
    }

    /// Who owns what a run writes.
    pub fn container_user(&self) -> u32 {
        if self.is_rootless() { self.uid } else { 1000 }
    }

    /// A command under the engine's account, with nothing of this machine's own settings.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).envs(&self.env);
        command.uid(self.uid).gid(self.gid).current_dir(&self.dir).stdin(Stdio::null());
        command
    }

    pub fn cli(&self, arguments: &str) -> Command {
        let mut command = self.command(if self.is_podman { "podman" } else { "docker" });
        command.args(arguments.split(' '));
        command
    }

    pub fn api(&self) -> Api {
        Api::unix(&self.socket, "")
    }

    /// Makes an image, or moves its tag, so that `/version` in it says `version`.
    pub fn make_image(&self, reference: &str, version: &str) {
        let folder = tempfile::tempdir().unwrap();
        let tar = folder.path().join("image.tar");
        fs::copy(self.dir.join("busybox.tar"), &tar).unwrap();
        fs::write(folder.path().join("version"), version).unwrap();
        fs::create_dir_all(folder.path().join("home/agent")).unwrap();
        Command::new("tar").arg("-rf").arg(&tar).arg("-C").arg(folder.path()).args(["version", "home"]).ok();
        self.import(&tar, reference);
    }

    pub fn import(&self, tar: &Path, reference: &str) {
        self.cli(&format!("import - {reference}")).stdin(fs::File::open(tar).unwrap()).ok();
    }

    /// One of this machine's programs, as a script that runs it in any container that has `workspace`.
    pub fn lend(&self, program: &str, workspace: &Path) -> String {
        let copy = format!("cp $0 $(ldd $0 | grep -o '=> /[^ ]*' | cut -c4-) {}", workspace.display());
        Command::new("sh").args(["-c", &copy, &format!("/usr/bin/{program}")]).ok();
        format!("/.berth/bin/ld-* --library-path {0} {0}/{program}", workspace.display())
    }

    /// Ends the engine's processes. Its script starts another.
    pub fn restart(&self) {
        let pid = || fs::read_to_string(self.dir.join("engine/pid")).unwrap();
        let before = pid();
        Command::new("kill").args(["--", &format!("-{}", before.trim())]).ok();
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
