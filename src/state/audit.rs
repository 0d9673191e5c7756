//! The audit log of sudo threads. Nothing trims it.

use std::sync::Arc;
use std::{collections::HashMap, time::Duration};

use berth_host::{blocking, files::storage_failed};
use berth_specs::{Audited, Event, Key, Kind, Refusal, Severity, json::to_json};
use berth_specs::{Principal, Timestamp};

use super::{database::Database, history::History, tables::rows};

/// How many entries one caller's refusals get in a day, in one conversation and in all. Further ones are counted.
const REFUSALS_EACH: usize = 10;
const REFUSALS_IN_ALL: usize = 100;
const DAY: Duration = Duration::from_secs(24 * 3600);
const FURTHER: &str = "further refusals of this caller, here or in other conversations";

/// An entry's text, whenever and however often it happened.
fn gist(entry: &Audited) -> Audited {
    Audited {
        time: Timestamp::EPOCH,
        count: None,
        ..entry.clone()
    }
}

pub struct AuditLog {
    database: Database,
    history: Arc<History>,
    refusals: tokio::sync::Mutex<HashMap<Principal, Refusals>>,
}

/// One caller's refusals of the last day, each with its row.
struct Refusals {
    since: Timestamp,
    rows: Vec<(i64, Audited)>,
}

impl AuditLog {
    pub(super) fn new(database: &Database, history: Arc<History>) -> Self {
        Self {
            database: database.clone(),
            history,
            refusals: Default::default(),
        }
    }

    /// Returns once the entry is on disk. What cannot be recorded must not happen.
    pub async fn add(&self, entry: Audited) -> Result<(), Refusal> {
        self.insert(entry).await.map(drop)
    }

    /// Returns the entry's row.
    async fn insert(&self, entry: Audited) -> Result<i64, Refusal> {
        let body = [to_json(&entry)];
        let inserted = self.database.commit(|db| {
            db.query_row(
                "INSERT INTO audit (body) VALUES (?1) RETURNING id",
                body,
                |row| row.get(0),
            )
        });
        let row = inserted.await.map_err(storage_failed)?;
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
        Ok(row)
    }

    /// Records that what `entry` describes was refused, and hands the refusal back.
    pub async fn add_refusal(&self, entry: Audited, refusal: Refusal) -> Refusal {
        let detail = format!("{} {}", entry.action, refusal.message)
            .trim()
            .to_owned();
        self.count_refusal(Audited {
            action: "Refused".into(),
            detail,
            ..entry
        })
        .await
        .ok();
        refusal
    }

    /// A caller that repeats itself must not make the log grow without end.
    async fn count_refusal(&self, mut entry: Audited) -> Result<(), Refusal> {
        let mut all = self.refusals.lock().await;
        all.retain(|_, it| entry.time.since(it.since) < DAY);
        let rows = &mut all
            .entry(entry.by.clone())
            .or_insert_with(|| Refusals {
                since: entry.time,
                rows: Vec::new(),
            })
            .rows;
        let mut place = rows.iter().position(|(_, it)| gist(it) == gist(&entry));
        let in_conversation = rows
            .iter()
            .filter(|(_, it)| it.conversation == entry.conversation)
            .count();
        if place.is_none() && (in_conversation >= REFUSALS_EACH || rows.len() >= REFUSALS_IN_ALL) {
            place = rows.iter().position(|(_, it)| it.detail == FURTHER);
            entry = Audited {
                detail: FURTHER.into(),
                thread: None,
                sender: None,
                ..entry
            };
        }
        let Some(place) = place else {
            rows.push((self.insert(entry.clone()).await?, entry));
            return Ok(());
        };
        let (row, counted) = &mut rows[place];
        counted.count = Some(counted.count.unwrap_or(1) + 1);
        let update = "UPDATE audit SET body = ?2 WHERE id = ?1";
        self.database
            .execute(update, (*row, to_json(counted)))
            .await
            .map_err(storage_failed)
    }

    /// Adds those of a backup's entries that the log lacks.
    pub async fn merge(&self, entries: Vec<Audited>) -> Result<(), Refusal> {
        let uncounted = |entry: &Audited| {
            to_json(&Audited {
                count: None,
                ..entry.clone()
            })
        };
        let known: std::collections::HashSet<String> = self
            .entries(0, u32::MAX)
            .await?
            .iter()
            .map(uncounted)
            .collect();
        let mut new = entries
            .into_iter()
            .filter(move |entry| !known.contains(&uncounted(entry)))
            .map(|entry| to_json(&entry));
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
