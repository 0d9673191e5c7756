//! Unpacks a backup's trees beside what is there: into folders on this host, or into new claims on a cluster.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use berth_engines::{Holds, Kept, Place, User, home};
use berth_host::{
    files::{private_folder, unless_missing},
    hashing::secret,
};
use berth_specs::Name;
use berth_supervisor::files::{
    self, ArchiveReader, Entry, Kind, Owner, Problems, RemoteTree, Sink, TreeWriter,
};
use tokio::runtime::Handle;

use super::restored_folder;
use crate::{
    data::{
        Storage,
        archive::{Manifest, NOTES, Part, read_notes},
        tree::Helper,
    },
    state::Discarded,
};

/// All that has been unpacked.
#[derive(Default)]
pub struct Staged {
    pub conversations: BTreeMap<Name, Vec<(Part, StagedTree)>>,
    /// What the backup lacks, or could not be written here.
    pub lacks: Vec<String>,
    pub notes: Vec<String>,
}

pub enum StagedTree {
    Folder(PathBuf),
    Claim(String),
}

pub fn holds(part: Part) -> Holds {
    match part {
        Part::Home => Holds::Home,
        Part::AdminHome => Holds::AdminHome,
        Part::Workspace | Part::SharedWorkspace => Holds::Workspace,
    }
}

enum Writer {
    Folder(Box<TreeWriter>),
    Claim(Box<Helper>),
}

impl Writer {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        match self {
            Self::Folder(writer) => writer.add(entry, content),
            Self::Claim(helper) => helper.call(|remote| remote.add(entry, content)),
        }
    }

    fn finish(self) -> io::Result<Problems> {
        match self {
            Self::Folder(writer) => writer.finish(),
            Self::Claim(mut helper) => helper.call(RemoteTree::finish_writing),
        }
    }
}

/// One conversation while it is unpacked. Its trees' entries may come in any order.
struct Unpacking<'a> {
    storage: &'a Storage,
    name: Name,
    kept: Arc<Kept>,
    is_format_1: bool,
    /// Sets this restore's claims apart from those that the conversation has.
    tag: String,
    /// A cluster has no shared folders, so a shared workspace goes to this folder in the conversation's own.
    aside: Option<String>,
    trees: Vec<(Part, StagedTree)>,
    writers: BTreeMap<Part, Writer>,
}

impl Unpacking<'_> {
    /// `inner` is the entry's path within its part.
    fn add(
        &mut self,
        part: Part,
        inner: &Path,
        mut entry: Entry,
        content: &mut dyn Read,
    ) -> Result<()> {
        if inner.as_os_str().is_empty() {
            ensure!(matches!(entry.kind, Kind::Folder { .. }), "it is no folder");
            // The engines' archives gave HOME itself any mode.
            if self.is_format_1 && holds(part) != Holds::Workspace {
                entry.mode = 0o700;
            }
        }
        let (tree, top) = if part == Part::SharedWorkspace
            && !self.storage.provisioner.abilities().host_folders
        {
            (
                Part::Workspace,
                PathBuf::from(&*self.aside.get_or_insert_with(restored_folder)),
            )
        } else {
            (part, PathBuf::from("."))
        };
        entry.path = top.join(inner);
        if let Kind::HardLink { first } = &mut entry.kind {
            let inner =
                Part::of(first).filter(|(name, other, _)| (name, *other) == (&self.name, part));
            *first = top.join(inner.context("a hard link leads out of its tree")?.2);
        }
        let mut writer = match self.writers.remove(&tree) {
            Some(writer) => writer,
            None => self.open_writer(tree)?,
        };
        writer.add(&entry, content)?;
        self.writers.insert(tree, writer);
        Ok(())
    }

    fn open_writer(&mut self, part: Part) -> Result<Writer> {
        let engine = self.storage.provisioner.engine()?;
        match engine.new_place(&self.kept, holds(part), Some(&self.tag)) {
            Place::Claim(claim) => self.open_claim(part, claim),
            _ => self.open_folder(part),
        }
    }

    fn open_folder(&mut self, part: Part) -> Result<Writer> {
        let layout = &self.storage.layout;
        let [for_homes, for_workspaces] = layout.staging();
        let staging = if holds(part) == Holds::Workspace {
            self.storage
                .must_see_workspace(&self.storage.folder(&self.kept, Holds::Workspace))?;
            for_workspaces
        } else {
            home::must_see_root(layout)?;
            for_homes
        };
        let folder = staging.join(format!("{}.{}", self.name, part.word()));
        private_folder(&staging)?;
        unless_missing(files::remove(&folder))?;
        let User { uid, gid } = User::current();
        let mut writer = TreeWriter::exact(&folder, 0, Owner::User { uid, gid })?;
        if self.is_format_1 {
            writer.find_holes();
        }
        self.trees.push((part, StagedTree::Folder(folder)));
        Ok(Writer::Folder(Box::new(writer)))
    }

    fn open_claim(&mut self, part: Part, claim: String) -> Result<Writer> {
        let (
            daemon,
            Storage {
                store, provisioner, ..
            },
        ) = (Handle::current(), self.storage);
        daemon.block_on(
            store
                .discarded
                .add(&self.kept.folder, &Discarded::Claim(claim.clone())),
        )?;
        daemon.block_on(
            provisioner
                .engine()?
                .create_volume(&self.kept, holds(part), &claim),
        )?;
        // One Pod has to be able to mount all of them.
        let mut claims = vec![claim.clone()];
        for (_, tree) in &self.trees {
            if let StagedTree::Claim(earlier) = tree {
                claims.push(earlier.clone());
            }
        }
        self.trees.push((part, StagedTree::Claim(claim)));
        let mut helper = Helper::start(provisioner, claims, format!("restore-{}", self.tag));
        helper.call(|remote| remote.begin_writing(self.is_format_1))?;
        Ok(Writer::Claim(Box::new(helper)))
    }

    fn finish(self, staged: &mut Staged) -> Result<()> {
        let name = self.name;
        for (part, writer) in self.writers {
            let problems = writer
                .finish()
                .with_context(|| format!("the {} of {name}", holds(part)))?;
            let note = |problem| format!("{name}: in its {}, {problem}", holds(part));
            staged
                .lacks
                .extend(problems.into_lines().into_iter().map(note));
        }
        if let Some(aside) = self.aside {
            staged.notes.push(format!(
                "the shared workspace of {name} is in {aside} in its own"
            ));
        }
        staged.conversations.insert(name, self.trees);
        Ok(())
    }
}

impl Storage {
    /// Unpacks the conversations that have `targets`, and reads on to the end of the backup's notes.
    pub(super) fn stage(
        &self,
        archive: &mut ArchiveReader<impl Read>,
        manifest: &Manifest,
        targets: &BTreeMap<Name, Arc<Kept>>,
        only: Option<&Name>,
    ) -> Result<Staged> {
        let mut staged = Staged::default();
        let mut current: Option<Unpacking> = None;
        loop {
            let entry = archive.next_entry()?.context("it ends early")?;
            if entry.path == Path::new(NOTES) {
                break;
            }
            let path = entry.path.clone();
            let (name, part, inner) = Part::of(&path).with_context(|| {
                format!(
                    "it holds {}, which belongs to no conversation",
                    path.display()
                )
            })?;
            let Some(kept) = targets.get(&name) else {
                continue;
            };
            if let Some(done) = current.take_if(|current| current.name != name) {
                done.finish(&mut staged)?;
            }
            ensure!(
                !staged.conversations.contains_key(&name),
                "it holds {name} twice"
            );
            let unpacking = current.get_or_insert_with(|| Unpacking {
                storage: self,
                name: name.clone(),
                kept: kept.clone(),
                is_format_1: manifest.format == 1,
                tag: format!("{:.8}", secret()),
                aside: None,
                trees: Vec::new(),
                writers: BTreeMap::new(),
            });
            unpacking
                .add(part, inner, entry, archive)
                .with_context(|| format!("the {} of {name}", holds(part)))?;
        }
        if let Some(done) = current {
            done.finish(&mut staged)?;
        }
        let concerns_it = |note: &String| {
            manifest.format == 1 || only.is_none_or(|only| note.starts_with(&format!("{only}: ")))
        };
        staged
            .lacks
            .extend(read_notes(archive)?.into_iter().filter(concerns_it));
        Ok(staged)
    }
}
