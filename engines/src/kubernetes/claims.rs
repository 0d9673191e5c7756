//! The claims that hold HOMEs and workspaces.

use std::{path::PathBuf, time::Duration};

use async_trait::async_trait;
use berth_controllers::ContainerName;
use berth_specs::{Reason, Refusal, Role};
use berth_supervisor::files::BUFFER;
use tokio::io::DuplexStream;

use super::{
    Cluster, Kind,
    manifests::{ASKED, IDENTITY},
    object::Object,
};
use crate::{Holds, Kept, ListedVolume, Place, Volumes, label};

impl Cluster {
    /// The claim, unless it is as good as gone: one that is deleted stays until its last Pod has ended.
    async fn find_claim(&self, name: &str) -> Result<Option<Object>, Refusal> {
        let claim = self.client().await?.get(Kind::Claim, name).await?;
        Ok(claim.filter(|it| !it.is_being_deleted() && it.status["phase"] != "Lost"))
    }

    fn owns(&self, claim: &Object) -> bool {
        claim.label(label::INSTALL) == Some(&self.context.install)
    }
}

#[async_trait]
impl Volumes for Cluster {
    fn trees_for(&self, _: &[Role]) -> Vec<Holds> {
        vec![Holds::Home, Holds::Workspace]
    }

    fn checked_workspace(&self, _: &Kept) -> Result<PathBuf, Refusal> {
        Err(Refusal::new(
            Reason::Unsupported,
            "a Pod mounts no folder of this host",
        ))
    }

    fn new_place(&self, kept: &Kept, holds: Holds, tag: Option<&str>) -> Place {
        let tag = tag.map(|tag| format!("-{tag}")).unwrap_or_default();
        Place::Claim(format!(
            "berth-{}{tag}-{}-{}",
            kept.folder,
            holds.word(),
            self.context.install
        ))
    }

    /// The cluster keeps a claim for as long as a Pod uses it, so a warm turn has nothing to ask.
    fn holds_its_volumes(&self, container: &ContainerName) -> bool {
        self.context.supervisors.is_connected(container)
    }

    async fn is_ours(&self, claim: &str) -> Result<Option<bool>, Refusal> {
        Ok(self.find_claim(claim).await?.map(|claim| self.owns(&claim)))
    }

    async fn list_volumes(&self) -> Result<Vec<ListedVolume>, Refusal> {
        let ours = format!("{}={}", label::INSTALL, self.context.install);
        let claims = self.client().await?.list(Kind::Claim, &ours).await?;
        let listed = |claim: &Object| {
            Some(ListedVolume {
                place: Place::Claim(claim.metadata.name.clone()),
                folder: claim.label(label::CONVERSATION)?.parse().ok()?,
                identity: claim
                    .metadata
                    .annotations
                    .get(IDENTITY)
                    .and_then(|json| serde_json::from_str(json).ok()),
                created: claim.metadata.creation_timestamp,
                capacity: claim.status["capacity"]["storage"].as_str().and_then(bytes),
            })
        };
        Ok(claims
            .iter()
            .filter(|claim| !claim.is_being_deleted())
            .filter_map(listed)
            .collect())
    }

    /// A claim that has never been bound has never held a file.
    async fn is_misconceived(&self, claim: &str, holds: Holds) -> Result<bool, Refusal> {
        let Some(claim) = self.find_claim(claim).await? else {
            return Ok(false);
        };
        Ok(claim.spec.volume_name.is_empty()
            && claim.metadata.annotations.get(ASKED) != Some(&self.asked(holds)))
    }

    async fn create_volume(&self, kept: &Kept, holds: Holds, claim: &str) -> Result<(), Refusal> {
        let created = self
            .client()
            .await?
            .create(Kind::Claim, self.claim(kept, holds, claim))
            .await?;
        if created.is_some() || self.is_ours(claim).await? == Some(true) {
            return Ok(());
        }
        let message = format!(
            "the name {claim} is taken by a claim that is being deleted, or is not Berth's"
        );
        Err(Refusal::new(Reason::StartFailed, message).remedy("Try again once that claim has gone"))
    }

    async fn serve_volume(
        &self,
        claims: &[String],
        group: &str,
        mut connection: DuplexStream,
    ) -> Result<(), Refusal> {
        self.with_helper(self.claim_helper(claims, group)?, |pod| async move {
            let mut call = self.call(&pod).await?;
            // Whoever reads the connection notices if it is cut.
            tokio::io::copy_bidirectional_with_sizes(&mut call, &mut connection, BUFFER, BUFFER)
                .await
                .ok();
            Ok(())
        })
        .await
    }

    /// Waits for the name to be free, since a HOME that is reset gets the same one again.
    async fn remove_volume(&self, name: &str) -> Result<(), Refusal> {
        let client = self.client().await?;
        let Some(claim) = client
            .get(Kind::Claim, name)
            .await?
            .filter(|claim| self.owns(claim))
        else {
            return Ok(());
        };
        client.delete(Kind::Claim, &claim, false).await?;
        let began = tokio::time::Instant::now();
        while client.get(Kind::Claim, name).await?.is_some() {
            if began.elapsed() > self.context.timeout {
                let message = format!(
                    "the claim {name} is deleted, but the cluster still keeps it for a Pod"
                );
                return Err(
                    Refusal::new(Reason::Busy, message).remedy("Try again once that Pod has gone")
                );
            }
            tokio::time::sleep(Duration::from_millis(50) + began.elapsed() / 4).await;
        }
        Ok(())
    }
}

/// The bytes in a Kubernetes quantity, such as `10Gi`.
fn bytes(quantity: &str) -> Option<u64> {
    let (number, unit) =
        quantity.split_at(quantity.find(char::is_alphabetic).unwrap_or(quantity.len()));
    let power = match unit.chars().next() {
        Some(prefix) => "KMGTPE".find(prefix.to_ascii_uppercase())? as i32 + 1,
        None => 0,
    };
    let base: f64 = if unit.ends_with('i') { 1024.0 } else { 1000.0 };
    Some((number.parse::<f64>().ok()? * base.powi(power)) as u64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_are_binary_only_with_an_i() {
        let read = ["10Gi", "10G", "1500k", "1.5Ti", "4096", "1x"].map(super::bytes);
        assert_eq!(
            read,
            [
                Some(10 << 30),
                Some(10_000_000_000),
                Some(1_500_000),
                Some(3 << 39),
                Some(4096),
                None
            ]
        );
    }
}
