//! Credentials that runs use and cannot read (rule 12).
//!
//! A run gets [`placeholders`]. The proxy asks here for the value that one stands for, which comes from the store or
//! from one of the other [`sources`].

mod placeholders;
mod sources;

use std::sync::Arc;

use berth_host::{blocking, files::storage_failed, layout::Layout};
use berth_specs::{Name, Reason, Refusal, SecretSpec, Sender};
use tokio::sync::OnceCell;

pub use self::{
    placeholders::{PLACEHOLDER_LENGTH, PLACEHOLDER_PREFIX, Placeholders, Registry},
    sources::clean_value,
};
use crate::{authority::Authority, state::Store};

pub struct Secrets {
    layout: Layout,
    store: Arc<Store>,
    pub placeholders: Arc<Registry>,
    commands: sources::Commands,
    authority: OnceCell<Authority>,
}

impl Secrets {
    pub fn new(layout: &Layout, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            layout: layout.clone(),
            placeholders: Registry::new(&store.secret),
            store,
            commands: Default::default(),
            authority: OnceCell::new(),
        })
    }

    /// The authority that runs trust for the hosts whose TLS the proxy opens. It is made when first needed.
    pub async fn authority(&self) -> Result<&Authority, Refusal> {
        let open = || {
            let folder = self.layout.proxy_authority();
            blocking(move || Authority::open(&folder, "Berth's proxy"))
        };
        self.authority
            .get_or_try_init(open)
            .await
            .map_err(storage_failed)
    }

    /// The value that `sender`'s runs use at this moment. No error holds any of it.
    pub async fn value(
        &self,
        name: &Name,
        spec: &SecretSpec,
        sender: Option<&Sender>,
    ) -> Result<String, Refusal> {
        let unavailable =
            |why: String| Refusal::new(Reason::SecretUnavailable, format!("secret/{name} {why}"));
        let sender = sender.filter(|_| spec.is_personal());
        let stored = &self.store.secret_values;
        let mut found = sender.and_then(|sender| stored.get(name, Some(sender)));
        if found.is_none() {
            if let Some(file) = spec.file() {
                return sources::read_file(file.expand(&self.layout.home))
                    .await
                    .map_err(unavailable);
            }
            if spec.command().is_some() {
                return self
                    .commands
                    .value(name, spec, &self.layout.home)
                    .await
                    .map_err(unavailable);
            }
            found = stored.get(name, None);
        }
        let why = match found {
            Some(Ok(value)) => return Ok(value),
            Some(Err(_)) => {
                "cannot be decrypted, since secrets.key is missing or is another install's"
            }
            None => "has no value",
        };
        let whose = sender
            .map(|sender| format!(" --for {sender}"))
            .unwrap_or_default();
        Err(unavailable(why.into()).remedy(format!("Run: berth secret set {name}{whose}")))
    }

    /// Fails unless `sender` has a value for each of these.
    pub async fn must_have(&self, names: &[Name], sender: Option<&Sender>) -> Result<(), Refusal> {
        for name in names {
            if let Some(spec) = self.store.catalog().secret(name) {
                self.value(name, spec, sender).await?;
            }
        }
        Ok(())
    }
}
