//! Copies this binary to where containers mount it from, so that it can be their PID 1.
//!
//! A dynamically linked binary brings its own loader and libraries, and so runs in any Linux image.

use std::os::unix::fs::MetadataExt;
use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs::{self, File, Permissions},
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

const PROGRAM: &str = "berth";

#[derive(Clone, Debug)]
pub struct Installed {
    loader: Option<String>,
}

impl Installed {
    pub fn copy_to(folder: &Path) -> io::Result<Self> {
        copy(Path::new("/proc/self/exe"), &folder.join(PROGRAM))?;
        let mut loader = None;
        for library in libraries() {
            let name = library.file_name().unwrap_or_default().to_string_lossy();
            copy(&library, &folder.join(&*name))?;
            if name.starts_with("ld-") {
                loader = Some(name.into_owned());
            }
        }
        Ok(Self { loader })
    }

    /// The command that runs the copy, given where its folder appears.
    pub fn command(&self, folder: &str) -> Vec<String> {
        let loader = self.loader.iter().flat_map(|loader| {
            [
                format!("{folder}/{loader}"),
                "--library-path".into(),
                folder.into(),
            ]
        });
        loader.chain([format!("{folder}/{PROGRAM}")]).collect()
    }
}

/// The loader and the libraries of this process, under the names that the loader looks for. The files
/// themselves may have others: `libc.so.6` can be a link to `libc-2.31.so`.
#[expect(unsafe_code, reason = "only the loader knows these names")]
fn libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn note(
        object: *mut libc::dl_phdr_info,
        _: usize,
        all: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, whose name is null or a C string, and `all` as it got it.
        let (name, all) = unsafe {
            let name = (*object).dlpi_name;
            (
                if name.is_null() {
                    c""
                } else {
                    CStr::from_ptr(name)
                },
                &mut *all.cast::<Vec<PathBuf>>(),
            )
        };
        all.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut all: Vec<PathBuf> = Vec::new();
    // SAFETY: `note` takes its last argument for this list, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    // The program itself comes first, and the kernel's vDSO has a name but no file.
    all.into_iter()
        .skip(1)
        .filter(|path| path.components().count() > 1)
        .collect()
}

/// Replaces `to` unless it is already a copy. Supervisors that are running keep the file that they have.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = File::open(from)?;
    let wanted = source.metadata()?;
    // Size and time do not tell two versions apart where every file has one fixed time, as on Nix.
    let origin = to.with_file_name(format!(
        ".{}.origin",
        to.file_name().unwrap_or_default().display()
    ));
    let identity = format!(
        "{} {} {}.{}",
        wanted.ino(),
        wanted.len(),
        wanted.ctime(),
        wanted.ctime_nsec()
    );
    if to.exists() && fs::read_to_string(&origin).is_ok_and(|known| known == identity) {
        return Ok(());
    }
    let mut copy = tempfile::NamedTempFile::new_in(to.parent().unwrap_or(to))?;
    io::copy(&mut source, copy.as_file_mut())?;
    copy.as_file()
        .set_permissions(Permissions::from_mode(0o555))?;
    // A Pod's copy goes with the Pod, so only the host's has to outlast a power cut.
    if !rustix::process::getpid().is_init() {
        copy.as_file().sync_data()?;
    }
    fs::remove_file(&origin).ok();
    copy.persist(to)?;
    fs::write(origin, identity)
}

#[cfg(all(test, target_env = "gnu", not(target_feature = "crt-static")))]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_file_of_the_same_size_and_time_is_still_replaced() {
        let scratch = tempfile::tempdir().unwrap();
        let to = scratch.path().join("copy");
        for version in ["one", "two"] {
            let from = scratch.path().join(version);
            fs::write(&from, version).unwrap();
            File::open(&from)
                .unwrap()
                .set_modified(std::time::UNIX_EPOCH)
                .unwrap();
            copy(&from, &to).unwrap();
            assert_eq!(fs::read_to_string(&to).unwrap(), version);
        }
    }

    #[test]
    fn the_copy_takes_every_library_from_its_own_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().to_str().unwrap();
        let command = Installed::copy_to(scratch.path()).unwrap().command(folder);
        let listed = Command::new(&command[0])
            .arg("--list")
            .args(&command[1..])
            .output()
            .unwrap();
        let listed = String::from_utf8(listed.stdout).unwrap();
        let found: Vec<_> = listed
            .lines()
            .filter_map(|line| Some(line.split_once("=> ")?.1))
            .collect();
        assert!(
            !found.is_empty() && found.iter().all(|path| path.starts_with(folder)),
            "{listed}"
        );
    }
}
