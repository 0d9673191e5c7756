//! Files as people and their tools write them.

use std::time::Duration;

use berth_specs::{Kind, Limits, Span, State, load::Loaded};
use serde_json::json;

use crate::*;

fn env(text: &str) -> serde_json::Value {
    json!(settings(text).env)
}

fn variable(typed: &str) -> String {
    chat(&format!("  env:\n    V: {typed}"))
}

#[test]
fn a_blank_is_the_same_as_a_field_left_out() {
    let blanks = "  image: ''\n  idleTimeout: ~\n  mounts:\n  limits:\n    pids:\n    memory: \"\"\n  env:\n    A:\n    B: # later";
    assert_eq!(settings(&chat(blanks)), settings(&chat("")));
}

#[test]
fn keywords_and_units_are_read_in_any_case() {
    let read = settings(&chat(
        "  state: RUNNING\n  idleTimeout: 2 Hours 5M\n  limits: {memory: 3gB, pids: Unlimited}",
    ));
    assert_eq!(read.state, State::Running);
    assert_eq!(read.idle_timeout, Some(Span(Duration::from_secs(125 * 60))));
    assert_eq!(
        read.limits,
        Limits {
            memory: "3072m".parse().ok(),
            cpus: None,
            pids: None
        }
    );
}

#[test]
fn empty_documents_are_skipped() {
    let text = format!(
        "# heading\n---\n---\n# to do\n{}...\n---\n",
        conversation("a", "")
    );
    assert_eq!(catalog(&text).iter().count(), 1);
}

#[test]
fn an_export_is_read_as_what_was_declared() {
    let item = json!({
        "apiVersion": "berth/v1", "kind": "Conversation", "spec": {"platform": "slack"}, "status": {"phase": "Busy"},
        "metadata": {"name": "chat", "uid": "u", "generation": 7, "resourceVersion": "12", "manager": "cli"},
    });
    let list =
        catalog(&json!({"apiVersion": "berth/v1", "kind": "List", "items": [item]}).to_string());
    assert!(
        list.iter()
            .next()
            .unwrap()
            .says_the_same(catalog(&chat("")).iter().next().unwrap())
    );
}

#[test]
fn files_from_windows_are_read() {
    let text = (chat("  env:\n    V: x") + &conversation("other", "")).replace('\n', "\r\n");
    assert_eq!(
        catalog(&format!("\u{feff}{text}")).count(Kind::Conversation),
        2
    );
    assert_eq!(env(&text), json!({"V": "x"}));

    let utf16: Vec<u8> = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(validate(utf16).0.count(Kind::Conversation), 2);
    assert!(
        validate(b"# caf\xe9\n").1[0]
            .message
            .contains("save it as UTF-8")
    );
}

#[test]
fn json_is_read_with_its_escapes_tabs_and_nulls() {
    let text = r#"{
	"apiVersion":"berth/v1", "kind":	"Conversation", "metadata": {"name": "chat"},
	"spec": {"platform": "google-chat", "id": "spaces\/\ud83d\udea2", "env": {"A": 2.50, "B": null}}
}"#;
    assert_eq!(settings(text).identity.id, "spaces/🚢");
    assert_eq!(env(text), json!({"A": "2.50"}));
}

#[test]
fn an_id_is_kept_exactly() {
    for id in [
        "19:a_Málaga@thread.v2;messageid=4",
        "0042",
        "1712345678.000100",
        "1e3",
        "no",
    ] {
        assert_eq!(settings(&chat(&format!("  id: {id}"))).identity.id, id);
    }
}

#[test]
fn own_keys_win_over_merged_ones_and_earlier_maps_over_later() {
    let text = chat("  env:\n    A: own\n    <<: [{A: first, B: first}, {B: second, C: second}]");
    assert_eq!(env(&text), json!({"A": "own", "B": "first", "C": "second"}));
    assert_eq!(
        env(&chat("  env: {A: &same x, B: *same}")),
        json!({"A": "x", "B": "x"})
    );
}

#[test]
fn variables_arrive_as_typed() {
    for typed in [
        "3000",
        "007",
        "1.10",
        "1e3",
        "0x1F",
        "-0",
        "+1",
        "false",
        "True",
        "off",
        "2030-01-02",
        "a#b",
        "a, b",
    ] {
        assert_eq!(env(&variable(typed)), json!({"V": typed}));
    }
    for (typed, value) in [
        ("''", ""),
        ("'~'", "~"),
        ("\"#fff\"", "#fff"),
        ("a # note", "a"),
        ("|\n      a", "a\n"),
    ] {
        assert_eq!(env(&variable(typed)), json!({"V": value}));
    }
}

#[test]
fn variables_that_yaml_would_alter_are_refused() {
    for typed in [
        "~", "null", "#fff", "a #b", "*x", "&x", "&x y", "!x", "{a}", "[a]", "|", ">", "a: b", "@a",
    ] {
        assert_eq!(refused(&variable(typed), "quote").line, 8, "{typed}");
    }
    refused(
        &chat("  env: {HOSTS: a,b}"),
        "quote a value that holds a comma",
    );
}

#[test]
fn mistakes_are_refused_where_they_are_with_a_hint() {
    for (lines, line, column, hint) in [
        ("  idle_timeout: 1h", 7, 3, "did you mean `idleTimeout`?"),
        ("  privileged: true", 7, 3, "unknown field `privileged`"),
        ("  state: Runing", 7, 3, "did you mean `Running`?"),
        ("  profile: Data Team", 7, 3, "did you mean `data-team`?"),
        ("  idleTimeout: 45", 7, 3, "did you mean `45m`"),
        ("  limits: {memory: 256}", 7, 12, "did you mean `256m`?"),
        ("  limits:\n    cpus: 0,25", 8, 5, "write `0.25`"),
        ("  limits:\n    pids: -1", 8, 5, "write `unlimited`"),
        (
            "  env:\n    A: x\n    B: y\n    A: z",
            10,
            5,
            "`A` is given twice, here and 2 lines above",
        ),
        ("\tstate: Running", 7, 1, "indented with a tab"),
        ("  limits:\n\tpids: 64", 8, 1, "indented with a tab"),
        ("  id:\u{a0}a\n  state: Running", 7, 1, "no-break space"),
        (
            "<<<<<<< HEAD\n  id: a\n=======\n  id: b\n>>>>>>> topic",
            7,
            1,
            "merge conflict",
        ),
        ("  workspace: $HOME/work", 7, 3, "only `~/` is"),
        (
            "  mounts:\n  - {source: /a, target: /proc/x}",
            8,
            18,
            "try a path under `/mnt`",
        ),
        ("items: []", 7, 1, "unknown field `items`"),
    ] {
        let problem = refused(&chat(lines), hint);
        assert_eq!((problem.line, problem.column), (line, column), "{lines}");
        assert_eq!(Some(&*problem.source), chat(lines).lines().nth(line - 1));
    }
}

#[test]
fn one_pass_finds_each_fault_of_each_record() {
    let text = chat("  mounts: [{sorce: /a, target: /b}]\n  network: {allow: [a b]}\n  state: up")
        + "---\nkind: [\n"
        + &conversation("last", "profile: none");
    let lines: Vec<_> = validate(text)
        .1
        .iter()
        .map(|problem| problem.line)
        .collect();
    assert_eq!(lines, [7, 8, 9, 11, 16]);
}

#[test]
fn a_relative_path_starts_at_its_file() {
    let text =
        runtime("sharedFolders: [../data]") + &conversation("chat", "workspace: ../data/./x/../y");
    assert_eq!(settings(&text).workspace.unwrap().to_string(), "/data/y");

    let mut piped = Loaded::default();
    piped.add_bytes("<stdin>", chat("  workspace: work").as_bytes(), None);
    assert!(piped.problems[0].message.contains("is relative"));
}

#[test]
fn a_report_cannot_steer_the_terminal() {
    let shown = refused(&chat("  state: \"\\e[2J\""), "unknown value").to_string();
    assert!(
        shown.contains("\\u{1b}[2J") && !shown.contains('\u{1b}'),
        "{shown}"
    );
}
