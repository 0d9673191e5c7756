//! Between the walker's entries and restic's nodes.

use std::path::Path;

use berth_supervisor::files::{Entry, Kind, Offer};
use rustic_core::{
    jiff::Timestamp,
    repofile::{Metadata, Node, NodeType},
};
use rustix::fs::Timespec;
use serde_json::json;

/// restic stores modes as Go has them. These are setuid, setgid and the sticky bit, in Unix's terms and in Go's.
const SPECIAL_BITS: [(u32, u32); 3] = [(0o4000, 1 << 23), (0o2000, 1 << 22), (0o1000, 1 << 20)];

/// A node keeps its entry's stamp in `device_id`. restic only compares that among the names of one file.
pub fn stamp_of(node: &Node) -> Option<u64> {
    Some(node.meta.device_id).filter(|stamp| *stamp != 0)
}

pub fn to_node(entry: &Entry, offer: Offer) -> anyhow::Result<Node> {
    let (node_type, type_bit, size) = match &entry.kind {
        Kind::Folder { .. } => (NodeType::Dir, 1 << 31, 0),
        Kind::File { size, .. } => (NodeType::File, 0, *size),
        Kind::Symlink { target } => (NodeType::from_link(target), 1 << 27, 0),
        Kind::Fifo => (NodeType::Fifo, 1 << 25, 0),
        Kind::HardLink { .. } | Kind::Unsupported => {
            anyhow::bail!("{} is of no known kind", entry.path.display())
        }
    };
    let special = SPECIAL_BITS
        .iter()
        .filter(|(unix, _)| entry.mode & unix != 0)
        .map(|(_, go)| go);
    let mut meta = Metadata {
        mode: Some(entry.mode & 0o777 | type_bit | special.sum::<u32>()),
        mtime: Timestamp::new(entry.modified.tv_sec, entry.modified.tv_nsec as i32).ok(),
        uid: Some(entry.uid),
        gid: Some(entry.gid),
        device_id: offer.stamp.unwrap_or(0),
        size,
        ..Metadata::default()
    };
    if node_type == NodeType::File {
        // rustic would take a file with the same size and times for unchanged, although its stamp says otherwise.
        meta.ctime = Some(Timestamp::now());
        (meta.inode, meta.links) = (offer.inode, offer.links);
    }
    for (name, value) in &entry.attributes {
        // rustic does not export the type of an attribute.
        meta.extended_attributes.push(serde_json::from_value(
            json!({"name": name.to_string_lossy(), "value": null}),
        )?);
        if let Some(attribute) = meta.extended_attributes.last_mut() {
            attribute.value = Some(value.clone());
        }
    }
    Ok(Node::new_node(
        entry.path.file_name().unwrap_or_default(),
        node_type,
        meta,
    ))
}

pub fn to_entry(node: &Node, path: &Path, kind: Kind) -> Entry {
    let Metadata {
        mode,
        mtime,
        uid,
        gid,
        extended_attributes,
        ..
    } = &node.meta;
    let mode = mode.unwrap_or(0o700);
    let special = SPECIAL_BITS
        .iter()
        .filter(|(_, go)| mode & go != 0)
        .map(|(unix, _)| unix);
    let nanoseconds = mtime.unwrap_or_default().as_nanosecond();
    Entry {
        path: path.to_owned(),
        kind,
        mode: mode & 0o777 | special.sum::<u32>(),
        uid: uid.unwrap_or(0),
        gid: gid.unwrap_or(0),
        modified: Timespec {
            tv_sec: nanoseconds.div_euclid(1_000_000_000) as i64,
            tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as i64,
        },
        attributes: extended_attributes
            .iter()
            .map(|it| (it.name.clone().into(), it.value.clone().unwrap_or_default()))
            .collect(),
    }
}
