//! Whatever is read as a quantity is printed as text that reads as the same quantity.
#![no_main]

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use berth_specs::{Cpus, Memory, Pids, Size, Span};

fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
    if let Ok(read) = text.parse::<T>() {
        assert_eq!(read.to_string().parse::<T>().unwrap(), read, "{text:?}");
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Size>(text);
    round_trip::<Memory>(text);
    round_trip::<Cpus>(text);
    round_trip::<Pids>(text);
    round_trip::<Span>(text);
});
