//! The format of a backup: one tar archive, which the CLI compresses with zstd.
//!
//! ```text
//! manifest.json                       the format's version, and the database's content
//! conversations/NAME/home/            for each conversation, those of these that it has
//! conversations/NAME/admin-home/
//! conversations/NAME/workspace/        the one that Berth made
//! conversations/NAME/shared-workspace/ the one that its spec names
//! notes.json                          what the operator should know, such as who was busy
//! sha256                              of every byte of the archive before this file's content
//! ```

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use berth_specs::*;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tar::{Builder, Entry, EntryType, Header};

pub const FORMAT: u32 = 1;
pub const MANIFEST: &str = "manifest.json";
pub const NOTES: &str = "notes.json";
pub const CHECKSUM: &str = "sha256";
/// How the one note ends that is not about something that is left out.
pub const WAS_BUSY: &str = "was busy, so its files may be from different moments";
/// The most that a manifest may take, and hold.
pub const MAX_MANIFEST: usize = 256 << 20;
pub const MAX_RECORDS: usize = 200_000;
pub const BUFFER: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub created: Timestamp,
    /// The conversations whose storage follows, deleted ones too.
    pub conversations: BTreeMap<Name, Identity>,
    #[serde(deserialize_with = "at_most::<MAX_RECORDS, _, _>")]
    pub records: Vec<Box<RawValue>>,
    pub threads: Vec<Thread>,
    pub audit: Vec<Audited>,
}

pub fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

impl Manifest {
    /// Reads an archive's first entry.
    pub fn read(entry: Option<io::Result<Entry<impl Read>>>) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let is_manifest = |entry: &Entry<_>| {
            entry.path().is_ok_and(|path| path == Path::new(MANIFEST)) && entry.size() <= MAX_MANIFEST as u64
        };
        let mut json = Vec::new();
        entry
            .transpose()?
            .filter(is_manifest)
            .ok_or_else(|| damaged("it is not a backup of Berth"))?
            .read_to_end(&mut json)?;
        match serde_json::from_slice::<Versioned>(&json)?.format {
            FORMAT => Ok(serde_json::from_slice(&json)?),
            other => Err(damaged(format!(
                "a newer version of Berth wrote it (format {other}; this one knows {FORMAT})"
            ))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Home,
    AdminHome,
    Workspace,
    SharedWorkspace,
}

impl Part {
    const ALL: [(Self, &str); 4] = [
        (Self::Home, "home"),
        (Self::AdminHome, "admin-home"),
        (Self::Workspace, "workspace"),
        (Self::SharedWorkspace, "shared-workspace"),
    ];

    pub fn path(self, conversation: &Name) -> PathBuf {
        Path::new("conversations").join(&**conversation).join(Self::ALL[self as usize].1)
    }

    /// The part that an entry belongs to, and its path within that. `None` if it could lead elsewhere.
    pub fn of(path: &Path) -> Option<(Name, Self, PathBuf)> {
        let mut steps = path.strip_prefix("conversations").ok()?.iter();
        let (name, part) = (steps.next()?.to_str()?.parse().ok()?, steps.next()?);
        let inner: PathBuf = steps.collect();
        let part = Self::ALL.iter().find(|(_, name)| part == *name)?.0;
        inner
            .components()
            .all(|step| matches!(step, std::path::Component::Normal(_)))
            .then_some((name, part, inner))
    }
}

pub fn file_header(name: &str, size: usize) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_path(name)?;
    header.set_size(size as u64);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(Timestamp::now().since(Timestamp::EPOCH).as_secs());
    header.set_cksum();
    Ok(header)
}

/// Copies an entry to another archive under another name. `relink` renames the target of a hard link.
/// Devices are left out, and nothing stays setuid or setgid but folders.
pub fn copy_entry(
    entry: &mut Entry<impl Read>,
    to: &mut Builder<impl Write>,
    path: &Path,
    owner: (u32, u32),
    relink: impl FnOnce(&Path) -> Option<PathBuf>,
) -> io::Result<()> {
    let (kind, mut header) = (entry.header().entry_type(), Header::new_gnu());
    header.set_entry_type(kind);
    header.set_mode(entry.header().mode()? & if kind.is_dir() { 0o3777 } else { 0o777 });
    header.set_mtime(entry.header().mtime()?);
    header.set_uid(owner.0.into());
    header.set_gid(owner.1.into());
    header.set_size(0);
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match kind {
        EntryType::Symlink => {
            berth_image::files::append_symlink(to, &mut header, path, target.as_os_str().as_bytes())
        }
        EntryType::Link => to.append_link(
            &mut header,
            path,
            relink(&target).ok_or_else(|| damaged("a hard link leads out of its tree"))?,
        ),
        EntryType::Directory | EntryType::Fifo => to.append_data(&mut header, path, io::empty()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            header.set_entry_type(EntryType::Regular);
            header.set_size(entry.size());
            let mut content =
                io::BufReader::with_capacity(BUFFER.min(entry.size() as usize), entry.take(u64::MAX));
            to.append_data(&mut header, path, &mut content)?;
            if u64::MAX - content.get_ref().limit() == header.size()? {
                Ok(())
            } else {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
        }
        _ => Ok(()),
    }
}
