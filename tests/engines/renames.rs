//! A record that gets another name, and keeps its platform and id.

use crate::support::*;

on_both_engines!(a_renamed_record_keeps_its_files_its_threads_and_its_work);

fn a_renamed_record_keeps_its_files_its_threads_and_its_work(engine: &Engine) {
    let mut berth = Berth::new(engine);
    berth.serve();
    let runtime = berth.runtime_record(json!({"admins": ["slack:ADMIN"]}));
    let named = |name| {
        let spec = json!({"platform": "slack", "id": "C1"});
        [runtime.clone(), record("Conversation", name, spec)]
    };
    berth.apply(&named("before"));
    let workspace = berth
        .sh("before", "echo kept | tee note > ~/note; pwd")
        .ok();
    berth.cli("sudo on before --thread t --as slack:ADMIN").ok();
    let threads_folder = berth.sh("before --thread t --as slack:ADMIN", "pwd").ok();
    let job = Job::start(&berth, "before", "echo late > ~/late; echo finished");

    let diff = berth.feed("diff --prune -f -", &named("after")).stdout;
    assert_contains!(diff, "conversation/after", "HOME and workspace");
    assert_eq!(berth.feed("apply --prune -f -", &named("after")).code, 0);
    let look = "cat note ~/note; pwd";
    let expected = format!("kept\nkept\n{workspace}");
    assert_eq!(berth.sh("after", look).ok(), expected);
    assert_eq!(job.finish(), "finished");
    assert_eq!(berth.sh("after", "cat ~/late").ok(), "late");

    berth.restart();
    assert_eq!(berth.sh("after", look).ok(), expected);
    assert_eq!(
        berth.sh("after --thread t --as slack:ADMIN", "pwd").ok(),
        threads_folder
    );
    let usage = items(&berth.api().get("storage/usage")["items"]);
    assert_eq!(
        (usage.len(), &usage[0]["conversation"]),
        (1, &json!("after"))
    );

    // Another channel may take the former name, and gets none of the files.
    eventually("the former name is free", || {
        berth.containers("before", "").is_empty() && {
            let stranger = record(
                "Conversation",
                "before",
                json!({"platform": "slack", "id": "C2"}),
            );
            berth.feed("apply -f -", &[stranger]).code == 0
        }
    });
    assert_eq!(berth.sh("before", "find . ~ -mindepth 1").ok(), "");
    assert_contains!(
        berth.cli("sudo status before --thread t").ok(),
        "sudo is off"
    );
    assert_eq!(berth.sh("after", look).ok(), expected);
}
