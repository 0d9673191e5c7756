//! What a write of records asks for, in whose name, and why it can fail.

use std::fmt;

use berth_specs::{Catalog, Clash, Key, Name, Record, Refusal};

/// Who writes a record. Each record has one manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Manager {
    Folder,
    Cli,
    Connector(Name),
    /// Gives each record back to the manager that it had.
    Restore,
}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder => f.write_str("folder"),
            Self::Cli | Self::Restore => f.write_str("cli"),
            Self::Connector(name) => write!(f, "connector:{name}"),
        }
    }
}

impl Manager {
    pub fn manages(&self, record: &Record) -> bool {
        record.metadata.manager.as_deref() == Some(&self.to_string())
    }

    /// Why this manager may not write `record` without force. An operator's record adopts a connector's.
    pub fn conflict(&self, record: &Record) -> Option<WriteError> {
        let owner = record.metadata.manager.as_deref()?;
        let adopts = owner.starts_with("connector:") && !matches!(self, Self::Connector(_));
        (!adopts && !self.manages(record)).then(|| WriteError::Managed {
            key: record.key(),
            owner: owner.to_owned(),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Write {
    pub manager: Manager,
    /// Takes records over from other managers.
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Debug)]
pub enum Edit {
    Put(Box<Record>),
    Delete(Key),
}

impl From<Record> for Edit {
    fn from(record: Record) -> Self {
        Self::Put(Box::new(record))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    Invalid(Vec<Clash>),
    #[error("{key} is managed by `{owner}`; change it there, or take it over with --force")]
    Managed { key: Key, owner: String },
    #[error("{0} has changed since it was read; read it again")]
    Stale(Key),
    #[error("{0} not found")]
    NotFound(Key),
    #[error("{0} already exists")]
    Exists(Key),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// The records before and after a write.
#[derive(Debug)]
pub struct Outcome {
    pub before: Catalog,
    pub after: Catalog,
    pub changed: Vec<Key>,
}
