//! The tools that move files into and out of a container.

use std::{
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, BufReader, BufWriter, Write},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

use crate::files::{
    self, ArchiveReader, ArchiveWriter, BUFFER, Pass, TreeReader, TreeWriter, open_root,
};
use crate::files::{Kind, Sink};

pub fn expand(path: &str) -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    match path.strip_prefix("~/") {
        Some(rest) => home().join(rest),
        None if path == "~" => home(),
        None => Path::new(if path.is_empty() { "." } else { path }).to_owned(),
    }
}

/// Where the link at `path` leads, whether or not anything is there. Only a path in a container is followed: on the
/// host, an earlier download may have planted the link.
pub fn follow(mut path: PathBuf) -> PathBuf {
    for _ in 0..40 {
        let Ok(target) = path.read_link() else { break };
        path = path.with_file_name(target);
    }
    path
}

/// In large steps. `io::copy` would splice, and a splice holds a pipe locked while it waits for a socket.
pub fn copy(mut from: impl io::Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

/// The folder that holds `path`, which may be relative, and its name there.
fn split(path: &Path) -> io::Result<(PathBuf, OsString)> {
    files::split(&std::path::absolute(path)?).map(|(parent, name)| (parent.into(), name.into()))
}

/// A tool's input, which fails once the run is told to end. The tool then clears up as after any other error.
///
/// The signals are blocked and polled for, not handled: one that comes while a handler is being installed can
/// be lost. A signal from before [`Upload::new`] ends the process, which has written nothing yet.
pub struct Upload {
    input: File,
    signals: SignalFd,
}

impl Upload {
    /// The process must have only this thread.
    pub fn new(input: File) -> io::Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        signals.thread_block()?;
        Ok(Self {
            input,
            signals: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?,
        })
    }
}

impl io::Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut watched =
            [self.signals.as_fd(), self.input.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut watched, PollTimeout::NONE)?;
        let [signals, _] = watched;
        if signals.any() == Some(true) {
            return Err(io::Error::other("the upload was cut short"));
        }
        self.input.read(buffer)
    }
}

pub fn read(path: &Path, mut to: impl Write) -> io::Result<()> {
    let file = File::open(path)?;
    if file.metadata()?.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    copy(file, &mut to)
}

/// The file takes its name once all of it has arrived. An upload that is cut short leaves nothing.
pub fn write(path: &Path, input: Upload) -> io::Result<()> {
    let (parent, _) = split(path)?;
    fs::create_dir_all(&parent)?;
    let mut partial = tempfile::Builder::new()
        .prefix(".berth-")
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(&parent)?;
    if let Ok(old) = fs::metadata(path) {
        partial
            .as_file()
            .set_permissions(Permissions::from_mode(old.permissions().mode() & 0o777))?;
    }
    copy(input, partial.as_file_mut())?;
    Ok(partial.persist(path).map(drop)?)
}

/// Writes `path` as an archive with one entry at its top. A link is copied as a link.
pub fn pack(path: &Path, to: impl Write) -> io::Result<()> {
    // With a `/` or a `/.` at its end, a link to a folder is no link.
    let path = if path.file_name().is_none() || path.is_dir() && !path.is_symlink() {
        path.canonicalize()?
    } else {
        path.to_owned()
    };
    let (parent, name) = split(&path)?;
    fs::symlink_metadata(&path)?;
    let mut archive = ArchiveWriter::new(BufWriter::with_capacity(BUFFER, to));
    let problems = TreeReader::default().read_in(
        &open_root(&parent)?,
        &name,
        name.as_ref(),
        Pass::Plain,
        &mut archive,
    )?;
    // An archive that lacks something stays open, so that no reader takes it for whole.
    problems.into_result()?;
    archive.finish().map(drop)
}

/// Where `cp` puts something called `name`: in `destination` if that is a folder, else at it.
pub fn landing(destination: &Path, name: &str) -> PathBuf {
    let is_folder =
        destination.is_dir() || destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    if is_folder && !name.is_empty() {
        destination.join(name)
    } else {
        destination.to_owned()
    }
}

/// Fails if something is at `path`, other than an empty folder.
pub fn must_be_free(path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_err()
        || fs::read_dir(path).is_ok_and(|mut all| all.next().is_none())
    {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::AlreadyExists,
        format!("{} exists", path.display()),
    ))
}

/// Unpacks what [`pack`] wrote. With an empty `name`, a folder's content goes into `destination` itself.
pub fn unpack(destination: &Path, name: &str, from: impl io::Read) -> io::Result<()> {
    let mut archive = ArchiveReader::new(BufReader::with_capacity(BUFFER, from));
    let Some(top) = archive.next_entry()? else {
        return Ok(());
    };
    let landing = match top.kind {
        // A folder's copy takes the destination's name if nothing has that yet, even with a `/` at its end.
        Kind::Folder { .. } if !destination.exists() => destination.to_owned(),
        _ if name.is_empty() && destination.is_dir() => destination.canonicalize()?,
        _ => landing(destination, name),
    };
    let (parent, name) = split(&landing)?;
    fs::create_dir_all(&parent)?;
    let mut writer = TreeWriter::merging(open_root(&parent)?, name, 1);
    writer.add(&top, &mut archive)?;
    archive.copy_to(&mut writer)?;
    writer.finish()?.into_result()
}
