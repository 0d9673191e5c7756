//! Starts a run's first process.

use std::os::unix::fs::FileExt;
use std::{collections::BTreeMap, ffi::OsString};
use std::{
    fs, io,
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::PathBuf,
};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::{
    pipe::{PipeFlags, pipe_with},
    process::Pid,
    pty::{self, OpenptFlags},
};

use super::program::Program;
use super::{
    pipe::{self, Reader, Writer},
    seccomp::Filter,
    tree::Tree,
};
use super::{senders::Senders, trust};
use crate::protocol::{Channel, Launch};

const PROXY_VARIABLES: [&str; 5] = [
    "http_proxy",
    "https_proxy",
    "ftp_proxy",
    "all_proxy",
    "no_proxy",
];

/// The supervisor's ends of a process's standard streams.
#[derive(Debug, Default)]
pub struct Ends {
    pub stdin: Option<Writer>,
    pub stdout: Option<Reader>,
    pub stderr: Option<Reader>,
    pub terminal: Option<OwnedFd>,
}

/// Where the text that comes with a run is kept.
pub fn context_file(launch: &Launch) -> Option<PathBuf> {
    launch
        .context
        .as_ref()
        .and(launch.artifacts.as_ref())
        .map(|folder| folder.join(".context"))
}

pub fn spawn(
    launch: &Launch,
    tree: Tree,
    filter: Option<Filter>,
    senders: &mut Senders,
) -> io::Result<(Pid, Ends)> {
    if !launch.directory.is_dir() {
        return Err(io::Error::other(format!(
            "the working directory {} is gone",
            launch.directory.display()
        )));
    }
    // After a `chmod 0 .`, no run could start, not even one to undo that.
    if let Some(mode) = fs::metadata(&launch.directory)
        .ok()
        .map(|it| it.mode())
        .filter(|it| it & 0o100 == 0)
    {
        fs::set_permissions(&launch.directory, fs::Permissions::from_mode(mode | 0o700)).ok();
    }
    if let Some(artifacts) = &launch.artifacts {
        // A key gives the same name each time, and in a Pod a deleted run's artifacts may still be there.
        crate::files::remove(artifacts).ok();
        // A full disk must not stop the command that would free it.
        fs::create_dir(artifacts).ok();
    }
    let (mut streams, ends) = match launch.terminal {
        Some(size) => terminal(size)?,
        None => pipes(launch.stdin)?,
    };
    if let Some(input) = &launch.input {
        streams[0] = file_in_memory(input)?.into();
    }
    let program = Program {
        arguments: launch.command.clone(),
        env: environment(launch)?,
        directory: working_directory(launch)?,
        streams,
        has_terminal: launch.terminal.is_some(),
        tree,
        filter,
    };
    // A run on the host may use sudo, which a Landlock domain rules out.
    let pid = if super::is_init() {
        senders.start(&launch.sender, program)?
    } else {
        program.start()?
    };
    Ok((pid, ends))
}

/// Berth's defaults, then the image's variables, then the run's own.
fn environment(launch: &Launch) -> io::Result<BTreeMap<OsString, OsString>> {
    let mut own = launch.env.clone();
    if let Some(authority) = &launch.authority {
        trust::add(authority, &mut own).map_err(|error| {
            io::Error::other(format!("cannot have it trust Berth's authority: {error}"))
        })?;
    }
    let mut env: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    // Engines pass the host's proxy on, credentials and all.
    env.retain(|name, _| {
        !PROXY_VARIABLES
            .iter()
            .any(|proxy| name.eq_ignore_ascii_case(proxy))
    });
    for (name, value) in &launch.defaults {
        let held = env.entry(name.into()).or_insert_with(|| value.into());
        // Podman gives every container this TERM, whatever the image says.
        if name == "TERM" && held == "xterm" {
            *held = value.into();
        }
    }
    env.extend(
        own.into_iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    if let Some((file, text)) = context_file(launch).zip(launch.context.as_ref()) {
        fs::write(&file, text)
            .map_err(|error| io::Error::other(format!("cannot write its context: {error}")))?;
        env.insert("BERTH_CONTEXT".into(), file.into());
    }
    Ok(env)
}

fn working_directory(launch: &Launch) -> io::Result<PathBuf> {
    let Some(wanted) = &launch.working_directory else {
        return Ok(launch.directory.clone());
    };
    let folder = launch.directory.join(crate::tools::expand(wanted));
    if folder.is_dir() {
        Ok(folder)
    } else {
        Err(io::Error::other(format!(
            "there is no folder {} to work in",
            folder.display()
        )))
    }
}

fn file_in_memory(text: &str) -> io::Result<fs::File> {
    let file = fs::File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
    file.write_all_at(text.as_bytes(), 0)?;
    Ok(file)
}

/// The process's three streams, and the supervisor's ends of them.
fn pipes(takes_input: bool) -> io::Result<([OwnedFd; 3], Ends)> {
    let (stdout, their_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
    let (stderr, their_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    let mut ends = Ends {
        stdout: Some(Reader::new(stdout, Channel::Stdout)?),
        stderr: Some(Reader::new(stderr, Channel::Stderr)?),
        ..Ends::default()
    };
    let their_stdin = if takes_input {
        let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
        ends.stdin = Some(Writer::new(ours)?);
        theirs
    } else {
        fs::File::open("/dev/null")?.into()
    };
    Ok(([their_stdin, their_stdout, their_stderr], ends))
}

fn terminal(size: (u16, u16)) -> io::Result<([OwnedFd; 3], Ends)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    pipe::resize(&ours, size)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let ends = Ends {
        stdin: Some(Writer::new(ours.try_clone()?)?),
        stdout: Some(Reader::new(ours.try_clone()?, Channel::Stdout)?),
        stderr: None,
        terminal: Some(ours),
    };
    Ok(([theirs.try_clone()?, theirs.try_clone()?, theirs], ends))
}
