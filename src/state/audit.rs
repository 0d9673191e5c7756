//! The audit log of sudo threads. Nothing trims it.

use std::sync::Arc;

use berth_host::{blocking, files::storage_failed};
use berth_specs::{Audited, Event, Key, Kind, Refusal, Severity, json::to_json};

use super::{database::Database, history::History, tables::rows};

pub struct AuditLog {
    database: Database,
    history: Arc<History>,
}

impl AuditLog {
    pub(super) fn new(database: &Database, history: Arc<History>) -> Self {
        Self {
            database: database.clone(),
            history,
        }
    }

    /// Returns once the entry is on disk. What cannot be recorded must not happen.
    pub async fn add(&self, entry: Audited) -> Result<(), Refusal> {
        let row = [to_json(&entry)];
        self.database
            .execute("INSERT INTO audit (body) VALUES (?1)", row)
            .await
            .map_err(storage_failed)?;
        let Audited {
            action,
            conversation,
            by,
            detail,
            sender,
            ..
        } = entry;
        let message = format!(
            "{} through {by}. {detail}",
            sender.as_deref().unwrap_or("no sender")
        );
        let (severity, reason) = match action.as_str() {
            "Refused" => (Severity::Warning, "SudoRefused"),
            action => (Severity::Normal, action),
        };
        self.history.record(Event::new(
            severity,
            &Key::new(Kind::Conversation, &conversation),
            reason,
            message.trim(),
        ));
        Ok(())
    }

    /// Records that what `entry` describes was refused, and hands the refusal back.
    pub async fn add_refusal(&self, entry: Audited, refusal: Refusal) -> Refusal {
        let detail = format!("{} {}", entry.action, refusal.message)
            .trim()
            .to_owned();
        self.add(Audited {
            action: "Refused".into(),
            detail,
            ..entry
        })
        .await
        .ok();
        refusal
    }

    /// Adds those of a backup's entries that the log lacks.
    pub async fn merge(&self, entries: Vec<Audited>) -> Result<(), Refusal> {
        let known: std::collections::HashSet<String> = self
            .entries(0, u32::MAX)
            .await?
            .iter()
            .map(to_json)
            .collect();
        let mut new = entries
            .into_iter()
            .map(|entry| to_json(&entry))
            .filter(move |json| !known.contains(json));
        let saved = self.database.commit(move |db| {
            new.try_for_each(|json| {
                db.execute("INSERT INTO audit (body) VALUES (?1)", [json])
                    .map(drop)
            })
        });
        saved.await.map_err(storage_failed)
    }

    /// Up to `limit` entries, oldest first, passing over the first `skip`.
    pub async fn entries(&self, skip: u32, limit: u32) -> Result<Vec<Audited>, Refusal> {
        let database = self.database.clone();
        let query = format!("SELECT body FROM audit WHERE id > {skip} ORDER BY id LIMIT {limit}");
        let read = blocking(move || {
            database.read(|db| {
                rows(db, &query)?
                    .iter()
                    .map(|[body]| Ok(serde_json::from_str(body)?))
                    .collect()
            })
        });
        read.await.map_err(storage_failed)
    }
}
