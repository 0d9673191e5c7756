//! Reads, writes, measures and removes trees that someone else may be changing, and never follows a link in them.
//!
//! Every step starts from an open folder and names one entry, so no swap can lead it out of the tree.
//!
//! A copy is a stream of [`Entry`] values from a source to a [`Sink`]:
//!
//! ```text
//! TreeReader    (a folder)  ─┐            ┌─▶ TreeWriter    (a folder)
//! ArchiveReader (tar)       ─┼─▶ Entry ───┼─▶ ArchiveWriter (tar)
//! RemoteTree    (a helper)  ─┘            └─▶ TreeDigest    (to verify a copy)
//! ```

mod archive_reader;
mod archive_writer;
mod beneath;
mod changes;
mod content;
mod digest;
mod entry;
mod measure;
mod reader;
mod remote;
mod remove;
mod stamps;
#[cfg(test)]
mod tests;
mod walk;
mod writer;

pub use self::{
    archive_reader::ArchiveReader,
    archive_writer::ArchiveWriter,
    beneath::{file_beneath, file_in, folder_beneath, make_beneath, open_root, split},
    digest::TreeDigest,
    entry::{Entry, Kind, Problems, Sink},
    measure::{Extent, ListedFile, extent, list, size},
    reader::{Pass, TreeReader},
    remote::{RemoteTree, serve},
    remove::{remove, replace},
    stamps::{Answer, FINE_TICK, Offer},
    walk::{Found, walk},
    writer::{Owner, TreeWriter},
};

/// How many bytes are moved at a time.
pub const BUFFER: usize = 256 << 10;
