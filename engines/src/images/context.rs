//! The files of a build: those in its context that no ignore file leaves out.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use berth_specs::BuildSpec;
use walkdir::WalkDir;

use super::ignore::Ignore;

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
        let path = relative(entry.path());
        !ignore.leaves_out(&path) || ignore.may_keep_something_in(&path)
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
