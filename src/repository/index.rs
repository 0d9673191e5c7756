//! Reads what snapshots hold, and gives it to a sink.

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result};
use berth_supervisor::files::{Kind, Sink};
use bytes::{Buf, Bytes};
use ring::digest::{SHA256, digest};
pub use rustic_core::repofile::Node;
use rustic_core::{
    DataId, Id, IndexedFullStatus,
    repofile::{BlobType, NodeType},
};

use super::{CHUNK, Change, Snapshot, Step, failed, nodes};

/// A chunk of nothing but zeros, which is given as a hole.
static HOLE: LazyLock<DataId> = LazyLock::new(|| {
    Id::new(
        digest(&SHA256, &vec![0; CHUNK])
            .as_ref()
            .try_into()
            .unwrap_or_default(),
    )
    .into()
});

pub struct Index(pub(super) rustic_core::Repository<IndexedFullStatus>);

/// The first name of each file with several that a sink has been given, by inode and content.
type Linked = HashMap<(u64, Option<Vec<DataId>>), PathBuf>;

impl Index {
    pub fn root(snapshot: &Snapshot) -> Node {
        Node {
            node_type: NodeType::Dir,
            subtree: Some(snapshot.file.tree),
            ..Node::default()
        }
    }

    /// In name order. None, unless it is a folder.
    pub fn children(&self, folder: &Node) -> Result<Vec<Node>> {
        folder.subtree.map_or(Ok(Vec::new()), |id| {
            Ok(self.0.get_tree(&id).map_err(failed)?.nodes)
        })
    }

    pub fn child(&self, folder: &Node, name: &str) -> Result<Option<Node>> {
        Ok(self
            .children(folder)?
            .into_iter()
            .find(|node| node.name == name))
    }

    pub fn has(&self, snapshot: &Snapshot, path: &Path) -> Result<bool> {
        let mut node = Self::root(snapshot);
        for name in path {
            let Some(child) = self
                .children(&node)?
                .into_iter()
                .find(|child| child.name() == name)
            else {
                return Ok(false);
            };
            node = child;
        }
        Ok(true)
    }

    /// The content of a file at a snapshot's top.
    pub fn read(&self, snapshot: &Snapshot, name: &str) -> Result<Vec<u8>> {
        let node = self
            .child(&Self::root(snapshot), name)?
            .with_context(|| format!("it has no {name}"))?;
        let mut content = Vec::new();
        self.content(&node).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Of the files at and under the node, less their holes.
    pub fn size(&self, node: &Node) -> Result<u64> {
        let holes = node
            .content
            .iter()
            .flatten()
            .filter(|id| **id == *HOLE)
            .count()
            * CHUNK;
        let inner = self
            .children(node)?
            .iter()
            .map(|child| self.size(child))
            .sum::<Result<u64>>()?;
        Ok(inner + node.meta.size.saturating_sub(holes as u64))
    }

    /// Gives `sink` the node and all that lies under it.
    pub fn replay(&self, node: &Node, path: &Path, sink: &mut dyn Sink) -> Result<()> {
        self.replay_tree(node, path, sink, &mut Linked::new())
    }

    fn replay_tree(
        &self,
        node: &Node,
        path: &Path,
        sink: &mut dyn Sink,
        linked: &mut Linked,
    ) -> Result<()> {
        self.give(node, path, None, sink, linked)?;
        for child in self.children(node)? {
            self.replay_tree(&child, &path.join(child.name()), sink, linked)?;
        }
        Ok(())
    }

    /// Fails unless all the content that the steps need can be read.
    pub fn verify(&self, steps: &[Step]) -> Result<()> {
        for step in steps.iter().filter(|step| step.change != Change::Removed) {
            io::copy(&mut self.content(&step.node), &mut io::sink())?;
        }
        Ok(())
    }

    /// Gives `sink` the entries that carry the steps out.
    pub fn apply(&self, steps: &[Step], sink: &mut dyn Sink) -> Result<()> {
        let mut linked = Linked::new();
        for step in steps.iter().filter(|step| step.change != Change::Removed) {
            self.give(
                &step.node,
                &Path::new(".").join(&step.path),
                step.only.clone(),
                sink,
                &mut linked,
            )?;
        }
        Ok(())
    }

    fn give(
        &self,
        node: &Node,
        path: &Path,
        only: Option<Vec<OsString>>,
        sink: &mut dyn Sink,
        linked: &mut Linked,
    ) -> Result<()> {
        let kind = match &node.node_type {
            NodeType::Dir => Kind::Folder { only },
            NodeType::Symlink { .. } => Kind::Symlink {
                target: node.node_type.to_link().into(),
            },
            NodeType::Fifo => Kind::Fifo,
            NodeType::File if node.meta.links > 1 => {
                match linked
                    .entry((node.meta.inode, node.content.clone()))
                    .or_insert_with(|| path.to_owned())
                {
                    first if first != path => Kind::HardLink {
                        first: first.clone(),
                    },
                    _ => self.file(node)?,
                }
            }
            NodeType::File => self.file(node)?,
            _ => Kind::Unsupported,
        };
        Ok(sink.add(&nodes::to_entry(node, path, kind), &mut self.content(node))?)
    }

    fn file(&self, node: &Node) -> Result<Kind> {
        let (mut size, mut extents) = (0, Vec::<Range<u64>>::new());
        for id in node.content.iter().flatten() {
            let end = size + u64::from(self.0.get_index_entry(id).map_err(failed)?.data_length());
            match extents.last_mut() {
                _ if *id == *HOLE => {}
                Some(last) if last.end == size => last.end = end,
                _ => extents.push(size..end),
            }
            size = end;
        }
        Ok(Kind::File { size, extents })
    }

    /// Less its holes.
    fn content<'a>(&'a self, node: &'a Node) -> Chunks<'a> {
        Chunks {
            index: self,
            rest: node.content.as_deref().unwrap_or_default(),
            current: Bytes::new(),
        }
    }
}

struct Chunks<'a> {
    index: &'a Index,
    rest: &'a [DataId],
    current: Bytes,
}

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty()
            && let Some(id) = self.rest.split_off_first()
        {
            if *id != *HOLE {
                let chunk = self.index.0.cat_blob(BlobType::Data, &id.to_hex());
                self.current = chunk.map_err(|error| io::Error::other(failed(error)))?;
            }
        }
        (&mut self.current).reader().read(buffer)
    }
}
