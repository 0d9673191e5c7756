//! Sizes, CPUs and durations.

use std::{
    fmt::{Debug, Display},
    iter,
    str::FromStr,
    time::Duration,
};

use berth_specs::{Cpus, Memory, Size, Span};

/// The same thousand scattered numbers below `bound` each time.
fn samples(bound: u64) -> impl Iterator<Item = u64> {
    let next = |state: &u64| {
        Some(
            state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1),
        )
    };
    iter::successors(Some(0x5eed), next)
        .map(move |state| (state >> 11) % bound)
        .take(1000)
}

#[track_caller]
fn round_trips<T: FromStr<Err = String> + Display + Debug + PartialEq>(value: T) {
    assert_eq!(value.to_string().parse(), Ok(value));
}

#[test]
fn what_is_printed_reads_back() {
    for bytes in samples(1 << 53) {
        round_trips(Size(bytes >> (bytes % 53)));
    }
    for mebibytes in samples(1 << 20) {
        round_trips(Size(mebibytes << 20));
    }
    for millis in samples(4_095_990) {
        round_trips(Cpus(millis as u32 + 10));
    }
    for millis in samples(300_000_000_000) {
        round_trips(Span(Duration::from_millis(millis)));
    }
}

#[test]
fn every_spelling_of_a_unit_is_a_power_of_1024() {
    for count in samples(4096) {
        for (units, shift) in [
            (["k", "KB", "Ki"], 10),
            (["m", "M", " MiB"], 20),
            (["g", "GB", "Gi"], 30),
        ] {
            for unit in units {
                assert_eq!(format!("{count}{unit}").parse(), Ok(Size(count << shift)));
            }
        }
    }
    assert_eq!("1.5g".parse(), Ok(Size(1536 << 20)));
}

#[test]
fn cpus_are_the_same_in_thousandths() {
    for millis in samples(64_000).map(|millis| millis as u32 + 10) {
        assert_eq!(format!("{millis}m").parse(), Ok(Cpus(millis)));
        assert_eq!(
            format!("{}.{:03}", millis / 1000, millis % 1000).parse(),
            Ok(Cpus(millis))
        );
    }
}

#[test]
fn amounts_that_cannot_be_meant_are_refused() {
    for text in [
        "", "0", "64", "5m", "-1g", "1,5g", "1.2.3g", "2x", "1e9", "99999t", "NaN",
    ] {
        assert!(text.parse::<Memory>().is_err(), "{text}");
    }
    for text in ["", "0", "1m", "-1", "2 cores", "5000", "inf"] {
        assert!(text.parse::<Cpus>().is_err(), "{text}");
    }
    for text in [
        "",
        "30",
        "1.5",
        "-1m",
        "soon",
        "11y",
        "99999999999999999999s",
    ] {
        assert!(text.parse::<Span>().is_err(), "{text}");
    }
}
