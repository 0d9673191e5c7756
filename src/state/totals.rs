//! What each conversation's runs have used, by the hour. It outlasts the runs' records.

use std::time::Duration;

use berth_client::api::Total;
use berth_host::{blocking, files::storage_failed};
use berth_specs::{Name, Refusal, RunUsage, Timestamp};
use parking_lot::Mutex;
use rusqlite::params;
use tokio::sync::Notify;

use super::database::Database;

const KEPT_HOURS: i64 = 90 * 24;
const FLUSH_DELAY: Duration = Duration::from_secs(2);

const ADD: &str = "INSERT INTO totals VALUES (?1, ?2, 1, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET runs = runs + 1,
    cpu_seconds = cpu_seconds + ?3, peak_memory = max(peak_memory, ?4), proxy_bytes = proxy_bytes + ?5";
const SUM: &str =
    "SELECT folder, sum(runs), sum(cpu_seconds), max(peak_memory), sum(proxy_bytes) FROM totals
    WHERE hour >= ?1 GROUP BY folder ORDER BY 3 DESC";

pub struct Totals {
    database: Database,
    unsaved: Mutex<Vec<(Name, RunUsage)>>,
    added: Notify,
    /// Whoever has flushed must find all that was added before in the database.
    saving: tokio::sync::Mutex<()>,
}

fn hour_of(since_epoch: Duration) -> i64 {
    (since_epoch.as_secs() / 3600) as i64
}

fn now() -> Duration {
    Timestamp::now().since(Timestamp::EPOCH)
}

impl Totals {
    pub(super) fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
            unsaved: Mutex::default(),
            added: Notify::new(),
            saving: Default::default(),
        }
    }

    /// `folder` is the name that a conversation keeps through a rename.
    pub fn add(&self, folder: Name, usage: RunUsage) {
        self.unsaved.lock().push((folder, usage));
        self.added.notify_one();
    }

    /// Each conversation's totals from the start of the hour `span` ago, under its folder's name. The most CPU
    /// time comes first.
    pub async fn since(&self, span: Duration) -> Result<Vec<Total>, Refusal> {
        self.flush().await?;
        let (database, first) = (self.database.clone(), hour_of(now().saturating_sub(span)));
        let read = move |db: &rusqlite::Connection| {
            let mut statement = db.prepare(SUM)?;
            let mut rows = statement.query([first])?;
            let mut totals = Vec::new();
            while let Some(row) = rows.next()? {
                totals.push(Total {
                    conversation: row
                        .get::<_, String>(0)?
                        .parse()
                        .map_err(anyhow::Error::msg)?,
                    runs: row.get::<_, i64>(1)? as u64,
                    usage: RunUsage {
                        cpu_seconds: row.get(2)?,
                        peak_memory: row.get::<_, i64>(3)? as u64,
                        proxy_bytes: row.get::<_, i64>(4)? as u64,
                    },
                });
            }
            Ok(totals)
        };
        blocking(move || database.read(read))
            .await
            .map_err(storage_failed)
    }

    pub async fn forget(&self, folder: &Name) -> Result<(), Refusal> {
        let _saving = self.saving.lock().await;
        self.unsaved.lock().retain(|(other, _)| other != folder);
        let deleted = self
            .database
            .execute("DELETE FROM totals WHERE folder = ?1", [folder.to_string()]);
        deleted.await.map_err(storage_failed)
    }

    pub(super) async fn flush(&self) -> Result<(), Refusal> {
        let _saving = self.saving.lock().await;
        let (runs, hour) = (self.unsaved.lock().clone(), hour_of(now()));
        let count = runs.len();
        if count == 0 {
            return Ok(());
        }
        let saved = self.database.commit(move |db| {
            db.execute("DELETE FROM totals WHERE hour < ?1", [hour - KEPT_HOURS])?;
            let mut add = db.prepare_cached(ADD)?;
            for (folder, it) in runs {
                add.execute(params![
                    hour,
                    &*folder,
                    it.cpu_seconds,
                    it.peak_memory as i64,
                    it.proxy_bytes as i64
                ])?;
            }
            Ok(())
        });
        saved.await.map_err(storage_failed)?;
        self.unsaved.lock().drain(..count);
        Ok(())
    }

    pub async fn keep_flushing(&self) {
        loop {
            self.added.notified().await;
            tokio::time::sleep(FLUSH_DELAY).await;
            // What fails stays for the next time.
            self.flush().await.ok();
        }
    }
}
