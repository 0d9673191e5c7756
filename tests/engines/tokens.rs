//! Tokens by name: listing, expiry, and revoking one.

use crate::support::{Berth, Engine, Job, Kind, Run, assert_contains, eventually};

#[test]
fn one_token_is_revoked_or_expires_and_the_others_go_on() {
    let mut berth = Berth::new(Engine::shared(Kind::Docker))
        .with("--listen 127.0.0.1:0")
        .started();
    let create = |options: &str| {
        berth
            .cli(&format!("token create --operator {options}"))
            .ok()
    };
    let [first, second, brief] = [
        "--name first",
        "--name second",
        "--name brief --expires-in 3s",
    ]
    .map(create);
    let status =
        |berth: &Berth, token: &str| berth.api_with(token).send("GET", "conversations", None).0;
    assert_contains!(
        berth.cli("token create --operator --name first").fails(1),
        "already a token called first"
    );

    let mut watch = Job::spawn(
        &mut berth
            .api_with(&brief)
            .curl("GET", "conversations?watch=true"),
    );
    assert_eq!(
        berth.cli("token revoke --name first").ok(),
        "1 token revoked"
    );
    eventually("it has expired", || status(&berth, &brief) == 401);
    assert_ne!(
        watch.outcome().code,
        28,
        "its watch has ended, and not by curl's timeout"
    );

    berth.restart();
    assert_eq!(
        [&first, &second, &brief].map(|token| status(&berth, token)),
        [401, 200, 401]
    );
    let listed = berth.cli("token list").ok();
    assert_contains!(listed, "second", "expired");
    assert!(
        !listed.contains("first") && !listed.contains(&second),
        "{listed}"
    );

    berth.cli("dashboard").ok();
    assert_eq!(
        berth.cli("token revoke --operator").ok(),
        "3 tokens revoked"
    );
}
