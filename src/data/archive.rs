//! The format of a backup: one tar archive, which the CLI compresses with zstd.
//!
//! ```text
//! manifest.json                        the format's version, and the database's content
//! conversations/NAME/home/             for each conversation, those of these that it has
//! conversations/NAME/admin-home/
//! conversations/NAME/workspace/        the one that Berth made
//! conversations/NAME/shared-workspace/ the one that its spec names
//! notes.json                           what the backup lacks, a line each, as `NAME: WHAT`
//! sha256                               of every byte of the archive before this file's content
//! ```
//!
//! A conversation's trees are read in [two passes](berth_supervisor::files::Pass), so a path can come twice, and the
//! later entry holds. Format 1 has one pass, whole seconds, no holes, and notes in free form.

use std::collections::BTreeSet;
use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use berth_engines::Holds;
use berth_specs::{Audited, Identity, Name, Thread, Timestamp, at_most};
use berth_supervisor::files::ArchiveReader;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub const FORMAT: u32 = 2;
pub const MANIFEST: &str = "manifest.json";
pub const NOTES: &str = "notes.json";
pub const CHECKSUM: &str = "sha256";
/// The most that a manifest, or the notes, may take, and the most records in a manifest.
pub const MAX_MANIFEST: usize = 256 << 20;
pub const MAX_RECORDS: usize = 200_000;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub created: Timestamp,
    /// The conversations whose storage follows, deleted ones too.
    pub conversations: BTreeMap<Name, Identity>,
    /// What the folders of renamed conversations are called, so that their workspaces keep their paths.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub folders: BTreeMap<Name, Name>,
    #[serde(deserialize_with = "at_most::<MAX_RECORDS, _, _>")]
    pub records: Vec<Box<RawValue>>,
    /// The Secrets that have stored values, which no archive holds.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub values_left_out: BTreeSet<Name>,
    pub threads: Vec<Thread>,
    pub audit: Vec<Audited>,
}

fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

impl Manifest {
    /// What whoever makes or restores the archive has to know of its Secrets.
    pub fn note_on_secrets(&self) -> Option<String> {
        let names: Vec<&str> = self.values_left_out.iter().map(|name| &**name).collect();
        (!names.is_empty()).then(|| format!("the archive holds no value of the secrets {}; a new install needs `berth secret set` for each", names.join(", ")))
    }

    /// Reads an archive's first entry.
    pub fn read(archive: &mut ArchiveReader<impl Read>) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        if archive
            .next_entry()?
            .is_none_or(|entry| entry.path != Path::new(MANIFEST))
        {
            return Err(damaged("it is not a backup of Berth"));
        }
        let json = archive.read_content(MAX_MANIFEST as u64)?;
        match serde_json::from_slice::<Versioned>(&json)?.format {
            1..=FORMAT => Ok(serde_json::from_slice(&json)?),
            other => Err(damaged(format!(
                "a newer version of Berth wrote it (format {other}; this one knows {FORMAT})"
            ))),
        }
    }
}

/// Reads the content of [`NOTES`].
pub fn read_notes(archive: &mut ArchiveReader<impl Read>) -> io::Result<Vec<String>> {
    Ok(serde_json::from_slice(
        &archive.read_content(MAX_MANIFEST as u64)?,
    )?)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    Home,
    AdminHome,
    Workspace,
    SharedWorkspace,
}

impl Part {
    const ALL: [Self; 4] = [
        Self::Home,
        Self::AdminHome,
        Self::Workspace,
        Self::SharedWorkspace,
    ];

    pub fn holds(self) -> Holds {
        match self {
            Self::Home => Holds::Home,
            Self::AdminHome => Holds::AdminHome,
            Self::Workspace | Self::SharedWorkspace => Holds::Workspace,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Home => "home",
            Self::AdminHome => "admin-home",
            Self::Workspace => "workspace",
            Self::SharedWorkspace => "shared-workspace",
        }
    }

    pub fn path(self, conversation: &Name) -> PathBuf {
        Path::new("conversations")
            .join(&**conversation)
            .join(self.word())
    }

    /// The part that an entry belongs to, and its path within that. `None` if it could lead elsewhere.
    pub fn of(path: &Path) -> Option<(Name, Self, &Path)> {
        let mut steps = path.strip_prefix("conversations").ok()?.iter();
        let name = steps.next()?.to_str()?.parse().ok()?;
        let word = steps.next()?;
        let part = Self::ALL.into_iter().find(|part| word == part.word())?;
        let inner = steps.as_path();
        inner
            .components()
            .all(|step| matches!(step, Component::Normal(_)))
            .then_some((name, part, inner))
    }
}
