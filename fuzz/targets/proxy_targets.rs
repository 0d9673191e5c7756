//! A target that is accepted holds nothing that could change a request line, and reads back as itself.
#![no_main]

use berthd::egress::guard::Target;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(target) = Target::parse(text, Some(80)) {
        assert!(
            target
                .host
                .bytes()
                .all(|it| it.is_ascii_alphanumeric() || b"-_.:".contains(&it)),
            "{target:?}"
        );
        assert_eq!(Target::parse(&target.to_string(), None), Some(target));
    }
});
