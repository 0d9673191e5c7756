//! What a request can ask of a run, and of a conversation's files.

use crate::support::{
    BUSYBOX, Berth, Engine, Kind, Run, Value, assert_contains, fs, items, json, merged, record,
    text,
};

on_every_engine!(
    a_run_takes_a_folder_input_and_its_senders_name,
    a_parked_run_expires_also_across_a_restart,
    files_are_described_and_rearranged,
    shared_memory_has_the_size_that_is_declared,
);

fn exec(berth: &Berth, query: &str, script: &str, more: Value) -> (u16, Value) {
    let request = merged(json!({"command": ["sh", "-c", script]}), more);
    berth.api().send(
        "POST",
        &format!("conversations/one/exec{query}"),
        Some(request),
    )
}

fn a_run_takes_a_folder_input_and_its_senders_name(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "mkdir sub ~/sub").ok();
    assert_eq!(berth.sh("one -w ~/sub", "pwd").ok(), "/home/agent/sub");
    berth
        .sh("one -w sub", "[ $PWD = $BERTH_WORKSPACE/sub ]")
        .ok();
    assert_contains!(
        berth.sh("one -w missing", "true").fails(126),
        "there is no folder"
    );

    let facts = "echo ${BERTH_SENDER-none} ${BERTH_THREAD-none}";
    assert_eq!(
        berth.sh("one -e BERTH_SENDER=forged", facts).ok(),
        "none none"
    );
    assert_eq!(
        exec(
            &berth,
            "",
            facts,
            json!({"sender": "slack:U1", "thread": "t"})
        )
        .1["stdout"],
        "slack:U1 t\n"
    );

    let long = "x".repeat(900_000);
    assert_eq!(
        exec(&berth, "", "wc -c", json!({"input": long})).1["stdout"],
        "900000\n"
    );
    let (code, refusal) = exec(
        &berth,
        "",
        "true",
        json!({"env": {"PROMPT": long[..150_000]}}),
    );
    assert_eq!(code, 422);
    assert_contains!(refusal, "env.PROMPT", "128 KiB", "`input`");
    assert_eq!(
        exec(&berth, "?base64=true", r"printf '\377\0'", json!({})).1["stdout"],
        "/wA="
    );

    let piped = format!(
        "printf abc | {} run one -it --timeout 30s -- wc -c",
        berth.binary.display()
    );
    assert!(berth.command("sh").args(["-c", &piped]).ok().ends_with('3'));
}

fn a_parked_run_expires_also_across_a_restart(engine: &Engine) {
    let mut berth = Berth::start(engine);
    let [resumed, expiring] =
        [(); 2].map(|()| format!("runs/{}", berth.detach("one", "sleep 600")));
    for run in [&resumed, &expiring] {
        assert!(
            berth
                .api()
                .post(&format!("{run}/park"), json!({"ttl": "5s"}))["status"]["parkedUntil"]
                .is_string()
        );
    }
    berth.api().post(&format!("{resumed}/resume"), json!({}));
    berth.sh("one", "true").ok();
    berth.restart();
    berth.wait_for(&expiring, "Killed");
    assert_contains!(berth.status(&expiring), "not resumed within its ttl");
    assert_eq!(berth.status(&resumed)["phase"], "Running");
}

fn files_are_described_and_rearranged(engine: &Engine) {
    let berth = Berth::start(engine);
    berth.sh("one", "echo rules >AGENTS.md; ln -s AGENTS.md CLAUDE.md; TZ=UTC touch -d '2020-01-01 00:00:00' AGENTS.md").ok();
    let call = |method: &str, rest: &str| {
        berth
            .api()
            .send(method, &format!("conversations/one/files{rest}"), None)
    };
    let described = json!({"name": "AGENTS.md", "kind": "file", "size": 6, "mode": 0o644, "modified": "2020-01-01T00:00:00.000Z"});
    assert_eq!(call("GET", "/stat?path=AGENTS.md").1, described);
    berth.api().bytes(
        "PUT",
        "conversations/one/files?path=CLAUDE.md",
        Some(b"new"),
    );
    assert_eq!(
        berth.sh("one", "readlink CLAUDE.md; cat AGENTS.md").ok(),
        "AGENTS.md\nnew"
    );

    for (method, rest, code) in [
        ("POST", "/folder?path=a/b", 200),
        ("POST", "/rename?path=AGENTS.md&to=a/b/c", 200),
        ("POST", "/rename?path=CLAUDE.md&to=a/b/c", 409),
        ("GET", "/stat?path=AGENTS.md", 404),
        ("DELETE", "?path=a", 409),
        ("DELETE", "?path=.&recursive=true", 409),
        ("DELETE", "?path=~/&recursive=true", 409),
    ] {
        assert_eq!(call(method, rest).0, code, "{method} {rest}");
    }
    let kinds = || {
        items(&call("GET", "/list?path=.").1["items"])
            .iter()
            .map(|it| text(&it["kind"]))
            .collect::<Vec<_>>()
    };
    assert_eq!(kinds(), ["link", "folder"]);
    assert_eq!(call("DELETE", "?path=a&recursive=true").0, 200);
    assert_eq!(kinds(), ["link"]);
}

fn shared_memory_has_the_size_that_is_declared(engine: &Engine) {
    let berth = Berth::start(engine);
    let fill = || {
        berth.sh(
            "one",
            "head -c 100m /dev/zero >/dev/shm/large && rm /dev/shm/large",
        )
    };
    fill().ok();
    berth.declare("one", json!({"limits": {"sharedMemory": "16m"}}));
    fill().fails(1);
    assert_eq!(
        berth
            .sh("one", "stat -c %s /dev/shm/large")
            .ok()
            .parse::<u32>()
            .unwrap()
            .div_ceil(1 << 20),
        16
    );
}

#[test]
fn cp_gives_the_same_tree_as_dockers() {
    let engine = Engine::shared(Kind::Docker);
    let berth = Berth::start(engine);
    let prepare = "mkdir -p source/tree/deep; cd source; echo a >file; echo b >tree/deep/b; ln -s file link; ln -s tree tree-link";
    berth.command("sh").args(["-c", prepare]).ok();
    berth.sh("one", &format!("cd /tmp; {prepare}")).ok();
    let container = berth.container("one");
    let reset = "rm -rf target; mkdir -p target/folder; echo old >target/file";
    let describe =
        "cd target; find . | sort | xargs stat -c '%N %F'; find . -type f | sort | xargs cat";
    let inside = |script: &str| {
        berth
            .sh(
                "one",
                &format!("cd /tmp; chmod -R u+w target 2>/dev/null; {script}"),
            )
            .ok()
    };
    let outside = |script: &str| berth.command("sh").args(["-c", script]).ok();
    let mut compared = 0;
    for source in [
        "file",
        "link",
        "tree",
        "tree/",
        "tree/.",
        "tree-link",
        "tree-link/",
        "tree-link/.",
    ] {
        for target in ["new", "new/", "file", "folder", "folder/"] {
            let mut by_docker = berth.command("docker");
            outside(reset);
            if by_docker
                .args([
                    "cp",
                    &format!("{container}:/tmp/source/{source}"),
                    &format!("target/{target}"),
                ])
                .outcome()
                .code
                != 0
            {
                continue;
            }
            let expected = outside(describe);
            outside(reset);
            berth
                .cli(&format!(
                    "cp --yes one:/tmp/source/{source} target/{target}"
                ))
                .ok();
            assert_eq!(outside(describe), expected, "{source} out to {target}");

            inside(reset);
            berth
                .cli(&format!(
                    "cp --yes source/{source} one:/tmp/target/{target}"
                ))
                .ok();
            assert_eq!(
                inside(describe).replace('\'', ""),
                expected.replace('\'', ""),
                "{source} in to {target}"
            );
            compared += 1;
        }
    }
    assert!(compared > 25, "{compared}");
}

#[test]
fn ignore_files_leave_out_what_dockers_builder_does() {
    let engine = Engine::shared(Kind::Docker);
    let (berth, mut random) = (Berth::start(engine), fastrand::Rng::with_seed(16));
    let (names, context) = (["a", "ab", "b.md", "__pycache__"], berth.path("context"));
    for folder in ["", "a", "ab", "a/a", "a/__pycache__", "ab/a/__pycache__"] {
        fs::create_dir_all(context.join(folder)).unwrap();
    }
    berth
        .command("sh")
        .args([
            "-c",
            "for it in $(find context -type d); do touch $it/b.md $it/c; done",
        ])
        .ok();
    fs::write(
        context.join("Dockerfile"),
        format!("FROM {BUSYBOX}\nCOPY . /context\n"),
    )
    .unwrap();
    let image =
        json!({"reference": "localhost/berth-test/ignoring:1", "build": {"context": context}});
    berth.apply(&[record("Image", "ignoring", image)]);
    let files_in = |image: &str| {
        let find = "find /context -type f ! -name Dockerfile ! -name .dockerignore | sort";
        engine
            .cli(&format!("run --rm --network none {image} sh -c"))
            .arg(find)
            .ok()
    };
    let parts = [
        &names[..],
        &[
            "*",
            "**",
            "a*",
            "?",
            "*.md",
            "**__pycache__",
            "a**",
            "[a-b]",
        ],
    ]
    .concat();
    for _ in 0..8 {
        let mut patterns = String::new();
        for line in 0..4 {
            let steps: Vec<&str> = (0..random.usize(1..4))
                .map(|_| parts[random.usize(..parts.len())])
                .collect();
            // Docker's classic builder does not look into a folder for an exception that has a wildcard.
            let is_exception = line > 1 && steps.iter().all(|step| names.contains(step));
            patterns += &format!(
                "{}{}\n",
                if is_exception { "!" } else { "" },
                steps.join("/")
            );
        }
        fs::write(context.join(".dockerignore"), &patterns).unwrap();
        berth.cli("image build ignoring").ok();
        engine
            .cli("build --quiet --tag berth-test/by-docker")
            .arg(&context)
            .ok();
        assert_eq!(
            files_in("localhost/berth-test/ignoring:1"),
            files_in("berth-test/by-docker"),
            "{patterns}"
        );
    }
}

#[test]
fn a_root_daemon_refuses_a_workspace_that_runs_cannot_write() {
    let berth = Berth::start(Engine::shared(Kind::Docker));
    let checkout = berth.shared("").join("checkout");
    fs::create_dir(&checkout).unwrap();
    berth.declare("one", json!({"workspace": checkout}));
    assert_contains!(berth.refusal("one"), "UnsafeMount", "chown -R 1000:1000");
}
