//! Writes entries as a tar archive that GNU tar reads.
//!
//! Headers are GNU's, for long names of any bytes and for holes. A pax record before a header holds the
//! nanoseconds and the extended attributes. A folder that has lost entries is a dumpdir, as `tar -G` has.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::UNIX_EPOCH,
};

use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{
    BUFFER,
    entry::{Entry, Kind, Sink},
};

pub(super) const BLOCK: usize = 512;
pub(super) const DUMPDIR: u8 = b'D';
pub(super) const ATTRIBUTE_RECORD: &[u8] = b"SCHILY.xattr.";
/// How many bytes of a name or a link's target fit in a header.
const NAME_FIELD: usize = 100;

pub struct ArchiveWriter<W> {
    to: W,
    buffer: Vec<u8>,
}

impl<W: Write> ArchiveWriter<W> {
    pub fn new(to: W) -> Self {
        Self {
            to,
            buffer: Vec::new(),
        }
    }

    pub fn get_mut(&mut self) -> &mut W {
        &mut self.to
    }

    /// Leaves the archive open, for another writer to go on with.
    pub fn into_inner(self) -> W {
        self.to
    }

    /// Closes the archive. Without this, a reader takes it for cut short.
    pub fn finish(mut self) -> io::Result<W> {
        self.to.write_all(&[0; 2 * BLOCK])?;
        self.to.flush()?;
        Ok(self.to)
    }

    /// Adds a small file of the caller's own making, of which `write` writes exactly `size` bytes.
    pub fn add_own_file(
        &mut self,
        name: &str,
        size: usize,
        write: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut header = new_header(EntryType::Regular, size as u64);
        header.set_path(name)?;
        header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        self.write_header(&mut header)?;
        write(&mut self.to)?;
        self.pad(size as u64)
    }

    fn write_header(&mut self, header: &mut Header) -> io::Result<()> {
        header.set_cksum();
        self.to.write_all(header.as_bytes())
    }

    fn pad(&mut self, size: u64) -> io::Result<()> {
        self.to
            .write_all(&[0; BLOCK][..(size.next_multiple_of(BLOCK as u64) - size) as usize])
    }

    fn write_with_data(&mut self, header: &mut Header, data: &[u8]) -> io::Result<()> {
        header.set_size(data.len() as u64);
        self.write_header(header)?;
        self.to.write_all(data)?;
        self.pad(data.len() as u64)
    }

    /// Writes an entry that says more about the next one.
    fn write_extension(&mut self, kind: EntryType, data: &[u8]) -> io::Result<()> {
        let mut header = new_header(kind, 0);
        let name = b"././@Extension";
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        self.write_with_data(&mut header, data)
    }

    /// Fills a header's name field, and if the name is too long for that, writes all of it first.
    fn set_name(
        &mut self,
        field: &mut [u8; NAME_FIELD],
        name: &Path,
        long: EntryType,
    ) -> io::Result<()> {
        let name = name.as_os_str().as_bytes();
        let fits = name.len().min(NAME_FIELD);
        field[..fits].copy_from_slice(&name[..fits]);
        if name.len() > NAME_FIELD {
            self.write_extension(long, &[name, b"\0"].concat())?;
        }
        Ok(())
    }

    fn write_sparse_header(
        &mut self,
        header: &mut Header,
        size: u64,
        extents: &[Range<u64>],
    ) -> io::Result<()> {
        header.set_entry_type(EntryType::GNUSparse);
        // The map has to reach the end of the file.
        let end = extents
            .last()
            .is_none_or(|last| last.end < size)
            .then_some(size..size);
        let mut map = extents.iter().cloned().chain(end).peekable();
        let fill = |slots: &mut [GnuSparseHeader], map: &mut dyn Iterator<Item = Range<u64>>| {
            for (slot, extent) in slots.iter_mut().zip(map) {
                slot.set_offset(extent.start);
                slot.set_length(extent.end - extent.start);
            }
        };
        if let Some(gnu) = header.as_gnu_mut() {
            gnu.set_real_size(size);
            fill(&mut gnu.sparse, &mut map);
            gnu.set_is_extended(map.peek().is_some());
        }
        self.write_header(header)?;
        while map.peek().is_some() {
            let mut more = GnuExtSparseHeader::new();
            fill(&mut more.sparse, &mut map);
            more.set_is_extended(map.peek().is_some());
            self.to.write_all(more.as_bytes())?;
        }
        Ok(())
    }

    fn write_content(&mut self, content: &mut dyn Read, size: u64) -> io::Result<()> {
        let mut left = size;
        while left > 0 {
            let count = left.min(BUFFER as u64) as usize;
            self.buffer.resize(count.max(self.buffer.len()), 0);
            content.read_exact(&mut self.buffer[..count])?;
            self.to.write_all(&self.buffer[..count])?;
            left -= count as u64;
        }
        self.pad(size)
    }
}

impl<W: Write> Sink for ArchiveWriter<W> {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        let kind = match &entry.kind {
            Kind::Folder { only: None } => EntryType::Directory,
            Kind::Folder { only: Some(_) } => EntryType::new(DUMPDIR),
            Kind::File { .. } => EntryType::Regular,
            Kind::Symlink { .. } => EntryType::Symlink,
            Kind::HardLink { .. } => EntryType::Link,
            Kind::Fifo => EntryType::Fifo,
            Kind::Unsupported => EntryType::Char,
        };
        let content_size = entry.content_size();
        let mut header = new_header(kind, content_size);
        header.set_mode(entry.mode);
        header.set_uid(entry.uid.into());
        header.set_gid(entry.gid.into());
        header.set_mtime(entry.modified.tv_sec.try_into().unwrap_or(0));

        let records = pax_records(entry);
        if !records.is_empty() {
            self.write_extension(EntryType::XHeader, &records)?;
        }
        if let Kind::Symlink { target } | Kind::HardLink { first: target } = &entry.kind {
            self.set_name(
                &mut header.as_old_mut().linkname,
                target,
                EntryType::GNULongLink,
            )?;
        }
        self.set_name(
            &mut header.as_old_mut().name,
            &entry.path,
            EntryType::GNULongName,
        )?;
        match &entry.kind {
            Kind::Folder { only: Some(names) } => {
                return self.write_with_data(&mut header, &dumpdir(names));
            }
            Kind::File { size, extents } if content_size < *size => {
                self.write_sparse_header(&mut header, *size, extents)?
            }
            _ => self.write_header(&mut header)?,
        }
        self.write_content(content, content_size)
    }
}

fn new_header(kind: EntryType, size: u64) -> Header {
    // Some readers take a pax record only behind a ustar header.
    let mut header = if kind == EntryType::XHeader {
        Header::new_ustar()
    } else {
        Header::new_gnu()
    };
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn dumpdir(names: &[OsString]) -> Vec<u8> {
    let mut data = Vec::new();
    for name in names {
        data.push(b'N');
        data.extend_from_slice(name.as_bytes());
        data.push(0);
    }
    data.push(0);
    data
}

fn pax_records(entry: &Entry) -> Vec<u8> {
    let mut records = Vec::new();
    let Timespec {
        tv_sec: seconds,
        tv_nsec: nanoseconds,
    } = entry.modified;
    if seconds < 0 || nanoseconds != 0 {
        let total = i128::from(seconds) * 1_000_000_000 + i128::from(nanoseconds);
        let sign = if total < 0 { "-" } else { "" };
        let time = format!(
            "{sign}{}.{:09}",
            total.abs() / 1_000_000_000,
            total.abs() % 1_000_000_000
        );
        add_record(&mut records, b"mtime", time.as_bytes());
    }
    for (name, value) in &entry.attributes {
        let mut key = ATTRIBUTE_RECORD.to_vec();
        for byte in name.as_bytes() {
            match byte {
                b'%' => key.extend_from_slice(b"%25"),
                b'=' => key.extend_from_slice(b"%3D"),
                _ => key.push(*byte),
            }
        }
        add_record(&mut records, &key, value);
    }
    records
}

/// A record is `LENGTH KEY=VALUE\n`, and the length counts its own digits.
fn add_record(records: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let digits = |number: usize| number.ilog10() as usize + 1;
    let rest = key.len() + value.len() + 3;
    let length = rest + digits(rest + digits(rest));
    for part in [length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"] {
        records.extend_from_slice(part);
    }
}
