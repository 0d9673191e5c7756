//! What a tree holds, and how much room it takes.

use std::{collections::HashSet, ffi::OsStr, io, path::Path};

use rustix::fs::{Access, AtFlags, FileType, accessat};

use super::{
    beneath::{open_root, split},
    walk::{Found, walk},
};

/// How many bytes of disk a tree takes. What cannot be read is passed over.
pub fn size(path: &Path) -> u64 {
    let mut size = 0;
    let mut linked = HashSet::new();
    let mut add = |found: &Found| {
        let is_folder = found.kind() == FileType::Directory;
        if is_folder || found.stat.st_nlink == 1 || linked.insert(found.stat.st_ino) {
            size += found.stat.st_blocks as u64 * 512;
        }
        let needed = Access::READ_OK | Access::EXEC_OK;
        Ok(is_folder
            && !found.is_too_deep()
            && accessat(found.parent, found.name, needed, AtFlags::empty()).is_ok())
    };
    split(path)
        .and_then(|(parent, name)| walk(&open_root(parent)?, name, "".as_ref(), &mut add))
        .ok();
    size
}

/// The path and the size of the first `most` plain files under the folder `name` in `parent`.
pub fn list(parent: &Path, name: &OsStr, most: usize) -> io::Result<Vec<(String, u64)>> {
    let mut files = Vec::new();
    walk(&open_root(parent)?, name, "".as_ref(), &mut |found| {
        if found.kind() == FileType::RegularFile && files.len() < most {
            files.push((
                found.path.to_string_lossy().into_owned(),
                found.stat.st_size as u64,
            ));
        }
        Ok(files.len() < most)
    })?;
    Ok(files)
}
