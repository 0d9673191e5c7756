//! Runs the backups that the Runtime's `backups` asks for, and shows how they go.

use std::{sync::Arc, time::Duration};

use berth_client::api::{BACKUP_FAILED, RepositoryBackup};
use berth_host::blocking;
use berth_specs::{
    BackupsSpec, Condition, Event, Key, Refusal, RepositoryName, RuntimeStatus, Severity,
    Timestamp, Truth, json::to_json,
};

use super::{Storage, read_password};

/// The fact that holds the repository and the time of the latest whole backup.
const LAST_BACKUP: &str = "last-backup";
const RETRY_AFTER: Duration = Duration::from_mins(15);

impl Storage {
    pub(super) async fn note_backup(
        &self,
        repository: &RepositoryName,
        time: Timestamp,
    ) -> Result<(), Refusal> {
        // One that is made by hand elsewhere says nothing about the schedule.
        if self
            .backups()
            .is_none_or(|backups| backups.repository == *repository)
        {
            self.store
                .facts
                .set(LAST_BACKUP, to_json(&(repository, time)))
                .await?;
            self.store.statuses.set_last_backup(time);
        }
        Ok(())
    }

    fn backups(&self) -> Option<BackupsSpec> {
        self.store.catalog().runtime()?.backups.as_deref().cloned()
    }

    /// Never returns.
    pub async fn keep_backing_up(self: Arc<Self>) {
        if let Some((_, time)) = self
            .store
            .facts
            .get::<(RepositoryName, Timestamp)>(LAST_BACKUP)
        {
            self.store.statuses.set_last_backup(time);
        }
        let mut catalog = self.store.records.subscribe();
        // The settings under which the last attempt failed, and when.
        let mut failed: Option<(BackupsSpec, Timestamp)> = None;
        loop {
            let mut wait = Duration::MAX;
            if let Some(backups) = self.backups() {
                failed.take_if(|(then, _)| *then != backups);
                wait = match &failed {
                    Some((_, time)) => {
                        (*time + backups.period().min(RETRY_AFTER)).since(Timestamp::now())
                    }
                    None => self.time_to_next(&backups),
                };
                if wait.is_zero() {
                    failed =
                        (!self.run_scheduled(&backups).await).then(|| (backups, Timestamp::now()));
                }
            } else {
                self.store
                    .statuses
                    .remove_condition(RuntimeStatus::BACKED_UP);
            }
            // The clock of a sleep stands still while the host is suspended, so this looks again now and then.
            tokio::time::timeout(wait.min(Duration::from_hours(1)), catalog.changed())
                .await
                .ok();
        }
    }

    /// It also shows how things stand.
    fn time_to_next(&self, backups: &BackupsSpec) -> Duration {
        let last = self
            .store
            .facts
            .get::<(RepositoryName, Timestamp)>(LAST_BACKUP);
        let last = last
            .filter(|(repository, _)| *repository == backups.repository)
            .map(|(_, time)| time);
        self.store.statuses.set_condition(match last {
            Some(time) => Condition::new(
                RuntimeStatus::BACKED_UP,
                Truth::True,
                "Done",
                format!("the last whole backup is of {time}"),
            ),
            None => Condition::new(
                RuntimeStatus::BACKED_UP,
                Truth::Unknown,
                "First",
                "the first backup is under way",
            ),
        });
        last.map_or(Duration::ZERO, |time| {
            (time + backups.period()).since(Timestamp::now())
        })
    }

    /// Says whether it was whole.
    async fn run_scheduled(self: &Arc<Self>, backups: &BackupsSpec) -> bool {
        let (storage, spec) = (self.clone(), backups.clone());
        let outcome = blocking(move || {
            let password = read_password(&spec.password_file.expand(&storage.layout.home))?;
            let wanted = RepositoryBackup {
                repository: spec.repository.clone(),
                password,
                conversation: None,
                wait: None,
            };
            storage.back_up_to_repository(wanted, Some(spec.retention()))
        });
        let why = match outcome.await {
            Ok(backup) if backup.lacks.is_empty() => return true,
            Ok(backup) => format!("{} is not whole: {}", backup.id, backup.lacks[0]),
            Err(error) => format!("{error:#}"),
        };
        let message = format!("the backup to {} has failed: {why}", backups.repository);
        let condition = Condition::new(
            RuntimeStatus::BACKED_UP,
            Truth::False,
            BACKUP_FAILED,
            &message,
        );
        self.store.statuses.set_condition(Condition {
            remedy: Some("Remove the cause. Berth tries again within 15 minutes".into()),
            ..condition
        });
        self.store.history.record(Event::new(
            Severity::Warning,
            &Key::runtime(),
            BACKUP_FAILED,
            message,
        ));
        false
    }
}
