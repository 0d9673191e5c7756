//! The digest of everything that goes into a build.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_host::{
    blocking,
    files::Stamp,
    hashing::{Hashed, digest},
};
use berth_specs::{Catalog, ClusterSpec, ImageRef, Reason, Refusal, json::to_json};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{
    Recipe, containerfile,
    context::{self, Source},
};

/// How many inputs a build's label names one by one.
const MAX_NAMED: usize = 200;
/// How long a chain of Image records that build on each other may be.
const MAX_CHAIN: usize = 16;

#[derive(Clone, Debug)]
pub struct Inputs {
    pub recipe: Recipe,
    /// The Containerfile's name in the context.
    pub containerfile: String,
    /// The bases that Image records build. Their digests are among this one's inputs.
    pub own_bases: Vec<Inputs>,
    foreign_bases: Vec<ImageRef>,
    files: BTreeMap<String, Source>,
    hashes: BTreeMap<String, String>,
}

/// Hashes files, and reads none again that has not changed.
#[derive(Default)]
pub struct Hasher(Mutex<HashMap<PathBuf, (Stamp, String)>>);

impl Hasher {
    pub fn inputs(
        &self,
        recipe: &Recipe,
        catalog: &Catalog,
        home: &Path,
    ) -> Result<Inputs, Refusal> {
        self.gather(recipe, catalog, home, 0).map_err(|error| {
            let message = format!(
                "cannot read the build inputs of image {}: {error}",
                recipe.reference
            );
            Refusal::new(Reason::ImageStale, message).remedy(format!(
                "Correct image/{}, then run: berth image build",
                recipe.name
            ))
        })
    }

    pub async fn in_background(
        self: Arc<Self>,
        recipe: Recipe,
        catalog: Catalog,
        home: PathBuf,
    ) -> Result<Inputs, Refusal> {
        blocking(move || self.inputs(&recipe, &catalog, &home)).await
    }

    fn gather(
        &self,
        recipe: &Recipe,
        catalog: &Catalog,
        home: &Path,
        depth: usize,
    ) -> io::Result<Inputs> {
        if depth > MAX_CHAIN {
            return Err(io::Error::other(
                "Image records build on each other in a circle",
            ));
        }
        let (files, containerfile) = context::files(&recipe.build, home)?;
        let mut hashes = BTreeMap::new();
        for (name, source) in &files {
            hashes.insert(
                name.clone(),
                self.hash(source)
                    .map_err(|error| io::Error::other(format!("{name}: {error}")))?,
            );
        }
        hashes.extend(
            recipe
                .args
                .iter()
                .map(|(name, value)| (format!("argument {name}"), digest(&[value]))),
        );
        hashes.insert(
            "choice of Containerfile".into(),
            digest(&[&containerfile, &recipe.reference]),
        );

        let text = match &files[&containerfile] {
            Source::BuiltIn(text) => text.to_string(),
            Source::Path(path) => String::from_utf8_lossy(&fs::read(path)?).into_owned(),
        };
        let (mut own_bases, mut foreign_bases) = (Vec::new(), Vec::new());
        let bases = containerfile::bases(&text, &recipe.args);
        for base in bases.map_err(|why| io::Error::other(format!("{containerfile}: {why}")))? {
            match Recipe::find(catalog, &base) {
                Some(recipe) => own_bases.push(self.gather(&recipe, catalog, home, depth + 1)?),
                None => foreign_bases.push(base),
            }
        }
        hashes.extend(own_bases.iter().map(|base| {
            (
                format!("base image {}", base.recipe.reference),
                base.digest(),
            )
        }));
        Ok(Inputs {
            recipe: recipe.clone(),
            containerfile,
            own_bases,
            foreign_bases,
            files,
            hashes,
        })
    }

    fn hash(&self, source: &Source) -> io::Result<String> {
        let path = match source {
            Source::BuiltIn(text) => return Ok(file_hash(Sha256::new_with_prefix(text), 0o644)),
            Source::Path(path) => path,
        };
        let found = fs::symlink_metadata(path)?;
        if found.is_symlink() {
            return Ok(digest(&["link", &fs::read_link(path)?.to_string_lossy()]));
        } else if found.is_dir() {
            return Ok(digest(&["folder"]));
        }
        let stamp = Stamp::of(&found, Duration::from_secs(2));
        if let Some((_, hash)) = self
            .0
            .lock()
            .get(path)
            .filter(|(known, _)| Some(*known) == stamp)
        {
            return Ok(hash.clone());
        }
        let mut hashed = Hashed::new(File::open(path)?);
        io::copy(&mut hashed, &mut io::sink())?;
        let hash = file_hash(hashed.into_hash(), mode(&found));
        self.0
            .lock()
            .extend(stamp.map(|stamp| (path.clone(), (stamp, hash.clone()))));
        Ok(hash)
    }
}

/// Modes count as they do in git, so that a checkout under another umask is the same input.
fn mode(found: &Metadata) -> u32 {
    if found.is_dir() || found.mode() & 0o100 != 0 {
        0o755
    } else {
        0o644
    }
}

fn file_hash(content: Sha256, mode: u32) -> String {
    hex::encode(content.chain_update(mode.to_be_bytes()).finalize())
}

impl Inputs {
    pub fn digest(&self) -> String {
        digest(&[&to_json(&self.hashes)])[..24].to_owned()
    }

    /// Every image beneath this one, and where the engine has it. A build remembers their ids.
    pub fn bases(&self) -> Vec<(&ImageRef, ImageRef)> {
        let foreign = self.foreign_bases.iter().map(|base| (base, base.clone()));
        let own = self
            .own_bases
            .iter()
            .map(|base| (&base.recipe.reference, base.tag()));
        foreign
            .chain(own)
            .chain(self.own_bases.iter().flat_map(Self::bases))
            .collect()
    }

    /// Where the build of exactly these inputs is kept.
    pub fn tag(&self) -> ImageRef {
        format!("{}{}", self.recipe.tag_prefix(), self.digest())
            .parse()
            .unwrap_or_else(|_| self.recipe.reference.clone())
    }

    /// The same in a cluster's registry. A reference's own registry need not be the operator's to trust.
    pub fn pushed_tag(&self, cluster: &ClusterSpec) -> Result<ImageRef, Refusal> {
        let refuse = |why: String| {
            let message = format!(
                "image {} cannot reach the cluster: {why}",
                self.recipe.reference
            );
            Refusal::new(Reason::ImageMissing, message)
                .remedy("Set cluster.registry in the Runtime")
        };
        let (registry, tag) = (
            cluster
                .registry
                .as_ref()
                .ok_or_else(|| refuse("no registry is named".into()))?,
            self.tag(),
        );
        let path = tag
            .split_once('/')
            .filter(|(first, _)| first.contains(['.', ':']))
            .map_or(&*tag, |(_, path)| path);
        let is_there = tag.starts_with(&format!("{registry}/"));
        if is_there {
            Ok(tag)
        } else {
            format!("{registry}/{path}").parse().map_err(refuse)
        }
    }

    /// Why no turn can be served: the image `is` stale, or the like.
    pub fn refusal(&self, reason: Reason, is: &str) -> Refusal {
        Refusal::new(reason, format!("image {} {is}", self.recipe.reference))
            .remedy(format!("Run: berth image build {}", self.recipe.name))
    }

    /// The same, given the summary of the last build if there was one.
    pub fn unbuilt(&self, last: Option<&BTreeMap<String, String>>) -> Refusal {
        match last {
            Some(last) => self.refusal(
                Reason::ImageStale,
                &format!("is stale ({})", self.changes(last)),
            ),
            None => self.refusal(Reason::ImageMissing, "has not been built"),
        }
    }

    /// A short hash for each input. In a large context, a folder at the top stands for all in it.
    pub fn summary(&self) -> BTreeMap<String, String> {
        let mut summary = BTreeMap::<String, String>::new();
        for (name, hash) in &self.hashes {
            let folder = name
                .split_once('/')
                .filter(|_| self.hashes.len() > MAX_NAMED && self.files.contains_key(name));
            let group = folder.map_or(name.as_str(), |(folder, _)| folder);
            let group = if summary.len() < 2 * MAX_NAMED || summary.contains_key(group) {
                group
            } else {
                "other files"
            };
            let entry = summary.entry(group.to_owned()).or_default();
            *entry = digest(&[entry, name, hash])[..8].to_owned();
        }
        summary
    }

    /// What differs from the build that had the summary `then`.
    fn changes(&self, then: &BTreeMap<String, String>) -> String {
        let now = self.summary();
        let names: BTreeSet<&String> = now.keys().chain(then.keys()).collect();
        let change = |name: &String| match (then.get(name), now.get(name)) {
            (None, _) => Some(format!("{name} added")),
            (_, None) => Some(format!("{name} removed")),
            (then, now) => (then != now).then(|| format!("{name} changed")),
        };
        let changes: Vec<String> = names.into_iter().filter_map(change).collect();
        match changes.split_at_checked(8) {
            Some((first, rest)) if !rest.is_empty() => {
                format!("{}, and {} more", first.join(", "), rest.len())
            }
            _ => changes.join(", "),
        }
    }

    /// Writes the context as a tar archive. Fails if a file is no longer what was hashed.
    pub fn pack(&self, to: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(io::BufWriter::new(to));
        for (name, source) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_uid(0);
            header.set_gid(0);
            header.set_mode(0o644);
            header.set_size(0);
            let content: Box<dyn Read> = match source {
                Source::BuiltIn(text) => {
                    header.set_size(text.len() as u64);
                    Box::new(text.as_bytes())
                }
                Source::Path(path) => {
                    let found = fs::symlink_metadata(path)?;
                    header.set_metadata_in_mode(&found, tar::HeaderMode::Deterministic);
                    if found.is_symlink() {
                        archive.append_link(&mut header, name, fs::read_link(path)?)?;
                        continue;
                    } else if found.is_dir() {
                        archive.append_data(&mut header, name, io::empty())?;
                        continue;
                    }
                    Box::new(File::open(path)?)
                }
            };
            let mut hashed = Hashed::new(content);
            archive.append_data(&mut header, name, &mut hashed)?;
            if file_hash(hashed.into_hash(), header.mode()?) != self.hashes[name] {
                return Err(io::Error::other(format!(
                    "{name} changed while it was being read; build again"
                )));
            }
        }
        archive.into_inner()?.flush()
    }
}
