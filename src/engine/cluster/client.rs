//! Calls to the API server, in one namespace. Objects are plain JSON, so no unknown value fails a listing.

use std::time::Duration;

use berth_specs::{EngineChoice, EngineInfo, Reason, Refusal};
use futures_util::{Stream, StreamExt};
use k8s_openapi::api::{
    authorization::v1::SelfSubjectAccessReview,
    core::v1::{PersistentVolumeClaim, Pod, Secret},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Config,
    api::{
        ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions,
    },
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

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

pub struct Client {
    kube: kube::Client,
    timeout: Duration,
    pub info: EngineInfo,
}

fn unavailable(message: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::EngineUnavailable, message).remedy("Run: berth doctor")
}

fn object(kind: &ApiResource, json: Value) -> Result<DynamicObject, Refusal> {
    let types = DynamicObject::new("", kind).types;
    serde_json::from_value(json).map(|object| DynamicObject { types, ..object }).map_err(unavailable)
}

impl Client {
    pub async fn connect(timeout: Duration) -> Result<Self, Refusal> {
        let unconfigured = |error: &dyn std::error::Error| {
            unavailable(format!("no cluster is configured: {error}"))
                .remedy("Run the daemon in the cluster, or set KUBECONFIG")
        };
        let config = Config::infer().await.map_err(|error| unconfigured(&error))?;
        let socket = format!("{}api/v1/namespaces/{}", config.cluster_url, config.default_namespace);
        let info =
            EngineInfo { name: EngineChoice::Kubernetes, version: String::new(), socket, rootless: false };
        let mut client =
            Self { kube: config.try_into().map_err(|error| unconfigured(&error))?, timeout, info };
        let version = client.call("connect", &[], client.kube.apiserver_version()).await?;
        client.info.version = version.map(|it| it.git_version).unwrap_or_default();
        Ok(client)
    }

    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        Api::default_namespaced_with(self.kube.clone(), &kind.resource())
    }

    /// Makes a call within the timeout. `None` stands for one of the `expected` HTTP statuses.
    async fn call<T>(
        &self,
        step: &str,
        expected: &[u16],
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Option<T>, Refusal> {
        let unreachable = |cause: String| {
            unavailable(format!("the cluster at {} is unreachable: {cause}", self.info.socket))
        };
        match tokio::time::timeout(self.timeout, call).await {
            Ok(Ok(answer)) => Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if expected.contains(&status.code) => Ok(None),
            Ok(Err(kube::Error::Api(status))) => {
                Err(unavailable(format!("the cluster would not {step}: {}", status.message)))
            }
            Ok(Err(error)) => Err(unreachable(anyhow::Error::new(error).root_cause().to_string())),
            Err(elapsed) => Err(unreachable(elapsed.to_string())),
        }
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<DynamicObject>, Refusal> {
        self.call(&format!("show {name}"), &[404], self.api(kind).get(name)).await
    }

    pub async fn list(&self, kind: Kind, selector: &str) -> Result<Vec<DynamicObject>, Refusal> {
        let (api, which) = (self.api(kind), ListParams::default().labels(selector));
        let listed = self.call(&format!("list {}", kind.resource().plural), &[], api.list(&which)).await?;
        Ok(listed.map(|list| list.items).unwrap_or_default())
    }

    /// `None` if the name is taken.
    pub async fn create(&self, kind: Kind, json: Value) -> Result<Option<DynamicObject>, Refusal> {
        let (step, object) = (format!("create a {}", kind.resource().kind), object(&kind.resource(), json)?);
        self.call(&step, &[409], self.api(kind).create(&PostParams::default(), &object)).await
    }

    /// Creates the object, or undoes what has been changed in it.
    pub async fn apply(&self, kind: Kind, json: Value) -> Result<(), Refusal> {
        let (object, options) = (object(&kind.resource(), json)?, PatchParams::apply("berth").force());
        let name = object.metadata.name.clone().unwrap_or_default();
        self.call(&format!("write {name}"), &[], self.api(kind).patch(&name, &options, &Patch::Apply(object)))
            .await
            .map(drop)
    }

    /// Deletes this very object. `at_once` does not wait for a kubelet to confirm that a Pod has ended.
    pub async fn delete(&self, kind: Kind, object: &DynamicObject, at_once: bool) -> Result<(), Refusal> {
        let options = DeleteParams {
            grace_period_seconds: at_once.then_some(0),
            preconditions: Some(Preconditions { uid: object.metadata.uid.clone(), resource_version: None }),
            ..DeleteParams::default()
        };
        let name = object.metadata.name.as_deref().unwrap_or_default();
        self.call(&format!("delete {name}"), &[404, 409], self.api(kind).delete(name, &options))
            .await
            .map(drop)
    }

    /// Each state of one Pod from now on, with `None` once it is gone. It rides out an absent API server.
    pub fn follow(&self, pod: &str) -> impl Stream<Item = Option<DynamicObject>> + Send + use<> {
        watcher::watch_object(self.api(Kind::Pod), pod).default_backoff().filter_map(async |state| state.ok())
    }

    pub fn pod_events(
        &self,
        selector: &str,
    ) -> impl Stream<Item = Result<watcher::Event<DynamicObject>, Refusal>> + Send + use<> {
        watcher(self.api(Kind::Pod), watcher::Config::default().labels(selector))
            .map(|event| event.map_err(unavailable))
    }

    pub async fn check_access(&self, verb: &str, kind: Kind) -> Result<(), Refusal> {
        let (ApiResource { group, plural, .. }, review) =
            (kind.resource(), ApiResource::erase::<SelfSubjectAccessReview>(&()));
        let asked = json!({"namespace": self.kube.default_namespace(), "verb": verb, "group": group, "resource": plural});
        let (api, asked) = (
            Api::all_with(self.kube.clone(), &review),
            object(&review, json!({"metadata": {}, "spec": {"resourceAttributes": asked}}))?,
        );
        match self.call("review access", &[], api.create(&PostParams::default(), &asked)).await? {
            Some(answer) if answer.data["status"]["allowed"] == true => Ok(()),
            _ => Err(unavailable(format!("the daemon may not {verb} {plural}"))
                .remedy("Give it the Role in examples/kubernetes")),
        }
    }
}
