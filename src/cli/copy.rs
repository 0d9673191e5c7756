//! `berth cp`

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use berth_client::{ClientError, api::DOWNLOAD_FAILED, body_from, flag, path};
use berth_host::blocking;
use berth_specs::{Key, Kind, Name, printable};
use berth_supervisor::tools;
use clap::Args;
use hyper::Method;
use tokio_util::io::SyncIoBridge;

use super::{client::local_client, lifecycle::As, output::confirm};

#[derive(Args)]
#[command(
    after_help = "One side is NAME:PATH, where a relative path starts at the workspace and ~/ at HOME. As with cp -r, \
                        a destination that is a folder gets the source inside it, and SOURCE/. copies a folder's content. \
                        Links are copied as links."
)]
pub struct Cp {
    /// What to copy
    source: String,
    /// Where to
    destination: String,
    /// Overwrite without asking
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    r#as: As,
}

fn remote(side: &str) -> Option<(Name, &str)> {
    side.split_once(':')
        .and_then(|(name, path)| Some((name.parse().ok()?, path)))
}

/// What a copy of `source` is called inside a folder. Empty if only its content is meant.
fn name_of(source: &str) -> String {
    let last = source
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    if matches!(last, "." | ".." | "~") {
        String::new()
    } else {
        last.to_owned()
    }
}

impl Cp {
    pub async fn run(self) -> Result<()> {
        match (remote(&self.source), remote(&self.destination)) {
            (Some((conversation, inside)), None) => self
                .download(&conversation, inside)
                .await
                .with_context(|| format!("cannot copy {}", self.source)),
            (None, Some((conversation, inside))) => {
                Path::new(&self.source)
                    .symlink_metadata()
                    .with_context(|| self.source.clone())?;
                let mut sent = self.upload(&conversation, inside, self.yes).await;
                let status = sent
                    .as_ref()
                    .err()
                    .and_then(|error| error.downcast_ref::<ClientError>()?.status());
                if let Some(taken) =
                    status.filter(|status| status.reason == "AlreadyExists" && !self.yes)
                {
                    self.confirm(&taken.message)?;
                    sent = self.upload(&conversation, inside, true).await;
                }
                sent.with_context(|| format!("cannot copy to {}", self.destination))
            }
            _ => {
                bail!(
                    "exactly one side has to be NAME:PATH; write ./ before a local path that holds a colon"
                )
            }
        }
    }

    fn confirm(&self, taken: &str) -> Result<()> {
        confirm(
            &format!("{}, and files may be overwritten.", printable(taken)),
            self.yes,
        )
    }

    fn route(&self, conversation: &Name, inside: &str, overwrite: bool) -> String {
        let query = [
            ("path", Some(inside.to_owned())),
            ("archive", flag(true)),
            ("name", Some(name_of(&self.source))),
            ("overwrite", Some(overwrite.to_string())),
            self.r#as.query(),
        ];
        path(format_args!("conversations/{conversation}/files"), &query)
    }

    async fn download(&self, conversation: &Name, inside: &str) -> Result<()> {
        let client = local_client()?;
        let archive = client
            .stream(&self.route(conversation, inside, false), "*/*")
            .await?;
        let (mut archive, name) = (SyncIoBridge::new(archive), name_of(inside));
        let destination = PathBuf::from(&self.destination);
        tools::must_be_free(&tools::landing(&destination, &name))
            .or_else(|taken| self.confirm(&taken.to_string()))?;
        let unpacked = blocking(move || {
            tools::unpack(&destination, &name, &mut archive)?;
            // The answer's own end says whether the archive was whole.
            io::copy(&mut archive, &mut io::sink()).map(drop)
        });
        let Err(error) = unpacked.await else {
            return Ok(());
        };
        let key = Key::new(Kind::Conversation, conversation);
        Err(client
            .explain(error, &key, DOWNLOAD_FAILED, &format!("{inside}: "))
            .await
            .into())
    }

    async fn upload(&self, conversation: &Name, inside: &str, overwrite: bool) -> Result<()> {
        let source = PathBuf::from(&self.source);
        let body = body_from(std::time::Duration::MAX, move |writer| {
            tools::pack(&source, writer)
        });
        local_client()?
            .send(
                Method::PUT,
                &self.route(conversation, inside, overwrite),
                "*/*",
                body,
            )
            .await?;
        Ok(())
    }
}
