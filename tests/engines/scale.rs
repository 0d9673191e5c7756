//! More HOMEs than rootless Podman has locks for, if each took two. `./dev test-scale` runs this.

use std::time::Instant;

use crate::support::*;

const CONVERSATIONS: usize = 1100;
const AT_ONCE: usize = 4;

#[test]
fn each_of_1100_conversations_gets_a_home_and_is_measured_and_backed_up() {
    let engine = Engine::start(Kind::PodmanWithDefaultLocks);
    let berth = Berth::start(&engine);
    let names: Vec<String> = (0..CONVERSATIONS).map(|it| format!("c{it}")).collect();
    let conversation = |name: &String| record("Conversation", name, json!({"platform": "slack"}));
    berth.apply(&names.iter().map(conversation).collect::<Vec<_>>());

    let began = Instant::now();
    thread::scope(|scope| {
        for share in names.chunks(CONVERSATIONS / AT_ONCE) {
            let api = berth.api();
            scope.spawn(move || {
                for name in share {
                    let request = json!({"command": ["sh", "-c", "hostname > ~/note"]});
                    let answer = api.post(&format!("conversations/{name}/exec"), request);
                    assert_eq!(answer["exitCode"], 0, "{name}: {answer}");
                }
            });
        }
    });
    println!("{CONVERSATIONS} first turns took {:.0?}", began.elapsed());
    let pid = fs::read_to_string(engine.dir.join("engine/pid")).unwrap();
    let locks = format!(
        "/proc/{}/root/dev/shm/libpod_rootless_lock_{}",
        pid.trim(),
        engine.uid
    );
    assert!(Path::new(&locks).exists(), "Podman uses other locks");

    let usage = items(&berth.api().get("storage/usage")["items"]);
    let measured = usage.iter().filter(|it| it["home"].as_u64() > Some(0));
    assert_eq!(measured.count(), CONVERSATIONS);

    berth.cli("backup backup").ok();
    berth.command("tar").args(["--zstd", "-xf", "backup"]).ok();
    for name in &names {
        let note = berth.path(&format!("conversations/{name}/home/note"));
        assert_eq!(fs::read_to_string(note).unwrap().trim(), name);
    }
    assert_eq!(berth.sh("c0", "cat ~/note").ok(), "c0");
}
