//! Makes awkward file trees from a seed, and compares trees. It shares no code with Berth's own walker.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    fs::{File, Permissions},
    hash::{DefaultHasher, Hasher},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink},
        },
    },
    path::PathBuf,
};

use fastrand::Rng;
use rustix::fs::{AtFlags, CWD, Mode, SeekFrom, Timespec, Timestamps, XattrFlags};

use crate::support::*;

/// Names that an engine, an archive format or a shell treats specially.
#[rustfmt::skip]
const NAMES: &[&[u8]] = &[
    b"dev", b"proc", b"sys", b".wh.x", b".wh..wh..opq", b"lost+found", b"manifest.json", b"notes.json", b"sha256",
    b"two\nlines", b"\n", b"\xff\xfe", b"caf\xc3\xa9", b"cafe\xcc\x81", b" ", b"-rf", b"...", b"back\\slash", b"*",
    b"\x1b[2J", b"a=b%25", &[b'n'; 100], &[b'n'; 101], &[b'\xe9'; 255],
];
const MODES: &[u32] = &[
    0o000, 0o111, 0o200, 0o400, 0o555, 0o644, 0o700, 0o777, 0o1777, 0o2750, 0o4755, 0o7777,
];
/// Around a tar block, a page and Berth's buffer.
const SIZES: &[usize] = &[0, 1, 511, 512, 513, 4096, 70_000, (256 << 10) + 1];
/// Before 1970, past 2038, and past what fits in the digits of a tar header.
const SECONDS: &[i64] = &[-86_400, -1, 0, 1_700_000_000, 4_000_000_000, 9_000_000_000];

/// An open folder. Paths through it stay short however deep it lies.
struct Folder(File);

impl Folder {
    fn open(path: &Path) -> Self {
        Self(File::open(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())))
    }

    fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }
}

/// Fills `tree` with entries that belong to the tree's owner, and that a run could have made.
pub fn make_awkward(tree: &Path, seed: u64) {
    let owner = fs::metadata(tree).unwrap();
    let mut maker = Maker {
        random: Rng::with_seed(seed),
        uid: owner.uid(),
        gid: owner.gid(),
        linkable: Vec::new(),
    };
    let top = Folder::open(tree);
    for name in NAMES {
        maker.any_entry(&top, OsStr::from_bytes(name), 3);
    }
    maker.long_path(&top, 20);
}

struct Maker {
    random: Rng,
    uid: u32,
    gid: u32,
    /// What a hard link can be made to.
    linkable: Vec<(Folder, OsString)>,
}

impl Maker {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn bytes(&mut self, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        self.random.fill(&mut bytes);
        bytes
    }

    fn any_entry(&mut self, parent: &Folder, name: &OsStr, levels: u32) {
        let path = parent.join(name);
        match self.random.u32(..10) {
            0..3 if levels > 0 => self.folder(&path, levels - 1),
            3 if !self.linkable.is_empty() => {
                let (folder, first) = &self.linkable[self.random.usize(..self.linkable.len())];
                return fs::hard_link(folder.join(first), path).unwrap();
            }
            4 => self.symbolic_link(&path),
            5 => rustix::fs::mkfifoat(CWD, &path, Mode::empty()).unwrap(),
            6 => self.sparse_file(&path),
            _ => {
                let size = self.pick(SIZES);
                fs::write(&path, self.bytes(size)).unwrap();
            }
        }
        self.set_metadata(&path);
        if !path.symlink_metadata().unwrap().is_dir() && self.linkable.len() < 20 {
            self.linkable
                .push((Folder::open(&parent.join(".")), name.into()));
        }
    }

    fn folder(&mut self, path: &Path, levels: u32) {
        fs::create_dir(path).unwrap();
        let folder = Folder::open(path);
        for name in NAMES {
            if self.random.u32(..4) == 0 {
                self.any_entry(&folder, OsStr::from_bytes(name), levels);
            }
        }
    }

    /// Folders within folders, each of which adds 250 bytes to the path.
    fn long_path(&mut self, parent: &Folder, levels: u32) {
        let path = parent.join("long ".repeat(50));
        if levels == 0 {
            self.folder(&path, 1);
        } else {
            fs::create_dir(&path).unwrap();
            let folder = Folder::open(&path);
            self.long_path(&folder, levels - 1);
            fs::write(folder.join("first"), "linked").unwrap();
            fs::hard_link(folder.join("first"), parent.join("linked from above")).unwrap();
            self.set_metadata(&folder.join("first"));
        }
        self.set_metadata(&path);
    }

    fn symbolic_link(&mut self, path: &Path) {
        let (name, longest) = (self.pick(NAMES), b"far/".repeat(1023));
        let target = self.pick(&[name, &longest, b"/etc", b"..", b"./nowhere//", b"/"]);
        symlink(OsStr::from_bytes(target), path).unwrap();
    }

    fn sparse_file(&mut self, path: &Path) {
        let (file, size) = (File::create(path).unwrap(), self.random.u64(1..1 << 34));
        file.set_len(size).unwrap();
        // A tar header has room for 4 stretches of data, and each further block for 21.
        for _ in 0..self.pick(&[0, 1, 4, 5, 25, 26, 60]) {
            let anywhere = self.random.u64(..size);
            let offset = self.pick(&[anywhere, anywhere, anywhere, anywhere, 0, size]);
            file.write_all_at(&self.bytes(100), offset).unwrap();
        }
    }

    fn set_metadata(&mut self, path: &Path) {
        let kind = path.symlink_metadata().unwrap().file_type();
        lchown(path, Some(self.uid), Some(self.gid)).unwrap();
        if kind.is_file() || kind.is_dir() {
            for _ in 0..self.random.u32(..3) {
                let suffix = self.pick(NAMES);
                let name = [b"user.", &suffix[..suffix.len().min(200)]].concat();
                let size = self.pick(&[0, 1, 90, 1000]);
                rustix::fs::setxattr(path, &name[..], &self.bytes(size), XattrFlags::empty())
                    .unwrap();
            }
        }
        if !kind.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(self.pick(MODES))).unwrap();
        }
        let fraction = self.random.i64(0..1_000_000_000);
        let time = Timespec {
            tv_sec: self.pick(SECONDS),
            tv_nsec: self.pick(&[0, 1, 999_999_999, fraction]),
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
}

/// All that a copy has to keep of each entry in a tree, by its path there.
#[derive(Clone)]
pub struct Listing(BTreeMap<PathBuf, String>);

impl Listing {
    /// Lists `tree`, less the entries at its top whose names start with `except`.
    pub fn of(tree: &Path, except: Option<&str>) -> Self {
        let mut lister = Lister {
            owner: fs::metadata(tree).unwrap().uid(),
            first_names: HashMap::new(),
            entries: BTreeMap::new(),
        };
        let top = Folder::open(tree);
        for name in names_in(&top) {
            if !except.is_some_and(|prefix| name.as_bytes().starts_with(prefix.as_bytes())) {
                lister.add(&top.join(&name), name.into());
            }
        }
        Self(lister.entries)
    }

    /// Fails at the first difference, and names it.
    #[track_caller]
    pub fn assert_same(&self, copy: &Self, what: &str) {
        for path in self.0.keys().chain(copy.0.keys()) {
            assert_eq!(self.0.get(path), copy.0.get(path), "{what}: {path:?}");
        }
    }

    /// Fails unless the seed has made every kind of awkward entry.
    #[track_caller]
    pub fn assert_awkward(&self) {
        let all: String = self.0.values().cloned().collect();
        assert_contains!(all, "mode 100000", "mode 40000", "mode 104755", "mode 12");
        assert_contains!(all, "a FIFO", "another name for", "a hole", "user.", "at -");
        assert!(self.0.keys().any(|path| path.as_os_str().len() > 4096));
    }
}

struct Lister {
    owner: u32,
    /// By inode.
    first_names: HashMap<u64, PathBuf>,
    entries: BTreeMap<PathBuf, String>,
}

impl Lister {
    fn add(&mut self, path: &Path, name: PathBuf) {
        let found = path.symlink_metadata().unwrap();
        assert_eq!(found.uid(), self.owner, "the owner of {name:?}");
        let first = self.first_names.entry(found.ino()).or_insert(name.clone());
        let content = if *first != name {
            format!("another name for {first:?}")
        } else if found.is_dir() {
            let folder = Folder::open(path);
            for child in names_in(&folder) {
                self.add(&folder.join(&child), name.join(&child));
            }
            "a folder".into()
        } else if found.is_symlink() {
            format!("a link to {:?}", fs::read_link(path).unwrap())
        } else if found.is_file() {
            describe_content(&File::open(path).unwrap())
        } else {
            "a FIFO".into()
        };
        let (mode, seconds, nanoseconds) = (found.mode(), found.mtime(), found.mtime_nsec());
        let attributes = user_attributes(path);
        let line = format!("mode {mode:o}, at {seconds} {nanoseconds}, {content}, {attributes:?}");
        self.entries.insert(name, line);
    }
}

fn names_in(folder: &Folder) -> Vec<OsString> {
    let entries = fs::read_dir(folder.join(".")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    names
}

/// The size, where the holes are, and a hash of the rest.
fn describe_content(file: &File) -> String {
    let size = file.metadata().unwrap().len();
    let (mut description, mut position) = (format!("{size} bytes"), 0);
    while let Ok(start) = rustix::fs::seek(file, SeekFrom::Data(position)) {
        if start > position {
            description += &format!(", a hole up to {start}");
        }
        position = rustix::fs::seek(file, SeekFrom::Hole(start)).unwrap();
        let (mut data, mut hash) = (vec![0; (position - start) as usize], DefaultHasher::new());
        file.read_exact_at(&mut data, start).unwrap();
        hash.write(&data);
        description += &format!(", {:x} up to {position}", hash.finish());
    }
    description
}

fn user_attributes(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let mut attributes = BTreeMap::new();
    for name in names[..length].split(|byte| *byte == 0) {
        if name.starts_with(b"user.") {
            let size = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
            attributes.insert(name.escape_ascii().to_string(), hex::encode(&value[..size]));
        }
    }
    attributes
}
