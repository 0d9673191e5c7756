//! Connects to a target: to the very address that was checked, directly or through the host's own proxy.

use std::{io, net::IpAddr, time::Duration};

use berth_specs::Network;
use futures_util::{StreamExt, stream::FuturesUnordered};
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::guard::{self, Permitted, Target};
use super::resolver::resolve;
use crate::shares::Holder;

const TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address is tried alone before the next joins in.
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub enum Failure {
    Refused(&'static str),
    Unreachable(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

pub struct Dialled {
    pub socket: TcpStream,
    /// The address that was checked, unless the name was passed on.
    pub address: Option<IpAddr>,
    /// If the socket leads to the host's proxy: what to ask it for, and the credentials for that.
    pub upstream: Option<(String, Option<HeaderValue>)>,
}

fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?
        .iter()
        .map(|interface| interface.ip())
        .collect())
}

/// Whether what was [`Dialled`] under other settings would be under these.
pub fn still_permits(network: &Network, target: &Target, address: Option<IpAddr>) -> bool {
    address.map_or(target.is_named_in(network), |address| {
        own_addresses().is_ok_and(|own| guard::check(target, &[address], network, &own).is_ok())
    })
}

pub async fn dial(
    target: &Target,
    network: &Network,
    upstream: &Matcher,
    scheme: &str,
    holder: &Holder,
) -> Result<Dialled, Failure> {
    let dialled = async {
        let proxy = format!("{scheme}://{target}")
            .parse()
            .ok()
            .and_then(|uri| upstream.intercept(&uri));
        let resolved = match target.literal() {
            Some(ip) => Ok(vec![ip]),
            None if target.is_allowed(network) => resolve(&target.host, holder).await,
            None => Ok(Vec::new()),
        };
        let (onward, address) = match resolved {
            // Behind some proxies no outside name resolves. Only a name that the operator gave is then passed on.
            Err(_) if proxy.is_some() && target.is_named_in(network) => (target.to_string(), None),
            resolved => {
                let mut permitted = guard::check(target, &resolved?, network, &own_addresses()?)
                    .map_err(Failure::Refused)?;
                if proxy.is_none() || permitted[0].is_private() {
                    let socket = first_to_answer(&permitted).await?;
                    return Ok(Dialled {
                        address: Some(socket.peer_addr()?.ip()),
                        socket,
                        upstream: None,
                    });
                }
                permitted.sort_by_key(|it| it.address().is_ipv6());
                (
                    permitted[0].address().to_string(),
                    Some(permitted[0].address().ip()),
                )
            }
        };
        let proxy = proxy
            .filter(|it| it.uri().scheme_str() == Some("http"))
            .ok_or_else(|| io::Error::other("the host's own proxy is not an http:// one"))?;
        let own_proxy = format!(
            "{}:{}",
            proxy.uri().host().unwrap_or_default(),
            proxy.uri().port_u16().unwrap_or(80)
        );
        Ok(Dialled {
            socket: TcpStream::connect(own_proxy).await?,
            address,
            upstream: Some((onward, proxy.basic_auth().cloned())),
        })
    };
    let dialled: Dialled = timeout(TIMEOUT, dialled)
        .await
        .map_err(io::Error::from)
        .map_err(Failure::from)
        .flatten()?;
    dialled.socket.set_nodelay(true)?;
    Ok(dialled)
}

async fn first_to_answer(permitted: &[Permitted]) -> io::Result<TcpStream> {
    let (mut waiting, mut trying) = (permitted.iter().peekable(), FuturesUnordered::new());
    loop {
        trying.extend(waiting.next().map(|it| TcpStream::connect(it.address())));
        let is_last = waiting.peek().is_none();
        tokio::select! {
            Some(tried) = trying.next() => if tried.is_ok() || (is_last && trying.is_empty()) {
                return tried;
            },
            () = sleep(HEAD_START), if !is_last => {}
        }
    }
}
