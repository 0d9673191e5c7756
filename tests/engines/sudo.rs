//! Sudo threads.

use crate::support::*;

on_both_engines!(
    only_an_admins_turn_in_a_slack_sudo_thread_reaches_the_host,
    a_host_run_is_clean_takes_no_slot_and_outlives_the_daemon,
    a_thread_with_work_cannot_be_switched_even_in_a_race,
    the_sender_is_checked_when_the_run_starts,
    only_the_threads_history_is_carried_both_ways,
    a_failed_carry_leaves_the_thread_switched_and_fresh,
);

pub const ADMIN: &str = "one --thread t --as slack:ADMIN";
pub const SESSION: &str = "11111111-2222-3333-4444-555555555555";
const OTHER: &str = "99999999-2222-3333-4444-555555555555";

fn set_admins(berth: &Berth, more: Value) {
    berth.runtime(merged(
        json!({"admins": ["slack:ADMIN", "teams:ADMIN"]}),
        more,
    ));
}

pub fn start(engine: &Engine) -> Berth<'_> {
    let mut berth = Berth::new(engine).with("--listen 127.0.0.1:0");
    berth.env.push(("DAEMON_SECRET", "secret".into()));
    let berth = berth.started();
    set_admins(&berth, json!({}));
    berth
}

fn switch(berth: &Berth, verb: &str) -> String {
    berth.cli(&format!("sudo {verb} {ADMIN}")).ok()
}

fn only_an_admins_turn_in_a_slack_sudo_thread_reaches_the_host(engine: &Engine) {
    let berth = start(engine);
    berth.declare("two", json!({"platform": "teams", "admin": true}));
    let connector = |name, platforms: &[&str], speaks| {
        berth.connector(
            name,
            json!({"platforms": platforms, "speaksForAdmins": speaks}),
        )
    };
    let callers = [
        ("operator", berth.api()),
        ("trusted", connector("trusted", &["slack", "teams"], true)),
        ("plain", connector("plain", &["slack", "teams"], false)),
        ("teams", connector("teams", &["teams"], true)),
    ];
    let senders = [
        json!("slack:ADMIN"),
        json!("slack:MEMBER"),
        json!("teams:ADMIN"),
        Value::Null,
    ];
    let is_entitled = |caller: &str, conversation: &str, sender: &Value| {
        ["operator", "trusted"].contains(&caller)
            && conversation == "one"
            && sender == "slack:ADMIN"
    };
    let cases = || {
        callers
            .iter()
            .flat_map(|caller| ["one", "two"].map(|conversation| (caller, conversation)))
            .flat_map(|case| senders.iter().map(move |sender| (case, sender)))
    };

    for (((caller, api), conversation), sender) in cases() {
        let (code, _) = api.send(
            "POST",
            &format!("conversations/{conversation}/thread/sudo"),
            Some(json!({"thread": "on", "sender": sender, "sudo": true})),
        );
        assert_eq!(
            code == 200,
            is_entitled(caller, conversation, sender),
            "{caller} switches {conversation} for {sender}: {code}"
        );
    }
    // Only the host has the engine's folder, so the run itself says where it is.
    let probe = json!([
        "sh",
        "-c",
        format!(
            "test -e {} && echo host || echo container",
            engine.binary().display()
        )
    ]);
    for (((caller, api), conversation), sender) in cases() {
        for (route, thread) in ["exec", "thread/exec"].into_iter().flat_map(|route| {
            [json!("on"), json!("off"), Value::Null].map(|thread| (route, thread))
        }) {
            let request = json!({"command": probe, "sender": sender, "thread": thread});
            let place = api
                .send(
                    "POST",
                    &format!("conversations/{conversation}/{route}"),
                    Some(request),
                )
                .1["stdout"]
                .take();
            let is_sudo = conversation == "one" && thread == "on";
            let case = format!("{caller} {conversation} {sender} {route} {thread}: {place}");
            assert_eq!(
                place == "host\n",
                is_sudo && route == "thread/exec" && is_entitled(caller, conversation, sender),
                "{case}"
            );
            assert!(
                !(is_sudo && place == "container\n"),
                "a sudo thread never uses the container: {case}"
            );
            assert!(
                is_sudo
                    || *caller != "operator"
                    || (route, &thread) == ("thread/exec", &Value::Null)
                    || place == "container\n",
                "{case}"
            );
        }
    }
    let log = berth.cli("sudo log").ok();
    assert_eq!(
        (
            log.matches(" SudoOn one ").count(),
            log.matches(" HostRun ").count()
        ),
        (1, 2),
        "{log}"
    );
    assert_contains!(
        log,
        "Refused one thread=on sender=slack:MEMBER by=connector:trusted",
        "Refused one thread=on sender=slack:ADMIN by=connector:plain"
    );
}

fn a_host_run_is_clean_takes_no_slot_and_outlives_the_daemon(engine: &Engine) {
    let mut berth = start(engine);
    set_admins(&berth, json!({"maxRunning": 1}));
    berth.declare("one", json!({"env": {"BASH_ENV": "planted"}}));
    berth.declare("two", json!({}));
    assert_contains!(switch(&berth, "on"), "on the host");
    let occupant = Job::start(&berth, "two", "true");
    let job = Job::start(
        &berth,
        &format!("{ADMIN} -e GIVEN=1"),
        "id -u; pwd; env; echo $PPID",
    );
    berth.restart();
    let seen = job.finish();
    assert!(
        seen.starts_with(&format!(
            "{}\n{}/threads/",
            engine.uid,
            berth.state.display()
        )),
        "{seen}"
    );
    assert_contains!(seen, "GIVEN=1", r#""runtime":"host""#);
    assert!(
        ["DAEMON_SECRET", "BASH_ENV", "CONTAINER_HOST", "BERTH_DIR"]
            .iter()
            .all(|name| !seen.contains(name)),
        "{seen}"
    );
    let supervisor = format!("/proc/{}/exe", seen.lines().last().unwrap());
    eventually("its supervisor has exited", || {
        fs::read_link(&supervisor).is_err()
    });

    berth
        .sh(&format!("{ADMIN} --timeout 200ms"), "sleep 900")
        .fails(124);
    assert_contains!(berth.cli("sudo status one --thread t").ok(), "sudo is on");
    occupant.finish();
}

fn a_thread_with_work_cannot_be_switched_even_in_a_race(engine: &Engine) {
    let berth = start(engine);
    set_admins(&berth, json!({"maxConcurrentRuns": 1}));
    let job = Job::start(&berth, "one --thread other", "true");
    assert_contains!(
        berth
            .cli("sudo on one --thread other --as slack:ADMIN")
            .fails(1),
        "Busy"
    );
    let queued = berth.detach(ADMIN, "true");
    assert_contains!(berth.cli(&format!("sudo on {ADMIN}")).fails(1), queued);
    job.finish();
    set_admins(&berth, json!({}));

    for round in 0..12 {
        let (api, id) = (berth.api(), format!("race-{round}"));
        let (switched, run) = thread::scope(|scope| {
            let switch = scope.spawn(|| {
                api.send(
                    "POST",
                    "conversations/one/thread/sudo",
                    Some(json!({"thread": id, "sender": "slack:ADMIN", "sudo": true})),
                )
                .0
            });
            let run = api.post(
                "conversations/one/thread/runs?settle=true",
                json!({"command": ["sleep", "900"], "thread": id, "sender": "slack:ADMIN"}),
            );
            (switch.join().unwrap(), run)
        });
        let outcome = (switched, text(&run["status"]["access"]["runtime"]));
        assert!(
            [(200, "host".into()), (409, "container".into())].contains(&outcome),
            "{outcome:?}"
        );
        api.post(
            &format!("runs/{}/kill", text(&run["metadata"]["name"])),
            json!({}),
        );
    }
}

fn the_sender_is_checked_when_the_run_starts(engine: &Engine) {
    let berth = start(engine);
    set_admins(&berth, json!({"maxConcurrentRuns": 1}));
    switch(&berth, "on");
    let warm = berth.detach(&format!("{ADMIN} -i"), "cat");
    assert_eq!(
        berth
            .api()
            .refusal("POST", &format!("runs/{warm}/park"), json!({})),
        "409 NewRunNeeded"
    );
    berth.cli(&format!("kill {warm}")).ok();
    let job = Job::start(&berth, "one", "true");
    let queued = berth.detach(&format!("{ADMIN} --background"), "touch ~/ran");
    berth.runtime(json!({"maxConcurrentRuns": 1}));
    job.finish();
    assert_contains!(
        berth.cli(&format!("attach {queued}")).fails(125),
        "Forbidden",
        "current admin"
    );
    assert_contains!(berth.sh(ADMIN, "touch ~/ran").fails(125), "current admin");
    assert!(!berth.path("ran").exists());
    assert_contains!(berth.cli("sudo log").ok(), " Refused ", "2 times");

    set_admins(&berth, json!({}));
    switch(&berth, "off");
    let parked = berth.detach(&format!("{ADMIN} -i"), "cat");
    berth.api().post(&format!("runs/{parked}/park"), json!({}));
    switch(&berth, "on");
    assert_eq!(berth.status(&format!("runs/{parked}"))["phase"], "Killed");
}

/// Sets `$C` and `$X` to where each agent keeps sessions for the working folder.
pub const FOLDERS: &str =
    "C=~/.claude/projects/$(pwd | tr -c 'A-Za-z0-9\n' -); X=~/.codex/sessions/2027/01/02";

fn only_the_threads_history_is_carried_both_ways(engine: &Engine) {
    let berth = start(engine);
    let write = format!(
        "{FOLDERS}; mkdir -p $C/{SESSION} $X; for id in {SESSION} {OTHER}; do echo inside | tee $C/$id.jsonl $X/rollout-1-$id.jsonl; done; touch $C/{SESSION}/part ~/.claude/settings.json; ln -s /etc/passwd $C/{SESSION}/link"
    );
    berth
        .sh(
            &format!("{ADMIN} --claude {SESSION} --codex {SESSION}"),
            &write,
        )
        .ok();
    assert_contains!(switch(&berth, "on"), "History: Carried");
    let transcripts = format!("$C/{SESSION}.jsonl $X/rollout-1-{SESSION}.jsonl");
    let on_host = berth.sh(ADMIN, &format!("{FOLDERS}; cat {transcripts}; echo outside | tee -a {transcripts} $C/{OTHER}.jsonl >/dev/null; find ~/.claude ~/.codex ! -type d | wc -l")).ok();
    assert_eq!(
        on_host, "inside\ninside\n4",
        "two transcripts, one part, and what the host has just written"
    );

    assert_contains!(switch(&berth, "off"), "History: Carried");
    assert_eq!(
        berth
            .sh(
                ADMIN,
                &format!("{FOLDERS}; cat {transcripts} $C/{OTHER}.jsonl")
            )
            .ok(),
        "inside\noutside\ninside\noutside\ninside"
    );
    assert_eq!(
        berth
            .command("sh")
            .args(["-c", &format!("cat .claude/projects/*/{SESSION}.jsonl")])
            .ok(),
        "inside\noutside",
        "nothing is deleted"
    );
}

fn a_failed_carry_leaves_the_thread_switched_and_fresh(engine: &Engine) {
    let berth = start(engine);
    berth
        .sh(
            &format!("{ADMIN} --claude {SESSION}"),
            &format!("{FOLDERS}; mkdir -p $C; ln -s /etc/passwd $C/{SESSION}.jsonl"),
        )
        .ok();
    assert_contains!(
        switch(&berth, "on"),
        "sudo is on",
        "History: Fresh (cannot read the Claude Code session"
    );
    assert!(!berth.path(".claude").exists());

    fs::write(berth.path("visible"), "what was said").unwrap();
    let with_context = format!("{ADMIN} --context visible");
    let write = format!(
        "{FOLDERS}; mkdir -p $C; touch $C/{SESSION}.jsonl; cat ${{BERTH_CONTEXT:-/dev/null}}"
    );
    assert_eq!(
        [
            berth.sh(&with_context, &write).ok(),
            berth.sh(&with_context, &write).ok()
        ],
        ["what was said", ""]
    );
    assert_contains!(
        switch(&berth, "off"),
        "sudo is off",
        "History: Fresh (cannot write"
    );
}
