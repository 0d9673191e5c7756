//! Steady turns and spec edits, while the daemon is killed, the engine restarts and containers are killed.
//!
//! It is judged by the engine's own events and by a ledger in each HOME. `./dev soak` runs it for longer.

use std::{
    collections::{BTreeMap, HashSet},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

use crate::support::*;

const CONVERSATIONS: usize = 200;
const CAP: usize = 8;
/// How long the harm of a fault may take to show.
const AFTERMATH: Duration = Duration::from_secs(5);

#[test]
fn docker() {
    soak(Kind::Docker);
}

#[test]
fn podman() {
    soak(Kind::Podman);
}

struct Turn {
    conversation: String,
    token: String,
    span: (Instant, Instant),
    outcome: Outcome,
}

/// Something that may end runs: in one conversation, or with `None` in all.
struct Harm {
    conversation: Option<String>,
    span: (Instant, Instant),
}

struct Soak<'a> {
    engine: &'a Engine,
    berth: RwLock<Berth<'a>>,
    is_over: AtomicBool,
    turns: Mutex<Vec<Turn>>,
    harms: Mutex<Vec<Harm>>,
}

fn conversation(index: usize, pids: u32) -> Value {
    record(
        "Conversation",
        &format!("c{index}"),
        json!({"platform": "slack", "idleTimeout": "5s", "limits": {"pids": pids}}),
    )
}

/// Most turns go to a few conversations, as in a real gateway.
fn pick(rng: &mut Rng) -> usize {
    let among = if rng.u8(..4) == 0 { CONVERSATIONS } else { CAP };
    rng.usize(..among)
}

impl Soak<'_> {
    fn take_turns(&self, mut rng: Rng) {
        while !self.is_over.load(Relaxed) {
            let (conversation, token) = (
                format!("c{}", pick(&mut rng)),
                format!("{:016x}", rng.u64(..)),
            );
            let script = format!(
                "echo {token} >> ~/ledger || exit; echo {token}; usleep {}; echo {token}",
                rng.u32(..800_000)
            );
            let (mut command, began) =
                (self.berth.read().sh(&conversation, &script), Instant::now());
            let outcome = command.outcome();
            sleep(if outcome.code == 0 { 0.0 } else { 0.2 });
            self.turns.lock().push(Turn {
                conversation,
                token,
                span: (began, Instant::now()),
                outcome,
            });
        }
    }

    fn whole_turns(&self) -> usize {
        self.turns
            .lock()
            .iter()
            .filter(|turn| turn.outcome.code == 0)
            .count()
    }

    /// The most containers that the engine ever had running.
    fn watch_the_cap(&self) -> usize {
        let mut most = 0;
        while !self.is_over.load(Relaxed) {
            let (install, mut up) = (self.berth.read().install.clone(), HashSet::new());
            for (id, is_up) in self.engine.ups_and_downs(&install) {
                _ = if is_up { up.insert(id) } else { up.remove(&id) };
                most = most.max(up.len());
            }
            sleep(0.1);
        }
        most
    }

    /// Does one bad thing, and says which.
    fn disturb(&self, round: usize, rng: &mut Rng) -> &'static str {
        let (began, victim) = (Instant::now(), rng.usize(..CAP));
        let harm = |conversation| {
            self.harms.lock().push(Harm {
                conversation,
                span: (began, Instant::now()),
            })
        };
        match round % 4 {
            _ if round % 60 == 7 => {
                self.engine.restart();
                harm(None);
                "engine restarts"
            }
            0 | 2 => {
                self.berth.write().restart();
                "kills of the daemon"
            }
            1 => {
                self.berth
                    .read()
                    .apply(&[conversation(victim, rng.u32(100..200))]);
                "spec edits"
            }
            _ => {
                for id in self
                    .berth
                    .read()
                    .containers(&format!("c{victim}"), "running")
                {
                    self.engine
                        .api()
                        .send("POST", &format!("/containers/{id}/kill"), None);
                }
                harm(Some(format!("c{victim}")));
                "kills of a container"
            }
        }
    }

    /// A turn that has begun ends well, unless its container was ended from outside.
    fn judge(
        &self,
        Turn {
            conversation,
            token,
            span,
            outcome,
        }: &Turn,
    ) {
        let is_excuse = |harm: &Harm| {
            harm.conversation
                .as_ref()
                .is_none_or(|harmed| harmed == conversation)
                && harm.span.0 <= span.1
                && span.0 <= harm.span.1 + AFTERMATH
        };
        let is_whole = outcome.code == 0 && outcome.stdout == format!("{token}\n{token}\n");
        let never_began = outcome.code == 125 && outcome.stdout.is_empty();
        let is_excused = outcome.code != 0 && self.harms.lock().iter().any(is_excuse);
        assert!(
            is_whole || never_began || is_excused,
            "{conversation}: {outcome:?}"
        );
    }
}

fn soak(kind: Kind) {
    let seconds =
        std::env::var("BERTH_SOAK_SECONDS").map_or(15, |seconds| seconds.parse().unwrap());
    let engine = Engine::start(kind);
    let berth = Berth::new(&engine).with("--resync 5s").started();
    berth.runtime(json!({"maxRunning": CAP}));
    berth.apply(
        &(0..CONVERSATIONS)
            .map(|index| conversation(index, 256))
            .collect::<Vec<_>>(),
    );
    let (is_over, turns, harms) = Default::default();
    let soak = Soak {
        engine: &engine,
        berth: berth.into(),
        is_over,
        turns,
        harms,
    };

    let mut counts = BTreeMap::<&str, usize>::new();
    let most = thread::scope(|scope| {
        let soak = &soak;
        let watcher = scope.spawn(|| soak.watch_the_cap());
        let talkers: Vec<_> = (0..6)
            .map(|seed| scope.spawn(move || soak.take_turns(Rng::with_seed(seed))))
            .collect();
        let disturbed = scope.spawn(|| {
            let (began, mut rng) = (Instant::now(), Rng::with_seed(99));
            for round in
                (0..).take_while(|round| *round < 10 || began.elapsed().as_secs() < seconds)
            {
                let before = soak.whole_turns();
                sleep(rng.f64() * 2.0);
                eventually("a turn has come through since the last fault", || {
                    soak.whole_turns() > before
                });
                *counts.entry(soak.disturb(round, &mut rng)).or_default() += 1;
            }
        });
        let disturbed = disturbed.join();
        soak.is_over.store(true, Relaxed);
        for talker in talkers {
            talker.join().unwrap();
        }
        // That also ends the stream of events.
        engine.restart();
        disturbed.and(watcher.join()).unwrap()
    });
    assert!((1..=CAP).contains(&most), "the engine had {most} running");

    let (berth, turns) = (soak.berth.read(), soak.turns.lock());
    // Each kill has reset the daemon's memory, so a leak shows only over a stretch without any.
    let resident = |turns: u64| {
        let mut curl = berth
            .api()
            .curl("POST", &format!("conversations/c0/exec?turn=[1-{turns}]"));
        assert_contains!(
            curl.args(["--no-globoff", "--data", r#"{"command": ["true"]}"#])
                .ok(),
            r#""exitCode":0"#
        );
        let status = fs::read_to_string(format!("/proc/{}/status", berth.pid())).unwrap();
        status
            .split_once("RssAnon:")
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let (before, after) = (resident(2 * seconds), resident(5 * seconds));
    assert!(
        after < before + 4096,
        "the daemon grew from {before} to {after} KiB"
    );
    for turn in turns.iter() {
        soak.judge(turn);
    }
    let mut ledgers = BTreeMap::new();
    for Turn {
        conversation,
        token,
        outcome,
        ..
    } in turns.iter()
    {
        let ledger = ledgers
            .entry(conversation)
            .or_insert_with(|| berth.once_served(conversation, "touch ~/ledger; cat ~/ledger"));
        let written = ledger.matches(token.as_str()).count();
        assert!(
            written <= 1 && (written == 1 || outcome.stdout.is_empty()),
            "{conversation} has {token} {written} times"
        );
        *counts
            .entry(if outcome.code == 0 {
                "whole turns"
            } else {
                "refused or lost turns"
            })
            .or_default() += 1;
    }

    println!(
        "{kind:?}: {counts:?}, in {} conversations, with at most {most} running",
        ledgers.len()
    );

    for index in 0..CONVERSATIONS {
        drop(
            berth
                .api()
                .send("DELETE", &format!("conversations/c{index}"), None),
        )
    }
    eventually("no container is left", || berth.all_containers().is_empty());
    // The folder of a create that was cut short is kept for a while, in case that create still succeeds.
    eventually("no socket is left", || {
        let folders = fs::read_dir(berth.state.join("containers"))
            .unwrap()
            .flatten();
        let age = |folder: fs::DirEntry| {
            fs::File::open(folder.path())?.set_modified(std::time::UNIX_EPOCH)
        };
        folders.map(age).collect::<Vec<_>>().is_empty()
    });
    eventually("no descriptor is left", || {
        fs::read_dir(format!("/proc/{}/fd", berth.pid()))
            .unwrap()
            .count()
            < 40
    });
    assert_eq!(berth.homes().len(), ledgers.len());
    let database = rusqlite::Connection::open(berth.state.join("berth.db")).unwrap();
    let rows = |table: &str| {
        database
            .query_row(&format!("SELECT count(*) FROM {table}"), [], |row| {
                row.get::<_, u32>(0)
            })
            .unwrap()
    };
    let tables = [
        "activity",
        "objects WHERE resource NOT IN ('runs', 'events')",
        "objects WHERE body ->> '$.status.phase' IN ('Queued', 'Running')",
        "owners WHERE trees != '[]'",
    ];
    eventually(
        "no row is left but those of the Runtime, `one`, the HOMEs and a bounded history",
        || tables.map(rows) == [0, 2, 0, ledgers.len() as u32] && rows("objects") <= 3002,
    );
    println!(
        "{kind:?}: {} rows; {before} KiB, and {after} KiB after {} more turns",
        rows("objects"),
        5 * seconds
    );
}
