//! A daemon in a scratch folder, and its API.

use std::{
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use berth_client::{ApiClient, ClientError, body_of};
use berth_controllers::{ContainerName, EngineState};
use berth_engines::{Engines, fake::FakeHost};
use berth_host::layout::Layout;
use berth_test_common::*;
use http_body_util::BodyExt;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, Lines},
    runtime::Runtime,
};

use crate::{
    daemon::{self, Options},
    data::recovery::Start,
};

pub const IMAGE: &str = "berth-test/fake";
/// A script that goes on until [`Daemon::open_gate`], or until the test's folder is removed.
pub const WAIT_AT_GATE: &str =
    "touch gate; while [ -e $BERTH_WORKSPACE/gate ]; do sleep 0.02; done";

pub fn fake_host() -> Arc<FakeHost> {
    let host = FakeHost::new();
    host.tag(&IMAGE.parse().unwrap(), "sha256:1");
    host
}

pub fn layout_in(home: &Path) -> Layout {
    Layout {
        home: home.into(),
        state: home.join("state"),
        database: home.join("state/berth.db"),
        homes: home.join("state/homes"),
        workspaces: home.join("workspaces"),
        specs: None,
        tls_key: None,
    }
}

pub fn runtime_record(spec: Value) -> Value {
    record(
        "Runtime",
        "default",
        merged(
            json!({"defaults": {"image": IMAGE}, "minFreeDisk": 0}),
            spec,
        ),
    )
}

pub struct Daemon {
    /// The daemon's tasks. It has several threads, so that nothing may rely on there being one.
    tasks: Option<Runtime>,
    client: ApiClient,
    requests: Runtime,
    pub engine: Arc<FakeHost>,
    pub layout: Layout,
    _home: TempDir,
}

impl Daemon {
    /// A running daemon with one conversation, `one`.
    pub fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let layout = layout_in(home.path());
        let mut daemon = Self {
            tasks: None,
            client: ApiClient::unix(layout.socket()),
            requests: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap(),
            engine: fake_host(),
            layout,
            _home: home,
        };
        daemon.serve();
        daemon.runtime(json!({}));
        daemon.declare("one", json!({}));
        daemon
    }

    pub fn serve(&mut self) {
        let (layout, host) = (self.layout.clone(), self.engine.clone());
        let options = Options {
            listen: None,
            resync: Duration::from_secs(1),
            grace: Duration::from_secs(60),
            engine_timeout: Duration::from_secs(60),
            start: Start::Usual,
        };
        let tasks = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(3)
            .enable_all()
            .build()
            .unwrap();
        let serving = tasks.spawn(async move {
            let make_engines = |context| Engines::fake(context, host);
            daemon::serve(layout, options, make_engines, std::future::pending())
                .await
                .unwrap();
        });
        self.tasks = Some(tasks);
        eventually("the daemon serves", || {
            assert!(!serving.is_finished(), "the daemon did not start");
            self.requests
                .block_on(self.client.get::<Value>("runtimes"))
                .is_ok()
        });
    }

    /// Ends every task where it stands, so nothing is saved on the way out.
    pub fn crash(&mut self) {
        self.tasks = None;
        // Another test's new process holds copies of the daemon's locks until it has begun its own program.
        for path in [
            self.layout.state.join("daemon.lock"),
            self.layout.state.join("berth.db.lock"),
        ] {
            let file = std::fs::File::open(path).unwrap();
            file.lock().unwrap();
            file.unlock().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.crash();
        self.serve();
    }

    /// The status code, and the answer's bytes.
    pub fn bytes(&self, method: &str, path: &str, body: Vec<u8>) -> (u16, Vec<u8>) {
        self.requests.block_on(async {
            match self
                .client
                .send(method.parse().unwrap(), path, "*/*", body_of(body))
                .await
            {
                Ok(answer) => (
                    answer.status().as_u16(),
                    answer.collect().await.unwrap().to_bytes().into(),
                ),
                Err(ClientError::Status(status)) => {
                    (status.code, serde_json::to_vec(&status).unwrap())
                }
                Err(error) => panic!("{method} {path}: {error:?}"),
            }
        })
    }

    pub fn send(&self, method: &str, path: &str, body: Option<Value>) -> (u16, Value) {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let (code, answer) = self.bytes(method, path, body.into());
        (code, serde_json::from_slice(&answer).unwrap_or_default())
    }

    #[track_caller]
    pub fn ok(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        let (code, answer) = self.send(method, path, body);
        assert!(
            (200..300).contains(&code),
            "{method} {path} answered {code}: {answer}"
        );
        answer
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ok("GET", path, None)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.ok("POST", path, Some(body))
    }

    /// The status code and the reason of a request that is to fail.
    pub fn refusal(&self, method: &str, path: &str, body: Value) -> String {
        let (code, status) = self.send(method, path, Some(body));
        format!("{code} {}", status["reason"].as_str().unwrap_or_default())
    }

    /// The lines of a watch on conversations.
    pub fn watch(&self, query: &str) -> impl Iterator<Item = String> + use<'_> {
        let path = format!("conversations?watch=true&{query}");
        let body = self
            .requests
            .block_on(self.client.stream(&path, "*/*"))
            .unwrap();
        let mut lines: Lines<Pin<Box<dyn AsyncBufRead>>> = AsyncBufReadExt::lines(Box::pin(body));
        std::iter::from_fn(move || {
            let next = async { tokio::time::timeout(DEADLINE, lines.next_line()).await };
            self.requests
                .block_on(next)
                .expect("the watch is silent")
                .unwrap()
        })
    }

    #[track_caller]
    pub fn apply(&self, records: &[Value]) {
        self.post("apply", json!({"items": records}));
    }

    #[track_caller]
    pub fn runtime(&self, spec: Value) {
        self.apply(&[runtime_record(spec)]);
    }

    #[track_caller]
    pub fn declare(&self, name: &str, spec: Value) {
        self.apply(&[record(
            "Conversation",
            name,
            merged(json!({"platform": "slack"}), spec),
        )]);
    }

    /// Runs a script to its end. `more` is added to the request.
    pub fn exec(&self, conversation: &str, script: &str, more: Value) -> Value {
        let request = merged(json!({"command": ["sh", "-c", script]}), more);
        self.send(
            "POST",
            &format!("conversations/{conversation}/exec"),
            Some(request),
        )
        .1
    }

    /// What a script that is to succeed prints, trimmed.
    #[track_caller]
    pub fn sh(&self, conversation: &str, script: &str) -> String {
        let answer = self.exec(conversation, script, json!({}));
        assert_eq!(answer["exitCode"], 0, "{answer}");
        text(&answer["stdout"]).trim().to_owned()
    }

    /// Starts a detached run, and gives its path.
    #[track_caller]
    pub fn detach(&self, conversation: &str, script: &str, more: Value) -> String {
        let request = merged(json!({"command": ["sh", "-c", script]}), more);
        let run = self.post(&format!("conversations/{conversation}/runs"), request);
        format!("runs/{}", text(&run["metadata"]["name"]))
    }

    pub fn logs(&self, run: &str) -> String {
        String::from_utf8(self.bytes("GET", &format!("{run}/logs"), Vec::new()).1).unwrap()
    }

    pub fn workspace(&self, conversation: &str) -> PathBuf {
        self.layout.workspaces.join("slack").join(conversation)
    }

    pub fn wait_until_at_gate(&self, conversation: &str) {
        eventually("a run is at the gate", || {
            self.workspace(conversation).join("gate").exists()
        });
    }

    pub fn open_gate(&self, conversation: &str) {
        self.wait_until_at_gate(conversation);
        std::fs::remove_file(self.workspace(conversation).join("gate")).unwrap();
    }

    #[track_caller]
    pub fn status(&self, path: &str) -> Value {
        self.get(path)["status"].take()
    }

    #[track_caller]
    pub fn wait_for(&self, path: &str, phase: &str) {
        eventually(&format!("{path} is {phase}"), || {
            self.status(path)["phase"] == phase
        });
    }

    /// The conversation's containers that are up.
    pub fn running(&self, conversation: &str) -> Vec<ContainerName> {
        let mut all = self.engine.containers();
        all.retain(|it| *it.conversation == *conversation && it.state == EngineState::Running);
        all.into_iter().map(|container| container.name).collect()
    }
}
