//! Finds the images that a Containerfile builds on.

use std::collections::BTreeMap;

use berth_specs::ImageRef;

/// Every image in a `FROM`, a `COPY --from` or a `RUN --mount`, with `args` filled in. Stages and `scratch` are none.
pub fn bases(containerfile: &str, args: &BTreeMap<String, String>) -> Vec<ImageRef> {
    let lines: Vec<&str> = containerfile
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
        .collect();
    let joined = lines.join("\n").replace("\\\n", " ");
    let (mut values, mut stages, mut bases) = (
        BTreeMap::new(),
        vec!["scratch".to_owned()],
        Vec::<ImageRef>::new(),
    );
    let mut in_stage = false;
    for line in joined.trim_start_matches('\u{feff}').lines() {
        let mut words = line.split_whitespace();
        let (images, stage): (Vec<&str>, _) =
            match words.next().map(str::to_ascii_uppercase).as_deref() {
                Some("ARG") if !in_stage => {
                    for word in words {
                        let (name, default) = word.split_once('=').unwrap_or((word, ""));
                        let value = args
                            .get(name)
                            .cloned()
                            .unwrap_or_else(|| expand(default.trim_matches(['"', '\'']), &values));
                        values.insert(name.to_owned(), value);
                    }
                    continue;
                }
                Some("FROM") => {
                    in_stage = true;
                    let mut words = words.filter(|word| !word.starts_with("--"));
                    (words.next().into_iter().collect(), words.nth(1))
                }
                Some("COPY" | "RUN") => {
                    let flags = words.map_while(|word| word.strip_prefix("--"));
                    let settings =
                        flags.flat_map(|flag| flag.trim_start_matches("mount=").split(','));
                    (
                        settings
                            .filter_map(|setting| setting.strip_prefix("from="))
                            .collect(),
                        None,
                    )
                }
                _ => continue,
            };
        let images = images
            .into_iter()
            .map(|image| expand(image.trim_matches(['"', '\'']), &values));
        let images = images.filter(|image| {
            !stages.contains(&image.to_lowercase()) && image.parse::<u32>().is_err()
        });
        bases.extend(
            images
                .filter_map(|image| image.parse::<ImageRef>().ok())
                .map(|image| image.canonical()),
        );
        stages.extend(stage.map(str::to_lowercase));
    }
    bases.sort();
    bases.dedup();
    bases
}

/// Replaces `$NAME`, `${NAME}` and `${NAME:-default}`.
fn expand(text: &str, values: &BTreeMap<String, String>) -> String {
    let mut pieces = text.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let bare = || {
            piece.split_at(
                piece
                    .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                    .unwrap_or(piece.len()),
            )
        };
        let (variable, rest) = piece
            .strip_prefix('{')
            .and_then(|piece| piece.split_once('}'))
            .unwrap_or_else(bare);
        let (name, default) = variable.split_once(":-").unwrap_or((variable, ""));
        expanded += values
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
            .unwrap_or(default);
        expanded += rest;
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_filled_in_and_stages_are_not_images() {
        let file = "ARG BASE=a/default:1\nARG TAG=\"2\"\n# FROM a/comment\nfrom --platform=linux/amd64 $BASE AS Build\n\
                    FROM build\nFROM \\\n a/second:${TAG:-0}\nCOPY --from=0 /a /a\nCOPY --from=a/third /b /b\nFROM scratch\n\
                    RUN --mount=type=cache,target=/c \\ \n --mount=from=a/used,target=/d tool --from=a/argument\n";
        let found = bases(
            file,
            &BTreeMap::from([("BASE".into(), "localhost/a/given".into())]),
        );
        assert_eq!(
            found.iter().map(ToString::to_string).collect::<Vec<_>>(),
            [
                "a/given:latest",
                "a/second:2",
                "a/third:latest",
                "a/used:latest"
            ]
        );
    }
}
