//! Paths on the host and inside a container.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use crate::scalar::scalar;

/// Where a conversation's HOME is mounted.
pub const HOME: &str = "/home/agent";
/// Where Berth's own files are mounted.
pub const BERTH_MOUNTS: &str = "/.berth";

/// Whether one path is, or lies in, the other.
pub fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

/// Resolves `.` and `..` by spelling alone.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match (part, tidy.components().next_back()) {
            (Component::CurDir, Some(_)) | (Component::ParentDir, Some(Component::RootDir)) => {}
            (Component::ParentDir, Some(Component::Normal(last))) if last != "~" => {
                tidy.pop();
            }
            _ => tidy.push(part),
        }
    }
    tidy
}

/// A path on the host. In a stored record it is absolute, or starts with `~`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPath(PathBuf);

impl HostPath {
    /// Makes a relative path absolute, given the folder of the file that holds it.
    pub(crate) fn anchor(&mut self, folder: Option<&Path>) -> Result<(), String> {
        if self.0.is_relative() && !self.0.starts_with("~") {
            let folder = folder.ok_or_else(|| {
                format!("`{self}` is relative, and there is no file that it could be relative to")
            })?;
            self.0 = tidy(&folder.join(&self.0));
        }
        Ok(())
    }

    /// The path with `~` replaced by `home`.
    pub fn expand(&self, home: &Path) -> PathBuf {
        self.0
            .strip_prefix("~")
            .map_or_else(|_| self.0.clone(), |rest| tidy(&home.join(rest)))
    }

    /// Whether the spelling places this path in `folder`. Links are the daemon's to resolve.
    pub fn is_under(&self, folder: &Self) -> bool {
        self.0
            .strip_prefix(&folder.0)
            .is_ok_and(|rest| !rest.starts_with(".."))
    }
}

impl FromStr for HostPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.contains(char::is_control) {
            return Err(format!("{text:?} is not a path"));
        }
        if text.starts_with('$') || (text.starts_with('~') && !Path::new(text).starts_with("~")) {
            return Err(format!("`{text}` is not expanded; only `~/` is"));
        }
        Ok(Self(tidy(Path::new(text))))
    }
}

impl fmt::Display for HostPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

scalar!(HostPath, { "type": ["string", "number"], "pattern": "^(~$|~/|[^~$\\u0000-\\u001f])[^\\u0000-\\u001f]*$" });

/// Where a mount appears inside a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target(PathBuf);

impl Target {
    /// Berth or the kernel provides these. A mount may not lie in one, or hide one.
    const RESERVED: [&str; 8] = [
        HOME,
        BERTH_MOUNTS,
        "/proc",
        "/sys",
        "/dev",
        "/etc/passwd",
        "/etc/group",
        "/etc/hosts",
    ];

    pub fn as_path(&self) -> &Path {
        &self.0
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') || text.contains(char::is_control) {
            return Err(format!(
                "`{text}` is not an absolute path, such as `/mnt/handbook`"
            ));
        }
        let path = tidy(Path::new(text));
        match Self::RESERVED
            .iter()
            .find(|own| overlap(&path, Path::new(own)))
        {
            Some(own) => Err(format!(
                "`{text}` clashes with the container's own `{own}`; try a path under `/mnt`"
            )),
            None => Ok(Self(path)),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

scalar!(Target, {
    "type": "string",
    "pattern": format!(
        "^(?!({})(/|$))(?!/(home|etc)?/?$)/[^\\u0000-\\u001f]*$",
        Target::RESERVED.join("|").replace('.', r"\."),
    ),
});
