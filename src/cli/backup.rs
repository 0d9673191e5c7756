//! `berth backup` and `berth restore`. The daemon speaks plain tar, and this side compresses.

use std::{
    fs::File,
    io::{self, BufReader, IsTerminal, Read, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use berth_client::api::RepositoryRestore;
use berth_client::{
    ApiClient,
    api::{BACKUP_FAILED, Restored},
    body_from, flag, path,
};
use berth_host::blocking;
use berth_specs::RepositoryName;
use berth_specs::human_size;
use berth_specs::{Key, Name, Span, counted};
use berth_supervisor::files::{ArchiveReader, BUFFER};
use clap::Args;
use hyper::Method;
use indicatif::{ProgressBar, ProgressStyle};
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::io::SyncIoBridge;
use zstd::stream::raw::CParameter;

use super::{client::local_client, output::confirm};
use super::{
    output::{print_notes, report_lacks},
    repository,
};
use crate::data::archive::{self, Manifest, Part};

/// How many bytes one thread compresses at a time. zstd's default takes twice the memory, to save about 1%.
const COMPRESSION_JOB: u32 = 4 << 20;
/// How many bytes of an archive gather in memory before the disk is told to take them.
const WRITE_BEHIND: usize = 4 << 20;

/// Shows only on a terminal.
fn progress() -> Result<ProgressBar> {
    Ok(
        ProgressBar::no_length().with_style(ProgressStyle::with_template(
            "{spinner} {bytes} at {bytes_per_sec} {msg}",
        )?),
    )
}

/// Writes down what is read through it.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count]).map(|()| count)
    }
}

#[derive(Args)]
#[command(
    after_help = "The archive is tar with zstd, so `tar --zstd -tf FILE` lists it. It holds everything that agents have \
                        kept, so encrypt it before it leaves the host. A busy conversation is paused while its last changes are \
                        copied. If anything could not be copied, it is named and the exit status is 3."
)]
pub struct Backup {
    /// Where to write an archive, or - for standard output
    #[arg(required_unless_present = "repo", conflicts_with = "repo")]
    file: Option<PathBuf>,
    /// A restic repository, which is encrypted and takes only what has changed: a folder, or rclone:REMOTE:PATH. Its password is in RESTIC_PASSWORD or RESTIC_PASSWORD_FILE
    #[arg(long, value_parser = repository::name)]
    repo: Option<RepositoryName>,
    /// Only this conversation
    #[arg(short, long, value_name = "NAME")]
    conversation: Option<Name>,
    /// Give each busy conversation this long to finish its work, before pausing it
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
    /// Replace FILE without asking
    #[arg(short, long)]
    yes: bool,
}

impl Backup {
    fn file(&self) -> &Path {
        self.file.as_deref().unwrap_or(Path::new("-"))
    }

    pub async fn run(self) -> Result<u8> {
        let client = local_client()?;
        if let Some(repo) = self.repo {
            return repository::back_up(&client, repo, self.conversation, self.wait).await;
        }
        self.check_destination()?;
        // Signals are caught from before there is a partial file, which dropping the work removes.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            status = self.write(&client) => status,
            _ = interrupt.recv() => Ok(130),
            _ = terminate.recv() => Ok(143),
        }
    }

    async fn write(&self, client: &ApiClient) -> Result<u8> {
        let output = self.open_output()?;
        let to = output.file()?;
        let query = [
            (
                "conversation",
                self.conversation.as_ref().map(ToString::to_string),
            ),
            ("wait", self.wait.map(|wait| wait.to_string())),
        ];
        let from = SyncIoBridge::new(client.stream(&path("backup", &query), "*/*").await?);
        let bar = progress()?;
        let shown = bar.clone();
        let compressed = blocking(move || compress(from, to, &shown)).await;
        bar.finish_and_clear();
        let (manifest, lacks) = match compressed {
            Ok(summary) => summary,
            Err(error) if error.raw_os_error().is_some() => {
                return Err(anyhow!("cannot write {}: {error}", self.file().display()));
            }
            Err(error) => {
                let cause = client
                    .explain(error, &Key::runtime(), BACKUP_FAILED, "")
                    .await;
                return Err(cause).context("the backup failed");
            }
        };
        output.finish(self.file())?;

        print_notes(manifest.note_on_secrets().as_slice());
        eprintln!(
            "Backed up {} ({} before compression).",
            counted(manifest.conversations.len(), "conversation"),
            human_size(bar.position())
        );
        Ok(report_lacks(&lacks))
    }

    fn is_piped(&self) -> bool {
        self.file() == Path::new("-")
    }

    fn check_destination(&self) -> Result<()> {
        let shown = self.file().display();
        if self.is_piped() {
            ensure!(
                !io::stdout().is_terminal(),
                "an archive is not for a terminal; redirect it"
            );
        } else if self.file().exists() {
            ensure!(
                self.file().is_file(),
                "{shown} is not a plain file. For a repository pass --repo, and for a device use - and redirect"
            );
            confirm(&format!("{shown} will be replaced."), self.yes)?;
        }
        Ok(())
    }

    fn open_output(&self) -> Result<Output> {
        if self.is_piped() {
            return Ok(Output::Stdout);
        }
        let folder = std::path::absolute(self.file())?.with_file_name("");
        let partial = tempfile::Builder::new()
            .prefix(".berth-backup.")
            .tempfile_in(&folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Output::File { partial, folder })
    }
}

/// Where an archive goes.
enum Output {
    Stdout,
    /// The file takes its name only once it is whole, so a failure leaves an earlier backup as it was.
    File {
        partial: NamedTempFile,
        folder: PathBuf,
    },
}

impl Output {
    fn file(&self) -> io::Result<File> {
        match self {
            Self::Stdout => Ok(io::stdout().as_fd().try_clone_to_owned()?.into()),
            Self::File { partial, .. } => partial.as_file().try_clone(),
        }
    }

    fn finish(self, name: &Path) -> Result<()> {
        if let Self::File { partial, folder } = self {
            partial.as_file().sync_all()?;
            partial.persist(name)?;
            File::open(folder)?.sync_all()?;
        }
        Ok(())
    }
}

/// Has the disk take a file while it is still being written, so that the final sync has little left to wait for.
struct WriteBehind {
    file: File,
    /// How many bytes have been written since the disk was last told to start.
    pending: usize,
}

impl Write for WriteBehind {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let count = self.file.write(data)?;
        self.pending += count;
        if self.pending >= WRITE_BEHIND {
            self.pending = 0;
            // This starts the writing and does not wait for it. A pipe refuses it, which does no harm.
            fadvise(&self.file, 0, None, Advice::DontNeed).ok();
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Returns how many conversations the archive holds, and its notes.
fn compress(from: impl Read, to: File, bar: &ProgressBar) -> io::Result<(Manifest, Vec<String>)> {
    let to = WriteBehind {
        file: to,
        pending: 0,
    };
    let mut encoder = zstd::Encoder::new(to, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    encoder.multithread(
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4) as u32),
    )?;
    encoder.set_parameter(CParameter::JobSize(COMPRESSION_JOB))?;
    let mut passing = ArchiveReader::new(BufReader::with_capacity(
        BUFFER,
        Tee(bar.wrap_read(from), &mut encoder),
    ));
    let manifest = Manifest::read(&mut passing)?;
    let mut notes = Vec::new();
    let mut current = None;
    while let Some(entry) = passing.next_entry()? {
        match Part::of(&entry.path) {
            Some((name, ..)) if current.as_ref() != Some(&name) => {
                bar.set_message(current.insert(name).to_string())
            }
            None if entry.path == Path::new(archive::NOTES) => {
                notes = archive::read_notes(&mut passing)?
            }
            _ => {}
        }
    }
    io::copy(passing.get_mut(), &mut io::sink())?;
    encoder.finish()?;
    Ok((manifest, notes))
}

#[derive(Args)]
#[command(
    after_help = "Nothing changes until the whole archive has been read and its checksum holds. Records that are not in \
                        the backup stay. Tokens are not backed up; create new ones. If the backup lacks anything, that is \
                        named and the exit status is 3."
)]
pub struct Restore {
    /// The archive, or - for standard input
    #[arg(required_unless_present = "repo", conflicts_with = "repo")]
    file: Option<PathBuf>,
    /// A restic repository: a folder, or rclone:REMOTE:PATH. Its password is in RESTIC_PASSWORD or RESTIC_PASSWORD_FILE
    #[arg(long, value_parser = repository::name)]
    repo: Option<RepositoryName>,
    /// Which backup in it, as `restic snapshots` lists them [default: the latest]
    #[arg(long, value_name = "ID", requires = "repo")]
    snapshot: Option<String>,
    /// Only this conversation
    #[arg(short, long, value_name = "NAME")]
    conversation: Option<Name>,
    /// Overwrite what is there without asking
    #[arg(short, long)]
    yes: bool,
    /// Overwrite files even though the backup lacks something
    #[arg(long)]
    allow_incomplete: bool,
}

impl Restore {
    fn file(&self) -> &Path {
        self.file.as_deref().unwrap_or(Path::new("-"))
    }

    pub async fn run(self) -> Result<u8> {
        let restored = match &self.repo {
            Some(repo) => self
                .restore_from(repo)
                .await
                .with_context(|| format!("nothing was restored from {repo}"))?,
            None => self
                .restore()
                .await
                .with_context(|| format!("{} was not restored", self.file().display()))?,
        };
        print_notes(&restored.notes);

        super::output::line(format_args!(
            "Restored {}.",
            counted(restored.conversations.len(), "conversation")
        ))?;
        Ok(report_lacks(&restored.lacks))
    }

    fn confirm_overwriting(&self, overwrites: &[String]) -> Result<()> {
        const MOST_NAMED: usize = 20;
        if overwrites.is_empty() {
            return Ok(());
        }
        let (named, others) = overwrites.split_at(overwrites.len().min(MOST_NAMED));
        let mut list = named.join(", ");
        if !others.is_empty() {
            list += &format!(" and {} more", others.len());
        }
        confirm(&format!("This overwrites {list}."), self.yes)
    }

    async fn restore_from(&self, repo: &RepositoryName) -> Result<Restored> {
        let client = local_client()?;
        let mut wanted = RepositoryRestore {
            repository: repo.clone(),
            password: repository::password()?,
            snapshot: self.snapshot.clone(),
            conversation: self.conversation.clone(),
            confirm: self.yes,
            overwrite: self.yes,
            allow_incomplete: self.allow_incomplete,
        };
        if !self.yes {
            let Restored {
                snapshot,
                overwrites,
                notes,
                ..
            } = client.post("repository/restore", &wanted).await?;
            if !overwrites.is_empty() {
                print_notes(&notes[..notes.len().min(1)]);
            }
            self.confirm_overwriting(&overwrites)?;
            (wanted.snapshot, wanted.confirm, wanted.overwrite) =
                (snapshot, true, !overwrites.is_empty());
        }
        Ok(client.post("repository/restore", &wanted).await?)
    }

    async fn restore(&self) -> Result<Restored> {
        let client = local_client()?;
        let file = if self.file() == Path::new("-") {
            io::stdin().as_fd().try_clone_to_owned()?.into()
        } else {
            File::open(self.file())?
        };
        let mut start = Tee(zstd::Decoder::new(file)?, Vec::new());
        let manifest = Manifest::read(&mut ArchiveReader::new(&mut start))
            .context("it does not start as a backup does, with a manifest in tar and zstd")?;
        let conversation = (
            "conversation",
            self.conversation.as_ref().map(ToString::to_string),
        );
        let Restored { overwrites, .. } = client
            .post(
                &path("restore/survey", std::slice::from_ref(&conversation)),
                &manifest,
            )
            .await?;
        self.confirm_overwriting(&overwrites)?;

        let bar = progress()?;
        let (failed, mut failure) = tokio::sync::oneshot::channel();
        let mut archive = BufReader::with_capacity(
            BUFFER,
            bar.wrap_read(io::Cursor::new(start.1).chain(start.0)),
        );
        let body = body_from(Duration::MAX, move |writer| {
            io::copy(&mut archive, writer)
                .map(drop)
                .inspect_err(|error| _ = failed.send((error.kind(), error.to_string())))
        });
        let query = [
            conversation,
            ("overwrite", flag(!overwrites.is_empty())),
            ("allowIncomplete", flag(self.allow_incomplete)),
        ];
        let answer = client
            .send(Method::POST, &path("restore", &query), "*/*", body)
            .await;
        bar.finish_and_clear();
        match failure.try_recv() {
            Ok((kind, why)) if kind != io::ErrorKind::BrokenPipe => {
                Err(anyhow!("it is cut short or damaged: {why}"))
            }
            _ => Ok(berth_client::read_json(answer?).await?),
        }
    }
}
