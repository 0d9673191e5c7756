//! Copies one thread's Claude Code and Codex history from one HOME to another, and nothing else.
//!
//! Claude Code keeps a session in `~/.claude/projects/KEY/ID.jsonl` and `ID/`, where the key is made from
//! the working folder. Codex keeps one in `~/.codex/sessions/YYYY/MM/DD/rollout-TIME-ID.jsonl`. In between
//! they travel as a tar archive, under `claude/` and `codex/`. Either HOME may be hostile, so no link is
//! followed, and the receiving side takes only the names that it expects.

use std::{
    ffi::OsStr,
    io::{self, Read, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, FileType, linkat, renameat, statat},
    io::Errno,
};

use crate::files::{
    self, ArchiveReader, ArchiveWriter, Kind, Pass, Sink, TreeReader, TreeWriter, file_beneath,
    folder_beneath, make_beneath, open_root,
};

const CODEX: &str = ".codex/sessions";
/// The most history that is carried.
pub const MAX_SIZE: u64 = 1 << 30;

/// One side of a carry. A session's id is empty if the thread has none.
pub struct Side<'a> {
    pub home: &'a Path,
    pub working_folder: &'a Path,
    pub claude: &'a str,
    pub codex: &'a str,
}

impl Side<'_> {
    fn claude_folder(&self) -> io::Result<PathBuf> {
        let letter = |c: char| {
            if c.is_ascii_alphanumeric() {
                c.to_string()
            } else {
                "-".repeat(c.len_utf16())
            }
        };
        let key: String = self
            .working_folder
            .to_string_lossy()
            .chars()
            .map(letter)
            .collect();
        match key.len() {
            ..=200 => Ok(Path::new(".claude/projects").join(key)),
            _ => Err(io::Error::other(
                "the working folder's path is too long for Claude Code to name its history by",
            )),
        }
    }

    /// Whether `path` in the archive is part of this thread's history.
    fn owns(&self, path: &Path) -> bool {
        let parts: Vec<&str> = path.iter().filter_map(OsStr::to_str).collect();
        let is_date = |part: &&str| part.bytes().all(|byte| byte.is_ascii_digit());
        match parts[..] {
            ["claude", name] if !self.claude.is_empty() => {
                name.strip_suffix(".jsonl").unwrap_or(name) == self.claude
            }
            ["claude", folder, ..] => folder == self.claude,
            ["codex", year, month, day, name] if !self.codex.is_empty() => {
                [year, month, day].iter().all(is_date)
                    && name.starts_with("rollout-")
                    && name.ends_with(&format!("-{}.jsonl", self.codex))
            }
            _ => false,
        }
    }

    pub fn export(&self, to: impl Write) -> io::Result<()> {
        let (home, mut archive) = (open_root(self.home)?, ArchiveWriter::new(to));
        let mut add = |parent: &OwnedFd, name: &OsStr, path: &Path| {
            TreeReader::default()
                .read_in(parent, name, path, Pass::Plain, &mut archive)?
                .into_result()
        };
        let missing = |agent: &str, why: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot read the {agent} session: {why}"))
        };
        if !self.claude.is_empty() {
            let (folder, transcript) = (self.claude_folder()?, format!("{}.jsonl", self.claude));
            file_beneath(&home, &folder.join(&transcript))
                .map_err(|why| missing("Claude Code", &why))?;
            let folder = folder_beneath(&home, &folder)?;
            add(
                &folder,
                transcript.as_ref(),
                &Path::new("claude").join(&transcript),
            )?;
            if statat(&folder, self.claude, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
                add(
                    &folder,
                    self.claude.as_ref(),
                    &Path::new("claude").join(self.claude),
                )?;
            }
        }
        if !self.codex.is_empty() {
            let mut any = false;
            let sessions =
                folder_beneath(&home, CODEX.as_ref()).map_err(|why| missing("Codex", &why))?;
            files::walk(&sessions, ".".as_ref(), "codex".as_ref(), &mut |found| {
                if found.kind() == FileType::RegularFile && self.owns(found.path) {
                    any = true;
                    add(found.parent, found.name, found.path)?;
                }
                Ok(true)
            })?;
            any.then_some(())
                .ok_or_else(|| missing("Codex", &"it has no file"))?;
        }
        archive.finish().map(drop)
    }

    /// Everything is received and checked beside HOME's own files before the first of them is replaced.
    pub fn import(&self, from: impl Read) -> io::Result<()> {
        let (home, staging) = (
            open_root(self.home)?,
            format!(".berth-carry-{}", fastrand::u64(..)),
        );
        let imported = self
            .stage(&home, &staging, from)
            .and_then(|staged| self.move_in(&home, staging.as_ref(), staged));
        files::remove(&self.home.join(staging)).ok();
        imported
    }

    fn stage(&self, home: &OwnedFd, staging: &str, from: impl Read) -> io::Result<Vec<PathBuf>> {
        make_beneath(home, staging.as_ref())?;
        let mut writer = TreeWriter::merging(home.try_clone()?, staging, 0);
        let (mut archive, mut staged, mut size) = (ArchiveReader::new(from), Vec::new(), 0u64);
        while let Some(entry) = archive.next_entry()? {
            let path = entry.path.clone();
            let file_size = if let Kind::File { size, .. } = entry.kind {
                Some(size)
            } else {
                None
            };
            size = size
                .saturating_add(file_size.unwrap_or(0))
                .saturating_add(4096);
            if !self.owns(&path) {
                return Err(io::Error::other(format!(
                    "{} is not part of this thread's history",
                    path.display()
                )));
            } else if size > MAX_SIZE {
                return Err(io::Error::other(format!(
                    "the history is larger than {} GiB",
                    MAX_SIZE >> 30
                )));
            } else if file_size.is_some() {
                writer.add(&entry, &mut archive)?;
                staged.push(path);
            }
        }
        let has = |agent: &str, id: &str| {
            id.is_empty()
                || staged.iter().any(|it| {
                    it.starts_with(agent) && it.to_string_lossy().ends_with(&format!("{id}.jsonl"))
                })
        };
        if has("claude", self.claude) && has("codex", self.codex) {
            Ok(staged)
        } else {
            Err(io::Error::other("the history did not arrive whole"))
        }
    }

    fn move_in(&self, home: &OwnedFd, staging: &Path, mut staged: Vec<PathBuf>) -> io::Result<()> {
        // A transcript moves last, so that it never refers to a file that is not there.
        staged.sort_by_key(|path| std::cmp::Reverse(path.components().count()));
        let mut moves = Vec::new();
        for path in &staged {
            let inner = |top| path.strip_prefix(top).unwrap_or(path);
            let to = if path.starts_with("codex") {
                Path::new(CODEX).join(inner("codex"))
            } else {
                self.claude_folder()?.join(inner("claude"))
            };
            let named = |why: io::Error| {
                io::Error::other(format!("cannot write ~/{}: {why}", to.display()))
            };
            let (folder, name) = files::split(&to)?;
            let folder = make_beneath(home, folder).map_err(named)?;
            keep_if_it_differs(&folder, name, file_beneath(home, &staging.join(path))?)
                .map_err(named)?;
            moves.push((staging.join(path), to));
        }
        for (from, to) in moves {
            let ((from, old), (to, new)) = (files::split(&from)?, files::split(&to)?);
            renameat(
                folder_beneath(home, from)?,
                old,
                folder_beneath(home, to)?,
                new,
            )?;
        }
        Ok(())
    }
}

/// Gives a file that is about to be replaced a second name, unless `new` only adds to it.
fn keep_if_it_differs(folder: &OwnedFd, name: &OsStr, new: std::fs::File) -> io::Result<()> {
    if statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).err() == Some(Errno::NOENT) {
        return Ok(());
    }
    let mut new = io::BufReader::new(new).bytes().map_while(Result::ok);
    if !io::BufReader::new(file_beneath(folder, name.as_ref())?)
        .bytes()
        .all(|old| old.is_ok_and(|old| Some(old) == new.next()))
    {
        linkat(
            folder,
            name,
            folder,
            format!("{}.replaced-{:08x}", name.display(), fastrand::u32(..)),
            AtFlags::empty(),
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn side<'a>(home: &'a Path, working_folder: &'a str) -> Side<'a> {
        Side {
            home,
            working_folder: working_folder.as_ref(),
            claude: "aa",
            codex: "",
        }
    }

    fn write(path: PathBuf, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn history_that_would_be_lost_is_kept_under_another_name() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let folder = to.path().join(".claude/projects/-b");
        write(folder.join("aa.jsonl"), "1");
        for (text, files) in [("12", 1), ("3", 2)] {
            write(from.path().join(".claude/projects/-a/aa.jsonl"), text);
            let mut archive = Vec::new();
            side(from.path(), "/a").export(&mut archive).unwrap();
            side(to.path(), "/b").import(&archive[..]).unwrap();
            assert_eq!(
                (
                    fs::read_to_string(folder.join("aa.jsonl")).unwrap(),
                    fs::read_dir(&folder).unwrap().count()
                ),
                (text.into(), files)
            );
        }
    }

    #[test]
    fn an_archive_with_anything_else_in_it_changes_nothing() {
        for other in [
            "claude/bb.jsonl",
            "claude/memory/notes.md",
            "codex/2027/01/02/rollout-x-.jsonl",
            ".bashrc",
        ] {
            let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
            write(from.path().join("file"), "text");
            let mut archive = ArchiveWriter::new(Vec::new());
            for path in ["claude/aa.jsonl", other] {
                TreeReader::default()
                    .read(
                        &from.path().join("file"),
                        path.as_ref(),
                        Pass::Plain,
                        &mut archive,
                    )
                    .unwrap();
            }
            assert!(
                side(to.path(), "/b")
                    .import(&archive.finish().unwrap()[..])
                    .is_err()
            );
            assert_eq!(fs::read_dir(to.path()).unwrap().count(), 0, "{other}");
        }
    }
}
