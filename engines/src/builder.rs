//! This host's engine, for a command that works without the daemon. A cluster builds no images, so with one
//! this is whichever engine the host has.

use std::{path::Path, time::Duration};

use anyhow::Result;
use berth_controllers::ImageId;
use berth_host::{files::storage_failed, layout::Layout};
use berth_specs::{Catalog, EngineChoice, ImageRef, Refusal};
use tempfile::TempDir;
use tokio::net::UnixStream;

use crate::{
    Earlier, Known,
    images::{Hasher, Inputs, Recipe},
    local::{self, Chooser, EngineClient},
};

pub struct Builder {
    pub(crate) client: EngineClient,
    /// Podman's service, if it had to be started, lasts as long as these.
    _service: Option<(Chooser, TempDir)>,
}

impl Builder {
    /// A running daemon's engine, which is the `last` one, whatever this process's environment says. Else the
    /// engine that a daemon would take.
    pub async fn connect(
        layout: &Layout,
        choice: EngineChoice,
        last: Option<Known>,
        timeout: Duration,
    ) -> Result<Self, Refusal> {
        let choice = match choice {
            EngineChoice::Kubernetes => EngineChoice::Auto,
            choice => choice,
        };
        let last = last.filter(|last| last.name != EngineChoice::Kubernetes);
        if let Some(last) = &last
            && [EngineChoice::Auto, last.name].contains(&choice)
            && UnixStream::connect(layout.socket()).await.is_ok()
            && let Ok(client) = EngineClient::connect(&last.socket, timeout).await
        {
            return Ok(Self {
                client,
                _service: None,
            });
        }
        let folder = tempfile::tempdir().map_err(storage_failed)?;
        let mut chooser = Chooser::new(folder.path().join("podman.sock"), timeout);
        let earlier = Earlier {
            last,
            ..Earlier::default()
        };
        Ok(Self {
            client: chooser.connect(choice, earlier).await?,
            _service: Some((chooser, folder)),
        })
    }

    /// The build that was made from exactly these inputs, or why there is none.
    pub async fn built(&self, inputs: &Inputs) -> Result<ImageId, Refusal> {
        local::built(&self.client, inputs).await
    }

    /// The image of a reference that has no Image record.
    pub async fn present(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        local::present(&self.client, reference).await
    }

    /// The image that a daemon would run for `reference`.
    pub(crate) async fn resolve(
        &self,
        reference: &ImageRef,
        catalog: &Catalog,
        home: &Path,
    ) -> Result<ImageId, Refusal> {
        match Recipe::find(catalog, reference) {
            Some(recipe) => {
                self.built(&Hasher::default().inputs(&recipe, catalog, home)?)
                    .await
            }
            None => self.present(reference).await,
        }
    }

    /// `log` gets the build's output as it comes.
    pub async fn build(
        &self,
        inputs: &Inputs,
        no_cache: bool,
        log: &mut dyn FnMut(&str),
    ) -> Result<ImageId> {
        local::build(&self.client, inputs, no_cache, log).await
    }

    pub async fn tag(&self, image: &ImageId, reference: &ImageRef) -> Result<()> {
        local::tag(&self.client, image, reference).await
    }

    pub async fn push(&self, image: &ImageId, reference: &ImageRef) -> Result<()> {
        local::push(&self.client, image, reference).await
    }
}
