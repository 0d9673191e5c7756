//! The audit log of sudo threads. Nothing trims it.

use berth_host::{blocking, files::storage_failed};
use berth_specs::{Audited, Event, Key, Kind, Refusal, Severity, json::to_json};

use super::{Store, rows};

impl Store {
    /// Returns once the entry is on disk. What cannot be recorded must not happen.
    pub async fn audit(&self, entry: Audited) -> Result<(), Refusal> {
        let row = [to_json(&entry)];
        self.database
            .commit(move |db| {
                db.execute("INSERT INTO audit (body) VALUES (?1)", row)
                    .map(drop)
            })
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
        let severity = if action == "Refused" {
            Severity::Warning
        } else {
            Severity::Normal
        };
        let reason = if action == "Refused" {
            "SudoRefused"
        } else {
            &action
        };
        self.record(Event::new(
            severity,
            &Key::new(Kind::Conversation, &conversation),
            reason,
            message.trim(),
        ));
        Ok(())
    }

    /// Records that what `entry` describes was refused, and hands the refusal back.
    pub async fn audit_refusal(&self, entry: Audited, refusal: Refusal) -> Refusal {
        let detail = format!("{} {}", entry.action, refusal.message)
            .trim()
            .to_owned();
        self.audit(Audited {
            action: "Refused".into(),
            detail,
            ..entry
        })
        .await
        .ok();
        refusal
    }

    /// Adds those of a backup's entries that the log lacks.
    pub async fn merge_audit(&self, entries: Vec<Audited>) -> Result<(), Refusal> {
        let known: std::collections::HashSet<String> = self
            .audited(0, u32::MAX)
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
    pub async fn audited(&self, skip: u32, limit: u32) -> Result<Vec<Audited>, Refusal> {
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
