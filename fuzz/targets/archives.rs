//! Any bytes are refused as a tar archive, or give entries that can be written and read again as they are.
#![no_main]

use std::io::Read;

use berth_supervisor::files::{ArchiveReader, ArchiveWriter, Entry, Kind, Sink};

fn read(bytes: &[u8]) -> Vec<(Entry, Vec<u8>)> {
    let (mut archive, mut entries) = (ArchiveReader::new(bytes), Vec::new());
    while let Ok(Some(entry)) = archive.next_entry() {
        let mut content = Vec::new();
        if archive
            .by_ref()
            .take(entry.content_size())
            .read_to_end(&mut content)
            .is_err()
        {
            break;
        }
        // No file has such a name, and a header cannot tell it from another.
        let has_odd_name = |path: &std::path::Path| {
            let bytes = path.as_os_str().as_encoded_bytes();
            bytes.contains(&0) || bytes.ends_with(b"/")
        };
        let has_odd_target = matches!(&entry.kind, Kind::Symlink { target: path } | Kind::HardLink { first: path } if has_odd_name(path));
        if !has_odd_name(&entry.path) && !has_odd_target {
            entries.push((entry, content));
        }
    }
    entries
}

/// A mutation would hardly ever get past a header's checksum by itself.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes
        .as_chunks_mut::<512>()
        .0
        .iter_mut()
        .filter(|block| block[257..262] == *b"ustar")
    {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    bytes
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let entries = read(&with_checksums(bytes));
    let mut archive = ArchiveWriter::new(Vec::new());
    for (entry, content) in &entries {
        archive.add(entry, &mut &content[..]).unwrap();
    }
    let again = read(&archive.finish().unwrap());
    let gist = |(entry, content): &(Entry, Vec<u8>)| {
        (
            entry.path.clone(),
            entry.mode,
            entry.modified,
            entry.attributes.clone(),
            content.clone(),
        )
    };
    assert_eq!(
        again.iter().map(gist).collect::<Vec<_>>(),
        entries.iter().map(gist).collect::<Vec<_>>()
    );
});
