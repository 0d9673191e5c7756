//! The two ways to a daemon: its Unix socket, and its TLS port.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use hyper::{
    HeaderMap, Uri,
    header::{self, HeaderValue},
};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};
use tokio_util::either::Either;

use crate::error::{ClientError, Result};

pub type Connection = Either<UnixStream, Box<TlsStream<TcpStream>>>;

pub enum Transport {
    Unix(PathBuf),
    Tls(Tls),
}

impl Transport {
    pub async fn connect(&self) -> Result<Connection> {
        match self {
            Self::Unix(socket) => connect_unix(socket).await.map(Either::Left),
            Self::Tls(tls) => match tls.connect().await {
                Ok(stream) => Ok(Either::Right(Box::new(stream))),
                Err(source) => Err(ClientError::Unreachable {
                    address: format!("https://{}", tls.authority),
                    source,
                }),
            },
        }
    }

    /// What a request's `Host` header says.
    pub fn authority(&self) -> &str {
        match self {
            Self::Unix(_) => "berth",
            Self::Tls(tls) => &tls.authority,
        }
    }

    /// Says who calls. On the socket, the kernel does that.
    pub fn authorize(&self, headers: &mut HeaderMap) {
        if let Self::Tls(tls) = self {
            headers.insert(header::AUTHORIZATION, tls.authorization.clone());
        }
    }
}

async fn connect_unix(socket: &Path) -> Result<UnixStream> {
    UnixStream::connect(socket)
        .await
        .map_err(|source| match source.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                ClientError::NoDaemon(socket.to_owned())
            }
            _ => ClientError::Unreachable {
                address: socket.display().to_string(),
                source,
            },
        })
}

pub struct Tls {
    /// `HOST` or `HOST:PORT`, as the URL has it.
    authority: String,
    host: ServerName<'static>,
    port: u16,
    authorization: HeaderValue,
    connector: TlsConnector,
}

impl Tls {
    pub fn new(url: &str, token: &str, ca_file: Option<&Path>) -> Result<Self> {
        let Some((authority, host, port)) = parse_url(url) else {
            return Err(ClientError::Invalid(format!(
                "{url} is not of the form https://HOST[:PORT]"
            )));
        };
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| ClientError::Invalid("the token holds a control character".into()))?;
        authorization.set_sensitive(true);
        #[expect(deprecated, reason = "the other provider is a large C library")]
        let config = ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| ClientError::Invalid(format!("cannot set up TLS: {error}")))?;
        let config = config
            .with_root_certificates(trusted(ca_file)?)
            .with_no_client_auth();
        Ok(Self {
            authority,
            host,
            port,
            authorization,
            connector: Arc::new(config).into(),
        })
    }

    async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let socket = TcpStream::connect((&*self.host.to_str(), self.port)).await?;
        socket.set_nodelay(true)?;
        self.connector.connect(self.host.clone(), socket).await
    }
}

/// The authority, host and port of a URL that has nothing else.
fn parse_url(url: &str) -> Option<(String, ServerName<'static>, u16)> {
    let uri: Uri = url.parse().ok()?;
    if uri.scheme_str() != Some("https") || uri.path() != "/" || uri.query().is_some() {
        return None;
    }
    let authority = uri.authority()?.as_str();
    let host = uri.host()?;
    let port = match authority.strip_prefix(host)? {
        "" => 443,
        rest => rest.strip_prefix(':')?.parse().ok()?,
    };
    let host = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).ok()?;
    Some((authority.to_owned(), host, port))
}

/// The certificates in `ca_file`, or with none given the host's own.
fn trusted(ca_file: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let Some(file) = ca_file else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    let certificates: Vec<_> = CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .map_err(|error| {
            ClientError::Invalid(format!("cannot read {}: {error}", file.display()))
        })?;
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(ClientError::Invalid(format!(
            "{} holds no certificate",
            file.display()
        )));
    }
    Ok(roots)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_host_and_a_port_and_nothing_else() {
        let parsed =
            |url| parse_url(url).map(|(_, host, port)| format!("{} {port}", host.to_str()));
        assert_eq!(
            parsed("https://berth.example").unwrap(),
            "berth.example 443"
        );
        assert_eq!(parsed("https://127.0.0.1:7443/").unwrap(), "127.0.0.1 7443");
        assert_eq!(parsed("https://[::1]:7443").unwrap(), "::1 7443");
        for url in [
            "http://localhost",
            "localhost:7443",
            "https://localhost:70000",
            "https://me@localhost",
            "https://localhost/apis",
        ] {
            assert_eq!(parsed(url), None, "{url}");
        }
    }
}
