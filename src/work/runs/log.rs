//! A detached run's output on disk.
//!
//! A log is a folder of segments, each named by the offset of its first byte. A segment is a row of
//! chunks, each behind its length as a big-endian `u32`. The oldest segment goes when a new one is needed.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, IoSlice, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_host::{
    blocking,
    files::{private_folder, storage_failed},
};
use berth_supervisor::protocol::Chunk;

use super::error::{Expired, RunError};

const SEGMENT_SIZE: u64 = 4 << 20;
/// At least the last 64 MiB are kept.
const SEGMENTS: usize = 17;
/// The most that one log holds.
pub const LARGEST: u64 = SEGMENT_SIZE * SEGMENTS as u64;
const PREFIX: u64 = 4;
/// How much a reader takes from the disk at once.
const BATCH: u64 = 1 << 20;

/// The offset at which each segment starts, in order.
fn segments(folder: &Path) -> Vec<u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut starts: Vec<u64> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    starts.sort_unstable();
    starts
}

/// The offsets at which a log with these segments starts and ends.
fn extent(folder: &Path, starts: &[u64]) -> Result<(u64, u64), RunError> {
    let (Some(first), Some(last)) = (starts.first(), starts.last()) else {
        return Ok((0, 0));
    };
    let end = Segment::open_at(folder, *last, u64::MAX)
        .map_err(storage_failed)?
        .offset;
    Ok((*first, end))
}

/// Where the last `bytes` of a log start, or the oldest byte that is kept if it has fewer.
pub fn start_of_tail(folder: &Path, bytes: u64) -> Result<u64, RunError> {
    let (oldest, newest) = extent(folder, &segments(folder))?;
    Ok(newest.saturating_sub(bytes).max(oldest))
}

#[derive(Clone)]
struct Segment {
    file: Arc<File>,
    /// Where the next chunk lies in the file, and the offset of its first byte.
    position: u64,
    offset: u64,
}

impl Segment {
    fn open(folder: &Path, start: u64, write: bool) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .append(write)
            .create(write)
            .open(folder.join(start.to_string()))?;
        Ok(Self {
            file: Arc::new(file),
            position: 0,
            offset: start,
        })
    }

    /// Opens a segment for reading, at the chunk that holds `offset`.
    fn open_at(folder: &Path, start: u64, offset: u64) -> io::Result<Self> {
        let mut segment = Self::open(folder, start, false)?;
        segment.skip_to(offset)?;
        Ok(segment)
    }

    /// The length of the next chunk, if all of it has been written.
    fn peek(&self, size: u64) -> Option<u64> {
        let mut prefix = [0; PREFIX as usize];
        self.file.read_exact_at(&mut prefix, self.position).ok()?;
        Some(u32::from_be_bytes(prefix).into())
            .filter(|length| *length > 0 && self.position + PREFIX + length <= size)
    }

    fn is_full(&self) -> bool {
        self.position >= SEGMENT_SIZE
    }

    fn step(&mut self, length: u64) {
        self.position += PREFIX + length;
        self.offset += length - 1;
    }

    /// Moves past every whole chunk that ends at or before `offset`.
    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        while let Some(length) = self
            .peek(size)
            .filter(|length| self.offset + length - 1 <= offset)
        {
            self.step(length);
        }
        Ok(())
    }
}

pub struct Writer {
    folder: PathBuf,
    segment: Segment,
}

impl Writer {
    /// Opens the log at its end, less any chunk that a crash cut short.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        private_folder(&folder)?;
        let mut segment = Segment::open(&folder, segments(&folder).pop().unwrap_or(0), true)?;
        segment.skip_to(u64::MAX)?;
        segment.file.set_len(segment.position)?;
        Ok(Self { folder, segment })
    }

    /// The offset at which the log ends.
    pub fn end(&self) -> u64 {
        self.segment.offset
    }

    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.segment.is_full() {
            self.segment = Segment::open(&self.folder, self.segment.offset, true)?;
            let starts = segments(&self.folder);
            for start in &starts[..starts.len().saturating_sub(SEGMENTS)] {
                fs::remove_file(self.folder.join(start.to_string()))?;
            }
        }
        let tagged = chunk.clone().into_tagged();
        let prefix = (tagged.len() as u32).to_be_bytes();
        match self
            .segment
            .file
            .write_vectored(&[IoSlice::new(&prefix), IoSlice::new(&tagged)])
        {
            Ok(written) if written == prefix.len() + tagged.len() => {
                self.segment.step(tagged.len() as u64)
            }
            short => {
                self.segment.file.set_len(self.segment.position)?;
                return Err(short
                    .err()
                    .unwrap_or_else(|| io::ErrorKind::StorageFull.into()));
            }
        }
        Ok(())
    }
}

/// Reads a log from one offset on, many chunks at a time and off the async thread.
pub struct Reader {
    cursor: Cursor,
    read: VecDeque<Chunk>,
}

impl Reader {
    /// A reader that stands at `offset`, or at the oldest byte that is kept.
    pub async fn open(folder: PathBuf, offset: Option<u64>) -> Result<Self, RunError> {
        let cursor = blocking(move || {
            let oldest = || segments(&folder).first().copied().unwrap_or(0);
            let offset = offset.unwrap_or_else(oldest);
            Cursor::at(folder.into(), offset)
        });
        Ok(Self {
            cursor: cursor.await?,
            read: VecDeque::new(),
        })
    }

    /// Where the next chunk starts.
    pub fn offset(&self) -> u64 {
        self.cursor.offset - self.read.iter().map(Chunk::size).sum::<u64>()
    }

    /// The next chunk, if it has been written. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Chunk>, RunError> {
        if self.read.is_empty() {
            let cursor = self.cursor.clone();
            (self.cursor, self.read) = blocking(move || cursor.read_on()).await?;
        }
        Ok(self.read.pop_front())
    }
}

#[derive(Clone)]
struct Cursor {
    folder: Arc<Path>,
    /// It stands at the chunk that holds `offset`. `None` while the log is empty.
    segment: Option<Segment>,
    offset: u64,
}

impl Cursor {
    fn at(folder: Arc<Path>, offset: u64) -> Result<Self, RunError> {
        let starts = segments(&folder);
        let (oldest, newest) = extent(&folder, &starts)?;
        if !(oldest..=newest).contains(&offset) {
            return Err(Expired {
                offset,
                oldest,
                newest,
            }
            .into());
        }
        let segment = match starts.iter().rfind(|start| **start <= offset) {
            Some(start) => Some(Segment::open_at(&folder, *start, offset).map_err(storage_failed)?),
            None => None,
        };
        Ok(Self {
            folder,
            segment,
            offset,
        })
    }

    /// Reads up to [`BATCH`] bytes of whole chunks, and moves past them.
    fn read_on(mut self) -> Result<(Self, VecDeque<Chunk>), RunError> {
        if self.segment.as_ref().is_none_or(Segment::is_full) {
            self = Self::at(self.folder, self.offset)?;
        }
        let mut chunks = VecDeque::new();
        let Some(segment) = &mut self.segment else {
            return Ok((self, chunks));
        };
        let size = segment.file.metadata().map_err(storage_failed)?.len();
        let end = segment.position + BATCH;
        while segment.position < end
            && let Some(length) = segment.peek(size)
        {
            let mut tagged = vec![0; length as usize];
            segment
                .file
                .read_exact_at(&mut tagged, segment.position + PREFIX)
                .map_err(storage_failed)?;
            // The first byte names the channel. After it may come some that lie before the offset.
            tagged.drain(1..1 + (self.offset - segment.offset) as usize);
            segment.step(length);
            self.offset = segment.offset;
            chunks.extend(Chunk::from_tagged(tagged.into()));
        }
        Ok((self, chunks))
    }
}
