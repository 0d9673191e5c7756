//! `berth serve --specs`.

use std::{os::unix::fs::symlink, process::Command};

use crate::support::*;

fn spec(name: &str, idle: &str) -> String {
    format!(
        "apiVersion: berth/v1\nkind: Conversation\nmetadata: {{name: {name}}}\nspec:\n  platform: slack\n  idleTimeout: {idle}\n"
    )
}

/// The resync is too slow to matter, so every change is found by its file event.
fn start(prepare: impl FnOnce(&Berth)) -> Berth<'static> {
    let mut berth = Berth::new(Engine::shared(Kind::Docker)).with("--specs specs --resync 1h");
    prepare(&berth);
    berth.serve();
    berth
}

fn write(berth: &Berth, file: &str, text: &str) {
    fs::create_dir_all(berth.path(file).parent().unwrap()).unwrap();
    fs::write(berth.path(file), text).unwrap();
}

#[track_caller]
fn becomes(berth: &Berth, expected: &str) {
    let describe = |it: &Value| {
        format!(
            "{}={}",
            text(&it["metadata"]["name"]),
            text(&it["spec"]["idleTimeout"])
        )
    };
    let records = || {
        items(&berth.api().get("conversations")["items"])
            .iter()
            .map(describe)
            .collect::<Vec<_>>()
            .join(" ")
    };
    eventually(&format!("the records are {expected}"), || {
        records() == expected
    });
}

#[track_caller]
fn complains_of(berth: &Berth, cause: &str) {
    eventually(&format!("`get` warns of {cause}"), || {
        berth
            .cli("get conversations")
            .outcome()
            .stderr
            .contains(cause)
    });
    assert_contains!(berth.events(), "SpecsInvalid", cause);
}

#[test]
fn editors_saves_apply_and_their_backups_do_not() {
    let berth = start(|berth| write(berth, "specs/a.yaml", &spec("a", "1m")));
    let uid = berth.api().get("conversations/a")["metadata"]["uid"].take();
    for backup in [
        "a.yaml~",
        ".a.yaml.swp",
        "#a.yaml#",
        "a.yaml.bak",
        "a.yaml.orig",
        ".git/b.yaml",
    ] {
        write(&berth, &format!("specs/{backup}"), &spec("a", "9m"));
    }
    symlink("editor@host.1", berth.path("specs/.#a.yaml")).unwrap();
    write(&berth, "specs/a.yaml.tmp", &spec("a", "2m"));
    fs::rename(berth.path("specs/a.yaml.tmp"), berth.path("specs/a.yaml")).unwrap();
    becomes(&berth, "a=2m");

    write(&berth, "specs/team/deep/b.yml", &spec("b", "3m"));
    becomes(&berth, "a=2m b=3m");
    fs::rename(berth.path("specs/a.yaml"), berth.path("specs/a.yaml~")).unwrap();
    write(&berth, "specs/a.yaml", &spec("a", "4m"));
    fs::remove_dir_all(berth.path("specs/team")).unwrap();
    becomes(&berth, "a=4m");
    assert_eq!(
        berth.api().get("conversations/a")["metadata"]["uid"],
        uid,
        "it was never deleted"
    );
}

#[test]
fn a_broken_empty_or_vanished_file_keeps_the_last_good_records() {
    let mut berth = start(|berth| {
        for name in ["a", "b"] {
            write(berth, &format!("specs/{name}.yaml"), &spec(name, "1m"));
        }
    });
    for (text, cause) in [
        (&spec("a", "2m")[..40], "a.yaml:"),
        ("", "is empty"),
        (
            &spec("a", "2m").replace("idleTimeout", "profile"),
            "unknown profile",
        ),
        ("# only a comment\n", "is empty"),
    ] {
        write(&berth, "specs/a.yaml", text);
        complains_of(&berth, cause);
        becomes(&berth, "a=1m b=1m");
    }
    fs::remove_file(berth.path("specs/a.yaml")).unwrap();
    symlink("nowhere.yaml", berth.path("specs/a.yaml")).unwrap();
    complains_of(&berth, "a.yaml: No such file");

    fs::remove_dir_all(berth.path("specs")).unwrap();
    berth.restart();
    complains_of(&berth, "specs: No such file");
    sleep(1.5);
    becomes(&berth, "a=1m b=1m");

    write(&berth, "specs/a.yaml", &spec("a", "5m"));
    becomes(&berth, "a=5m");
    eventually("the warning is gone", || {
        berth.cli("get conversations").outcome().stderr.is_empty()
    });
}

#[test]
fn an_unreadable_file_keeps_its_records() {
    let mut berth = Berth::new(Engine::shared(Kind::Podman)).with("--specs specs");
    for name in ["a", "b"] {
        write(&berth, &format!("specs/{name}.yaml"), &spec(name, "1m"));
    }
    berth.serve();
    Command::new("chmod")
        .arg("600")
        .arg(berth.path("specs/a.yaml"))
        .ok();
    complains_of(&berth, "Permission denied");
    becomes(&berth, "a=1m b=1m");
}

#[test]
fn a_git_checkout_is_followed() {
    let git = |berth: &Berth, arguments: &str| {
        berth
            .command("git")
            .args([
                "-C",
                "specs",
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.com",
            ])
            .args(arguments.split(' '))
            .ok()
    };
    let berth = start(|berth| {
        write(berth, "specs/a.yaml", &spec("a", "1m"));
        for step in [
            "init -b old",
            "add .",
            "commit -m old",
            "checkout -b new",
            "rm a.yaml",
        ] {
            git(berth, step);
        }
        write(
            berth,
            "specs/team/a.yaml",
            &format!("{}---\n{}", spec("a", "2m"), spec("b", "2m")),
        );
        for step in ["add .", "commit -m new"] {
            git(berth, step);
        }
    });
    for (branch, records) in [("old", "a=1m"), ("new", "a=2m b=2m")] {
        git(&berth, &format!("checkout {branch}"));
        becomes(&berth, records);
    }
}

#[test]
fn swapped_links_are_followed() {
    let link = |berth: &Berth, target: &str, name: &str| {
        symlink(target, berth.path("link")).unwrap();
        fs::rename(berth.path("link"), berth.path(name)).unwrap();
    };
    let berth = start(|berth| {
        write(berth, "first/a.yaml", &spec("a", "1m"));
        link(berth, "first", "specs");
    });
    // As Kubernetes lays out a ConfigMap.
    write(&berth, "second/..1/a.yaml", &spec("a", "2m"));
    link(&berth, "..1", "second/..data");
    link(&berth, "..data/a.yaml", "second/a.yaml");
    link(&berth, "second", "specs");
    becomes(&berth, "a=2m");
    write(&berth, "second/..2/a.yaml", &spec("a", "3m"));
    link(&berth, "..2", "second/..data");
    becomes(&berth, "a=3m");
    write(&berth, "second/..2/a.yaml", &spec("a", "4m"));
    becomes(&berth, "a=4m");
}

#[test]
fn the_folder_and_the_cli_do_not_overwrite_each_other() {
    let berth = start(|berth| write(berth, "specs/a.yaml", &spec("a", "1m")));
    write(&berth, "mine.yaml", &spec("a", "2m"));
    assert_contains!(
        berth.cli("apply -f mine.yaml").fails(1),
        "managed by `folder`",
        "--force"
    );
    assert_contains!(
        berth.cli("delete conversation a").fails(1),
        "managed by `folder`"
    );
    assert_eq!(berth.cli("diff -f specs").outcome().code, 0);
    write(&berth, "specs/gone.yaml", &spec("gone", "1m"));
    becomes(&berth, "a=1m gone=1m");
    assert_contains!(
        berth.cli("diff -f mine.yaml --prune").outcome().stdout,
        "1m -> 2m",
        "conversation/gone"
    );
    fs::remove_file(berth.path("specs/gone.yaml")).unwrap();
    berth.cli("apply -f mine.yaml --force").ok();
    write(&berth, "specs/b.yaml", &spec("b", "1m"));
    becomes(&berth, "a=2m b=1m");
    complains_of(&berth, "managed by `cli`");
}

#[test]
fn an_export_can_be_edited_in_the_folder_but_undoes_no_connectors_change() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--specs specs --resync 1h --listen 127.0.0.1:0");
    write(&berth, "specs/a.yaml", &spec("a", "1m"));
    berth.serve();
    let export = |name: &str| berth.cli(&format!("get conversation {name} -o yaml")).ok();
    let exported = export("a");
    for idle in ["2m", "3m"] {
        write(
            &berth,
            "specs/a.yaml",
            &exported.replace("idleTimeout: 1m", &format!("idleTimeout: {idle}")),
        );
        becomes(&berth, &format!("a={idle}"));
    }

    let connector = berth.connector("bot", json!({"platforms": ["slack"]}));
    connector.post(
        "conversations",
        record(
            "Conversation",
            "b",
            json!({"platform": "slack", "idleTimeout": "1m"}),
        ),
    );
    let stale = export("b");
    connector.ok(
        "PATCH",
        "conversations/b",
        Some(json!({"spec": {"idleTimeout": "2m"}})),
    );
    write(&berth, "specs/b.yaml", &stale);
    complains_of(&berth, "has changed since");
    becomes(&berth, "a=3m b=2m");
    write(&berth, "specs/b.yaml", &export("b"));
    eventually("the folder adopts it", || {
        berth.api().get("conversations/b")["metadata"]["manager"] == "folder"
    });
}
