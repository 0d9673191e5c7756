//! `berth validate`

use std::path::PathBuf;

use anyhow::{Result, bail};
use berth_specs::{Problem, counted, load::Loaded};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::output;

#[derive(Args)]
pub struct Validate {
    /// Files, folders, or - for standard input. Together they are checked as one set
    #[arg(required_unless_present = "filename", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The same, as `apply` spells it
    #[arg(short, long, value_name = "PATH", hide = true)]
    filename: Vec<PathBuf>,
    /// How problems are printed
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    /// Annotations for GitHub Actions
    Github,
}

impl Validate {
    pub fn run(self) -> Result<u8> {
        let mut loaded = read(&[self.paths, self.filename].concat());
        let catalog = loaded.validate();
        let Loaded {
            records, problems, ..
        } = &loaded;
        match self.output {
            Format::Json => output::json(
                &json!({"valid": problems.is_empty(), "records": records.len(), "problems": problems}),
            )?,
            _ if problems.is_empty() => {
                output::line(format_args!("{} valid", counted(records.len(), "record")))?
            }
            Format::Text => eprintln!("{}", report(problems)),
            Format::Github => output::print(problems.iter().map(annotation).collect::<String>())?,
        }
        let status = u8::from(!problems.is_empty());
        // The process is about to exit, which frees large sets faster.
        std::mem::forget((loaded, catalog));
        Ok(status)
    }
}

/// Reads specs. Finding none is a problem, since a mistyped path must not pass or prune everything.
pub fn read(paths: &[PathBuf]) -> Loaded {
    let mut loaded = Loaded::from_paths(paths);
    if loaded.records.is_empty() && loaded.problems.is_empty() {
        loaded.problems.extend(
            paths
                .iter()
                .map(|path| Problem::in_file(&path.to_string_lossy(), "holds no records")),
        );
    }
    loaded
}

/// The same, but fails if there is any problem.
pub fn read_sound(paths: &[PathBuf]) -> Result<Loaded> {
    let loaded = read(paths);
    refuse(&loaded.problems).map(|()| loaded)
}

fn report(problems: &[Problem]) -> String {
    let each: String = problems
        .iter()
        .map(|problem| format!("{problem}\n\n"))
        .collect();
    format!("{each}{} found", counted(problems.len(), "problem"))
}

pub fn refuse(problems: &[Problem]) -> Result<()> {
    if problems.is_empty() {
        Ok(())
    } else {
        bail!("{}; nothing was changed", report(problems))
    }
}

fn annotation(
    Problem {
        file,
        line,
        column,
        message,
        ..
    }: &Problem,
) -> String {
    let data = |text: &str| {
        text.replace('%', "%25")
            .replace('\r', "%0D")
            .replace('\n', "%0A")
    };
    let file = data(file.trim_start_matches("./"))
        .replace(':', "%3A")
        .replace(',', "%2C");
    let place = if *line == 0 {
        String::new()
    } else {
        format!(",line={line},col={column}")
    };
    format!(
        "::error file={file}{place}::{}\n",
        data(&berth_specs::printable(message))
    )
}
