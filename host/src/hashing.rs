//! Digests and secrets.

use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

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

/// A reader or writer that hashes what passes through it.
pub struct Hashed<T> {
    inner: T,
    hash: Sha256,
}

impl<T> Hashed<T> {
    /// The length of a [`checksum`](Self::checksum).
    pub const LINE_LENGTH: usize = 65;

    pub fn new(inner: T) -> Self {
        Self {
            inner,
            hash: Sha256::new(),
        }
    }

    pub fn into_hash(self) -> Sha256 {
        self.hash
    }

    /// What has been hashed so far, as a line of hex.
    pub fn checksum(&self) -> String {
        hex::encode(self.hash.clone().finalize()) + "\n"
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(data)?;
        self.hash.update(&data[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
