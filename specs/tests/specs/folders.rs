//! Which files in a folder are specs.

use std::{fs, os::unix::fs::symlink};

use berth_specs::load::spec_files;

#[test]
fn backups_hidden_files_schemas_and_build_contexts_are_skipped() {
    let specs = ["a.yaml", "b.YML", "team/c.json"];
    let others = [
        "a.yaml~",
        "a.yaml.orig",
        ".a.yaml",
        "#a.yaml",
        ".github/ci.yaml",
        "berth.schema.json",
        "tools/Containerfile",
        "tools/package.json",
        "drafts/.berthignore",
        "drafts/d.yaml",
    ];
    let folder = tempfile::tempdir().unwrap();
    let inside = |name: &str| folder.path().join(name);
    for path in specs.into_iter().chain(others).map(inside) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }
    symlink("editor.lock", inside(".#a.yaml")).unwrap();

    let found = spec_files(folder.path());
    assert_eq!(
        (found.files, found.problems),
        (specs.map(inside).into(), vec![])
    );
}

#[test]
fn a_dangling_link_to_a_spec_is_a_problem() {
    let folder = tempfile::tempdir().unwrap();
    symlink("gone", folder.path().join("a.yaml")).unwrap();
    assert!(
        spec_files(folder.path()).problems[0]
            .file
            .ends_with("a.yaml")
    );
}
