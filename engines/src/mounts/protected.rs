//! What a spec may mount: anything in a shared folder that exposes nothing of Berth's or an engine's.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use berth_specs::{HostPath, Refusal, overlap};

use super::{Policy, resolved, unsafe_mount};
use crate::local::usual_sockets;

/// Relative paths lie in the daemon account's home.
const USUAL_ENGINE_STORAGE: [&str; 3] = [
    "/var/lib/docker",
    "/var/lib/containers",
    ".local/share/containers",
];

/// Why a path must not be mounted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Protected {
    State,
    Database,
    Homes,
    Workspaces,
    Binary,
    Specs,
    TlsKey,
    SecretFile,
    Backups,
    Gateways,
    BuildContext,
    EngineSocket,
    EngineStorage,
    Kernel,
}

impl Protected {
    /// Whether even an Admin conversation must not see it. The rest is protected because a run could change it.
    pub fn is_secret(self) -> bool {
        !matches!(self, Self::Binary | Self::BuildContext)
    }
}

impl fmt::Display for Protected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::State => "Berth's state",
            Self::Database => "Berth's database",
            Self::Homes => "every conversation's HOME",
            Self::Workspaces => "workspaces",
            Self::Binary => "Berth's binary",
            Self::Specs => "the spec folder",
            Self::TlsKey => "the TLS key",
            Self::SecretFile => "a Secret's file",
            Self::Backups => "the backups, or their password",
            Self::Gateways => "every conversation's gateway socket",
            Self::BuildContext => "a build context",
            Self::EngineSocket => "an engine's socket",
            Self::EngineStorage => "an engine's storage",
            Self::Kernel => "the kernel's own files",
        })
    }
}

impl Policy<'_> {
    /// Resolves a path from a spec, which has to lie in a shared folder.
    pub(super) fn shared(&self, path: &HostPath, own_workspace: &Path) -> Result<PathBuf, Refusal> {
        let home = &self.layout.home;
        let source = path
            .expand(home)
            .canonicalize()
            .map_err(|why| unsafe_mount(path, why, "Create the folder, or correct the spec"))?;
        let shared: Vec<PathBuf> = self
            .catalog
            .policy()
            .shared_folders
            .iter()
            .map(|folder| folder.expand(home))
            .collect();
        // A shared folder within another may have been swapped for a link by a run, so it vouches for nothing.
        let outermost = shared.iter().filter(|folder| {
            !shared
                .iter()
                .any(|outer| outer != *folder && folder.starts_with(outer))
        });
        if !outermost
            .into_iter()
            .any(|folder| source.starts_with(resolved(folder)))
        {
            let why = format!(
                "it leads to {}, which is outside sharedFolders",
                source.display()
            );
            return Err(unsafe_mount(
                path,
                why,
                "Replace the link with a folder, or share its destination",
            ));
        }
        self.refuse_protected(&path.to_string(), &source)?;
        if overlap(&source, &resolved(&self.layout.workspaces))
            && !source.starts_with(resolved(own_workspace))
        {
            return Err(unsafe_mount(
                path,
                "it would expose other conversations' workspaces",
                "Share a folder outside BERTH_WORKSPACE_DIR",
            ));
        }
        Ok(source)
    }

    pub(super) fn refuse_protected(&self, spelled: &str, source: &Path) -> Result<(), Refusal> {
        match self
            .protected()
            .into_iter()
            .find(|(path, _)| overlap(source, path))
        {
            Some((path, what)) => Err(unsafe_mount(
                spelled,
                format!("it would expose {what}, {}", path.display()),
                "Mount a narrower folder",
            )),
            None => Ok(()),
        }
    }

    /// What no container may see, with links resolved.
    pub(super) fn protected(&self) -> Vec<(PathBuf, Protected)> {
        let layout = self.layout;
        let mut all = Vec::new();
        let mut add = |path: &Path, what| {
            if path.is_absolute() {
                all.push((resolved(path), what));
            }
        };
        add(&layout.state, Protected::State);
        add(&layout.database, Protected::Database);
        add(&layout.homes, Protected::Homes);
        if let Ok(binary) = std::env::current_exe() {
            add(&binary, Protected::Binary);
        }
        if let Some(specs) = &layout.specs {
            add(specs, Protected::Specs);
        }
        if let Some(key) = &layout.tls_key {
            add(key, Protected::TlsKey);
        }
        if let Some(runtime) = self.catalog.runtime()
            && let Some(gateways) = &runtime.gateway_sockets
        {
            add(&gateways.expand(&layout.home), Protected::Gateways);
        }
        for (_, image) in self.catalog.images() {
            if let Some(build) = &image.build
                && let Some(context) = &build.context
            {
                add(&context.expand(&layout.home), Protected::BuildContext);
            }
        }
        if let Some(backups) = self
            .catalog
            .runtime()
            .and_then(|runtime| runtime.backups.as_ref())
        {
            add(
                &backups.password_file.expand(&layout.home),
                Protected::Backups,
            );
            if let Some(folder) = backups.repository.folder(&layout.home) {
                add(&folder, Protected::Backups);
            }
        }
        for (_, secret) in self.catalog.secrets() {
            if let Some(file) = secret.file() {
                add(&file.expand(&layout.home), Protected::SecretFile);
            }
        }
        for socket in usual_sockets() {
            add(&socket, Protected::EngineSocket);
        }
        add(self.engine_socket, Protected::EngineSocket);
        for storage in USUAL_ENGINE_STORAGE {
            add(&layout.home.join(storage), Protected::EngineStorage);
        }
        add(self.engine_storage, Protected::EngineStorage);
        for path in ["/proc", "/sys"] {
            add(path.as_ref(), Protected::Kernel);
        }
        all
    }
}
