//! HTTP through curl, as a user would try it.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use super::*;

#[derive(Clone)]
pub struct Api {
    arguments: Vec<String>,
    origin: String,
    root: &'static str,
}

impl Api {
    pub fn unix(socket: &Path, root: &'static str) -> Self {
        Self {
            arguments: vec!["--unix-socket".into(), socket.display().to_string()],
            origin: "http://localhost".into(),
            root,
        }
    }

    pub fn tls(url: &str, authority: &Path, token: &str) -> Self {
        let arguments =
            ["--cacert", authority.to_str().unwrap(), "--header", &format!("Authorization: Bearer {token}")];
        Self { arguments: arguments.map(String::from).into(), origin: url.into(), root: "/apis/berth/v1/" }
    }

    pub fn under(self, root: &'static str) -> Self {
        Self { root, ..self }
    }

    /// A path that does not start with a slash lies under the API's root.
    pub fn curl(&self, method: &str, path: &str) -> Command {
        let root = if path.starts_with('/') { "" } else { self.root };
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--globoff",
            "--no-buffer",
            "--noproxy",
            "*",
            "--max-time",
            "120",
            "--request",
            method,
        ]);
        curl.args(&self.arguments).arg(format!("{}{root}{path}", self.origin));
        curl
    }

    pub fn bytes(&self, method: &str, path: &str, body: Option<&[u8]>) -> (u16, Vec<u8>) {
        let mut curl = self.curl(method, path);
        curl.args(["--write-out", "%{http_code}"]).args(
            body.map(|_| ["--header", "Content-Type: application/json", "--data-binary", "@-"])
                .into_iter()
                .flatten(),
        );
        let mut child = curl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(body.unwrap_or_default()).unwrap();
        let mut answer = child.wait_with_output().unwrap().stdout;
        let code = answer.split_off(answer.len() - 3);
        (String::from_utf8(code).unwrap().parse().unwrap(), answer)
    }

    pub fn send(&self, method: &str, path: &str, body: Option<Value>) -> (u16, Value) {
        let (code, answer) =
            self.bytes(method, path, body.map(|body| body.to_string()).as_deref().map(str::as_bytes));
        (code, serde_json::from_slice(&answer).unwrap_or_default())
    }

    #[track_caller]
    pub fn ok(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        let (code, answer) = self.send(method, path, body);
        assert!((200..300).contains(&code), "{method} {path} answered {code}: {answer}");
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
}
