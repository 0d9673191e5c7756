//! The daemon account's home, as an Admin conversation gets it.

use std::{
    fmt, fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use berth_host::files::readable_folder;
use berth_specs::{HOME, Refusal, overlap};

use super::{Checked, Policy, resolved, unsafe_mount};
use crate::User;

fn refuse(home: &Path, why: impl fmt::Display) -> Refusal {
    let what = format!("the host home {}", home.display());
    unsafe_mount(what, why, "Correct that, or switch adminHostHome off")
}

impl Policy<'_> {
    /// The daemon account's home, first, and then the masks that hide what no container may see in it.
    pub(super) fn host_home(&self, read_only: bool) -> Result<Vec<Checked>, Refusal> {
        let home = resolved(&self.layout.home);
        let found = fs::metadata(&home).map_err(|why| refuse(&home, why))?;
        if found.uid() != User::current().uid && found.mode() & 0o005 != 0o005 {
            let why = "containers do not run as root, and cannot enter it; run the daemon under an ordinary account";
            return Err(refuse(&home, why));
        }
        if overlap(&home, HOME.as_ref()) {
            let why = format!("it clashes with the container's own {HOME}");
            return Err(refuse(&home, why));
        }
        let hidden = self.folders_to_hide(&home)?;
        self.masked(&home, hidden, read_only)
            .map_err(|why| refuse(&home, why))
    }

    fn folders_to_hide(&self, home: &Path) -> Result<Vec<PathBuf>, Refusal> {
        let mut protected = self.protected();
        protected.sort();
        let mut hidden: Vec<PathBuf> = Vec::new();
        for (path, what) in protected {
            if !what.is_secret() || !overlap(&path, home) || !path.exists() {
                continue;
            }
            // A file can be replaced under its mask, and a database has more beside it, so its folder is hidden.
            let folder = if path.is_dir() && path != resolved(&self.layout.database) {
                &path
            } else {
                path.parent().unwrap_or(&path)
            };
            if home.starts_with(folder) || resolved(&self.layout.workspaces).starts_with(folder) {
                let path = path.display();
                let why = format!(
                    "{what}, {path}, cannot be hidden in it; give that a folder of its own"
                );
                return Err(refuse(home, why));
            }
            hidden.push(folder.to_owned());
        }
        hidden.sort();
        hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        Ok(hidden)
    }

    fn masked(
        &self,
        home: &Path,
        hidden: Vec<PathBuf>,
        read_only: bool,
    ) -> io::Result<Vec<Checked>> {
        readable_folder(&self.layout.empty())?;
        let mut masks = Vec::new();
        for folder in hidden {
            masks.push(Checked::mask(self.layout.empty(), folder)?);
        }
        let mut mounts =
            Checked::new(home.into(), home.into(), read_only)?.with_submounts(&masks)?;
        mounts.extend(masks);
        Ok(mounts)
    }
}
