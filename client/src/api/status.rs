//! How the API reports a failure.

use berth_specs::{Reason, Refusal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The reasons of the events that say why an answer was broken off.
pub const BACKUP_FAILED: &str = "BackupFailed";
pub const DOWNLOAD_FAILED: &str = "DownloadFailed";

/// An error, as Kubernetes spells one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
pub struct Status {
    pub api_version: Box<str>,
    pub kind: Box<str>,
    pub status: Box<str>,
    /// One of Kubernetes' reasons, or the reason of a refusal.
    pub reason: String,
    pub message: String,
    pub code: u16,
    #[serde(default)]
    pub details: Box<Details>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<Cause>,
}

/// One faulty field.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    /// The record, as `conversation/NAME`.
    pub object: String,
    pub field: String,
    pub message: String,
}

impl Status {
    pub fn new(code: u16, reason: &str, message: impl ToString) -> Self {
        let (api_version, kind, status) = ("v1".into(), "Status".into(), "Failure".into());
        Self {
            api_version,
            kind,
            status,
            reason: reason.into(),
            message: message.to_string(),
            code,
            details: Box::default(),
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.reason {
            Reason::Forbidden => 403,
            Reason::NotFound => 404,
            Reason::NoCapacity => 429,
            Reason::EngineUnavailable | Reason::Restarted => 503,
            Reason::StorageFailed => 507,
            _ => 409,
        };
        let status = Self::new(code, refusal.reason.as_str(), &refusal);
        Self {
            details: Details {
                remedy: refusal.remedy,
                ..Details::default()
            }
            .into(),
            ..status
        }
    }
}
