//! What one check found.

use berth_specs::Refusal;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

pub fn ok(check: &'static str, message: impl Into<String>) -> Finding {
    Finding {
        check,
        verdict: Verdict::Ok,
        message: message.into(),
        fix: None,
    }
}

pub fn warn(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    let fix = Some(fix.into().replace(". Run: berth doctor", "")).filter(|fix| !fix.is_empty());
    Finding {
        verdict: Verdict::Warn,
        fix,
        ..ok(check, message)
    }
}

pub fn fail(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding {
        verdict: Verdict::Fail,
        ..warn(check, message, fix)
    }
}

pub fn refused(
    check: &'static str,
    Refusal {
        message, remedy, ..
    }: Refusal,
) -> Finding {
    fail(check, message, remedy.unwrap_or_default())
}
