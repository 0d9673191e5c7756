//! Reads records from files and folders, keeping each one's place so that any fault can be shown there.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use serde_json::Value;
use walkdir::WalkDir;

use crate::{
    Catalog, Clash, Fault, Key, Problem, Record,
    yaml::{self, Node, Place},
};

/// The largest spec file, in bytes.
pub const MAX_FILE: u64 = 16 << 20;
/// The most faults that are reported for one record.
pub(crate) const MAX_FAULTS: usize = 10;
/// The same for one file, beyond which it is hardly a file of specs.
const MAX_PROBLEMS: usize = 10_000;

/// One YAML document's text, and where it stands in its file.
#[derive(Debug)]
struct Document {
    file: Arc<str>,
    lines_before: usize,
    text: String,
    /// These two are made for the first fault, so that valid records stay small and many faults stay cheap.
    line_starts: OnceLock<Vec<usize>>,
    records: OnceLock<Vec<Node>>,
}

impl Document {
    fn new(file: &Arc<str>, lines_before: usize, text: &str) -> Self {
        let (line_starts, records) = Default::default();
        Self {
            file: file.clone(),
            lines_before,
            text: text.to_owned(),
            line_starts,
            records,
        }
    }

    fn parse(&self, parts: &mut usize) -> Result<Vec<Node>, yaml::Error> {
        Ok(yaml::parse(&self.text, parts)?
            .into_iter()
            .flat_map(Node::into_records)
            .collect())
    }

    /// The characters of one line, counted from 1.
    fn line(&self, number: usize) -> impl Iterator<Item = char> {
        let after_breaks = self.text.match_indices('\n').map(|(offset, _)| offset + 1);
        let starts = self
            .line_starts
            .get_or_init(|| [0].into_iter().chain(after_breaks).collect());
        let rest = starts
            .get(number.saturating_sub(1))
            .map_or("", |&start| &self.text[start..]);
        rest.chars().take_while(|c| !matches!(c, '\r' | '\n'))
    }

    fn problem(&self, place: Place, message: String) -> Problem {
        Problem {
            file: self.file.to_string(),
            line: self.lines_before + place.line,
            column: place.column,
            message: message.chars().take(1000).collect(),
            source: self.line(place.line).take(200).collect(),
        }
    }
}

/// A record and the text that it came from.
#[derive(Clone, Debug)]
pub struct Sourced {
    pub record: Record,
    document: Arc<Document>,
    /// Which of the document's records it is.
    index: usize,
    line: usize,
}

impl Sourced {
    /// Places `fault` in the file.
    pub fn problem(&self, fault: &Fault) -> Problem {
        let records = self
            .document
            .records
            .get_or_init(|| self.document.parse(&mut 0).unwrap_or_default());
        let place = records[self.index].find(&fault.path);
        self.document
            .problem(place, format!("{}: {fault}", self.record.key()))
    }
}

/// Everything that some files hold, and everything that is wrong with them.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    pub records: Vec<Sourced>,
    pub problems: Vec<Problem>,
    /// Records that are named but could not be read. Referring to one is not a second fault.
    unread: HashSet<Key>,
}

impl Loaded {
    /// Reads files, every spec file under folders, and standard input for `-`.
    pub fn from_paths(paths: &[PathBuf]) -> Self {
        let mut loaded = Self::default();
        let mut seen = HashSet::new();
        for path in paths {
            if path == Path::new("-") {
                loaded.read("<stdin>", Ok(io::stdin()), None);
                continue;
            }
            let Found {
                files, problems, ..
            } = spec_files(path);
            loaded.problems.extend(problems);
            for file in &files {
                if paths.len() == 1 || seen.insert(std::path::absolute(file).ok()) {
                    loaded.add_file(file);
                }
            }
        }
        loaded.refuse_duplicates();
        loaded
    }

    /// Reads `path` as if it lay at `elsewhere`, so that two copies of one tree agree on relative paths.
    pub fn from_path_as(path: &Path, elsewhere: &Path) -> Self {
        let Found {
            files, problems, ..
        } = spec_files(path);
        let mut loaded = Self {
            problems,
            ..Self::default()
        };
        for file in &files {
            loaded.add_file_as(
                file,
                &elsewhere.join(file.strip_prefix(path).unwrap_or(file)),
            );
        }
        loaded.refuse_duplicates();
        loaded
    }

    pub fn add_file(&mut self, file: &Path) {
        self.add_file_as(file, file);
    }

    fn add_file_as(&mut self, file: &Path, place: &Path) {
        let folder = std::path::absolute(place)
            .ok()
            .and_then(|file| file.parent().map(Path::to_owned));
        self.read(&file.to_string_lossy(), File::open(file), folder.as_deref());
    }

    pub fn extend(&mut self, other: &Self) {
        self.records.extend_from_slice(&other.records);
        self.problems.extend_from_slice(&other.problems);
        self.unread.extend(other.unread.iter().cloned());
    }

    fn read(&mut self, file: &str, source: io::Result<impl Read>, folder: Option<&Path>) {
        let mut bytes = Vec::with_capacity(4096);
        match source.and_then(|source| source.take(MAX_FILE + 1).read_to_end(&mut bytes)) {
            Err(error) => self.problems.push(Problem::in_file(file, error)),
            Ok(size) if size as u64 > MAX_FILE => {
                self.problems.push(Problem::in_file(
                    file,
                    format!("larger than {} MiB; split it", MAX_FILE >> 20),
                ));
            }
            Ok(_) => self.add_bytes(file, &bytes, folder),
        }
    }

    /// Reads the content of one file. Relative paths in it start at `folder`.
    pub fn add_bytes(&mut self, file: &str, bytes: &[u8], folder: Option<&Path>) {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed || text.contains('\0') {
            return self
                .problems
                .push(Problem::in_file(file, "not UTF-8 text; save it as UTF-8"));
        }
        let (file, mut parts, most): (Arc<str>, _, _) =
            (file.into(), 0, self.problems.len() + MAX_PROBLEMS);
        for (lines_before, text) in split_documents(&text) {
            let document = Arc::new(Document::new(&file, lines_before, text));
            match document.parse(&mut parts) {
                Ok(nodes) => {
                    for (index, node) in nodes.iter().enumerate() {
                        if self.problems.len() >= most {
                            return self.problems.push(Problem::in_file(
                                &file,
                                "too many faults; the rest was not read",
                            ));
                        }
                        self.add_node(&document, index, node, folder);
                    }
                }
                Err((place, message)) => self.problems.push(document.problem(place, message)),
            }
            if parts > yaml::MAX_PARTS {
                return;
            }
        }
    }

    fn add_node(
        &mut self,
        document: &Arc<Document>,
        index: usize,
        node: &Node,
        folder: Option<&Path>,
    ) {
        let mut fault = match Record::from_value(node.to_value(), folder) {
            Ok(record) => {
                let line = document.lines_before + node.place.line;
                return self.records.push(Sourced {
                    record,
                    document: document.clone(),
                    index,
                    line,
                });
            }
            Err(fault) => fault,
        };
        let mut value = node.to_value();
        let kind = value["kind"].as_str().and_then(|kind| kind.parse().ok());
        let name = value["metadata"]["name"]
            .as_str()
            .and_then(|name| name.parse().ok());
        self.unread
            .extend(kind.zip(name).map(|(kind, name)| Key { kind, name }));

        for _ in 0..MAX_FAULTS {
            self.problems
                .push(document.problem(node.find(&fault.path), fault.to_string()));
            let Some(next) = next_fault(&mut value, &fault, folder) else {
                break;
            };
            fault = next;
        }
    }

    /// Reports every second record of one kind and name, and keeps the first.
    pub fn refuse_duplicates(&mut self) {
        let mut first = HashMap::new();
        self.records
            .retain(|sourced| match first.entry(sourced.record.key()) {
                Entry::Vacant(entry) => {
                    entry.insert((sourced.document.file.clone(), sourced.line));
                    true
                }
                Entry::Occupied(entry) => {
                    let (file, line) = entry.get();
                    let why = format!("already declared at {file}:{line}");
                    self.problems
                        .push(sourced.problem(&Fault::at("metadata.name", why)));
                    false
                }
            });
    }

    /// Checks the records against each other, as if they were all that the daemon had.
    pub fn validate(&mut self) -> Catalog {
        let catalog: Catalog = self
            .records
            .iter()
            .map(|sourced| sourced.record.clone())
            .collect();
        let mut clashes = catalog.check_all_but(&self.unread);
        clashes.extend(
            catalog
                .iter()
                .filter_map(|record| catalog.ignored_allow_list(record)),
        );
        let placed = self.place(&clashes);
        self.problems.extend(placed);
        self.problems.sort();
        catalog
    }

    /// Shows each clash where its record was written, if that was in these files.
    pub fn place(&self, clashes: &[Clash]) -> Vec<Problem> {
        if clashes.is_empty() {
            return Vec::new();
        }
        let sources: HashMap<Key, &Sourced> = self
            .records
            .iter()
            .map(|it| (it.record.key(), it))
            .collect();
        let place = |clash: &Clash| match sources.get(&clash.key) {
            Some(sourced) => sourced.problem(&clash.fault),
            None => Problem::in_file(&clash.key.to_string(), &clash.fault),
        };
        clashes.iter().map(place).collect()
    }
}

/// Drops the faulty field to find the next fault. A field that is then missing is no news.
fn next_fault(record: &mut Value, fault: &Fault, folder: Option<&Path>) -> Option<Fault> {
    if fault.path.len() < 2 {
        return None;
    }
    remove(record, &fault.path)?;
    match Record::from_value(record.clone(), folder).err()? {
        next if next.message.starts_with("missing field") => next_fault(record, &next, folder),
        next => Some(next),
    }
}

fn remove(value: &mut Value, path: &[String]) -> Option<Value> {
    match (value, path) {
        (Value::Object(fields), [last]) => fields.shift_remove(last),
        (Value::Object(fields), [first, rest @ ..]) => remove(fields.get_mut(first)?, rest),
        // The whole list goes, or later items would be reported at the wrong position.
        (list @ Value::Array(_), [_]) => Some(std::mem::replace(list, Value::Array(Vec::new()))),
        (Value::Array(items), [first, rest @ ..]) => {
            remove(items.get_mut(first.parse::<usize>().ok()?)?, rest)
        }
        _ => None,
    }
}

/// Cuts `text` at each `---`, so that a syntax error hides no later document. YAML allows that marker
/// nowhere else, not even inside a quoted scalar.
fn split_documents(text: &str) -> Vec<(usize, &str)> {
    let mut documents = Vec::new();
    let (mut start, mut first_line, mut offset) = (0, 0, 0);
    let mut has_content = false;
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let marker = line
            .strip_prefix("---")
            .is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        if (marker || line.starts_with("%YAML ")) && has_content {
            documents.push((first_line, &text[start..offset]));
            (start, first_line, has_content) = (offset, index, false);
        }
        has_content |= !line.starts_with(['%', '#']) && !line.trim().is_empty();
        offset += line.len();
    }
    documents.push((first_line, &text[start..]));
    documents
}

/// A folder that holds this file is not searched for specs.
pub const IGNORE_MARKER: &str = ".berthignore";

/// What a search for spec files has found.
#[derive(Debug, Default)]
pub struct Found {
    pub files: Vec<PathBuf>,
    /// The folders that were searched.
    pub folders: Vec<PathBuf>,
    /// Those of the files that are links.
    pub links: Vec<PathBuf>,
    pub problems: Vec<Problem>,
}

/// `path` itself if it is a file, else the YAML and JSON files under it, in name order.
///
/// Hidden files, editors' backups and build contexts are not specs.
pub fn spec_files(path: &Path) -> Found {
    let skipped = |entry: &walkdir::DirEntry| {
        let holds = |name: &&str| entry.path().join(name).exists();
        let is_context = || {
            entry.file_type().is_dir()
                && ["Containerfile", "Dockerfile", IGNORE_MARKER]
                    .iter()
                    .any(holds)
        };
        entry.depth() > 0 && (is_hidden(entry.path()) || is_context())
    };
    let mut found = Found::default();
    for entry in WalkDir::new(path)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|it| !skipped(it))
    {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => found.folders.push(entry.into_path()),
            Ok(entry)
                if entry.depth() == 0
                    || (entry.file_type().is_file() && is_spec_file(entry.path())) =>
            {
                found
                    .links
                    .extend(entry.path_is_symlink().then(|| entry.path().to_owned()));
                found.files.push(entry.into_path());
            }
            Ok(_) => {}
            Err(error) => {
                let at = error.path().unwrap_or(path);
                let may_hold_specs = is_spec_file(at) || at.is_dir() || at.extension().is_none();
                // Editors leave hidden, dangling links as lock files.
                if at == path || (may_hold_specs && !is_hidden(at)) {
                    let why = error
                        .io_error()
                        .map_or_else(|| error.to_string(), ToString::to_string);
                    found
                        .problems
                        .push(Problem::in_file(&at.to_string_lossy(), why));
                }
            }
        }
    }
    found
}

fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.to_string_lossy().starts_with(['.', '#', '~']))
}

fn is_spec_file(path: &Path) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    [".yaml", ".yml", ".json"]
        .iter()
        .any(|ending| name.ends_with(ending))
        && !name.ends_with("schema.json")
}
