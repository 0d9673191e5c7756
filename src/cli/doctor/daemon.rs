//! What `berth doctor` asks a running daemon.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_client::api::Items;
use berth_engines::finding::{Finding, fail, ok, warn};
use berth_host::layout::Layout;
use berth_specs::{Condition, Span};
use berth_specs::{RuntimeStatus, Timestamp};
use serde_json::Value;
use tokio::{net::UnixStream, time::timeout};

use super::ANSWER_TIMEOUT;
use crate::{cli::client::local_client, data::HOMES_MOVED};

pub async fn check(layout: &Layout) -> Vec<Finding> {
    if UnixStream::connect(layout.socket()).await.is_err() {
        return vec![warn("daemon", "not running", "Run: berth serve")];
    }
    let listening = format!("listening on {}", layout.socket().display());
    let Ok(blocked) = timeout(ANSWER_TIMEOUT, blocked_conversations()).await else {
        let message = format!("{listening}, but silent for {}", Span(ANSWER_TIMEOUT));
        let fix = "Restart it. Runs that are going outlast that";
        return vec![fail("daemon", message, fix)];
    };
    let mut findings = vec![ok("daemon", listening)];
    findings.extend(blocked.unwrap_or_default());
    findings.extend(timeout(ANSWER_TIMEOUT, backups()).await.ok().flatten());
    findings
}

/// `None` unless there has been a backup to a repository, or one is scheduled.
async fn backups() -> Option<Finding> {
    let mut runtime: Value = local_client().ok()?.get("runtimes/default").await.ok()?;
    let status: RuntimeStatus = serde_json::from_value(runtime["status"].take()).ok()?;
    let age = status
        .last_backup
        .map(|time| Span(Duration::from_secs(Timestamp::now().since(time).as_secs())));
    let last = age.map_or("there is no whole backup yet".into(), |age| {
        format!("the last whole backup is {age} old")
    });
    match status
        .conditions
        .into_iter()
        .find(|it| it.r#type == RuntimeStatus::BACKED_UP)
    {
        Some(Condition {
            message,
            remedy: Some(remedy),
            ..
        }) => Some(warn("backups", format!("{last}; {message}"), remedy)),
        None if age.is_none() => None,
        _ => Some(ok("backups", last)),
    }
}

/// What keeps conversations from work: one example of each reason.
async fn blocked_conversations() -> Result<Vec<Finding>> {
    let blocked: Items<Value> = local_client()?
        .get("conversations?fieldSelector=status.phase%3DBlocked")
        .await?;
    let mut by_reason = BTreeMap::new();
    for conversation in blocked.items {
        let ready: Condition =
            serde_json::from_value(conversation["status"]["conditions"][0].clone())?;
        let name = conversation["metadata"]["name"]
            .as_str()
            .unwrap_or_default();
        let message = format!("{name} is blocked: {}", ready.message);
        let finding = warn("conversations", message, ready.remedy.unwrap_or_default());
        by_reason.entry(ready.reason).or_insert(finding);
    }
    Ok(by_reason.into_values().collect())
}

/// How far the daemon has come with the HOMEs that version 0.1 kept in volumes.
pub async fn of_unmoved_homes() -> Finding {
    let Ok(Ok(progress)) = timeout(ANSWER_TIMEOUT, progress_of_move()).await else {
        let message =
            "HOMEs are still in the engine's volumes, so do not reset or change the engine";
        let fix = "Start the daemon of this version, which moves them to folders";
        return warn("homes", message, fix);
    };
    let fix = progress.remedy.as_deref();
    warn(
        "homes",
        &progress.message,
        fix.unwrap_or("Nothing: it goes on by itself"),
    )
}

async fn progress_of_move() -> Result<Condition> {
    let runtime: Value = local_client()?.get("runtimes/default").await?;
    let conditions: Vec<Condition> =
        serde_json::from_value(runtime["status"]["conditions"].clone())?;
    let progress = conditions.into_iter().find(|it| it.r#type == HOMES_MOVED);
    progress.context("the daemon is not moving any HOME")
}
