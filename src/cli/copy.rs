//! `berth cp`

use std::{io, path::Path};

use anyhow::{Context, Result, bail};
use axum::body::Body;
use berth_image::tools;
use berth_specs::Name;
use clap::Args;
use futures_util::{StreamExt, stream};
use hyper::Method;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{
    client::{Client, flag, path},
    lifecycle::As,
};
use crate::util::blocking;

const BUFFER: usize = 1 << 18;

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
    #[command(flatten)]
    r#as: As,
}

fn remote(side: &str) -> Option<(Name, &str)> {
    side.split_once(':').and_then(|(name, path)| Some((name.parse().ok()?, path)))
}

/// What a copy of `source` is called inside a folder. Empty if only its content is meant.
fn name_of(source: &str) -> String {
    let last = source.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    if matches!(last, "." | ".." | "~") { String::new() } else { last.to_owned() }
}

impl Cp {
    pub async fn run(self) -> Result<()> {
        let client = Client::new()?;
        let route = |conversation: Name, inside: &str, name: Option<String>| {
            let query = [
                ("path", Some(inside.to_owned())),
                ("archive", flag(true)),
                ("name", name),
                self.r#as.query(),
            ];
            path(format_args!("conversations/{conversation}/files"), &query)
        };
        let (source, destination) = (self.source.clone(), self.destination.clone());
        match (remote(&self.source), remote(&self.destination)) {
            (Some((conversation, inside)), None) => {
                let archive = client
                    .stream(&route(conversation, inside, None), "*/*")
                    .await
                    .with_context(|| source.clone())?;
                let (mut archive, name) = (SyncIoBridge::new(archive), name_of(inside));
                blocking(move || {
                    tools::unpack(destination.as_ref(), &name, &mut archive)?;
                    // The answer's own end says whether the archive was whole.
                    io::copy(&mut archive, &mut io::sink()).map(drop)
                })
                .await
                .with_context(|| format!("cannot copy {source}"))
            }
            (None, Some((conversation, inside))) => {
                Path::new(&source).symlink_metadata().with_context(|| source.clone())?;
                let (reader, writer) = tokio::io::duplex(4 * BUFFER);
                let mut writer = SyncIoBridge::new(writer);
                let packed = tokio::task::spawn_blocking(move || {
                    tools::pack(source.as_ref(), &mut writer).and(writer.shutdown())
                });
                let verdict = stream::once(async { packed.await?.map(|()| Default::default()) });
                let body = Body::from_stream(ReaderStream::with_capacity(reader, BUFFER).chain(verdict));
                let route = route(conversation, inside, Some(name_of(&self.source)));
                client
                    .send(Method::PUT, &route, "*/*", body)
                    .await
                    .map(drop)
                    .with_context(|| format!("cannot copy to {destination}"))
            }
            _ => {
                bail!("exactly one side has to be NAME:PATH; write ./ before a local path that holds a colon")
            }
        }
    }
}
