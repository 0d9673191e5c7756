//! Image records: a stale image never serves a turn.

use std::os::unix::fs::symlink;

use crate::support::*;

on_both_engines!(
    a_stale_image_refuses_new_work_until_it_is_rebuilt,
    every_input_counts_and_ignored_files_do_not,
    the_next_image_is_built_ahead_and_a_failed_build_changes_nothing,
    an_image_is_stale_when_its_base_changes,
    a_volume_that_would_swallow_kept_files_is_refused,
    a_health_check_is_switched_off_and_none_is_added,
    an_image_keeps_its_users_when_their_file_is_a_link,
);

/// Each test has a reference of its own, since all share the engine.
fn image(reference: &str, context: &Path, more: Value) -> Value {
    let name = reference.rsplit('/').next().unwrap();
    record(
        "Image",
        name,
        json!({"reference": reference, "build": merged(json!({"context": context}), more)}),
    )
}

fn write(context: &Path, base: &str, version: &str) {
    fs::create_dir_all(context).unwrap();
    fs::write(
        context.join("Containerfile"),
        format!("FROM {base}\nCOPY . /context/\nLABEL version={version}\nENV VERSION={version}\n"),
    )
    .unwrap();
}

fn a_stale_image_refuses_new_work_until_it_is_rebuilt(engine: &Engine) {
    let berth = Berth::start(engine);
    let context = berth.path("context");
    write(&context, BUSYBOX, "1");
    berth.apply(&[image("berth-test/stale", &context, json!({}))]);
    berth.declare("one", json!({"image": "berth-test/stale"}));
    assert_contains!(berth.refusal("one"), "ImageMissing", "berth image build");
    assert_contains!(berth.cli("image build").outcome().stderr, "COPY");
    let long = Job::start(&berth, "one", "echo $VERSION; cat ~/note");

    write(&context, BUSYBOX, "2");
    sleep(1.0);
    assert_contains!(
        berth.refusal("one"),
        "ImageStale",
        "Containerfile changed",
        "berth image build"
    );
    assert_contains!(berth.cli("get images").ok(), "ImageStale");
    berth.cli("image build").ok();
    assert_eq!(
        berth.sh("one", "echo kept > ~/note; echo $VERSION").ok(),
        "2"
    );
    assert_eq!(long.finish(), "1\nkept");
    eventually("one container is left", || {
        berth.containers("one", "").len() == 1
    });

    // With no turn to prompt it, an idle container moves over too.
    let old = berth.container("one");
    write(&context, BUSYBOX, "3");
    berth.cli("image build").ok();
    eventually("it has moved over", || {
        berth
            .containers("one", "running")
            .iter()
            .any(|id| *id != old)
    });
}

fn every_input_counts_and_ignored_files_do_not(engine: &Engine) {
    let berth = Berth::new(engine);
    let context = berth.path("context");
    write(&context, BUSYBOX, "1");
    let declare = |args: Value| {
        fs::write(
            berth.path("image.json"),
            image("berth-test/inputs", &context, json!({"args": args})).to_string(),
        )
        .unwrap()
    };
    let status = || berth.cli("image status -f image.json").outcome().stdout;
    declare(json!({"A": "1"}));
    fs::write(context.join(".dockerignore"), "\u{feff}*.log\n").unwrap();
    fs::write(context.join("tool"), "1").unwrap();
    fs::write(context.join("secret.log"), "1").unwrap();
    berth.cli("image build -f image.json").ok();
    assert!(!berth.state.exists(), "no daemon has ever run");
    assert_eq!(
        engine
            .cli("run --rm --network none berth-test/inputs ls /context")
            .ok(),
        "Containerfile\ntool"
    );

    for ignored in ["secret.log", ".Containerfile.swp", "Containerfile~"] {
        fs::write(context.join(ignored), "2").unwrap();
    }
    fs::write(context.join("tool"), "1").unwrap();
    assert_contains!(status(), "Ready");
    std::process::Command::new("chmod")
        .arg("+x")
        .arg(context.join("tool"))
        .ok();
    fs::write(context.join("new"), "").unwrap();
    declare(json!({"A": "2"}));
    assert_contains!(
        status(),
        "ImageStale",
        "tool changed",
        "new added",
        "argument A changed"
    );
}

fn the_next_image_is_built_ahead_and_a_failed_build_changes_nothing(engine: &Engine) {
    let berth = Berth::start(engine);
    let [now, next] = ["now", "next"].map(|version| {
        write(&berth.path(version), BUSYBOX, version);
        image("berth-test/ahead", &berth.path(version), json!({}))
    });
    berth.apply(&[now]);
    berth.declare("one", json!({"image": "berth-test/ahead"}));
    berth.cli("image build ahead").ok();
    berth.sh("one", "true").ok();
    let container = berth.container("one");

    fs::write(
        berth.path("next/Containerfile"),
        format!("FROM {BUSYBOX}\nCOPY missing /\n"),
    )
    .unwrap();
    let failed = berth.feed("image build -f -", std::slice::from_ref(&next));
    assert_contains!(failed.stderr, "nothing was changed", "missing");
    write(&berth.path("next"), BUSYBOX, "next");
    assert_eq!(
        berth
            .feed("image build -f -", std::slice::from_ref(&next))
            .code,
        0
    );
    sleep(1.0);
    assert_eq!(
        (
            berth.sh("one", "echo $VERSION").ok(),
            berth.container("one")
        ),
        ("now".into(), container)
    );

    berth.apply(&[next]);
    assert_eq!(berth.sh("one", "echo $VERSION").ok(), "next");
}

fn an_image_is_stale_when_its_base_changes(engine: &Engine) {
    let berth = Berth::start(engine);
    engine.make_image("berth-test/foreign", "1");
    write(&berth.path("lower"), "berth-test/foreign", "1");
    write(&berth.path("upper"), "berth-test/lower", "upper");
    berth.apply(
        &["lower", "upper"]
            .map(|name| image(&format!("berth-test/{name}"), &berth.path(name), json!({}))),
    );
    berth.declare("one", json!({"image": "berth-test/upper"}));
    berth.cli("image build upper").ok();

    write(&berth.path("lower"), "berth-test/foreign", "2");
    assert_contains!(
        berth.cli("image status upper").outcome().stdout,
        "base image berth-test/lower:latest changed"
    );
    berth.cli("image build").ok();
    berth.cli("image build lower --no-cache").ok();
    assert_contains!(
        berth.cli("image status upper").outcome().stdout,
        "ImageStale",
        "berth-test/lower"
    );
    berth.cli("image build").ok();
    engine.make_image("berth-test/foreign", "2");
    sleep(1.0);
    assert_contains!(berth.refusal("one"), "ImageStale", "berth-test/foreign");
    berth.cli("image build").ok();
    assert_eq!(berth.sh("one", "cat /version").ok(), "2");
}

fn a_health_check_is_switched_off_and_none_is_added(engine: &Engine) {
    let berth = Berth::start(engine);
    let check = || {
        berth.cli("wake one").ok();
        let inspected: Value = serde_json::from_str(
            &engine
                .cli(&format!("inspect {}", berth.container("one")))
                .ok(),
        )
        .unwrap();
        inspected[0]["Config"]["Healthcheck"]["Test"].clone()
    };
    assert_eq!(
        check(),
        if engine.is_podman {
            Value::Null
        } else {
            json!(["NONE"])
        }
    );
    write(
        &berth.path("context"),
        &format!("{BUSYBOX}\nHEALTHCHECK CMD true"),
        "1",
    );
    let format = if engine.is_podman {
        " --format docker"
    } else {
        ""
    };
    engine
        .cli(&format!("build{format} --tag berth-test/checked --file"))
        .args(["context/Containerfile", "context"].map(|it| berth.path(it)))
        .ok();
    berth.declare("one", json!({"image": "berth-test/checked"}));
    assert_eq!(check(), json!(["NONE"]));
}

fn a_volume_that_would_swallow_kept_files_is_refused(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.apply(&[image(
        "berth-test/volume",
        &berth.path("context"),
        json!({}),
    )]);
    berth.declare("one", json!({"image": "berth-test/volume"}));
    let build_with = |volumes: &str| {
        write(
            &berth.path("context"),
            &format!("{BUSYBOX}\nVOLUME {volumes}"),
            "1",
        );
        berth.cli("image build").ok();
    };
    build_with("/home/agent/.cache");
    assert_contains!(
        berth.refusal("one"),
        "UnsafeMount",
        "VOLUME /home/agent/.cache"
    );
    build_with("/home/agent /data");
    berth.sh("one", "touch ~/kept").ok();
}

fn an_image_keeps_its_users_when_their_file_is_a_link(engine: &Engine) {
    let berth = Berth::start(engine);
    let context = berth.path("context");
    write(&context, &format!("{BUSYBOX}\nCOPY root/ /"), "1");
    for folder in ["root/etc", "root/store"] {
        fs::create_dir_all(context.join(folder)).unwrap();
    }
    fs::write(
        context.join("root/store/users"),
        "postgres:x:70:70::/:/bin/sh\n",
    )
    .unwrap();
    symlink("../store/passwd", context.join("root/etc/passwd")).unwrap();
    symlink("/store/users", context.join("root/store/passwd")).unwrap();
    berth.apply(&[image("berth-test/linked", &context, json!({}))]);
    berth.cli("image build").ok();
    berth.declare("one", json!({"image": "berth-test/linked"}));
    assert_eq!(
        berth
            .sh("one", "test -L /etc/passwd && id -un && id -u postgres")
            .ok(),
        "agent\n70"
    );
}
