//! Faults that only show beside other records.

use crate::*;

#[test]
fn a_duplicate_gives_both_places() {
    let text = conversation("a", "") + &conversation("a", "id: other");
    assert_eq!(
        refused(
            &text,
            "conversation/a: metadata.name: already declared at all.yaml:2"
        )
        .line,
        9
    );
    catalog(&(conversation("a", "") + &record("Profile", "a", "")));
}

#[test]
fn a_platform_and_id_belong_to_one_conversation() {
    refused(
        &(conversation("a", "") + &conversation("b", "id: a")),
        "conversation/a already has the slack id",
    );
    catalog(&(conversation("a", "") + &record("Conversation", "b", "platform: teams, id: a")));
}

#[test]
fn a_named_profile_must_exist() {
    let profile = record("Profile", "builder", "");
    refused(
        &(conversation("a", "profile: bilder") + &profile),
        "did you mean `builder`?",
    );
    refused(
        &(record(
            "Connector",
            "c",
            "platforms: [slack], profiles: [builder, x]",
        ) + &profile),
        "profiles.1",
    );
}

#[test]
fn host_paths_must_be_shared() {
    let shared = runtime("sharedFolders: [/srv/shared]");
    let mounting = |source: &str| format!("mounts: [{{source: {source}, target: /mnt/a}}]");
    catalog(&(conversation("a", &mounting("/srv/shared/a")) + &shared));
    for outside in [
        "/srv",
        "/srv/shared-too",
        "/srv/shared/../other",
        "~/shared",
    ] {
        refused(
            &(conversation("a", &mounting(outside)) + &shared),
            "sharedFolders",
        );
        refused(
            &(conversation("a", &format!("workspace: {outside}")) + &shared),
            "sharedFolders",
        );
        refused(
            &(record("Profile", "p", &mounting(outside)) + &shared),
            "sharedFolders",
        );
    }
    refused(
        &runtime(&format!("defaults: {{{}}}", mounting("/a"))),
        "sharedFolders",
    );
}

#[test]
fn targets_may_not_clash_in_a_record_or_across_layers() {
    let base =
        runtime("sharedFolders: [/srv], defaults: {mounts: [{source: /srv/a, target: /srv/mnt}]}");
    for spec in [
        "mounts: [{source: /srv/a, target: /x}, {source: /srv/b, target: /x/}]",
        "mounts: [{source: /srv/b, target: /srv/mnt/inner}]",
        "workspace: /srv/mnt/work",
    ] {
        refused(&(conversation("a", spec) + &base), "clashes");
    }
}

#[test]
fn running_conversations_must_fit_the_cap() {
    let two = conversation("a", "state: Running") + &conversation("b", "state: Running");
    catalog(&(runtime("maxRunning: 2") + &two));
    refused(
        &(runtime("maxRunning: 1") + &two),
        "2 conversations are `Running`",
    );
}

#[test]
fn a_reference_is_built_by_one_image() {
    let text = record("Image", "a", "reference: x/y")
        + &record("Image", "b", "reference: localhost/x/y:latest");
    refused(&text, "image/b: spec.reference: image/a already says");
}

#[test]
fn a_faulty_record_is_not_blamed_on_those_that_use_it() {
    refused(
        &(record("Profile", "p", "imge: x") + &conversation("a", "profile: p")),
        "`imge`",
    );
    refused(
        &(runtime("sharedFolder: [/srv]") + &conversation("a", "workspace: /srv/a")),
        "`sharedFolder`",
    );
}

#[test]
fn bridge_and_an_allow_list_may_not_meet_across_layers() {
    let layers = |defaults: &str, profile: &str, own: &str| {
        runtime(&format!("defaults: {{network: {{{defaults}}}}}"))
            + &record("Profile", "p", &format!("network: {{{profile}}}"))
            + &conversation("a", &format!("profile: p, network: {{{own}}}"))
    };
    let (list, bridge) = ("allow: [a.test]", "mode: Bridge");
    refused(
        &layers(list, "", bridge),
        "conversation/a: spec.network.mode",
    );
    refused(&layers("", "allow: []", bridge), "allow: unlimited");
    refused(&layers(list, bridge, ""), "profile/p: spec.network.mode");
    refused(
        &layers("", bridge, list),
        "conversation/a: spec.network.allow",
    );
    refused(&layers(bridge, list, ""), "profile/p: spec.network.allow");
    catalog(&layers(list, "", "mode: Bridge, allow: unlimited"));
    catalog(&layers(list, "allow: unlimited", bridge));
    catalog(&layers(bridge, "", "mode: Proxy, allow: [a.test]"));
}
