//! The web page, in Chromium. Each test is the scenario of its name in `tests/clients/page.py`.

use crate::support::*;

fn start() -> Berth<'static> {
    Berth::start(Engine::shared(Kind::Docker))
}

#[track_caller]
fn browse(berth: &Berth, scenario: &str) {
    let mut script = berth.command("python3");
    script
        .arg(repository().join("tests/clients/page.py"))
        .arg(berth.engine.binary())
        .arg(scenario);
    println!("{}", script.ok());
}

macro_rules! scenarios {
    ($($scenario:ident),+ $(,)?) => {
        $(#[test] fn $scenario() { browse(&start(), stringify!($scenario)) })+
    };
}

scenarios!(
    only_a_link_signs_in,
    other_origins_and_hosts_are_refused,
    changes_show_live,
    a_lost_watch_resumes_or_lists_again,
    three_windows_share_the_browsers_connections,
    markup_shows_as_text,
    the_keyboard_is_enough,
    settings_are_checked_previewed_and_saved,
    ten_thousand_conversations_are_searched,
);

#[test]
fn settings_from_a_file_are_read_only() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker)).with("--specs specs");
    fs::create_dir(berth.path("specs")).unwrap();
    let runtime = berth.runtime_record(json!({"maxRunning": 3}));
    fs::write(berth.path("specs/runtime.yaml"), runtime.to_string()).unwrap();
    berth.serve();
    browse(&berth, "settings_from_a_file_are_read_only");
}
