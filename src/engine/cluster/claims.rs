//! The claims that hold HOMEs and workspaces.

use std::{collections::HashMap, path::Path};

use berth_specs::*;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};

use super::{Cluster, Kind, manifests::ASKED, object::Object};
use crate::{
    engine::{Volumes, home, label, volumes::copy_failed},
    store::Volume,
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

    /// The claim, or `None` if it is yet to be made. Fails if it has been made, and has vanished.
    async fn made_claim(&self, conversation: &Name, volume: &Volume) -> Result<Option<Object>, Refusal> {
        let Some(recorded) = home::recorded(&self.store, conversation, volume) else { return Ok(None) };
        let claim = self.find_claim(&volume.name).await?;
        home::confirm(conversation, &recorded, volume, claim.as_ref().map(|it| self.owns(it)))?;
        Ok(claim)
    }

    /// Both of a conversation's volumes, each with its [claim](Self::made_claim).
    pub(super) async fn survey_claims(
        &self,
        settings: &Settings,
    ) -> Result<[(Volume, Option<Object>); 2], Refusal> {
        let [home, workspace] = self.claims_of(settings);
        let made =
            tokio::join!(self.made_claim(&settings.name, &home), self.made_claim(&settings.name, &workspace));
        Ok([(home, made.0?), (workspace, made.1?)])
    }

    /// A claim that has never been bound has never held a file. If the Runtime now asks for another class or
    /// size, as after a typing mistake, it is to make way for a new one.
    fn is_misconceived(&self, conversation: &Name, volume: &Volume, claim: &Object) -> bool {
        let asked = || self.claim(conversation, volume, false)["metadata"]["annotations"][ASKED].take();
        claim.spec.volume_name.is_empty()
            && claim.metadata.annotations.get(ASKED).map(String::as_str) != asked().as_str()
    }

    /// Fails if the name is a stranger's.
    async fn create_claim(
        &self,
        conversation: &Name,
        volume: &Volume,
        is_restored: bool,
    ) -> Result<(), Refusal> {
        match self.client().await?.create(Kind::Claim, self.claim(conversation, volume, is_restored)).await? {
            Some(_) => Ok(()),
            None => home::check_name(self, &self.store, volume).await,
        }
    }

    pub(super) async fn provide_claims(&self, settings: &Settings) -> Result<(), Refusal> {
        let name = &settings.name;
        for (volume, claim) in self.survey_claims(settings).await? {
            if let Some(claim) = claim {
                if !self.is_misconceived(name, &volume, &claim) {
                    continue;
                }
                let rest = self.store.volumes_of(name).into_iter().filter(|it| *it != volume).collect();
                self.store.set_volumes(name, rest).await?;
                self.remove_volume(&volume.name).await?;
            }
            self.create_claim(name, &volume, false).await?;
            home::record(self, &self.store, name, &volume).await?;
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
        self.create_claim(conversation, volume, true).await?;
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
        home::save(&self.store, &self.client().await?.info, conversation, all).await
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
