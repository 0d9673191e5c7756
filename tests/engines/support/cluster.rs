//! A private Kubernetes cluster, set up as `examples/kubernetes` says.

use std::{
    os::fd::AsFd,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde::Deserialize;

use super::*;

pub const OWN_IMAGE: &str = "berth-test/berth:latest";

#[derive(Deserialize)]
pub struct Cluster {
    dir: PathBuf,
    kubeconfig: PathBuf,
    kubectl: PathBuf,
    netns: PathBuf,
    pub registry: String,
}

impl Cluster {
    /// Moves this thread, and all that it starts, to where the API server and the Pods can be reached.
    pub fn enter(&self) {
        rustix::thread::move_into_link_name_space(
            fs::File::open(&self.netns).unwrap().as_fd(),
            None,
        )
        .unwrap();
    }

    /// Gives the variables of a daemon that has only the example's Role.
    pub fn prepare(&self, binary: &Path) -> [(String, String); 2] {
        let (tar, kubeconfig) = (
            self.dir.join("berth.tar"),
            self.dir.join("daemon.kubeconfig"),
        );
        Command::new(repository().join("scripts/berth-image"))
            .arg(binary)
            .stdout(fs::File::create(&tar).unwrap())
            .ok();
        self.script("load").arg(OWN_IMAGE).arg(tar).ok();
        self.kubectl("apply -f")
            .arg(repository().join("examples/kubernetes/access.yaml"))
            .ok();
        eventually("the namespace is ready", || {
            self.kubectl("get serviceaccount default").outcome().code == 0
        });
        let mut config = self.config();
        config["users"][0]["user"]["token"] = self
            .kubectl("create token berth --duration 24h")
            .ok()
            .into();
        config["contexts"][0]["context"]["namespace"] = "berth".into();
        fs::write(&kubeconfig, config.to_string()).unwrap();
        [
            ("KUBECONFIG".into(), kubeconfig.display().to_string()),
            ("BERTH_IMAGE".into(), OWN_IMAGE.into()),
        ]
    }

    fn config(&self) -> Value {
        serde_json::from_slice(&fs::read(&self.kubeconfig).unwrap()).unwrap()
    }

    /// `push`, `load` or `lose`.
    pub fn script(&self, verb: &str) -> Command {
        let mut command = Command::new(repository().join("scripts/cluster"));
        command.arg(verb).arg(&self.dir);
        command
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.kubectl);
        command
            .env_clear()
            .env("HOME", &self.dir)
            .env("KUBECONFIG", &self.kubeconfig)
            .stdin(Stdio::null());
        command
            .args(["--namespace", "berth"])
            .args(arguments.split(' '));
        command
    }

    pub fn api(&self) -> Api {
        let token = text(&self.config()["users"][0]["user"]["token"]);
        Api::tls("https://10.96.0.1", &self.dir.join("ca.crt"), &token)
            .under("/api/v1/namespaces/berth/")
    }

    pub fn list(&self, kind: &str, selector: &str) -> Vec<Value> {
        items(&self.api().get(&format!("{kind}?labelSelector={selector}"))["items"])
    }

    /// A Pod in the shape of a local engine's listing, with its name for an id.
    pub fn as_container(pod: &Value) -> Value {
        let has_ended = ["Succeeded", "Failed"]
            .iter()
            .any(|phase| pod["status"]["phase"] == *phase);
        json!({"Id": pod["metadata"]["name"], "Labels": pod["metadata"]["labels"], "State": if has_ended { "exited" } else { "running" }})
    }

    /// The folder on a node that holds what runs see of a claim.
    pub fn folder_of(&self, claim: &Value) -> Option<PathBuf> {
        let node =
            claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].as_str()?;
        Some(self.dir.join(node).join(format!(
            "volumes/pvc-{}/files",
            text(&claim["metadata"]["uid"])
        )))
    }

    /// The id, outside the cluster, of a Pod's PID 1.
    pub fn supervisor_of(&self, pod: &str) -> String {
        let uid = text(&self.api().get(&format!("pods/{pod}"))["metadata"]["uid"]);
        let is_meant = |pid: &String| {
            let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
            read("cmdline").contains("\0supervise\0") && read("cgroup").contains(&uid)
        };
        let mut all = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|entry| entry.file_name().into_string().unwrap());
        all.find(is_meant).expect("the Pod has no supervisor")
    }
}
