//! Every failure, as the `Status` that the API answers with.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use berth_client::api::{Cause, Status};
use berth_specs::{Fault, Reason, Refusal, Run, RunPhase, RunStatus};

use super::patch::PatchError;
use crate::{
    state::{Resource, WriteError},
    work::runs::RunError,
};

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ApiError(pub Status);

impl ApiError {
    pub fn new(code: u16, reason: &str, message: impl ToString) -> Self {
        Self(Status::new(code, reason, message))
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(400, "BadRequest", message)
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(403, "Forbidden", message)
    }

    pub fn too_large(what: &str, limit: usize) -> Self {
        Self::new(
            413,
            "RequestEntityTooLarge",
            format!("{what} is larger than {} MiB", limit >> 20),
        )
    }

    pub fn no_dry_run() -> Self {
        Self::bad_request("this call has no dry run in that form; nothing was changed")
    }

    pub fn revoked() -> Self {
        Self::new(401, "Unauthorized", "the token was revoked, or has expired")
    }

    pub fn not_found(resource: Resource, name: &str) -> Self {
        let message = format!("{}/{name} not found", resource.singular());
        let mut status = Status::new(404, "NotFound", message);
        status.details.kind = Some(resource.plural());
        status.details.name = Some(name.into());
        Self(status)
    }

    pub fn conflict(message: impl ToString) -> Self {
        Self::new(409, "Conflict", message)
    }

    /// A faulty field in `object`, which may be empty if the request is about no record.
    pub fn invalid(object: &str, fault: Fault) -> Self {
        let mut status = Self::new(
            422,
            "Invalid",
            if object.is_empty() {
                fault.to_string()
            } else {
                format!("{object}: {fault}")
            },
        );
        status.add_cause(object, fault);
        status
    }

    fn add_cause(&mut self, object: &str, fault: Fault) {
        let (kind, name) = object.split_once('/').unzip();
        let details = &mut self.0.details;
        details.kind = details.kind.take().or(kind.map(Into::into));
        details.name = details.name.take().or(name.map(Into::into));
        details.causes.push(Cause {
            object: object.into(),
            field: fault.path.join("."),
            message: fault.message,
        });
    }

    /// Why a run never gave an exit status of its own, if it did not.
    pub fn of_failed(run: &Run) -> Option<Self> {
        let RunStatus {
            phase,
            reason,
            message,
            remedy,
            ..
        } = run.status.clone();
        let reason = reason.filter(|_| matches!(phase, RunPhase::Refused | RunPhase::Lost))?;
        let refusal = Refusal {
            reason: reason.parse().unwrap_or(Reason::Stopped),
            message: message.unwrap_or_default(),
            remedy,
        };
        let message = format!(
            "{}: {}",
            run.spec.conversation,
            run.status.explanation().unwrap_or_default()
        );
        Some(Self(Status {
            reason,
            message,
            ..refusal.into()
        }))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // A caller without a token does not get to keep one of the connections.
        let closing = (self.0.code == 401).then_some([(header::CONNECTION, "close")]);
        (
            StatusCode::from_u16(self.0.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            closing,
            Json(self.0),
        )
            .into_response()
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.into())
    }
}

impl From<WriteError> for ApiError {
    fn from(error: WriteError) -> Self {
        let message = error.to_string();
        match error {
            WriteError::Invalid(clashes) => {
                let mut status = Self::new(422, "Invalid", message);
                for clash in clashes {
                    status.add_cause(&clash.key.to_string(), clash.fault);
                }
                status
            }
            WriteError::Managed { .. } | WriteError::Stale(_) => Self::conflict(message),
            WriteError::NotFound(key) => Self::not_found(Resource::Records(key.kind), &key.name),
            WriteError::Exists(_) => Self::new(409, "AlreadyExists", message),
            WriteError::Refused(refusal) => refusal.into(),
        }
    }
}

impl From<PatchError> for ApiError {
    fn from(error: PatchError) -> Self {
        match error {
            PatchError::Malformed(_) | PatchError::Copy => Self::bad_request(error),
            PatchError::TooManySteps
            | PatchError::TooDeep
            | PatchError::TooManyValues
            | PatchError::StepFailed { .. } => Self::new(422, "Invalid", error),
        }
    }
}

impl From<RunError> for ApiError {
    fn from(error: RunError) -> Self {
        match error {
            RunError::Refused(refusal) => refusal.into(),
            RunError::Failed(run) => {
                Self::of_failed(&run).unwrap_or_else(|| Self::conflict("the run failed"))
            }
            RunError::Tool {
                why,
                code: Some(berth_supervisor::tools::NOT_FOUND),
            } => Self::new(404, "NotFound", why),
            RunError::Tool {
                why,
                code: Some(berth_supervisor::tools::EXISTS),
            } => Self::new(409, "AlreadyExists", why),
            RunError::Tool { why, .. } => Self::conflict(why),
            RunError::Expired(expired) => Self::new(410, "Expired", expired),
            RunError::KeyReused(_) | RunError::Claimed(_) | RunError::Ended(_) => {
                Self::conflict(error)
            }
        }
    }
}
