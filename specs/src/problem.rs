//! What is wrong with a record, and where.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Serialize};

/// What is wrong with one field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}{message}", path.join("."), if path.is_empty() { "" } else { ": " })]
pub struct Fault {
    /// The keys and list positions that lead to the field.
    pub path: Vec<String>,
    pub message: String,
}

impl Fault {
    pub fn new(
        path: impl IntoIterator<Item = impl Into<String>>,
        message: impl Into<String>,
    ) -> Self {
        Self {
            path: path.into_iter().map(Into::into).collect(),
            message: message.into(),
        }
    }

    pub fn at(dotted: &str, message: impl Into<String>) -> Self {
        Self::new(dotted.split('.'), message)
    }
}

/// A fault that only shows beside other records.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {fault}")]
pub struct Clash {
    pub key: crate::Key,
    pub fault: Fault,
}

/// A fault, at its place in a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    pub file: String,
    /// Counted from 1; 0 when the whole file is meant.
    pub line: usize,
    pub column: usize,
    pub message: String,
    /// The offending line.
    pub source: String,
}

impl Problem {
    pub fn in_file(file: &str, message: impl fmt::Display) -> Self {
        Self {
            file: file.to_owned(),
            line: 0,
            column: 0,
            message: message.to_string(),
            source: String::new(),
        }
    }

    /// The place and the message, on one line.
    pub fn headline(&self) -> String {
        let (file, message) = (printable(&self.file), printable(&self.message));
        match self.line {
            0 => format!("{file}: {message}"),
            line => format!("{file}:{line}:{}: {message}", self.column),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.headline())?;
        if self.source.is_empty() {
            return Ok(());
        }
        let number = self.line.to_string();
        write!(f, "\n {number} | {}", printable(&self.source))?;
        if self.column <= self.source.chars().count() {
            let before: String = self
                .source
                .chars()
                .take(self.column.saturating_sub(1))
                .collect();
            let indent = printable(&before).chars().count();
            write!(
                f,
                "\n {:width$} | {:indent$}^",
                "",
                "",
                width = number.len()
            )?;
        }
        Ok(())
    }
}

/// `text` with its control characters spelled out, so that a terminal shows it and obeys none of it.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return text.into();
    }
    text.chars()
        .map(|c| {
            if steers(c) {
                c.escape_debug().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// The one of `known` that `word` is most likely a slip for.
pub(crate) fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let plain = |word: &str| {
        word.chars()
            .take(80)
            .filter(char::is_ascii_alphanumeric)
            .collect::<String>()
    };
    let word = plain(word).to_lowercase();
    let scored = known.iter().map(|&known| {
        (
            strsim::jaro_winkler(&word, &plain(known).to_lowercase()),
            known,
        )
    });
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

/// Says that `word` is no known `what`, and what would be.
pub fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    match closest(word, known) {
        Some(likely) => format!("unknown {what} `{word}`; did you mean `{likely}`?"),
        None if (1..=16).contains(&known.len()) => {
            format!("unknown {what} `{word}`; known: {}", known.join(", "))
        }
        None => format!("unknown {what} `{word}`"),
    }
}
