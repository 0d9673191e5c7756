//! Calls to the API server, in one namespace.

use std::time::Duration;

use berth_controllers::EngineError;
use berth_specs::{EngineChoice, EngineInfo, Reason, Refusal};
use futures_util::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::api::{
    authorization::v1::SelfSubjectAccessReview,
    core::v1::{PersistentVolumeClaim, Pod, Secret},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Config, Resource,
    api::{
        ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams,
        Preconditions,
    },
    core::{Request, request},
    runtime::{WatchStreamExt, watcher},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::object::Object;

#[derive(Clone, Copy)]
pub enum Kind {
    Pod,
    Claim,
    Policy,
    Secret,
}

impl Kind {
    fn resource(self) -> ApiResource {
        match self {
            Self::Pod => ApiResource::erase::<Pod>(&()),
            Self::Claim => ApiResource::erase::<PersistentVolumeClaim>(&()),
            Self::Policy => ApiResource::erase::<NetworkPolicy>(&()),
            Self::Secret => ApiResource::erase::<Secret>(&()),
        }
    }
}

pub struct ClusterClient {
    kube: kube::Client,
    timeout: Duration,
    pub info: EngineInfo,
}

fn unavailable(message: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::EngineUnavailable, message).remedy("Run: berth doctor")
}

fn typed(kind: &ApiResource, mut json: Value) -> Value {
    (json["apiVersion"], json["kind"]) =
        (kind.api_version.clone().into(), kind.kind.clone().into());
    json
}

fn slim(object: DynamicObject) -> Option<Object> {
    serde_json::to_value(object)
        .and_then(serde_json::from_value)
        .ok()
}

impl ClusterClient {
    pub async fn connect(timeout: Duration) -> Result<Self, Refusal> {
        let unconfigured = |error: &dyn std::error::Error| {
            unavailable(format!("no cluster is configured: {error}"))
                .remedy("Run the daemon in the cluster, or set KUBECONFIG")
        };
        let config = Config::infer()
            .await
            .map_err(|error| unconfigured(&error))?;
        let socket = format!(
            "{}api/v1/namespaces/{}",
            config.cluster_url, config.default_namespace
        );
        let info = EngineInfo {
            name: EngineChoice::Kubernetes,
            version: String::new(),
            socket,
            rootless: false,
        };
        let mut client = Self {
            kube: config.try_into().map_err(|error| unconfigured(&error))?,
            timeout,
            info,
        };
        let version = client
            .call("connect", &[], client.kube.apiserver_version())
            .await?;
        client.info.version = version.map(|it| it.git_version).unwrap_or_default();
        Ok(client)
    }

    fn pods(&self) -> Api<DynamicObject> {
        Api::default_namespaced_with(self.kube.clone(), &Kind::Pod.resource())
    }

    /// Makes a call within the timeout. `None` stands for a failure with one of the `expected` reasons.
    async fn call<T>(
        &self,
        step: &str,
        expected: &[&str],
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Option<T>, Refusal> {
        let unreachable = |cause: String| {
            unavailable(format!(
                "the cluster at {} is unreachable: {cause}",
                self.info.socket
            ))
        };
        match tokio::time::timeout(self.timeout, call).await {
            Ok(Ok(answer)) => Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if expected.contains(&&*status.reason) => Ok(None),
            Ok(Err(kube::Error::Api(status))) if status.message.contains(" quota: ") => {
                Err(Refusal::new(Reason::NoCapacity, status.message).remedy(
                    "Raise the ResourceQuota, or give the conversation the limits that it asks for",
                ))
            }
            Ok(Err(kube::Error::Api(status))) => {
                let message = format!("the cluster would not {step}: {}", status.message);
                Err(EngineError::answered(status.code, message).into())
            }
            Ok(Err(error)) => Err(unreachable(
                anyhow::Error::new(error).root_cause().to_string(),
            )),
            Err(elapsed) => Err(unreachable(elapsed.to_string())),
        }
    }

    fn requests(&self, kind: Kind) -> Request {
        Request::new(DynamicObject::url_path(
            &kind.resource(),
            Some(self.kube.default_namespace()),
        ))
    }

    async fn send<T: DeserializeOwned>(
        &self,
        step: &str,
        expected: &[&str],
        request: Result<hyper::Request<Vec<u8>>, request::Error>,
    ) -> Result<Option<T>, Refusal> {
        self.call(
            step,
            expected,
            self.kube.request(request.map_err(unavailable)?),
        )
        .await
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<Object>, Refusal> {
        self.send(
            &format!("show {name}"),
            &["NotFound"],
            self.requests(kind).get(name, &Default::default()),
        )
        .await
    }

    pub async fn list(&self, kind: Kind, selector: &str) -> Result<Vec<Object>, Refusal> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Object>,
        }
        let request = self
            .requests(kind)
            .list(&ListParams::default().labels(selector));
        let listed = self
            .send::<List>(&format!("list {}", kind.resource().plural), &[], request)
            .await?;
        Ok(listed.map(|list| list.items).unwrap_or_default())
    }

    /// `None` if the name is taken.
    pub async fn create(&self, kind: Kind, json: Value) -> Result<Option<Object>, Refusal> {
        let (step, body) = (
            format!("create a {}", kind.resource().kind),
            typed(&kind.resource(), json).to_string(),
        );
        let mut retries = 0..5;
        loop {
            let request = self
                .requests(kind)
                .create(&PostParams::default(), body.clone().into());
            match self.send(&step, &["AlreadyExists"], request).await {
                // Creates that come together collide as they count against a ResourceQuota.
                Err(refusal)
                    if refusal.message.contains("cannot be fulfilled")
                        && retries.next().is_some() =>
                {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..100))).await
                }
                created => return created,
            }
        }
    }

    /// Creates the object, or undoes what has been changed in it.
    pub async fn apply(&self, kind: Kind, json: Value) -> Result<(), Refusal> {
        let name = json["metadata"]["name"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        let request = self.requests(kind).patch(
            &name,
            &PatchParams::apply("berth").force(),
            &Patch::Apply(typed(&kind.resource(), json)),
        );
        self.send::<Object>(&format!("write {name}"), &[], request)
            .await
            .map(drop)
    }

    /// Deletes this very object. `at_once` does not wait for a kubelet to confirm that a Pod has ended.
    pub async fn delete(
        &self,
        kind: Kind,
        Object { metadata, .. }: &Object,
        at_once: bool,
    ) -> Result<(), Refusal> {
        let options = DeleteParams {
            grace_period_seconds: at_once.then_some(0),
            preconditions: Some(Preconditions {
                uid: Some(metadata.uid.clone()),
                resource_version: None,
            }),
            ..DeleteParams::default()
        };
        let request = self.requests(kind).delete(&metadata.name, &options);
        self.send::<Object>(
            &format!("delete {}", metadata.name),
            &["NotFound", "Conflict"],
            request,
        )
        .await
        .map(drop)
    }

    /// Each state of this very Pod from now on, with `None` once it is gone. It rides out an absent API server.
    pub fn follow(&self, pod: &Object) -> impl Stream<Item = Option<Object>> + Send + use<> {
        let (states, pod) = (
            watcher::watch_object(self.pods(), &pod.metadata.name).default_backoff(),
            pod.clone(),
        );
        states
            .filter_map(async |state| state.ok())
            .map(move |state| state.and_then(slim).filter(|it| it.is(&pod)))
    }

    /// Each change to a Pod from now on, and whether it is the last.
    pub fn pod_events(
        &self,
        selector: &str,
    ) -> impl Stream<Item = Result<(Object, bool), Refusal>> + Send + use<> {
        let events = watcher(
            self.pods(),
            watcher::Config::default().labels(selector).page_size(50),
        );
        events.map_err(unavailable).try_filter_map(async |event| {
            Ok(match event {
                watcher::Event::Apply(pod) | watcher::Event::InitApply(pod) => {
                    slim(pod).map(|pod| (pod, false))
                }
                watcher::Event::Delete(pod) => slim(pod).map(|pod| (pod, true)),
                watcher::Event::Init | watcher::Event::InitDone => None,
            })
        })
    }

    pub async fn check_access(&self, verb: &str, kind: Kind) -> Result<(), Refusal> {
        let (ApiResource { group, plural, .. }, review) = (
            kind.resource(),
            ApiResource::erase::<SelfSubjectAccessReview>(&()),
        );
        let asked = json!({"namespace": self.kube.default_namespace(), "verb": verb, "group": group, "resource": plural});
        let asked = typed(&review, json!({"spec": {"resourceAttributes": asked}})).to_string();
        let request = Request::new(DynamicObject::url_path(&review, None))
            .create(&PostParams::default(), asked.into());
        match self.send::<Object>("review access", &[], request).await? {
            Some(answer) if answer.status["allowed"] == true => Ok(()),
            _ => Err(unavailable(format!("the daemon may not {verb} {plural}"))
                .remedy("Give it the Role in examples/kubernetes")),
        }
    }
}
