//! Which host folders a container may have. [`Policy::check`] puts them together from the modules below.

mod checked;
mod host_home;
mod inodes;
mod own;
mod protected;

use std::os::unix::fs::MetadataExt;
use std::{
    collections::HashSet,
    fmt, io,
    path::{Path, PathBuf},
};

use berth_host::{files::storage_failed, layout::Layout};
use berth_specs::{Catalog, ContainerSpec, HOME, Reason, Refusal, Role, overlap};
use berth_supervisor::files;

use self::own::give_to_user;
pub use self::{checked::Checked, inodes::still_holds};
use crate::User;
use crate::{Holds, Kept};

/// `path` with links resolved as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize()
        .unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
            Some((parent, name)) => resolved(parent).join(name),
            None => path.to_owned(),
        })
}

fn unsafe_mount(path: impl fmt::Display, why: impl fmt::Display, remedy: &str) -> Refusal {
    Refusal::new(Reason::UnsafeMount, format!("cannot mount {path}: {why}")).remedy(remedy)
}

pub struct Policy<'a> {
    pub layout: &'a Layout,
    pub catalog: &'a Catalog,
    pub engine_socket: &'a Path,
    pub engine_storage: &'a Path,
}

#[derive(Debug)]
pub enum Home {
    Folder(Checked),
    /// Until it has been moved.
    Volume(String),
}

impl Home {
    pub fn folder(&self) -> Option<&Checked> {
        match self {
            Self::Folder(folder) => Some(folder),
            Self::Volume(_) => None,
        }
    }

    pub fn source(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder.source(),
            Self::Volume(name) => name.as_ref(),
        }
    }
}

/// What one container gets from the host.
#[derive(Debug)]
pub struct Folders {
    pub home: Home,
    pub workspace: Checked,
    pub artifacts: PathBuf,
    pub gateway: Option<PathBuf>,
    pub mounts: Vec<Checked>,
    /// See [`berth_controllers::Blueprint::mount_inodes`].
    pub mount_inodes: Option<Vec<(PathBuf, (u64, u64))>>,
}

impl Folders {
    /// Those that a run could swap, and that the supervisor therefore confirms.
    pub fn shared(&self) -> impl Iterator<Item = &Checked> {
        self.mounts.iter().chain([&self.workspace])
    }
}

impl Policy<'_> {
    /// Checks a conversation's folders, and makes those that are Berth's to make.
    pub fn check(&self, spec: &ContainerSpec, kept: &Kept) -> Result<Folders, Refusal> {
        let own = self.layout.own_workspace(&kept.folder, &kept.identity);
        let home = self.home(kept, Holds::home_of(spec.role))?;
        // Taken first, so that what changes during the check shows at the next glance.
        let mount_inodes = match spec.role {
            Role::Standard => self.mount_inodes(spec, &own, &home),
            Role::Admin | Role::Reader => None,
        };
        let source = self.workspace(spec.workspace.as_ref(), &own)?;
        // Made before the host home is looked at, in which it has to be hidden.
        let gateway = match &spec.gateway_sockets {
            Some(all) => Some(self.gateway(all, &spec.conversation)?),
            None => None,
        };
        let workspace = Checked::new(source.clone(), source.clone(), spec.role == Role::Reader)
            .map_err(|why| unusable(&source, why))?;
        if !source.is_dir() {
            return Err(unusable(
                &source,
                io::Error::from(io::ErrorKind::NotADirectory),
            ));
        }
        if spec.role != Role::Reader && !is_open_to_runs(&source) {
            let User { uid, gid } = User::current();
            let remedy = format!(
                "Run: chown -R {uid}:{gid} {}. To share it for reading, name it in `mounts`",
                source.display()
            );
            return Err(unsafe_mount(
                source.display(),
                format!("it is root's, and runs are uid {uid}"),
                &remedy,
            ));
        }
        // The engine would make the mount point as root, and nobody could then remove it.
        if let (Some(home), Ok(inner)) = (home.folder(), workspace.target().strip_prefix(HOME)) {
            files::open_root(home.source())
                .and_then(|home| files::make_beneath(home, inner))
                .ok();
        }
        let mounts = self.mounts_beside(&workspace, spec, &own)?;
        let artifacts = self.layout.artifacts(&kept.folder, Some(spec.role));
        Ok(Folders {
            home,
            workspace,
            artifacts: give_to_user(&artifacts).map_err(storage_failed)?,
            gateway,
            mounts,
            mount_inodes,
        })
    }

    /// The host home if the role has it, whatever is mounted below the workspace, and the spec's mounts.
    fn mounts_beside(
        &self,
        workspace: &Checked,
        spec: &ContainerSpec,
        own_workspace: &Path,
    ) -> Result<Vec<Checked>, Refusal> {
        let reads_only = spec.role == Role::Reader;
        let mut mounts = Vec::new();
        let mut taken = vec![workspace.target().to_owned()];
        if spec.role != Role::Standard {
            mounts = self.host_home(reads_only)?;
            taken.extend(mounts.first().map(|home| home.target().to_owned()));
        }
        let with_workspace = workspace.clone().with_submounts(&[]);
        mounts.extend(with_workspace.map_err(|why| unusable(workspace.source(), why))?);
        for mount in &spec.mounts {
            let source = self.shared(&mount.source, own_workspace)?;
            let target = mount.target.as_path();
            if taken.iter().any(|other| overlap(target, other)) {
                let why = format!(
                    "its target {} clashes with the workspace or the host home",
                    mount.target
                );
                return Err(unusable(&source, why));
            }
            let read_only = mount.is_read_only() || reads_only;
            let checked = Checked::new(source.clone(), target.to_owned(), read_only)
                .and_then(|it| it.with_submounts(&[]));
            mounts.extend(checked.map_err(|why| unusable(&source, why))?);
        }
        let mut targets = HashSet::from([workspace.target().to_owned()]);
        mounts.retain(|mount| targets.insert(mount.target().to_owned()));
        Ok(mounts)
    }
}

/// A daemon that is root can mount a folder of root's, which its runs then cannot write.
fn is_open_to_runs(workspace: &Path) -> bool {
    let is_closed = |found: std::fs::Metadata| found.uid() == 0 && found.mode() & 0o022 == 0;
    !(rustix::process::geteuid().is_root() && workspace.metadata().is_ok_and(is_closed))
}

fn unusable(path: &Path, why: impl fmt::Display) -> Refusal {
    unsafe_mount(path.display(), why, "Correct the spec, or the folder")
}
