//! What `berth doctor` finds out about Berth's own folders.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use berth_controllers::disk::minimum_files;
use berth_engines::finding::{Finding, fail, ok};
use berth_host::layout::Layout;
use berth_specs::human_size;
use rustix::{
    fs::{Access, StatVfsMountFlags, access, statvfs},
    process::geteuid,
};

use crate::data::{disk, markers};

/// `fault` is why the daemon would refuse to start with these paths.
pub fn of_install(layout: &Layout, fault: Option<&anyhow::Error>) -> Finding {
    let Some(fault) = fault else {
        let message = format!(
            "state in {}, HOMEs in {}, workspaces in {}",
            layout.state.display(),
            layout.homes.display(),
            layout.workspaces.display()
        );
        return ok("paths", message);
    };
    let fix = if layout.state.join(markers::JOURNAL).exists() {
        "Run: berth storage move --resume"
    } else {
        "Correct BERTH_DIR, BERTH_DB, BERTH_HOMES_DIR or BERTH_WORKSPACE_DIR, or do as the message says"
    };
    fail("paths", format!("{fault:#}"), fix)
}

pub fn permissions(layout: &Layout) -> Vec<Finding> {
    let mut findings = Vec::new();
    for path in [&layout.state, &layout.database, &layout.homes] {
        let fault = has_another_owner(path)
            .or_else(|| is_unwritable(path))
            .or_else(|| is_open_to_others(path));
        findings.extend(fault);
    }
    findings.extend(is_unwritable(&layout.workspaces));
    if statvfs(&layout.state).is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
        let message = "BERTH_DIR is mounted noexec, so containers cannot start";
        findings.push(fail(
            "permissions",
            message,
            "Run: berth storage move --state DIR",
        ));
    }
    if findings.is_empty() {
        findings.push(ok(
            "permissions",
            "Berth's state is private to this account",
        ));
    }
    findings
}

fn has_another_owner(path: &Path) -> Option<Finding> {
    let owner = fs::metadata(path).ok()?.uid();
    if owner == geteuid().as_raw() {
        return None;
    }
    let message = format!("{} belongs to uid {owner}", path.display());
    Some(fail(
        "permissions",
        message,
        "Run Berth under that account, or chown it",
    ))
}

fn is_unwritable(path: &Path) -> Option<Finding> {
    if !path.exists() || access(path, Access::WRITE_OK).is_ok() {
        return None;
    }
    let path = path.display();
    let message = format!("{path} cannot be written");
    Some(fail(
        "permissions",
        message,
        format!("Run: chmod u+w {path}"),
    ))
}

fn is_open_to_others(path: &Path) -> Option<Finding> {
    if fs::metadata(path).ok()?.mode() & 0o077 == 0 {
        return None;
    }
    let path = path.display();
    let message = format!("{path} is open to other accounts");
    Some(fail(
        "permissions",
        message,
        format!("Run: chmod go= {path}"),
    ))
}

/// A finding for each disk that Berth or the engine writes to. Each needs `least` bytes free.
pub fn free_space(layout: &Layout, engine_storage: Option<&Path>, least: u64) -> Vec<Finding> {
    let mut findings = Vec::new();
    for disk in disk::disks(disk::own_folders(layout, engine_storage)) {
        let message = format!(
            "{} free for {}",
            human_size(disk.free),
            disk.holds.join(", ")
        );
        let fix = "Run: berth storage usage, then berth storage prune or purge";
        if disk.free_inodes < minimum_files(disk.inodes) {
            findings.push(fail(
                "disk",
                format!("{message}, but only {} inodes", disk.free_inodes),
                fix,
            ));
        } else if disk.free < least {
            findings.push(fail("disk", message + ", below minFreeDisk", fix));
        } else {
            findings.push(ok("disk", message));
        }
    }
    findings
}
