//! Collects the children that have ended.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use rustix::process::Pid;

/// A child that has ended, with what it and the children that it waited for have used.
pub struct Reaped {
    pub pid: Pid,
    pub status: ExitStatus,
    pub cpu: Duration,
    pub peak_memory: u64,
    pub written: u64,
}

/// `None` if no child has ended.
#[expect(
    unsafe_code,
    reason = "no safe wrapper returns a child's resource usage"
)]
pub fn next() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers, and the kernel writes only to the two values that it is given.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (
            libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage),
            usage,
        )
    };
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Some(Reaped {
        pid: Pid::from_raw(pid.max(0))?,
        status: ExitStatus::from_raw(status),
        cpu: duration(usage.ru_utime) + duration(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
        written: usage.ru_oublock as u64 * 512,
    })
}
