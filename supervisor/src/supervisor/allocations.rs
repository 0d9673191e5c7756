//! Bounds the calls that can take gigabytes of disk at once, faster than the daemon could notice.
//!
//! A seccomp filter has the kernel ask this process about each `fallocate` and each very large write. Those that
//! fit go ahead, at the pace of a fast disk.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::seccomp::{self, ANY, ARGUMENTS, Rule};
use crate::protocol::DiskBounds;

/// Writes from this size on are asked about. It is a power of two.
const LARGE: u32 = 64 << 20;
/// Bytes a second.
const PACE: f64 = 2e9;

/// `fallocate` in this processor's other calling conventions.
#[cfg(target_arch = "x86_64")]
const FOREIGN: &[(u32, u32)] = &[(seccomp::NATIVE, seccomp::X32 + 285), (0x4000_0003, 324)];
#[cfg(target_arch = "aarch64")]
const FOREIGN: &[(u32, u32)] = &[(0x4000_0028, 352)];

/// `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE`, which are older ways to `fallocate`.
const IOCTLS: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

/// Starts to guard this process and all that it starts. Where the kernel cannot ask, `fallocate` fails as it does
/// on a file system that lacks it, and programs write instead.
#[expect(
    unsafe_code,
    reason = "the kernel returns a plain number for the new descriptor"
)]
pub fn guard(bounds: Arc<Mutex<DiskBounds>>) -> io::Result<()> {
    let asking = seccomp::compile(rules(true));
    let Ok(listener) = seccomp::install(&asking, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER) else {
        return seccomp::install(&seccomp::compile(rules(false)), 0).map(drop);
    };
    // SAFETY: the descriptor is new, and nothing else has it.
    let listener = unsafe { OwnedFd::from_raw_fd(listener) };
    let serve = move || loop {
        // This fails if the caller was interrupted meanwhile.
        if let Ok(call) = receive(&listener) {
            let bounds = *bounds.lock();
            decide(&listener, &call, bounds);
        }
    };
    thread::Builder::new()
        .stack_size(128 << 10)
        .spawn(serve)
        .map(drop)
}

fn rules(can_ask: bool) -> Vec<(Rule, u32)> {
    let unsupported = seccomp::fail_with(libc::EOPNOTSUPP);
    let (allow, ask) = (libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF);
    let fallocate = Rule::native(libc::SYS_fallocate);
    let mut rules = Vec::new();
    for frees in [libc::FALLOC_FL_PUNCH_HOLE, libc::FALLOC_FL_COLLAPSE_RANGE] {
        rules.push((
            fallocate
                .clone()
                .and(ARGUMENTS[1], frees as u32, frees as u32),
            allow,
        ));
    }
    rules.push((fallocate, if can_ask { ask } else { unsupported }));
    for &(arch, number) in FOREIGN {
        rules.push((Rule::call(arch, number), unsupported));
    }
    for request in IOCTLS {
        rules.push((
            Rule::native(libc::SYS_ioctl).and(ARGUMENTS[1], ANY, request),
            unsupported,
        ));
    }
    if can_ask {
        for write in [libc::SYS_write, libc::SYS_pwrite64].map(Rule::native) {
            let is_small =
                write
                    .clone()
                    .and(ARGUMENTS[2], !(LARGE - 1), 0)
                    .and(ARGUMENTS[2] + 4, ANY, 0);
            rules.extend([(is_small, allow), (write, ask)]);
        }
    }
    rules
}

fn decide(listener: &OwnedFd, call: &libc::seccomp_notif, bounds: DiskBounds) {
    let is_write = i64::from(call.data.nr) != libc::SYS_fallocate;
    let size = if is_write {
        call.data.args[2]
    } else {
        call.data.args[3]
    };
    let disk = rustix::fs::statvfs(format!(
        "/proc/{}/fd/{}",
        call.pid, call.data.args[0] as i32
    ));
    let errno = match disk {
        // A pipe or a socket.
        Ok(disk) if disk.f_blocks == 0 => return drop(answer(listener, call, 0)),
        Ok(disk) if fits(size, disk.f_bavail * disk.f_frsize, bounds) => 0,
        // The C library then writes the bytes, so a small allocation works as long as writing does.
        Ok(_) if size < LARGE.into() => libc::EOPNOTSUPP,
        Ok(_) => libc::ENOSPC,
        // The caller hides its descriptors.
        Err(_) if is_write => 0,
        Err(_) => libc::EOPNOTSUPP,
    };
    if answer(listener, call, errno).is_err() {
        // Before Linux 5.5, a call cannot be told to go ahead.
        answer(listener, call, libc::EOPNOTSUPP).ok();
    } else if errno == 0 {
        thread::sleep(Duration::from_secs_f64((size as f64 / PACE).min(1.0)));
    }
}

fn fits(size: u64, free: u64, bounds: DiskBounds) -> bool {
    size <= free.saturating_sub(bounds.keep_free) && bounds.limit.is_none_or(|limit| size <= limit)
}

#[expect(unsafe_code, reason = "no safe wrapper reads a seccomp listener")]
fn receive(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data {
        nr: 0,
        arch: 0,
        instruction_pointer: 0,
        args: [0; 6],
    };
    let mut call = libc::seccomp_notif {
        id: 0,
        pid: 0,
        flags: 0,
        data,
    };
    // SAFETY: this request writes one `seccomp_notif`.
    match unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &raw mut call,
        )
    } {
        0 => Ok(call),
        _ => Err(io::Error::last_os_error()),
    }
}

/// With an `errno` of 0, the call goes ahead.
#[expect(unsafe_code, reason = "no safe wrapper answers a seccomp listener")]
fn answer(listener: &OwnedFd, call: &libc::seccomp_notif, errno: i32) -> io::Result<()> {
    let flags = if errno == 0 {
        libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32
    } else {
        0
    };
    let answer = libc::seccomp_notif_resp {
        id: call.id,
        val: 0,
        error: -errno,
        flags,
    };
    // SAFETY: this request reads one `seccomp_notif_resp`.
    match unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &raw const answer,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
