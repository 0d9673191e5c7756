//! Free space, and a reserve that lets an operator dig out of a full disk.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use crate::{layout::Layout, wire::Disk};

const RESERVE: u64 = 32 << 20;

/// Each disk that one of `paths` lies on, once.
pub fn disks<'a>(paths: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Vec<Disk> {
    let mut disks: Vec<(u64, Disk)> = Vec::new();
    for (holds, path) in paths {
        // A folder that is still to be made, or that is closed to us, lies on its parent's disk.
        let found =
            path.ancestors().find_map(|path| fs::metadata(path).ok().zip(rustix::fs::statvfs(path).ok()));
        let Some((found, space)) = found else { continue };
        match disks.iter_mut().find(|(device, _)| *device == found.dev()) {
            Some((_, disk)) => disk.holds.push(holds.into()),
            None => {
                let (size, free) = (space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize);
                disks.push((found.dev(), Disk { path: path.into(), holds: vec![holds.into()], size, free }));
            }
        }
    }
    disks.into_iter().map(|(_, disk)| disk).collect()
}

/// The disks that Berth writes to, with the engine's if it is on this host.
pub fn of_install(Layout { state, database, workspaces, .. }: &Layout, engine: Option<&Path>) -> Vec<Disk> {
    let own = [("state", &**state), ("database", database), ("workspaces", workspaces)];
    disks(own.into_iter().chain(engine.map(|path| ("engine", path))))
}

fn free(layout: &Layout) -> u64 {
    disks([("", &*layout.state)]).first().map_or(u64::MAX, |disk| disk.free)
}

/// Sets the reserve aside, or on a small disk half of what is free.
pub fn keep_reserve(layout: &Layout) {
    let path = layout.state.join("reserve");
    let size = RESERVE.min(free(layout) / 2);
    if !path.exists() && size > RESERVE / 4 {
        fs::File::create(path)
            .map(|file| rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size))
            .ok();
    }
}

/// Gives the reserve up if the disk is all but full. Starting a container or storing a purge needs a little.
pub fn make_room(layout: &Layout) {
    if free(layout) < RESERVE / 4 && fs::remove_file(layout.state.join("reserve")).is_ok() {
        tracing::warn!("the disk is full; gave up the reserve");
    }
}
