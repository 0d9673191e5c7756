//! Small programs that the daemon runs inside a container, as ordinary runs.
//!
//! They come with the supervisor's binary, so they work in any image, and they can do only what the
//! container's user can. Relative paths start at the workspace, and `~/` at HOME.

use std::{
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, BufReader, BufWriter, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream},
    os::{
        fd::AsFd,
        unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

use crate::{
    files::{self, ArchiveReader, ArchiveWriter, BUFFER, Pass, TreeReader, TreeWriter, open_root},
    history::Side,
};

/// The argument that makes the `berth` binary one of these.
pub const COMMAND: &str = "tool";
/// What a tool exits with when a path or a port is not there, and when it would have to overwrite.
pub const NOT_FOUND: u8 = 2;
pub const EXISTS: u8 = 3;

pub fn main(arguments: &[String]) -> io::Result<()> {
    let (input, mut output) = (
        File::from(io::stdin().as_fd().try_clone_to_owned()?),
        File::from(io::stdout().as_fd().try_clone_to_owned()?),
    );
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["read", path] => {
            let file = File::open(expand(path))?;
            if file.metadata()?.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            copy(file, &mut output)
        }
        ["sparing", verb @ ("write" | "unpack"), path, ref name @ ..] => {
            must_be_free(&landing(
                &expand(path),
                name.first().filter(|_| verb == "unpack").unwrap_or(&""),
            ))?;
            main(&arguments[1..])
        }
        ["write", path] => write(&expand(path), Upload::new(input)?)
            .map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}"))),
        ["pack", path] => pack(&expand(path), output),
        ["unpack", path, name] => unpack(&expand(path), name, Upload::new(input)?),
        ["connect", port] => connect(port.parse().map_err(io::Error::other)?, input, output),
        ["serve-tree", tree, socket] => files::serve(tree.as_ref(), UnixStream::connect(socket)?),
        ["artifacts", folder, run, most] => {
            let most = most.parse().map_err(io::Error::other)?;
            output.write_all(&serde_json::to_vec(&files::list(
                folder.as_ref(),
                run.as_ref(),
                most,
            )?)?)
        }
        ["artifact", folder, run, path] => {
            let file = files::file_in(folder.as_ref(), run.as_ref(), path.as_ref());
            copy(
                file.map_err(|error| io::Error::new(io::ErrorKind::NotFound, error))?,
                &mut output,
            )
        }
        ["sshd"] => sshd(),
        [verb @ ("export-history" | "import-history"), claude, codex] => {
            let side = Side {
                home: &expand("~"),
                working_folder: &std::env::current_dir()?,
                claude,
                codex,
            };
            if verb == "export-history" {
                side.export(BufWriter::new(output))
            } else {
                side.import(BufReader::new(Upload::new(input)?))
            }
        }
        _ => Err(io::Error::other("no such tool")),
    }
}

fn expand(path: &str) -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    match path.strip_prefix("~/") {
        Some(rest) => home().join(rest),
        None if path == "~" => home(),
        None => Path::new(if path.is_empty() { "." } else { path }).to_owned(),
    }
}

/// In large steps. `io::copy` would splice, and a splice holds a pipe locked while it waits for a socket.
fn copy(mut from: impl io::Read, to: &mut impl Write) -> io::Result<()> {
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
struct Upload {
    input: File,
    signals: SignalFd,
}

impl Upload {
    /// The process must have only this thread.
    fn new(input: File) -> io::Result<Self> {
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

/// The file takes its name once all of it has arrived. An upload that is cut short leaves nothing.
fn write(path: &Path, input: Upload) -> io::Result<()> {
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
    let landing = landing(destination, name);
    let (parent, name) = split(&if name.is_empty() && landing.is_dir() {
        landing.canonicalize()?
    } else {
        landing
    })?;
    fs::create_dir_all(&parent)?;
    let mut writer = TreeWriter::merging(open_root(&parent)?, name, 1);
    ArchiveReader::new(BufReader::with_capacity(BUFFER, from)).copy_to(&mut writer)?;
    writer.finish()?.into_result()
}

fn connect(port: u16, input: File, mut output: File) -> io::Result<()> {
    let addresses = [
        SocketAddr::from((Ipv6Addr::LOCALHOST, port)),
        SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
    ];
    let socket = TcpStream::connect(&addresses[..])?;
    socket.set_nodelay(true)?;
    let mut sending = socket.try_clone()?;
    std::thread::spawn(move || {
        copy(input, &mut sending).and_then(|()| sending.shutdown(Shutdown::Write))
    });
    copy(socket, &mut output)
}

/// Serves one SSH connection on the standard streams. Berth's API has already said who may connect, and
/// nothing else can reach these streams, so the server asks for no key.
fn sshd() -> io::Result<()> {
    const SERVER: &str = "/usr/sbin/sshd";
    if !Path::new(SERVER).exists() {
        return Err(io::Error::other(format!(
            "the image has no {SERVER}; use `berth run -it` for a shell"
        )));
    }
    let key = expand("~/.ssh/berth_host_key");
    if !key.exists() {
        fs::create_dir_all(expand("~/.ssh"))?;
        Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(&key)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()?;
    }
    // A session starts with an empty environment, and should have the one that every other run has.
    let is_passed =
        |(name, value): &(String, String)| name != "TERM" && !value.contains(['\n', '\r']);
    let quoted = |(name, value): (String, String)| {
        format!(
            " \"{name}={}\"",
            value.replace('\\', "\\\\").replace('"', "\\\"")
        )
    };
    let variables: String = std::env::vars().filter(is_passed).map(quoted).collect();
    let options = [
        "UsePAM no",
        "PermitEmptyPasswords yes",
        "PidFile none",
        "LogLevel FATAL",
        "Subsystem sftp internal-sftp",
        &format!("SetEnv{variables}"),
    ];
    let mut server = Command::new(SERVER);
    Err(server
        .args(["-i", "-e", "-f", "/dev/null", "-h"])
        .arg(key)
        .args(options.iter().flat_map(|option| ["-o", option]))
        .exec())
}
