//! Keeps runs, which share the supervisor's uid, from harming it.
//!
//! - It is not dumpable, so they can neither trace it nor read its memory or descriptors.
//! - It handles no signal but CHLD, and the kernel delivers no other to PID 1 from inside.
//! - A seccomp filter, which every run inherits, keeps them from lowering its resource limits.

use std::io;

use rustix::process::DumpableBehavior;

use super::seccomp::{self, ANY, ARCH, ARGUMENTS, Filter, NATIVE, NUMBER, Rule, X32};

/// Each calling convention of this processor, the native one first, as `AUDIT_ARCH_*`, with its number for `prlimit64`.
#[cfg(target_arch = "x86_64")]
const PRLIMIT: &[(u32, u32)] = &[
    (0xc000_003e, 302),
    (0xc000_003e, X32 + 302),
    (0x4000_0003, 340),
];
#[cfg(target_arch = "aarch64")]
const PRLIMIT: &[(u32, u32)] = &[(0xc000_00b7, 261), (0x4000_0028, 369)];

pub fn apply() -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop_fault_handlers();
    rustix::thread::set_no_new_privs(true)?;
    let lowers_our_limits = |&(arch, number)| Rule::call(arch, number).and(ARGUMENTS[0], ANY, 1);
    seccomp::install(&refusing(PRLIMIT.iter().map(lowers_our_limits)), 0).map(drop)
}

fn refusing(rules: impl Iterator<Item = Rule>) -> Filter {
    seccomp::compile(rules.map(|rule| (rule, seccomp::fail_with(libc::EPERM))))
}

/// A filter that keeps a process from reaching any Unix socket but a connected pair of its own making.
///
/// Seccomp cannot see a path, so it refuses the sockets themselves, `io_uring`, which could make one
/// unseen, and the calling conventions that pass a socket's arguments in memory.
pub fn without_unix_sockets() -> Filter {
    let pair_of =
        |kind: i32| Rule::native(libc::SYS_socketpair).and(ARGUMENTS[1], 0xf, kind as u32);
    let mut rules = vec![
        Rule::native(libc::SYS_socket).and(ARGUMENTS[0], ANY, libc::AF_UNIX as u32),
        pair_of(libc::SOCK_DGRAM),
        pair_of(libc::SOCK_RAW),
        Rule::native(libc::SYS_io_uring_setup),
        Rule::word(NUMBER, X32, X32),
    ];
    for &(arch, _) in PRLIMIT {
        if arch != NATIVE {
            rules.push(Rule::word(ARCH, ANY, arch));
        }
    }
    refusing(rules.into_iter())
}

/// Rust handles these two to report stack overflows, and a handler is all that a run needs to get one in.
#[expect(unsafe_code, reason = "no safe call restores a signal's default")]
fn drop_fault_handlers() {
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the default action runs none of this program's code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
