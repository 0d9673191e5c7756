//! Which host folders a container may have.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use berth_controllers::Blueprint;
use berth_host::{
    files::{mount_points, private_folder, readable_folder, storage_failed},
    layout::{Layout, MARKER},
};
use berth_specs::{Catalog, HOME, HostPath, Name, Reason, Refusal, Role, Settings, overlap};
use berth_supervisor::{files, protocol::Inode};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, makedev, openat2, statx};

use crate::{Holds, Kept, Place, User, home, local::usual_sockets};

/// A host path that has passed the policy, with links resolved. Only this module makes one.
#[derive(Clone, Debug)]
pub struct Checked {
    source: PathBuf,
    read_only: bool,
    /// Where it appears, and what the supervisor must find there.
    expected: Inode,
    /// The inode that it hides, if it is a mask, and when that was made. A mount keeps its source's inode number
    /// taken, but a hidden folder's is free for the one that replaces it.
    hides: Option<(u64, Option<Duration>)>,
}

impl Checked {
    fn new(source: PathBuf, target: PathBuf, read_only: bool) -> io::Result<Self> {
        let found = fs::symlink_metadata(&source)?;
        if !(found.is_dir() || found.is_file()) || source.to_str().is_none() {
            return Err(io::Error::other("it is neither a folder nor a plain file"));
        }
        Ok(Self {
            source,
            read_only,
            expected: Inode {
                target,
                device: found.dev(),
                inode: found.ino(),
            },
            hides: None,
        })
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

    /// Changes when the folder is replaced, which a running container would not see, and a mask not survive.
    pub fn identity(&self) -> (u64, Option<Duration>) {
        self.hides.unwrap_or((self.expected.inode, None))
    }

    /// This mount and, if it is read-only, each one below it: engines make only the top one read-only.
    fn with_submounts(self, masks: &[Self]) -> io::Result<Vec<Self>> {
        let mut all = vec![self.clone()];
        if self.read_only {
            for point in mount_points()? {
                if let Some(inner) = point.strip_prefix(&self.source).ok().filter(|_| {
                    point != self.source
                        && !masks.iter().any(|mask| point.starts_with(mask.target()))
                }) {
                    all.push(Self::new(point.clone(), self.target().join(inner), true)?);
                }
            }
        }
        Ok(all)
    }
}

/// Whether the host's folders are known, at a glance, to be those that the blueprint was designed from. It never
/// waits.
pub fn still_holds(blueprint: &Blueprint) -> bool {
    let Some(inodes) = &blueprint.footing else {
        return false;
    };
    inodes
        .iter()
        .all(|(path, inode)| glance_at(path) == Some(*inode))
}

/// The device and inode that `path` leads to, if the kernel knows that without asking a disk or a server.
fn glance_at(path: &Path) -> Option<(u64, u64)> {
    let pinned = openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::CACHED,
    )
    .ok()?;
    let found = statx(
        pinned,
        "",
        AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
        StatxFlags::INO,
    )
    .ok()?;
    Some((
        makedev(found.stx_dev_major, found.stx_dev_minor),
        found.stx_ino,
    ))
}

/// `path` with links resolved as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize()
        .unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
            Some((parent, name)) => resolved(parent).join(name),
            None => path.to_owned(),
        })
}

fn unsafe_mount(
    path: impl std::fmt::Display,
    why: impl std::fmt::Display,
    remedy: &str,
) -> Refusal {
    Refusal::new(Reason::UnsafeMount, format!("cannot mount {path}: {why}")).remedy(remedy)
}

const GATEWAYS: &str = "every conversation's gateway socket";
/// What may not be mounted because a run could change it, but is no secret from an Admin conversation.
const VISIBLE_IN_HOME: [&str; 2] = ["Berth's binary", "a build context"];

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
    /// See [`berth_controllers::Blueprint::footing`].
    pub footing: Option<Vec<(PathBuf, (u64, u64))>>,
}

impl Folders {
    /// Those that a run could swap, and that the supervisor therefore confirms.
    pub fn shared(&self) -> impl Iterator<Item = &Checked> {
        self.mounts.iter().chain([&self.workspace])
    }
}

impl Policy<'_> {
    /// Checks a conversation's folders, and makes those that are Berth's to make.
    pub fn check(&self, settings: &Settings, role: Role, kept: &Kept) -> Result<Folders, Refusal> {
        let own = self.layout.own_workspace(&kept.folder, &kept.identity);
        let home = self.home(kept, Holds::home_of(role))?;
        // Taken first, so that what changes during the check shows at the next glance.
        let footing = self
            .footing(settings, &own, &home)
            .filter(|_| role == Role::Standard);
        let source = self.workspace(settings.workspace.as_ref(), &own)?;
        let failed = |path: &Path, why: io::Error| {
            unsafe_mount(path.display(), why, "Correct the spec, or the folder")
        };
        // Made before the host home is looked at, in which it has to be hidden.
        let gateway = settings
            .gateway_sockets
            .as_ref()
            .map(|folder| self.gateway(folder, &settings.name))
            .transpose()?;
        let reads_only = role == Role::Reader;
        let workspace = Checked::new(source.clone(), source.clone(), reads_only)
            .map_err(|why| failed(&source, why))?;
        if !source.is_dir() {
            return Err(failed(&source, io::ErrorKind::NotADirectory.into()));
        }
        // The engine would make the mount point as root, and nobody could then remove it.
        if let (Some(home), Ok(inner)) = (home.folder(), workspace.target().strip_prefix(HOME)) {
            files::open_root(home.source())
                .and_then(|home| files::make_beneath(home, inner))
                .ok();
        }
        let mut mounts = if role == Role::Standard {
            Vec::new()
        } else {
            self.host_home(reads_only)?
        };
        let host_home = mounts.first().map(|home| home.target().to_owned());
        mounts.extend(
            workspace
                .clone()
                .with_submounts(&[])
                .map_err(|why| failed(&source, why))?
                .into_iter()
                .skip(1),
        );
        for mount in &settings.mounts {
            let (source, target) = (self.shared(&mount.source, &own)?, mount.target.as_path());
            if host_home
                .iter()
                .map(PathBuf::as_path)
                .chain([workspace.target()])
                .any(|other| overlap(target, other))
            {
                return Err(failed(
                    &source,
                    io::Error::other(format!(
                        "its target {} clashes with the workspace or the host home",
                        mount.target
                    )),
                ));
            }
            let checked = Checked::new(
                source.clone(),
                target.to_owned(),
                mount.is_read_only() || reads_only,
            );
            mounts.extend(
                checked
                    .and_then(|it| it.with_submounts(&[]))
                    .map_err(|why| failed(&source, why))?,
            );
        }
        let artifacts = give_to_user(&self.layout.artifacts(&kept.folder, Some(role)))
            .map_err(storage_failed)?;

        let mut targets = std::collections::HashSet::from([workspace.target().to_owned()]);
        mounts.retain(|mount| targets.insert(mount.target().to_owned()));
        Ok(Folders {
            home,
            workspace,
            artifacts,
            gateway,
            mounts,
            footing,
        })
    }

    /// The HOME that has been made for the conversation. It is never made again here.
    fn home(&self, kept: &Kept, holds: Holds) -> Result<Home, Refusal> {
        if let Some(Place::Volume(volume)) = kept.place(holds) {
            return Ok(Home::Volume(volume.clone()));
        }
        let path = self.layout.home_folder(&kept.folder, holds.word());
        let unusable =
            |problem: &str| home::missing(kept, holds, format!("at {} {problem}", path.display()));
        let found = match fs::symlink_metadata(&path) {
            Ok(found) if found.is_dir() => found,
            Ok(_) => return Err(unusable("is no longer a folder")),
            Err(_) => {
                return Err(home::must_see_root(self.layout)
                    .err()
                    .unwrap_or_else(|| unusable("has vanished")));
            }
        };
        let User { uid, gid } = User::current();
        if found.uid() != uid && std::os::unix::fs::lchown(&path, Some(uid), Some(gid)).is_err() {
            return Err(unusable("belongs to another account")
                .remedy(format!("Run: sudo chown -R {uid}:{gid} {}", path.display())));
        }
        let checked = path
            .canonicalize()
            .and_then(|source| Checked::new(source, HOME.into(), false));
        checked
            .map(Home::Folder)
            .map_err(|why| unusable(&format!("cannot be mounted: {why}")))
    }

    /// The paths that the settings name, as they spell them, and where each leads.
    fn footing(
        &self,
        settings: &Settings,
        own: &Path,
        home: &Home,
    ) -> Option<Vec<(PathBuf, (u64, u64))>> {
        let expand = |path: &HostPath| path.expand(&self.layout.home);
        let workspace = settings
            .workspace
            .as_ref()
            .map_or_else(|| own.to_owned(), expand);
        let gateway = settings
            .gateway_sockets
            .as_ref()
            .map(|all| expand(all).join(&*settings.name));
        let paths = settings
            .mounts
            .iter()
            .map(|mount| expand(&mount.source))
            .chain([workspace])
            .chain(gateway)
            .chain(home.folder().map(|home| home.source.clone()));
        paths
            .map(|path| {
                fs::metadata(&path)
                    .ok()
                    .map(|found| (path, (found.dev(), found.ino())))
            })
            .collect()
    }

    /// The workspace that the conversation's containers get.
    pub fn workspace_of(&self, kept: &Kept) -> Result<PathBuf, Refusal> {
        let spec = self.catalog.conversation(&kept.name);
        let own = self.layout.own_workspace(&kept.folder, &kept.identity);
        self.workspace(spec.and_then(|spec| spec.workspace.as_ref()), &own)
    }

    /// The shared folder that a spec names, or else the conversation's `own`, which is made if need be.
    fn workspace(&self, named: Option<&HostPath>, own: &Path) -> Result<PathBuf, Refusal> {
        if let Some(path) = named {
            return self.shared(path, own);
        }
        // An empty workspace in its place would pass for the real one.
        if !own.exists() && !self.layout.workspaces.join(MARKER).exists() {
            let why = format!(
                "the workspace root {} is gone",
                self.layout.workspaces.display()
            );
            return Err(unsafe_mount(
                own.display(),
                why,
                "Mount its disk again. If it is lost, restart the daemon with --new-install",
            ));
        }
        let source = give_to_user(own)
            .map_err(|why| unsafe_mount(own.display(), why, "Check BERTH_WORKSPACE_DIR"))?;
        self.refuse_protected(&own.display().to_string(), &source)
            .map(|()| source)
    }

    /// The daemon account's home, first, and then the masks that hide what no container may see in it.
    fn host_home(&self, read_only: bool) -> Result<Vec<Checked>, Refusal> {
        let Layout { home, database, .. } = self.layout;
        let home = resolved(home);
        let refuse = |why: &dyn std::fmt::Display| {
            unsafe_mount(
                format!("the host home {}", home.display()),
                why,
                "Correct that, or switch adminHostHome off",
            )
        };
        let found = fs::metadata(&home).map_err(|why| refuse(&why))?;
        if found.uid() != User::current().uid && found.mode() & 0o005 != 0o005 {
            return Err(refuse(
                &"containers do not run as root, and cannot enter it; run the daemon under an ordinary account",
            ));
        } else if overlap(&home, HOME.as_ref()) {
            return Err(refuse(&format!(
                "it clashes with the container's own {HOME}"
            )));
        }
        let mut hidden: Vec<PathBuf> = Vec::new();
        let mut secrets: Vec<_> = self
            .protected()
            .into_iter()
            .filter(|(_, what)| !VISIBLE_IN_HOME.contains(what))
            .collect();
        secrets.sort();
        for (path, what) in secrets
            .into_iter()
            .filter(|(path, _)| overlap(path, &home) && path.exists())
        {
            // A file can be replaced under its mask, and a database has more beside it, so its folder is hidden.
            let folder = if path.is_dir() && path != resolved(database) {
                &path
            } else {
                path.parent().unwrap_or(&path)
            };
            if home.starts_with(folder) || resolved(&self.layout.workspaces).starts_with(folder) {
                return Err(refuse(&format!(
                    "{what}, {}, cannot be hidden in it; give that a folder of its own",
                    path.display()
                )));
            }
            hidden.push(folder.to_owned());
        }
        hidden.sort();
        hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        let mask = |folder: PathBuf| {
            let found = fs::metadata(&folder)?;
            let made = found
                .created()
                .ok()
                .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            Ok(Checked {
                hides: Some((found.ino(), made)),
                ..Checked::new(self.layout.empty(), folder, true)?
            })
        };
        let mounts = readable_folder(&self.layout.empty()).and_then(|()| {
            let masks = hidden
                .into_iter()
                .map(mask)
                .collect::<io::Result<Vec<_>>>()?;
            Ok([
                Checked::new(home.clone(), home.clone(), read_only)?.with_submounts(&masks)?,
                masks,
            ]
            .concat())
        });
        mounts.map_err(|why| refuse(&why))
    }

    /// The folder of one conversation's gateway socket. The folder is mounted, so the socket can be replaced.
    fn gateway(&self, all: &HostPath, conversation: &Name) -> Result<PathBuf, Refusal> {
        let folder = resolved(&all.expand(&self.layout.home)).join(&**conversation);
        let refuse = |why: &dyn std::fmt::Display| {
            unsafe_mount(
                folder.display(),
                why,
                "Correct gatewaySockets in the Runtime",
            )
        };
        let others = self
            .protected()
            .into_iter()
            .filter(|(_, what)| *what != GATEWAYS);
        if let Some((_, what)) = others
            .chain([(resolved(&self.layout.workspaces), "workspaces")])
            .find(|(path, _)| overlap(&folder, path))
        {
            return Err(refuse(&format!("it would expose {what}")));
        }
        fs::create_dir_all(&folder).map_err(|why| refuse(&why))?;
        if folder.is_symlink() {
            Err(refuse(&"it is a link"))
        } else {
            Ok(folder)
        }
    }

    /// Resolves a path from a spec, which has to lie in a shared folder.
    fn shared(&self, path: &HostPath, own_workspace: &Path) -> Result<PathBuf, Refusal> {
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

    fn refuse_protected(&self, spelled: &str, source: &Path) -> Result<(), Refusal> {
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
    fn protected(&self) -> Vec<(PathBuf, &'static str)> {
        let Layout {
            home,
            state,
            database,
            homes,
            specs,
            tls_key,
            ..
        } = self.layout;
        let contexts = self
            .catalog
            .images()
            .filter_map(|(_, image)| Some(image.build.as_ref()?.context.as_ref()?.expand(home)));
        let sockets = usual_sockets()
            .into_iter()
            .chain([self.engine_socket.to_owned()]);
        let usual_storage = [
            "/var/lib/docker",
            "/var/lib/containers",
            ".local/share/containers",
        ]
        .map(|path| home.join(path));
        let all = [
            (state.clone(), "Berth's state"),
            (database.clone(), "Berth's database"),
            (homes.clone(), "every conversation's HOME"),
        ]
        .into_iter()
        .chain(
            std::env::current_exe()
                .ok()
                .map(|path| (path, "Berth's binary")),
        )
        .chain(specs.clone().map(|path| (path, "the spec folder")))
        .chain(tls_key.clone().map(|path| (path, "the TLS key")))
        .chain(
            self.catalog
                .runtime()
                .and_then(|it| it.gateway_sockets.as_ref())
                .map(|path| (path.expand(home), GATEWAYS)),
        )
        .chain(contexts.map(|path| (path, "a build context")))
        .chain(sockets.map(|path| (path, "an engine's socket")))
        .chain(
            usual_storage
                .into_iter()
                .chain([self.engine_storage.to_owned()])
                .map(|path| (path, "an engine's storage")),
        )
        .chain(["/proc", "/sys"].map(|path| (path.into(), "the kernel's own files")));
        all.filter(|(path, _)| path.is_absolute())
            .map(|(path, what)| (resolved(&path), what))
            .collect()
    }
}

/// Makes a folder that the container's user can write, and resolves it.
fn give_to_user(folder: &Path) -> io::Result<PathBuf> {
    // The folders above it stay open, so that it can be reached through the host home.
    folder.parent().map(fs::create_dir_all).transpose()?;
    private_folder(folder)?;
    let (found, user) = (fs::symlink_metadata(folder)?, User::current());
    if found.is_symlink() {
        return Err(io::Error::other(
            "it is a link; name its destination in `workspace` instead",
        ));
    }
    if found.uid() == 0 {
        std::os::unix::fs::lchown(folder, Some(user.uid), Some(user.gid))?;
    }
    folder.canonicalize()
}
