//! `berth apply`, `berth diff` and `berth delete`

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Result, anyhow, bail};
use berth_client::api::{Applied, Apply, Cause};
use berth_specs::{Clash, Diff, Fault, Key, Verb, load::Loaded};
use clap::Args;

use super::{client::local_client, output, validate};
use crate::state::Resource;

#[derive(Args)]
struct Specs {
    /// A file, a folder, or - for standard input. May be repeated
    #[arg(short, long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Also delete the records that have the same manager as these and are not in these files
    #[arg(long)]
    prune: bool,
    /// Take records over from the watched folder, and overwrite changes made since the files were exported
    #[arg(long)]
    force: bool,
}

impl Specs {
    async fn send(&self, dry_run: bool, as_folder: bool) -> Result<(Loaded, Applied)> {
        let loaded = validate::read_sound(&self.files)?;
        let items = loaded
            .records
            .iter()
            .map(|sourced| &sourced.record)
            .collect();
        let request = Apply {
            items,
            delete: Vec::new(),
            prune: self.prune,
            force: self.force,
            dry_run,
            as_folder,
        };
        match local_client()?.post("apply", &request).await {
            Ok(applied) => Ok((loaded, applied)),
            Err(error) => {
                let causes = error
                    .status()
                    .map(|status| &status.details.causes[..])
                    .unwrap_or_default();
                let clash = |cause: &Cause| {
                    Some(Clash {
                        key: cause.object.parse().ok()?,
                        fault: Fault::at(&cause.field, &cause.message),
                    })
                };
                validate::refuse(
                    &loaded.place(&causes.iter().filter_map(clash).collect::<Vec<_>>()),
                )?;
                Err(error.into())
            }
        }
    }
}

#[derive(Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    specs: Specs,
    /// Check everything and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl ApplyArgs {
    pub async fn run(self) -> Result<()> {
        let (loaded, Applied { changed, .. }) = self.specs.send(self.dry_run, false).await?;
        let verbs: HashMap<&str, &str> = changed
            .iter()
            .map(|(object, verb)| (object.as_str(), verb.as_str()))
            .collect();
        let given = loaded
            .records
            .iter()
            .map(|sourced| sourced.record.key().to_string());
        let pruned = changed
            .iter()
            .filter(|(_, verb)| *verb == Verb::Deleted)
            .map(|(object, _)| object.clone());
        let suffix = if self.dry_run { " (dry run)" } else { "" };
        let line = |object: String| {
            format!(
                "{object} {}{suffix}\n",
                verbs.get(&*object).unwrap_or(&"unchanged")
            )
        };
        output::print(given.chain(pruned).map(line).collect::<String>())
    }
}

#[derive(Args)]
pub struct DiffArgs {
    #[command(flatten)]
    specs: Specs,
    /// Compare with this file or folder instead of the daemon's records
    #[arg(long, value_name = "OLD")]
    base: Option<PathBuf>,
    #[command(flatten)]
    form: output::Form,
}

impl DiffArgs {
    pub async fn run(self) -> Result<u8> {
        let diff = match &self.base {
            Some(base) => {
                let mut new = validate::read(&self.specs.files);
                // The old tree is taken as it stands: a change that mends it has to be reviewable.
                let old = Loaded::from_path_as(base, &self.specs.files[0]);
                let after = new.validate();
                validate::refuse(&new.problems)?;
                if !base.exists() {
                    validate::refuse(&old.problems)?;
                }
                for problem in old.problems.iter() {
                    eprintln!("berth: left out of the base: {}", problem.headline());
                }
                Diff::between(
                    &old.records
                        .into_iter()
                        .map(|sourced| sourced.record)
                        .collect(),
                    &after,
                )
            }
            None => self
                .specs
                .send(true, true)
                .await?
                .1
                .diff
                .ok_or_else(|| anyhow!("the daemon sent no diff"))?,
        };
        self.form.print(&diff, || diff.to_string())?;
        Ok(u8::from(!diff.changes.is_empty()))
    }
}

#[derive(Args)]
pub struct Delete {
    /// A kind and names, or KIND/NAME
    #[arg(value_name = "KIND NAME", required_unless_present = "files")]
    words: Vec<String>,
    /// Delete the records that these files declare
    #[arg(
        short,
        long = "filename",
        value_name = "PATH",
        conflicts_with = "words"
    )]
    files: Vec<PathBuf>,
    /// Delete records that the watched folder manages, too
    #[arg(long)]
    force: bool,
    /// Changes nothing: this command never asks
    #[arg(short, long, hide = true)]
    yes: bool,
}

impl Delete {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        let delete = if self.files.is_empty() {
            match super::get::selection(&self.words)? {
                (_, names) if names.is_empty() => {
                    bail!("name what to delete, as in: berth delete conversation NAME")
                }
                (Resource::Records(kind), names) => names
                    .iter()
                    .map(|name| Key::new(kind, name).to_string())
                    .collect(),
                (Resource::Leases, names) => {
                    for name in names {
                        client.delete(&format!("leases/{name}")).await?;
                        output::line(format_args!("lease/{name} released"))?;
                    }
                    return Ok(());
                }
                (Resource::Runs, names) => {
                    for name in names {
                        client.delete(&format!("runs/{name}")).await?;
                        output::line(format_args!("run/{name} deleted"))?;
                    }
                    return Ok(());
                }
                (other, _) => bail!("{} cannot be deleted", other.plural()),
            }
        } else {
            let loaded = validate::read_sound(&self.files)?;
            loaded
                .records
                .iter()
                .map(|sourced| sourced.record.key().to_string())
                .collect()
        };
        let request = Apply::<()> {
            items: Vec::new(),
            delete,
            prune: false,
            force: self.force,
            dry_run: false,
            as_folder: false,
        };
        let Applied { changed, .. } = client.post("apply", &request).await?;
        output::print(
            changed
                .iter()
                .map(|(object, verb)| format!("{object} {verb}\n"))
                .collect::<String>(),
        )
    }
}
