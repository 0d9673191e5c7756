//! The claims that hold HOMEs and workspaces.

use std::{collections::HashMap, path::Path};

use berth_specs::*;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};

use super::{Cluster, Kind, manifests::ASKED, object::Object};
use crate::{
    engine::{HOME_ENGINE, Known, Volumes, home, label, volumes::copy_failed},
    store::Volume,
    util::to_json,
};

const BUFFER: usize = 1 << 18;

impl Cluster {
    /// The claim, unless it is as good as gone: one that is deleted stays until its last Pod has ended.
    async fn find_claim(&self, name: &str) -> Result<Option<Object>, Refusal> {
        let claim = self.client().await?.get(Kind::Claim, name).await?;
        Ok(claim.filter(|it| !it.is_being_deleted() && it.status["phase"] != "Lost"))
    }

    fn owns(&self, claim: &Object) -> bool {
        claim.label(label::INSTALL) == Some(&self.store.install)
    }

    async fn claims(&self) -> Result<Vec<Object>, Refusal> {
        self.client().await?.list(Kind::Claim, &format!("{}={}", label::INSTALL, self.store.install)).await
    }

    /// Those that are yet to be made. Fails if one has been made, and has vanished.
    pub(super) async fn missing_claims(&self, settings: &Settings) -> Result<Vec<Volume>, Refusal> {
        let claims = self.claims_of(settings);
        let exists = |claim| home::exists(self, &self.store, &settings.name, claim);
        let (home, workspace) = tokio::join!(exists(&claims[0]), exists(&claims[1]));
        Ok(claims
            .into_iter()
            .zip([home?, workspace?])
            .filter_map(|(claim, exists)| (!exists).then_some(claim))
            .collect())
    }

    /// A claim that has never been bound has never held a file. If the Runtime now asks for another class or
    /// size, as after a typing mistake, it makes way for a new one.
    async fn drop_misconceived_claims(&self, conversation: &Name) -> Result<(), Refusal> {
        for volume in self.store.volumes_of(conversation) {
            let asked = self.claim(conversation, &volume, false)["metadata"]["annotations"][ASKED].take();
            let is_misconceived = |it: &Object| {
                it.spec.volume_name.is_empty()
                    && self.owns(it)
                    && it.metadata.annotations.get(ASKED).map(String::as_str) != asked.as_str()
            };
            if self.find_claim(&volume.name).await?.as_ref().is_some_and(is_misconceived) {
                let rest =
                    self.store.volumes_of(conversation).into_iter().filter(|it| *it != volume).collect();
                self.store.set_volumes(conversation, rest).await?;
                self.remove_volume(&volume.name).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn provide_claims(&self, settings: &Settings) -> Result<(), Refusal> {
        self.drop_misconceived_claims(&settings.name).await?;
        for claim in self.missing_claims(settings).await? {
            self.client().await?.create(Kind::Claim, self.claim(&settings.name, &claim, false)).await?;
            home::record(self, &self.store, &settings.name, &claim).await?;
        }
        Ok(())
    }
}

/// The bytes in a Kubernetes quantity, such as `10Gi`.
fn bytes(quantity: &str) -> Option<u64> {
    let (number, unit) = quantity.split_at(quantity.find(char::is_alphabetic).unwrap_or(quantity.len()));
    let power = unit
        .chars()
        .next()
        .map_or(Some(0), |prefix| Some("KMGTPE".find(prefix.to_ascii_uppercase())? as i32 + 1))?;
    Some(
        (number.parse::<f64>().ok()? * if unit.ends_with('i') { 1024f64 } else { 1000f64 }.powi(power))
            as u64,
    )
}

impl Volumes for Cluster {
    async fn is_ours(&self, volume: &str) -> Result<Option<bool>, Refusal> {
        Ok(self.find_claim(volume).await?.map(|claim| self.owns(&claim)))
    }

    async fn restored(&self) -> Result<Vec<String>, Refusal> {
        let is_meant = |it: &&Object| it.label(label::RESTORED).is_some() && !it.is_being_deleted();
        Ok(self.claims().await?.iter().filter(is_meant).map(|claim| claim.metadata.name.clone()).collect())
    }

    /// A claim takes its whole size, however full it is.
    async fn measure(&self, _: &[String]) -> Result<HashMap<String, u64>, Refusal> {
        let size = |claim: &Object| claim.status["capacity"]["storage"].as_str().and_then(bytes);
        Ok(self
            .claims()
            .await?
            .iter()
            .map(|claim| (claim.metadata.name.clone(), size(claim).unwrap_or_default()))
            .collect())
    }

    /// The helper names all of the conversation's claims, so that any that is still unbound lands with the rest.
    async fn read(&self, conversation: &Name, volume: &str, mut to: DuplexStream) -> Result<(), Refusal> {
        let mut claims = vec![volume.to_owned()];
        for other in self.store.volumes_of(conversation).into_iter().filter(|other| other.name != volume) {
            claims.extend((self.is_ours(&other.name).await? == Some(true)).then_some(other.name));
        }
        let claims: Vec<&str> = claims.iter().map(String::as_str).collect();
        self.with_helper(
            self.hatch("read", &claims, self.beside_its_claims(conversation))?,
            |pod| async move {
                let mut archive = BufReader::with_capacity(BUFFER, self.call(&pod).await?);
                match tokio::io::copy_buf(&mut archive, &mut to).await {
                    // The helper has failed, and says why as it ends.
                    Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                        self.follow(&pod, |_| Ok(None)).await
                    }
                    copied => copied.map(drop).map_err(|error| copy_failed(volume, error)),
                }
            },
        )
        .await
    }

    async fn top(&self) -> Result<&'static Path, Refusal> {
        Ok(berth_image::pod::FILES.as_ref())
    }

    async fn fill(
        &self,
        conversation: &Name,
        volume: &Volume,
        beside: &[Volume],
        from: DuplexStream,
    ) -> Result<(), Refusal> {
        self.client().await?.create(Kind::Claim, self.claim(conversation, volume, true)).await?;
        home::check_name(self, &self.store, volume).await?;
        let claims: Vec<&str> = [volume].into_iter().chain(beside).map(|claim| &*claim.name).collect();
        self.with_helper(self.hatch("fill", &claims, json!({}))?, |pod| async move {
            let ((answer, mut archive), mut error) =
                (tokio::io::split(self.call(&pod).await?), String::new());
            let (mut from, mut answer) = (BufReader::with_capacity(BUFFER, from), answer.take(4096));
            let send = async {
                tokio::io::copy_buf(&mut from, &mut archive).await?;
                archive.shutdown().await?;
                std::future::pending().await
            };
            let answered = tokio::select! {
                biased;
                answered = answer.read_to_string(&mut error) => answered,
                failed = send => failed,
            };
            answered.map_err(|error| copy_failed(&volume.name, error))?;
            if error.is_empty() { Ok(()) } else { Err(copy_failed(&volume.name, error)) }
        })
        .await
    }

    async fn adopt(&self, conversation: &Name, all: Vec<Volume>, _: &[Volume]) -> Result<(), Refusal> {
        self.store.set_fact(HOME_ENGINE, to_json(&Known::from(&self.client().await?.info))).await?;
        self.store.set_volumes(conversation, all).await
    }

    /// Waits for the name to be free, since a HOME that is reset gets the same one again.
    async fn remove_volume(&self, volume: &str) -> Result<(), Refusal> {
        let client = self.client().await?;
        let Some(claim) = client.get(Kind::Claim, volume).await?.filter(|claim| self.owns(claim)) else {
            return Ok(());
        };
        client.delete(Kind::Claim, &claim, false).await?;
        let began = tokio::time::Instant::now();
        while client.get(Kind::Claim, volume).await?.is_some() {
            if began.elapsed() > self.timeout {
                let message =
                    format!("the claim {volume} is deleted, but the cluster still keeps it for a Pod");
                return Err(Refusal::new(Reason::Busy, message).remedy("Try again once that Pod has gone"));
            }
            tokio::time::sleep(std::time::Duration::from_millis(50) + began.elapsed() / 4).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_are_binary_only_with_an_i() {
        let read = ["10Gi", "10G", "1500k", "1.5Ti", "4096", "1x"].map(super::bytes);
        assert_eq!(
            read,
            [Some(10 << 30), Some(10_000_000_000), Some(1_500_000), Some(3 << 39), Some(4096), None]
        );
    }
}
