//! Any JSON patch or merge patch is refused, or gives a value of bounded depth that is safe to read as a record.
#![no_main]

use berth_specs::Record;
use berthd::http::patch;
use serde_json::{Value, json};

fn depth(value: &Value) -> usize {
    let deepest = match value {
        Value::Array(items) => items.iter().map(depth).max(),
        Value::Object(fields) => fields.values().map(depth).max(),
        _ => None,
    };
    deepest.map_or(0, |below| below + 1)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(changes) = serde_json::from_slice(bytes) else {
        return;
    };
    let record = json!({
        "apiVersion": "berth/v1",
        "kind": "Conversation",
        "metadata": {"name": "chat", "labels": {"team": "eng"}},
        "spec": {"platform": "slack", "env": {"A": "1"}, "network": {"allow": ["a.test", "b.test"]}},
    });
    if let Ok(patched) = patch::apply(record, changes) {
        assert!(depth(&patched) <= patch::MAX_DEPTH);
        Record::from_value(patched, None).ok();
    }
});
