//! Copies this binary to where containers mount it from, so that it can be their PID 1.
//!
//! A dynamically linked binary brings its own loader and libraries, and so runs in any Linux image.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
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
        let maps = fs::read_to_string("/proc/self/maps")?;
        let mut mapped: Vec<PathBuf> =
            maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect();
        mapped.dedup();
        let mut loader = None;
        for library in mapped.iter().filter(|path| std::env::current_exe().is_ok_and(|own| own != **path)) {
            let name = library.file_name().unwrap_or_default().to_string_lossy();
            let Some(name) = shared_object_name(&name) else { continue };
            copy(library, &folder.join(&name))?;
            if name.starts_with("ld-") {
                loader = Some(name);
            }
        }
        Ok(Self { loader })
    }

    /// The command that runs the copy, given where its folder appears.
    pub fn command(&self, folder: &str) -> Vec<String> {
        let loader = self
            .loader
            .iter()
            .flat_map(|loader| [format!("{folder}/{loader}"), "--library-path".into(), folder.into()]);
        loader.chain([format!("{folder}/{PROGRAM}")]).collect()
    }
}

/// The name that the loader looks for: `libgcc_s.so.1` for a file named `libgcc_s-14-20240801.so.1.0`.
fn shared_object_name(file: &str) -> Option<String> {
    let (stem, version) = file.split_once(".so")?;
    let stem = if stem.starts_with("ld-") { stem } else { stem.split('-').next()? };
    let major = version.split('.').nth(1).map(|major| format!(".{major}")).unwrap_or_default();
    Some(format!("{stem}.so{major}"))
}

/// Replaces `to` unless it is already a copy. Supervisors that are running keep the file that they have.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = File::open(from)?;
    let wanted = source.metadata()?;
    if fs::metadata(to)
        .is_ok_and(|found| found.len() == wanted.len() && found.modified().ok() == wanted.modified().ok())
    {
        return Ok(());
    }
    let mut copy = tempfile::NamedTempFile::new_in(to.parent().unwrap_or(to))?;
    io::copy(&mut source, copy.as_file_mut())?;
    copy.as_file().set_permissions(Permissions::from_mode(0o555))?;
    // A Pod's copy goes with the Pod, so only the host's has to outlast a power cut.
    if !rustix::process::getpid().is_init() {
        copy.as_file().sync_data()?;
    }
    copy.as_file().set_modified(wanted.modified()?)?;
    copy.persist(to)?;
    Ok(())
}
