//! The last release makes an install, and this version takes it over. `./dev test-upgrade` builds that release.

use std::{
    collections::BTreeMap,
    os::fd::AsRawFd,
    os::unix::{
        fs::{MetadataExt, chown},
        net::UnixListener,
    },
    path::PathBuf,
    process::Command,
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    engine_change::reach_both_engines,
    recovery::{recover, remove_database},
    support::{
        relay::{Fault, Relay},
        *,
    },
};

/// A daemon that is not root cannot open Docker's volumes, and reads them through a helper container.
macro_rules! on_each_way_to_a_volume {
    ($($test:ident),+ $(,)?) => {
        on_both_engines!($($test),+);
        tests_on!(docker_through_group, DockerThroughGroup: $($test),+);
    };
}

on_each_way_to_a_volume!(
    everything_is_taken_over_and_homes_move_once_idle,
    a_conversation_that_is_asked_for_moves_first,
    an_unmoved_home_is_used_measured_backed_up_and_purged,
    unmoved_homes_are_adopted_after_a_lost_database,
);

const SUDO: &str = "one --thread t --as slack:ADMIN";
const ADMIN: &str = "admin --as slack:ADMIN";

/// Fills a HOME with what copies tend to get wrong.
const FILL: &str = r#"set -e; cd; mkdir -p dev proc sys 'a b/sealed' empty locked
    echo "$BERTH_ACCESS" > note; echo x > dev/x; echo x > 'a b/sealed/data'; echo x > locked/data
    head -c 2m /dev/urandom > large; dd if=/dev/urandom of=hole bs=4k count=1 seek=4096 2>/dev/null
    echo x > tool; ln tool twin; echo x > unreadable; echo x > "$(printf 'new\nline\377')"; mkfifo pipe
    ln -s /etc/passwd outside; ln -s ../../.. above; ln -s nowhere dangling
    chmod 751 tool; chmod 0 unreadable locked; chmod 555 'a b/sealed'; chmod 1777 empty"#;

/// An install whose daemon and CLI are the release's.
fn released(engine: &Engine) -> Berth<'_> {
    static COPYING: Mutex<()> = Mutex::new(());
    let built = std::env::var_os("BERTH_RELEASED").expect("run these with: ./dev test-upgrade");
    let mut berth = Berth::new(engine).with("--resync 1s");
    // The checkout may be closed to the engine's account.
    berth.binary = engine.dir.join("berth-released");
    let _copying = COPYING.lock();
    if !berth.binary.exists() {
        Command::new("cp").arg(built).arg(&berth.binary).ok();
    }
    berth
}

fn stop_the_release(berth: &mut Berth) {
    berth.shut_down();
    berth.binary = berth.engine.binary();
}

fn upgrade(berth: &mut Berth) {
    stop_the_release(berth);
    berth.serve();
}

/// Where each HOME that is in a volume lies, by the folder that it is to become, such as `one/home`.
fn volumes(berth: &Berth) -> BTreeMap<String, PathBuf> {
    let mut listing = Value::Null;
    // Podman fails a listing during which another test removes a volume.
    eventually("the engine lists volumes", || {
        let path = format!("/volumes?{}", berth.filter());
        listing = berth.engine.api().send("GET", &path, None).1;
        listing.get("Volumes").is_some()
    });
    let mut found = BTreeMap::new();
    for volume in listing["Volumes"].as_array().into_iter().flatten() {
        let name = text(&volume["Name"]);
        let holds = name.rsplit('-').nth(1).unwrap();
        let folder = format!("{}/{holds}", text(&volume["Labels"]["berth.conversation"]));
        found.insert(folder, text(&volume["Mountpoint"]).into());
    }
    found
}

fn unmoved(berth: &Berth) -> Vec<String> {
    volumes(berth).into_keys().collect()
}

/// Every name, kind, mode, time, owner, link and content in a tree, as root sees it from outside.
fn describe(tree: &Path) -> String {
    let script = r"find . ! -type s -printf '%p %y %m %T@ %U:%G %l\n' | sort
        find . -type f -printf '%p %n\n' | sort; find . -type f -exec sha256sum {} + | sort";
    Command::new("sh")
        .args(["-c", script])
        .current_dir(tree)
        .ok()
}

fn describe_volumes(berth: &Berth) -> BTreeMap<String, String> {
    let describe_one = |(folder, path): (String, PathBuf)| (folder, describe(&path));
    volumes(berth).into_iter().map(describe_one).collect()
}

fn home(berth: &Berth, folder: &str) -> PathBuf {
    berth.state.join("homes").join(folder)
}

fn progress(berth: &Berth) -> Value {
    berth.condition("runtimes/default", "HomesMoved")
}

#[track_caller]
fn wait_for_progress(berth: &Berth, part: &str) {
    eventually(&format!("the progress says {part:?}"), || {
        progress(berth).to_string().contains(part)
    });
}

/// Waits until the engine has no volume, keeper, helper or pod of this install.
#[track_caller]
fn wait_until_all_have_moved(berth: &Berth) {
    eventually("no volume is left", || volumes(berth).is_empty());
    let api = berth.engine.api();
    eventually("no keeper and no helper is left", || {
        let path = format!("/containers/json?all=1&{}", berth.filter());
        let is_a_conversations = |it: &Value| it["Labels"]["berth.conversation"].is_string();
        let listing = api.send("GET", &path, None).1;
        listing
            .as_array()
            .is_some_and(|all| all.iter().all(is_a_conversations))
    });
    if berth.engine.is_podman {
        let path = format!("/v4.0.0/libpod/pods/berth-keepers-{}/exists", berth.install);
        eventually("the keepers' pod has gone", || {
            api.send("GET", &path, None).0 == 404
        });
    }
}

fn take_lease(api: &Api, conversation: &str, purpose: &str) -> String {
    let spec =
        json!({"conversation": conversation, "holder": "bot", "ttl": "30m", "purpose": purpose});
    let lease = api.post("leases", json!({"spec": spec}));
    format!("leases/{}", text(&lease["metadata"]["name"]))
}

fn everything_is_taken_over_and_homes_move_once_idle(engine: &Engine) {
    let mut berth = released(engine).with("--listen 127.0.0.1:0").started();
    berth.runtime(json!({"maxRunning": 10, "adminHostHome": true, "admins": ["slack:ADMIN"]}));
    berth.declare("admin", json!({"admin": true}));
    berth.declare("archived", json!({"state": "Running"}));
    for name in ["busy", "deleted", "pinned", "warm"] {
        berth.declare(name, json!({}));
    }
    for how in ["one", "admin", ADMIN, "busy", "deleted", "pinned", "warm"] {
        berth.sh(how, FILL).ok();
    }
    // An agent that has ended leaves its socket, which no copy can hold.
    let folder = fs::File::open(&volumes(&berth)["one/home"]).unwrap();
    let socket = format!("/proc/self/fd/{}/agent.sock", folder.as_raw_fd());
    UnixListener::bind(&socket).unwrap();
    chown(&socket, Some(engine.container_user()), None).unwrap();
    berth.cli("delete conversation deleted").ok();

    let fill = "for tree in . ~; do (cd $tree; mkdir a; echo old > a/b; chmod 751 a/b; touch -t 202001020304 a/b; ln -s a/b link); done";
    let look = "for tree in . ~; do (cd $tree; cat link; stat -c '%N %a %Y %U' a/b; ls); done";
    berth.sh("archived", fill).ok();
    let archived = berth.sh("archived", look).ok();
    berth.cli("backup format-1 --conversation archived").ok();
    berth
        .sh("archived", "echo new | tee link ~/link extra ~/extra")
        .ok();

    berth.apply(&[record("Connector", "bot", json!({"platforms": ["slack"]}))]);
    let token = berth.cli("token create bot").ok();
    let pinning = take_lease(&berth.api_with(&token), "pinned", "Background");
    let warm = take_lease(&berth.api_with(&token), "warm", "MemoryReview");
    berth.wait_for(&pinning, "Held");
    berth.wait_for(&warm, "Held");
    let pinned = berth.container("pinned");
    berth.cli(&format!("sudo on {SUDO}")).ok();
    let threads_folder = berth.sh(SUDO, "echo kept > note; pwd").ok();
    let audit = berth.cli("sudo log").ok();
    let script = "echo before; until [ -e go ]; do sleep 0.1; done; echo late > ~/late; echo after";
    let run = berth.detach("busy", script);
    berth.wait_for(&format!("runs/{run}"), "Running");
    let attached = Job::start(&berth, "busy", "echo finished");
    let mut homes = describe_volumes(&berth);
    assert_eq!(homes.len(), 8);

    stop_the_release(&mut berth);
    assert_contains!(
        berth.cli("doctor").outcome().stdout,
        "still in the engine's volumes"
    );
    berth.serve();
    wait_for_progress(&berth, "5 of 7 conversations");
    assert_eq!(unmoved(&berth), ["busy/home", "pinned/home"]);
    assert_eq!(progress(&berth)["status"], "False");
    assert_contains!(berth.cli("doctor").outcome().stdout, "5 of 7 conversations");
    assert_eq!(berth.cli("sudo log").ok(), audit);
    assert_eq!(
        berth.sh(SUDO, "cat note; pwd").ok(),
        format!("kept\n{threads_folder}")
    );
    let bot = berth.api_with(&token);
    for lease in [&pinning, &warm] {
        bot.post(&format!("{lease}/renew"), json!({}));
        berth.wait_for(lease, "Held");
    }
    berth.container("warm");
    assert!(berth.containers("pinned", "running").contains(&pinned));

    // A busy conversation goes on working in its volume, and can be backed up.
    berth.sh("busy", "cat ~/dev/x; echo beside > ~/beside").ok();
    berth.cli("backup busy --conversation busy").ok();
    let listing = berth.command("tar").args(["--zstd", "-tf", "busy"]).ok();
    assert_contains!(
        listing,
        "busy/home/beside",
        "busy/home/dev/x",
        "busy/home/locked/data"
    );
    berth.sh("busy", "touch go").ok();
    berth.wait_for(&format!("runs/{run}"), "Exited");
    assert_eq!(berth.cli(&format!("logs {run}")).ok(), "before\nafter");
    homes.insert("busy/home".into(), describe(&volumes(&berth)["busy/home"]));
    assert_contains!(homes["busy/home"], "./late", "./beside");
    assert_eq!(attached.finish(), "finished");
    bot.ok("DELETE", &pinning, None);

    wait_until_all_have_moved(&berth);
    eventually("the Runtime says so", || {
        progress(&berth)["status"] == "True"
    });
    for (folder, before) in &homes {
        assert_eq!(&describe(&home(&berth, folder)), before, "{folder}");
    }
    assert!(home(&berth, "one/home/hole").metadata().unwrap().blocks() < 100);
    assert_contains!(
        berth.sh("admin", "touch ~/new; cat ~/note").ok(),
        r#""hostHome":"read-only""#
    );
    assert_contains!(
        berth.sh(ADMIN, "touch ~/new; cat ~/note").ok(),
        r#""hostHome":"read-write""#
    );
    berth.declare("deleted", json!({}));
    assert_eq!(berth.sh("deleted", "cat ~/dev/x").ok(), "x");

    assert!(!berth.cli("doctor").outcome().stdout.contains("volumes"));

    berth.cli("restore format-1 --yes").ok();
    assert_eq!(berth.sh("archived", look).ok(), archived);
}

fn a_conversation_that_is_asked_for_moves_first(engine: &Engine) {
    let mut berth = released(engine).with("--engine-timeout 5m").started();
    for name in ["early", "last", "later"] {
        berth.declare(name, json!({}));
        berth.sh(name, "hostname > ~/note").ok();
    }
    // Only the move has a reason to ask for a deleted conversation's volume.
    berth.cli("delete conversation early").ok();
    eventually("its container has gone", || {
        berth.containers("early", "").is_empty()
    });
    let (relay, go_on) = (Relay::before(&mut berth).open(), CancellationToken::new());
    let (held, (reached, is_reached)) = (go_on.clone(), std::sync::mpsc::channel());
    relay.rule(move |request| {
        if !request.contains("/volumes/berth-early-") {
            return Fault::None;
        }
        reached.send(()).ok();
        Fault::Until(held.clone())
    });

    upgrade(&mut berth);
    eventually("the first move has begun", || is_reached.try_recv().is_ok());
    wait_for_progress(&berth, "0 of 3 conversations");
    assert_eq!(berth.sh("later", "touch ~/new; cat ~/note").ok(), "later");
    assert!(home(&berth, "later/home/new").exists());
    assert_eq!(unmoved(&berth), ["early/home", "last/home"]);
    wait_for_progress(&berth, "1 of 3 conversations");
    go_on.cancel();
    wait_until_all_have_moved(&berth);
}

fn an_unmoved_home_is_used_measured_backed_up_and_purged(engine: &Engine) {
    let mut berth = released(engine).started();
    for name in ["deleted", "reset", "restored"] {
        berth.declare(name, json!({}));
    }
    for name in ["one", "deleted", "reset", "restored"] {
        berth.sh(name, FILL).ok();
    }
    berth.cli("delete conversation deleted").ok();
    berth.runtime(json!({"minFreeDisk": "4000t"}));
    let homes = describe_volumes(&berth);

    upgrade(&mut berth);
    eventually("each move has been tried", || {
        berth.events().matches("HomeNotMoved").count() == 4
    });
    assert_contains!(
        progress(&berth),
        "MoveFailed",
        "0 of 4",
        "minFreeDisk",
        "storage move --homes"
    );
    assert_eq!(berth.sh("one", "cat ~/dev/x").ok(), "x");
    let usage = items(&berth.api().get("storage/usage")["items"]);
    let mebibytes: Vec<u64> = usage
        .iter()
        .map(|it| it["home"].as_u64().unwrap() >> 20)
        .collect();
    assert_eq!(mebibytes, [2; 4]);
    berth.cli("backup backup").ok();
    assert_eq!(describe_volumes(&berth), homes);

    berth.cli("stop reset").ok();
    for name in ["deleted", "reset"] {
        assert_contains!(
            berth.cli(&format!("storage purge {name} --yes")).ok(),
            "volume"
        );
    }
    assert_eq!(unmoved(&berth), ["one/home", "restored/home"]);
    assert_eq!(berth.sh("reset", "ls -A ~").ok(), "");
    berth.sh("restored", "rm ~/large").ok();
    berth
        .cli("restore backup --conversation restored --yes")
        .ok();
    assert_eq!(
        describe(&home(&berth, "restored/home")),
        homes["restored/home"]
    );
    assert_eq!(unmoved(&berth), ["one/home"]);

    berth.runtime(json!({}));
    wait_until_all_have_moved(&berth);
    assert_eq!(describe(&home(&berth, "one/home")), homes["one/home"]);
}

fn unmoved_homes_are_adopted_after_a_lost_database(engine: &Engine) {
    let mut berth = released(engine).with("--grace 3s").started();
    berth.sh("one", FILL).ok();
    let homes = describe_volumes(&berth);
    stop_the_release(&mut berth);
    remove_database(&berth);

    recover(&mut berth);
    assert_contains!(
        berth.events(),
        "in a volume",
        "stopped once --grace has passed"
    );
    assert_contains!(
        berth.cli("storage purge one --yes").fails(1),
        "Declare one again"
    );
    berth.runtime(json!({"maxRunning": 1}));
    berth.declare("one", json!({}));
    assert_eq!(berth.sh("one", "cat ~/dev/x").ok(), "x");
    wait_until_all_have_moved(&berth);
    assert_eq!(describe(&home(&berth, "one/home")), homes["one/home"]);
}

#[test]
fn the_database_from_before_the_upgrade_can_be_put_back_after_the_move() {
    let mut berth = released(Engine::shared(Kind::Docker)).started();
    berth.sh("one", "echo old > ~/note").ok();
    upgrade(&mut berth);
    berth.sh("one", "echo new >> ~/note").ok();
    wait_until_all_have_moved(&berth);
    berth.shut_down();
    remove_database(&berth);
    fs::rename(
        berth.state.join("berth.db.v1"),
        berth.state.join("berth.db"),
    )
    .unwrap();
    berth.serve();
    assert_eq!(berth.once_served("one", "cat ~/note"), "old\nnew");
}

#[test]
fn a_disk_that_is_too_small_loses_nothing_and_the_remedy_works() {
    let mut berth = released(Engine::shared(Kind::Docker)).started();
    berth.declare("many", json!({}));
    berth.sh("one", FILL).ok();
    berth.sh("many", "cd; touch $(seq 100)").ok();
    let homes = describe_volumes(&berth);
    let disk = SmallDisk::at(berth.path("disk"), "1m");
    disk.hold_files(50);
    berth
        .env
        .push(("BERTH_HOMES_DIR", disk.0.join("homes").into()));

    upgrade(&mut berth);
    eventually("each move has been tried", || {
        berth.events().matches("HomeNotMoved").count() == 2
    });
    assert_contains!(berth.events(), "it takes 2.", "No space left");
    assert_contains!(
        berth.cli("doctor").outcome().stdout,
        "berth storage move --homes"
    );
    assert_eq!(describe_volumes(&berth), homes);
    assert!(!disk.0.join("homes/many/home.partial").exists());
    assert_eq!(berth.sh("many", "ls ~ | wc -l").ok(), "100");

    berth.shut_down();
    berth.cli("storage move --homes larger").ok();
    berth
        .env
        .push(("BERTH_HOMES_DIR", berth.path("larger").into()));
    berth.serve();
    wait_until_all_have_moved(&berth);
    for (folder, before) in &homes {
        assert_eq!(
            &describe(&berth.path("larger").join(folder)),
            before,
            "{folder}"
        );
    }
}

#[test]
fn a_home_that_is_left_on_the_earlier_engine_is_neither_replaced_nor_called_purged() {
    let mut berth = released(Engine::shared(Kind::DockerThroughGroup));
    reach_both_engines(&mut berth);
    berth.serve();
    berth.runtime(json!({"engine": "docker"}));
    for name in ["one", "deleted"] {
        berth.declare(name, json!({}));
        berth.once_served(name, "echo kept > ~/note");
    }
    berth.cli("delete conversation deleted").ok();
    berth.runtime(json!({"engine": "podman"}));

    upgrade(&mut berth);
    wait_for_progress(&berth, "is on docker");
    assert_contains!(berth.refusal("one"), "HomeMissing", "is on docker");
    let purge = berth.cli("storage purge deleted --yes").outcome();
    assert_eq!(purge.code, 3, "{purge:?}");
    assert_eq!(unmoved(&berth), ["deleted/home", "one/home"]);

    berth.runtime(json!({"engine": "docker"}));
    assert_eq!(berth.once_served("one", "cat ~/note"), "kept");
    wait_until_all_have_moved(&berth);
    assert_eq!(berth.homes().len(), 1);
}

mod crashes {
    use super::*;
    use crate::crashes::at_every_step;

    on_each_way_to_a_volume!(a_move_that_is_killed_is_finished_by_the_next_start);

    /// The steps count from the first start of this version, so they include the database's migration.
    fn a_move_that_is_killed_is_finished_by_the_next_start(engine: &Engine) {
        at_every_step(25, |step| {
            let mut berth = released(engine).started();
            berth
                .sh(
                    "one",
                    "cd; mkdir dev; echo x > dev/x; ln -s dev/x link; chmod 500 dev",
                )
                .ok();
            let before = describe(&volumes(&berth)["one/home"]);
            stop_the_release(&mut berth);

            let held = format!(
                "read -r _; exec {} serve 2>/dev/null",
                berth.binary.display()
            );
            let mut daemon = Job::spawn(berth.command("sh").args(["-c", &held]));
            let tracer = tracer::kill_at(step, daemon.child.id());
            daemon.say("");
            eventually("the daemon is killed, or has moved the HOME", || {
                tracer.is_finished()
                    || berth
                        .cli("get runtime default -o json")
                        .outcome()
                        .stdout
                        .contains("no HOME is left")
            });
            daemon.signal("KILL");
            let has_crashed = tracer.join().unwrap();
            drop(daemon);

            berth.serve();
            wait_until_all_have_moved(&berth);
            assert_eq!(describe(&home(&berth, "one/home")), before, "step {step}");
            assert_eq!(berth.sh("one", "cat ~/link").ok(), "x", "step {step}");
            let left = Command::new("ls").arg("-A").arg(home(&berth, "one")).ok();
            assert_eq!(left, "home\nowner.json", "step {step}");
            ((), has_crashed)
        });
    }
}
