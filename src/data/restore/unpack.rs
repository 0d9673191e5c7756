//! Unpacks one conversation's trees beside what is there: into folders on this host, or into new claims on a cluster.

use std::fs::File;
use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use berth_engines::{Holds, Kept, Place, User, home};
use berth_host::{
    files::{private_folder, unless_missing},
    hashing::secret,
};
use berth_specs::Name;
use berth_supervisor::files::{self, Entry, Kind, Owner, Problems, RemoteTree, Sink, TreeWriter};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::restored_folder;
use crate::{
    data::{Storage, archive::Part, tree::Helper},
    state::Discarded,
};

/// Where a tree has been unpacked to.
#[derive(Clone, Serialize, Deserialize)]
pub enum StagedTree {
    Folder(PathBuf),
    Claim(String),
}

/// One conversation, all of whose entries have been written.
pub struct Unpacked {
    pub trees: BTreeMap<Part, StagedTree>,
    /// What could not be written here.
    pub lacks: Vec<String>,
    pub note: Option<String>,
}

enum Writer {
    Folder(Box<TreeWriter>),
    Claim(Box<Helper>),
}

impl Writer {
    fn add(
        &mut self,
        entry: &Entry,
        content: &mut dyn Read,
        original: Option<&File>,
    ) -> io::Result<()> {
        match self {
            Self::Folder(writer) if let Some(original) = original => {
                writer.add_file(entry, content, original)
            }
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

/// Takes the entries of one conversation. Those of its different trees may be mixed.
pub struct Unpacker<'a> {
    storage: &'a Storage,
    /// What the backup calls the conversation.
    name: Name,
    kept: Arc<Kept>,
    is_format_1: bool,
    /// Sets this restore's claims apart from those that the conversation has.
    tag: String,
    /// A cluster has no shared folders, so a shared workspace goes to this folder in the conversation's own.
    shared_subfolder: Option<String>,
    trees: BTreeMap<Part, StagedTree>,
    writers: BTreeMap<Part, Writer>,
}

impl<'a> Unpacker<'a> {
    pub fn new(storage: &'a Storage, name: &Name, kept: &Arc<Kept>, format: u32) -> Self {
        Self {
            storage,
            name: name.clone(),
            kept: kept.clone(),
            is_format_1: format == 1,
            tag: format!("{:.8}", secret()),
            shared_subfolder: None,
            trees: BTreeMap::new(),
            writers: BTreeMap::new(),
        }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    /// `inner` is the entry's path within its part.
    pub fn add(
        &mut self,
        part: Part,
        inner: &Path,
        mut entry: Entry,
        content: &mut dyn Read,
        original: Option<&File>,
    ) -> Result<()> {
        if inner.as_os_str().is_empty() {
            self.accept_top(part, &mut entry)?;
        }
        let (tree, top) = self.destination(part);
        entry.path = top.join(inner);
        if let Kind::HardLink { first } = &mut entry.kind {
            *first = top.join(self.within(part, first)?);
        }
        let mut writer = match self.writers.remove(&tree) {
            Some(writer) => writer,
            None => self.open_writer(tree)?,
        };
        writer.add(&entry, content, original)?;
        self.writers.insert(tree, writer);
        Ok(())
    }

    /// Checks the entry that stands for a tree itself.
    fn accept_top(&self, part: Part, entry: &mut Entry) -> Result<()> {
        ensure!(matches!(entry.kind, Kind::Folder { .. }), "it is no folder");
        // The engines' archives gave HOME itself any mode.
        if self.is_format_1 && part.holds() != Holds::Workspace {
            entry.mode = 0o700;
        }
        Ok(())
    }

    /// The tree that a part's entries go to, and the folder in that tree.
    fn destination(&mut self, part: Part) -> (Part, PathBuf) {
        if part == Part::SharedWorkspace && !self.storage.provisioner.abilities().host_folders {
            let subfolder = self.shared_subfolder.get_or_insert_with(restored_folder);
            return (Part::Workspace, PathBuf::from(&*subfolder));
        }
        (part, PathBuf::from("."))
    }

    /// The path, within `part`, of what a hard link names.
    fn within<'p>(&self, part: Part, target: &'p Path) -> Result<&'p Path> {
        match Part::of(target) {
            Some((name, its_part, inner)) if name == self.name && its_part == part => Ok(inner),
            _ => bail!("a hard link leads out of its tree"),
        }
    }

    fn open_writer(&mut self, part: Part) -> Result<Writer> {
        let engine = self.storage.provisioner.engine()?;
        match engine.new_place(&self.kept, part.holds(), Some(&self.tag)) {
            Place::Claim(claim) => self.open_claim(part, claim),
            _ => self.open_folder(part),
        }
    }

    fn open_folder(&mut self, part: Part) -> Result<Writer> {
        let staging = self.staging_folder(part.holds())?;
        private_folder(&staging)?;
        let folder = staging.join(format!("{}.{}", self.name, part.word()));
        unless_missing(files::remove(&folder))?;
        let User { uid, gid } = User::current();
        let mut writer = TreeWriter::exact(&folder, 0, Owner::User { uid, gid })?;
        if self.is_format_1 {
            writer.find_holes();
        }
        self.trees.insert(part, StagedTree::Folder(folder));
        Ok(Writer::Folder(Box::new(writer)))
    }

    /// It lies on the disk where the tree will be, so that a rename can put the tree in place.
    fn staging_folder(&self, holds: Holds) -> Result<PathBuf> {
        let [for_homes, for_workspaces] = self.storage.layout.staging();
        if holds == Holds::Workspace {
            let workspace = self.storage.folder(&self.kept, Holds::Workspace);
            self.storage.must_see_workspace(&workspace)?;
            Ok(for_workspaces)
        } else {
            home::must_see_root(&self.storage.layout)?;
            Ok(for_homes)
        }
    }

    fn open_claim(&mut self, part: Part, claim: String) -> Result<Writer> {
        Handle::current().block_on(self.create_claim(part.holds(), &claim))?;
        // One Pod has to be able to mount all of them.
        let mut claims = vec![claim.clone()];
        for tree in self.trees.values() {
            if let StagedTree::Claim(earlier) = tree {
                claims.push(earlier.clone());
            }
        }
        self.trees.insert(part, StagedTree::Claim(claim));
        let group = format!("restore-{}", self.tag);
        let mut helper = Helper::start(&self.storage.provisioner, claims, group);
        helper.call(|remote| remote.begin_writing(self.is_format_1))?;
        Ok(Writer::Claim(Box::new(helper)))
    }

    /// The claim counts as discarded until it is put in place, so a failure or a crash does not leak it.
    async fn create_claim(&self, holds: Holds, claim: &str) -> Result<()> {
        let discarded = Discarded::Claim(claim.to_owned());
        self.storage
            .store
            .discarded
            .add(&self.kept.folder, &discarded)
            .await?;
        let engine = self.storage.provisioner.engine()?;
        Ok(engine.create_volume(&self.kept, holds, claim).await?)
    }

    pub fn finish(self) -> Result<Unpacked> {
        let name = self.name;
        let mut lacks = Vec::new();
        for (part, writer) in self.writers {
            let holds = part.holds();
            let problems = writer
                .finish()
                .with_context(|| format!("the {holds} of {name}"))?;
            for problem in problems.into_lines() {
                lacks.push(format!("{name}: in its {holds}, {problem}"));
            }
        }
        let note = self.shared_subfolder.map(|subfolder| {
            format!("the shared workspace of {name} is in {subfolder} in its own")
        });
        Ok(Unpacked {
            trees: self.trees,
            lacks,
            note,
        })
    }
}
