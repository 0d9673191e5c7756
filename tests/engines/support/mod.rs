//! What the tests share: private engines, daemons, and ways to wait.

mod berth;
mod cluster;
mod engine;
mod http;
mod job;
mod models;
mod names;
pub mod relay;
mod server;
pub mod tracer;

use std::time::Duration;
pub use std::{fs, path::Path, thread};

pub use berth_test_common::*;

pub use self::{
    berth::{Berth, Outcome, Run},
    cluster::{Cluster, OWN_IMAGE},
    engine::{BUSYBOX, Engine, Kind},
    http::Api,
    job::Job,
    server::{KEY, Server},
};

/// Makes a module with a test of each function, which takes the shared engine of that kind.
macro_rules! tests_on {
    ($module:ident, $kind:ident: $($test:ident),*) => {
        mod $module {
            $(#[test] fn $test() { super::$test($crate::support::Engine::shared($crate::support::Kind::$kind)) })*
        }
    };
}

/// Tests on Docker and on rootless Podman.
macro_rules! on_both_engines {
    ($($test:ident),+ $(,)?) => {
        tests_on!(docker, Docker: $($test),+);
        tests_on!(podman, Podman: $($test),+);
    };
}

/// The same, and on Kubernetes too, except those that are about what only a single host has.
macro_rules! on_every_engine {
    ($($test:ident),+ $(,)? $(; host_only: $($local:ident),+ $(,)?)?) => {
        on_both_engines!($($test,)+ $($($local,)+)?);
        tests_on!(cluster, Cluster: $($test),+);
    };
}

pub fn sleep(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Bytes that are the same each time, and that no text handling would let through unharmed.
pub fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

/// Runs a server of the test's own until the tests exit.
pub fn in_background(serve: impl Future<Output = ()> + Send + 'static) {
    thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(serve)
    });
}

/// A small disk of the test's own, at a folder that the engine's account may write.
pub struct SmallDisk(pub std::path::PathBuf);

impl SmallDisk {
    pub fn at(folder: std::path::PathBuf, size: &str) -> Self {
        fs::create_dir_all(&folder).unwrap();
        std::process::Command::new("mount")
            .args([
                "-t",
                "tmpfs",
                "-o",
                &format!("mode=777,size={size}"),
                "test",
            ])
            .arg(&folder)
            .ok();
        Self(folder)
    }

    pub fn hold_files(&self, most: u32) {
        std::process::Command::new("mount")
            .args(["-o", &format!("remount,nr_inodes={most}")])
            .arg(&self.0)
            .ok();
    }

    pub fn fill(&self) {
        let mut filler = fs::File::options()
            .create(true)
            .append(true)
            .open(self.0.join("filler"))
            .unwrap();
        std::io::copy(&mut std::io::repeat(0), &mut filler).unwrap_err();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        std::process::Command::new("umount")
            .arg("--lazy")
            .arg(&self.0)
            .outcome();
    }
}
