//! The init container: it lays out the claims, and leaves the supervisor and its ticket for the next one.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    thread,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::{ARTIFACTS, FILES, Installed, TMP, identity, mount};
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
    /// The runs whose artifacts stay, each as [`Setup::run_suffix`] gives it. All others are removed.
    pub kept_runs: Vec<String>,
}

impl Setup {
    /// The end of a run's name, which is random. Thousands of whole names would not fit in a variable.
    pub fn run_suffix(run: &str) -> &str {
        &run[run.floor_char_boundary(run.len().saturating_sub(8))..]
    }
}

/// A Pod that drains beside this one may have started a run since the [`Setup`] was written. So while there is
/// one, artifacts that have changed this recently stay.
const RECENT: Duration = Duration::from_secs(3600);

/// Makes a folder unless it is there. Its mode is set apart, or it would inherit the claim's setgid bit.
pub fn folder(path: &Path, mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode)),
        Err(_) if path.is_dir() => Ok(()),
        Err(error) => Err(io::Error::new(
            error.kind(),
            format!("cannot make {}: {error}", path.display()),
        )),
    }
}

pub fn prepare(
    Setup {
        ticket,
        etc,
        tmp,
        pod_pids_limit,
        kept_runs,
    }: Setup,
) -> io::Result<()> {
    let (binary, workspace) = (Path::new(mount::BINARY), Path::new(mount::WORKSPACE));
    Installed::copy_to(binary)?;
    for (file, text) in &etc {
        fs::write(binary.join(file), text)?;
    }

    let is_alone = tmp.len() == 1;
    clear_artifacts(&workspace.join(ARTIFACTS), &kept_runs, is_alone);
    clear(&workspace.join(TMP), |entry| {
        tmp.iter().any(|name| **name == entry.file_name())
    });

    folder(&Path::new(mount::HOME).join(FILES), 0o700)?;
    for name in [FILES, ARTIFACTS, TMP] {
        folder(&workspace.join(name), 0o755)?;
    }
    for name in &tmp {
        folder(&workspace.join(TMP).join(name), 0o1777)?;
    }

    let (address, key) = identity()?;
    let pod_pids = pod_pids_limit.and_then(process_limit);
    let ticket = Ticket {
        key,
        address: Some(address),
        pod_pids,
        ..ticket
    };
    fs::write(
        Path::new(mount::LINK).join(TICKET),
        serde_json::to_vec(&ticket)?,
    )
}

fn clear_artifacts(folder: &Path, kept_runs: &[String], is_alone: bool) {
    let kept: HashSet<&str> = kept_runs.iter().map(String::as_str).collect();
    clear(folder, |entry| {
        let is_kept = kept.contains(Setup::run_suffix(&entry.file_name().to_string_lossy()));
        is_kept || (!is_alone && age(entry).is_none_or(|age| age < RECENT))
    });
}

/// Copying files in can set the mtime to any date, but not the ctime.
fn age(entry: &fs::DirEntry) -> Option<Duration> {
    let changed = entry.metadata().ok()?.ctime().try_into().ok()?;
    (UNIX_EPOCH + Duration::from_secs(changed)).elapsed().ok()
}

/// Removes what is in `folder`, but for what `stays`.
fn clear(folder: &Path, stays: impl Fn(&fs::DirEntry) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if !stays(&entry) {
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
    (1..=most).find(|_| {
        thread::Builder::new()
            .stack_size(0)
            .spawn::<_, ()>(idle)
            .is_err()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_artifacts_of_kept_runs_stay_unless_another_pod_may_be_writing() {
        let folder = tempfile::tempdir().unwrap();
        let runs = ["chat-0123456789", "chat-abcdefghij"];
        for run in runs {
            fs::File::create(folder.path().join(run))
                .unwrap()
                .set_modified(UNIX_EPOCH)
                .unwrap();
        }
        let left_after = |is_alone| {
            clear_artifacts(
                folder.path(),
                &[Setup::run_suffix(runs[0]).into()],
                is_alone,
            );
            runs.map(|run| folder.path().join(run).exists())
        };
        assert_eq!([false, true].map(left_after), [[true, true], [true, false]]);
    }
}
