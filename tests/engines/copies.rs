//! Rule 10: a copy is whole, or says that it is not.

use std::{
    io::{Read, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::SystemTime,
};

use crate::{
    backup::fresh,
    support::*,
    trees::{Listing, make_awkward},
};

on_every_engine!(
    awkward_trees_come_back_identical_here_and_on_another_engine,
    a_run_that_keeps_changing_files_costs_no_other_file_and_goes_on,
    a_database_that_is_being_written_is_copied_at_one_instant,
    a_paused_run_says_why_and_goes_on,
    a_forced_stop_lets_no_turn_into_the_copy,
    what_a_backup_lacks_is_named_and_spoils_nothing_else,
);

/// A backup copies files this old before it pauses their conversation, and newer ones during the pause.
const SETTLING_SECONDS: f64 = 3.0;

/// Where a conversation's HOME is on this machine.
fn home(berth: &Berth, conversation: &str) -> PathBuf {
    let Some(cluster) = &berth.engine.cluster else {
        return berth.state.join("homes").join(conversation).join("home");
    };
    let selector = format!(
        "berth.install={},berth.conversation={conversation}",
        berth.install
    );
    let claims = cluster.list("persistentvolumeclaims", &selector);
    let is_home = |claim: &&Value| text(&claim["metadata"]["name"]).contains("-home-");
    cluster
        .folder_of(claims.iter().find(is_home).unwrap())
        .unwrap()
}

fn trees(berth: &Berth) -> [PathBuf; 2] {
    [home(berth, "one"), berth.workspace("one")]
}

/// Fills the HOME and the workspace of `one`. `BERTH_SEED` picks other trees than the usual ones.
fn fill_awkwardly(berth: &Berth, usual_seed: u64) -> [Listing; 2] {
    let chosen = std::env::var("BERTH_SEED").ok();
    let seed = chosen.as_ref().map_or(usual_seed, |it| it.parse().unwrap());
    berth.cli("wake one").ok();
    let [home, workspace] = trees(berth);
    make_awkward(&home, seed);
    make_awkward(&workspace, !seed);
    let listings = [home, workspace].map(|tree| Listing::of(&tree, None));
    if chosen.is_none() {
        for listing in &listings {
            listing.assert_awkward();
        }
    }
    listings
}

#[track_caller]
fn assert_holds(berth: &Berth, wanted: &[Listing; 2], except: Option<&str>, what: &str) {
    for (tree, wanted) in trees(berth).iter().zip(wanted) {
        let what = format!("{what}, in {}", tree.display());
        wanted.assert_same(&Listing::of(tree, except), &what);
    }
}

fn awkward_trees_come_back_identical_here_and_on_another_engine(engine: &Engine) {
    let berth = Berth::start(engine);
    let original = fill_awkwardly(&berth, 1 + u64::from(engine.is_podman));
    sleep(SETTLING_SECONDS);
    berth.cli("backup backup").ok();
    assert_holds(&berth, &original, None, "after the backup");

    berth.sh("one", "touch stray ~/stray").ok();
    berth.cli("restore backup --yes").ok();
    berth.sh("one", "true").ok();
    assert_holds(&berth, &original, None, "restored in place");

    let other = fresh(engine.other(), &berth);
    other.cli("restore backup").ok();
    other.sh("one", "true").ok();
    assert_holds(&other, &original, None, "on the other engine");

    other.cli("backup backup --yes").ok();
    let archive = fs::File::open(other.path("backup")).unwrap();
    berth.cli("restore - --yes").stdin(archive).ok();
    assert_holds(&berth, &original, None, "back from the other engine");
}

/// In each tree, step N moves `old/N` to `new/N`, adds a line to it, removes the one before it, and logs N.
const CHURN: &str = "n=0; until [ -e /tmp/enough ]; do n=$((n+1)); for tree in ~ .; do
        [ -e $tree/churn/old/$n ] || echo > $tree/churn/old/$n
        mv $tree/churn/old/$n $tree/churn/new/$n; echo $n >> $tree/churn/new/$n; rm -f $tree/churn/new/$((n-1))
        mkdir $tree/churn-$n; echo > $tree/churn-$n/file; rm -r $tree/churn-$n
        echo $n >> $tree/churn/log
    done; usleep 5000; done; echo finished";
const OLD_FILES: usize = 1000;

fn steps_logged(tree: &Path) -> usize {
    let log = fs::read_to_string(tree.join("churn/log")).unwrap_or_default();
    log.lines().count()
}

/// Fails unless the tree is as [`CHURN`] left it at some instant.
fn assert_is_of_one_instant(tree: &Path) {
    let done = steps_logged(tree);
    let numbers_in = |folder: &str| -> Vec<usize> {
        let entries = fs::read_dir(tree.join("churn").join(folder)).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name());
        names
            .map(|name| name.to_str().unwrap().parse().unwrap())
            .collect()
    };
    let (old, new) = (numbers_in("old"), numbers_in("new"));
    assert!(old.iter().all(|number| *number > done), "{done}: {old:?}");
    assert!((done + 2..=OLD_FILES).all(|number| old.contains(&number)));
    let is_current = |number: &usize| [done, done + 1].contains(number);
    assert!(
        !new.is_empty() && new.iter().all(is_current),
        "{done}: {new:?}"
    );
}

fn a_run_that_keeps_changing_files_costs_no_other_file_and_goes_on(engine: &Engine) {
    let berth = Berth::start(engine);
    let untouched = fill_awkwardly(&berth, 3 + u64::from(engine.is_podman));
    let prepare = format!(
        "for tree in ~ .; do mkdir -p $tree/churn/old $tree/churn/new
            for n in $(seq {OLD_FILES}); do echo > $tree/churn/old/$n; done
        done"
    );
    berth.sh("one", &prepare).ok();
    sleep(SETTLING_SECONDS);
    let mut run = Job::spawn(&mut berth.sh("one", CHURN));
    let workspace = berth.workspace("one");
    let wait_for_a_step = || {
        let before = steps_logged(&workspace);
        eventually("the run goes on", || steps_logged(&workspace) > before);
    };

    let mut other = Berth::new(engine.other());
    other.serve();
    for round in 1..=3 {
        wait_for_a_step();
        berth.cli("backup backup --yes").ok();
        let archive = fs::File::open(berth.path("backup")).unwrap();
        other.cli("restore - --yes").stdin(archive).ok();
        assert_holds(
            &other,
            &untouched,
            Some("churn"),
            &format!("backup {round}"),
        );
        let [home, workspace] = trees(&other);
        assert_is_of_one_instant(&home);
        assert_is_of_one_instant(&workspace);
        let ahead = steps_logged(&home) as i64 - steps_logged(&workspace) as i64;
        assert!([0, 1].contains(&ahead), "HOME is {ahead} steps ahead");
    }
    wait_for_a_step();
    berth.sh("one", "touch /tmp/enough").ok();
    assert_eq!(run.ok(), "finished");
}

/// Each transaction moves an amount between rows all over the file, so the total stays 0.
fn a_database_that_is_being_written_is_copied_at_one_instant(engine: &Engine) {
    const CREATE: &str = "CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance, filler); CREATE INDEX by_balance ON accounts (balance);
        INSERT INTO accounts SELECT value, 0, zeroblob(2000) FROM generate_series(1, 2000);";
    const TRANSFER: &str = "BEGIN; UPDATE accounts SET balance = balance + 1 WHERE id % 100 = 1; \
        UPDATE accounts SET balance = balance - 1 WHERE id % 100 = 50; COMMIT;";
    let berth = Berth::start(engine);
    let sqlite = berth.lend("sqlite3", "one");
    // One has a rollback journal. The other has a write-ahead log, and is written through a memory map.
    let script = format!(
        "{sqlite} ~/journal.db '{CREATE}'; {sqlite} ~/wal.db 'PRAGMA journal_mode = WAL; {CREATE}' >/dev/null
        for db in journal wal; do
            yes '{TRANSFER}' | {sqlite} -bail -cmd 'PRAGMA synchronous = OFF; PRAGMA mmap_size = 100000000' ~/$db.db >/dev/null &
        done
        echo writing; read -r _; pidof yes | wc -w"
    );
    let mut run = Job::spawn(&mut berth.sh("one -i", &script));
    assert_eq!(run.line(), "writing", "{:?}", run.outcome());

    let mut other = Berth::new(engine.other());
    other.serve();
    let transfers_in = |file: &str| -> i64 {
        let database = rusqlite::Connection::open(home(&other, "one").join(file)).unwrap();
        let query = "SELECT (SELECT * FROM pragma_integrity_check), sum(balance), max(balance) FROM accounts";
        let (integrity, total, transfers): (String, i64, i64) =
            database.query_row(query, [], |row| row.try_into()).unwrap();
        assert_eq!((&*integrity, total), ("ok", 0), "{file}");
        transfers
    };
    let (mut latest, mut newer_copies) = ([0, 0], 0);
    eventually("three backups have each caught newer transfers", || {
        berth.cli("backup backup --yes").ok();
        let archive = fs::File::open(berth.path("backup")).unwrap();
        other.cli("restore - --yes").stdin(archive).ok();
        let now = ["journal.db", "wal.db"].map(transfers_in);
        newer_copies += u32::from(now[0] > latest[0] && now[1] > latest[1]);
        latest = now;
        newer_copies == if engine.is_cluster() { 1 } else { 3 }
    });
    run.say("");
    assert_eq!(run.line(), "2", "both writers are still at work");
}

#[test]
fn make_rebuilds_a_source_that_was_edited_in_the_second_of_its_build() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    berth.cli("wake one").ok();
    let (workspace, make) = (berth.workspace("one"), |berth: &Berth| {
        Command::new("make")
            .current_dir(berth.workspace("one"))
            .args(["--silent", "edited.out", "unchanged.out"])
            .ok()
    });
    fs::write(workspace.join("Makefile"), "%.out: %.in\n\techo $@\n").unwrap();
    let fractions = [
        ("unchanged.in", 1),
        ("unchanged.out", 2),
        ("edited.out", 2),
        ("edited.in", 3),
    ];
    for (file, nanoseconds) in fractions {
        let time = SystemTime::UNIX_EPOCH + std::time::Duration::new(1_700_000_000, nanoseconds);
        let file = fs::File::create(workspace.join(file)).unwrap();
        file.set_modified(time).unwrap();
    }
    berth.cli("backup backup").ok();
    let other = fresh(berth.engine, &berth);
    other.cli("restore backup").ok();
    assert_eq!([make(&berth), make(&other)], ["edited.out"; 2]);
}

#[test]
fn a_sparse_gigabyte_is_restored_to_a_small_disk() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let write = "echo first > ~/sparse; truncate -s 1073741819 ~/sparse; echo last >> ~/sparse";
    berth.sh("one", write).ok();
    berth.cli("backup backup").ok();

    let mut other = Berth::new(berth.engine);
    let disk = SmallDisk::at(other.path("disk"), "8m");
    other
        .env
        .push(("BERTH_HOMES_DIR", disk.0.join("homes").into()));
    other.serve();
    other.cli("restore").arg(berth.path("backup")).ok();
    let read = "stat -c %s ~/sparse; head -c 6 ~/sparse; tail -c 5 ~/sparse";
    assert_eq!(other.sh("one", read).ok(), "1073741824\nfirst\nlast");
    assert!(disk.0.join("homes/one/home/sparse").exists());
}

/// A backup that has paused `one`, and cannot go on because nobody reads its archive.
struct StalledBackup {
    curl: Child,
    archive: fs::File,
}

impl StalledBackup {
    /// `run` is live in `one`.
    fn start(berth: &Berth, run: &str) -> Self {
        // This is more than the daemon holds in memory, and comes first in the workspace.
        let mut large = fs::File::create(berth.workspace("one").join("a-large-file")).unwrap();
        large.write_all(&vec![0; 70 << 20]).unwrap();
        let mut curl = berth.api().curl("GET", "backup");
        let mut backup = Self {
            curl: curl.stdout(Stdio::piped()).spawn().unwrap(),
            archive: fs::File::create(berth.path("backup.tar")).unwrap(),
        };
        while berth.status(run)["paused"].is_null() {
            // A file that keeps changing is copied during the pause.
            large.set_modified(SystemTime::now()).unwrap();
            assert!(backup.read(256 << 10) > 0, "the run was never paused");
        }
        backup.read(1 << 20);
        backup
    }

    fn read(&mut self, most: u64) -> u64 {
        let stdout = self.curl.stdout.as_mut().unwrap();
        std::io::copy(&mut stdout.take(most), &mut self.archive).unwrap()
    }

    /// Reads the rest into `backup.tar`.
    fn finish(mut self) {
        self.read(u64::MAX);
        assert!(self.curl.wait().unwrap().success());
    }
}

fn the_only_run(berth: &Berth) -> String {
    let runs = items(&berth.api().get("runs")["items"]);
    assert_eq!(runs.len(), 1);
    format!("runs/{}", text(&runs[0]["metadata"]["name"]))
}

fn tar(berth: &Berth, arguments: &str) -> String {
    berth.command("tar").args(arguments.split(' ')).ok()
}

fn a_paused_run_says_why_and_goes_on(engine: &Engine) {
    let berth = Berth::start(engine);
    let in_a_terminal = format!(
        "{} run one -- sh -c 'echo started; until [ -e enough ]; do echo >> ticks; usleep 20000; done; echo finished'",
        engine.binary().display()
    );
    let mut script = berth.command("script");
    let mut owner = Job::spawn(script.args(["-qec", &in_a_terminal, "/dev/null"]));
    while !owner.line().ends_with("started") {
        assert!(owner.child.try_wait().unwrap().is_none());
    }
    let (run, workspace) = (the_only_run(&berth), berth.workspace("one"));

    let backup = StalledBackup::start(&berth, &run);
    let why = "a backup is copying the conversation's files";
    assert_eq!(berth.status(&run)["paused"], why);
    let ticks = || fs::read(workspace.join("ticks")).unwrap_or_default().len();
    let before = ticks();
    sleep(0.5);
    assert_eq!(ticks(), before);
    backup.finish();

    eventually("the run goes on", || {
        ticks() > before && berth.status(&run)["paused"].is_null()
    });
    fs::write(workspace.join("enough"), "").unwrap();
    assert_contains!(owner.ok(), why, "finished");
    assert_eq!(tar(&berth, "-xOf backup.tar notes.json"), "[]");
}

fn a_forced_stop_lets_no_turn_into_the_copy(engine: &Engine) {
    let berth = Berth::start(engine);
    let mut job = Job::start(&berth, "one", "true");
    let backup = StalledBackup::start(&berth, &the_only_run(&berth));
    let mut stop = Job::spawn(&mut berth.cli("stop one --force"));
    assert_ne!(job.outcome().code, 0);
    let turn = format!("runs/{}", berth.detach("one", "touch intruder"));
    sleep(1.0);
    assert!(berth.status(&turn)["startedAt"].is_null());

    backup.finish();
    stop.ok();
    berth.wait_for(&turn, "Exited");
    assert!(!tar(&berth, "-tf backup.tar").contains("intruder"));
}

fn what_a_backup_lacks_is_named_and_spoils_nothing_else(engine: &Engine) {
    let berth = Berth::start(engine);
    let names = ["lost", "one", "whole"];
    let write = |name: &str, text: &str| {
        let script = format!("echo {text} | tee a z ~/a > ~/z");
        berth.sh(name, &script).ok();
    };
    let read = |berth: &Berth, name: &str| berth.sh(name, "cat a z ~/a ~/z | uniq").ok();
    for name in names {
        berth.declare(name, json!({}));
        write(name, "old");
    }
    berth.cli("stop lost").ok();
    if engine.is_cluster() {
        let is_lost = |claim: &String| claim.contains("lost");
        let claim = berth.homes().into_iter().find(is_lost).unwrap();
        engine.cli(&format!("delete pvc {claim}")).ok();
    } else {
        fs::remove_dir_all(home(&berth, "lost")).unwrap();
    }
    Command::new("mknod")
        .arg(home(&berth, "one").join("device"))
        .args(["c", "1", "3"])
        .ok();
    let assert_names_all = |said: String| {
        assert_contains!(
            said,
            "conversations/lost/home is left out",
            "conversations/one/home/device is left out"
        );
        assert!(!said.contains("conversations/whole"), "{said}");
    };
    assert_names_all(berth.cli("backup backup").fails(3));
    assert_names_all(tar(&berth, "--zstd -xOf backup notes.json"));

    write("one", "new");
    write("whole", "new");
    let refusal = berth.cli("restore backup --yes").fails(1);
    assert_contains!(refusal, "--allow-incomplete");
    assert_names_all(refusal);
    assert_eq!([read(&berth, "one"), read(&berth, "whole")], ["new"; 2]);
    berth.cli("restore backup --yes --conversation whole").ok();
    assert_eq!([read(&berth, "one"), read(&berth, "whole")], ["new", "old"]);
    assert_names_all(
        berth
            .cli("restore backup --yes --allow-incomplete")
            .fails(3),
    );
    assert_eq!(read(&berth, "one"), "old");

    // Nothing is replaced in a new install, so it needs no leave.
    let other = fresh(engine.other(), &berth);
    assert_names_all(other.cli("restore backup").fails(3));
    assert_eq!([read(&other, "one"), read(&other, "whole")], ["old"; 2]);
}

#[test]
fn a_file_of_another_account_is_named() {
    let berth = Berth::start(Engine::shared(Kind::Podman));
    berth.sh("one", "echo kept > z").ok();
    let foreign = berth.workspace("one").join("foreign");
    fs::write(&foreign, "").unwrap();
    Command::new("chmod").arg("600").arg(foreign).ok();
    assert_contains!(
        berth.cli("backup backup").fails(3),
        "conversations/one/workspace/foreign is left out: it belongs to another account"
    );
    let kept = tar(&berth, "--zstd -xOf backup conversations/one/workspace/z");
    assert_eq!(kept, "kept");
}

#[test]
fn a_conversation_that_cannot_be_paused_is_named_and_copied_with_the_others() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    berth.declare("two", json!({}));
    for name in ["one", "two"] {
        berth.sh(name, &format!("echo {name} > ~/note")).ok();
    }
    let job = Job::start(&berth, "one", "echo finished");
    let container = berth.container("one");
    berth.engine.signal(&container, "STOP");
    let said = berth.cli("backup backup").fails(3);
    berth.engine.signal(&container, "CONT");
    assert_contains!(said, "one: its files may be from different moments");
    assert!(!said.contains("two:"), "{said}");
    let notes = "--zstd -xOf backup conversations/one/home/note conversations/two/home/note";
    assert_contains!(tar(&berth, notes), "one", "two");
    assert_eq!(job.finish(), "finished");
}
