//! The connection from the daemon to a Pod.
//!
//! Both ends derive one certificate from the Pod's key, present it, and trust no other. So each proves to
//! the other that it has the key, and there is no authority to run and nothing to renew.

use std::{
    io,
    net::{IpAddr, TcpListener as StdListener},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::net::sockopt;
use sha2::{Digest, Sha256};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, ConfigBuilder, RootCertStore, ServerConfig,
        client::WantsClientCert,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName},
        server::WebPkiClientVerifier,
    },
};

/// The one port that a Pod's NetworkPolicy opens, and only to the daemon.
pub const PORT: u16 = 3130;
/// A port that it leaves closed. Whoever gets through here knows that the policy is not enforced.
const CANARY_PORT: u16 = 3131;

const NAME: &str = "berth";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the other end may be silent before the connection counts as lost, as with a lost node.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// What makes 32 bytes an Ed25519 key in PKCS #8 (RFC 8410).
const ED25519: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub type Call = tokio_rustls::TlsStream<TcpStream>;

/// The key of one Pod. It says nothing of the secret, or of another Pod's key.
pub fn key(secret: &str, pod: &str) -> String {
    Sha256::digest(format!("{}:{pod}:{secret}", pod.len()))
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

type Credentials = (
    Arc<RootCertStore>,
    Vec<CertificateDer<'static>>,
    PrivateKeyDer<'static>,
);

fn credentials(key: &str) -> io::Result<Credentials> {
    let private = PrivateKeyDer::Pkcs8([ED25519, &Sha256::digest(key)].concat().into());
    let certificate = rcgen::KeyPair::try_from(&private)
        .and_then(|pair| rcgen::CertificateParams::new([NAME.into()])?.self_signed(&pair));
    let (certificate, mut roots) = (
        certificate.map_err(io::Error::other)?.der().clone(),
        RootCertStore::empty(),
    );
    roots.add(certificate.clone()).map_err(io::Error::other)?;
    Ok((roots.into(), vec![certificate], private))
}

#[expect(
    deprecated,
    reason = "the other provider is a large C library, which every container would load"
)]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn trusting(roots: Arc<RootCertStore>) -> io::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(config
        .map_err(io::Error::other)?
        .with_root_certificates(roots))
}

fn tune(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, SILENCE_TIMEOUT / 3)?;
    sockopt::set_tcp_keepintvl(&socket, SILENCE_TIMEOUT / 3)?;
    sockopt::set_tcp_user_timeout(&socket, SILENCE_TIMEOUT.as_millis() as u32)?;
    Ok(socket)
}

/// Lets the other end stop reading for as long as it still answers. A supervisor's link is always read.
pub fn without_send_timeout(call: Call) -> Call {
    sockopt::set_tcp_user_timeout(call.get_ref().0, 0).ok();
    call
}

pub struct Listener {
    listener: TcpListener,
    acceptor: TlsAcceptor,
}

impl Listener {
    /// Takes both ports before any run could.
    pub fn bind(address: IpAddr, key: &str) -> io::Result<Self> {
        let bind = |port| {
            let listener = StdListener::bind((address, port))?;
            listener
                .set_nonblocking(true)
                .and_then(|()| TcpListener::from_std(listener))
        };
        let canary = bind(CANARY_PORT)?;
        tokio::spawn(async move { while canary.accept().await.is_ok() {} });
        let (roots, chain, private) = credentials(key)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider())
            .build()
            .map_err(io::Error::other)?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, private);
        Ok(Self {
            listener: bind(PORT)?,
            acceptor: Arc::new(config.map_err(io::Error::other)?).into(),
        })
    }

    /// Waits for a caller who has the key. One from inside the Pod is a run, and gets no handshake to stall.
    pub async fn answer(&self) -> Call {
        loop {
            let Ok((socket, peer)) = self.listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let is_outside = !peer.ip().is_loopback()
                && socket.local_addr().is_ok_and(|own| own.ip() != peer.ip());
            if is_outside && let Ok(call) = self.shake_hands(socket).await {
                return call;
            }
        }
    }

    async fn shake_hands(&self, socket: TcpStream) -> io::Result<Call> {
        timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(tune(socket)?))
            .await?
            .map(Into::into)
    }
}

/// Calls a Pod until it answers, as it does once its container has started. `None` if the canary does too.
pub async fn call(address: IpAddr, key: &str) -> Option<Call> {
    let began = Instant::now();
    loop {
        match timeout(HANDSHAKE_TIMEOUT, call_once(address, key)).await {
            Ok(Ok(call)) => return call,
            _ => {
                sleep(
                    (began.elapsed() / 50).clamp(Duration::from_millis(5), Duration::from_secs(1)),
                )
                .await
            }
        }
    }
}

async fn call_once(address: IpAddr, key: &str) -> io::Result<Option<Call>> {
    let began = Instant::now();
    let socket = tune(TcpStream::connect((address, PORT)).await?)?;
    let canary_timeout =
        (3 * began.elapsed()).clamp(Duration::from_millis(5), Duration::from_secs(1));
    if matches!(
        timeout(canary_timeout, TcpStream::connect((address, CANARY_PORT))).await,
        Ok(Ok(_))
    ) {
        return Ok(None);
    }
    shake_hands(socket, key).await.map(Some)
}

async fn shake_hands(socket: TcpStream, key: &str) -> io::Result<Call> {
    let (roots, chain, private) = credentials(key)?;
    let config = trusting(roots)?.with_client_auth_cert(chain, private);
    let connector = TlsConnector::from(Arc::new(config.map_err(io::Error::other)?));
    connector
        .connect(
            ServerName::try_from(NAME).map_err(io::Error::other)?,
            socket,
        )
        .await
        .map(Into::into)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn each_end_insists_on_the_pods_own_key() {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(async {
                let (address, own) = (Ipv4Addr::new(127, 31, 30, 1), key("secret", "pod"));
                let listener = Listener::bind(address.into(), &own).unwrap();
                let connect = async || {
                    let (dialled, accepted) = tokio::join!(
                        TcpStream::connect((address, PORT)),
                        listener.listener.accept()
                    );
                    (dialled.unwrap(), accepted.unwrap().0)
                };
                for (key, is_right) in [
                    (own.clone(), true),
                    (key("secret", "other"), false),
                    (key("other", "pod"), false),
                ] {
                    let (dialled, accepted) = connect().await;
                    let (called, answered) =
                        tokio::join!(shake_hands(dialled, &key), listener.shake_hands(accepted));
                    assert_eq!((called.is_ok(), answered.is_ok()), (is_right, is_right));
                }

                // The certificate is no secret, so knowing it must not be enough.
                let config = trusting(credentials(&own).unwrap().0).unwrap();
                let (keyless, (dialled, accepted)) = (
                    TlsConnector::from(Arc::new(config.with_no_client_auth())),
                    connect().await,
                );
                let called = keyless.connect(NAME.try_into().unwrap(), dialled);
                assert!(
                    tokio::join!(called, listener.shake_hands(accepted))
                        .1
                        .is_err()
                );
                assert!(
                    call(address.into(), &own).await.is_none(),
                    "nothing closes the canary's port here"
                );
            });
    }
}
