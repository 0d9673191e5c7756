//! Backups to a restic repository, judged by restic itself.

use std::process::Command;

use crate::{
    snapshots::{DIGEST, ODD_TREE, damage_largest_pack},
    support::{
        Berth, Engine, Job, Kind, Run, assert_contains, eventually, fs, items, json, record,
    },
};

on_every_engine!(
    restic_and_an_install_on_another_engine_both_restore_a_backup;
    host_only:
    a_wrong_password_or_damage_changes_nothing,
);

fn with_password(engine: &Engine) -> Berth<'_> {
    let mut berth = Berth::new(engine);
    berth.env.push(("RESTIC_PASSWORD", "pass word".into()));
    berth
}

/// As root, since the checkout's tools may be closed to the engine's account.
fn restic(berth: &Berth, repository: &str, arguments: &str) -> Command {
    let mut restic = Command::new("restic");
    restic
        .args(["--no-cache", "--no-lock", "--repo", repository])
        .args(arguments.split(' '));
    restic
        .envs(berth.env.iter().cloned())
        .current_dir(berth.path(""));
    restic
}

fn restic_and_an_install_on_another_engine_both_restore_a_backup(engine: &Engine) {
    let berth = with_password(engine).started();
    berth.apply(&[record(
        "Secret",
        "key",
        json!({"env": "KEY", "hosts": ["api.test"]}),
    )]);
    berth.set_secret("key", "the-stored-value");
    berth.declare("two", json!({"secrets": ["key"]}));
    berth
        .sh("one", &format!("{ODD_TREE}; echo only-in-home >~/note"))
        .ok();
    berth.sh("two", "echo first >note").ok();
    let first = berth.cli("backup --repo repo").ok();
    let size = || {
        berth
            .command("du")
            .args(["-sk", "repo"])
            .ok()
            .split('\t')
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    let first_size = size();

    let writer = berth.detach(
        "two",
        "echo second >note; while :; do echo more >>log; sleep 0.01; done",
    );
    eventually("it writes", || berth.workspace("two").join("log").exists());
    berth.cli("backup --repo repo").ok();
    berth.cli(&format!("kill {writer}")).ok();
    assert!(size() < first_size + 300, "only what has changed is added");
    assert_eq!(berth.files_with("the-stored-value").len(), 0);
    assert!(
        berth
            .files_with("only-in-home")
            .iter()
            .all(|path| !path.starts_with(berth.path("repo")))
    );

    assert_contains!(
        restic(&berth, "repo", "check --read-data").ok(),
        "no errors were found"
    );
    restic(
        &berth,
        "repo",
        "restore latest:/conversations/one/workspace --target by-restic",
    )
    .ok();
    let on_host = |folder| {
        Command::new("sh")
            .args(["-c", DIGEST])
            .current_dir(folder)
            .ok()
    };
    assert_eq!(
        on_host(berth.path("by-restic")),
        on_host(berth.workspace("one"))
    );

    berth
        .cli(&format!(
            "restore --repo repo --snapshot {first} -c two --yes"
        ))
        .ok();
    assert_eq!(berth.sh("two", "cat note; ls").ok(), "first\nnote");

    let mut new = with_password(engine.other());
    new.serve();
    let copy = format!(
        "cp -r {} repo && chmod -R a+rX repo",
        berth.path("repo").display()
    );
    Command::new("sh")
        .args(["-c", &copy])
        .current_dir(new.path(""))
        .ok();
    assert_eq!(
        new.cli("restore --repo repo").ok(),
        "Restored 2 conversations."
    );
    new.runtime(json!({}));
    assert_eq!(new.sh("one", DIGEST).ok(), berth.sh("one", DIGEST).ok());
    assert_eq!(
        new.sh("two", "cat note; echo ${KEY%_*}").ok(),
        "second\nberth_placeholder"
    );
}

fn a_wrong_password_or_damage_changes_nothing(engine: &Engine) {
    let berth = with_password(engine).started();
    berth
        .sh("one", "echo old >a; head -c 2m /dev/urandom >z")
        .ok();
    berth.cli("backup --repo repo").ok();
    berth.sh("one", "echo new >a").ok();
    let listing = || berth.command("ls").args(["-lR", "repo"]).ok();
    let before = listing();
    for command in ["backup --repo repo", "restore --repo repo --yes"] {
        assert_contains!(
            berth.cli(command).env("RESTIC_PASSWORD", "other").fails(1),
            "the password is wrong"
        );
    }
    assert_contains!(
        berth.cli("restore --repo elsewhere --yes").fails(1),
        "there is no repository"
    );
    assert_contains!(
        berth.cli("backup --repo Berth").fails(1),
        "holds other files"
    );
    assert_eq!(listing(), before);

    damage_largest_pack(&berth.path("repo"));
    assert_contains!(berth.cli("restore --repo repo --yes").fails(1), "damaged");
    fs::remove_file(berth.path("repo/config")).unwrap();
    assert_contains!(berth.cli("backup --repo repo").fails(1), "damaged");
    assert_eq!(berth.sh("one", "cat a").ok(), "new");
}

#[test]
fn a_repository_that_restic_made_works_and_keeps_its_other_snapshots() {
    let berth = with_password(Engine::shared(Kind::Docker)).started();
    restic(&berth, "repo", "init").ok();
    restic(&berth, "repo", "backup daemon.log").ok();
    berth.sh("one", "head -c 5m /dev/urandom >large").ok();
    let digest = berth.sh("one", DIGEST).ok();
    berth.cli("backup --repo repo").ok();
    restic(&berth, "repo", "prune")
        .args(["--no-lock=false"])
        .ok();
    berth.sh("one", "rm large").ok();
    berth.cli("restore --repo repo --yes").ok();
    assert_eq!(berth.sh("one", DIGEST).ok(), digest);
    assert_contains!(
        restic(&berth, "repo", "check --read-data").ok(),
        "2 / 2 snapshots"
    );
}

#[test]
fn scheduled_backups_go_to_s3_expire_and_show_their_age() {
    let mut berth = with_password(Engine::shared(Kind::Docker));
    let address = format!("127.{}.{}.1:9000", fastrand::u8(1..128), fastrand::u8(..));
    fs::create_dir_all(berth.path("s3/bucket")).unwrap();
    let _server = Job::spawn(berth.command("rclone").args([
        "serve",
        "s3",
        "s3",
        "--auth-key",
        "access,secretsecret",
        "--addr",
        &address,
    ]));
    eventually("it listens", || {
        std::net::TcpStream::connect(&address).is_ok()
    });
    let config = format!(
        "[far]\ntype = s3\nprovider = Rclone\nendpoint = http://{address}\naccess_key_id = access\nsecret_access_key = secretsecret\n"
    );
    fs::write(berth.path("rclone.conf"), config).unwrap();
    berth
        .env
        .push(("RCLONE_CONFIG", berth.path("rclone.conf").into()));
    let (berth, repository) = (berth.started(), "rclone:far:bucket/berth");
    berth.sh("one", "echo kept >note").ok();

    let schedule = |every: &str| {
        berth.runtime(json!({"backups": {"repository": repository, "passwordFile": "~/password", "every": every, "keep": "1s"}}))
    };
    schedule("2s");
    eventually("it has failed", || {
        berth.condition("runtimes/default", "BackedUp")["status"] == "False"
    });
    assert_contains!(
        berth.cli("doctor").outcome().stdout,
        "there is no whole backup yet",
        "cannot read the password"
    );
    fs::write(berth.path("password"), "pass word\n").unwrap();
    let mut times = std::collections::BTreeSet::new();
    eventually("there have been three", || {
        times.extend(
            berth.status("runtimes/default")["lastBackup"]
                .as_str()
                .map(str::to_owned),
        );
        times.len() == 3
    });
    schedule("1h");

    // This waits for a backup that is under way.
    berth
        .cli(&format!(
            "restore --repo {repository} --snapshot 0000 --yes"
        ))
        .fails(1);
    berth.sh("one", "rm note").ok();
    let listed = restic(&berth, repository, "snapshots --json").ok();
    assert_eq!(items(&serde_json::from_str(&listed).unwrap()).len(), 1);
    assert_contains!(
        restic(&berth, repository, "check --read-data").ok(),
        "no errors were found"
    );
    berth
        .cli(&format!("restore --repo {repository} -c one --yes"))
        .ok();
    assert_eq!(berth.sh("one", "cat note").ok(), "kept");
    assert_contains!(
        berth.cli("doctor").outcome().stdout,
        "the last whole backup is"
    );
    assert_contains!(
        berth.api().curl("GET", "/metrics").ok(),
        "\nberth_backup_age_seconds ",
        "\nberth_backup_failing 0"
    );
}
