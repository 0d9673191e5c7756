//! What a Pod's status means.

use std::{net::IpAddr, time::Duration};

use berth_controllers::{ContainerName, EngineState, Listed};
use berth_specs::{Reason, Refusal, Timestamp};
use serde_json::Value;

use super::object::Object;
use crate::label;

/// How long a kubelet gets to end a Pod that has been deleted.
pub const KUBELET_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Pod(pub Object);

impl std::ops::Deref for Pod {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.0
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default().trim()
}

impl Pod {
    fn condition(&self, kind: &str) -> &Value {
        let all = self.status["conditions"].as_array().into_iter().flatten();
        all.into_iter()
            .find(|condition| condition["type"] == kind)
            .unwrap_or(&Value::Null)
    }

    /// Init containers first.
    fn containers(&self) -> impl Iterator<Item = &Value> {
        ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .filter_map(|list| self.status[list].as_array())
            .flatten()
    }

    pub fn name(&self) -> ContainerName {
        ContainerName(self.metadata.name.as_str().into())
    }

    pub fn address(&self) -> Option<IpAddr> {
        text(&self.status["podIP"])
            .parse()
            .ok()
            .filter(|_| !self.has_ended())
    }

    pub fn has_ended(&self) -> bool {
        matches!(text(&self.status["phase"]), "Succeeded" | "Failed")
    }

    /// When a node stops reporting, the cluster marks its Pods as not ready, and cannot finish deleting them.
    pub fn is_on_lost_node(&self) -> bool {
        self.metadata
            .deletion_timestamp
            .is_some_and(|time| Timestamp::now().since(time) > KUBELET_TIMEOUT)
            || (self.condition("Ready")["status"] == "False"
                && self.condition("ContainersReady")["status"] == "True")
    }

    pub fn node_lost(&self) -> Refusal {
        let node = &self.spec.node_name;
        Refusal::new(
            Reason::NodeLost,
            format!(
                "the node {node} does not answer, and {} may still run there",
                self.name()
            ),
        )
        .remedy(format!(
            "Bring it back. If it is off for good, run: kubectl delete node {node}"
        ))
    }

    pub fn listed(&self) -> Option<Listed> {
        Some(Listed {
            name: self.name(),
            conversation: self.label(label::CONVERSATION)?.parse().ok()?,
            role: self.label(label::ROLE)?.parse().ok()?,
            fingerprint: serde_json::from_str(self.metadata.annotations.get(label::FINGERPRINT)?)
                .ok()?,
            state: match text(&self.status["phase"]) {
                _ if self.has_ended() => EngineState::Stopped,
                _ if self.is_being_deleted() && self.is_on_lost_node() => EngineState::Unknown,
                "Pending" | "Running" => EngineState::Running,
                _ => EngineState::Unknown,
            },
        })
    }

    /// Why no node takes it. That may pass, as when a volume is being made or a node is being added.
    pub fn unschedulable(&self) -> Option<Refusal> {
        let scheduled = self.condition("PodScheduled");
        (scheduled["reason"] == "Unschedulable").then(|| {
            let why = text(&scheduled["message"])
                .split(" preemption:")
                .next()
                .unwrap_or_default()
                .trim_end_matches('.');
            let remedy = match why {
                _ if why.contains("unbound") || why.contains("bind") => {
                    "Check cluster.storageClass in the Runtime. Run: kubectl describe pvc"
                }
                _ if why.contains("olume") => {
                    "If its volumes' node is gone for good, run: berth restore FILE -c NAME"
                }
                _ => "Lower its limits, or add a node",
            };
            Refusal::new(
                Reason::Unschedulable,
                format!("no node can take its Pod: {why}"),
            )
            .remedy(remedy)
        })
    }

    /// Why it will not come up by itself.
    pub fn failure(&self) -> Option<Refusal> {
        let failed = |why: &str| {
            Refusal::new(
                Reason::StartFailed,
                format!("its Pod did not come up: {why}"),
            )
            .remedy("Run: kubectl get events")
        };
        let stuck = |container: &Value| {
            let (waiting, image) = (&container["state"]["waiting"], text(&container["image"]));
            let message = text(&waiting["message"]);
            match text(&waiting["reason"]) {
                "ErrImagePull"
                | "ImagePullBackOff"
                | "InvalidImageName"
                | "RegistryUnavailable" => Some(match container["name"] == "berth" {
                    true => failed(&format!("Berth's own image cannot be pulled: {message}"))
                        .remedy(format!("Correct {}", super::OWN_IMAGE)),
                    false => Refusal::new(
                        Reason::ImageMissing,
                        format!("image {image} cannot be pulled: {message}"),
                    )
                    .remedy("Push it, then run: berth image pull"),
                }),
                "CreateContainerConfigError" | "CreateContainerError" => Some(failed(message)),
                _ => None,
            }
        };
        self.containers()
            .find_map(stuck)
            .or_else(|| self.has_ended().then(|| failed(&self.cause_of_death())))
    }

    /// What the last container said as it ended well, and the image that it ran.
    pub fn answer(&self) -> Option<(&str, &str)> {
        let last = self
            .containers()
            .last()
            .filter(|it| it["state"]["terminated"]["exitCode"] == 0)?;
        Some((
            text(&last["state"]["terminated"]["message"]),
            text(&last["imageID"]),
        ))
    }

    pub fn cause_of_death(&self) -> String {
        let (disruption, status) = (self.condition("DisruptionTarget"), &self.status);
        let ended = self
            .containers()
            .map(|it| &it["state"]["terminated"])
            .find(|it| it["exitCode"].as_i64() > Some(0));
        match ended {
            _ if disruption["status"] == "True" => {
                format!("the cluster evicted it: {}", text(&disruption["message"]))
            }
            _ if status["reason"].is_string() => {
                format!(
                    "the cluster ended it ({}): {}",
                    text(&status["reason"]),
                    text(&status["message"])
                )
            }
            _ if self.is_being_deleted() => "its Pod was deleted".into(),
            Some(ended) if ended["reason"] == "OOMKilled" => "out of memory (limits.memory)".into(),
            Some(ended) if ended["exitCode"] == 137 => "it was killed from outside".into(),
            Some(ended) => {
                format!(
                    "a container exited with status {}. {}",
                    ended["exitCode"],
                    text(&ended["message"])
                )
            }
            None => "its supervisor exited".into(),
        }
    }
}
