//! The commands that need no daemon, and the examples that use them. Needs `git` and `check-jsonschema`.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// A folder to run shell commands in, with `berth` on the PATH.
struct Scratch(TempDir);

#[derive(Debug)]
struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A git repository with the example specs staged.
    fn repository() -> Self {
        let scratch = Self::new();
        scratch.ok(
            "git init -q && git config user.name test && git config user.email test@example.com",
        );
        scratch.ok(r#"cp -R "$EXAMPLES/specs" . && git add specs"#);
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn replace(&self, name: &str, old: &str, new: &str) {
        self.write(name, &self.read(name).replace(old, new));
    }

    fn run(&self, script: &str) -> Outcome {
        let binaries = Path::new(env!("CARGO_BIN_EXE_berth")).parent().unwrap();
        let output = Command::new("bash")
            .args(["-ec", script])
            .current_dir(&self.0)
            .env_clear()
            .env(
                "PATH",
                format!("{}:{}", binaries.display(), env::var("PATH").unwrap()),
            )
            .env("HOME", self.0.path())
            .env("EXAMPLES", EXAMPLES)
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome {
            status: output.status.code().unwrap(),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    fn exits(&self, status: i32, script: &str) -> Outcome {
        let outcome = self.run(script);
        assert_eq!(outcome.status, status, "{script}: {outcome:#?}");
        outcome
    }

    #[track_caller]
    fn ok(&self, script: &str) -> String {
        self.exits(0, script).stdout
    }
}

impl Outcome {
    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }
}

#[track_caller]
fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

fn profile(name: &str, field: &str) -> String {
    format!(
        "---\napiVersion: berth/v1\nkind: Profile\nmetadata: {{name: {name}}}\nspec:\n  {field}\n"
    )
}

#[test]
fn validate_takes_files_folders_and_stdin() {
    let scratch = Scratch::new();
    scratch.write("specs/a.yaml", &profile("a", ""));
    scratch.write("b.txt", &profile("b", ""));
    assert_eq!(
        scratch.ok("berth validate specs specs/a.yaml b.txt"),
        "2 records valid\n"
    );
    assert_eq!(scratch.ok("berth validate - <b.txt"), "1 record valid\n");
    let report = scratch.exits(0, "berth validate -o json specs").json();
    assert_eq!(report, json!({"valid": true, "records": 1, "problems": []}));
}

#[test]
fn validate_does_not_pass_on_nothing() {
    let scratch = Scratch::new();
    assert_holds(
        &scratch.exits(1, "berth validate .").stderr,
        "holds no records",
    );
    assert_holds(
        &scratch.exits(1, "berth validate absent").stderr,
        "absent: No such file",
    );
    scratch.exits(2, "berth validate");
}

#[test]
fn one_pass_reports_every_faulty_record_in_each_format() {
    let scratch = Scratch::new();
    scratch.write(
        "specs/a.yaml",
        &(profile("a", "idleTimout: 1m") + &profile("b", "limits: {cpus: 5%}")),
    );
    scratch.write("specs/b,c.yaml", &(profile("c", "") + &profile("c", "")));

    let text = "\
specs/a.yaml:6:3: spec.idleTimout: unknown field `idleTimout`; did you mean `idleTimeout`?
 6 |   idleTimout: 1m
   |   ^

specs/a.yaml:12:12: spec.limits.cpus: `5%` is not a number of CPUs, such as `1.5` or `500m`
 12 |   limits: {cpus: 5%}
    |            ^

specs/b,c.yaml:10:12: profile/c: metadata.name: already declared at specs/b,c.yaml:2
 10 | metadata: {name: c}
    |            ^

3 problems found
";
    assert_eq!(scratch.exits(1, "berth validate specs").stderr, text);

    let report = scratch.exits(1, "berth validate -o json specs").json();
    let message = "spec.idleTimout: unknown field `idleTimout`; did you mean `idleTimeout`?";
    let first = json!({"file": "specs/a.yaml", "line": 6, "column": 3, "message": message, "source": "  idleTimout: 1m"});
    assert_eq!(
        (&report["valid"], &report["problems"][0]),
        (&json!(false), &first)
    );
    assert_eq!(report["problems"].as_array().unwrap().len(), 3);

    let annotations = scratch.exits(1, "berth validate -o github ./specs").stdout;
    assert_holds(
        &annotations,
        &format!("::error file=specs/a.yaml,line=6,col=3::{message}\n"),
    );
    assert_holds(&annotations, "`5%25`");
    assert_holds(
        &annotations,
        "::error file=specs/b%2Cc.yaml,line=10,col=12::",
    );
}

#[test]
fn diff_compares_two_trees() {
    let scratch = Scratch::new();
    scratch.ok(r#"cp -R "$EXAMPLES/specs" old && cp -R old new"#);
    assert_eq!(
        scratch.ok("berth diff --base old -f new"),
        "",
        "relative paths are no difference"
    );

    scratch.replace("new/profiles.yaml", "memory: 4g", "memory: 6g");
    scratch.replace("new/teams/engineering.yaml", ", readOnly: true", "");
    let shown = scratch.exits(1, "berth diff --base old -f new").stdout;
    assert_holds(&shown, "~ profile/builder\n    limits.memory 4g -> 6g\n");
    assert_holds(
        &shown,
        "! widens access: mounts /srv/shared/runbooks read-write",
    );
    let report = scratch
        .exits(1, "berth diff --base old -f new -o json")
        .json();
    assert_eq!(
        report["outdated"],
        json!({"limits": 1, "limits, mounts": 1})
    );

    scratch.exits(2, "berth diff --base absent -f new");
    scratch.replace("new/profiles.yaml", "6g", "6");
    assert_holds(
        &scratch.exits(2, "berth diff --base old -f new").stderr,
        "did you mean `6g`?",
    );
    assert_holds(
        &scratch.exits(1, "berth diff --base new -f old").stderr,
        "left out of the base",
    );
}

#[test]
fn init_writes_a_valid_folder_and_overwrites_nothing() {
    let scratch = Scratch::new();
    scratch.ok("berth init");
    assert_eq!(scratch.ok("berth validate specs"), "6 records valid\n");
    assert!(
        scratch
            .read("specs/runtime.yaml")
            .starts_with("# yaml-language-server: $schema=./berth.schema.json\n")
    );
    assert_eq!(
        scratch.read("specs/berth.schema.json"),
        scratch.ok("berth schema")
    );

    scratch.replace("specs/conversations.yaml", "general", "edited");
    assert_holds(
        &scratch.ok("berth init --image"),
        "kept  specs/conversations.yaml",
    );
    assert_holds(&scratch.read("specs/conversations.yaml"), "name: edited");
    assert_holds(&scratch.read("specs/image/Containerfile"), "FROM ");
    assert_eq!(scratch.ok("berth validate specs"), "7 records valid\n");
}

#[test]
fn each_verbs_help_opens_with_its_line_in_the_list() {
    let scratch = Scratch::new();
    let list = scratch
        .ok("berth --help")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for verb in scratch
        .ok("berth --help | grep -oP '^  \\K[a-z]+' | grep -vx help")
        .lines()
    {
        let first = scratch.ok(&format!("berth {verb} --help | head -n 1"));
        assert_holds(&list, &format!("{verb} {}", first.trim()));
    }
}

#[test]
fn completions_know_the_commands() {
    let scratch = Scratch::new();
    let complete = "source <(berth completions bash); COMP_WORDS=(berth vali) COMP_CWORD=1; _berth berth vali berth";
    assert_eq!(
        scratch.ok(&format!("{complete}; echo $COMPREPLY")),
        "validate\n"
    );
    assert_holds(&scratch.ok("berth completions zsh"), "#compdef berth");
    assert_holds(&scratch.ok("berth completions fish"), "complete -c berth");
}

#[test]
fn explain_describes_kinds_and_fields() {
    let scratch = Scratch::new();
    assert_holds(
        &scratch.ok("berth explain conversations"),
        "platform <text> (required)",
    );
    assert_holds(
        &scratch.ok("berth explain runtime.spec.maxRunning"),
        "DEFAULT:  8",
    );
    assert_holds(
        &scratch.ok("berth explain profile.limits.memory"),
        "EXAMPLES: 512m, 2Gi",
    );
    assert_holds(
        &scratch.exits(1, "berth explain profile.limts").stderr,
        "did you mean `limits`?",
    );
    assert_holds(
        &scratch.exits(1, "berth explain profle").stderr,
        "unknown kind `profle`; did you mean `Profile`?",
    );
}

#[test]
fn the_hook_judges_what_is_staged() {
    let scratch = Scratch::repository();
    scratch.ok(r#"mkdir -p .git/hooks && cp "$EXAMPLES/ci/pre-commit" .git/hooks"#);
    scratch.replace("specs/runtime.yaml", "maxRunning", "maxRuning");
    scratch.ok("git commit -m 'valid, beside a fault that is not staged'");

    scratch.ok("git add specs");
    scratch.replace("specs/runtime.yaml", "maxRuning", "maxRunning");
    assert_holds(
        &scratch.exits(1, "git commit -m faulty").stderr,
        "specs/runtime.yaml:8:3: spec.maxRuning",
    );
}

#[test]
fn the_workflow_annotates_faults_and_summarizes_changes() {
    let workflow = fs::read_to_string(format!("{EXAMPLES}/ci/github-workflow.yaml")).unwrap();
    let workflow: Value = serde_yaml::from_str(&workflow).unwrap();
    let steps = workflow["jobs"]["check"]["steps"].as_array().unwrap();
    let scripts = steps
        .iter()
        .filter_map(|step| step["run"].as_str())
        .filter(|run| run.contains("berth "));
    let job = format!(
        "BASE=HEAD RUNNER_TEMP=$PWD/temp GITHUB_STEP_SUMMARY=summary\n{}",
        scripts.collect::<Vec<_>>().join("\n")
    );

    let scratch = Scratch::repository();
    scratch.ok("git commit -m base");
    scratch.replace("specs/runtime.yaml", "maxRunning: 12", "maxRunning: 16");
    scratch.ok(&job);
    assert_holds(&scratch.read("summary"), "maxRunning 12 -> 16");

    scratch.replace("specs/runtime.yaml", "maxRunning: 16", "maxRunning: many");
    assert_holds(
        &scratch.exits(1, &job).stdout,
        "::error file=specs/runtime.yaml,line=8,",
    );
}

/// Records of one kind, each given by the inside of its `spec`.
struct Specs {
    kind: &'static str,
    valid: &'static [&'static str],
    invalid: &'static [&'static str],
}

const SPECS: &[Specs] = &[
    Specs {
        kind: "Runtime",
        valid: &[
            "",
            "engine: Podman, maxRunning: '4', maxConcurrentRuns: unlimited",
            "maxConcurrentRuns: 2, waitTimeout: 90s, minFreeDisk: 0",
            "maxRunning: '', engine: ~, admins: '', defaults: ''",
            "adminHostHome: yes, admins: ['slack:U1'], sharedFolders: [/srv, ~/shared, ./here]",
            "defaults: {limits: {memory: 1g}}",
        ],
        invalid: &[
            "engine: lxc",
            "maxRunning: 0",
            "maxRunning: '0'",
            "maxRunning: 1.5",
            "maxRunning: unlimited",
            "waitTimeout: never",
            "minFreeDisk: 5",
            "adminHostHome: maybe",
            "adminHostHome: 2",
            "admins: [U1]",
            "admins: 'slack:U1'",
            "sharedFolders: [$HOME]",
            "sharedFolders: [~other]",
            "sharedFolders: ['']",
            "defaults: {platform: slack}",
            "defaults: []",
        ],
    },
    Specs {
        kind: "Profile",
        valid: &[
            "image: 'host.test:5000/a/b:v1.2'",
            "image: ''",
            "idleTimeout: Never",
            "idleTimeout: 1 hour 5 minutes",
            "idleTimeout: 1.5h",
            "limits: {memory: 2 GiB, cpus: 250m, pids: 16}",
            "limits: {memory: 1073741824, cpus: 0.5, pids: unlimited}",
            "limits: {memory: , cpus: ''}",
            "env: {A: 1, B: true, C: 1.10, D: '', E: }",
            "env: ''",
            "mounts: []",
            "network: {mode: Bridge, allow: null}",
            "network: {mode: Bridge, allow: Unlimited}",
            "network: {mode: none, allow: ['*.a.test'], allowPrivate: ['10.0.0.1:80', '[::1]:80']}",
        ],
        invalid: &[
            "imge: a",
            "image: Upper/Case",
            "image: 'a b'",
            "image: 'a@sha256:12'",
            "idleTimeout: 10",
            "idleTimeout: soon",
            "limits: {memory: 512}",
            "limits: {memory: '512'}",
            "limits: {memory: 2x}",
            "limits: {memory: 0}",
            "limits: {memory: '0'}",
            "limits: {cpus: 0}",
            "limits: {cpus: '0'}",
            "limits: {cpus: '1,5'}",
            "limits: {cpus: 5000}",
            "limits: {pids: 15}",
            "limits: {pids: '15'}",
            "limits: {swap: 1g}",
            "limits: 1g",
            "env: [A=1]",
            "env: {1A: a}",
            "env: {A: [a]}",
            "mounts: [{source: /a}]",
            "mounts: ['/a:/b']",
            "mounts: [{source: /a, target: b}]",
            "mounts: [{source: /a, target: /proc/1}]",
            "mounts: [{source: /a, target: /home}]",
            "network: {mode: host}",
            "network: {mode: Bridge, allow: []}",
            "network: {allow: a.test}",
            "network: {allow: ['https://a.test']}",
            "network: {allowPrivate: [10.0.0.1]}",
        ],
    },
    Specs {
        kind: "Conversation",
        valid: &[
            "platform: slack",
            "platform: teams, id: '19:ü@thread'",
            "platform: a, id: 12.50",
            "platform: a, id: '', state: stopped, admin: false, limits: {cpus: 2}",
        ],
        invalid: &[
            "",
            "platform: ''",
            "platform: Slack",
            "platform: a, id: [a]",
            "platform: a, state: Paused",
            "platform: a, profile: A",
            "platform: a, host: true",
        ],
    },
    Specs {
        kind: "Image",
        valid: &[
            "reference: a/b",
            "reference: a/b, build: {context: ., containerfile: Other, args: {A: 1}}",
        ],
        invalid: &[
            "",
            "reference: A",
            "reference: a, build: {file: a}",
            "reference: a, build: .",
            "reference: 'a@sha256:0000000000000000000000000000000000000000000000000000000000000000'",
        ],
    },
    Specs {
        kind: "Connector",
        valid: &[
            "platforms: [slack, teams]",
            "platforms: [a], profiles: [], speaksForAdmins: on",
        ],
        invalid: &[
            "",
            "platforms: slack",
            "platforms: [Slack]",
            "platforms: [a], profiles: [A]",
        ],
    },
];

/// Whole Profiles, and whether each is valid.
const ENVELOPES: &[(&str, bool)] = &[
    (
        "apiVersion: berth/v1, kind: profile, metadata: {name: a}",
        true,
    ),
    (
        "apiVersion: berth/v1, kind: Profile, metadata: {name: 7}, spec: , status: {a: b}",
        true,
    ),
    (
        "apiVersion: berth/v1, kind: Profile, metadata: {name: a, generation: 2, labels: {a/b: 1}}",
        true,
    ),
    (
        "apiVersion: berth/v2, kind: Profile, metadata: {name: a}",
        false,
    ),
    ("kind: Profile, metadata: {name: a}", false),
    ("apiVersion: berth/v1, metadata: {name: a}", false),
    (
        "apiVersion: berth/v1, kind: Pod, metadata: {name: a}",
        false,
    ),
    (
        "apiVersion: berth/v1, kind: Runtime, metadata: {name: a}",
        false,
    ),
    ("apiVersion: berth/v1, kind: Profile", false),
    (
        "apiVersion: berth/v1, kind: Profile, metadata: {name: a-}",
        false,
    ),
    (
        "apiVersion: berth/v1, kind: Profile, metadata: {name: a, namespace: b}",
        false,
    ),
    (
        "apiVersion: berth/v1, kind: Profile, metadata: {name: a, labels: {a b: c}}",
        false,
    ),
    (
        "apiVersion: berth/v1, kind: Profile, metadata: {name: a}, specs: {}",
        false,
    ),
];

/// Each case as its kind, its text and whether it is valid.
fn cases() -> Vec<(&'static str, String, bool)> {
    let mut cases: Vec<_> = ENVELOPES
        .iter()
        .map(|&(fields, valid)| ("Profile", format!("{{{fields}}}"), valid))
        .collect();
    for &Specs {
        kind,
        valid,
        invalid,
    } in SPECS
    {
        let text = |spec| {
            format!(
                "{{apiVersion: berth/v1, kind: {kind}, metadata: {{name: default}}, spec: {{{spec}}}}}"
            )
        };
        cases.extend(valid.iter().map(|spec| (kind, text(spec), true)));
        cases.extend(invalid.iter().map(|spec| (kind, text(spec), false)));
    }
    cases
}

#[test]
fn the_schemas_and_validate_agree() {
    let scratch = Scratch::new();
    let refused_by = |kind: &str, files: &str| -> BTreeSet<String> {
        let check = format!(
            "berth schema {kind} >schema.json; check-jsonschema -o json --schemafile schema.json {files}"
        );
        let report = scratch.exits(1, &check).json();
        assert_eq!(report["parse_errors"], json!([]));
        let errors = report["errors"].as_array().unwrap();
        errors
            .iter()
            .map(|error| error["filename"].as_str().unwrap().to_owned())
            .collect()
    };
    let cases = cases();
    let file = |kind: &str, index: usize| format!("{kind}/{index}.yaml");
    for (index, (kind, text, _)) in cases.iter().enumerate() {
        scratch.write(&file(kind, index), text);
    }
    let by_any = refused_by("", "*/*.yaml");
    let by_own: BTreeSet<_> = SPECS
        .iter()
        .flat_map(|it| refused_by(it.kind, &format!("{}/*", it.kind)))
        .collect();

    let mut wrong = Vec::new();
    for (index, (kind, text, valid)) in cases.iter().enumerate() {
        let file = file(kind, index);
        let verdicts = [
            (
                "validate",
                scratch.run(&format!("berth validate {file}")).status == 0,
            ),
            ("the schema for any record", !by_any.contains(&file)),
            ("the schema of its kind", !by_own.contains(&file)),
        ];
        let mistaken = verdicts.iter().filter(|(_, accepted)| accepted != valid);
        wrong.extend(mistaken.map(|(judge, _)| format!("{judge} is wrong about {text}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
