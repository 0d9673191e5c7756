//! One install of Berth: a scratch home folder, its daemon, and the CLI.

use std::os::unix::process::CommandExt;
use std::{
    ffi::OsString,
    io::Write,
    os::unix::{fs::chown, net::UnixStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use super::*;

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn outcome(&mut self) -> Outcome;

    /// What a command that is to succeed prints, trimmed.
    #[track_caller]
    fn ok(&mut self) -> String {
        let outcome = self.outcome();
        assert_eq!(outcome.code, 0, "{}{}", outcome.stdout, outcome.stderr);
        outcome.stdout.trim().to_owned()
    }

    /// What a command that is to exit with `code` complains of.
    #[track_caller]
    fn fails(&mut self, code: i32) -> String {
        let outcome = self.outcome();
        assert_eq!(outcome.code, code, "{}{}", outcome.stdout, outcome.stderr);
        outcome.stderr
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout,
            stderr,
        }
    }
}

impl Run for Command {
    fn outcome(&mut self) -> Outcome {
        self.output()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.get_program()))
            .into()
    }
}

pub struct Berth<'a> {
    pub engine: &'a Engine,
    /// The daemon and the CLI.
    pub binary: PathBuf,
    pub state: PathBuf,
    /// Further arguments and variables for the daemon.
    pub arguments: Vec<String>,
    pub env: Vec<(&'static str, OsString)>,
    /// A command that the daemon is started through.
    pub wrapper: Vec<String>,
    /// Whether that command starts as root, and itself changes to the engine's account.
    pub wrapper_is_root: bool,
    home: TempDir,
    daemon: Option<Child>,
    pub install: String,
}

impl<'a> Berth<'a> {
    /// An install whose daemon is yet to be started.
    pub fn new(engine: &'a Engine) -> Self {
        let home = tempfile::tempdir_in(&engine.dir).unwrap();
        chown(home.path(), Some(engine.container_user()), Some(engine.gid)).unwrap();
        let env = vec![(
            "CONTAINER_HOST",
            format!("unix://{}", engine.socket.display()).into(),
        )];
        Self {
            engine,
            binary: engine.binary(),
            state: home.path().join(".berth"),
            arguments: Vec::new(),
            wrapper: Vec::new(),
            wrapper_is_root: false,
            env,
            home,
            daemon: None,
            install: "none".into(),
        }
    }

    /// A running daemon with one conversation, `one`.
    pub fn start(engine: &'a Engine) -> Self {
        Self::new(engine).started()
    }

    pub fn with(mut self, arguments: &str) -> Self {
        self.arguments
            .extend(arguments.split(' ').map(String::from));
        self
    }

    pub fn started(mut self) -> Self {
        self.serve();
        self.runtime(json!({}));
        self.declare("one", json!({}));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Makes a folder under `shared/` that runs may write.
    pub fn shared(&self, name: &str) -> PathBuf {
        let folder = self.path("shared").join(name);
        fs::create_dir_all(&folder).unwrap();
        chown(&folder, Some(self.engine.container_user()), None).unwrap();
        folder
    }

    pub fn workspace(&self, conversation: &str) -> PathBuf {
        let on_a_node = |cluster: &Cluster| {
            let claims = cluster.list(
                "persistentvolumeclaims",
                &format!(
                    "berth.install={},berth.conversation={conversation}",
                    self.install
                ),
            );
            cluster.folder_of(
                claims
                    .iter()
                    .find(|claim| text(&claim["metadata"]["name"]).contains("-workspace-"))?,
            )
        };
        self.engine
            .cluster
            .as_ref()
            .and_then(on_a_node)
            .unwrap_or_else(|| self.path("Berth/slack").join(conversation))
    }

    /// One of this machine's programs, as a command for the conversation's runs.
    pub fn lend(&self, program: &str, conversation: &str) -> String {
        self.cli(&format!("wake {conversation}")).ok();
        let copy = format!(
            "it=$(command -v $0); cp $it $(ldd $it | grep -o '=> /[^ ]*' | cut -c4-) {}",
            self.workspace(conversation).display()
        );
        Command::new("sh").args(["-c", &copy, program]).ok();
        format!("/.berth/bin/ld-* --library-path $BERTH_WORKSPACE $BERTH_WORKSPACE/{program}")
    }

    /// Makes an image or moves its tag, as a pull would, and waits out the second that this may take to apply.
    pub fn pull_image(&self, reference: &str, version: &str) {
        self.engine.make_image(reference, version);
        if self.engine.is_cluster() {
            self.cli(&format!("image pull {reference}")).ok();
        }
        sleep(1.0);
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.engine.command(program);
        command
            .env("HOME", self.home.path())
            .env("BERTH_DIR", &self.state)
            .envs(self.env.iter().cloned())
            .current_dir(self.home.path());
        command
    }

    pub fn cli(&self, arguments: &str) -> Command {
        let mut command = self.command(&self.binary);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn serve(&mut self) {
        let log = fs::File::options()
            .create(true)
            .append(true)
            .open(self.path("daemon.log"))
            .unwrap();
        let mut daemon = self.command("/usr/bin/env");
        if self.wrapper_is_root {
            daemon.uid(0).gid(0);
        }
        daemon.args(&self.wrapper).arg(&self.binary).args([
            "serve",
            "--log-format=json",
            "--log-level=debug",
        ]);
        let mut daemon = daemon.args(&self.arguments).stderr(log).spawn().unwrap();
        let is_serving = || {
            self.logged("serving").last().is_some()
                && UnixStream::connect(self.state.join("berth.sock")).is_ok()
        };
        eventually("the daemon serves", || {
            is_serving() || daemon.try_wait().unwrap().is_some()
        });
        assert!(
            daemon.try_wait().unwrap().is_none(),
            "the daemon exited:\n{}",
            self.log()
        );
        self.daemon = Some(daemon);
        self.install = text(&self.logged("serving").last().unwrap()["install"]);
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    /// As `kill -9` does.
    pub fn crash(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.kill().unwrap();
            daemon.wait().unwrap();
        }
    }

    pub fn shut_down(&mut self) {
        Command::new("kill").arg(self.pid().to_string()).ok();
        assert!(self.daemon.take().unwrap().wait().unwrap().success());
    }

    pub fn restart(&mut self) {
        self.crash();
        self.serve();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("daemon.log")).unwrap_or_default()
    }

    pub fn logged(&self, message: &str) -> Vec<Value> {
        self.log()
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["message"] == message)
            .collect()
    }

    pub fn api(&self) -> Api {
        Api::unix(&self.state.join("berth.sock"), "/apis/berth/v1/")
    }

    pub fn url(&self) -> String {
        text(&self.api().get("address")["url"])
    }

    pub fn api_with(&self, token: &str) -> Api {
        Api::tls(&self.url(), &self.state.join("tls/ca.crt"), token)
    }

    /// Declares a Connector, and gives the API as it sees it. The daemon needs `--listen`.
    pub fn connector(&self, name: &str, spec: Value) -> Api {
        self.apply(&[record("Connector", name, spec)]);
        self.api_with(&self.cli(&format!("token create {name}")).ok())
    }

    /// Runs the CLI with records on its standard input.
    pub fn feed(&self, arguments: &str, records: &[Value]) -> Outcome {
        let mut child = self
            .cli(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let documents: String = records
            .iter()
            .map(|record| format!("---\n{record}\n"))
            .collect();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(documents.as_bytes())
            .unwrap();
        child.wait_with_output().unwrap().into()
    }

    pub fn set_secret(&self, arguments: &str, value: &str) {
        let mut set = self.command("sh");
        set.args(["-c", &format!("echo \"$1\" | $0 secret set {arguments}")])
            .arg(&self.binary)
            .arg(value)
            .ok();
    }

    #[track_caller]
    pub fn apply(&self, records: &[Value]) -> String {
        let outcome = self.feed("apply -f -", records);
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        outcome.stdout
    }

    /// A Runtime with the test image as its default, and on a host `shared/` as its shared folder.
    pub fn runtime_record(&self, spec: Value) -> Value {
        let place = match &self.engine.cluster {
            Some(cluster) => {
                json!({"engine": "kubernetes", "cluster": {"podPidsLimit": 1024, "registry": cluster.registry}})
            }
            None => json!({"sharedFolders": [self.path("shared")]}),
        };
        let base = merged(
            place,
            json!({"defaults": {"image": BUSYBOX}, "minFreeDisk": 0}),
        );
        record("Runtime", "default", merged(base, spec))
    }

    #[track_caller]
    pub fn runtime(&self, spec: Value) {
        self.apply(&[self.runtime_record(spec)]);
    }

    #[track_caller]
    pub fn declare(&self, name: &str, spec: Value) {
        self.apply(&[record(
            "Conversation",
            name,
            merged(json!({"platform": "slack"}), spec),
        )]);
    }

    /// Lowers a conversation's process limit to `pids`, or as far as the engine goes, and gives the limit.
    pub fn limit_processes(&self, name: &str, pids: u32) -> u32 {
        let pids = if self.engine.is_cluster() { 1024 } else { pids };
        self.declare(name, json!({"limits": {"pids": pids}}));
        pids
    }

    /// `berth run`, where `how` is the conversation and any options.
    pub fn sh(&self, how: &str, script: &str) -> Command {
        let mut command = self.cli(&format!("run {how} -- sh -c"));
        command.arg(script);
        command
    }

    /// Starts a detached run, and gives its name.
    pub fn detach(&self, how: &str, script: &str) -> String {
        self.sh(&format!("{how} -d"), script).ok()
    }

    /// What a run prints, once Berth no longer refuses it.
    #[track_caller]
    pub fn once_served(&self, how: &str, script: &str) -> String {
        let mut printed = None;
        eventually("work is taken", || {
            let outcome = self.sh(how, script).outcome();
            assert!([0, 125].contains(&outcome.code), "{outcome:?}");
            printed = (outcome.code == 0).then_some(outcome.stdout);
            printed.is_some()
        });
        printed.unwrap().trim().to_owned()
    }

    /// Why a run is refused.
    #[track_caller]
    pub fn refusal(&self, how: &str) -> String {
        self.sh(how, "true").fails(125)
    }

    pub fn status(&self, object: &str) -> Value {
        let object = if object.contains('/') {
            object.to_owned()
        } else {
            format!("conversations/{object}")
        };
        self.api().get(&object)["status"].take()
    }

    #[track_caller]
    pub fn wait_for(&self, object: &str, phase: &str) {
        eventually(&format!("{object} is {phase}"), || {
            self.status(object)["phase"] == phase
        });
    }

    pub fn condition(&self, object: &str, kind: &str) -> Value {
        items(&self.status(object)["conditions"])
            .into_iter()
            .find(|condition| condition["type"] == kind)
            .unwrap_or_default()
    }

    /// The reason and the message of each event, a line each.
    pub fn events(&self) -> String {
        items(&self.api().get("events")["items"])
            .iter()
            .map(|event| {
                format!(
                    "{} {}: {}\n",
                    text(&event["object"]),
                    text(&event["reason"]),
                    text(&event["message"])
                )
            })
            .collect()
    }

    /// The query that keeps an engine's listing to this install.
    pub fn filter(&self) -> String {
        serde_urlencoded::to_string([(
            "filters",
            json!({"label": [format!("berth.install={}", self.install)]}).to_string(),
        )])
        .unwrap()
    }

    /// Each file under the scratch home folder whose path or content holds `mark`, but for the daemon's log.
    pub fn files_with(&self, mark: &str) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for entry in walkdir::WalkDir::new(self.home.path()) {
            let path = entry.unwrap().into_path();
            // The supervisor is a copy of the binary, and large.
            if path == self.path("daemon.log") || path.starts_with(self.state.join("supervisor")) {
                continue;
            }
            let is_file = path.symlink_metadata().unwrap().is_file();
            let mut search = Command::new("grep");
            search.args(["--quiet", "--fixed-strings", mark]).arg(&path);
            if path.to_string_lossy().contains(mark) || (is_file && search.outcome().code == 0) {
                found.push(path);
            }
        }
        found
    }

    /// This install's containers, as the engine lists them.
    pub fn all_containers(&self) -> Vec<Value> {
        if let Some(cluster) = &self.engine.cluster {
            return cluster
                .list("pods", &format!("berth.owner={}", self.install))
                .iter()
                .map(Cluster::as_container)
                .collect();
        }
        let mut listed = Value::Null;
        // Podman fails a listing during which a container is removed.
        eventually("the engine lists containers", || {
            listed = self
                .engine
                .api()
                .send(
                    "GET",
                    &format!("/containers/json?all=1&{}", self.filter()),
                    None,
                )
                .1;
            listed.is_array()
        });
        items(&listed)
            .into_iter()
            .filter(|container| container["Labels"]["berth.conversation"].is_string())
            .collect()
    }

    /// The id of each of a conversation's containers that is in `state`, or in any if that is empty.
    pub fn containers(&self, conversation: &str, state: &str) -> Vec<String> {
        let is_meant = |it: &&Value| {
            it["Labels"]["berth.conversation"] == conversation
                && (state.is_empty() || it["State"] == state)
        };
        self.all_containers()
            .iter()
            .filter(is_meant)
            .map(|container| text(&container["Id"]))
            .collect()
    }

    /// The id of the conversation's one running container.
    #[track_caller]
    pub fn container(&self, conversation: &str) -> String {
        eventually("it has one running container", || {
            self.containers(conversation, "running").len() == 1
        });
        self.containers(conversation, "running").remove(0)
    }

    /// An engine's listing can lag behind its answer to a stop.
    #[track_caller]
    pub fn wait_until_down(&self, conversation: &str) {
        eventually("it has no running container", || {
            self.containers(conversation, "running").is_empty()
        });
    }

    /// The HOMEs that there are: the names of claims, or the paths of folders.
    pub fn homes(&self) -> Vec<String> {
        if let Some(cluster) = &self.engine.cluster {
            let claims = cluster.list(
                "persistentvolumeclaims",
                &format!("berth.install={}", self.install),
            );
            return claims
                .iter()
                .map(|claim| text(&claim["metadata"]["name"]))
                .filter(|it| it.contains("-home-"))
                .collect();
        }
        let folders = fs::read_dir(self.state.join("homes")).unwrap().flatten();
        let homes =
            folders.flat_map(|folder| ["home", "admin"].map(|name| folder.path().join(name)));
        homes
            .filter(|home| home.exists())
            .map(|home| home.display().to_string())
            .collect()
    }
}

impl Drop for Berth<'_> {
    fn drop(&mut self) {
        self.crash();
        if thread::panicking() {
            let log = self.log();
            eprintln!(
                "The daemon's last words:\n{}",
                log.lines()
                    .rev()
                    .take(25)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .rev()
                    .collect::<Vec<_>>()
                    .join("\n")
            );
        }
        if self.engine.is_cluster() {
            for kind in ["pods", "persistentvolumeclaims"] {
                let path = format!(
                    "{kind}?gracePeriodSeconds=0&labelSelector=berth.install={}",
                    self.install
                );
                self.engine.api().send("DELETE", &path, None);
            }
            return;
        }
        let listed = self
            .engine
            .api()
            .send(
                "GET",
                &format!("/containers/json?all=1&{}", self.filter()),
                None,
            )
            .1;
        for container in listed.as_array().into_iter().flatten() {
            self.engine.api().send(
                "DELETE",
                &format!("/containers/{}?force=1", text(&container["Id"])),
                None,
            );
        }
    }
}
