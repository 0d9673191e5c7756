//! The port for `--listen`, with the operator's certificate or one that Berth issues.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use berth_client::api::Address;
use berth_host::files::replace_file;
use tokio::net::TcpListener;
use tokio_rustls::{
    TlsAcceptor,
    rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::Api;
use crate::authority::{Authority, tls_server};

pub struct Listen {
    pub address: SocketAddr,
    /// The operator's own certificate chain and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub async fn bind(
    api: &Api,
    Listen { address, identity }: Listen,
) -> Result<(TcpListener, TlsAcceptor)> {
    let host = match address.ip() {
        ip if ip.is_unspecified() => rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned(),
        ip => ip.to_string(),
    };
    let (chain, key, trusted) = match identity {
        Some((chain, key)) => (chain.clone(), key, chain),
        None => {
            generate(&api.layout.state.join("tls"), &host).context("cannot make a certificate")?
        }
    };
    let certificates = CertificateDer::pem_file_iter(&chain)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(&key)
        .with_context(|| format!("cannot read {}", key.display()))?;
    let config = tls_server()?
        .with_no_client_auth()
        .with_single_cert(certificates, key)
        .context("cannot use the certificate and its key")?;

    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    let bound = listener.local_addr()?;
    let url = if bound.ip().is_unspecified() {
        format!("https://{host}:{}", bound.port())
    } else {
        format!("https://{bound}")
    };
    tracing::info!(url, "serving TLS");
    // The operator's file may hold the key too, and only certificates are ever handed out.
    let pem = fs::read_to_string(trusted)?;
    let blocks = pem
        .split_inclusive("-----END CERTIFICATE-----")
        .filter_map(|block| {
            block
                .rfind("-----BEGIN CERTIFICATE-----")
                .map(|at| &block[at..])
        });
    api.listening.address.get_or_init(|| Address {
        url,
        certificate: blocks.flat_map(|block| [block, "\n"]).collect(),
    });
    Ok((listener, Arc::new(config).into()))
}

/// Issues a certificate for `host` from an authority of Berth's own, which is made once. Clients trust the
/// authority, so they go on working when the address changes. Returns the certificate, its key and that.
fn generate(folder: &Path, host: &str) -> Result<(PathBuf, PathBuf, PathBuf)> {
    let authority = Authority::open(folder, "Berth's certificate authority")?;
    let (issued, secret) = authority.issue(&[host, "localhost", "127.0.0.1", "::1"])?;
    let [certificate, key, trusted] =
        ["server.crt", "server.key", "ca.crt"].map(|file| folder.join(file));
    replace_file(&key, secret.serialize_pem().as_bytes(), 0o600)?;
    replace_file(&certificate, issued.pem().as_bytes(), 0o644)?;
    Ok((certificate, key, trusted))
}
