//! What changes between two sets, and where access widens.

use berth_specs::Diff;

use crate::*;

fn diff(before: &str, after: &str) -> Diff {
    Diff::between(&catalog(before), &catalog(after))
}

/// Checks that each change widens access in the one way given, and that undoing it widens nothing.
#[track_caller]
fn widen(set: impl Fn(&str) -> String, cases: &[(&str, &str, &str)]) {
    let ways = |before, after| -> Vec<String> {
        diff(&set(before), &set(after))
            .changes
            .into_iter()
            .flat_map(|change| change.widens)
            .collect()
    };
    for &(narrow, wide, way) in cases {
        assert_eq!(ways(narrow, wide), [way]);
        assert_eq!(ways(wide, narrow), [""; 0], "undoing: {way}");
    }
}

#[test]
fn another_spelling_is_no_change() {
    let before = conversation("a", "limits: {memory: 1g, cpus: 0.5}, idleTimeout: 90m");
    let after = conversation(
        "a",
        "idleTimeout: 1h 30m, limits: {cpus: 500m, memory: 1024Mi}",
    );
    assert_eq!(diff(&before, &after).to_string(), "");
}

#[test]
fn fields_are_shown_with_their_old_and_new_values() {
    let before = conversation("gone", "") + &conversation("kept", "idleTimeout: 1m, env: {A: a}");
    let after = conversation("kept", "idleTimeout: 2m, env: {B: b}") + &conversation("new", "");
    let shown = "\
- conversation/gone
  note: its HOME and workspace are kept
~ conversation/kept
    env.A a -> (unset)
    env.B (unset) -> b
    idleTimeout 1m -> 2m
+ conversation/new
    platform slack

changes 3 records
";
    assert_eq!(diff(&before, &after).to_string(), shown);
}

#[test]
fn a_profile_outdates_only_the_containers_that_inherit_the_change() {
    let users = conversation("a", "profile: p")
        + &conversation("b", "profile: p")
        + &conversation("own", "profile: p, limits: {memory: 4g}")
        + &conversation("other", "");
    let with = |profile| record("Profile", "p", profile) + &users;
    let outdated = |after| diff(&with("limits: {memory: 1g}"), &with(after)).outdated;
    assert_eq!(
        outdated("limits: {memory: 2g}"),
        [("limits".to_owned(), 2)].into()
    );
    assert_eq!(
        outdated("limits: {memory: 1g}, env: {A: a}, idleTimeout: 1h"),
        [].into()
    );
}

#[test]
fn every_layer_can_widen_access() {
    let read_only = "mounts: [{source: /srv/a, target: /a, readOnly: true}]";
    let cases = [
        ("", read_only, "mounts /srv/a read-only"),
        (
            read_only,
            "mounts: [{source: /srv/a, target: /a}]",
            "mounts /srv/a read-write",
        ),
        (
            read_only,
            "mounts: [{source: /srv, target: /a, readOnly: true}]",
            "mounts /srv read-only",
        ),
        (
            "network: {mode: None}",
            "",
            "opens the network from None to Proxy",
        ),
        (
            "",
            "network: {mode: Bridge}",
            "opens the network from Proxy to Bridge",
        ),
        (
            "network: {allow: []}",
            "network: {allow: [a.test]}",
            "allows a.test",
        ),
        ("network: {allow: [a.test]}", "", "allows every public host"),
        (
            "",
            "network: {allowPrivate: ['10.0.0.1:80']}",
            "allows the private address 10.0.0.1:80",
        ),
        ("limits: {memory: 1g}", "", "lifts limits.memory"),
        (
            "limits: {cpus: 1}",
            "limits: {cpus: unlimited}",
            "lifts limits.cpus",
        ),
        ("", "limits: {pids: unlimited}", "lifts limits.pids"),
    ];
    let shared = runtime("sharedFolders: [/srv]");
    widen(|spec| conversation("a", spec) + &shared, &cases);
    widen(|spec| record("Profile", "p", spec) + &shared, &cases);
    widen(
        |spec| runtime(&format!("sharedFolders: [/srv], defaults: {{{spec}}}")),
        &cases,
    );
}

#[test]
fn a_conversation_can_widen_its_own_access() {
    let others =
        runtime("sharedFolders: [/srv]") + &record("Profile", "open", "network: {mode: Bridge}");
    let cases = [
        ("", "admin: true", "makes it an Admin conversation"),
        ("", "workspace: /srv/a", "uses the workspace /srv/a"),
        (
            "",
            "profile: open",
            "opens the network from Proxy to Bridge",
        ),
    ];
    widen(|spec| conversation("a", spec) + &others, &cases);
}

#[test]
fn the_runtime_can_widen_access() {
    let cases = [
        (
            "sharedFolders: [/srv/a]",
            "sharedFolders: [/srv]",
            "shares /srv",
        ),
        ("", "admins: ['slack:U1']", "adds the admin slack:U1"),
        (
            "",
            "adminHostHome: true",
            "gives Admin conversations the host home",
        ),
    ];
    widen(runtime, &cases);
}

#[test]
fn a_connector_can_widen_access() {
    let cases = [
        (
            "platforms: [a]",
            "platforms: [a, b]",
            "gives it the platform b",
        ),
        (
            "platforms: [a]",
            "platforms: [a], profiles: [p]",
            "gives it the profile p",
        ),
        (
            "platforms: [a]",
            "platforms: [a], speaksForAdmins: true",
            "lets it speak for admins",
        ),
    ];
    widen(
        |spec| record("Connector", "c", spec) + &record("Profile", "p", ""),
        &cases,
    );
}
