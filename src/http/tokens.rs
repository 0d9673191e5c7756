//! Tokens, and where to use them.

use axum::{Json, http::StatusCode};
use berth_client::api::{Address, Revoked, Token, TokenRequest};

use super::{Result, State, error::ApiError, extract::Payload};

pub async fn create(
    api: State,
    Payload(request): Payload<TokenRequest>,
) -> Result<(StatusCode, Json<Token>)> {
    Ok((
        StatusCode::CREATED,
        Json(Token {
            token: api.store.tokens.create(request.principal).await?,
        }),
    ))
}

pub async fn revoke(api: State, Payload(request): Payload<TokenRequest>) -> Result<Json<Revoked>> {
    if request.principal == berth_specs::Principal::Operator {
        api.listening.page.sign_out_all();
    }
    Ok(Json(Revoked {
        revoked: api.store.tokens.revoke(request.principal).await?,
    }))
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
