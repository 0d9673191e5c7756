//! Keeps runs from writing to a FIFO in a read-only mount, which the mount itself allows.
//!
//! Landlock can only say where files may be opened for writing, so it is given everything but the mounts.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};
use rustix::fs::Access;

/// Binds this thread and all that it starts. If this fails, nothing is restricted, and no run may start.
pub fn forbid_writing_in<'a>(mounts: impl Iterator<Item = &'a Path>) -> io::Result<()> {
    let mounts = mounts
        .map(fs::canonicalize)
        .collect::<io::Result<Vec<_>>>()?;
    allow_only(&all_but(&mounts, Path::new("/"))?)
}

/// The largest trees in `path` that hold none of the `mounts`. A folder in which runs can make files has to
/// be taken whole, with any mount in it.
fn all_but(mounts: &[PathBuf], path: &Path) -> io::Result<Vec<PathBuf>> {
    if path.is_symlink() || mounts.iter().any(|mount| mount == path) {
        return Ok(Vec::new());
    }
    if !mounts.iter().any(|mount| mount.starts_with(path))
        || rustix::fs::access(path, Access::WRITE_OK).is_ok()
    {
        return Ok(vec![path.to_owned()]);
    }
    let mut trees = Vec::new();
    for entry in fs::read_dir(path)? {
        trees.extend(all_but(mounts, &entry?.path())?);
    }
    Ok(trees)
}

fn allow_only(trees: &[PathBuf]) -> io::Result<()> {
    // `Refer` is moving a file to another folder. Landlock before Linux 5.19 cannot allow that, so it will not do.
    let handled = AccessFs::WriteFile | AccessFs::Refer;
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(handled)
        .map_err(|_| {
            io::Error::other("the kernel or the engine offers no Landlock, or one that is too old")
        })?
        .create()
        .map_err(io::Error::other)?;
    for tree in trees {
        let allowed = if tree.is_dir() {
            handled
        } else {
            AccessFs::WriteFile.into()
        };
        let rule = PathBeneath::new(PathFd::new(tree).map_err(io::Error::other)?, allowed);
        ruleset = ruleset.add_rule(rule).map_err(io::Error::other)?;
    }
    ruleset.restrict_self().map(drop).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use rustix::{
        fs::{CWD, Mode},
        process::Uid,
    };

    use super::*;

    /// On a thread of its own, as a user whom modes bind.
    fn unprivileged(root: &Path, test: impl FnOnce() + Send) {
        let is_root = rustix::process::geteuid().is_root();
        if is_root {
            std::os::unix::fs::chown(root, Some(65534), None).unwrap();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                if is_root {
                    rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
                }
                rustix::thread::set_no_new_privs(true).unwrap();
                test();
            });
        });
    }

    #[test]
    fn a_fifo_in_a_mount_is_closed_and_other_places_work_as_before() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        unprivileged(scratch.path(), || {
            for folder in ["home/agent", "home/host", "tmp/mounted"] {
                fs::create_dir_all(at(folder)).unwrap();
                rustix::fs::mkfifoat(CWD, at(folder).join("pipe"), Mode::RWXU).unwrap();
            }
            symlink("home/host", at("link")).unwrap();
            fs::write(at("file"), "").unwrap();
            for folder in ["home", ""] {
                fs::set_permissions(at(folder), fs::Permissions::from_mode(0o555)).unwrap();
            }
            let mut trees = all_but(&[at("home/host"), at("tmp/mounted")], scratch.path()).unwrap();
            trees.sort();
            assert_eq!(trees, ["file", "home/agent", "tmp"].map(at));

            allow_only(&trees).expect("this test needs a kernel with Landlock");
            let opens = |path| {
                fs::File::options()
                    .read(true)
                    .write(true)
                    .open(at(path))
                    .is_ok()
            };
            assert_eq!(
                ["home/host/pipe", "link/pipe", "home/agent/pipe"].map(opens),
                [false, false, true]
            );
            fs::write(at("tmp/new"), "")
                .and_then(|()| fs::rename(at("tmp/new"), at("home/agent/new")))
                .unwrap();
        });
        crate::files::remove(scratch.path()).unwrap();
    }
}
