//! Builds and installs seccomp filters. Every run inherits those of the supervisor.

use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

/// This processor's own calling convention, as `AUDIT_ARCH_*`.
#[cfg(target_arch = "x86_64")]
pub const NATIVE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub const NATIVE: u32 = 0xc000_00b7;

/// The bit that marks a call number as x32's.
pub const X32: u32 = 0x4000_0000;

/// Offsets in the kernel's `seccomp_data`. Those of the arguments are of their lower halves.
pub const NUMBER: u32 = 0;
pub const ARCH: u32 = 4;
pub const ARGUMENTS: [u32; 3] = [16, 24, 32];

/// The mask that keeps a whole word.
pub const ANY: u32 = u32::MAX;

pub type Filter = Vec<sock_filter>;

/// It applies if each of its words, given by its offset, has the value under the mask.
#[derive(Clone)]
pub struct Rule(Vec<(u32, u32, u32)>);

impl Rule {
    pub fn word(offset: u32, mask: u32, value: u32) -> Self {
        Self(vec![(offset, mask, value)])
    }

    pub fn call(arch: u32, number: u32) -> Self {
        Self::word(ARCH, ANY, arch).and(NUMBER, ANY, number)
    }

    pub fn native(number: libc::c_long) -> Self {
        Self::call(NATIVE, number as u32)
    }

    pub fn and(mut self, offset: u32, mask: u32, value: u32) -> Self {
        self.0.push((offset, mask, value));
        self
    }
}

/// The verdict that fails a call.
pub fn fail_with(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

/// A filter that gives the verdict of the first rule that applies, and otherwise allows the call.
pub fn compile(rules: impl IntoIterator<Item = (Rule, u32)>) -> Filter {
    let step = |code: u32, k: u32, jf: usize| sock_filter {
        code: code as u16,
        jt: 0,
        jf: jf as u8,
        k,
    };
    let mut program = Vec::new();
    for (Rule(words), verdict) in rules {
        for (index, &(offset, mask, value)) in words.iter().enumerate() {
            let rest_of_rule = 3 * (words.len() - index - 1) + 1;
            program.push(step(BPF_LD | BPF_W | BPF_ABS, offset, 0));
            program.push(step(BPF_ALU | BPF_AND | BPF_K, mask, 0));
            program.push(step(BPF_JMP | BPF_JEQ | BPF_K, value, rest_of_rule));
        }
        program.push(step(BPF_RET | BPF_K, verdict, 0));
    }
    program.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    program
}

/// Returns what the kernel does, which with some `flags` is a descriptor. Safe between `fork` and `exec`.
#[expect(
    unsafe_code,
    reason = "no safe wrapper installs a filter that spans calling conventions"
)]
pub fn install(program: &[sock_filter], flags: libc::c_ulong) -> io::Result<i32> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel only reads `program` and the instructions that it points to, during the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(result as i32)
}
