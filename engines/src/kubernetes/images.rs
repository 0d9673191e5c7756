//! From an image reference to the digest that Pods run.
//!
//! A cluster has no one store of images, so Berth keeps its own record of what each tag stands for. A helper
//! Pod finds that out, with the cluster's own credentials and mirrors. The record changes when an Image's
//! inputs do, or with `berth image pull`, as a local engine's tags change with its `pull`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use berth_controllers::ImageId;
use berth_specs::{ImageRef, Reason, Refusal, json::to_json};
use berth_supervisor::pod::{self, Description, mount};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Cluster,
    manifests::{merged, mounted},
};
use crate::{
    Images,
    images::{Inputs, Recipe},
};

/// How long an image that could not be pulled is not asked for again.
const RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
struct Pin {
    /// What was pulled: the reference itself, or the tag of a build.
    source: ImageRef,
    id: ImageId,
    inputs: Option<BTreeMap<String, String>>,
    description: Description,
}

#[derive(Default)]
pub struct Pins {
    by_reference: Mutex<BTreeMap<ImageRef, Pin>>,
    /// The same as JSON, for the daemon to store.
    json: Mutex<Option<Arc<str>>>,
    /// By source.
    failures: Mutex<HashMap<ImageRef, (Instant, Refusal)>>,
}

impl Pins {
    pub fn load(json: Option<&str>) -> Self {
        Self {
            by_reference: Mutex::new(
                json.and_then(|json| serde_json::from_str(json).ok())
                    .unwrap_or_default(),
            ),
            ..Self::default()
        }
    }

    /// The pinned image, or a recent failure to pull `source`. `None` if it has to be pulled.
    fn recall(&self, reference: &ImageRef, source: &ImageRef) -> Option<Result<ImageId, Refusal>> {
        if let Some(pin) = self.by_reference.lock().get(reference)
            && pin.source == *source
        {
            return Some(Ok(pin.id.clone()));
        }
        let (at, refusal) = self.failures.lock().get(source)?.clone();
        (at.elapsed() < RETRY).then_some(Err(refusal))
    }

    fn note_failure(&self, source: ImageRef, refusal: &Refusal) {
        let mut failures = self.failures.lock();
        failures.retain(|_, (at, _)| at.elapsed() < RETRY);
        failures.insert(source, (Instant::now(), refusal.clone()));
    }

    /// Also drops the pins of references that are no longer `used`.
    fn insert(&self, reference: &ImageRef, pin: Pin, used: &BTreeSet<ImageRef>) {
        let mut pins = self.by_reference.lock();
        pins.retain(|reference, _| used.contains(reference));
        pins.insert(reference.clone(), pin);
        *self.json.lock() = Some(to_json(&*pins).into());
    }

    pub fn describe(&self, image: &ImageId) -> Result<Description, Refusal> {
        let pin = self
            .by_reference
            .lock()
            .values()
            .find(|pin| pin.id == *image)
            .map(|pin| pin.description.clone());
        pin.ok_or_else(|| {
            Refusal::new(Reason::ImageStale, "its image has just been replaced").remedy("Try again")
        })
    }
}

#[async_trait]
impl Images for Cluster {
    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let (source, _) = self.source(reference).await?;
        match self.pins.recall(reference, &source) {
            Some(known) => known,
            None => self.pull(reference).await,
        }
    }

    async fn pull(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let (source, inputs) = self.source(reference).await?;
        let (id, description) = match self.inspect_in_its_repository(&source).await {
            Ok(found) => found,
            Err(mut refusal) => {
                if let Some(inputs) = &inputs
                    && refusal.reason == Reason::ImageMissing
                {
                    refusal = self.explain_missing_build(reference, inputs, refusal);
                }
                if !refusal.reason.is_engine_error() {
                    self.pins.note_failure(source, &refusal);
                }
                return Err(refusal);
            }
        };
        let pin = Pin {
            source,
            id: id.clone(),
            inputs: inputs.map(|inputs| inputs.summary()),
            description,
        };
        self.pins
            .insert(reference, pin, &self.context.catalog().image_references());
        Ok(id)
    }

    fn pins(&self) -> Option<Arc<str>> {
        self.pins.json.lock().clone()
    }
}

impl Cluster {
    /// What to pull for a reference, and if an Image record builds it, from what.
    async fn source(&self, reference: &ImageRef) -> Result<(ImageRef, Option<Inputs>), Refusal> {
        let catalog = self.context.catalog();
        let Some(recipe) = Recipe::find(&catalog, reference) else {
            return Ok((reference.clone(), None));
        };
        let inputs = self
            .hasher
            .clone()
            .in_background(recipe, catalog.clone(), self.context.layout.home.clone())
            .await?;
        Ok((inputs.pushed_tag(&catalog.policy().cluster)?, Some(inputs)))
    }

    /// Says that a build is missing or stale, and not only that its tag could not be pulled.
    fn explain_missing_build(
        &self,
        reference: &ImageRef,
        inputs: &Inputs,
        refusal: Refusal,
    ) -> Refusal {
        let pins = self.pins.by_reference.lock();
        let unbuilt = inputs.unbuilt(pins.get(reference).and_then(|pin| pin.inputs.as_ref()));
        let remedy = format!(
            "On a machine with Podman or Docker, run: berth image build {} -f SPECS",
            inputs.recipe.name
        );
        Refusal::new(
            unbuilt.reason,
            format!("{}; {}", unbuilt.message, refusal.message),
        )
        .remedy(remedy)
    }

    /// A node that has the same image from elsewhere may name that place, which other nodes may not reach.
    async fn inspect_in_its_repository(
        &self,
        source: &ImageRef,
    ) -> Result<(ImageId, Description), Refusal> {
        let (id, description) = self.inspect(source).await?;
        let elsewhere =
            id.0.split_once('@')
                .filter(|(repository, _)| !repository.ends_with(source.repository()));
        match elsewhere
            .and_then(|(_, digest)| format!("{}@{digest}", source.repository()).parse().ok())
        {
            Some(own) if self.inspect(&own).await.is_ok() => {
                Ok((ImageId(own.to_string()), description))
            }
            _ => Ok((id, description)),
        }
    }

    /// Has a node pull the image and run Berth's binary in it.
    async fn inspect(&self, source: &ImageRef) -> Result<(ImageId, Description), Refusal> {
        let spec = json!({
            "initContainers": [self.berth_container("install", vec![mounted("bin", mount::BINARY)])?],
            "containers": [merged(self.agent_container(source, [pod::COMMAND, "describe"], Vec::new()), json!({"imagePullPolicy": "Always", "resources": self.helper_resources()}))],
            "volumes": [{"name": "bin", "emptyDir": {}}],
        });
        let read = |(message, id): (&str, &str)| {
            let id = id
                .rsplit("://")
                .next()
                .filter(|id| id.contains('@'))
                .map(|id| ImageId(id.into()));
            id.zip(serde_json::from_str(message).ok()).ok_or_else(|| {
                Refusal::new(
                    Reason::StartFailed,
                    format!("the node gave no digest or no description of image {source}"),
                )
                .remedy("Push it to a registry, then run: berth image pull")
            })
        };
        self.with_helper(json!({"spec": spec}), |pod| async move {
            self.follow(&pod, |pod| pod.answer().map(read).transpose())
                .await
        })
        .await
    }
}
