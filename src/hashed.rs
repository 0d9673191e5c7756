//! A reader or writer that hashes what passes through it.

use std::{
    cell::RefCell,
    io::{self, Read, Write},
    rc::Rc,
};

use sha2::{Digest, Sha256};

/// The hash can be read while a tar reader or writer holds the stream.
pub struct Hashed<T>(pub T, pub Rc<RefCell<Sha256>>);

impl<T> Hashed<T> {
    pub fn new(inner: T) -> Self {
        Self(inner, Default::default())
    }
}

/// What has been hashed so far, as a line of hex.
pub fn checksum(hash: &RefCell<Sha256>) -> String {
    hex::encode(hash.borrow().clone().finalize()) + "\n"
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.borrow_mut().update(&buffer[..count]))
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data).inspect(|&count| self.1.borrow_mut().update(&data[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
