//! Finds the images that a Containerfile builds on.

use std::collections::BTreeMap;

use berth_specs::ImageRef;
use parse_dockerfile::{Flag, Instruction};
use regex_lite::Regex;

type Values = BTreeMap<String, String>;

/// Every image in a `FROM`, a `COPY --from` or a `RUN --mount`, with `args` filled in. Stages and `scratch` are none.
/// One that cannot be worked out is an error, since a change to it would go unnoticed.
pub fn bases(containerfile: &str, args: &Values) -> Result<Vec<ImageRef>, String> {
    let text = without_heredocs(containerfile.trim_start_matches('\u{feff}'))?;
    let file = parse_dockerfile::parse(&text).map_err(|error| error.to_string())?;
    let (mut values, mut stages, mut bases) = (platform(), vec!["scratch".to_owned()], Vec::new());
    let mut is_in_stage = false;
    for instruction in &file.instructions {
        let (images, stage) = match instruction {
            Instruction::Arg(arg) => {
                declare(&arg.arguments.value, args, is_in_stage, &mut values);
                continue;
            }
            Instruction::From(from) => (
                vec![&*from.image.value],
                from.as_.as_ref().map(|(_, name)| name.value.to_lowercase()),
            ),
            Instruction::Copy(copy) => (sources(&copy.options), None),
            Instruction::Run(run) => (sources(&run.options), None),
            _ => continue,
        };
        is_in_stage = true;
        for written in images {
            let image = expand(written, &values)?;
            if !stages.contains(&image.to_lowercase()) && image.parse::<u32>().is_err() {
                let image: ImageRef = image
                    .parse()
                    .map_err(|why| format!("cannot work out the base image {written}: {why}"))?;
                bases.push(image.canonical());
            }
        }
        stages.extend(stage);
    }
    bases.sort();
    bases.dedup();
    Ok(bases)
}

/// The parser knows a heredoc only at the start of a `RUN`, and not in `RUN cat <<END`. Lines keep their numbers.
fn without_heredocs(text: &str) -> Result<String, String> {
    let opening =
        Regex::new(r#"<<-?["']?([A-Za-z_][\w.-]*)["']?"#).map_err(|error| error.to_string())?;
    let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
    for index in 0..lines.len() {
        while !lines[index].trim_start().starts_with('#')
            && let Some(found) = opening.captures(&lines[index])
        {
            let (marker, word) = (found[0].to_owned(), found[1].to_owned());
            lines[index] = lines[index].replacen(&marker, "heredoc", 1);
            let rest = &mut lines[index + 1..];
            if let Some(end) = rest.iter().position(|line| line.trim() == word) {
                rest[..=end].fill(String::new());
            }
        }
    }
    Ok(lines.join("\n"))
}

/// The arguments that builders set by themselves.
fn platform() -> Values {
    let architecture = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let mut values = Values::new();
    for side in ["BUILD", "TARGET"] {
        for (name, value) in [
            ("OS", "linux"),
            ("ARCH", architecture),
            ("PLATFORM", &format!("linux/{architecture}")),
        ] {
            values.insert(format!("{side}{name}"), value.to_owned());
        }
    }
    values
}

/// An `ARG` within a stage does not change one from before the first `FROM`, which later `FROM` lines see.
fn declare(arguments: &str, args: &Values, is_in_stage: bool, values: &mut Values) {
    for word in arguments.split_whitespace() {
        let (name, default) = word
            .split_once('=')
            .map_or((word, None), |(name, default)| (name, Some(default)));
        let value = args
            .get(name)
            .cloned()
            .or_else(|| expand(default?, values).ok());
        if let Some(value) = value.filter(|_| !is_in_stage || !values.contains_key(name)) {
            values.insert(name.to_owned(), value);
        }
    }
}

fn sources<'a>(flags: &'a [Flag]) -> Vec<&'a str> {
    let mut images = Vec::new();
    for flag in flags {
        match (&*flag.name.value, &flag.value) {
            ("from", Some(image)) => images.push(&*image.value),
            ("mount", Some(mount)) => images.extend(
                mount
                    .value
                    .split(',')
                    .filter_map(|setting| setting.strip_prefix("from=")),
            ),
            _ => {}
        }
    }
    images
}

/// Drops quotes, and replaces `$NAME`, `${NAME}`, `${NAME:-default}` and `${NAME:+other}`, also without the colon.
fn expand(text: &str, values: &Values) -> Result<String, String> {
    let Some((before, rest)) = text.split_once('$') else {
        return Ok(text.replace(['"', '\''], ""));
    };
    let end_of_name = |text: &str| {
        text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(text.len())
    };
    let (variable, after) = match rest.strip_prefix('{') {
        Some(inner) => {
            split_at_closing_brace(inner).ok_or_else(|| format!("{text} lacks a `}}`"))?
        }
        None => rest.split_at(end_of_name(rest)),
    };
    let (name, modifier) = variable.split_at(end_of_name(variable));
    let value = values
        .get(name)
        .filter(|value| !(modifier.starts_with(':') && value.is_empty()));
    let modifier = modifier.strip_prefix(':').unwrap_or(modifier);
    let replaced = match (modifier.split_at_checked(1), value) {
        (Some(("-", word)), None) | (Some(("+", word)), Some(_)) => expand(word, values)?,
        (None | Some(("-" | "?", _)), Some(value)) => value.clone(),
        (None | Some(("+", _)), None) if modifier.is_ascii() => String::new(),
        _ => return Err(format!("cannot work out ${{{variable}}}")),
    };
    Ok(expand(before, values)? + &replaced + &expand(after, values)?)
}

fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut depth = 1;
    let end = text.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(file: &str) -> Result<String, String> {
        let given = BTreeMap::from([("BASE".into(), "localhost/a/given".into())]);
        Ok(bases(file, &given)?
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn arguments_are_filled_in_and_stages_are_not_images() {
        let file = "ARG BASE=a/default:1\nARG TAG=\"2\"\n# FROM a/comment\nfrom --platform=linux/amd64 $BASE AS Build\n\
            FROM build\nFROM \\\n a/second:${TAG:-0}\nCOPY --from=0 /a /a\nCOPY --from=a/third /b /b\nFROM scratch\n\
            RUN --mount=type=cache,target=/c \\ \n --mount=from=a/used,target=/d tool --from=a/argument\n";
        assert_eq!(
            found(file).unwrap(),
            "a/given:latest a/second:2 a/third:latest a/used:latest"
        );
    }

    #[test]
    fn defaults_may_be_quoted_or_nested_and_a_heredoc_holds_no_instruction() {
        let file = "ARG B\nARG EMPTY=\nFROM ${B:-\"team/base:1\"}\nRUN python3 <<END\nfrom os import path\nEND\n\
            FROM ${B:+no/}${EMPTY-no/}${EMPTY:-${B:-team/nested}}\n";
        assert_eq!(found(file).unwrap(), "team/base:1 team/nested:latest");
    }

    #[test]
    fn a_base_that_cannot_be_worked_out_is_an_error() {
        for file in [
            "ARG B\nFROM $B\n",
            "ARG B=a:1\nFROM ${B%%:*}\n",
            "FROM ${B\n",
        ] {
            assert!(found(file).is_err(), "{file}");
        }
    }
}
