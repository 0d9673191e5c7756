//! A normalized path stays as it is, and has no segment that leads up.
#![no_main]

use berthd::egress::rules::normalize;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(path) = normalize(text) {
        assert!(
            !path.contains("//") && !path.contains("/../") && !path.ends_with("/.."),
            "{path}"
        );
        assert_eq!(normalize(&path), Some(path));
    }
});
