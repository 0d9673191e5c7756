//! Keeps runs, which share the supervisor's uid, from harming it.
//!
//! - It is not dumpable, so they can neither trace it nor read its memory or descriptors.
//! - It handles no signal but CHLD, and the kernel delivers no other to PID 1 from inside.
//! - A seccomp filter, which every run inherits, keeps them from lowering its resource limits.

use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter,
};
use rustix::process::DumpableBehavior;

/// Each calling convention of this processor, the native one first, as `AUDIT_ARCH_*`, with its number for `prlimit64`.
#[cfg(target_arch = "x86_64")]
const PRLIMIT: &[(u32, u32)] = &[
    (0xc000_003e, 302),
    (0xc000_003e, X32 + 302),
    (0x4000_0003, 340),
];
#[cfg(target_arch = "aarch64")]
const PRLIMIT: &[(u32, u32)] = &[(0xc000_00b7, 261), (0x4000_0028, 369)];

/// Offsets in the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: [u32; 2] = [16, 24];

const ANY: u32 = u32::MAX;
/// The bit that marks a call number as x32's.
const X32: u32 = 0x4000_0000;

pub type Filter = Vec<sock_filter>;

pub fn apply() -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop_fault_handlers();
    rustix::thread::set_no_new_privs(true)?;
    let lowers_our_limits = |&(arch, number)| {
        vec![
            (ARCH, ANY, arch),
            (NUMBER, ANY, number),
            (ARGUMENTS[0], ANY, 1),
        ]
    };
    install(&compile(PRLIMIT.iter().map(lowers_our_limits)))
}

/// A filter that keeps a process from reaching any Unix socket but a connected pair of its own making.
///
/// Seccomp cannot see a path, so it refuses the sockets themselves, `io_uring`, which could make one
/// unseen, and the calling conventions that pass a socket's arguments in memory.
pub fn without_unix_sockets() -> Filter {
    let call = |number: libc::c_long| vec![(ARCH, ANY, PRLIMIT[0].0), (NUMBER, ANY, number as u32)];
    let pair_of = |kind: i32| {
        [
            call(libc::SYS_socketpair),
            vec![(ARGUMENTS[1], 0xf, kind as u32)],
        ]
        .concat()
    };
    let foreign = PRLIMIT
        .iter()
        .filter(|(arch, _)| *arch != PRLIMIT[0].0)
        .map(|(arch, _)| vec![(ARCH, ANY, *arch)]);
    let rules = [
        [
            call(libc::SYS_socket),
            vec![(ARGUMENTS[0], ANY, libc::AF_UNIX as u32)],
        ]
        .concat(),
        pair_of(libc::SOCK_DGRAM),
        pair_of(libc::SOCK_RAW),
        call(libc::SYS_io_uring_setup),
        vec![(NUMBER, X32, X32)],
    ];
    compile(rules.into_iter().chain(foreign))
}

/// Rust handles these two to report stack overflows, and a handler is all that a run needs to get one in.
#[expect(unsafe_code, reason = "no safe call restores a signal's default")]
fn drop_fault_handlers() {
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the default action runs none of this program's code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// A filter that refuses a call if every word of one rule, under its mask, has the given value.
fn compile(rules: impl Iterator<Item = Vec<(u32, u32, u32)>>) -> Filter {
    let step = |code: u32, k: u32, jf: usize| sock_filter {
        code: code as u16,
        jt: 0,
        jf: jf as u8,
        k,
    };
    let mut program = Vec::new();
    for rule in rules {
        for (index, &(offset, mask, value)) in rule.iter().enumerate() {
            let rest_of_rule = 3 * (rule.len() - index - 1) + 1;
            program.push(step(BPF_LD | BPF_W | BPF_ABS, offset, 0));
            program.push(step(BPF_ALU | BPF_AND | BPF_K, mask, 0));
            program.push(step(BPF_JMP | BPF_JEQ | BPF_K, value, rest_of_rule));
        }
        program.push(step(
            BPF_RET | BPF_K,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ));
    }
    program.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    program
}

/// Safe between `fork` and `exec`.
#[expect(
    unsafe_code,
    reason = "no safe wrapper installs a filter that spans calling conventions"
)]
pub fn install(program: &[sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel only reads `program` and the instructions that it points to, during the call.
    match unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const program,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
