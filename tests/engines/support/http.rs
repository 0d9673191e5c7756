//! HTTP through curl, as a user would try it.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    process::{Command, Stdio},
};

use super::*;

#[derive(Clone)]
pub struct Api {
    arguments: Vec<String>,
    socket: Option<PathBuf>,
    origin: String,
    root: &'static str,
}

impl Api {
    pub fn unix(socket: &Path, root: &'static str) -> Self {
        Self {
            arguments: vec!["--unix-socket".into(), socket.display().to_string()],
            socket: Some(socket.into()),
            origin: "http://localhost".into(),
            root,
        }
    }

    pub fn tls(url: &str, authority: &Path, token: &str) -> Self {
        let arguments = [
            "--cacert",
            authority.to_str().unwrap(),
            "--header",
            &format!("Authorization: Bearer {token}"),
        ];
        Self {
            arguments: arguments.map(String::from).into(),
            socket: None,
            origin: url.into(),
            root: "/apis/berth/v1/",
        }
    }

    pub fn under(self, root: &'static str) -> Self {
        Self { root, ..self }
    }

    /// A path that does not start with a slash lies under the API's root.
    fn target(&self, path: &str) -> String {
        format!(
            "{}{path}",
            if path.starts_with('/') { "" } else { self.root }
        )
    }

    pub fn curl(&self, method: &str, path: &str) -> Command {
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
        curl.args(&self.arguments)
            .arg(format!("{}{}", self.origin, self.target(path)));
        curl
    }

    pub fn bytes(&self, method: &str, path: &str, body: Option<&[u8]>) -> (u16, Vec<u8>) {
        let mut curl = self.curl(method, path);
        curl.args(["--write-out", "%{http_code}"]).args(
            body.map(|_| {
                [
                    "--header",
                    "Content-Type: application/json",
                    "--data-binary",
                    "@-",
                ]
            })
            .into_iter()
            .flatten(),
        );
        let mut child = curl
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(body.unwrap_or_default())
            .unwrap();
        let mut answer = child.wait_with_output().unwrap().stdout;
        let code = answer.split_off(answer.len() - 3);
        (String::from_utf8(code).unwrap().parse().unwrap(), answer)
    }

    pub fn send(&self, method: &str, path: &str, body: Option<Value>) -> (u16, Value) {
        let (code, answer) = self.bytes(
            method,
            path,
            body.map(|body| body.to_string())
                .as_deref()
                .map(str::as_bytes),
        );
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

    /// Tests poll with this, so on a Unix socket it does without a process for each call.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let Some(socket) = &self.socket else {
            return self.ok("GET", path, None);
        };
        let (mut socket, mut answer) = (UnixStream::connect(socket).unwrap(), String::new());
        let request = format!(
            "GET {} HTTP/1.0\r\nHost: localhost\r\n\r\n",
            self.target(path)
        );
        socket
            .set_read_timeout(Some(Duration::from_secs(120)))
            .unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert_eq!(
            answer.split(' ').nth(1),
            Some("200"),
            "GET {path} answered {answer}"
        );
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap_or_default()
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
