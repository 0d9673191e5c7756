//! `berth image`. `build` and `status` talk to this host's engine themselves, with no daemon.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use berth_client::api::{Items, Pull, Pulled};
use berth_engines::{
    Abilities, Builder,
    images::{Hasher, Inputs, Recipe},
};
use berth_host::layout::Layout;
use berth_specs::{ImageRef, Policy, Refusal, printable, unknown};
use clap::{Args, Subcommand};
use serde_json::json;

use super::{client, output, validate};
use crate::{data::provisioner::last_engine, state::Offline};

#[derive(Subcommand)]
pub enum Image {
    /// Build the images that are missing or stale. Conversations move over by themselves
    Build {
        #[command(flatten)]
        which: Which,
        /// Build even what is current, and reuse no layer, as for security updates
        #[arg(long)]
        no_cache: bool,
    },
    /// Say whether each image is current, and if not, which inputs changed. Exits 1 if one is not
    Status {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        form: output::Form,
    },
    /// On Kubernetes, take what an image's tag now stands for. Conversations move over by themselves
    Pull {
        /// [default: all that are in use]
        reference: Option<ImageRef>,
    },
}

#[derive(Args)]
pub struct Which {
    /// An Image record's name or reference; `runtime` is the built-in one [default: all that are in use]
    name: Option<String>,
    /// Take the records from these specs, and not from the daemon's database, so as to build ahead
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
}

/// The images that are meant, and where they are.
struct Meant {
    engine: Builder,
    policy: Policy,
    built: Vec<Result<Inputs, (Box<Recipe>, Refusal)>>,
    /// Those that are in use on this host and have no Image record.
    pulled: Vec<ImageRef>,
}

impl Which {
    async fn resolve(&self) -> Result<Meant> {
        let layout = Layout::from_env()?;
        let Offline {
            mut catalog, facts, ..
        } = Offline::read(&layout)?;
        if !self.files.is_empty() {
            let loaded = validate::read_sound(&self.files)?;
            for sourced in loaded.records {
                catalog.insert(Arc::new(sourced.record));
            }
        }
        let mut recipes = Recipe::all(&catalog);
        let used = catalog.image_references();
        let (policy, mut pulled) = (catalog.policy(), Vec::from_iter(used.iter().cloned()));
        pulled.retain(|it| {
            self.name.is_none()
                && Abilities::of(&policy).host_images
                && recipes.iter().all(|recipe| recipe.reference != *it)
        });
        match &self.name {
            Some(name) => {
                let is_named = |it: &&Recipe| {
                    it.name == *name
                        || name
                            .parse()
                            .is_ok_and(|named: ImageRef| named.canonical() == it.reference)
                };
                let known: Vec<&str> = recipes.iter().map(|recipe| recipe.name.as_str()).collect();
                recipes = vec![
                    recipes
                        .iter()
                        .find(is_named)
                        .ok_or_else(|| anyhow!(unknown("image", name, &known)))?
                        .clone(),
                ];
            }
            // The built-in one is built ahead of its first conversation only if nothing else is in sight.
            None if recipes.len() > 1 || catalog.default_image() != ImageRef::built_in() => {
                recipes.retain(|recipe| used.contains(&recipe.reference))
            }
            None => {}
        }
        let hasher = Hasher::default();
        let inputs = recipes.into_iter().map(|recipe| {
            hasher
                .inputs(&recipe, &catalog, &layout.home)
                .map_err(|refusal| (Box::new(recipe), refusal))
        });
        let engine = Builder::connect(
            &layout,
            policy.engine,
            last_engine(&facts),
            Duration::from_secs(60),
        )
        .await?;
        Ok(Meant {
            engine,
            policy,
            built: inputs.collect(),
            pulled,
        })
    }
}

impl Image {
    pub async fn run(self) -> Result<u8> {
        match self {
            Self::Build { which, no_cache } => {
                let Meant {
                    engine,
                    policy,
                    built: all,
                    ..
                } = which.resolve().await?;
                if all.is_empty() {
                    eprintln!("Nothing to build: no image in use has an Image record.");
                }
                let mut done = Vec::new();
                for inputs in all {
                    let inputs = inputs.map_err(|(_, refusal)| refusal)?;
                    let pushed = if Abilities::of(&policy).host_images {
                        None
                    } else {
                        Some(inputs.pushed_tag(&policy.cluster)?)
                    };
                    build(&engine, &inputs, no_cache, &mut done).await?;
                    let Some(pushed) = pushed else { continue };
                    engine.push(&engine.built(&inputs).await?, &pushed).await?;
                    if pull(Some(inputs.recipe.reference)).await.is_err() {
                        eprintln!(
                            "Pushed {pushed}. To move over at once, run beside the daemon: berth image pull"
                        );
                    }
                }
                Ok(0)
            }
            Self::Pull { reference } => {
                for Pulled {
                    reference,
                    image_id,
                } in pull(reference).await?
                {
                    output::line(format_args!("{reference} is {image_id}"))?;
                }
                Ok(0)
            }
            Self::Status { which, form } => {
                let Meant {
                    engine,
                    built: all,
                    pulled,
                    ..
                } = which.resolve().await?;
                let mut states = Vec::new();
                for inputs in all {
                    let (recipe, state) = match inputs {
                        Ok(inputs) => (inputs.recipe.clone(), engine.built(&inputs).await),
                        Err((recipe, refusal)) => (*recipe, Err(refusal)),
                    };
                    states.push((recipe.name, recipe.reference, state));
                }
                for reference in pulled {
                    let state = engine.present(&reference).await;
                    states.push((String::new(), reference, state));
                }
                let row = |(name, reference, state): &(
                    String,
                    ImageRef,
                    Result<berth_controllers::ImageId, Refusal>,
                )| {
                    let (state, detail) = match state {
                        Ok(id) => ("Ready".into(), id.0.clone()),
                        Err(Refusal {
                            reason,
                            message,
                            remedy,
                        }) => (
                            reason.to_string(),
                            format!(
                                "{}. {}",
                                printable(message),
                                remedy.as_deref().unwrap_or_default()
                            ),
                        ),
                    };
                    [name.clone(), reference.to_string(), state, detail]
                };
                let item = |[name, reference, state, detail]: [String; 4]| json!({"name": name, "reference": reference, "state": state, "detail": detail});
                let heading = ["NAME", "REFERENCE", "STATE", "DETAIL"].map(String::from);
                let table = || {
                    output::columns(
                        [heading]
                            .into_iter()
                            .chain(states.iter().map(row))
                            .map(Vec::from),
                    )
                };
                form.print(
                    &json!({"items": states.iter().map(row).map(item).collect::<Vec<_>>()}),
                    table,
                )?;
                Ok(u8::from(states.iter().any(|(.., state)| state.is_err())))
            }
        }
    }
}

async fn pull(reference: Option<ImageRef>) -> Result<Vec<Pulled>> {
    Ok(client::local_client()?
        .post::<Items<Pulled>>("pull", &Pull { reference })
        .await?
        .items)
}

/// Builds an image after those that it builds on. `done` are the references that have been dealt with.
async fn build(
    engine: &Builder,
    inputs: &Inputs,
    no_cache: bool,
    done: &mut Vec<ImageRef>,
) -> Result<()> {
    let reference = &inputs.recipe.reference;
    if done.contains(reference) {
        return Ok(());
    }
    for base in &inputs.own_bases {
        Box::pin(build(engine, base, no_cache, done)).await?;
    }
    let (image, verb) = match engine.built(inputs).await {
        Ok(image) if !no_cache => (image, "is current"),
        _ => {
            eprintln!("Building {reference}");
            let built = engine
                .build(inputs, no_cache, &mut |text| eprint!("{text}"))
                .await;
            (
                built.with_context(|| {
                    format!("the build of {reference} failed, and nothing was changed")
                })?,
                "is built",
            )
        }
    };
    // Berth goes by the digest. The plain reference is for people, and for a Containerfile's FROM.
    engine.tag(&image, reference).await?;
    if inputs.recipe.written.starts_with("localhost/") {
        engine
            .tag(
                &image,
                &format!("localhost/{reference}")
                    .parse()
                    .map_err(anyhow::Error::msg)?,
            )
            .await?;
    }
    done.push(reference.clone());
    output::line(format_args!("{reference} {verb}: {}", image.0))
}
