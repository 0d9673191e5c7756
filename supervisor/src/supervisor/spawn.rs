//! Starts a run's first process.

use std::os::unix::fs::FileExt;
use std::{
    fs, io,
    os::{
        fd::OwnedFd,
        unix::{
            fs::{MetadataExt, PermissionsExt},
            process::CommandExt,
        },
    },
    path::PathBuf,
    process::{Command, Stdio},
};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::{
    pipe::{PipeFlags, pipe_with},
    process::Pid,
    pty::{self, OpenptFlags},
};

use super::{
    pipe::{self, Reader, Writer},
    seccomp::{self, Filter},
    tree::Tree,
};
use super::{senders::Senders, trust};
use crate::protocol::{Channel, Launch};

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
    let (program, arguments) = launch
        .command
        .split_first()
        .ok_or(io::ErrorKind::InvalidInput)?;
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
    let mut command = Command::new(program);
    // Engines pass the host's proxy on, credentials and all.
    for name in [
        "http_proxy",
        "https_proxy",
        "ftp_proxy",
        "all_proxy",
        "no_proxy",
    ] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    let mut env = launch.defaults.clone();
    // Podman gives every container this TERM, whatever the image says.
    env.retain(|name, _| {
        std::env::var(name)
            .ok()
            .is_none_or(|value| name == "TERM" && value == "xterm")
    });
    env.extend(launch.env.clone());
    if let Some(authority) = &launch.authority {
        trust::add(authority, &mut env).map_err(|error| {
            io::Error::other(format!("cannot have it trust Berth's authority: {error}"))
        })?;
    }
    command
        .args(arguments)
        .envs(env)
        .current_dir(working_directory(launch)?);
    if let Some((file, text)) = context_file(launch).zip(launch.context.as_ref()) {
        fs::write(&file, text)
            .map_err(|error| io::Error::other(format!("cannot write its context: {error}")))?;
        command.env("BERTH_CONTEXT", file);
    }
    let ends = match launch.terminal {
        Some(size) => give_terminal(&mut command, size)?,
        None => give_pipes(&mut command, launch.stdin)?,
    };
    if let Some(input) = &launch.input {
        command.stdin(file_in_memory(input)?);
    }
    set_apart(&mut command, tree, launch.terminal.is_some(), filter);
    // A run on the host may use sudo, which a Landlock domain rules out.
    let child = if super::is_init() {
        senders.spawn(&launch.sender, command)?
    } else {
        command.spawn()?
    };
    // The supervisor's loop reaps every child.
    Ok((Pid::from_child(&child), ends))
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

fn give_pipes(command: &mut Command, stdin: bool) -> io::Result<Ends> {
    let ((stdout, their_stdout), (stderr, their_stderr)) = (
        pipe_with(PipeFlags::CLOEXEC)?,
        pipe_with(PipeFlags::CLOEXEC)?,
    );
    command
        .stdin(Stdio::null())
        .stdout(their_stdout)
        .stderr(their_stderr);
    let mut ends = Ends {
        stdout: Some(Reader::new(stdout, Channel::Stdout)?),
        stderr: Some(Reader::new(stderr, Channel::Stderr)?),
        ..Ends::default()
    };
    if stdin {
        let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
        command.stdin(theirs);
        ends.stdin = Some(Writer::new(ours)?);
    }
    Ok(ends)
}

fn give_terminal(command: &mut Command, size: (u16, u16)) -> io::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    pipe::resize(&ours, size)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    command
        .stdin(theirs.try_clone()?)
        .stdout(theirs.try_clone()?)
        .stderr(theirs);
    let (stdin, stdout) = (
        Some(Writer::new(ours.try_clone()?)?),
        Some(Reader::new(ours.try_clone()?, Channel::Stdout)?),
    );
    Ok(Ends {
        stdin,
        stdout,
        stderr: None,
        terminal: Some(ours),
    })
}

/// Gives the process a session and a tree of its own.
#[expect(
    unsafe_code,
    reason = "these calls have to be made between fork and exec"
)]
fn set_apart(command: &mut Command, tree: Tree, terminal: bool, filter: Option<Filter>) {
    let prepare = move || {
        rustix::process::setsid()?;
        if terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        tree.enter()?;
        if let Some(filter) = &filter {
            seccomp::install(filter, 0)?;
        }
        Ok(())
    };
    // SAFETY: `prepare` makes system calls and nothing else: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}
