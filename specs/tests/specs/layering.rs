//! Built-in defaults, Runtime defaults, the Profile, the Conversation.

use serde_json::{Value, json};

use crate::*;

fn layered(defaults: &str, profile: &str, own: &str) -> Value {
    let text = runtime(&format!("sharedFolders: [/srv], defaults: {{{defaults}}}"))
        + &record("Profile", "p", profile)
        + &conversation("chat", &format!("profile: p, {own}"));
    json!(settings(&text))
}

#[test]
fn the_last_layer_that_sets_a_field_wins() {
    let timeout = |defaults, profile, own| layered(defaults, profile, own)["idleTimeout"].clone();
    assert_eq!(timeout("", "", ""), "10m");
    assert_eq!(timeout("idleTimeout: 1m", "", ""), "1m");
    assert_eq!(
        timeout("idleTimeout: 1m", "idleTimeout: 2m", "idleTimeout: ''"),
        "2m"
    );
    assert_eq!(
        timeout("idleTimeout: 1m", "idleTimeout: 2m", "idleTimeout: 3m"),
        "3m"
    );
    assert_eq!(
        timeout("idleTimeout: 1m", "idleTimeout: never", ""),
        Value::Null
    );
}

#[test]
fn limits_merge_by_key_and_can_be_lifted() {
    let settings = layered(
        "limits: {memory: 1g, cpus: 1}",
        "limits: {memory: 2g}",
        "limits: {cpus: unlimited}",
    );
    assert_eq!(settings["limits"], json!({"memory": "2g", "pids": 1024}));
}

#[test]
fn a_blank_variable_inherits_and_an_empty_one_does_not() {
    let settings = layered(
        "env: {A: a, B: b, C: c}",
        "env: {A: p}",
        "env: {B: , C: ''}",
    );
    assert_eq!(settings["env"], json!({"A": "p", "B": "b", "C": ""}));
}

#[test]
fn mounts_merge_by_target() {
    let defaults = "mounts: [{source: /srv/1, target: /b, readOnly: true}, {source: /srv/2, target: /a, readOnly: true}]";
    assert_eq!(
        layered(defaults, "", "mounts: [{source: /srv/3, target: /b/}]")["mounts"],
        json!([
            {"source": "/srv/2", "target": "/a", "readOnly": true},
            {"source": "/srv/3", "target": "/b", "readOnly": false},
        ])
    );
}

#[test]
fn other_lists_replace() {
    let allowed = |own| layered("network: {allow: [a.test]}", "", own)["network"]["allow"].clone();
    assert_eq!(allowed("network: {mode: Proxy}"), json!(["a.test"]));
    assert_eq!(allowed("network: {allow: [b.test]}"), json!(["b.test"]));
    assert_eq!(allowed("network: {allow: []}"), json!([]));
    assert_eq!(allowed("network: {allow: unlimited}"), Value::Null);
}

#[test]
fn the_host_home_takes_both_switches() {
    for (host, admin) in [(false, false), (false, true), (true, false), (true, true)] {
        let text = runtime(&format!("adminHostHome: {host}"))
            + &conversation("chat", &format!("admin: {admin}"));
        assert_eq!(settings(&text).host_home, host && admin);
    }
}
