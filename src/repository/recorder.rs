//! The sink that turns entries into a snapshot. They have to come in name order, each folder before what it holds.

use std::{
    io::{self, Cursor, Read},
    ops::Range,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use anyhow::{Result, anyhow, ensure};
use berth_supervisor::files::{Answer, BUFFER, Entry, Kind, Offer, Problems, Sink};
use parking_lot::Mutex;
use rustic_core::{
    BackupOptions, ReadSource, ReadSourceEntry, RusticResult,
    repofile::{Metadata, Node, NodeType, SnapshotFile},
};

use super::{Index, Snapshot, failed, nodes};

/// restic's format has no holes, so their zeros have to be hashed. This bounds the time that one tree can take.
const MOST_HOLES: u64 = 64 << 30;

type Content = Box<dyn Read + Send>;
type Item = ReadSourceEntry<Content>;

/// rustic pulls from this on a thread of its own.
struct Source(Mutex<Option<mpsc::Receiver<Item>>>);

impl ReadSource for Source {
    type Open = Content;
    type Iter = Box<dyn Iterator<Item = RusticResult<Item>> + Send>;

    fn size(&self) -> RusticResult<Option<u64>> {
        Ok(None)
    }

    fn entries(&self) -> Self::Iter {
        Box::new(self.0.lock().take().into_iter().flatten().map(Ok))
    }
}

pub struct Recorder<'a> {
    index: &'a Index,
    to: mpsc::SyncSender<Item>,
    /// The earlier snapshot's folders on the way to the current entry, each with what it held.
    earlier: Vec<(PathBuf, Vec<Node>)>,
    earlier_lacks: &'a [String],
    offered: Offer,
    /// How many nodes have been sent that rustic counts as files.
    sent: u64,
    holes: u64,
    left_out: Vec<String>,
    /// Whether any later change to what is recorded will show in its stamp.
    pub trusts_stamps: bool,
}

pub(super) fn record(
    index: &Index,
    earlier: Option<&Snapshot>,
    fill: impl FnOnce(&mut Recorder) -> Result<Vec<String>>,
) -> Result<(SnapshotFile, Vec<String>)> {
    let mut options = BackupOptions::default().no_scan(true);
    options.parent_opts.force = earlier.is_none();
    options
        .parent_opts
        .parents
        .extend(earlier.map(|it| it.file.id.to_hex().to_string()));
    let (to, items) = mpsc::sync_channel(64);
    let mut recorder = Recorder {
        index,
        to,
        earlier: vec![(
            PathBuf::new(),
            earlier.map_or(Ok(Vec::new()), |it| index.children(&Index::root(it)))?,
        )],
        earlier_lacks: earlier.map_or(&[], |it| &it.details.lacks),
        offered: Offer::default(),
        sent: 0,
        holes: 0,
        left_out: Vec::new(),
        trusts_stamps: true,
    };
    thread::scope(|scope| {
        let source = Source(Mutex::new(Some(items)));
        let archive = move || {
            index
                .0
                .archive(&options, &source, SnapshotFile::default(), &["/".into()])
        };
        let archiving = thread::Builder::new().spawn_scoped(scope, archive)?;
        let lacks = fill(&mut recorder);
        let (sent, left_out) = recorder.finish();
        let file = archiving
            .join()
            .map_err(|_| anyhow!("the archiver has failed"))?
            .map_err(failed)?;
        let lacks = [lacks?, left_out].concat();
        // rustic passes over a file that it cannot store, with no error.
        let stored = file
            .summary
            .as_ref()
            .map_or(0, |it| it.total_files_processed);
        ensure!(
            stored == sent,
            "the repository is damaged: it took {stored} of {sent} files"
        );
        Ok((file, lacks))
    })
}

impl Recorder<'_> {
    fn finish(self) -> (u64, Vec<String>) {
        (self.sent, self.left_out)
    }

    /// What it has left out so far. Whatever is not taken here is added to the draft's lacks.
    pub fn take_left_out(&mut self) -> Vec<String> {
        std::mem::take(&mut self.left_out)
    }

    /// Begins a folder of Berth's own making.
    pub fn add_own_folder(&mut self, path: &Path) -> io::Result<()> {
        self.holes = 0;
        self.add_folder(path, own_node(path, NodeType::Dir, 1 << 31 | 0o700, 0))
    }

    pub fn add_own_file(&mut self, path: &Path, content: Vec<u8>) -> io::Result<()> {
        let mut node = own_node(path, NodeType::File, 0o600, content.len() as u64);
        node.meta.mtime = Some(rustic_core::jiff::Timestamp::now());
        self.send_leaf(path, node, Some(Box::new(Cursor::new(content))))
    }

    /// Takes what the earlier snapshot has at `path`, if anything.
    pub fn keep(&mut self, path: &Path) -> io::Result<()> {
        let Some(node) = self.earlier_node(path) else {
            return Ok(());
        };
        // Under the path of the folder that it is in, rustic takes a folder's node as it is, with its subtree.
        let path = if node.is_dir() {
            path.parent().unwrap_or(path)
        } else {
            path
        };
        self.send_leaf(path, node, None)
    }

    fn earlier_node(&mut self, path: &Path) -> Option<Node> {
        let (parent, name) = path.parent().zip(path.file_name())?;
        while self
            .earlier
            .pop_if(|(folder, _)| !parent.starts_with(folder))
            .is_some()
        {}
        let (_, nodes) = self.earlier.last().filter(|(folder, _)| folder == parent)?;
        Some(
            nodes[nodes
                .binary_search_by(|node| (*node.name()).cmp(name))
                .ok()?]
            .clone(),
        )
    }

    /// Whether the earlier snapshot may lack something at or under `path`.
    fn was_lacking(&self, path: &Path) -> bool {
        let lacks = self.earlier_lacks;
        lacks.len() >= Problems::MAX_NAMED
            || lacks
                .iter()
                .any(|lack| lack.contains(&format!("{:.500}", path.to_string_lossy())))
    }

    fn add_folder(&mut self, path: &Path, node: Node) -> io::Result<()> {
        if let Some(earlier) = self.earlier_node(path).filter(Node::is_dir) {
            self.earlier.push((
                path.to_owned(),
                self.index.children(&earlier).map_err(io::Error::other)?,
            ));
        }
        self.send(path, node, None)
    }

    fn send_leaf(&mut self, path: &Path, node: Node, open: Option<Content>) -> io::Result<()> {
        self.sent += 1;
        self.send(path, node, open)
    }

    fn send(&self, path: &Path, node: Node, open: Option<Content>) -> io::Result<()> {
        self.to
            .send(Item {
                path: path.to_owned(),
                node,
                open,
            })
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn add_content(
        &mut self,
        entry: &Entry,
        node: Node,
        extents: &[Range<u64>],
        content: &mut dyn Read,
    ) -> io::Result<()> {
        let (size, path) = (node.meta.size, &entry.path);
        let holes = size - entry.content_size();
        if self.holes.saturating_add(holes) > MOST_HOLES {
            self.left_out.push(format!(
                "{} is left out: sparse files may have {} GiB of holes in all",
                path.display(),
                MOST_HOLES >> 30
            ));
            return Ok(());
        }
        self.holes += holes;
        if size <= BUFFER as u64 {
            let mut whole = Vec::with_capacity(size as usize);
            fill_holes(extents, size, content, &mut whole)?;
            return self.send_leaf(path, node, Some(Box::new(Cursor::new(whole))));
        }
        let (reader, writer) = io::pipe()?;
        rustix::pipe::fcntl_setpipe_size(&writer, 4 * BUFFER).ok();
        self.send_leaf(
            path,
            node,
            Some(Box::new(io::BufReader::with_capacity(BUFFER, reader))),
        )?;
        // rustic starts on a node only once it has the next one. It drops this one, which has no content.
        self.send(path, Node::default(), None)?;
        let mut writer = io::BufWriter::with_capacity(BUFFER, writer);
        fill_holes(extents, size, content, &mut writer)?;
        io::Write::flush(&mut writer)
    }
}

fn own_node(path: &Path, node_type: NodeType, mode: u32, size: u64) -> Node {
    let meta = Metadata {
        mode: Some(mode),
        size,
        ..Metadata::default()
    };
    Node::new_node(path.file_name().unwrap_or_default(), node_type, meta)
}

fn fill_holes(
    extents: &[Range<u64>],
    size: u64,
    content: &mut dyn Read,
    to: &mut impl io::Write,
) -> io::Result<()> {
    let mut position = 0;
    for Range { start, end } in extents.iter().chain([&(size..size)]) {
        io::copy(&mut io::repeat(0).take(start - position), to)?;
        io::copy(&mut content.take(end - start), to)?;
        position = *end;
    }
    Ok(())
}

impl Sink for Recorder<'_> {
    fn takes_offers(&self) -> bool {
        true
    }

    fn offer(&mut self, path: &Path, offer: Offer) -> io::Result<Answer> {
        self.offered = Offer {
            stamp: offer.stamp.filter(|_| self.trusts_stamps),
            ..offer
        };
        let Some(earlier) = self.earlier_node(path) else {
            return Ok(Answer::New);
        };
        if offer.stamp.is_none()
            || offer.stamp != nodes::stamp_of(&earlier)
            || self.was_lacking(path)
        {
            return Ok(Answer::Changed);
        }
        self.keep(path).map(|()| Answer::Unchanged)
    }

    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        let node =
            nodes::to_node(entry, std::mem::take(&mut self.offered)).map_err(io::Error::other)?;
        match &entry.kind {
            Kind::Folder { .. } => self.add_folder(&entry.path, node),
            Kind::File { extents, .. } => self.add_content(entry, node, extents, content),
            _ => self.send_leaf(&entry.path, node, None),
        }
    }
}
