//! What a copy is made of.

use std::fs::File;
use std::{
    ffi::OsString,
    fmt::Display,
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
};

use rustix::fs::Timespec;
use serde::{Deserialize, Serialize};

use super::stamps::{Answer, Offer};

/// Only extended attributes with this prefix are copied. The others are the host's own business.
pub(super) const USER_ATTRIBUTE: &[u8] = b"user.";
/// The most bytes of extended attributes that one entry may have.
pub(super) const MAX_ATTRIBUTES: usize = 1 << 20;
/// How many stretches of data a file is described by. Any further holes are read as zeros.
pub(super) const MAX_EXTENTS: usize = 1 << 20;

/// A file, a folder or a link, less its content.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Timespec,
    /// Extended attributes, by name.
    pub attributes: Vec<(OsString, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// `only` names all that the folder holds, if the copy has an earlier state of it with more.
    Folder {
        only: Option<Vec<OsString>>,
    },
    /// `extents` are the stretches that hold data, in order. The rest is holes.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Symlink {
        target: PathBuf,
    },
    /// Another name for the earlier entry at `first`.
    HardLink {
        first: PathBuf,
    },
    Fifo,
    /// Something in an archive that no run could have made, such as a device.
    Unsupported,
}

impl Entry {
    /// How many bytes of content come with it: those of its extents.
    pub fn content_size(&self) -> u64 {
        match &self.kind {
            Kind::File { extents, .. } => {
                extents.iter().map(|extent| extent.end - extent.start).sum()
            }
            _ => 0,
        }
    }
}

/// Where a copy goes.
pub trait Sink {
    /// `content` has exactly the entry's [`content_size`](Entry::content_size).
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()>;

    /// The same for a file on this host, whose blocks the sink may be able to share.
    fn add_file(
        &mut self,
        entry: &Entry,
        content: &mut dyn Read,
        _original: &File,
    ) -> io::Result<()> {
        self.add(entry, content)
    }

    /// Whether each entry is to be offered before it is added. Every name of a file then comes as a file.
    fn takes_offers(&self) -> bool {
        false
    }

    fn offer(&mut self, _path: &Path, _offer: Offer) -> io::Result<Answer> {
        Ok(Answer::New)
    }
}

/// Gives exactly the promised number of bytes, with zeros from where its source fails or ends. One bad file
/// then cannot put an archive out of step.
pub(super) struct Padded<R> {
    source: R,
    left: u64,
    pub failure: Option<io::Error>,
}

impl<R> Padded<R> {
    pub fn new(source: R, size: u64) -> Self {
        Self {
            source,
            left: size,
            failure: None,
        }
    }
}

impl<R: Read> Read for Padded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.left.min(buffer.len() as u64) as usize;
        if count > 0 && self.failure.is_none() {
            match self.source.read(&mut buffer[..count]) {
                Ok(0) => self.failure = Some(io::Error::other("it shrank while it was read")),
                Ok(read) => count = read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return Err(error),
                Err(error) => self.failure = Some(error),
            }
        }
        if self.failure.is_some() {
            buffer[..count].fill(0);
        }
        self.left -= count as u64;
        Ok(count)
    }
}

/// What a copy lacks, a line for each thing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Problems {
    named: Vec<String>,
    /// How many more there are than are named.
    more: usize,
}

impl Problems {
    pub const MAX_NAMED: usize = 1000;

    /// `what` goes on from the path, as in "is left out: Permission denied".
    pub fn add(&mut self, path: &Path, what: impl Display) {
        if self.named.len() < Self::MAX_NAMED {
            self.named
                .push(format!("{:.1000} {what}", path.to_string_lossy()));
        } else {
            self.more += 1;
        }
    }

    pub fn into_lines(mut self) -> Vec<String> {
        if self.more > 0 {
            self.named
                .push(format!("{} more entries are not whole", self.more));
        }
        self.named
    }

    /// For a copy that has to be whole.
    pub fn into_result(self) -> io::Result<()> {
        if self.named.is_empty() {
            Ok(())
        } else {
            Err(io::Error::other(self.into_lines().join("; ")))
        }
    }
}
