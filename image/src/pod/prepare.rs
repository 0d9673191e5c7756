//! The init container: it lays out the claims, and leaves the supervisor and its ticket for the next one.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    thread,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::*;
use crate::{
    files,
    protocol::{TICKET, Ticket},
};

#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// Without its key, which no object of the cluster holds.
    pub ticket: Ticket,
    /// The files that are mounted over the image's own in `/etc`, by name.
    pub etc: BTreeMap<String, String>,
    /// The `/tmp` of this Pod, and of each that is draining beside it. The others are removed.
    pub tmp: Vec<String>,
    /// The process limit that the kubelet is said to have, if the Pod needs one.
    pub pod_pids_limit: Option<u64>,
    /// How long artifacts are kept, and the runs that began earlier than that and still need theirs.
    pub artifacts_kept: Duration,
    pub long_runs: Vec<String>,
}

/// Makes a folder unless it is there. Its mode is set apart, or it would inherit the claim's setgid bit.
pub fn folder(path: &Path, mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode)),
        Err(_) if path.is_dir() => Ok(()),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot make {}: {error}", path.display()))),
    }
}

pub fn prepare(
    Setup { ticket, etc, tmp, pod_pids_limit, artifacts_kept, long_runs }: Setup,
) -> io::Result<()> {
    let (binary, workspace) = (Path::new(mount::BINARY), Path::new(mount::WORKSPACE));
    Installed::copy_to(binary)?;
    etc.iter().try_for_each(|(file, text)| fs::write(binary.join(file), text))?;

    clear(&workspace.join(ARTIFACTS), &long_runs, Some(artifacts_kept));
    clear(&workspace.join(TMP), &tmp, None);

    folder(&Path::new(mount::HOME).join(FILES), 0o700)?;
    [FILES, ARTIFACTS, TMP].iter().try_for_each(|name| folder(&workspace.join(name), 0o755))?;
    tmp.iter().try_for_each(|name| folder(&workspace.join(TMP).join(name), 0o1777))?;

    let (address, key) = identity()?;
    let pod_pids = pod_pids_limit.and_then(process_limit);
    let ticket = Ticket { key, address: Some(address), pod_pids, ..ticket };
    fs::write(Path::new(mount::LINK).join(TICKET), serde_json::to_vec(&ticket)?)
}

/// Removes what is in `folder`, but for what is `spared` or has changed within `kept`.
fn clear(folder: &Path, spared: &[String], kept: Option<Duration>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        // Copying files in can set the mtime to any date, but not the ctime.
        let age = || {
            (UNIX_EPOCH + Duration::from_secs(entry.metadata().ok()?.ctime().try_into().ok()?)).elapsed().ok()
        };
        if spared.iter().all(|name| **name != entry.file_name()) && kept.is_none_or(|kept| age() > Some(kept))
        {
            files::remove(&entry.path()).ok();
        }
    }
}

/// The Pod's process limit, if it is at most `most`. No container can read it, so this runs into it.
fn process_limit(most: u64) -> Option<u64> {
    let idle = || {
        loop {
            thread::park()
        }
    };
    (1..=most).find(|_| thread::Builder::new().stack_size(0).spawn::<_, ()>(idle).is_err())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_old_and_not_spared_is_cleared() {
        let folder = tempfile::tempdir().unwrap();
        let [spared, backdated] = ["spared", "backdated"].map(|name| folder.path().join(name));
        [&spared, &backdated]
            .iter()
            .for_each(|path| fs::File::create(path).unwrap().set_modified(UNIX_EPOCH).unwrap());
        let left_after = |kept| {
            clear(folder.path(), &["spared".into()], Some(kept));
            [spared.exists(), backdated.exists()]
        };
        assert_eq!(
            [Duration::from_secs(3600), Duration::ZERO].map(left_after),
            [[true, true], [true, false]]
        );
    }
}
