//! One caller's flood leaves the others their history.

use berth_specs::{
    Audited, Event, Key, Kind, Principal, Reason, Refusal, Run, Severity, Timestamp,
};

use super::*;
use crate::state::{Body, Resource, Store};

fn finished_run(name: &str, conversation: &str) -> Body {
    let spec = json!({
        "conversation": conversation, "platform": "slack", "owner": "operator", "command": ["true"],
        "detached": true, "stdin": false, "terminal": false, "priority": "Interactive",
    });
    let run = json!({"metadata": {"name": name}, "spec": spec, "status": {"phase": "Exited"}});
    Body::Run(serde_json::from_value::<Run>(run).unwrap().into())
}

#[tokio::test]
async fn a_flood_of_runs_and_events_pushes_out_only_its_own() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(&layout_in(home.path()), None).unwrap();
    let add = |conversation: &str, index: usize| {
        store.history.put(finished_run(
            &format!("{conversation}-{index}"),
            conversation,
        ));
        let about = Key::new(Kind::Conversation, &conversation.parse().unwrap());
        store
            .history
            .record(Event::new(Severity::Normal, &about, "Started", index));
    };
    add("quiet", 0);
    for index in 0..5010 {
        add("loud", index);
    }
    for (resource, most) in [(Resource::Runs, 5000), (Resource::Events, 2000)] {
        let kept = store.view.all(resource);
        let quiet = kept
            .iter()
            .filter(|it| it.body.conversation() == Some("quiet"));
        assert_eq!((kept.len(), quiet.count()), (most, 1));
    }
}

#[tokio::test]
async fn refusals_are_counted_in_a_bounded_number_of_audit_entries() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(&layout_in(home.path()), None).unwrap();
    for thread in [0; 30].into_iter().chain(1..30) {
        let entry = Audited {
            time: Timestamp::now(),
            action: "SudoOn".into(),
            conversation: "one".parse().unwrap(),
            by: Principal::Connector("bot".parse().unwrap()),
            detail: String::new(),
            thread: thread.to_string().parse().ok(),
            sender: None,
            count: None,
        };
        store
            .audit
            .add_refusal(entry, Refusal::new(Reason::Forbidden, "no"))
            .await;
    }
    let entries = store.audit.entries(0, 1000).await.unwrap();
    let counts: Vec<u64> = entries
        .iter()
        .map(|entry| entry.count.unwrap_or(1))
        .collect();
    assert_eq!(counts, [30, 1, 1, 1, 1, 1, 1, 1, 1, 1, 20]);
}

#[test]
fn a_large_answer_of_exec_is_the_text_that_was_printed() {
    let line = "\"é€\\ \u{1}\n";
    let script = format!("yes '{}' | head -n 100000", line.trim_end());
    let answer = Daemon::start().exec("one", &script, json!({}));
    assert!(answer["stdout"] == line.repeat(100_000));
    assert_eq!(
        (&answer["stderr"], &answer["exitCode"]),
        (&json!(""), &json!(0))
    );
}
