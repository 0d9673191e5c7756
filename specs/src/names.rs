//! Names and references, each checked once, where it is read.

use std::fmt;

use crate::scalar::{checked_text, keywords};

keywords!(
    /// A kind of record that people write.
    Kind { Runtime = "Runtime", Profile = "Profile", Image = "Image", Secret = "Secret", Connector = "Connector", Conversation = "Conversation" }
);

/// What identifies a record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    pub name: Name,
}

impl Key {
    pub fn new(kind: Kind, name: &Name) -> Self {
        Self {
            kind,
            name: name.clone(),
        }
    }

    pub fn runtime() -> Self {
        Self::new(Kind::Runtime, &Name::runtime())
    }
}

impl std::str::FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text
            .split_once('/')
            .ok_or_else(|| format!("`{text}` is not KIND/NAME"))?;
        Ok(Self {
            kind: kind.parse()?,
            name: name.parse()?,
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.kind.as_str().to_lowercase(), self.name)
    }
}

checked_text!(
    /// A DNS label.
    Name,
    check_name,
    { "type": ["string", "integer"], "minimum": 0, "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$" }
);

impl Name {
    /// The name of the one Runtime.
    pub fn runtime() -> Self {
        Self("default".into())
    }

    /// The closest thing to `text` that is a DNS label of at most `length` characters. May be empty.
    pub fn slug(text: &str, length: usize) -> String {
        let words = text
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty());
        let mut slug = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
        slug.truncate(length);
        slug.trim_end_matches('-').to_owned()
    }

    /// A name that reads like `text` and ends in `suffix`, which is lowercase letters and digits.
    pub fn with_suffix(text: &str, suffix: &str) -> Self {
        let start = Self::slug(text, 62 - suffix.len());
        let name = Self::slug(&format!("{start}-{suffix}"), 63);
        name.parse().expect("a slug that is not empty is a name")
    }
}

fn check_name(text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&text.len()) && text.chars().all(allowed) && text.trim_matches('-') == text
    {
        return Ok(());
    }
    let rule = format!(
        "`{text}` is not a valid name: use up to 63 lowercase letters, digits and inner hyphens"
    );
    match Name::slug(text, 63).as_str() {
        "" => Err(rule),
        slug => Err(format!("{rule}; did you mean `{slug}`?")),
    }
}

checked_text!(
    /// A platform's own id for a conversation or a thread.
    PlatformId,
    |text: &str| match text.chars().count() {
        1..=1024 if !text.contains('\0') => Ok(()),
        _ => Err("an id has 1 to 1024 characters, none of them NUL".to_owned()),
    },
    { "type": ["string", "number", "boolean"], "minLength": 1, "maxLength": 1024, "pattern": "^[^\\u0000]*$" }
);

checked_text!(
    /// A person, as `PLATFORM:USER`.
    Sender,
    |text: &str| match text.split_once(':') {
        Some((platform, user)) if check_name(platform).is_ok() && is_word(user) && user.len() <= 256 => Ok(()),
        _ => Err(format!("`{text}` is not PLATFORM:USER, such as `slack:U024BE7LH`")),
    },
    { "type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?:[!-~]{1,256}$" }
);

impl Sender {
    pub fn platform(&self) -> &str {
        self.split(':').next().unwrap_or_default()
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic())
}

fn is_made_of(text: &str, punctuation: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

checked_text!(
    /// The name of an environment variable or a build argument.
    EnvName,
    |text: &str| match text.chars().next() {
        Some(first) if !first.is_ascii_digit() && is_made_of(text, "_.-") => Ok(()),
        _ => Err(format!("`{text}` is not a variable name: use letters, digits and `_`, and no digit first")),
    },
    { "type": "string", "pattern": "^[A-Za-z_.-][A-Za-z0-9_.-]*$" }
);

checked_text!(
    /// The key of a label or an annotation.
    LabelKey,
    |text: &str| match text.len() {
        1..=317 if is_made_of(text, "-_./") => Ok(()),
        _ => Err(format!("`{text}` is not a label key: use letters, digits and `-_./`")),
    },
    { "type": "string", "pattern": "^[A-Za-z0-9_./-]{1,317}$" }
);

checked_text!(
    /// An image reference, as the engine understands it.
    ImageRef,
    check_image,
    {
        "type": "string",
        "maxLength": 512,
        "pattern": "^([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?/)?([a-z0-9][a-z0-9._-]*/)*[a-z0-9][a-z0-9._-]*(:[A-Za-z0-9_][A-Za-z0-9._-]*)?(@sha256:[0-9a-f]{64})?$",
    }
);

impl ImageRef {
    /// The reference that Berth's own image is built for.
    pub fn built_in() -> Self {
        Self("berth/runtime:latest".into())
    }

    /// The reference without its tag, and without the `localhost/` that Podman gives local builds.
    pub fn repository(&self) -> &str {
        split_reference(self.strip_prefix("localhost/").unwrap_or(self)).0
    }

    /// One spelling for all references that name the same tag.
    pub fn canonical(&self) -> Self {
        let local = self.strip_prefix("localhost/").unwrap_or(self);
        match split_reference(local) {
            (_, None, None) => Self(format!("{local}:latest").into()),
            _ => Self(local.into()),
        }
    }
}

/// Splits a reference into repository, tag and digest.
fn split_reference(text: &str) -> (&str, Option<&str>, Option<&str>) {
    let (named, digest) = text
        .split_once('@')
        .map_or((text, None), |(named, digest)| (named, Some(digest)));
    match named.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag), digest),
        _ => (named, None, digest),
    }
}

fn check_image(text: &str) -> Result<(), String> {
    let opens = |part: &str| part.starts_with(|c: char| c.is_ascii_alphanumeric());
    let path = |part: &str| opens(part) && is_made_of(part, "._-") && part.to_lowercase() == part;
    let host = |part: &str| {
        let (name, port) = part.split_once(':').unwrap_or((part, "0"));
        opens(name) && is_made_of(name, ".-") && port.parse::<u32>().is_ok()
    };
    let hex =
        |hex: &str| hex.len() == 64 && hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));

    let (repository, tag, digest) = split_reference(text);
    let paths = repository
        .split_once('/')
        .filter(|(first, _)| host(first))
        .map_or(repository, |(_, rest)| rest);
    let valid = text.len() <= 512
        && paths.split('/').all(path)
        && tag.is_none_or(|tag| (opens(tag) || tag.starts_with('_')) && is_made_of(tag, "._-"))
        && digest.is_none_or(|digest| digest.strip_prefix("sha256:").is_some_and(hex));
    valid
        .then_some(())
        .ok_or_else(|| format!("`{text}` is not an image reference, such as `team/tools:latest`"))
}
