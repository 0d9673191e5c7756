//! Reads what an open file holds: its data, less the holes, and its extended attributes.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    ops::Range,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::FileExt},
    },
};

use rustix::{
    fs::{SeekFrom, Stat, fgetxattr, flistxattr, flistxattr_query, seek},
    io::Errno,
};

use super::entry::{MAX_ATTRIBUTES, MAX_EXTENTS, USER_ATTRIBUTE};

/// Its user extended attributes, in name order.
pub(super) fn attributes(file: impl AsFd) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    match flistxattr_query(&file) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(Vec::new()),
        listed => listed?,
    };
    // Linux allows no longer list of names, and no larger value.
    let (mut names, mut value) = (vec![0; 64 << 10], vec![0; 64 << 10]);
    let length = flistxattr(&file, &mut names[..])?;
    let (mut attributes, mut total) = (Vec::new(), 0);
    for name in names[..length]
        .split(|byte| *byte == 0)
        .filter(|name| name.starts_with(USER_ATTRIBUTE))
    {
        let size = fgetxattr(&file, name, &mut value[..])?;
        total += name.len() + size;
        if total > MAX_ATTRIBUTES {
            return Err(io::Error::other(format!(
                "they take more than {} MiB",
                MAX_ATTRIBUTES >> 20
            )));
        }
        attributes.push((OsStr::from_bytes(name).to_owned(), value[..size].to_vec()));
    }
    attributes.sort();
    Ok(attributes)
}

/// The stretches of a file that hold data.
pub(super) fn extents(file: &File, stat: &Stat) -> Vec<Range<u64>> {
    let size = stat.st_size as u64;
    let may_have_holes = (stat.st_blocks as u64) * 512 < size;
    let (mut extents, mut position) = (Vec::new(), 0);
    while may_have_holes && position < size && extents.len() + 1 < MAX_EXTENTS {
        let start = match seek(file, SeekFrom::Data(position)) {
            Ok(start) if start < size => start,
            Ok(_) | Err(Errno::NXIO) => return extents,
            Err(_) => break,
        };
        let Some(end) = seek(file, SeekFrom::Hole(start))
            .ok()
            .filter(|end| *end > start)
        else {
            break;
        };
        position = end.min(size);
        extents.push(start..position);
    }
    if position < size {
        extents.push(position..size);
    }
    extents
}

/// Reads a file's extents, one after another.
pub(super) struct Extents<'a> {
    file: &'a File,
    current: Range<u64>,
    rest: std::vec::IntoIter<Range<u64>>,
}

impl<'a> Extents<'a> {
    pub fn new(file: &'a File, extents: Vec<Range<u64>>) -> Self {
        Self {
            file,
            current: 0..0,
            rest: extents.into_iter(),
        }
    }
}

impl Read for Extents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.rest.next().unwrap_or_default();
        }
        let wanted = (self.current.end - self.current.start).min(buffer.len() as u64) as usize;
        let count = self
            .file
            .read_at(&mut buffer[..wanted], self.current.start)?;
        self.current.start += count as u64;
        Ok(count)
    }
}
