//! Where Berth keeps things on the host.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berth_controllers::ContainerName;
use berth_specs::{Identity, Name, Role};

/// The most bytes in the path of a Unix socket.
const SOCKET_PATH: usize = 107;

/// The file that names the install, in the state folder, the workspace root and the folder of all HOMEs.
pub const MARKER: &str = ".berth-install";

#[derive(Clone, Debug)]
pub struct Layout {
    /// The daemon account's home folder.
    pub home: PathBuf,
    pub state: PathBuf,
    pub database: PathBuf,
    pub workspaces: PathBuf,
    /// Holds the conversations' HOMEs.
    pub homes: PathBuf,
    /// The folder that the daemon follows.
    pub specs: Option<PathBuf>,
    /// The operator's own key for `--listen`.
    pub tls_key: Option<PathBuf>,
}

impl Layout {
    pub fn from_env() -> Result<Self> {
        let home = std::env::home_dir().context("this account has no home folder; set HOME")?;
        let setting = |name: &str, default: PathBuf| {
            let given = std::env::var_os(name)
                .filter(|value| !value.is_empty())
                .map_or(default, PathBuf::from);
            // A systemd unit or an env file passes `~` on as it is.
            let path = given
                .strip_prefix("~")
                .map_or_else(|_| given.clone(), |rest| home.join(rest));
            ensure!(
                path.to_str().is_some(),
                "{name} is not UTF-8: {}",
                path.display()
            );
            Ok(std::path::absolute(path)?)
        };
        let state = setting("BERTH_DIR", home.join(".berth"))?;
        let layout = Self {
            database: setting("BERTH_DB", state.join("berth.db"))?,
            workspaces: setting("BERTH_WORKSPACE_DIR", home.join("Berth"))?,
            homes: setting("BERTH_HOMES_DIR", state.join("homes"))?,
            specs: None,
            tls_key: None,
            state,
            home,
        };
        layout.check_length().map(|()| layout)
    }

    pub fn check_length(&self) -> Result<()> {
        let (excess, state) = (
            self.podman_socket()
                .as_os_str()
                .len()
                .saturating_sub(SOCKET_PATH),
            self.state.display(),
        );
        ensure!(
            excess == 0,
            "BERTH_DIR ({state}) is {excess} bytes too long to hold a Unix socket; choose a shorter path"
        );
        Ok(())
    }

    pub fn socket(&self) -> PathBuf {
        self.state.join("berth.sock")
    }

    pub fn podman_socket(&self) -> PathBuf {
        self.state.join("podman.sock")
    }

    /// The copy of this binary that containers run as PID 1.
    pub fn supervisor(&self) -> PathBuf {
        self.state.join("supervisor")
    }

    pub fn links(&self) -> PathBuf {
        self.state.join("containers")
    }

    /// The one folder through which a container and the daemon meet.
    pub fn link(&self, container: &ContainerName) -> PathBuf {
        self.links().join(&*container.0)
    }

    /// What has been read out of each image.
    pub fn image_files(&self) -> PathBuf {
        self.state.join("images")
    }

    pub fn all_artifacts(&self) -> PathBuf {
        self.state.join("artifacts")
    }

    /// `role` is `None` for runs on the host. No two sides of a boundary share a folder.
    pub fn artifacts(&self, folder: &Name, role: Option<Role>) -> PathBuf {
        self.all_artifacts().join(match role {
            Some(Role::Standard | Role::Reader) => folder.to_string(),
            Some(Role::Admin) => format!("{folder}.admin"),
            None => format!("{folder}.host"),
        })
    }

    pub fn every_artifacts(&self, folder: &Name) -> [PathBuf; 3] {
        [Some(Role::Standard), Some(Role::Admin), None].map(|role| self.artifacts(folder, role))
    }

    /// Where a restore unpacks HOMEs and workspaces, each on the disk on which it will be.
    pub fn staging(&self) -> [PathBuf; 2] {
        [&self.homes, &self.workspaces].map(|root| root.join(".berth-restore"))
    }

    /// Holds one conversation's HOMEs, and the file that says whose they are.
    pub fn homes_of(&self, folder: &Name) -> PathBuf {
        self.homes.join(&**folder)
    }

    pub fn home_folder(&self, folder: &Name, which: &str) -> PathBuf {
        self.homes_of(folder).join(which)
    }

    /// The repository of one conversation's snapshots. No container has it mounted.
    pub fn snapshots(&self, folder: &Name) -> PathBuf {
        self.homes_of(folder).join("snapshots")
    }

    /// A copy of the secret from which supervisors' keys are derived, for when the database is lost.
    pub fn secret(&self) -> PathBuf {
        self.state.join("secret")
    }

    /// The key with which the stored values of Secrets are encrypted.
    pub fn secrets_key(&self) -> PathBuf {
        self.state.join("secrets.key")
    }

    /// Holds the authority that vouches for the hosts whose TLS the proxy opens.
    pub fn proxy_authority(&self) -> PathBuf {
        self.state.join("proxy-tls")
    }

    pub fn threads(&self) -> PathBuf {
        self.state.join("threads")
    }

    /// Where a sudo thread's runs start. No container can write it.
    pub fn thread(&self, thread: &Name) -> PathBuf {
        self.threads().join(&**thread)
    }

    /// What is mounted over a folder to hide it.
    pub fn empty(&self) -> PathBuf {
        self.state.join("empty")
    }

    pub fn run_logs(&self) -> PathBuf {
        self.state.join("logs")
    }

    pub fn run_log(&self, run: &Name) -> PathBuf {
        self.run_logs().join(&**run)
    }

    /// The workspace of a conversation that names none.
    pub fn own_workspace(&self, folder: &Name, identity: &Identity) -> PathBuf {
        self.workspaces.join(&*identity.platform).join(&**folder)
    }
}
