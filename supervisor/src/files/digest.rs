//! A hash of all that a copy keeps, so that a copy can be compared with its original.

use std::{
    io::{self, Read},
    ops::Range,
    os::unix::ffi::OsStrExt,
};

use sha2::{Digest, Sha256};

use super::{
    BUFFER,
    entry::{Entry, Kind, Sink},
};

/// Every file system's holes begin and end at a multiple of this.
const SECTOR: usize = 512;

/// Owners are left out, and holes count as the zeros that they read as.
#[derive(Default)]
pub struct TreeDigest {
    hash: Sha256,
    buffer: Vec<u8>,
}

impl TreeDigest {
    pub fn finish(self) -> [u8; 32] {
        self.hash.finalize().into()
    }

    fn add_field(&mut self, field: &[u8]) {
        self.hash.update(field.len().to_be_bytes());
        self.hash.update(field);
    }

    fn add_content(&mut self, extents: &[Range<u64>], content: &mut dyn Read) -> io::Result<()> {
        self.buffer.resize(BUFFER, 0);
        for Range { start, end } in extents {
            for position in (*start..*end).step_by(BUFFER) {
                let data = &mut self.buffer[..(end - position).min(BUFFER as u64) as usize];
                content.read_exact(data)?;
                for (sector, offset) in data.chunks(SECTOR).zip((position..).step_by(SECTOR)) {
                    if sector != &[0; SECTOR][..sector.len()] {
                        self.hash.update(offset.to_be_bytes());
                        self.hash.update(sector);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Sink for TreeDigest {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        self.add_field(entry.path.as_os_str().as_bytes());
        self.add_field(
            format!(
                "{:o} {:?} {:?}",
                entry.mode, entry.modified, entry.attributes
            )
            .as_bytes(),
        );
        match &entry.kind {
            Kind::File { size, extents } => {
                self.add_field(format!("a file of {size} bytes").as_bytes());
                self.add_content(extents, content)?;
            }
            other => self.add_field(format!("{other:?}").as_bytes()),
        }
        Ok(())
    }
}
