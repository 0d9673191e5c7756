//! Small things that several parts need.

use std::{
    collections::HashMap,
    fs::Metadata,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    sync::{Arc, Weak},
    time::Duration,
};

use axum::body::Body;
use berth_specs::{Name, Timestamp};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};
use tokio::{
    runtime::Handle,
    sync::mpsc::{self, error::SendTimeoutError},
};

/// Runs work that waits for a disk, off the thread that serves turns.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_) => std::future::pending().await,
    }
}

/// The SHA-256 of `parts`, in hex. Where one part ends and the next begins is part of what is hashed.
pub fn digest(parts: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hex::encode(hash.finalize())
}

/// 64 hex digits that nobody can guess.
pub fn secret() -> String {
    format!(
        "{}{}",
        uuid::Uuid::new_v4().simple(),
        uuid::Uuid::new_v4().simple()
    )
}

/// A name that reads like `text` and ends in `suffix`, which is lowercase letters and digits.
pub fn name_from(text: &str, suffix: &str) -> Name {
    let name = Name::slug(
        &format!("{}-{suffix}", Name::slug(text, 62 - suffix.len())),
        63,
    );
    name.parse().expect("a slug that is not empty is a name")
}

/// A name that reads like `text` and that nothing else has.
pub fn unique_name(text: &str) -> Name {
    name_from(
        text,
        &(0..10).map(|_| fastrand::digit(36)).collect::<String>(),
    )
}

/// JSON of one of Berth's own types, none of which can fail to serialize.
pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("Berth's own types serialize")
}

/// The same, to be placed in other JSON as it is.
pub fn raw_json(value: &impl serde::Serialize) -> Box<serde_json::value::RawValue> {
    serde_json::value::to_raw_value(value).expect("Berth's own types serialize")
}

/// How many bytes its JSON takes, found out without holding them.
pub fn json_size(value: &impl serde::Serialize) -> usize {
    struct Count(usize);
    impl Write for Count {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            self.0 += data.len();
            Ok(data.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    serde_json::to_writer(&mut count, value).expect("Berth's own types serialize");
    count.0
}

/// A size for people, such as `1.5 GiB`.
pub fn human_size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// A lock for each name, which takes no memory while nobody wants it.
#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<Name, Weak<tokio::sync::Mutex<()>>>>);

impl Locks {
    pub fn of(&self, name: &Name) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let known = locks.entry(name.clone()).or_default();
        let lock = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lock);
        lock
    }
}

/// What tells one version of a file from the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp(u64, u64, u64, Timestamp);

impl Stamp {
    /// `None` if the file has changed within `tick`, and so could change again without its clock moving on.
    pub fn of(found: &Metadata, tick: Duration) -> Option<Self> {
        let changed = Timestamp::EPOCH
            + Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec() as u32);
        (Timestamp::now().since(changed) > tick)
            .then(|| Self(found.dev(), found.ino(), found.size(), changed))
    }
}

/// A body that `write` makes on a thread of its own. A failure breaks it off, which no reader takes for its
/// end. So does a reader who takes nothing for `patience`.
pub fn body_from(
    patience: Duration,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Body {
    struct Pipe(mpsc::Sender<Bytes>, Duration);
    impl Write for Pipe {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            match Handle::current()
                .block_on(self.0.send_timeout(Bytes::copy_from_slice(data), self.1))
            {
                Ok(()) => Ok(data.len()),
                Err(SendTimeoutError::Timeout(_)) => {
                    Err(io::Error::other("its reader has stalled"))
                }
                Err(SendTimeoutError::Closed(_)) => Err(io::ErrorKind::BrokenPipe.into()),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let (sender, mut pieces) = mpsc::channel(4);
    let written = tokio::task::spawn_blocking(move || write(&mut Pipe(sender, patience)));
    let verdict = stream::once(async { written.await?.map(|()| Bytes::new()) });
    Body::from_stream(
        stream::poll_fn(move |context| pieces.poll_recv(context))
            .map(Ok)
            .chain(verdict),
    )
}
