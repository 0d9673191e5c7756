//! Starts a process in a session and a tree of its own.
//!
//! `std::process::Command` would have to `fork` for that, and copying the supervisor's address space is a fifth of a
//! warm turn. Here the child borrows that space until it calls `exec`, as it does in `posix_spawn`.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    ffi::{CString, OsString, c_char, c_int, c_void},
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::PathBuf,
    ptr,
};

use rustix::process::Pid;

use super::{
    seccomp::{self, Filter},
    tree::Tree,
};

const USUAL_PATH: &str = "/bin:/usr/bin";
const STACK: usize = 64 << 10;

pub struct Program {
    /// With the program's name first.
    pub arguments: Vec<String>,
    pub env: BTreeMap<OsString, OsString>,
    pub directory: PathBuf,
    /// Stdin, stdout and stderr.
    pub streams: [OwnedFd; 3],
    pub has_terminal: bool,
    pub tree: Tree,
    pub filter: Option<Filter>,
}

/// All that the child needs, made beforehand, since it must not allocate.
struct Child<'a> {
    program: &'a Program,
    directory: CString,
    /// Where the program may be, in order.
    places: Vec<CString>,
    arguments: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<io::Error>,
}

fn c_strings(all: impl IntoIterator<Item = Vec<u8>>) -> io::Result<Vec<CString>> {
    Ok(all
        .into_iter()
        .map(CString::new)
        .collect::<Result<_, _>>()?)
}

fn pointers(all: &[CString]) -> Vec<*const c_char> {
    all.iter()
        .map(|it| it.as_ptr())
        .chain([ptr::null()])
        .collect()
}

impl Program {
    /// Returns once the program runs. The supervisor's loop reaps the child, also if it has failed to start.
    #[expect(
        unsafe_code,
        reason = "no safe call starts a child in this address space"
    )]
    pub fn start(self) -> io::Result<Pid> {
        let arguments = c_strings(self.arguments.iter().map(|word| word.clone().into_bytes()))?;
        let env = c_strings(
            self.env
                .iter()
                .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat()),
        )?;
        let mut child = Child {
            program: &self,
            directory: CString::new(self.directory.as_os_str().as_bytes())?,
            places: c_strings(
                self.places()
                    .into_iter()
                    .map(|place| place.into_os_string().into_vec()),
            )?,
            arguments: pointers(&arguments),
            env: pointers(&env),
            failure: None,
        };
        // For a script with no `#!` line, the C library copies the list of arguments onto the stack.
        let mut stack = Vec::<u128>::with_capacity(STACK / 16 + arguments.len());
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        let (mut has_executed, closed_by_exec) = io::pipe()?;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: this thread sleeps until the child has called `exec` or exited, so only the child uses `child` and
        // `stack` meanwhile. It makes system calls and nothing else: it neither allocates nor takes a lock.
        let pid = unsafe { libc::clone(in_child, top.cast(), flags, (&raw mut child).cast()) };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        drop(closed_by_exec);
        // The wait above ends early in `exec`, before the process's files in `/proc` are its own.
        has_executed.read_to_end(&mut Vec::new()).ok();
        child.failure.map_or(Ok(pid), Err)
    }

    fn places(&self) -> Vec<PathBuf> {
        let name = self.arguments.first().map_or("", String::as_str);
        if name.contains('/') {
            return vec![name.into()];
        }
        let path = self
            .env
            .get(&OsString::from("PATH"))
            .map_or(USUAL_PATH.as_ref(), OsString::as_os_str);
        std::env::split_paths(path)
            .map(|folder| PathBuf::from(".").join(folder).join(name))
            .collect()
    }
}

#[expect(unsafe_code, reason = "`clone` takes a C function")]
extern "C" fn in_child(child: *mut c_void) -> c_int {
    // SAFETY: `start` passes its `Child`, and does not touch that until this process has stopped using it.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = child.execute().err();
    127
}

impl Child<'_> {
    #[expect(unsafe_code, reason = "these calls have to be made before `exec`")]
    fn execute(&self) -> io::Result<Infallible> {
        let Program {
            streams: [stdin, stdout, stderr],
            has_terminal,
            tree,
            filter,
            ..
        } = self.program;
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
        rustix::process::chdir(self.directory.as_c_str())?;
        rustix::process::setsid()?;
        if *has_terminal {
            rustix::process::ioctl_tiocsctty(stdin)?;
        }
        tree.enter()?;
        if let Some(filter) = filter {
            seccomp::install(filter, 0)?;
        }
        // SAFETY: the child has signal actions of its own. Rust ignores this one, which a program would inherit.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let mut failure = libc::ENOENT;
        for place in &self.places {
            // SAFETY: both lists end in a null pointer, and their strings outlive the call.
            unsafe { libc::execvpe(place.as_ptr(), self.arguments.as_ptr(), self.env.as_ptr()) };
            match io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or(libc::ENOENT)
            {
                libc::ENOENT | libc::ENOTDIR if self.places.len() > 1 => {}
                libc::EACCES => failure = libc::EACCES,
                other => return Err(io::Error::from_raw_os_error(other)),
            }
        }
        Err(io::Error::from_raw_os_error(failure))
    }
}
