//! A manifest that is read can be written and read again, and no path of an archive leads out of its part.
#![no_main]

use std::{ffi::OsStr, io::Write, os::unix::ffi::OsStrExt, path::Path};

use berth_supervisor::files::{ArchiveReader, ArchiveWriter};
use berthd::data::archive::{MANIFEST, Manifest, Part};

fn read(json: &[u8]) -> Option<Vec<u8>> {
    let mut tar = ArchiveWriter::new(Vec::new());
    tar.add_own_file(MANIFEST, json.len(), |to| to.write_all(json))
        .unwrap();
    let manifest = Manifest::read(&mut ArchiveReader::new(&tar.into_inner()[..])).ok()?;
    for record in manifest
        .records
        .iter()
        .filter_map(|raw| serde_json::from_str(raw.get()).ok())
    {
        berth_specs::Record::from_value(record, None).ok();
    }
    Some(serde_json::to_vec(&manifest).unwrap())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(written) = read(bytes) {
        assert_eq!(read(&written), Some(written));
    }
    if let Some((_, _, inner)) = Part::of(Path::new(OsStr::from_bytes(bytes))) {
        assert!(inner.is_relative() && inner.iter().all(|step| step != ".."));
    }
});
