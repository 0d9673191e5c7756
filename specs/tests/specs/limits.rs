//! Files that are too large, too deep or too repetitive.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use berth_specs::load::MAX_FILE;

use crate::*;

#[test]
fn an_oversized_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large.yaml");
    File::create(&path).unwrap().set_len(MAX_FILE + 1).unwrap();
    assert_eq!(
        Loaded::from_paths(&[path]).problems[0].message,
        "larger than 16 MiB; split it"
    );
}

#[test]
fn nesting_stops_at_32_levels() {
    let nested = |levels: usize| {
        chat(&format!(
            "status: {}1{}",
            "[".repeat(levels - 1),
            "]".repeat(levels - 1)
        ))
    };
    catalog(&nested(32));
    let by_alias: String = (1..40)
        .map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1))
        .collect();
    for text in [
        nested(33),
        nested(100_000),
        "- ".repeat(100_000),
        format!("a0: &a0 x\n{by_alias}"),
    ] {
        refused(&text, "more than 32 levels");
    }
}

#[test]
fn aliases_stop_at_4_mib() {
    let doubling: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1))
        .collect();
    refused(&format!("a0: &a0 x\n{doubling}"), "more than 4 MiB");
    refused(
        &format!("a: &a {}\nb: [{}]", "x".repeat(10_000), "*a,".repeat(500)),
        "more than 4 MiB",
    );
    refused("a: &a [*a]", "cannot contain itself");
}

#[test]
fn a_file_stops_at_two_million_parts_or_ten_thousand_faults() {
    let last = |text: String| {
        let mut loaded = Loaded::default();
        loaded.add_bytes("file.yaml", text.as_bytes(), None);
        loaded.problems.pop().unwrap().message
    };
    let repetitive = format!(
        "---\na: &a {}\nb: [{}]\n",
        "x".repeat(10_000),
        "*a,".repeat(300)
    );
    assert!(last(repetitive.repeat(400)).contains("2000000 keys and values"));
    assert!(last("a: 1\n---\n".repeat(20_000)).contains("too many faults"));
}

/// Parsing the list again for each fault would take minutes.
#[test]
fn thousands_of_faults_in_one_document_are_placed_quickly() {
    let item = |n| {
        format!(
            "- {{apiVersion: berth/v1, kind: Conversation, metadata: {{name: c{n}}}, spec: {{platform: a, profile: x}}}}\n"
        )
    };
    let text = format!("items:\n{}", (0..4000).map(item).collect::<String>());
    let start = Instant::now();
    assert!(
        validate(text)
            .1
            .iter()
            .map(|problem| problem.line)
            .eq(2..4002)
    );
    assert!(start.elapsed() < Duration::from_secs(20));
}
