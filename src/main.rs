//! The `berth` command: the daemon, its clients, and what runs inside containers.
//!
//! A request goes from [`api`] through the [`store`] and the loop in `berth_controllers` to the
//! [`engine`]. Status comes back through the store. [`daemon`] wires them together.

mod cli;
mod daemon;
mod data;
mod egress;
mod engine;
mod hashed;
mod http;
mod images;
mod layout;
mod links;
mod state;
mod util;
mod wire;
mod work;

use std::{io, process::ExitCode};

use berth_supervisor::{supervisor, tools};

fn main() -> ExitCode {
    // These run in containers, where the command line's parser would only cost memory.
    let arguments = || std::env::args().skip(2).collect::<Vec<_>>();
    let inside = match std::env::args_os().nth(1) {
        Some(first) if first == supervisor::COMMAND => {
            supervisor::main(arguments().concat().as_ref())
        }
        Some(first) if first == tools::COMMAND => tools::main(&arguments()),
        #[cfg(feature = "kubernetes")]
        Some(first) if first == berth_supervisor::pod::COMMAND => {
            berth_supervisor::pod::main(&arguments())
        }
        _ => {
            keep_freed_buffers();
            return cli::main();
        }
    };
    inside.map_or_else(
        |error| {
            eprintln!("berth: {error}");
            ExitCode::from(match error.kind() {
                io::ErrorKind::NotFound => tools::NOT_FOUND,
                io::ErrorKind::AlreadyExists => tools::EXISTS,
                _ => 1,
            })
        },
        |()| ExitCode::SUCCESS,
    )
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
