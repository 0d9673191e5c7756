//! Records, from their text to their layered settings and their differences.

mod across;
mod diff;
mod folders;
mod layering;
mod limits;
mod quantities;
mod reading;

use std::path::Path;

use berth_specs::{Catalog, Problem, Settings, load::Loaded};

/// One document, whose `spec` is given in flow style on its fifth line.
fn record(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: berth/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

fn runtime(spec: &str) -> String {
    record("Runtime", "default", spec)
}

fn conversation(name: &str, spec: &str) -> String {
    record("Conversation", name, &format!("platform: slack, {spec}"))
}

/// The conversation `chat` in block style. `lines` start on the seventh line.
fn chat(lines: &str) -> String {
    format!(
        "apiVersion: berth/v1\nkind: Conversation\nmetadata:\n  name: chat\nspec:\n  platform: slack\n{lines}\n"
    )
}

/// Validates `text` as the file `/specs/all.yaml`.
fn validate(text: impl AsRef<[u8]>) -> (Catalog, Vec<Problem>) {
    let mut loaded = Loaded::default();
    loaded.add_bytes("all.yaml", text.as_ref(), Some(Path::new("/specs")));
    loaded.refuse_duplicates();
    (loaded.validate(), loaded.problems)
}

#[track_caller]
fn catalog(text: &str) -> Catalog {
    let (catalog, problems) = validate(text);
    assert_eq!(problems, [], "{text}");
    catalog
}

#[track_caller]
fn settings(text: &str) -> Settings {
    catalog(text).settings(&"chat".parse().unwrap()).unwrap()
}

/// The one problem in `text`, which must mention `words`.
#[track_caller]
fn refused(text: &str, words: &str) -> Problem {
    match &validate(text).1[..] {
        [problem] if problem.message.contains(words) => problem.clone(),
        other => panic!("expected one problem with {words:?} in\n{text:.400}\nfound {other:#?}"),
    }
}
