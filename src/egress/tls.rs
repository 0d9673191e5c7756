//! Both ends of the TLS that the proxy opens.

use std::{collections::HashMap, sync::Arc};

use berth_host::blocking;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ClientConfig, RootCertStore},
};

use super::dial::Failure;
use crate::{
    authority::{Authority, tls_client, tls_server},
    secrets::Secrets,
};

/// A pattern such as `*.example.com` covers any number of hosts.
const MOST_CERTIFICATES: usize = 1024;

#[derive(Default)]
pub struct Tls {
    acceptors: Mutex<HashMap<String, TlsAcceptor>>,
    client: OnceCell<ClientConfig>,
}

impl Tls {
    /// Answers a run as `host`.
    pub async fn acceptor(&self, secrets: &Secrets, host: &str) -> Result<TlsAcceptor, Failure> {
        if let Some(acceptor) = self.acceptors.lock().get(host) {
            return Ok(acceptor.clone());
        }
        let authority = secrets.authority().await.map_err(Failure::unreachable)?;
        let acceptor = new_acceptor(authority, host).map_err(Failure::unreachable)?;
        let mut acceptors = self.acceptors.lock();
        if acceptors.len() >= MOST_CERTIFICATES {
            acceptors.clear();
        }
        acceptors.insert(host.to_owned(), acceptor.clone());
        Ok(acceptor)
    }

    /// Verifies real servers against the host's authorities, or those that `SSL_CERT_FILE` names.
    pub async fn client(&self) -> Result<&ClientConfig, Failure> {
        let load = || {
            blocking(|| {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                anyhow::ensure!(
                    !roots.is_empty(),
                    "the daemon's host has no certificate authorities; install ca-certificates"
                );
                Ok(tls_client()?
                    .with_root_certificates(roots)
                    .with_no_client_auth())
            })
        };
        self.client
            .get_or_try_init(load)
            .await
            .map_err(Failure::unreachable)
    }
}

fn new_acceptor(authority: &Authority, host: &str) -> anyhow::Result<TlsAcceptor> {
    let (certificate, key) = authority.issue(&[host])?;
    let mut config = tls_server()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.into())?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
