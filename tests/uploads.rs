//! The tools that take an upload, run outside a container so that each system call can be watched.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use berth_supervisor::tools::Tool;
use nix::{
    sys::{
        ptrace::{self, Options},
        signal::{Signal, kill},
        wait::{WaitStatus, waitpid},
    },
    unistd::Pid,
};

/// Starts a tool in `folder`, and holds it before its first system call. Its input starts with `sent`, and stays open.
fn start_traced(folder: &Path, tool: &Tool, sent: &[u8]) -> (Child, Pid) {
    let mut child = Command::new("sh")
        .args([
            "-c",
            r#"echo; read -r _; exec "$0" "$@""#,
            env!("CARGO_BIN_EXE_berth"),
        ])
        .args(tool.arguments())
        .env_remove("LD_LIBRARY_PATH")
        .current_dir(folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let pid = Pid::from_raw(child.id() as i32);
    ptrace::seize(
        pid,
        Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD,
    )
    .unwrap();
    child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(&[b"\n", sent].concat())
        .unwrap();
    assert!(matches!(
        waitpid(pid, None).unwrap(),
        WaitStatus::PtraceEvent(..)
    ));
    (child, pid)
}

/// Sends TERM before and after each system call in turn, until the tool has made its partial file.
fn cut_at_every_step(tool: &Tool, sent: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("file");
    fs::write(&old, "old").unwrap();
    let has_partial_file = || fs::read_dir(folder.path()).unwrap().count() > 1;
    for step in 0.. {
        let (mut child, pid) = start_traced(folder.path(), tool, sent);
        for _ in 0..step {
            ptrace::syscall(pid, None).unwrap();
            assert!(matches!(
                waitpid(pid, None).unwrap(),
                WaitStatus::PtraceSyscall(_)
            ));
        }
        let is_last = has_partial_file();
        kill(pid, Signal::SIGTERM).unwrap();
        ptrace::detach(pid, None).unwrap();

        // The deadline only ends a failure: a tool that has missed the signal waits for ever.
        let deadline = Instant::now() + Duration::from_secs(30);
        while child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "TERM at step {step} was lost");
            thread::sleep(Duration::from_millis(1));
        }
        assert!(!child.wait().unwrap().success());
        assert!(!has_partial_file(), "TERM at step {step} left a file");
        assert_eq!(fs::read_to_string(&old).unwrap(), "old");
        if is_last {
            return;
        }
    }
}

#[test]
fn an_upload_of_a_file_that_is_cut_at_any_step_ends_and_leaves_nothing() {
    cut_at_every_step(
        &Tool::Write {
            path: "file".into(),
            overwrite: true,
        },
        b"half",
    );
}

#[test]
fn an_upload_of_an_archive_that_is_cut_at_any_step_ends_and_leaves_nothing() {
    let mut header = tar::Header::new_gnu();
    header.set_path("file").unwrap();
    header.set_size(100);
    header.set_mode(0o644);
    header.set_mtime(0);
    header.set_cksum();
    cut_at_every_step(
        &Tool::Unpack {
            path: ".".into(),
            name: "file".into(),
            overwrite: true,
        },
        &[header.as_bytes(), &b"half"[..]].concat(),
    );
}
