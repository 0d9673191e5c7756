//! One container's TLS connections to real servers, which are kept between requests.

use std::{error::Error, sync::Arc, time::Duration};

use axum::body::Body;
use berth_specs::Network;
use hyper::{Request, Response, Uri, body::Incoming, header};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{legacy::Client, proxy::matcher::Matcher},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use tokio::net::TcpStream;
use tokio_rustls::rustls::ClientConfig;
use tower::util::BoxCloneSyncService;

use super::{
    dial::{Failure, Route},
    guard::Target,
};
use crate::shares::Holder;

const KEPT_FOR: Duration = Duration::from_secs(30);
const KEPT_FOR_EACH_HOST: usize = 32;

type Dialer = BoxCloneSyncService<Uri, TokioIo<TcpStream>, Failure>;

#[derive(Clone)]
pub struct Upstream(Arc<Clients>);

struct Clients {
    usual: Client<HttpsConnector<Dialer>, Body>,
    /// It never speaks HTTP/2, which has no upgrades.
    for_upgrades: Client<HttpsConnector<Dialer>, Body>,
}

impl Upstream {
    /// Each new connection passes the guard under `network`.
    pub fn new(
        config: &ClientConfig,
        network: &Network,
        host_proxy: &Arc<Matcher>,
        holder: &Holder,
    ) -> Self {
        let settings = Arc::new((network.clone(), host_proxy.clone(), holder.clone()));
        let dialer = Dialer::new(tower::service_fn(move |uri: Uri| {
            let settings = settings.clone();
            async move {
                let (network, host_proxy, holder) = &*settings;
                let target = uri
                    .authority()
                    .and_then(|it| Target::parse(it.as_str(), Some(443)));
                let target = target.ok_or_else(|| Failure::refused("it is no host"))?;
                let route = Route::find(&target, "https", network, host_proxy, holder).await?;
                Ok(TokioIo::new(route.open().await?.socket))
            }
        }));
        let connector = || {
            HttpsConnectorBuilder::new()
                .with_tls_config(config.clone())
                .https_only()
                .enable_http1()
        };
        let mut client = Client::builder(TokioExecutor::new());
        client
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(KEPT_FOR)
            .pool_max_idle_per_host(KEPT_FOR_EACH_HOST);
        client.http1_preserve_header_case(true);
        Self(Arc::new(Clients {
            usual: client.build(connector().enable_http2().wrap_connector(dialer.clone())),
            for_upgrades: client.build(connector().wrap_connector(dialer)),
        }))
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let is_upgrade = request.headers().contains_key(header::UPGRADE);
        let client = if is_upgrade {
            &self.0.for_upgrades
        } else {
            &self.0.usual
        };
        client.request(request).await.map_err(|error| {
            match error.source().and_then(|it| it.downcast_ref()) {
                Some(Failure::Refused { reason, remedy }) => Failure::Refused {
                    reason: reason.clone(),
                    remedy: remedy.clone(),
                },
                _ => Failure::unreachable(error),
            }
        })
    }
}
