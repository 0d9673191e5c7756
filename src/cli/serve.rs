//! `berth serve`

use std::{io::IsTerminal, net::SocketAddr, path::PathBuf};

use anyhow::Result;
use berth_engines::Engines;
use berth_host::layout::Layout;
use berth_specs::Span;
use clap::{Args, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

use crate::{
    daemon::{self, Options},
    data::recovery::Start,
    http::Listen,
};

#[derive(Args)]
pub struct Serve {
    /// Follow this folder of specs
    #[arg(long, value_name = "DIR")]
    specs: Option<PathBuf>,
    /// Also serve TLS to holders of a token, such as on 127.0.0.1:7443
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Your own certificate chain for --listen, in PEM [default: one that Berth makes]
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listen"])]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Start although the paths hold parts of another install, or the folder of the HOMEs or workspaces is gone
    #[arg(long)]
    new_install: bool,
    /// If the database is lost or damaged, make a new one that adopts every HOME
    #[arg(long, conflicts_with = "new_install")]
    recover: bool,
    /// How logs are written to stderr
    #[arg(long, value_enum, default_value = "text", env = "BERTH_LOG_FORMAT")]
    log_format: LogFormat,
    /// error, warn, info or debug
    #[arg(
        long,
        value_name = "LEVEL",
        default_value = "info",
        env = "BERTH_LOG_LEVEL"
    )]
    log_level: Level,
    /// How often everything is looked at, in case an event was lost
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = period)]
    resync: Span,
    /// How long supervisors, clients and lease holders get to come back after a restart
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = period)]
    grace: Span,
    /// How long one call to the engine may take
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = period)]
    engine_timeout: Span,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn period(text: &str) -> Result<Span, String> {
    Some(text.parse::<Span>()?)
        .filter(|span| span.0.as_secs() > 0)
        .ok_or_else(|| "must be at least 1s".into())
}

/// Takes `localhost:7443` and `:7443` too.
fn address(text: &str) -> Result<SocketAddr, String> {
    let full = if text.starts_with(':') {
        format!("0.0.0.0{text}")
    } else {
        text.replacen("localhost", "127.0.0.1", 1)
    };
    full.parse()
        .map_err(|_| "expected ADDRESS:PORT, such as 127.0.0.1:7443".into())
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        // Libraries log request bodies at their lower levels, and those may hold a run's secrets.
        let targets = Targets::new()
            .with_target("berth", self.log_level)
            .with_default(Level::WARN);
        let logs = fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        let logs = match self.log_format {
            LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry()
            .with(logs.with_filter(targets))
            .init();

        let [specs, tls_key] = [&self.specs, &self.tls_key]
            .map(|path| path.as_ref().map(std::path::absolute).transpose());
        let layout = Layout {
            specs: specs?,
            tls_key: tls_key?,
            ..Layout::from_env()?
        };
        let listen = self.listen.map(|address| Listen {
            address,
            identity: self.tls_cert.zip(self.tls_key),
        });
        let start = match (self.new_install, self.recover) {
            (true, _) => Start::NewInstall,
            (_, true) => Start::Recover,
            _ => Start::Usual,
        };
        let options = Options {
            listen,
            resync: self.resync.0,
            grace: self.grace.0,
            engine_timeout: self.engine_timeout.0,
            start,
        };
        daemon::serve(layout, options, Engines::new, stop_signal()?).await
    }
}

/// Ends at the first SIGTERM or SIGINT from now on.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
