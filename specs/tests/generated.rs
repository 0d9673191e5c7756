//! The committed schemas and the field reference follow the types. `BERTH_GENERATE=1` rewrites them.

use std::{env, fs, path::Path};

use berth_specs::{Kind, schema};

fn is_current(path: &str, wanted: &str) -> bool {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if env::var("BERTH_GENERATE").is_ok_and(|value| value == "1") {
        fs::write(&path, wanted).unwrap();
    }
    fs::read_to_string(path).is_ok_and(|found| found == wanted)
}

#[test]
fn generated_files_are_current() {
    let schemas = Kind::ALL
        .iter()
        .copied()
        .map(Some)
        .chain([None])
        .map(|kind| {
            let name = kind.map_or("berth", Kind::as_str).to_lowercase();
            (
                format!("schemas/{name}.schema.json"),
                format!("{:#}\n", schema::document(kind)),
            )
        });
    let files = schemas.chain([("../docs/fields.md".to_owned(), schema::reference())]);
    let stale: Vec<_> = files
        .filter(|(path, text)| !is_current(path, text))
        .map(|(path, _)| path)
        .collect();
    assert!(
        stale.is_empty(),
        "{stale:?} are out of date. Run: ./dev generate"
    );
}
