//! Kills a process just before its Nth step, counted over all its threads. The product has no hook for that.
//!
//! A step is a system call that changes a file's name, makes a write durable, or sends to a socket. So each
//! commit of the store, each engine call and each rename has a crash before it and after it.

use std::{collections::HashSet, sync::mpsc};

use nix::{
    sys::{
        ptrace::{self, Options},
        signal::{Signal, kill},
        wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid},
    },
    unistd::Pid,
};

use super::*;

#[rustfmt::skip]
const STEPS: &[i64] = &[
    libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_syncfs, libc::SYS_writev, libc::SYS_sendto,
    libc::SYS_renameat, libc::SYS_renameat2, libc::SYS_unlinkat, libc::SYS_linkat,
    #[cfg(target_arch = "x86_64")] libc::SYS_rename,
    #[cfg(target_arch = "x86_64")] libc::SYS_unlink,
];

fn is_at_a_step(thread: Pid) -> bool {
    let call = || {
        fs::read_to_string(format!("/proc/{thread}/syscall"))
            .ok()?
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    call().is_some_and(|call| STEPS.contains(&call))
}

/// The thread that this returns ends with the process, and says whether it came to that step.
pub fn kill_at(step: usize, process: u32) -> thread::JoinHandle<bool> {
    let ((attached, is_attached), process) = (mpsc::channel(), Pid::from_raw(process as i32));
    let tracer = thread::spawn(move || {
        for task in fs::read_dir(format!("/proc/{process}/task"))
            .unwrap()
            .flatten()
        {
            let task = Pid::from_raw(task.file_name().to_str().unwrap().parse().unwrap());
            let options = Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACECLONE;
            ptrace::seize(task, options)
                .and_then(|()| ptrace::interrupt(task))
                .ok();
        }
        attached.send(()).unwrap();
        let mut within_a_call = HashSet::new();
        let (mut steps, own) = (0, WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD);
        loop {
            // Only looked at, so that the process's exit status is left for its parent.
            let task = match waitid(Id::All, own | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)
                .unwrap()
            {
                WaitStatus::Exited(task, _) | WaitStatus::Signaled(task, ..) if task == process => {
                    return steps >= step;
                }
                status => status.pid().unwrap(),
            };
            let signal = match waitpid(task, Some(own)).unwrap() {
                // A thread stops once on its way into a call, and once on its way out.
                WaitStatus::PtraceSyscall(_)
                    if !within_a_call.remove(&task)
                        && within_a_call.insert(task)
                        && is_at_a_step(task) =>
                {
                    steps += 1;
                    (steps == step).then(|| kill(process, Signal::SIGKILL));
                    None
                }
                WaitStatus::Exited(..) | WaitStatus::Signaled(..) if task == process => {
                    return steps >= step;
                }
                WaitStatus::Stopped(_, signal) => Some(signal),
                _ => None,
            };
            ptrace::syscall(task, signal).ok();
        }
    });
    is_attached.recv().unwrap();
    tracer
}
