//! `berth init`

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use berth_specs::schema;
use clap::Args;

use super::output;

const SCHEMA: &str = "berth.schema.json";

#[derive(Args)]
pub struct Init {
    /// Where to write. Files that are there already are left alone
    #[arg(default_value = "specs")]
    folder: PathBuf,
    /// Also write an Image record, with a copy of the runtime image's sources to edit
    #[arg(long)]
    image: bool,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let spec = |name: &str, text: &str| {
            (
                name.to_owned(),
                format!("# yaml-language-server: $schema=./{SCHEMA}\n{text}"),
            )
        };
        let mut files = vec![
            (SCHEMA.to_owned(), format!("{:#}\n", schema::document(None))),
            spec("runtime.yaml", include_str!("starter/runtime.yaml")),
            spec("agents.yaml", include_str!("starter/agents.yaml")),
            spec(
                "conversations.yaml",
                include_str!("starter/conversations.yaml"),
            ),
        ];
        if self.image {
            files.extend(
                berth_engines::images::sources::SOURCES
                    .iter()
                    .map(|(name, text)| (format!("image/{name}"), text.to_string())),
            );
            files.push(spec("image.yaml", include_str!("starter/image.yaml")));
        }
        for (name, text) in files {
            let path = self.folder.join(name);
            let is_new = path.symlink_metadata().is_err();
            if is_new {
                let written = path
                    .parent()
                    .map_or(Ok(()), fs::create_dir_all)
                    .and_then(|()| fs::write(&path, text));
                written.with_context(|| format!("cannot write {}", path.display()))?;
            }
            output::line(format_args!(
                "{} {}",
                if is_new { "wrote" } else { "kept " },
                path.display()
            ))?;
        }
        let folder = self.folder.display();
        output::line(format_args!(
            "\nNext:\n  berth image build -f {folder}\n  berth serve --specs {folder}"
        ))
    }
}
