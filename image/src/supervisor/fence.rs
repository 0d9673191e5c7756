//! Keeps runs from writing to a FIFO in a read-only mount, which the mount itself allows.
//!
//! Landlock can only say where files may be opened for writing, so it is given everything but the mounts.

use std::{
    fs, io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    path::{Path, PathBuf},
};

use libc::c_long;
use rustix::fs::{Access, Mode, OFlags};

const WRITE_FILE: u64 = 1 << 1;
/// Moving a file to another folder. Landlock before Linux 5.19 cannot allow it, and so is not used.
const REFER: u64 = 1 << 13;
const RULE_PATH_BENEATH: c_long = 1;
const NO_FLAGS: c_long = 0;

#[repr(C, packed)]
struct PathBeneath {
    allowed: u64,
    parent: RawFd,
}

/// Binds this thread and all that it starts. If this fails, as without Landlock, nothing is restricted.
pub fn raise<'a>(mounts: impl Iterator<Item = &'a Path>) -> io::Result<()> {
    let mounts = mounts.map(fs::canonicalize).collect::<io::Result<Vec<_>>>()?;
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

#[expect(unsafe_code, reason = "neither libc nor rustix wraps Landlock")]
fn allow_only(trees: &[PathBuf]) -> io::Result<()> {
    let checked = |result: c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let handled = WRITE_FILE | REFER;
    // SAFETY: the kernel reads `handled` during the call, and returns a descriptor that nothing else owns.
    let ruleset = unsafe {
        let made =
            libc::syscall(libc::SYS_landlock_create_ruleset, &raw const handled, size_of::<u64>(), NO_FLAGS);
        OwnedFd::from_raw_fd(checked(made)? as RawFd)
    };
    let rules = c_long::from(ruleset.as_raw_fd());
    for tree in trees {
        let parent = rustix::fs::open(tree, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let rule = PathBeneath {
            allowed: if tree.is_dir() { handled } else { WRITE_FILE },
            parent: parent.as_raw_fd(),
        };
        // SAFETY: the kernel only reads `rule`, during the call.
        checked(unsafe {
            libc::syscall(libc::SYS_landlock_add_rule, rules, RULE_PATH_BENEATH, &raw const rule, NO_FLAGS)
        })?;
    }
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, rules, NO_FLAGS) }).map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use rustix::{fs::CWD, process::Uid};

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
            let opens = |path| fs::File::options().read(true).write(true).open(at(path)).is_ok();
            assert_eq!(["home/host/pipe", "link/pipe", "home/agent/pipe"].map(opens), [false, false, true]);
            fs::write(at("tmp/new"), "")
                .and_then(|()| fs::rename(at("tmp/new"), at("home/agent/new")))
                .unwrap();
        });
        crate::files::remove(scratch.path()).unwrap();
    }
}
