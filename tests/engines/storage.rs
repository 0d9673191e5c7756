//! Usage, prune, purge and low disks.

use crate::support::*;

on_both_engines!(
    usage_lists_every_part_and_retained_conversations,
    prune_removes_only_its_own_and_never_a_home,
    purge_deletes_or_resets_and_spares_shared_folders,
    below_the_minimum_only_the_operator_is_served,
);

fn usage_lists_every_part_and_retained_conversations(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare("gone", json!({}));
    berth
        .sh(
            "one",
            "head -c 3m /dev/zero > ~/a; head -c 2m /dev/zero > a; head -c 1m /dev/zero > $BERTH_ARTIFACTS/a",
        )
        .ok();
    berth.sh("gone", "touch ~/a").ok();
    berth.cli("delete conversation gone").ok();
    let usage = berth.api().get("storage/usage")["items"].take();
    assert_eq!(
        ["home", "workspace", "artifacts"].map(|part| usage[0][part].as_u64().unwrap() >> 20),
        [3, 2, 1]
    );
    assert!(usage[0]["images"].as_u64().unwrap() > 1 << 20);
    assert_eq!(
        (&usage[1]["conversation"], &usage[1]["retained"]),
        (&json!("gone"), &json!(true))
    );
    assert_contains!(berth.cli("storage usage").ok(), "3.00 MiB", "deleted");
}

fn prune_removes_only_its_own_and_never_a_home(engine: &Engine) {
    let build = |berth: &Berth, version: &str| {
        fs::create_dir_all(berth.path("context")).unwrap();
        fs::write(
            berth.path("context/Containerfile"),
            format!("FROM {BUSYBOX}\nENV PRUNED={version}\n"),
        )
        .unwrap();
        berth.apply(&[record(
            "Image",
            "pruned",
            json!({"reference": "berth-test/pruned", "build": {"context": berth.path("context")}}),
        )]);
        berth.declare("one", json!({"image": "berth-test/pruned"}));
        let id = berth
            .cli("image build")
            .ok()
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned();
        eventually("the daemon has seen it", || {
            berth.status("images/pruned")["imageId"] == *id
        });
        id
    };
    let (ours, theirs) = (Berth::start(engine), Berth::start(engine));
    let shared = build(&theirs, "1");
    build(&ours, "1");
    let superseded = build(&ours, "2");
    ours.sh("one", "echo kept > ~/note").ok();
    ours.cli("stop one").ok();
    let current = build(&ours, "3");
    theirs.declare("two", json!({}));
    theirs.sh("two", "true").ok();
    theirs.cli("stop two").ok();
    theirs.declare("two", json!({"limits": {"pids": 500}}));
    let foreign = engine
        .cli(&format!(
            "create --network none --volume berth-one-home-foreign:/data {BUSYBOX} true"
        ))
        .ok();
    ours.command("mkdir")
        .args(["-p", ".berth/logs/forgotten"])
        .ok();

    eventually("the container is outdated", || {
        ours.status("one")["containers"][0]["outdated"] == true
    });
    assert_contains!(
        ours.cli("storage prune").ok(),
        "would remove",
        "container",
        &superseded[..19],
        "logs/forgotten",
        "--yes"
    );
    assert_eq!(ours.all_containers().len(), 1);
    ours.cli("storage prune --yes").ok();
    let exists = |path: String| engine.api().send("GET", &path, None).0 == 200;
    assert_eq!(
        [shared, superseded, current].map(|id| exists(format!("/images/{id}/json"))),
        [true, false, true]
    );
    assert_eq!(
        (ours.all_containers().len(), theirs.all_containers().len()),
        (0, 1)
    );
    assert!(
        exists(format!("/containers/{foreign}/json"))
            && exists("/volumes/berth-one-home-foreign".into())
    );
    assert_eq!(
        [
            ours.sh("one", "cat ~/note").ok(),
            theirs.sh("one", "echo $PRUNED").ok()
        ],
        ["kept", "1"]
    );
}

#[test]
fn the_engines_own_pruning_spares_homes() {
    for kind in [Kind::Docker, Kind::Podman] {
        let engine = Engine::start(kind);
        let berth = Berth::start(&engine);
        berth.sh("one", "echo kept > ~/note").ok();
        berth.cli("stop one").ok();
        engine.cli("system prune --force --volumes").ok();
        assert_eq!(berth.containers("one", ""), [""; 0]);
        assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept");
    }
}

fn purge_deletes_or_resets_and_spares_shared_folders(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.declare("two", json!({"workspace": berth.shared("project")}));
    for name in ["one", "two"] {
        berth.sh(name, "touch note ~/note $BERTH_ARTIFACTS/note; mkdir sealed; touch sealed/file; chmod 500 sealed").ok();
    }
    assert_contains!(
        berth.cli("storage purge one --yes").fails(1),
        "berth stop one"
    );
    berth.cli("stop one").ok();
    assert_contains!(
        berth.cli("storage purge one").fails(1),
        "would delete",
        "--yes"
    );
    berth.cli("storage purge one --yes").ok();
    assert_eq!(
        berth.sh("one", "touch ~/new; ls ~; ls note").ok(),
        "new\nnote"
    );

    berth.declare("reset", json!({}));
    for command in [
        "run reset -- touch note",
        "stop reset",
        "storage purge reset --yes",
        "delete conversation reset",
    ] {
        berth.cli(command).ok();
    }
    let stranger = record(
        "Conversation",
        "reset",
        json!({"platform": "slack", "id": "another"}),
    );
    assert_contains!(
        berth.feed("apply -f -", &[stranger]).stderr,
        "berth storage purge reset"
    );
    berth.cli("storage purge reset --yes").ok();
    assert!(!berth.workspace("reset").exists());

    berth
        .sh(
            "one",
            &format!("ln -s {} link", berth.shared("project").display()),
        )
        .ok();
    berth.cli("delete conversation one two").ok();
    for name in ["one", "two"] {
        berth.cli(&format!("storage purge {name} --yes")).ok();
    }
    assert_eq!(berth.homes(), [""; 0]);
    assert_eq!(
        [
            berth.workspace("one"),
            berth.state.join("artifacts/one"),
            berth.shared("project").join("note")
        ]
        .map(|path| path.exists()),
        [false, false, true]
    );
    berth.declare("one", json!({"id": "another"}));
    assert_contains!(
        berth.cli("storage purge nobody --yes").fails(1),
        "keeps nothing"
    );
}

fn below_the_minimum_only_the_operator_is_served(engine: &Engine) {
    let berth = Berth::new(engine)
        .with("--listen 127.0.0.1:0 --resync 1s")
        .started();
    let bot = berth.connector("bot", json!({"platforms": ["slack"]}));
    berth.sh("one", "head -c 2m /dev/zero > ~/large").ok();
    berth.runtime(json!({"minFreeDisk": "4000t"}));
    let refusal = || {
        bot.send(
            "POST",
            "conversations/one/exec",
            Some(json!({"command": ["true"]})),
        )
        .1
    };
    assert_eq!(refusal()["reason"], "DiskLow");
    assert!(!text(&refusal()["message"]).contains("one"));
    assert_eq!(
        bot.refusal(
            "POST",
            "leases",
            json!({"spec": {"conversation": "one", "holder": "bot", "ttl": "1m"}})
        ),
        "409 DiskLow"
    );
    eventually("the Runtime says so", || {
        berth.condition("runtimes/default", "DiskSpace")["reason"] == "DiskLow"
    });
    berth.sh("one", "rm ~/large").ok();
}

#[test]
fn on_a_full_disk_nothing_is_lost_and_the_operator_can_clean_up() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker));
    let disk = SmallDisk::at(berth.path("disk"), "160m");
    berth.state = disk.0.join("state");
    berth
        .env
        .push(("BERTH_WORKSPACE_DIR", disk.0.join("workspaces").into()));
    let mut berth = berth.started();
    for name in ["two", "gone"] {
        berth.declare(name, json!({}));
        berth.sh(name, "head -c 1m /dev/zero > junk").ok();
    }
    berth.cli("stop two").ok();
    let run = berth.detach("one", "sleep 900");
    disk.fill();

    let many: Vec<Value> = (0..3000)
        .map(|index| {
            record(
                "Conversation",
                &format!("c{index}"),
                json!({"platform": "slack"}),
            )
        })
        .collect();
    assert_contains!(
        berth.feed("apply -f -", &many).stderr,
        "StorageFailed",
        "full"
    );
    assert_contains!(berth.cli(&format!("kill {run}")).ok(), "Killed");
    berth.cli("stop one").ok();
    berth.cli("delete conversation gone").ok();
    berth.cli("storage purge gone --yes").ok();
    berth.sh("two", "rm junk").ok();
    berth.restart();
    assert_eq!(
        berth.cli("get conversations -o name").ok(),
        "conversation/one\nconversation/two"
    );
}
