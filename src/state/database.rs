//! The SQLite file: opening it safely, and committing to it durably.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, bail, ensure};
use berth_host::{
    blocking,
    files::{private_folder, unless_missing},
};
use parking_lot::Mutex;
use rusqlite::{Connection, Params, Transaction};
use rusqlite_migration::{M, Migrations};

/// Entry N takes a database from version N to N + 1. A released entry never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];

#[derive(Clone)]
pub struct Database(Arc<Mutex<Connection>>);

/// Keeps other daemons off something until it is dropped, or the process ends.
pub struct Lock {
    _file: File,
}

impl Lock {
    pub fn take(path: &Path, guarded: &Path) -> Result<Self> {
        let file = private_file(path).with_context(|| format!("cannot open {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => {
                bail!("another daemon is already using {}", guarded.display())
            }
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", path.display()))
            }
        }
    }
}

fn private_file(path: &Path) -> std::io::Result<File> {
    path.parent().map(private_folder).transpose()?;
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

impl Database {
    pub fn open(path: &Path) -> Result<(Self, Lock)> {
        let context = || format!("cannot open the database {}", path.display());
        private_file(path).with_context(context)?;
        let lock = Lock::take(&with_suffix(&path.canonicalize()?, ".lock"), path)?;
        let connection = open(path, MIGRATIONS).map_err(|error| cannot_read(path, error))?;
        Ok((Self(Arc::new(Mutex::new(connection))), lock))
    }

    /// Reads on the calling thread, as when the daemon starts.
    pub fn read<T>(&self, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        read(&self.0.lock())
    }

    /// Returns once the change is on disk.
    pub async fn commit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> rusqlite::Result<T> {
        let database = self.clone();
        blocking(move || {
            let mut connection = database.0.lock();
            let transaction = connection.transaction()?;
            let result = change(&transaction)?;
            transaction.commit()?;
            Ok(result)
        })
        .await
    }

    /// Commits one statement.
    pub async fn execute(
        &self,
        statement: &'static str,
        row: impl Params + Send + 'static,
    ) -> rusqlite::Result<()> {
        self.commit(move |db| db.execute(statement, row).map(drop))
            .await
    }

    /// Moves all of the write-ahead log into the database, and empties the log.
    pub async fn checkpoint(&self) -> Result<()> {
        let database = self.clone();
        blocking(move || {
            let is_blocked: bool =
                database
                    .0
                    .lock()
                    .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
            ensure!(!is_blocked, "another program is reading the database");
            Ok(())
        })
        .await
    }

    /// Writes the database anew, with only what it holds now.
    pub async fn vacuum(&self) -> Result<()> {
        let database = self.clone();
        blocking(move || database.0.lock().execute_batch("VACUUM")).await?;
        self.checkpoint().await
    }
}

/// Whether the error says that the database's content is damaged, and not that it is out of reach.
pub fn is_damage(error: &anyhow::Error) -> bool {
    use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
    let is_corrupt = |error: &rusqlite::Error| {
        matches!(
            error.sqlite_error_code(),
            Some(DatabaseCorrupt | NotADatabase)
        )
    };
    error.chain().any(|cause| {
        cause.is::<serde_json::Error>() || cause.downcast_ref().is_some_and(is_corrupt)
    })
}

pub(super) fn cannot_read(path: &Path, error: anyhow::Error) -> anyhow::Error {
    let path = path.display();
    if is_damage(&error) {
        error.context(format!(
            "the database {path} is damaged. Put a copy of it back, or run `berth serve --recover`, which sets it aside \
             and adopts every HOME into a new one. SQLite says"
        ))
    } else {
        error.context(format!("cannot read the database {path}"))
    }
}

/// Renames a damaged database with its log, and returns its new path.
pub fn set_aside(path: &Path) -> Result<PathBuf> {
    let _lock = Lock::take(&with_suffix(&path.canonicalize()?, ".lock"), path)?;
    let aside = with_suffix(
        path,
        &format!(".damaged-{}", UNIX_EPOCH.elapsed()?.as_secs()),
    );
    for part in ["-shm", "-wal", ""] {
        unless_missing(fs::rename(
            with_suffix(path, part),
            with_suffix(&aside, part),
        ))?;
    }
    Ok(aside)
}

/// The earlier states of the database that Berth has left beside it: before a migration, or as damaged.
pub fn copies_of(path: &Path) -> Vec<PathBuf> {
    let is_copy = |other: &PathBuf| {
        let suffix = other.to_str()?.strip_prefix(path.to_str()?)?;
        let number = suffix
            .strip_prefix(".v")
            .or(suffix.strip_prefix(".damaged-"))?;
        let rest = number.trim_start_matches(|it: char| it.is_ascii_digit());
        Some(rest != number && ["", "-wal", "-shm", ".partial"].contains(&rest))
    };
    let beside = path
        .parent()
        .and_then(|folder| fs::read_dir(folder).ok())
        .into_iter()
        .flatten()
        .flatten();
    beside
        .map(|entry| entry.path())
        .filter(|other| is_copy(other) == Some(true))
        .collect()
}

/// The database's format version, unless that is above `known`.
fn version(connection: &Connection, known: usize) -> Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version as usize > known {
        bail!(
            "a newer version of Berth wrote it (format {version}; this one knows {known}). Upgrade Berth"
        );
    }
    Ok(version as usize)
}

/// `None` if there is no database yet.
pub fn open_to_read(path: &Path) -> Result<Option<Connection>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    // A read-only connection could not roll back what a crash left half done, and so could not read either.
    let connection =
        Connection::open_with_flags(path, rusqlite::OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.set_db_config(
        rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE,
        true,
    )?;
    connection.pragma_update(None, "query_only", true)?;
    Ok((version(&connection, MIGRATIONS.len())? > 0).then_some(connection))
}

fn open(path: &Path, migrations: &[&'static str]) -> Result<Connection> {
    let mut connection = Connection::open(path)?;
    let version = version(&connection, migrations.len())?;
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    // What is deleted is overwritten, and no temporary file ever holds it.
    connection.pragma_update(None, "secure_delete", true)?;
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    let steps = Migrations::new(migrations.iter().map(|sql| M::up(sql)).collect());
    for from in version..migrations.len() {
        if version > 0 {
            snapshot(&connection, &with_suffix(path, &format!(".v{from}")))?;
        }
        steps.to_version(&mut connection, from + 1)?;
    }
    Ok(connection)
}

/// Copies the database as it stands. A copy that is cut short never takes the name.
fn snapshot(connection: &Connection, to: &Path) -> Result<()> {
    let partial = with_suffix(to, ".partial");
    unless_missing(fs::remove_file(&partial))?;
    let file = private_file(&partial)?;
    connection
        .execute("VACUUM INTO ?1", [partial.to_string_lossy()])
        .context("cannot take a snapshot")?;
    file.sync_all()?;
    Ok(fs::rename(partial, to)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "CREATE TABLE notes (text TEXT); INSERT INTO notes VALUES ('kept');";

    fn note(path: &Path, column: &str) -> String {
        Connection::open(path)
            .unwrap()
            .query_row(&format!("SELECT {column} FROM notes"), [], |row| row.get(0))
            .unwrap()
    }

    #[test]
    fn each_migration_leaves_a_snapshot_of_the_version_before_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("berth.db");
        open(&path, &[FIRST]).unwrap();
        open(
            &path,
            &[
                FIRST,
                "ALTER TABLE notes RENAME text TO body",
                "ALTER TABLE notes RENAME body TO words",
            ],
        )
        .unwrap();
        assert_eq!(note(&with_suffix(&path, ".v1"), "text"), "kept");
        assert_eq!(note(&with_suffix(&path, ".v2"), "body"), "kept");
        assert_eq!(note(&path, "words"), "kept");
    }

    #[test]
    fn a_failed_migration_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("berth.db");
        open(&path, &[FIRST]).unwrap();
        assert!(open(&path, &[FIRST, "DELETE FROM notes; NOT SQL"]).is_err());
        open(&path, &[FIRST]).unwrap();
        assert_eq!(note(&path, "text"), "kept");
    }
}
