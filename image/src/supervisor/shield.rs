//! Keeps runs, which share the supervisor's uid, from harming it.
//!
//! - It is not dumpable, so they can neither trace it nor read its memory or descriptors.
//! - It handles no signal but CHLD, and the kernel delivers no other to PID 1 from inside.
//! - A seccomp filter, which every run inherits, keeps them from lowering its resource limits.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::process::DumpableBehavior;

/// Each calling convention of this processor, as `AUDIT_ARCH_*`, with its number for `prlimit64`.
#[cfg(target_arch = "x86_64")]
const PRLIMIT: &[(u32, u32)] = &[(0xc000_003e, 302), (0xc000_003e, 0x4000_0000 + 302), (0x4000_0003, 340)];
#[cfg(target_arch = "aarch64")]
const PRLIMIT: &[(u32, u32)] = &[(0xc000_00b7, 261), (0x4000_0028, 369)];

/// Offsets in the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

pub fn raise() -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop_fault_handlers();
    rustix::thread::set_no_new_privs(true)?;
    let rules =
        PRLIMIT.iter().map(|&(arch, number)| vec![(ARCH, arch), (NUMBER, number), (FIRST_ARGUMENT, 1)]);
    install(&compile(rules))
}

/// Rust handles these two to report stack overflows, and a handler is all that a run needs to get one in.
#[expect(unsafe_code, reason = "no safe call restores a signal's default")]
fn drop_fault_handlers() {
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the default action runs none of this program's code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// A filter that refuses a call if every word of one rule has the given value.
fn compile(rules: impl Iterator<Item = Vec<(u32, u32)>>) -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jf: usize| sock_filter { code: code as u16, jt: 0, jf: jf as u8, k };
    let mut program = Vec::new();
    for rule in rules {
        for (index, &(offset, value)) in rule.iter().enumerate() {
            let rest_of_rule = 2 * (rule.len() - index - 1) + 1;
            program.push(step(BPF_LD | BPF_W | BPF_ABS, offset, 0));
            program.push(step(BPF_JMP | BPF_JEQ | BPF_K, value, rest_of_rule));
        }
        program.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    program.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    program
}

#[expect(unsafe_code, reason = "no safe wrapper installs a filter that spans calling conventions")]
fn install(program: &[sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads `program` and the instructions that it points to, during the call.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
