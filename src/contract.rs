//! Sets an engine up for the contract suite of `berth_engines`, with real links to its supervisors.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use berth_engines::{Context, Earlier, Engines, contract};
use berth_host::{
    files::{private_folder, readable_folder},
    hashing,
    layout::{Layout, MARKER},
};
use berth_specs::{Catalog, Record};
use berth_supervisor::install::Installed;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use crate::links::Links;

/// Runs the suite in a new install at `layout`. `runtime` is a Runtime record, which names the engine and an image.
pub async fn check(
    layout: Layout,
    runtime: Value,
    make_engines: impl FnOnce(Context) -> Engines,
) -> Result<()> {
    let conversation = json!({"apiVersion": "berth/v1", "kind": "Conversation", "metadata": {"name": "one"}, "spec": {"platform": "slack"}});
    let mut catalog = Catalog::default();
    for record in [runtime, conversation] {
        catalog.insert(Arc::new(Record::from_value(record, None)?));
    }
    for root in [&layout.homes, &layout.workspaces] {
        private_folder(root)?;
        std::fs::write(root.join(MARKER), "")?;
    }
    readable_folder(&layout.supervisor())?;
    let (news, _unread) = mpsc::unbounded_channel();
    let context = Context {
        install: hashing::secret()[..12].to_owned(),
        supervisor: Installed::copy_to(&layout.supervisor())?,
        supervisors: Arc::new(Links::open(&layout, &hashing::secret(), news)?),
        catalog: watch::channel(catalog).1,
        earlier: watch::channel(Earlier::default()).1,
        pins: None,
        timeout: Duration::from_secs(60),
        layout,
    };
    let engines = make_engines(context.clone());
    let name = "one".parse().ok().context("not a name")?;
    contract::check(engines.current()?, &context, &name).await;
    Ok(())
}
