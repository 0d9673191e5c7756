//! A tree that only a helper can open: a claim on a cluster, or an engine's volume.
//!
//! The helper runs [`serve`], and the daemon holds a [`RemoteTree`]. Each request and each answer is a line of
//! JSON. An archive follows the request `Write`, and a stream of [`Item`]s answers `Read`.

use std::ffi::OsString;
use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Answer, Offer};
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
        takes_offers: bool,
    },
    /// The paths in the archive have no top folder.
    Write {
        finds_holes: bool,
    },
}

#[derive(Serialize, Deserialize)]
enum Item {
    /// If it `is_question`, the helper waits for the [`Answer`].
    Offer {
        path: OsString,
        offer: Offer,
        is_question: bool,
    },
    /// One entry of an archive follows.
    Entry,
    End(Problems),
}

/// The helper's sink, which stands for the daemon's.
struct ToDaemon<'a, C> {
    connection: &'a mut BufReader<C>,
    takes_offers: bool,
    /// The daemon has nothing under this path, so it need not be asked.
    new_folder: Option<PathBuf>,
}

impl<C: Read + Write> Sink for ToDaemon<'_, C> {
    fn add(&mut self, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
        send(self.connection.get_mut(), &Item::Entry)?;
        send_entry(self.connection.get_mut(), entry, content)
    }

    fn takes_offers(&self) -> bool {
        self.takes_offers
    }

    fn offer(&mut self, path: &Path, offer: Offer) -> io::Result<Answer> {
        let is_question = self
            .new_folder
            .as_ref()
            .is_none_or(|folder| !path.starts_with(folder));
        send(
            self.connection.get_mut(),
            &Item::Offer {
                path: path.into(),
                offer,
                is_question,
            },
        )?;
        if !is_question {
            return Ok(Answer::New);
        }
        let answer = receive(self.connection)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        self.new_folder = (answer == Answer::New).then(|| path.to_owned());
        Ok(answer)
    }
}

fn send_entry(to: &mut impl Write, entry: &Entry, content: &mut dyn Read) -> io::Result<()> {
    let mut archive = ArchiveWriter::new(BufWriter::new(to));
    archive.add(entry, content)?;
    archive.into_inner().flush()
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
            Request::Read {
                top,
                pass,
                takes_offers,
            } => {
                let mut sink = ToDaemon {
                    connection: &mut connection,
                    takes_offers,
                    new_folder: None,
                };
                let problems = reader.read(tree, &top, pass, &mut sink)?;
                send(connection.get_mut(), &Item::End(problems))?;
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
        let request = Request::Read {
            top: top.into(),
            pass,
            takes_offers: sink.takes_offers(),
        };
        let mut sent = send(self.connection.get_mut(), &request);
        loop {
            sent = match sent.and_then(|()| self.answer()) {
                Ok(Item::End(problems)) => return Ok(Ok(problems)),
                Ok(Item::Entry) => self.pass_on_entry(sink)?,
                Ok(Item::Offer {
                    path,
                    offer,
                    is_question,
                }) => {
                    let answer = sink.offer(path.as_ref(), offer)?;
                    if is_question {
                        send(self.connection.get_mut(), &answer)
                    } else {
                        Ok(())
                    }
                }
                Err(error) => return Ok(Err(error)),
            };
        }
    }

    fn pass_on_entry(&mut self, sink: &mut dyn Sink) -> io::Result<io::Result<()>> {
        let mut archive = ArchiveReader::new(&mut self.connection);
        let entry = match archive.next_entry() {
            Ok(Some(entry)) => entry,
            Ok(None) => return Ok(Err(io::ErrorKind::UnexpectedEof.into())),
            Err(error) => return Ok(Err(error)),
        };
        let mut content = Padded::new(&mut archive, entry.content_size());
        sink.add(&entry, &mut content)?;
        Ok(content.failure.map_or_else(|| archive.finish_entry(), Err))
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
        send_entry(self.connection.get_mut(), entry, content)
    }
}
