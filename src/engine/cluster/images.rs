//! From an image reference to the digest that Pods run.
//!
//! A cluster has no one store of images, so Berth keeps its own record of what each tag stands for. A helper
//! Pod finds that out, with the cluster's own credentials and mirrors. The record changes when an Image's
//! inputs do, or with `berth image pull`, as a local engine's tags change with its `pull`.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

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
    images::{Inputs, Recipe},
    state::Store,
};

const FACT: &str = "pinned-images";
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
    saving: tokio::sync::Mutex<()>,
    /// By source.
    failures: Mutex<HashMap<ImageRef, (Instant, Refusal)>>,
}

impl Pins {
    pub fn load(store: &Store) -> Self {
        Self {
            by_reference: Mutex::new(store.json_fact(FACT).unwrap_or_default()),
            ..Self::default()
        }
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

impl Cluster {
    /// What to pull for a reference, and if an Image record builds it, from what.
    async fn source(&self, reference: &ImageRef) -> Result<(ImageRef, Option<Inputs>), Refusal> {
        let catalog = self.store.catalog();
        let Some(recipe) = Recipe::find(&catalog, reference) else {
            return Ok((reference.clone(), None));
        };
        let inputs = self
            .hasher
            .clone()
            .in_background(recipe, catalog.clone(), self.layout.home.clone())
            .await?;
        Ok((inputs.pushed_tag(&catalog.policy().cluster)?, Some(inputs)))
    }

    pub(super) async fn pinned(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let (source, _) = self.source(reference).await?;
        let pinned = self
            .pins
            .by_reference
            .lock()
            .get(reference)
            .filter(|pin| pin.source == source)
            .map(|pin| Ok(pin.id.clone()));
        let failure = || {
            Some(Err(self
                .pins
                .failures
                .lock()
                .get(&source)
                .filter(|(at, _)| at.elapsed() < RETRY)?
                .1
                .clone()))
        };
        match pinned.or_else(failure) {
            Some(known) => known,
            None => self.pull(reference).await,
        }
    }

    pub async fn pull(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let (source, inputs) = self.source(reference).await?;
        let (id, description) = self.inspect_in_its_repository(&source).await.map_err(
            |mut refusal| {
                if let Some(inputs) = inputs
                    .as_ref()
                    .filter(|_| refusal.reason == Reason::ImageMissing)
                {
                    let unbuilt = inputs.unbuilt(
                        self.pins
                            .by_reference
                            .lock()
                            .get(reference)
                            .and_then(|pin| pin.inputs.as_ref()),
                    );
                    let remedy = format!(
                        "On a machine with Podman or Docker, run: berth image build {} -f SPECS",
                        inputs.recipe.name
                    );
                    refusal = Refusal::new(
                        unbuilt.reason,
                        format!("{}; {}", unbuilt.message, refusal.message),
                    )
                    .remedy(remedy);
                }
                if refusal.reason != Reason::EngineUnavailable {
                    let mut failures = self.pins.failures.lock();
                    failures.retain(|_, (at, _)| at.elapsed() < RETRY);
                    failures.insert(source.clone(), (Instant::now(), refusal.clone()));
                }
                refusal
            },
        )?;
        let _in_order = self.pins.saving.lock().await;
        let (mut pins, used) = (
            self.pins.by_reference.lock().clone(),
            self.store.catalog().image_references(),
        );
        pins.retain(|reference, _| used.contains(reference));
        pins.insert(
            reference.clone(),
            Pin {
                source,
                id: id.clone(),
                inputs: inputs.map(|it| it.summary()),
                description,
            },
        );
        self.store.set_fact(FACT, to_json(&pins)).await?;
        *self.pins.by_reference.lock() = pins;
        Ok(id)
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
            "initContainers": [self.errand("install", vec![mounted("bin", mount::BINARY)])?],
            "containers": [merged(self.guest(source, [pod::COMMAND, "describe"], Vec::new()), json!({"imagePullPolicy": "Always", "resources": self.modest_resources()}))],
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
