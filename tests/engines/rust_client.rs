//! The Rust client over TLS. The command line covers its way through the socket.

use berth_client::{ApiClient, Channel, Chunk, ClientError, RunEvent, RunStream};
use berth_specs::RunRequest;

use crate::support::*;

tests_on!(docker, Docker:
    only_a_known_token_and_a_trusted_certificate_get_through,
    a_run_over_tls_outlasts_a_restart
);

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(work)
}

/// A daemon with a TLS port, and a token for its operator.
fn listening(engine: &Engine) -> (Berth<'_>, String) {
    let berth = Berth::new(engine).with("--listen 127.0.0.1:0").started();
    let token = berth.api().post("tokens", json!({"principal": "operator"}));
    let token = text(&token["token"]);
    (berth, token)
}

fn only_a_known_token_and_a_trusted_certificate_get_through(engine: &Engine) {
    let (berth, token) = listening(engine);
    let (url, authority) = (berth.url(), berth.state.join("tls/ca.crt"));
    let get = |token: &str, ca_file: Option<&Path>| {
        let client = ApiClient::tls(&url, token, ca_file)?;
        block_on(client.get::<Value>("conversations/one"))
    };
    assert_eq!(
        get(&token, Some(&authority)).unwrap()["metadata"]["name"],
        "one"
    );
    assert_eq!(
        get("unknown", Some(&authority))
            .unwrap_err()
            .status()
            .unwrap()
            .code,
        401
    );

    let other = berth.path("other.crt");
    let stranger = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    fs::write(&other, stranger.cert.pem()).unwrap();
    for ca_file in [None, Some(&*other)] {
        match get(&token, ca_file) {
            Err(ClientError::Unreachable { source, .. }) => {
                assert_contains!(source, "UnknownIssuer")
            }
            other => panic!("{other:?}"),
        }
    }
    fs::write(&other, "").unwrap();
    assert_contains!(
        get(&token, Some(&other)).unwrap_err(),
        "holds no certificate"
    );
}

fn a_run_over_tls_outlasts_a_restart(engine: &Engine) {
    let (mut berth, token) = listening(engine);
    let url = berth.url();
    let client = ApiClient::tls(&url, &token, Some(&berth.state.join("tls/ca.crt"))).unwrap();
    berth.arguments = vec![format!("--listen={}", url.trim_start_matches("https://"))];
    let request = RunRequest {
        stdin: Some(true),
        ..RunRequest::new(
            ["sh", "-c", "cat; exit 7"]
                .map(|word| word.parse().unwrap())
                .into(),
        )
    };
    let data = noise(3 << 20);
    block_on(async {
        let mut stream = RunStream::open(&client, "conversations/one/run", Some(&request), true)
            .await
            .unwrap();
        let (mut unsent, mut echoed) = (data.chunks(64 << 10), Vec::new());
        let (mut has_restarted, mut has_reconnected) = (false, false);
        let run = loop {
            while stream.has_room()
                && let Some(piece) = unsent.next()
            {
                stream.write(Chunk::new(Channel::Stdin, piece));
            }
            if unsent.len() == 0 {
                stream.close_input();
            }
            match stream.next().await.unwrap() {
                RunEvent::Output(chunk) => echoed.extend_from_slice(chunk.data()),
                RunEvent::Reconnected => has_reconnected = true,
                RunEvent::End(run) => break run,
                _ => {}
            }
            if !echoed.is_empty() && !has_restarted {
                berth.restart();
                has_restarted = true;
            }
        };
        assert!(has_reconnected);
        assert!(echoed == data, "{} bytes came back", echoed.len());
        assert_eq!(run.status.exit_code, Some(7));
    });
}
