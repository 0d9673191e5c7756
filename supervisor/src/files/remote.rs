//! A tree that only a helper can open: a claim on a cluster, or an engine's volume.
//!
//! The helper runs [`serve`], and the daemon holds a [`RemoteTree`]. Each request and each answer is a line of
//! JSON. An archive comes before the answer to `Read`, and after the request `Write`.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    ArchiveReader, ArchiveWriter, BUFFER, Entry, Owner, Pass, Problems, Sink, TreeReader,
    TreeWriter, beneath::open_root, entry::Padded, size,
};

/// The most bytes in a request or an answer.
const MAX_LINE: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
enum Request {
    Size,
    Read {
        top: PathBuf,
        pass: Pass,
    },
    /// The paths in the archive have no top folder.
    Write {
        finds_holes: bool,
    },
}

fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())?;
    to.flush()
}

/// `None` if the other side has hung up.
fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Option<T>> {
    let mut line = String::new();
    if from.take(MAX_LINE).read_line(&mut line)? == 0 {
        return Ok(None);
    }
    Ok(Some(serde_json::from_str(&line)?))
}

/// Answers requests about `tree` until the daemon hangs up.
pub fn serve(tree: &Path, connection: impl Read + Write) -> io::Result<()> {
    let mut connection = BufReader::with_capacity(BUFFER, connection);
    let mut reader = TreeReader::default();
    while let Some(request) = receive(&mut connection)? {
        match request {
            Request::Size => send(connection.get_mut(), &size(tree))?,
            Request::Read { top, pass } => {
                let mut archive =
                    ArchiveWriter::new(BufWriter::with_capacity(BUFFER, connection.get_mut()));
                let problems = reader.read(tree, &top, pass, &mut archive)?;
                send(&mut archive.finish()?, &problems)?;
            }
            Request::Write { finds_holes } => {
                let written = write(tree, finds_holes, &mut ArchiveReader::new(&mut connection));
                send(
                    connection.get_mut(),
                    &written.map_err(|error| error.to_string()),
                )?;
            }
        }
    }
    Ok(())
}

/// Returns once the tree is on disk.
fn write(
    tree: &Path,
    finds_holes: bool,
    archive: &mut ArchiveReader<impl Read>,
) -> io::Result<Problems> {
    let mut writer = TreeWriter::exact(tree, 0, Owner::Caller)?;
    if finds_holes {
        writer.find_holes();
    }
    if let Err(error) = archive.copy_to(&mut writer) {
        // The daemon listens only once it has sent everything.
        while archive.next_entry()?.is_some() {}
        return Err(error);
    }
    let problems = writer.finish()?;
    rustix::fs::syncfs(open_root(tree.parent().unwrap_or(tree))?)?;
    Ok(problems)
}

/// The daemon's end.
pub struct RemoteTree<C> {
    connection: BufReader<C>,
}

impl<C: Read + Write> RemoteTree<C> {
    pub fn new(connection: C) -> Self {
        Self {
            connection: BufReader::with_capacity(BUFFER, connection),
        }
    }

    fn answer<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        receive(&mut self.connection)?.ok_or_else(|| io::Error::other("the helper has gone"))
    }

    pub fn size(&mut self) -> io::Result<u64> {
        send(self.connection.get_mut(), &Request::Size)?;
        self.answer()
    }

    /// As [`TreeReader::read`]. The outer error is the sink's. The inner one is the helper's, and leaves the
    /// sink with whole entries.
    pub fn read(
        &mut self,
        top: &Path,
        pass: Pass,
        sink: &mut dyn Sink,
    ) -> io::Result<io::Result<Problems>> {
        if let Err(error) = send(
            self.connection.get_mut(),
            &Request::Read {
                top: top.into(),
                pass,
            },
        ) {
            return Ok(Err(error));
        }
        let mut archive = ArchiveReader::new(&mut self.connection);
        loop {
            let entry = match archive.next_entry() {
                Ok(Some(entry)) => entry,
                Ok(None) => return Ok(self.answer()),
                Err(error) => return Ok(Err(error)),
            };
            let mut content = Padded::new(&mut archive, entry.content_size());
            sink.add(&entry, &mut content)?;
            if let Some(error) = content.failure {
                return Ok(Err(error));
            }
        }
    }

    /// Makes this a [`Sink`] for entries whose paths have no top folder, until [`Self::finish_writing`].
    pub fn begin_writing(&mut self, finds_holes: bool) -> io::Result<()> {
        send(self.connection.get_mut(), &Request::Write { finds_holes })
    }

    pub fn finish_writing(&mut self) -> io::Result<Problems> {
        ArchiveWriter::new(self.connection.get_mut()).finish()?;
        self.answer::<Result<Problems, String>>()?
            .map_err(io::Error::other)
    }
}

impl<C: Read + Write> Sink for RemoteTree<C> {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        let mut archive = ArchiveWriter::new(BufWriter::new(self.connection.get_mut()));
        archive.add(entry, content)?;
        archive.into_inner().flush()
    }
}
