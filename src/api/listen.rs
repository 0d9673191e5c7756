//! The two ways in: the Unix socket for the daemon account, and TLS for holders of a token.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{Router, http::header};
use berth_specs::Principal;
use hyper::{Request, body::Incoming, server::conn::http1, service::Service};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use super::{Api, caller::Caller, linger::Lingering, routes};
use crate::{
    layout::{private_folder, replace_file, unless_missing},
    wire::Address,
};

/// How many TLS connections may be open. The Unix socket is not counted, so the operator always gets in.
const MAX_CONNECTIONS: usize = 4096;
/// How long a TLS client gets for its handshake, and for each request's headers.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Listen {
    pub address: SocketAddr,
    /// The operator's own certificate chain and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// Binds the sockets, and returns what serves them.
pub async fn bind(api: Api, listen: Option<Listen>) -> Result<impl Future<Output = ()>> {
    let api = Arc::new(api);
    let router = api.listening.router.get_or_init(|| routes::router(api.clone())).clone();
    let remote = match listen {
        Some(listen) => Some(bind_tls(&api, listen).await?),
        None => None,
    };
    let path = api.layout.socket();
    unless_missing(fs::remove_file(&path))?;
    let local = UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    Ok(async move {
        if let Some((listener, tls)) = remote {
            let identify = move |token: &str| {
                api.store
                    .authenticate(token)
                    .map(|(principal, token)| Caller { principal, token: Some(token) })
            };
            tokio::spawn(serve_tcp(listener, Some(tls), router.clone(), Arc::new(identify)));
        }
        serve_local(local, router).await;
    })
}

async fn serve_local(listener: UnixListener, router: Router) {
    let account = rustix::process::geteuid().as_raw();
    loop {
        match listener.accept().await {
            Ok((socket, _))
                if socket
                    .peer_cred()
                    .is_ok_and(|peer| [account, 0].contains(&peer.uid()) && !is_contained(peer.pid())) =>
            {
                rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20).ok();
                let operator =
                    |_: &Request<Incoming>| Some(Caller { principal: Principal::Operator, token: None });
                tokio::spawn(serve(socket, router.clone(), None, operator));
            }
            Ok(_) => {}
            Err(error) => pause_after(&error).await,
        }
    }
}

/// Whether a process is one of Berth's runs in a container. It shares the daemon's account under rootless
/// Podman, so a link to this socket in a mounted folder would otherwise make it the operator.
fn is_contained(pid: Option<i32>) -> bool {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
    pid.filter(|pid| *pid > 0).is_some_and(|pid| {
        namespace(&pid.to_string()) != namespace("self") && berth_image::supervisor::may_be_a_run(pid)
    })
}

/// Says whose a bearer token is.
pub type Identify = Arc<dyn Fn(&str) -> Option<Caller> + Send + Sync>;

pub async fn serve_tcp(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router, identify: Identify) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (socket, place) = match (listener.accept().await, room.clone().try_acquire_owned()) {
            (Ok((socket, _)), Ok(place)) => (socket, place),
            (Ok(_), Err(_)) => continue,
            (Err(error), _) => {
                pause_after(&error).await;
                continue;
            }
        };
        socket.set_nodelay(true).ok();
        // A client that has vanished must not keep its runs, and their slots, for ever.
        rustix::net::sockopt::set_socket_keepalive(&socket, true).ok();
        rustix::net::sockopt::set_tcp_keepidle(&socket, PATIENCE).ok();
        rustix::net::sockopt::set_tcp_keepintvl(&socket, PATIENCE / 3).ok();
        let (tls, identify, router) = (tls.clone(), identify.clone(), router.clone());
        let bearer = move |request: &Request<Incoming>| {
            let (scheme, token) =
                request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            identify(token.trim()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
        };
        tokio::spawn(async move {
            let _place = place;
            let Some(tls) = tls else { return serve(socket, router, Some(PATIENCE), bearer).await };
            if let Ok(Ok(socket)) = timeout(PATIENCE, tls.accept(socket)).await {
                serve(socket, router, Some(PATIENCE), bearer).await;
            }
        });
    }
}

/// Out of descriptors, most likely. Trying again at once would only spin.
async fn pause_after(error: &std::io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    sleep(Duration::from_secs(1)).await;
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    patience: Option<Duration>,
    identify: impl Fn(&Request<Incoming>) -> Option<Caller>,
) {
    let router = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        identify(&request).map(|caller| request.extensions_mut().insert(caller));
        router.call(request.map(Lingering::new))
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(patience);
    server.serve_connection(TokioIo::new(socket), service).with_upgrades().await.ok();
}

async fn bind_tls(api: &Api, Listen { address, identity }: Listen) -> Result<(TcpListener, TlsAcceptor)> {
    let host = match address.ip() {
        ip if ip.is_unspecified() => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        ip => ip.to_string(),
    };
    let (chain, key, trusted) = match identity {
        Some((chain, key)) => (chain.clone(), key, chain),
        None => generate(&api.layout.state.join("tls"), &host).context("cannot make a certificate")?,
    };
    let certificates = CertificateDer::pem_file_iter(&chain)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(&key).with_context(|| format!("cannot read {}", key.display()))?;
    #[expect(
        deprecated,
        reason = "the other provider is a large C library, which every container would load"
    )]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?;
    let config = config
        .with_no_client_auth()
        .with_single_cert(certificates, key)
        .context("cannot use the certificate and its key")?;

    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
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
        .filter_map(|block| block.rfind("-----BEGIN CERTIFICATE-----").map(|at| &block[at..]));
    api.listening
        .address
        .get_or_init(|| Address { url, certificate: blocks.flat_map(|block| [block, "\n"]).collect() });
    Ok((listener, Arc::new(config).into()))
}

/// Issues a certificate for `host` from an authority of Berth's own, which is made once. Clients trust the
/// authority, so they go on working when the address changes. Returns the certificate, its key and that.
fn generate(folder: &Path, host: &str) -> Result<(PathBuf, PathBuf, PathBuf)> {
    use rcgen::{
        BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
        KeyUsagePurpose,
    };
    let [authority, authority_key, certificate, key] =
        ["ca.crt", "ca.key", "server.crt", "server.key"].map(|file| folder.join(file));
    let mut issuer = CertificateParams::default();
    issuer.distinguished_name.push(DnType::CommonName, "Berth's certificate authority");
    (issuer.is_ca, issuer.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    if !authority.exists() {
        let secret = KeyPair::generate()?;
        private_folder(folder)?;
        replace_file(&authority_key, secret.serialize_pem().as_bytes(), 0o600)?;
        replace_file(&authority, issuer.self_signed(&secret)?.pem().as_bytes(), 0o644)?;
    }
    let issuer = Issuer::new(issuer, KeyPair::from_pem(&fs::read_to_string(authority_key)?)?);

    let mut server = CertificateParams::new([host, "localhost", "127.0.0.1", "::1"].map(String::from))?;
    server.distinguished_name.push(DnType::CommonName, "Berth");
    (server.extended_key_usages, server.use_authority_key_identifier_extension) =
        (vec![ExtendedKeyUsagePurpose::ServerAuth], true);
    let secret = KeyPair::generate()?;
    replace_file(&key, secret.serialize_pem().as_bytes(), 0o600)?;
    replace_file(&certificate, server.signed_by(&secret, &issuer)?.pem().as_bytes(), 0o644)?;
    Ok((certificate, key, authority))
}
