//! The `berth` binary. It is the command line and the daemon, and also what runs inside containers.

use std::process::ExitCode;

fn main() -> ExitCode {
    if let Some(status) = berth_supervisor::main_if_asked() {
        return ExitCode::from(status);
    }
    keep_freed_buffers();
    berthd::cli::main()
}

/// By default glibc gives each large buffer back to the kernel, and a stream then spends its time on page faults.
fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "the allocator has no safe interface")]
    for (setting, bytes) in [
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ] {
        // SAFETY: this only sets a number, and no other thread exists yet.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
