//! The two ways in: the Unix socket for the daemon account, and TLS for holders of a token.

use std::sync::Arc;

use anyhow::Result;

use super::local::{LocalListener, serve_local};
use super::{
    Api,
    caller::Caller,
    connection::serve_tcp,
    routes,
    tls::{self, Listen},
};

/// Binds the sockets, and returns what serves them.
pub async fn bind(api: Api, listen: Option<Listen>) -> Result<impl Future<Output = ()>> {
    let api = Arc::new(api);
    let router = api
        .listening
        .router
        .get_or_init(routes::router)
        .clone()
        .with_state(api.clone());
    let remote = match listen {
        Some(listen) => Some(tls::bind(&api, listen).await?),
        None => None,
    };
    let local = LocalListener::bind(api.layout.socket())?;
    Ok(async move {
        if let Some((listener, tls)) = remote {
            let identify = move |token: &str| {
                api.store
                    .tokens
                    .authenticate(token)
                    .map(|(info, token)| Caller {
                        principal: info.principal,
                        expires_at: info.expires_at,
                        token: Some(token),
                    })
            };
            tokio::spawn(serve_tcp(
                listener,
                Some(tls),
                router.clone(),
                Arc::new(identify),
            ));
        }
        serve_local(local, router).await;
    })
}
