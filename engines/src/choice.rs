//! Which engine is in use, and what it can do.

use std::sync::Arc;

use berth_specs::{Policy, Reason, Refusal};

use crate::{
    Context, Engine, Known,
    local::{self, Local},
};

/// What differs between engines in a way that the rest of Berth has to know of.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Containers mount this host's folders. Otherwise HOME, workspace and artifacts are in claims, and there is
    /// no container for admins' turns.
    pub host_folders: bool,
    /// The daemon's host is the operator's own, so a sudo thread can run there.
    pub host_runs: bool,
    /// Containers run the images on this host. Otherwise a build has to be pushed to a registry.
    pub host_images: bool,
}

impl Abilities {
    /// Of the engine that `policy` names.
    pub fn of(policy: &Policy) -> Self {
        let is_on_this_host = !policy.is_on_cluster();
        Self {
            host_folders: is_on_this_host,
            host_runs: is_on_this_host,
            host_images: is_on_this_host,
        }
    }
}

/// Every engine that the Runtime may name.
pub struct Engines {
    context: Context,
    on_this_host: Arc<dyn Engine>,
    /// `None` in a build without Kubernetes.
    cluster: Option<Arc<dyn Engine>>,
}

impl Engines {
    /// None of them connects before it is used.
    pub fn new(context: Context) -> Self {
        Self {
            on_this_host: Arc::new(Local::new(context.clone())),
            #[cfg(feature = "kubernetes")]
            cluster: Some(Arc::new(crate::kubernetes::Cluster::new(context.clone()))),
            #[cfg(not(feature = "kubernetes"))]
            cluster: None,
            context,
        }
    }

    #[cfg(feature = "testing")]
    pub fn fake(context: Context, host: Arc<crate::fake::FakeHost>) -> Self {
        Self {
            on_this_host: Arc::new(crate::fake::Fake {
                context: context.clone(),
                host,
            }),
            cluster: None,
            context,
        }
    }

    /// The engine that the Runtime names by now.
    pub fn current(&self) -> Result<&dyn Engine, Refusal> {
        let is_on_cluster = self
            .context
            .catalog
            .borrow()
            .runtime()
            .is_some_and(|it| it.is_on_cluster());
        if is_on_cluster {
            self.cluster.as_deref().ok_or_else(built_without_kubernetes)
        } else {
            Ok(&*self.on_this_host)
        }
    }

    pub fn abilities(&self) -> Abilities {
        Abilities::of(&self.context.catalog().policy())
    }

    /// Removes a stopped container of this install from an engine that is no longer in use.
    pub async fn remove_container_from(
        &self,
        engine: &Known,
        container: &str,
    ) -> Result<(), Refusal> {
        local::remove_from_other_engine(engine, &self.context.install, container).await
    }
}

pub fn built_without_kubernetes() -> Refusal {
    Refusal::new(
        Reason::EngineUnavailable,
        "this build of Berth has no Kubernetes engine",
    )
    .remedy("Install it with: cargo install --locked --features kubernetes --path .")
}
