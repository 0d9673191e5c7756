//! The files of a build: those in its context that no ignore file leaves out.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use berth_specs::BuildSpec;
use globset::{GlobBuilder, GlobMatcher};
use walkdir::WalkDir;

/// The most files and folders in a context. Each is looked at before a turn that follows a quiet second.
const MAX_ENTRIES: usize = 50_000;

#[derive(Clone, Debug)]
pub enum Source {
    /// Carried inside the binary.
    BuiltIn(&'static str),
    /// On the host, and not followed if it is a link.
    Path(PathBuf),
}

/// Each file by its name in the context, and the name of the Containerfile among them.
pub fn files(build: &BuildSpec, home: &Path) -> io::Result<(BTreeMap<String, Source>, String)> {
    let named = |path: &Path, error: io::Error| {
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    };
    let follow = |path: PathBuf| path.canonicalize().map_err(|error| named(&path, error));
    let mut containerfile = "Containerfile".to_owned();
    let mut files = BTreeMap::new();
    match &build.context {
        None => files.extend(
            crate::images::sources::SOURCES
                .iter()
                .map(|(name, text)| (name.to_string(), Source::BuiltIn(text))),
        ),
        Some(context) => {
            let root = follow(context.expand(home))?;
            let usual = if !root.join(&containerfile).exists() && root.join("Dockerfile").exists() {
                "Dockerfile"
            } else {
                "Containerfile"
            };
            let given = Path::new(build.containerfile.as_deref().unwrap_or(usual));
            walk(&root, &Ignore::read(&root, given)?, &mut files)?;
            // It may be ignored, a link, or outside the context, and is an input all the same.
            let inside = given
                .components()
                .all(|part| matches!(part, std::path::Component::Normal(_)));
            containerfile = if inside {
                given.display().to_string()
            } else {
                ".berth.Containerfile".into()
            };
            files.insert(
                containerfile.clone(),
                Source::Path(follow(root.join(given))?),
            );
        }
    }
    if let Some(bundle) = &build.ca_bundle {
        files.insert(
            crate::images::sources::CA_BUNDLE.into(),
            Source::Path(follow(bundle.expand(home))?),
        );
    }
    Ok((files, containerfile))
}

fn walk(root: &Path, ignore: &Ignore, files: &mut BTreeMap<String, Source>) -> io::Result<()> {
    let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    let may_count = |entry: &walkdir::DirEntry| {
        ignore.has_exceptions() || !ignore.leaves_out(&relative(entry.path()))
    };
    for entry in WalkDir::new(root)
        .min_depth(1)
        .into_iter()
        .filter_entry(may_count)
    {
        let entry = entry?;
        let (name, kind) = (relative(entry.path()), entry.file_type());
        // The ignore files have had their say. An engine must not apply another one on top.
        let is_ignore_file = Ignore::FILES.iter().any(|file| name == Path::new(file));
        if (kind.is_file() || kind.is_dir() || kind.is_symlink())
            && !is_ignore_file
            && !ignore.leaves_out(&name)
        {
            files.insert(
                name.to_string_lossy().into_owned(),
                Source::Path(entry.into_path()),
            );
        }
        if files.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!(
                "{} holds more than {MAX_ENTRIES} files; add a .containerignore",
                root.display()
            )));
        }
    }
    Ok(())
}

/// Patterns start at the context's root, cover all that lies under a match, and the last match wins.
struct Ignore(Vec<(GlobMatcher, bool)>);

impl Ignore {
    const FILES: [&str; 2] = [".containerignore", ".dockerignore"];
    /// Opening a file in an editor must not make the image stale.
    const EDITORS: &str = "**/.*.sw?\n**/*~\n**/.#*\n**/#*#";

    fn read(root: &Path, containerfile: &Path) -> io::Result<Self> {
        let own = Self::FILES.map(|ending| format!("{}{ending}", containerfile.display()));
        let found = own
            .iter()
            .map(String::as_str)
            .chain(Self::FILES)
            .map(|file| root.join(file))
            .find(|file| file.exists());
        let text = found
            .map(fs::read_to_string)
            .transpose()?
            .unwrap_or_default();
        Self::parse(&format!(
            "{}\n{}",
            Self::EDITORS,
            text.trim_start_matches('\u{feff}')
        ))
    }

    fn parse(text: &str) -> io::Result<Self> {
        let rule = |line: &str| {
            let (pattern, ignores) = line
                .strip_prefix('!')
                .map_or((line, true), |pattern| (pattern.trim(), false));
            let parts: Vec<&str> = pattern
                .split('/')
                .filter(|part| !part.is_empty() && *part != ".")
                .collect();
            // Braces mean nothing in an ignore file.
            let pattern = parts.join("/").replace('{', "[{]").replace('}', "[}]");
            Ok((
                GlobBuilder::new(&pattern)
                    .literal_separator(true)
                    .build()
                    .map_err(io::Error::other)?
                    .compile_matcher(),
                ignores,
            ))
        };
        let lines = text.lines().map(str::trim);
        lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(rule)
            .collect::<io::Result<_>>()
            .map(Self)
    }

    fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, ignores)| !ignores)
    }

    fn leaves_out(&self, path: &Path) -> bool {
        let covers = |pattern: &GlobMatcher| {
            path.ancestors()
                .any(|it| !it.as_os_str().is_empty() && pattern.is_match(it))
        };
        self.0
            .iter()
            .rfind(|(pattern, _)| covers(pattern))
            .is_some_and(|(_, ignores)| *ignores)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ignore_files_follow_the_engines_rules() {
        let ignore =
            Ignore::parse("# notes\r\n*.md\r\n!README.md\n/build/\n**/*.log\ndocs\n!docs/keep\n")
                .unwrap();
        let left_out = [
            "a.md",
            "build",
            "build/x/y",
            "a.log",
            "x/y/a.log",
            "docs/other",
        ];
        let kept = [
            "README.md",
            "sub/a.md",
            "sub/build",
            "docs/keep",
            "docs/keep/x",
            "notes",
        ];
        assert_eq!(
            left_out.map(|path| ignore.leaves_out(path.as_ref())),
            [true; 6]
        );
        assert_eq!(
            kept.map(|path| ignore.leaves_out(path.as_ref())),
            [false; 6]
        );
    }
}
