//! However an answer is split, it comes out as it does in one piece.
#![no_main]

use berthd::egress::mask::Mask;
use bytes::Bytes;

libfuzzer_sys::fuzz_target!(|input: (Vec<&str>, Vec<&[u8]>)| {
    let (values, pieces) = input;
    let mut mask = Mask::default();
    for value in values.iter().take(3) {
        mask.add_value(value, "X");
    }
    let (mut held, mut passed) = (Vec::new(), Vec::new());
    for piece in &pieces {
        passed.extend(mask.hide(&mut held, Bytes::copy_from_slice(piece), false));
    }
    passed.extend(mask.hide(&mut held, Bytes::new(), true));
    assert_eq!(passed, mask.hide_all(pieces.concat().into()));
});
