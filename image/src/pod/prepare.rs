//! The init container: it lays out the claims, and leaves the supervisor and its ticket for the next one.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    thread,
    time::Duration,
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

pub fn prepare(Setup { ticket, etc, tmp, artifacts_kept, long_runs }: Setup) -> io::Result<()> {
    let (binary, workspace) = (Path::new(mount::BINARY), Path::new(mount::WORKSPACE));
    Installed::copy_to(binary)?;
    etc.iter().try_for_each(|(file, text)| fs::write(binary.join(file), text))?;

    let all_but = |folder: &str, kept: Vec<String>| {
        let entries = fs::read_dir(workspace.join(folder)).into_iter().flatten().flatten();
        entries.filter(move |entry| kept.iter().all(|name| **name != entry.file_name()))
    };
    let expired = all_but(ARTIFACTS, long_runs).filter(|entry| files::is_older(entry, artifacts_kept));
    expired.chain(all_but(TMP, tmp.clone())).for_each(|entry| drop(files::remove(&entry.path())));

    folder(&Path::new(mount::HOME).join(FILES), 0o700)?;
    [FILES, ARTIFACTS, TMP].iter().try_for_each(|name| folder(&workspace.join(name), 0o755))?;
    tmp.iter().try_for_each(|name| folder(&workspace.join(TMP).join(name), 0o1777))?;

    let (address, key) = identity()?;
    let pod_pids = ticket.limits.pids.and_then(process_limit);
    let ticket = Ticket { key, address: Some(address), pod_pids, ..ticket };
    fs::write(Path::new(mount::LINK).join(TICKET), serde_json::to_vec(&ticket)?)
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
