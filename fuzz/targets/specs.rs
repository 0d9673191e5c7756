//! Any file gives records or problems that can be shown, and a record reads back from its JSON.
#![no_main]

use berth_specs::{Record, load::Loaded};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut loaded = Loaded::default();
    loaded.add_bytes("file.yaml", bytes, Some("/specs".as_ref()));
    let catalog = loaded.validate();
    for problem in &loaded.problems {
        drop(problem.to_string());
    }
    for record in catalog.iter() {
        assert_eq!(
            Record::from_value(serde_json::to_value(record).unwrap(), None).unwrap(),
            **record
        );
    }
});
