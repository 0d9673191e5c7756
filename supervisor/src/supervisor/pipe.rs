//! The supervisor's ends of a pipe or a terminal.

use std::{io, os::fd::OwnedFd};

use rustix::termios::Winsize;
use tokio::net::unix::pipe;

use crate::protocol::{Channel, Chunk, ChunkBuffer, MAX_CHUNK};

/// The most that a pipe can hold.
const LARGEST_PIPE: u64 = 1 << 20;

#[derive(Debug)]
pub struct Reader {
    pipe: pipe::Receiver,
    channel: Channel,
    buffer: ChunkBuffer,
    enlarged: bool,
}

impl Reader {
    pub fn new(fd: OwnedFd, channel: Channel) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let pipe = pipe::Receiver::from_owned_fd_unchecked(fd)?;
        Ok(Self {
            pipe,
            channel,
            buffer: ChunkBuffer::default(),
            enlarged: false,
        })
    }

    /// The next bytes, or `None` at the end, which a terminal reports as an error. Safe to cancel.
    pub async fn read(&mut self) -> Option<Chunk> {
        loop {
            self.pipe.readable().await.ok()?;
            match self.read_now() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read.ok()?,
            }
        }
    }

    /// What has been written so far, however fast someone goes on writing.
    pub fn read_rest(&mut self) -> Vec<Chunk> {
        let (mut chunks, mut size) = (Vec::new(), 0);
        while size < LARGEST_PIPE
            && let Ok(Some(chunk)) = self.read_now()
        {
            size += chunk.size();
            chunks.push(chunk);
        }
        chunks
    }

    fn read_now(&mut self) -> io::Result<Option<Chunk>> {
        let count = self
            .pipe
            .try_read_buf(&mut self.buffer.room(self.channel))?;
        // Large pipes are rationed for each user, so only a run that fills its pipe gets one.
        if count >= 32 << 10 && !std::mem::replace(&mut self.enlarged, true) {
            rustix::pipe::fcntl_setpipe_size(&self.pipe, MAX_CHUNK).ok();
        }
        Ok(self.buffer.take())
    }
}

#[derive(Debug)]
pub struct Writer(pipe::Sender);

impl Writer {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        pipe::Sender::from_owned_fd_unchecked(fd).map(Self)
    }

    /// Writes some of `data`. Safe to cancel.
    pub async fn write(&self, data: &[u8]) -> io::Result<usize> {
        loop {
            self.0.writable().await?;
            match self.0.try_write(data) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::task::yield_now().await
                }
                written => return written,
            }
        }
    }
}

pub fn resize(terminal: &OwnedFd, (columns, rows): (u16, u16)) -> io::Result<()> {
    let size = Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
