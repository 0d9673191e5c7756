//! Reads the entries of a tar archive, whoever wrote it.
//!
//! The `tar` crate parses the headers. Its own reader is not used, because that holds a long name of any size
//! in memory, turns holes into zeros, and cannot read a pax record that holds a newline.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    ops::Range,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
};

use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{
    archive_writer::{ATTRIBUTE_RECORD, BLOCK, DUMPDIR},
    entry::{Entry, Kind, MAX_ATTRIBUTES, MAX_EXTENTS, Sink, USER_ATTRIBUTE},
};

/// The most bytes of long names and pax records for one entry.
const MAX_EXTENSIONS: u64 = 4 * MAX_ATTRIBUTES as u64;
/// The most bytes of names in one dumpdir.
const MAX_DUMPDIR: u64 = 128 << 20;

/// Entries that only say more about the next one.
const EXTENSION_KINDS: [EntryType; 4] = [
    EntryType::GNULongName,
    EntryType::GNULongLink,
    EntryType::XHeader,
    EntryType::XGlobalHeader,
];

/// Reading from it gives the content of the entry that it last gave.
pub struct ArchiveReader<R> {
    from: R,
    /// What is left of the current entry's content, and the padding after that.
    left: u64,
    padding: u64,
}

/// What the entries before a header say about it.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
    modified: Option<Timespec>,
    attributes: Vec<(OsString, Vec<u8>)>,
    /// Whether the content is in one of pax's sparse forms, which Berth does not read.
    is_pax_sparse: bool,
}

fn damaged(why: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the archive is damaged: {why}"),
    )
}

fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the archive is cut short")
}

impl<R: Read> ArchiveReader<R> {
    pub fn new(from: R) -> Self {
        Self {
            from,
            left: 0,
            padding: 0,
        }
    }

    pub fn get_mut(&mut self) -> &mut R {
        &mut self.from
    }

    /// Gives `sink` every entry that is left.
    pub fn copy_to(&mut self, sink: &mut dyn Sink) -> io::Result<()> {
        while let Some(entry) = self.next_entry()? {
            sink.add(&entry, self)?;
        }
        Ok(())
    }

    /// `None` once the two blocks that close an archive have been read.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let (mut extensions, mut room) = (Extensions::default(), MAX_EXTENSIONS);
        loop {
            let Some(header) = self.next_header()? else {
                return Ok(None);
            };
            let kind = header.entry_type();
            if !EXTENSION_KINDS.contains(&kind) {
                return self.entry(&header, extensions).map(Some);
            }
            self.begin_content(header.entry_size()?)?;
            let data = self.read_content(room)?;
            room -= data.len() as u64;
            extensions.add(kind, data)?;
        }
    }

    /// Passes over what is left of the current entry.
    pub(super) fn finish_entry(&mut self) -> io::Result<()> {
        self.left += std::mem::take(&mut self.padding);
        if self.left > 0 {
            io::copy(self, &mut io::sink())?;
        }
        Ok(())
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        self.finish_entry()?;
        let mut header = Header::new_old();
        self.read_block(header.as_mut_bytes())?;
        if *header.as_bytes() == [0; BLOCK] {
            self.read_block(header.as_mut_bytes())?;
            return if *header.as_bytes() == [0; BLOCK] {
                Ok(None)
            } else {
                Err(damaged("a header is blank"))
            };
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != expected.cksum().ok() {
            return Err(damaged("a header's checksum does not match"));
        }
        Ok(Some(header))
    }

    fn read_block(&mut self, block: &mut [u8; BLOCK]) -> io::Result<()> {
        match self.from.read_exact(block) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(cut_short()),
            read => read,
        }
    }

    fn begin_content(&mut self, size: u64) -> io::Result<()> {
        let padded = size
            .checked_next_multiple_of(BLOCK as u64)
            .ok_or_else(|| damaged("a size is absurd"))?;
        (self.left, self.padding) = (size, padded - size);
        Ok(())
    }

    /// All that is left of the current entry's content, which may be `most` bytes.
    pub fn read_content(&mut self, most: u64) -> io::Result<Vec<u8>> {
        if self.left > most {
            return Err(damaged("an entry is larger than its kind may be"));
        }
        let mut data = Vec::new();
        self.read_to_end(&mut data)?;
        Ok(data)
    }

    fn entry(&mut self, header: &Header, extensions: Extensions) -> io::Result<Entry> {
        let path = extensions
            .path
            .unwrap_or_else(|| header.path_bytes().into_owned());
        let target = extensions
            .target
            .or_else(|| header.link_name_bytes().map(Into::into))
            .unwrap_or_default();
        let target = PathBuf::from(OsString::from_vec(target));
        let size = extensions.size.map_or_else(|| header.entry_size(), Ok)?;
        self.begin_content(size)?;
        let kind = match header.entry_type() {
            _ if extensions.is_pax_sparse => Kind::Unsupported,
            EntryType::Directory => Kind::Folder { only: None },
            // The oldest archives mark a folder this way.
            EntryType::Regular if path.ends_with(b"/") => Kind::Folder { only: None },
            EntryType::Regular | EntryType::Continuous => Kind::File {
                size,
                extents: Vec::from_iter((size > 0).then_some(0..size)),
            },
            EntryType::GNUSparse => self.sparse_file(header)?,
            EntryType::Symlink => Kind::Symlink { target },
            EntryType::Link => Kind::HardLink { first: target },
            EntryType::Fifo => Kind::Fifo,
            other if other.as_byte() == DUMPDIR => Kind::Folder {
                only: Some(self.dumpdir()?),
            },
            _ => Kind::Unsupported,
        };
        let whole_seconds = header
            .mtime()
            .ok()
            .and_then(|time| time.try_into().ok())
            .unwrap_or(0);
        Ok(Entry {
            path: OsString::from_vec(path).into(),
            kind,
            mode: header.mode()? & 0o7777,
            uid: header.uid().unwrap_or(0) as u32,
            gid: header.gid().unwrap_or(0) as u32,
            modified: extensions.modified.unwrap_or(Timespec {
                tv_sec: whole_seconds,
                tv_nsec: 0,
            }),
            attributes: extensions.attributes,
        })
    }

    fn dumpdir(&mut self) -> io::Result<Vec<OsString>> {
        let data = self.read_content(MAX_DUMPDIR)?;
        // Each name follows a letter that says how it has changed.
        let names = data
            .split(|byte| *byte == 0)
            .filter_map(|item| item.get(1..));
        Ok(names
            .map(|name| OsStr::from_bytes(name).to_owned())
            .collect())
    }

    fn sparse_file(&mut self, header: &Header) -> io::Result<Kind> {
        let gnu = header
            .as_gnu()
            .ok_or_else(|| damaged("a sparse file has no map"))?;
        let size = gnu.real_size()?;
        let mut extents = Vec::new();
        add_extents(&mut extents, &gnu.sparse, size)?;
        let mut has_more = gnu.is_extended();
        while has_more {
            let mut more = GnuExtSparseHeader::new();
            self.read_block(more.as_mut_bytes())?;
            add_extents(&mut extents, &more.sparse, size)?;
            has_more = more.is_extended();
        }
        if extents
            .iter()
            .map(|extent| extent.end - extent.start)
            .sum::<u64>()
            != self.left
        {
            return Err(damaged("a sparse file's map does not fit its content"));
        }
        Ok(Kind::File { size, extents })
    }
}

impl<R: Read> Read for ArchiveReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let count = self.from.read(&mut buffer[..wanted])?;
        if count == 0 {
            return Err(cut_short());
        }
        self.left -= count as u64;
        Ok(count)
    }
}

fn add_extents(
    extents: &mut Vec<Range<u64>>,
    slots: &[GnuSparseHeader],
    size: u64,
) -> io::Result<()> {
    for slot in slots.iter().filter(|slot| !slot.is_empty()) {
        let start = slot.offset()?;
        let end = start.saturating_add(slot.length()?);
        let is_in_order = extents.last().is_none_or(|last| last.end <= start);
        if !is_in_order || end > size || extents.len() > MAX_EXTENTS {
            return Err(damaged("a sparse file's map is out of order or too long"));
        }
        if start < end {
            extents.push(start..end);
        }
    }
    Ok(())
}

impl Extensions {
    fn add(&mut self, kind: EntryType, mut data: Vec<u8>) -> io::Result<()> {
        if kind == EntryType::XHeader {
            return self
                .add_pax_records(&data)
                .ok_or_else(|| damaged("a pax record cannot be read"));
        }
        data.pop_if(|last| *last == 0);
        match kind {
            EntryType::GNULongName => self.path = Some(data),
            EntryType::GNULongLink => self.target = Some(data),
            _ => {}
        }
        Ok(())
    }

    /// `None` if they are not well formed.
    fn add_pax_records(&mut self, mut records: &[u8]) -> Option<()> {
        while !records.is_empty() {
            let space = records.iter().position(|byte| *byte == b' ')?;
            let length: usize = str::from_utf8(&records[..space]).ok()?.parse().ok()?;
            let (record, rest) = records.split_at_checked(length)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|byte| *byte == b'=')?;
            self.add_pax_record(&pair[..equals], &pair[equals + 1..])?;
            records = rest;
        }
        Some(())
    }

    fn add_pax_record(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        match key {
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.target = Some(value.to_vec()),
            b"size" => self.size = Some(str::from_utf8(value).ok()?.parse().ok()?),
            b"mtime" => self.modified = Some(parse_time(str::from_utf8(value).ok()?)?),
            _ if key.starts_with(b"GNU.sparse.") => self.is_pax_sparse = true,
            _ => {
                let name = key
                    .strip_prefix(ATTRIBUTE_RECORD)
                    .filter(|name| name.starts_with(USER_ATTRIBUTE));
                if let Some(name) = name {
                    self.attributes.push((unescape(name), value.to_vec()));
                }
            }
        }
        Some(())
    }
}

/// Reads seconds with a decimal fraction, such as `-1.25`.
fn parse_time(text: &str) -> Option<Timespec> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds = i128::from(whole.parse::<i64>().ok()?);
    let nanoseconds = i128::from(format!("{fraction:0<9.9}").parse::<u32>().ok()?);
    let total = seconds * 1_000_000_000
        + if whole.starts_with('-') {
            -nanoseconds
        } else {
            nanoseconds
        };
    Some(Timespec {
        tv_sec: total.div_euclid(1_000_000_000).try_into().ok()?,
        tv_nsec: total.rem_euclid(1_000_000_000) as i64,
    })
}

/// An attribute's name has `=` and `%` escaped.
fn unescape(mut escaped: &[u8]) -> OsString {
    let mut name = Vec::new();
    while let Some(first) = escaped.first() {
        let (byte, length) = match escaped {
            [b'%', b'2', b'5', ..] => (b'%', 3),
            [b'%', b'3', b'D', ..] => (b'=', 3),
            _ => (*first, 1),
        };
        name.push(byte);
        escaped = &escaped[length..];
    }
    OsString::from_vec(name)
}
