//! Which host folders a container may have.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use berth_image::protocol::Inode;
use berth_specs::*;

use super::{accounts::User, choose::usual_sockets};
use crate::{
    layout::{Layout, private_folder},
    store::storage_failed,
};

/// A host path that has passed the policy, with links resolved. Only this module makes one.
#[derive(Clone, Debug)]
pub struct Checked {
    source: PathBuf,
    read_only: bool,
    /// Where it appears, and what the supervisor must find there.
    expected: Inode,
}

impl Checked {
    fn new(source: PathBuf, target: PathBuf, read_only: bool) -> io::Result<Self> {
        let found = fs::symlink_metadata(&source)?;
        if !(found.is_dir() || found.is_file()) || source.to_str().is_none() {
            return Err(io::Error::other("it is neither a folder nor a plain file"));
        }
        Ok(Self { source, read_only, expected: Inode { target, device: found.dev(), inode: found.ino() } })
    }

    pub fn source(&self) -> &Path {
        &self.source
    }

    pub fn target(&self) -> &Path {
        &self.expected.target
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    pub fn expected(&self) -> &Inode {
        &self.expected
    }

    /// This mount and, if it is read-only, each one below it: engines make only the top one read-only.
    fn with_submounts(self) -> io::Result<Vec<Self>> {
        let mut all = vec![self.clone()];
        if self.read_only {
            for point in mount_points(&fs::read_to_string("/proc/self/mountinfo")?) {
                if let Some(inner) = point.strip_prefix(&self.source).ok().filter(|_| point != self.source) {
                    all.push(Self::new(point.clone(), self.target().join(inner), true)?);
                }
            }
        }
        Ok(all)
    }
}

fn mount_points(mountinfo: &str) -> std::collections::BTreeSet<PathBuf> {
    let unescape = |text: &str| {
        text.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
    };
    mountinfo.lines().filter_map(|line| Some(unescape(line.split(' ').nth(4)?).into())).collect()
}

/// `path` with links resolved as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => resolved(parent).join(name),
        None => path.to_owned(),
    })
}

fn unsafe_mount(path: impl std::fmt::Display, why: impl std::fmt::Display, remedy: &str) -> Refusal {
    Refusal::new(Reason::UnsafeMount, format!("cannot mount {path}: {why}")).remedy(remedy)
}

pub struct Policy<'a> {
    pub layout: &'a Layout,
    pub catalog: &'a Catalog,
    pub engine_socket: &'a Path,
    pub engine_storage: &'a Path,
}

/// What one container gets from the host.
#[derive(Debug)]
pub struct Folders {
    pub workspace: Checked,
    pub artifacts: PathBuf,
    pub mounts: Vec<Checked>,
}

impl Folders {
    /// Those that a run could swap, and that the supervisor therefore confirms.
    pub fn shared(&self) -> impl Iterator<Item = &Checked> {
        self.mounts.iter().chain([&self.workspace])
    }
}

impl Policy<'_> {
    /// Checks a conversation's folders, and makes those that are Berth's to make.
    pub fn check(&self, settings: &Settings) -> Result<Folders, Refusal> {
        let own = self.layout.own_workspace(&settings.name, &settings.identity);
        let source = match &settings.workspace {
            Some(path) => self.shared(path, &own)?,
            None => give_to_user(&own)
                .map_err(|why| unsafe_mount(own.display(), why, "Check BERTH_WORKSPACE_DIR"))?,
        };
        let failed = |path: &Path, why: io::Error| {
            unsafe_mount(path.display(), why, "Correct the spec, or the folder")
        };
        if settings.workspace.is_none() {
            self.refuse_protected(&own.display().to_string(), &source)?;
        }
        let workspace =
            Checked::new(source.clone(), source.clone(), false).map_err(|why| failed(&source, why))?;
        if !source.is_dir() {
            return Err(failed(&source, io::ErrorKind::NotADirectory.into()));
        }
        let mut mounts = Vec::new();
        for mount in &settings.mounts {
            let (source, target) = (self.shared(&mount.source, &own)?, mount.target.as_path());
            if overlap(target, workspace.target()) {
                return Err(failed(
                    &source,
                    io::Error::other(format!("its target {} clashes with the workspace", mount.target)),
                ));
            }
            let checked = Checked::new(source.clone(), target.to_owned(), mount.is_read_only());
            mounts.extend(checked.and_then(Checked::with_submounts).map_err(|why| failed(&source, why))?);
        }
        let artifacts = give_to_user(&self.layout.artifacts(&settings.name)).map_err(storage_failed)?;
        Ok(Folders { workspace, artifacts, mounts })
    }

    /// Resolves a path from a spec, which has to lie in a shared folder.
    fn shared(&self, path: &HostPath, own_workspace: &Path) -> Result<PathBuf, Refusal> {
        let home = &self.layout.home;
        let source = path
            .expand(home)
            .canonicalize()
            .map_err(|why| unsafe_mount(path, why, "Create the folder, or correct the spec"))?;
        let shared: Vec<PathBuf> =
            self.catalog.policy().shared_folders.iter().map(|folder| folder.expand(home)).collect();
        // A shared folder within another may have been swapped for a link by a run, so it vouches for nothing.
        let outermost = shared
            .iter()
            .filter(|folder| !shared.iter().any(|outer| outer != *folder && folder.starts_with(outer)));
        if !outermost.into_iter().any(|folder| source.starts_with(resolved(folder))) {
            let why = format!("it leads to {}, which is outside sharedFolders", source.display());
            return Err(unsafe_mount(path, why, "Replace the link with a folder, or share its destination"));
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

    fn refuse_protected(&self, spelled: &str, source: &Path) -> Result<(), Refusal> {
        match self.protected().into_iter().find(|(path, _)| overlap(source, path)) {
            Some((path, what)) => Err(unsafe_mount(
                spelled,
                format!("it would expose {what}, {}", path.display()),
                "Mount a narrower folder",
            )),
            None => Ok(()),
        }
    }

    /// What no container may see, with links resolved.
    fn protected(&self) -> Vec<(PathBuf, &'static str)> {
        let Layout { home, state, database, specs, .. } = self.layout;
        let contexts = self
            .catalog
            .images()
            .filter_map(|(_, image)| Some(image.build.as_ref()?.context.as_ref()?.expand(home)));
        let sockets = usual_sockets().into_iter().chain([self.engine_socket.to_owned()]);
        let usual_storage =
            ["/var/lib/docker", "/var/lib/containers", ".local/share/containers"].map(|path| home.join(path));
        let all = [(state.clone(), "Berth's state"), (database.clone(), "Berth's database")]
            .into_iter()
            .chain(std::env::current_exe().ok().map(|path| (path, "Berth's binary")))
            .chain(specs.clone().map(|path| (path, "the spec folder")))
            .chain(contexts.map(|path| (path, "a build context")))
            .chain(sockets.map(|path| (path, "an engine's socket")))
            .chain(
                usual_storage
                    .into_iter()
                    .chain([self.engine_storage.to_owned()])
                    .map(|path| (path, "an engine's storage")),
            )
            .chain(["/proc", "/sys"].map(|path| (path.into(), "the kernel's own files")));
        all.filter(|(path, _)| path.is_absolute()).map(|(path, what)| (resolved(&path), what)).collect()
    }
}

/// Makes a folder that the container's user can write, and resolves it.
fn give_to_user(folder: &Path) -> io::Result<PathBuf> {
    private_folder(folder)?;
    let (found, user) = (fs::symlink_metadata(folder)?, User::current());
    if found.is_symlink() {
        return Err(io::Error::other("it is a link; name its destination in `workspace` instead"));
    }
    if found.uid() == 0 {
        std::os::unix::fs::lchown(folder, Some(user.uid), Some(user.gid))?;
    }
    folder.canonicalize()
}
