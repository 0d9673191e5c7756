//! Tokens, and where to use them.

use axum::{Json, http::StatusCode};
use berth_client::api::{Address, Revoked, Token, TokenRequest};
use berth_client::api::{Items, NewToken, TokenInfo};

use super::extract::Named;
use super::{Result, State, error::ApiError, extract::Payload};

pub async fn create(
    api: State,
    Payload(wanted): Payload<NewToken>,
) -> Result<(StatusCode, Json<Token>)> {
    Ok((
        StatusCode::CREATED,
        Json(api.store.tokens.create(wanted).await?),
    ))
}

pub async fn list(api: State) -> Json<Items<TokenInfo>> {
    Json(Items {
        items: api.store.tokens.list(),
    })
}

pub async fn revoke(api: State, Payload(request): Payload<TokenRequest>) -> Result<Json<Revoked>> {
    let mut revoked = 0;
    if request.principal == berth_specs::Principal::Operator {
        revoked += api.listening.page.sign_out_all();
    }
    revoked += api.store.tokens.revoke(request.principal).await?;
    Ok(Json(Revoked { revoked }))
}

pub async fn revoke_named(api: State, Named(name): Named) -> Result<Json<Revoked>> {
    if !api.store.tokens.revoke_named(&name).await? {
        return Err(ApiError::new(
            404,
            "NotFound",
            format!("there is no token called {name}"),
        ));
    }
    Ok(Json(Revoked { revoked: 1 }))
}

pub async fn address(api: State) -> Result<Json<Address>> {
    let silent = || {
        ApiError::conflict(
            "the daemon serves only its Unix socket. Start it with: berth serve --listen 127.0.0.1:7443",
        )
    };
    api.listening
        .address
        .get()
        .cloned()
        .map(Json)
        .ok_or_else(silent)
}
