//! Reads paths, queries and bodies, and fails as a `Status`.

use std::time::Duration;
use std::{collections::BTreeMap, sync::Arc};

use axum::{
    body::{Bytes, HttpBody},
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::request::Parts,
};
use berth_specs::Principal;
use berth_specs::{Name, read_value};
use futures_util::future::OptionFuture;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{Result, caller::Caller, error::ApiError};

/// The largest record, and the largest body but for an apply and a file.
pub const MAX_BODY: usize = 1 << 20;
/// Of one connector's bodies that are larger than this, only so many are read at once.
const SMALL_BODY: u64 = 16 << 10;
const MAX_LARGE_BODIES: usize = 32;
/// How long a body may take to arrive.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The `{name}` in a path.
pub struct Named(pub Name);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Path(name) = Path::<String>::from_request_parts(parts, state)
            .await
            .map_err(|error| ApiError::bad_request(error.body_text()))?;
        name.parse()
            .map(Self)
            .map_err(|why| ApiError::new(404, "NotFound", why))
    }
}

pub struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|error| ApiError::bad_request(error.body_text()))
    }
}

/// A JSON body, whatever its content type says. None at all reads as `{}`.
pub struct Payload<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Payload<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read_body(request, MAX_BODY).await?).map(Self)
    }
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let value: Value =
        serde_json::from_slice(if json.is_empty() { b"{}" } else { json }).map_err(not_json)?;
    read_value(&value).map_err(|fault| ApiError::invalid("", fault))
}

pub fn not_json(error: serde_json::Error) -> ApiError {
    ApiError::bad_request(format!(
        "the body is not the JSON that was expected: {error}"
    ))
}

pub async fn read_body(request: Request, limit: usize) -> Result<Bytes> {
    static LARGE_BODIES: Mutex<BTreeMap<Principal, Arc<Semaphore>>> = Mutex::new(BTreeMap::new());
    let is_large = request
        .body()
        .size_hint()
        .upper()
        .is_none_or(|size| size > SMALL_BODY);
    let connector = request
        .extensions()
        .get::<Caller>()
        .filter(|caller| is_large && !caller.is_operator());
    let turns = connector.map(|caller| {
        let mut all = LARGE_BODIES.lock();
        all.entry(caller.principal.clone())
            .or_insert_with(|| Arc::new(Semaphore::new(MAX_LARGE_BODIES)))
            .clone()
    });
    let read = async {
        let _turn = OptionFuture::from(turns.map(Semaphore::acquire_owned)).await;
        Limited::new(request.into_body(), limit).collect().await
    };
    match tokio::time::timeout(BODY_TIMEOUT, read).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(ApiError::too_large("the body", limit))
        }
        Ok(Err(error)) => Err(ApiError::bad_request(error)),
        Err(_) => Err(ApiError::new(
            408,
            "Timeout",
            "the body did not arrive in time",
        )),
    }
}
