//! A lease that the CLI keeps for as long as it runs.

use std::time::Duration;

use anyhow::Result;
use berth_client::ApiClient;
use berth_specs::{LeaseRecord, Name, Purpose, Sender, Span};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

const TTL: Duration = Duration::from_secs(30);

pub struct Hold {
    client: ApiClient,
    path: String,
}

/// Pins the conversation's container, and returns once it is up.
pub async fn take(
    client: &ApiClient,
    conversation: &Name,
    holder: &str,
    sender: Option<&Sender>,
) -> Result<Hold> {
    let spec = json!({"conversation": conversation, "holder": holder, "purpose": Purpose::Ssh, "ttl": Span(TTL), "sender": sender});
    let lease: LeaseRecord = client
        .post("leases?wait=true", &json!({"spec": spec}))
        .await?;
    Ok(Hold {
        client: client.clone(),
        path: format!("leases/{}", lease.metadata.name),
    })
}

impl Hold {
    /// Renews the lease until `work` is done or a signal says to stop, and then releases it.
    pub async fn during(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let (mut interrupt, mut terminate) = (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        );
        let renew = async {
            loop {
                tokio::time::sleep(TTL / 3).await;
                // A daemon that is away keeps the lease for when it is back.
                match self
                    .client
                    .post::<Value>(&format!("{}/renew", self.path), &json!({}))
                    .await
                {
                    Err(error) if error.status().is_some() => return error,
                    _ => {}
                }
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            error = renew => Err(error.into()),
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        };
        self.client.delete(&self.path).await.ok();
        outcome
    }
}
