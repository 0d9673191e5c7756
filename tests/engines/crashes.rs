//! Kills the real binary at its Nth [step](tracer), starts it again, and compares with a run that had no crash.
//!
//! `./dev crashes` does that for every N. The usual run takes a few, since the simulation covers the loop.

use std::{cell::Cell, fmt::Debug};

use crate::{sudo, support::*};

on_both_engines!(
    create_wake_drain_evict_and_delete,
    a_restore,
    a_snapshot_its_restore_a_fork_and_an_expiry,
    a_sudo_switch_in_both_directions
);

/// `play` gets the step at which to crash, and says how things ended and whether that step came.
pub fn at_every_step<End: PartialEq + Debug>(
    usual_stride: usize,
    mut play: impl FnMut(usize) -> (End, bool),
) {
    let stride = if std::env::var_os("BERTH_EVERY_STEP").is_some() {
        1
    } else {
        usual_stride
    };
    let (expected, _) = play(usize::MAX);
    let has_crashed = |step: &usize| {
        let (end, has_crashed) = play(*step);
        assert_eq!(end, expected, "after a crash at step {step}");
        has_crashed
    };
    let crashes = (stride.div_ceil(2)..)
        .step_by(stride)
        .take_while(has_crashed)
        .count();
    assert!(crashes > 0, "no crash came");
    println!("{}: {crashes} crashes", thread::current().name().unwrap());
}

/// Does each of `acts`. As a client would, it asks again for one that the crash cut short, once the daemon is
/// back and `meanwhile` has had a look. The daemon is always restarted at the end.
fn act_out(
    berth: &mut Berth,
    step: usize,
    acts: &[&dyn Fn(&Berth) -> bool],
    meanwhile: impl Fn(&Berth),
) -> bool {
    let mut tracer = Some(tracer::kill_at(step, berth.pid()));
    let mut restart = |berth: &mut Berth| {
        std::process::Command::new("kill")
            .args(["-KILL", &berth.pid().to_string()])
            .outcome();
        let has_crashed = tracer.take().map(|tracer| tracer.join().unwrap());
        berth.restart();
        has_crashed
    };
    let mut has_crashed = false;
    for (index, act) in acts.iter().enumerate() {
        if !act(berth) {
            assert_eq!(
                restart(berth),
                Some(true),
                "act {index} failed, and not by the crash at step {step}"
            );
            has_crashed = true;
            meanwhile(berth);
            eventually(
                &format!("act {index} succeeds after a crash at step {step}"),
                || act(berth),
            );
        }
    }
    restart(berth).unwrap_or(has_crashed)
}

fn cli(arguments: &str) -> impl Fn(&Berth) -> bool {
    move |berth| berth.cli(arguments).outcome().code == 0
}

/// Through the API, since the CLI would wait for the daemon to come back.
fn exec(conversation: &str, script: &str) -> impl Fn(&Berth) -> bool {
    let request = json!({"command": ["sh", "-c", script]});
    move |berth| {
        berth
            .api()
            .send(
                "POST",
                &format!("conversations/{conversation}/exec"),
                Some(request.clone()),
            )
            .1["exitCode"]
            == 0
    }
}

fn create_wake_drain_evict_and_delete(engine: &Engine) {
    at_every_step(60, |step| {
        let mut berth = Berth::new(engine).with("--resync 2s --grace 10s").started();
        berth.runtime(json!({"maxRunning": 2}));
        berth.declare("two", json!({}));
        // A crash between a run's record and its launch loses it, since nothing is ever run twice. Its
        // client then asks anew, under another key.
        let (key, began) = (Cell::new(0), berth.workspace("one").join("began"));
        let job = |berth: &Berth| {
            let script = "echo ran >> ~/job; touch began; until [ -e go ]; do sleep 0.1; done";
            let request =
                json!({"command": ["sh", "-c", script], "idempotencyKey": key.get().to_string()});
            berth
                .api()
                .send("POST", "conversations/one/runs", Some(request))
                .1["status"]
                .take()
        };
        let begin = |berth: &Berth| {
            eventually("the job has begun or failed", || {
                began.exists()
                    || !["Queued", "Running"]
                        .map(Value::from)
                        .contains(&job(berth)["phase"])
            });
            key.set(key.get() + usize::from(!began.exists() && job(berth)["phase"] == "Lost"));
            began.exists()
        };
        let end = |berth: &Berth| {
            eventually("the job has ended", || job(berth)["phase"] != "Running");
            job(berth)["exitCode"] == 0
        };
        let edited = [record(
            "Conversation",
            "one",
            json!({"platform": "slack", "limits": {"pids": 500}}),
        )];
        let acts: [&dyn Fn(&Berth) -> bool; _] = [
            &exec("one", "echo kept > ~/note"),
            &cli("stop one"),
            &begin,
            &|berth| berth.feed("apply -f -", &edited).code == 0,
            &exec("one", "echo beside > ~/second"),
            &exec("two", "echo evicting > ~/note"),
            &exec("one", "touch go"),
            &end,
            &|berth| [200, 404].contains(&berth.api().send("DELETE", "conversations/two", None).0),
        ];
        let has_crashed = act_out(&mut berth, step, &acts, |berth| {
            assert!(
                berth
                    .all_containers()
                    .iter()
                    .filter(|it| it["State"] == "running")
                    .count()
                    <= 2
            );
        });
        let files = berth.sh("one", "cat ~/note ~/job ~/second").ok();
        eventually("one container is left", || {
            berth.all_containers().len() == 1
        });
        berth.declare("two", json!({}));
        (
            (
                files,
                berth.sh("two", "cat ~/note").ok(),
                berth.homes().len(),
            ),
            has_crashed,
        )
    });
}

fn a_restore(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let write = |berth: &Berth, text: &str| {
        berth
            .sh("one", &format!("echo {text} | tee a b ~/a ~/b"))
            .ok()
    };
    let read = |berth: &Berth| berth.sh("one", "echo $(cat a b) / $(cat ~/a ~/b)").ok();
    write(&berth, "old");
    berth.cli("backup backup").ok();
    at_every_step(30, |step| {
        write(&berth, "new");
        let has_crashed = act_out(&mut berth, step, &[&cli("restore backup --yes")], |berth| {
            let found = read(berth);
            assert!(
                found
                    .split(" / ")
                    .all(|tree| ["old old", "new new"].contains(&tree)),
                "{found} at step {step}"
            );
        });
        (
            (
                read(&berth),
                berth.homes().len(),
                berth.path("Berth/.berth-restore").exists(),
            ),
            has_crashed,
        )
    });
}

fn a_snapshot_its_restore_a_fork_and_an_expiry(engine: &Engine) {
    at_every_step(45, |step| {
        let mut berth = Berth::start(engine);
        let write = |berth: &Berth, text: &str| {
            berth
                .sh("one", &format!("echo {text} | tee a b ~/a ~/b"))
                .ok()
        };
        let read = |berth: &Berth, name: &str| berth.sh(name, "cat a b ~/a ~/b | uniq").ok();
        let snapshots = |berth: &Berth| {
            berth
                .api()
                .send("GET", "conversations/one/snapshots", None)
                .1["items"]
                .as_array()
                .cloned()
                .unwrap_or_default()
        };
        write(&berth, "old");
        let old = berth.cli("snapshot create one").ok();
        write(&berth, "new");
        let (restore, expiring) = (
            format!("snapshot restore one {old} --yes"),
            json!({"platform": "slack", "snapshots": {"keep": "1ms"}}),
        );
        let has_expired = |berth: &Berth| {
            let is_down = || berth.api().send("GET", "/livez", None).0 != 200;
            eventually("it has expired", || {
                is_down()
                    || snapshots(berth)
                        .iter()
                        .rev()
                        .skip(1)
                        .all(|it| it["cause"] == "Manual")
            });
            !is_down()
        };
        let acts: [&dyn Fn(&Berth) -> bool; _] = [
            &cli("snapshot create one"),
            &|berth| cli("get conversation two")(berth) || cli("fork one two")(berth),
            &cli(&restore),
            &cli("snapshot create one"),
            &|berth| {
                berth
                    .feed(
                        "apply -f -",
                        &[record("Conversation", "one", expiring.clone())],
                    )
                    .code
                    == 0
            },
            &has_expired,
        ];
        let has_crashed = act_out(&mut berth, step, &acts, |berth| {
            assert!(
                ["old", "new"].contains(&read(berth, "one").as_str()),
                "at step {step}"
            );
        });
        let mut held = Vec::new();
        for snapshot in snapshots(&berth) {
            let fork = format!("of-{}", text(&snapshot["id"]));
            berth
                .cli(&format!(
                    "fork one {fork} --snapshot {}",
                    text(&snapshot["id"])
                ))
                .ok();
            held.push(fs::read_to_string(berth.workspace(&fork).join("b")).unwrap());
        }
        held.dedup();
        (
            (read(&berth, "one"), read(&berth, "two"), held),
            has_crashed,
        )
    });
}

fn a_sudo_switch_in_both_directions(engine: &Engine) {
    use sudo::{ADMIN, FOLDERS, SESSION};
    let mut berth = sudo::start(engine);
    let transcript = format!("{FOLDERS}; mkdir -p $C; T=$C/{SESSION}.jsonl");
    for (verb, back) in [("on", "off"), ("off", "on")] {
        at_every_step(12, |step| {
            berth.cli(&format!("sudo {back} {ADMIN}")).ok();
            berth
                .sh(
                    &format!("{ADMIN} --claude {SESSION}"),
                    &format!("{transcript}; echo {verb} {step} >> $T"),
                )
                .ok();
            let (said, entries) = (
                berth.sh(ADMIN, &format!("{transcript}; cat $T")).ok(),
                berth.cli("sudo log").ok(),
            );
            let has_crashed = act_out(
                &mut berth,
                step,
                &[&cli(&format!("sudo {verb} {ADMIN}"))],
                |_| (),
            );
            let status = berth.cli("sudo status one --thread t").ok();
            let is_audited = berth.cli("sudo log").ok().matches("SudoO").count()
                > entries.matches("SudoO").count();
            let found = berth
                .sh(ADMIN, &format!("{transcript}; cat $T 2>/dev/null; true"))
                .ok();
            // A carry that was cut short says so.
            let is_fresh = has_crashed && status.contains("Fresh (the carry was interrupted)");
            (
                (
                    status.contains(&format!("sudo is {verb}")),
                    is_audited,
                    is_fresh || found == said,
                ),
                has_crashed,
            )
        });
    }
}

#[test]
fn a_move_of_each_part_on_one_disk_and_to_another() {
    let parts = [
        ("workspaces", "BERTH_WORKSPACE_DIR", "Berth"),
        ("homes", "BERTH_HOMES_DIR", ".berth/homes"),
        ("database", "BERTH_DB", ".berth/berth.db"),
        ("state", "BERTH_DIR", ".berth/berth.db"),
    ];
    for ((part, variable, source), folder) in parts
        .into_iter()
        .flat_map(|part| [(part, "disk"), (part, ".")])
    {
        at_every_step(13, |step| {
            let mut berth = Berth::start(Engine::shared(Kind::Docker));
            let (_disk, to) = (
                SmallDisk::at(berth.path("disk"), "200m"),
                berth
                    .path(folder)
                    .join("moved")
                    .components()
                    .collect::<std::path::PathBuf>(),
            );
            let has_home = part == "homes";
            if has_home {
                berth.sh("one", "echo kept > ~/note").ok();
            }
            berth.shut_down();
            fs::remove_dir_all(berth.state.join("supervisor")).unwrap();
            fs::remove_file(berth.state.join("reserve")).ok();
            fs::write(berth.path("Berth/note"), "kept").unwrap();

            let command = format!("storage move --{part} {}", to.display());
            let held = format!(
                "read -r _; exec {} {command}",
                berth.engine.binary().display()
            );
            let mut moving = Job::spawn(berth.command("sh").args(["-c", &held]));
            let tracer = tracer::kill_at(step, moving.child.id());
            moving.say("");
            let has_crashed = tracer.join().unwrap();
            if has_crashed {
                // It may have been done but for saying so, which the daemon's start below shows.
                berth.cli(&command).outcome();
            }
            if part == "state" {
                berth.state.clone_from(&to);
            }
            berth.env.push((variable, to.clone().into()));
            berth.serve();
            let note = fs::read_to_string(
                if part == "workspaces" {
                    to.clone()
                } else {
                    berth.path("Berth")
                }
                .join("note"),
            )
            .ok();
            if has_home {
                assert_eq!(berth.sh("one", "cat ~/note").ok(), "kept", "step {step}");
            }
            let left = [berth.path(source), to.with_extension("partial")].map(|path| path.exists());
            let end = (berth.cli("get conversations -o name").ok(), note, left);
            berth.crash();
            (end, has_crashed)
        });
    }
}
