//! Ignore files, as Docker reads them. A pattern starts at the context's root and covers all that lies under a
//! match, and the last match wins.

use std::path::PathBuf;
use std::{fs, io, path::Path};

use regex_lite::{Regex, escape};

pub struct Ignore(Vec<Rule>);

struct Rule {
    pattern: String,
    regex: Regex,
    is_exception: bool,
}

impl Ignore {
    pub const FILES: [&str; 2] = [".containerignore", ".dockerignore"];
    /// Opening a file in an editor must not make the image stale.
    const EDITORS: &str = "**/.*.sw?\n**/*~\n**/.#*\n**/#*#";

    pub fn read(root: &Path, containerfile: &Path) -> io::Result<Self> {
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
        let mut rules = Vec::new();
        for line in text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(str::trim)
            .filter(|line| !line.is_empty())
        {
            let pattern = clean(line.strip_prefix('!').unwrap_or(line).trim());
            let regex = Regex::new(&format!("(?s)^{}$", to_regex(&pattern)));
            let regex = regex.map_err(|_| {
                io::Error::other(format!("`{line}` in the ignore file is no pattern"))
            })?;
            rules.push(Rule {
                pattern,
                regex,
                is_exception: line.starts_with('!'),
            });
        }
        Ok(Self(rules))
    }

    /// It goes down the path. A rule carries on to what a folder holds only if it has changed that folder's fate.
    pub fn leaves_out(&self, path: &Path) -> bool {
        let (mut has_applied, mut is_left_out, mut so_far) =
            (vec![false; self.0.len()], false, PathBuf::new());
        for name in path {
            so_far.push(name);
            is_left_out = false;
            for (rule, has_applied) in self.0.iter().zip(&mut has_applied) {
                *has_applied |= rule.is_exception == is_left_out
                    && rule.regex.is_match(&so_far.to_string_lossy());
                if *has_applied {
                    is_left_out = !rule.is_exception;
                }
            }
        }
        is_left_out
    }

    /// Whether a folder that is left out has to be entered, for the sake of an exception.
    pub fn may_keep_something_in(&self, folder: &Path) -> bool {
        let inside = format!("{}/", folder.display());
        self.0
            .iter()
            .filter(|rule| rule.is_exception)
            .any(|Rule { pattern, .. }| {
                let fixed =
                    &pattern[..pattern.find(['*', '?', '[', '\\']).unwrap_or(pattern.len())];
                let goes_deeper =
                    pattern.contains("**") || pattern.split('/').count() > folder.iter().count();
                goes_deeper && (inside.starts_with(fixed) || fixed.starts_with(&inside))
            })
    }
}

fn clean(pattern: &str) -> String {
    let mut parts = Vec::new();
    for part in pattern
        .split('/')
        .filter(|part| !part.is_empty() && *part != ".")
    {
        if part != ".." || parts.pop_if(|last| *last != "..").is_none() {
            parts.push(part);
        }
    }
    parts.join("/")
}

fn to_regex(pattern: &str) -> String {
    // Before plain text, `**` stands for any text, and not only for whole folders.
    if let Some(suffix) = pattern
        .strip_prefix("**")
        .filter(|rest| !rest.starts_with('/') && !rest.contains(['*', '?', '[', ']', '\\']))
    {
        return format!(".*{}", escape(suffix));
    }
    let (mut regex, mut rest) = (String::new(), pattern);
    while let Some(first) = rest.chars().next() {
        rest = &rest[first.len_utf8()..];
        match first {
            '*' if rest.starts_with('*') => {
                rest = rest[1..].strip_prefix('/').unwrap_or(&rest[1..]);
                regex += if rest.is_empty() { ".*" } else { "(.*/)?" };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            '[' | ']' | '^' | '-' => regex.push(first),
            '\\' => {
                let (escaped, after) = rest.split_at(rest.ceil_char_boundary(1));
                (regex, rest) = (regex + &escape(escaped), after);
            }
            _ => regex += &escape(first.encode_utf8(&mut [0; 4])),
        }
    }
    regex
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ignore_files_follow_dockers_rules() {
        let text =
            "# notes\r\n*.md\r\n!README.md\n/build/\n**/*.log\ndocs\n!docs/keep\n**__pycache__\n";
        let ignore = Ignore::parse(text).unwrap();
        for path in [
            "a.md",
            "build",
            "build/x/y",
            "a.log",
            "x/y/a.log",
            "docs/other",
            "x/__pycache__/a",
        ] {
            assert!(ignore.leaves_out(path.as_ref()), "{path}");
        }
        for path in [
            "README.md",
            "sub/a.md",
            "sub/build",
            "docs/keep",
            "docs/keep/x",
            "notes",
        ] {
            assert!(!ignore.leaves_out(path.as_ref()), "{path}");
        }
        assert_eq!(
            ["docs", "build", "docs/other"].map(|it| ignore.may_keep_something_in(it.as_ref())),
            [true, false, false]
        );
    }
}
