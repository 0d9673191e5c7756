//! Notices when a mounted folder has been replaced, without checking everything again.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use berth_controllers::Blueprint;
use berth_specs::{ContainerSpec, HostPath};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, makedev, openat2, statx};

use super::{Home, Policy};

impl Policy<'_> {
    /// The paths that the spec names, as it spells them, and where each leads.
    pub(super) fn mount_inodes(
        &self,
        spec: &ContainerSpec,
        own_workspace: &Path,
        home: &Home,
    ) -> Option<Vec<(PathBuf, (u64, u64))>> {
        let expand = |path: &HostPath| path.expand(&self.layout.home);
        let mut paths: Vec<PathBuf> = spec.mounts.iter().map(|it| expand(&it.source)).collect();
        paths.push(match &spec.workspace {
            Some(named) => expand(named),
            None => own_workspace.to_owned(),
        });
        if let Some(all) = &spec.gateway_sockets {
            paths.push(expand(all).join(&*spec.conversation));
        }
        if let Some(home) = home.folder() {
            paths.push(home.source().to_owned());
        }
        let mut inodes = Vec::new();
        for path in paths {
            let found = fs::metadata(&path).ok()?;
            inodes.push((path, (found.dev(), found.ino())));
        }
        Some(inodes)
    }
}

/// Whether the host's folders are known, at a glance, to be those that the blueprint was designed from. It never
/// waits.
pub fn still_holds(blueprint: &Blueprint) -> bool {
    let Some(inodes) = &blueprint.mount_inodes else {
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
