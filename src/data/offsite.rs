//! Backups in a restic repository. Each is one restic snapshot, laid out as an [archive](super::archive) is, with
//! the stored values of Secrets in `secrets.json`. Everything here blocks.

use std::fs;
use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use berth_client::api::{self, RepositoryBackup, RepositoryRestore, Restored};
use berth_engines::Kept;
use berth_specs::{Key, Kind, Name, RepositoryName, Sender, Timestamp, json::to_json};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::{
    RestoreOptions, Storage,
    archive::{FORMAT, MANIFEST, Manifest, NOTES},
    backup::write_archive,
    snapshots::describe,
    tree::read_all,
};
use crate::repository::{Folder, Index, Rclone, Recorder, Repository, Shelf, Snapshot, Unlock};

const CONVERSATIONS: &str = "conversations";
const SECRETS: &str = "secrets.json";
const SCHEDULED: &str = "Scheduled";
/// What a folder may hold although it has no `config`.
const LEFT_BY_A_START: [&str; 6] = ["data", "index", "keys", "locks", "snapshots", "lost+found"];

/// Gives the recorder one conversation's trees, and returns what they lack.
type AddConversation<'a> = dyn FnMut(&Name, &Arc<Kept>, &mut Recorder) -> Result<Vec<String>> + 'a;

#[derive(Serialize, Deserialize)]
struct SecretValue {
    secret: Name,
    sender: Option<Sender>,
    value: String,
}

/// As restic reads such a file: less its byte-order mark and the space around it.
pub fn read_password(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file)
        .with_context(|| format!("cannot read the password in {}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

fn folder_of(name: &Name) -> PathBuf {
    Path::new(CONVERSATIONS).join(&**name)
}

impl Storage {
    fn shelf(&self, name: &RepositoryName) -> Result<Box<dyn Shelf>> {
        let Some(path) = name.folder(&self.layout.home) else {
            return Ok(Box::new(Rclone::start(
                name.remote().unwrap_or_default(),
                &self.layout.home,
            )?));
        };
        let parent = path.parent().unwrap_or(&path);
        ensure!(
            parent.is_dir(),
            "there is no folder {}; is its disk mounted?",
            parent.display()
        );
        let is_foreign = |entry: fs::DirEntry| {
            !LEFT_BY_A_START
                .iter()
                .any(|name| entry.file_name() == *name)
        };
        let has_others = fs::read_dir(&path).is_ok_and(|entries| entries.flatten().any(is_foreign));
        ensure!(
            !has_others || path.join("config").exists(),
            "{} is no repository, and holds other files",
            path.display()
        );
        Ok(Box::new(Folder {
            path,
            keep_free: self.keep_free(),
        }))
    }

    /// With a `retention`, it counts as scheduled, and scheduled ones that are older than that are removed.
    pub fn back_up_to_repository(
        &self,
        wanted: RepositoryBackup,
        retention: Option<Duration>,
    ) -> Result<api::Snapshot> {
        let _alone = self.offsite.lock();
        ensure!(!wanted.password.is_empty(), "the password is empty");
        if let Some(name) = &wanted.conversation {
            self.conversation(name)?
                .with_context(|| format!("Berth keeps nothing for {name}"))?;
        }
        let repository = Repository::open_or_create(
            self.shelf(&wanted.repository)?,
            Unlock::Password(wanted.password),
        )?;
        let mut own = repository.snapshots()?;
        own.retain(|it| it.install() == self.store.install);
        let subject = wanted.conversation.as_ref().map(ToString::to_string);
        let earlier = own
            .iter()
            .rfind(|it| it.details.subject.is_none() || it.details.subject == subject);

        let wait = wanted.wait.map_or(Duration::ZERO, |span| span.0);
        let mut draft =
            self.draft_backup(&repository, earlier, wanted.conversation.as_ref(), wait)?;
        draft.details.cause = if retention.is_some() {
            SCHEDULED
        } else {
            "Manual"
        }
        .into();
        draft.details.subject = subject;
        let saved = repository.save(draft, &self.store.install)?;
        if is_whole(&saved) {
            Handle::current().block_on(self.note_backup(&wanted.repository, saved.time()))?;
        }
        if let Some(retention) = retention {
            own.push(saved.clone());
            forget_old(&repository, &own, retention)
                .context("the backup is done, but old ones cannot be removed")?;
        }
        Ok(describe(&saved))
    }

    /// All conversations are read while they work. Those whose files changed meanwhile are then paused, one by
    /// one, while the changes are read.
    fn draft_backup(
        &self,
        repository: &Repository,
        earlier: Option<&Snapshot>,
        only: Option<&Name>,
        wait: Duration,
    ) -> Result<Snapshot> {
        let mut manifest = Handle::current().block_on(self.manifest(only))?;
        let secrets = self.secret_values(only, &mut manifest);
        let record = |earlier, add: &mut AddConversation| {
            repository.record(
                &repository.index()?,
                earlier,
                manifest.created,
                |recorder| {
                    let mut notes = Vec::new();
                    recorder.add_own_folder(CONVERSATIONS.as_ref())?;
                    for (name, identity) in &manifest.conversations {
                        let lacks = add(name, &self.store.kept.of(name, identity), recorder)?;
                        notes.extend(
                            lacks
                                .into_iter()
                                .chain(recorder.take_left_out())
                                .map(|lack| format!("{name}: {lack}")),
                        );
                    }
                    for (name, json) in [
                        (MANIFEST, to_json(&manifest)),
                        (NOTES, to_json(&notes)),
                        (SECRETS, to_json(&secrets)),
                    ] {
                        recorder.add_own_file(name.as_ref(), json.into_bytes())?;
                    }
                    Ok(notes)
                },
            )
        };
        let draft = record(earlier, &mut |name, kept, recorder| {
            self.record_conversation(name, kept, None, recorder)
        })?;
        if draft.details.lacks.is_empty() {
            return Ok(draft);
        }
        record(Some(&draft), &mut |name, kept, recorder| {
            if draft
                .details
                .lacks
                .iter()
                .any(|lack| lack.split(':').next() == Some(name))
            {
                return self.record_conversation(name, kept, Some(wait), recorder);
            }
            recorder.keep(&folder_of(name))?;
            Ok(Vec::new())
        })
    }

    /// With a `wait`, live work gets that long to end, and is then paused. Returns what is left out.
    fn record_conversation(
        &self,
        name: &Name,
        kept: &Arc<Kept>,
        wait: Option<Duration>,
        recorder: &mut Recorder,
    ) -> Result<Vec<String>> {
        let _in_use = self.in_use.of(&kept.folder).blocking_lock_owned();
        let kept = self.current(kept);
        let (mut trees, mut lacks) = self.open_trees(&kept, |part| Some(part.path(name)));
        recorder.add_own_folder(&folder_of(name))?;
        // A paused process may have a file mapped, and can then change it again with no trace.
        recorder.trusts_stamps = wait.is_none();
        lacks.extend(match wait {
            Some(wait) => self.read_paused(&kept, trees, "backup", wait, recorder)?,
            None => read_all(
                &mut trees,
                self.live_pass(&kept, Timestamp::now().0),
                recorder,
            )?,
        });
        Ok(lacks)
    }

    /// Only those that cannot be decrypted stay in the manifest's list of what is left out.
    fn secret_values(&self, only: Option<&Name>, manifest: &mut Manifest) -> Vec<SecretValue> {
        let (stored, needed) = (
            &self.store.secret_values,
            only.map(|name| self.store.catalog().needed_by(name)),
        );
        let mut values = Vec::new();
        manifest.values_left_out.clear();
        for api::StoredValue { secret, sender, .. } in stored.list() {
            if needed
                .as_ref()
                .is_none_or(|keys| keys.contains(&Key::new(Kind::Secret, &secret)))
            {
                match stored.get(&secret, sender.as_ref()) {
                    Some(Ok(value)) => values.push(SecretValue {
                        secret,
                        sender,
                        value,
                    }),
                    _ => drop(manifest.values_left_out.insert(secret)),
                }
            }
        }
        values
    }

    /// The backup is played into the same restore that an archive gets.
    pub fn restore_from_repository(&self, wanted: RepositoryRestore) -> Result<Restored> {
        let _alone = self.offsite.lock();
        let repository = Repository::open(
            self.shelf(&wanted.repository)?,
            Unlock::Password(wanted.password),
        )?;
        let only = wanted.conversation.as_ref();
        let is_meant = |it: &Snapshot| match wanted.snapshot.as_deref().filter(|id| *id != "latest")
        {
            Some(id) => it.is_called(id),
            None => {
                it.details.subject.is_none()
                    || it.details.subject.as_deref() == only.map(|name| &**name)
            }
        };
        let snapshot = repository.snapshots()?.into_iter().rfind(is_meant);
        let snapshot =
            snapshot.context("it holds no such backup; `restic snapshots` lists them")?;
        let name_it = |mut restored: Restored| {
            restored.notes.insert(
                0,
                format!("the backup is {}, of {}", snapshot.id(), snapshot.time()),
            );
            Restored {
                snapshot: Some(snapshot.id()),
                ..restored
            }
        };
        let index = repository.index()?;
        let mut manifest: Manifest = serde_json::from_slice(&index.read(&snapshot, MANIFEST)?)?;
        ensure!(
            manifest.format <= FORMAT,
            "a newer version of Berth wrote it"
        );
        if !wanted.confirm {
            return Ok(name_it(self.survey(&mut manifest, only)?.restored));
        }
        let secrets = serde_json::from_slice(&index.read(&snapshot, SECRETS)?)?;
        let options = RestoreOptions {
            only: only.cloned(),
            overwrite: wanted.overwrite,
            allow_incomplete: wanted.allow_incomplete,
        };
        let (reader, writer) = io::pipe()?;
        let restored = thread::scope(|scope| {
            let playing = scope.spawn(|| play(&index, &snapshot, &manifest, only, writer));
            let restored = self.restore(reader, &options);
            match playing
                .join()
                .map_err(|_| anyhow!("reading the repository has failed"))?
            {
                Err(error) if !is_broken_pipe(&error) => Err(error),
                _ => restored,
            }
        })?;
        self.restore_secret_values(secrets, only)?;
        Ok(name_it(restored))
    }

    /// A Secret that has a value here keeps its own, which may have been rotated or withdrawn since.
    fn restore_secret_values(&self, values: Vec<SecretValue>, only: Option<&Name>) -> Result<()> {
        let (stored, needed) = (
            &self.store.secret_values,
            only.map(|name| self.store.catalog().needed_by(name)),
        );
        let mut here = stored.list();
        here.retain(|it| matches!(stored.get(&it.secret, it.sender.as_ref()), Some(Ok(_))));
        for SecretValue {
            secret,
            sender,
            value,
        } in values
        {
            let is_needed = needed
                .as_ref()
                .is_none_or(|keys| keys.contains(&Key::new(Kind::Secret, &secret)));
            if is_needed && here.iter().all(|it| it.secret != secret) {
                Handle::current().block_on(stored.set(&secret, sender.as_ref(), &value))?;
            }
        }
        Ok(())
    }
}

fn is_whole(backup: &Snapshot) -> bool {
    backup.details.subject.is_none() && backup.details.lacks.is_empty()
}

fn forget_old(repository: &Repository, own: &[Snapshot], retention: Duration) -> Result<()> {
    let spared = own.iter().rposition(is_whole).unwrap_or(0);
    let is_old = |it: &&Snapshot| {
        it.details.cause == SCHEDULED && Timestamp::now().since(it.time()) > retention
    };
    let old: Vec<Snapshot> = own[..spared].iter().filter(is_old).cloned().collect();
    if old.is_empty() {
        return Ok(());
    }
    repository.forget(&old)?;
    repository.prune(true)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes a backup out as an archive.
fn play(
    index: &Index,
    backup: &Snapshot,
    manifest: &Manifest,
    only: Option<&Name>,
    to: impl Write,
) -> Result<()> {
    let all = index
        .child(&Index::root(backup), CONVERSATIONS)?
        .context("it holds no conversations")?;
    write_archive(manifest, to, |archive| {
        for conversation in index
            .children(&all)?
            .iter()
            .filter(|it| only.is_none_or(|only| **only == it.name))
        {
            for tree in index.children(conversation)? {
                index.replay(
                    &tree,
                    &Path::new(CONVERSATIONS)
                        .join(&conversation.name)
                        .join(&tree.name),
                    archive,
                )?;
            }
        }
        Ok(serde_json::from_slice(&index.read(backup, NOTES)?)?)
    })
}
