//! A connection to one engine.
//!
//! Calls go through bollard. Answers that hold a state are read as plain JSON instead: bollard's enums
//! are closed, so one container in a state that it does not know would fail a whole listing.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use berth_controllers::EngineError;
use berth_specs::{EngineChoice, EngineInfo, Refusal};
use bollard::{
    API_DEFAULT_VERSION, BollardRequest, Docker,
    errors::Error,
    models::ContainerCreateBody,
    query_parameters::{CreateContainerOptions, RemoveContainerOptions},
};
use http_body_util::BodyExt;
use hyper::{Method, Request, Response, body::Incoming};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use hyperlocal::UnixConnector;
use serde::{Deserialize, de::DeserializeOwned};

use super::tags::Tags;

/// Where the paths of Podman's own API start.
pub const LIBPOD: &str = "/v4.0.0/libpod";

type Transport = Arc<dyn Fn(BollardRequest) -> legacy::ResponseFuture + Send + Sync>;

pub struct EngineClient {
    pub api: Docker,
    pub info: EngineInfo,
    pub host: Host,
    pub tags: Tags,
    send: Transport,
    broken: AtomicBool,
}

/// What the engine says of itself and its host.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Host {
    #[serde(rename = "DockerRootDir")]
    pub storage: PathBuf,
    #[serde(rename = "Driver")]
    pub storage_driver: String,
    pub cgroup_version: String,
    pub cgroup_driver: String,
    #[serde(rename = "NCPU")]
    pub cpus: u32,
    server_version: String,
    security_options: Option<Vec<String>>,
    rootless: bool,
    /// Only Podman has this, whatever its socket or its command is called.
    buildah_version: Option<String>,
}

impl Host {
    pub fn has_security_option(&self, name: &str) -> bool {
        self.security_options
            .iter()
            .flatten()
            .any(|option| option.split(',').next() == Some(&format!("name={name}")))
    }
}

/// A call that failed.
#[derive(Debug)]
pub struct Failure {
    /// The engine's HTTP status, if it answered.
    pub status: Option<u16>,
    pub message: String,
}

impl Failure {
    pub fn is_missing(&self) -> bool {
        self.status == Some(404)
    }

    /// Turns "no such thing" into `None`.
    pub fn allow_missing<T>(result: Result<T, Self>) -> Result<Option<T>, Self> {
        result.map(Some).or_else(|failure| {
            if failure.is_missing() {
                Ok(None)
            } else {
                Err(failure)
            }
        })
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let error = match failure.status {
            Some(status) => EngineError::answered(status, failure.message),
            None => EngineError::unreachable(failure.message),
        };
        error.into()
    }
}

impl EngineClient {
    pub async fn connect(socket: &Path, timeout: Duration) -> Result<Self, Failure> {
        // bollard's own transport dials anew for each call.
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(4)
            .build(UnixConnector);
        let send: Transport = Arc::new(move |request| pool.request(request));
        let transport = send.clone();
        let transport = move |request| {
            let response = transport(request);
            async { Ok(response.await?) }
        };
        let address = format!(
            "unix://{}",
            hex::encode(socket.as_os_str().as_encoded_bytes())
        );
        let api = Docker::connect_with_custom_transport(
            transport,
            Some(address),
            timeout.as_secs(),
            API_DEFAULT_VERSION,
        );
        let info = EngineInfo {
            name: EngineChoice::Auto,
            version: String::new(),
            socket: socket.display().to_string(),
            rootless: false,
        };
        let api = api.map_err(|error| Failure {
            status: None,
            message: error.to_string(),
        })?;
        let mut client = Self {
            api,
            info,
            host: Host::default(),
            tags: Tags::default(),
            send,
            broken: AtomicBool::new(false),
        };

        let negotiated = client.call("connect", client.api.clone().negotiate_version());
        let (api, host) = tokio::try_join!(negotiated, client.get::<Host>("connect", "/info"))?;
        client.info.name = if host.buildah_version.is_some() {
            EngineChoice::Podman
        } else {
            EngineChoice::Docker
        };
        client.info.rootless = host.rootless || host.has_security_option("rootless");
        client.info.version.clone_from(&host.server_version);
        Ok(Self {
            api,
            tags: Tags::of(&host.storage, &host.storage_driver, client.is_podman()),
            host,
            ..client
        })
    }

    pub fn is_podman(&self) -> bool {
        self.info.name == EngineChoice::Podman
    }

    /// The engine's name for the user namespace that keeps the user's ids as they are on the host.
    pub fn user_namespace(&self) -> Option<&'static str> {
        self.info.rootless.then_some("keep-id")
    }

    /// Whether a call has gone unanswered. What now listens on the socket may be another engine.
    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    /// Makes a call, within the timeout. `step` says what it is for.
    pub async fn call<T>(
        &self,
        step: &str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Failure> {
        let result = tokio::time::timeout(self.api.timeout(), call)
            .await
            .unwrap_or(Err(Error::RequestTimeoutError));
        result.map_err(|error| self.failure(step, error))
    }

    /// Creates a container within `timeout`, and gives its id.
    pub async fn create(
        &self,
        step: &str,
        name: Option<String>,
        body: ContainerCreateBody,
        timeout: Duration,
    ) -> Result<String, Failure> {
        let (api, options) = (
            self.api.clone().with_timeout(timeout),
            CreateContainerOptions {
                name,
                ..Default::default()
            },
        );
        let mut retries = 0..3;
        loop {
            let created = api
                .create_container(Some(options.clone()), body.clone())
                .await;
            match created.map_err(|error| self.failure(step, error)) {
                // Rootless Podman now and then misreads /etc/subuid while it creates several at once.
                Err(failure)
                    if failure.message.contains("/etc/subuid") && retries.next().is_some() => {}
                created => return created.map(|created| created.id),
            }
        }
    }

    pub fn failure(&self, step: &str, error: Error) -> Failure {
        if let Error::DockerResponseServerError {
            status_code,
            message,
        } = error
        {
            // Podman reports a name that is taken as a fault of its own.
            let is_taken = message.contains("is already in use");
            return Failure {
                status: Some(if is_taken { 409 } else { status_code }),
                message: format!("the engine could not {step}: {}", message.trim()),
            };
        }
        self.broken.store(true, Relaxed);
        let cause = anyhow::Error::new(error).root_cause().to_string();
        Failure {
            status: None,
            message: format!("the engine at {} is unreachable: {cause}", self.info.socket),
        }
    }

    /// Asks in the engine's own API version, and returns the answer as it starts to arrive.
    pub async fn open(&self, path: &str) -> Result<Response<Incoming>, Error> {
        self.request(Method::GET, path, String::new()).await
    }

    /// Calls Podman's own API, for what its Docker-compatible one drops.
    pub async fn post_to_podman(
        &self,
        step: &str,
        path: &str,
        body: serde_json::Value,
    ) -> Result<(), Failure> {
        self.call(
            step,
            self.request(Method::POST, &format!("{LIBPOD}{path}"), body.to_string()),
        )
        .await
        .map(drop)
    }

    pub async fn delete(&self, step: &str, path: &str) -> Result<(), Failure> {
        self.call(step, self.request(Method::DELETE, path, String::new()))
            .await
            .map(drop)
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Response<Incoming>, Error> {
        let request = Request::builder()
            .method(method)
            .uri(hyperlocal::Uri::new(&self.info.socket, path));
        let request = request.body(bollard::body_full(body.into()))?;
        let response = (self.send)(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let status_code = response.status().as_u16();
        let body: serde_json::Value =
            serde_json::from_slice(&response.collect().await?.to_bytes()).unwrap_or_default();
        Err(Error::DockerResponseServerError {
            status_code,
            message: body["message"].as_str().unwrap_or("no reason given").into(),
        })
    }

    /// Podman fails a read now and then while another caller changes its storage, so a failure is asked again.
    pub async fn get<T: DeserializeOwned>(&self, step: &str, path: &str) -> Result<T, Failure> {
        let mut pauses = [10, 50, 250].map(Duration::from_millis).into_iter();
        loop {
            let read = async {
                Ok(serde_json::from_slice(
                    &self.open(path).await?.collect().await?.to_bytes(),
                )?)
            };
            match (self.call(step, read).await, pauses.next()) {
                (
                    Err(Failure {
                        status: Some(500), ..
                    }),
                    Some(pause),
                ) => tokio::time::sleep(pause).await,
                (answer, _) => return answer,
            }
        }
    }
}

/// The query that keeps a listing to what has the given values, such as `("label", ["a=b"])`.
pub fn filter(name: &str, values: &[&str]) -> String {
    serde_urlencoded::to_string([("filters", serde_json::json!({ name: values }).to_string())])
        .unwrap_or_default()
}

/// Removes a container with its anonymous volumes. A named volume is never removed.
pub async fn remove_by_force(client: &EngineClient, id: &str) -> Result<(), Failure> {
    let options = RemoveContainerOptions {
        force: true,
        v: true,
        link: false,
    };
    Failure::allow_missing(
        client
            .call(
                "remove a container",
                client.api.remove_container(id, Some(options)),
            )
            .await,
    )
    .map(drop)
}
