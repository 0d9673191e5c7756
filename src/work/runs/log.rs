//! A detached run's output on disk.
//!
//! A log is a folder of segments, each named by the offset of its first byte. A segment is a row of
//! chunks, each behind its length as a big-endian `u32`. The oldest segment goes when a new one is needed.

use std::{
    fs::{self, File},
    io::{self, IoSlice, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_host::{
    blocking,
    files::{private_folder, storage_failed},
};
use berth_supervisor::protocol::Chunk;

use super::{Expired, Live, Output, Piece, RunError};

const SEGMENT_SIZE: u64 = 4 << 20;
/// At least the last 64 MiB are kept.
const SEGMENTS: usize = 17;
const PREFIX: u64 = 4;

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

struct Segment {
    file: File,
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
            file,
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

struct Writer {
    folder: PathBuf,
    segment: Segment,
}

impl Writer {
    /// Opens the log at its end, less any chunk that a crash cut short.
    fn open(folder: PathBuf) -> io::Result<Self> {
        private_folder(&folder)?;
        let mut segment = Segment::open(&folder, segments(&folder).pop().unwrap_or(0), true)?;
        segment.skip_to(u64::MAX)?;
        segment.file.set_len(segment.position)?;
        Ok(Self { folder, segment })
    }

    fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.segment.position >= SEGMENT_SIZE {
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

/// Copies a run's output to its log. While the disk refuses it, the run waits and nothing is lost.
pub async fn keep(folder: PathBuf, live: Arc<Live>) {
    let open = || {
        let folder = folder.clone();
        blocking(|| Writer::open(folder))
    };
    let mut writer = loop {
        match open().await {
            Ok(writer) => break writer,
            Err(error) if has_ended_since(&error, &live).await => return,
            Err(_) => {}
        }
    };
    let mut output = Output::from_supervisor(live.clone(), writer.segment.offset);
    loop {
        let piece = match output.next().await {
            Ok(Piece::Data(chunk)) => chunk,
            Ok(Piece::End(_)) => return,
            Err(error) => {
                tracing::warn!(run = %live.run().metadata.name, "its log was damaged, and ends here: {error}");
                return output.discard().await;
            }
        };
        loop {
            let chunk = piece.clone();
            let result;
            (result, writer) = blocking(move || (writer.append(&chunk), writer)).await;
            match result {
                Ok(()) => break,
                Err(error) if has_ended_since(&error, &live).await => return,
                Err(_) => {}
            }
        }
        live.logged.send_replace(writer.segment.offset);
    }
}

/// Waits a little after a failed write, and says whether the run has ended meanwhile.
async fn has_ended_since(error: &io::Error, live: &Live) -> bool {
    tracing::warn!(run = %live.run().metadata.name, "cannot write its log: {error}");
    tokio::time::timeout(Duration::from_secs(5), live.ended())
        .await
        .is_ok()
}

pub struct Reader {
    folder: PathBuf,
    segment: Option<Segment>,
}

impl Reader {
    /// A reader that stands at `offset`, or at the oldest byte that is kept.
    pub fn open(folder: PathBuf, offset: Option<u64>) -> Result<(Self, u64), RunError> {
        let offset = offset.unwrap_or_else(|| segments(&folder).first().copied().unwrap_or(0));
        let mut reader = Self {
            folder,
            segment: None,
        };
        reader.seek(offset)?;
        Ok((reader, offset))
    }

    fn seek(&mut self, offset: u64) -> Result<(), RunError> {
        let starts = segments(&self.folder);
        let (oldest, newest) = extent(&self.folder, &starts)?;
        if !(oldest..=newest).contains(&offset) {
            return Err(Expired {
                offset,
                oldest,
                newest,
            }
            .into());
        }
        self.segment = starts
            .iter()
            .rfind(|start| **start <= offset)
            .map(|start| Segment::open_at(&self.folder, *start, offset))
            .transpose()
            .map_err(storage_failed)?;
        Ok(())
    }

    /// The chunk that starts at `offset`, if it has been written.
    pub fn next(&mut self, offset: u64) -> Result<Option<Chunk>, RunError> {
        if self
            .segment
            .as_ref()
            .is_none_or(|segment| segment.position >= SEGMENT_SIZE)
        {
            self.seek(offset)?;
        }
        let Some(segment) = &mut self.segment else {
            return Ok(None);
        };
        let Some(length) = segment.peek(segment.file.metadata().map_err(storage_failed)?.len())
        else {
            return Ok(None);
        };
        let mut tagged = vec![0; length as usize];
        segment
            .file
            .read_exact_at(&mut tagged, segment.position + PREFIX)
            .map_err(storage_failed)?;
        tagged.drain(1..1 + (offset - segment.offset) as usize);
        segment.step(length);
        Ok(Chunk::from_tagged(tagged.into()))
    }
}
