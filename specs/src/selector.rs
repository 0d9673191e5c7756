//! Label and field selectors, as in Kubernetes.

use std::str::FromStr;

use crate::LabelKey;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: LabelKey,
    /// `None` for any value.
    values: Option<Vec<String>>,
    negated: bool,
}

impl Selector {
    pub fn keys(&self) -> impl Iterator<Item = &LabelKey> {
        self.0.iter().map(|requirement| &requirement.key)
    }

    pub fn matches<'a>(&self, value_of: impl Fn(&LabelKey) -> Option<&'a str>) -> bool {
        self.0.iter().all(
            |Requirement {
                 key,
                 values,
                 negated,
             }| {
                value_of(key).is_some_and(|value| {
                    values
                        .as_ref()
                        .is_none_or(|values| values.iter().any(|it| it == value))
                }) != *negated
            },
        )
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_set = false;
        let parts = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        let parsed = parts.map(str::trim).filter(|part| !part.is_empty()).map(|part| {
            requirement(part).ok_or_else(|| {
                format!(
                    "`{part}` is not a selector, such as `team=eng`, `team!=eng`, `team in (a,b)` or `!team`"
                )
            })
        });
        parsed.collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(text: &str) -> Option<Requirement> {
    let (key, values, negated) =
        if let Some((head, set)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) {
            let (key, operator) = head.trim().split_once(char::is_whitespace)?;
            let negated = [("in", false), ("notin", true)]
                .iter()
                .find(|(word, _)| *word == operator.trim())?
                .1;
            (key, Some(set.split(',').collect()), negated)
        } else if let Some((key, value)) = text.split_once('=') {
            (
                key.trim_end_matches('!'),
                Some(vec![value.strip_prefix('=').unwrap_or(value)]),
                key.ends_with('!'),
            )
        } else {
            (text.trim_start_matches('!'), None, text.starts_with('!'))
        };
    let values = values
        .map(|values: Vec<&str>| values.iter().map(|value| value.trim().to_owned()).collect());
    Some(Requirement {
        key: key.trim().parse().ok()?,
        values,
        negated,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let matches = |text: &str| {
            text.parse::<Selector>()
                .unwrap()
                .matches(|key| (&**key == "team").then_some("eng"))
        };
        for yes in [
            "",
            "team",
            "team=eng",
            "team == eng",
            "team!=ops",
            "tier!=a",
            "!tier",
            "team in (ops, eng),!tier",
            "tier notin (a)",
        ] {
            assert!(matches(yes), "{yes}");
        }
        for no in [
            "tier",
            "!team",
            "team=ops",
            "team=eng,tier",
            "team notin (eng,ops)",
            "tier in (a)",
        ] {
            assert!(!matches(no), "{no}");
        }
        assert!(
            "team like (eng)".parse::<Selector>().is_err() && "=eng".parse::<Selector>().is_err()
        );
    }
}
