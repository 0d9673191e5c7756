//! What the in-process tests and the black-box tests share: records as JSON, and a way to wait.

use std::{
    thread,
    time::{Duration, Instant},
};

pub use serde_json::{Value, json};

/// How long a test waits for something that is bound to happen. It is generous, since it only ends a failure.
pub const DEADLINE: Duration = Duration::from_secs(90);

#[macro_export]
macro_rules! assert_contains {
    ($text:expr, $($part:expr),+) => {{
        let text = $text.to_string();
        $(assert!(text.contains(&*$part), "{:?} is not in:\n{text}", $part);)+
    }};
}

/// Waits for something that is bound to happen.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

pub fn record(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// `base` with the fields of `more`.
pub fn merged(mut base: Value, more: Value) -> Value {
    json_patch::merge(&mut base, &more);
    base
}

pub fn text(value: &Value) -> String {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is not text"))
        .to_owned()
}

pub fn items(value: &Value) -> Vec<Value> {
    value
        .as_array()
        .unwrap_or_else(|| panic!("{value} is not a list"))
        .clone()
}
