//! The folders that Berth makes for a conversation: its HOME, its workspace and its gateway's.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use berth_host::{files::private_folder, layout::MARKER};
use berth_specs::{HOME, HostPath, Name, Refusal, overlap};

use super::{Checked, Home, Policy, protected::Protected, resolved, unsafe_mount};
use crate::{Holds, Kept, Place, User, home};

impl Policy<'_> {
    /// The HOME that has been made for the conversation. It is never made again here.
    pub(super) fn home(&self, kept: &Kept, holds: Holds) -> Result<Home, Refusal> {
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

    /// The workspace that the conversation's containers get.
    pub fn workspace_of(&self, kept: &Kept) -> Result<PathBuf, Refusal> {
        let spec = self.catalog.conversation(&kept.name);
        let own = self.layout.own_workspace(&kept.folder, &kept.identity);
        self.workspace(spec.and_then(|spec| spec.workspace.as_ref()), &own)
    }

    /// The shared folder that a spec names, or else the conversation's `own`, which is made if need be.
    pub(super) fn workspace(
        &self,
        named: Option<&HostPath>,
        own: &Path,
    ) -> Result<PathBuf, Refusal> {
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

    /// The folder of one conversation's gateway socket. The folder is mounted, so the socket can be replaced.
    pub(super) fn gateway(&self, all: &HostPath, conversation: &Name) -> Result<PathBuf, Refusal> {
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
            .filter(|(_, what)| *what != Protected::Gateways);
        if let Some((_, what)) = others
            .chain([(resolved(&self.layout.workspaces), Protected::Workspaces)])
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
}

/// Makes a folder that the container's user can write, and resolves it.
pub(super) fn give_to_user(folder: &Path) -> io::Result<PathBuf> {
    // The folders above it stay open, so that it can be reached through the host home.
    if let Some(parent) = folder.parent() {
        fs::create_dir_all(parent)?;
    }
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
