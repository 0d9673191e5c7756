//! What the daemon and the engines both need of the host: where Berth keeps things ([`layout`]), how it writes
//! its own [`files`], [`hashing`], and a thread for work that is [`blocking`].

pub mod files;
pub mod hashing;
pub mod layout;

/// Runs work that waits for a disk, off the thread that serves turns.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_) => std::future::pending().await,
    }
}
