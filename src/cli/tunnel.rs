//! `berth ssh` and `berth forward`

use std::{
    io::{self, IsTerminal},
    net::{Ipv4Addr, Shutdown},
    os::unix::process::CommandExt,
    process::Command,
};

use anyhow::{Context, Result};
use berth_client::{ApiClient, path};
use berth_host::layout::Layout;
use berth_specs::Name;
use clap::Args;
use tokio::net::TcpListener;

use super::{
    client::local_client, lifecycle::As, output, run::conclude, session::Session, streams::Streams,
};

#[derive(Args)]
#[command(
    after_help = "For scp, rsync and editors, add what --config prints to ~/.ssh/config, and connect to NAME.berth."
)]
pub struct Ssh {
    /// The conversation. A trailing .berth is dropped
    #[arg(value_parser = host, required_unless_present = "config")]
    name: Option<Name>,
    /// Speak SSH on the standard streams, as OpenSSH's ProxyCommand
    #[arg(long, alias = "proxy")]
    stdio: bool,
    /// Print a block for ~/.ssh/config
    #[arg(long, conflicts_with_all = ["stdio", "command"])]
    config: bool,
    #[command(flatten)]
    r#as: As,
    /// A command to run instead of a shell
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

fn host(text: &str) -> Result<Name, String> {
    text.trim_end_matches(".berth").parse()
}

/// One word for the shell that OpenSSH hands a ProxyCommand to.
fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''").replace('%', "%%"))
}

/// Whether OpenSSH has started this process as its ProxyCommand, which it does through `exec`.
fn is_proxy_command() -> bool {
    let parent = std::fs::read_to_string(format!(
        "/proc/{}/comm",
        std::os::unix::process::parent_id()
    ));
    parent.is_ok_and(|name| name.trim() == "ssh") && !io::stdin().is_terminal()
}

impl Ssh {
    pub async fn run(self) -> Result<u8> {
        let Some(name) = self.name.as_ref().filter(|_| !self.config) else {
            let options: String = self
                .options()?
                .iter()
                .map(|option| format!("  {option}\n"))
                .collect();
            let host = self.name.map_or("*".into(), |name| name.to_string());
            return output::print(format_args!("Host {host}.berth\n{options}")).map(|()| 0);
        };
        if self.stdio || is_proxy_command() {
            let route = path(
                format_args!("conversations/{name}/ssh"),
                &[self.r#as.query()],
            );
            return Ok(conclude(
                &*Session::new(local_client()?, Streams::standard(true, false)?)
                    .start(&route, None)
                    .await?,
            ));
        }
        let mut ssh = Command::new("ssh");
        ssh.args(self.options()?.iter().flat_map(|option| ["-o", option]))
            .arg("--")
            .arg(format!("{name}.berth"))
            .args(&self.command);
        Err(ssh.exec())
            .context("cannot run ssh; install an OpenSSH client, or use: berth run NAME -it -- sh")
    }

    /// No network lies between the two ends, so there is no host key to check. What runs inside is not
    /// trusted, so it gets neither the agent nor a display.
    fn options(&self) -> Result<Vec<String>> {
        let state = quoted(&format!(
            "BERTH_DIR={}",
            Layout::from_env()?.state.display()
        ));
        let sender = self
            .r#as
            .sender
            .as_ref()
            .map(|sender| format!(" --as {}", quoted(sender)))
            .unwrap_or_default();
        let proxy = format!(
            "ProxyCommand env {state} {} ssh --stdio{sender} %h",
            quoted(&std::env::current_exe()?.to_string_lossy())
        );
        let fixed = [
            "User agent",
            "StrictHostKeyChecking no",
            "UserKnownHostsFile /dev/null",
            "LogLevel ERROR",
            "ForwardAgent no",
            "ForwardX11 no",
        ];
        Ok([proxy].into_iter().chain(fixed.map(String::from)).collect())
    }
}

#[derive(Args)]
pub struct Forward {
    /// The conversation
    name: Name,
    /// PORT, or LOCAL:PORT. A LOCAL of 0 picks a free one. Both ends are on loopback
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
    #[command(flatten)]
    r#as: As,
}

fn ports(text: &str) -> Result<(u16, u16), std::num::ParseIntError> {
    let (local, inside) = text.split_once(':').unwrap_or((text, text));
    Ok((
        if local.is_empty() { 0 } else { local.parse()? },
        inside.parse()?,
    ))
}

impl Forward {
    pub async fn run(self) -> Result<()> {
        let (client, (local, port)) = (local_client()?, self.ports);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local))
            .await
            .with_context(|| format!("cannot listen on port {local}"))?;
        let place = format!("conversations/{}", self.name);
        let lease = super::hold::take(
            &client,
            &self.name,
            "berth forward",
            self.r#as.sender.as_ref(),
        )
        .await?;
        output::line(format_args!(
            "Forwarding {} to port {port} in {}",
            listener.local_addr()?,
            self.name
        ))?;
        let route = path(
            format_args!("{place}/forward"),
            &[("port", Some(port.to_string())), self.r#as.query()],
        );
        lease.during(accept(&listener, &client, &route)).await
    }
}

async fn accept(listener: &TcpListener, client: &ApiClient, route: &str) -> Result<()> {
    loop {
        let socket = listener.accept().await?.0.into_std()?;
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        let (session, route) = (
            Session::new(
                client.clone(),
                Streams::new(Some(socket.try_clone()?), socket.try_clone()?)?,
            ),
            route.to_owned(),
        );
        tokio::spawn(async move {
            match session.start(&route, None).await {
                Ok(run) => drop(conclude(&run)),
                Err(error) if error.is::<io::Error>() => {}
                Err(error) => eprintln!("berth: {error:#}"),
            }
            socket.shutdown(Shutdown::Both).ok();
        });
    }
}
