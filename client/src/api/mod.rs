//! The bodies and messages of the API that are not records. The records are in `berth_specs`.

mod access;
mod health;
mod images;
mod records;
mod runs;
mod secrets;
mod snapshots;
mod status;
mod storage;

pub use self::{
    access::{Address, Link, NewToken, PageRequest, Revoked, Token, TokenInfo, TokenRequest},
    health::{Consumer, ContainerHealth, Disk, Health, Total, Waiter},
    images::{Pull, Pulled},
    records::{AS_TABLE, Applied, Apply, Column, Items, Row, Table},
    runs::{
        Artifact, Executed, FileInfo, FromRun, MAX_MESSAGE, OnBehalf, Park, SignalRequest, Stop,
        Sudo, ToRun,
    },
    secrets::{NewValue, Refused, StoredValue},
    snapshots::{
        ChangeKind, Changes, FileChange, Fork, NewSnapshot, RepositoryBackup, RepositoryRestore,
        RestoreSnapshot, Rewound, Snapshot, SnapshotPart, TakenBack, Undo,
    },
    status::{BACKUP_FAILED, Cause, DOWNLOAD_FAILED, Details, Status},
    storage::{AUDIT_LOG, Clear, Removal, Restored, Used},
};

/// Where the API's paths start.
pub const ROOT: &str = "/apis/berth/v1";
