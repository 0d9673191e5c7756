//! Printing, and asking.

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::{Result, bail};
use clap::ValueEnum;
use comfy_table::{Table, presets};
use serde::Serialize;

/// What a command exits with if it has done its work but for something that it names.
pub const INCOMPLETE: u8 = 3;

pub fn print_notes(notes: &[String]) {
    for note in notes {
        eprintln!("berth: {}", berth_specs::printable(note));
    }
}

/// Names what a copy lacks, and returns the exit status.
pub fn report_lacks(lacks: &[String]) -> u8 {
    print_notes(lacks);
    if lacks.is_empty() { 0 } else { INCOMPLETE }
}

/// Prints `text` as it is. Unlike `print!`, a closed pipe is an error and no panic.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    write!(stdout, "{text}")?;
    Ok(stdout.flush()?)
}

pub fn line(text: impl std::fmt::Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Wide,
    Json,
    Yaml,
    Name,
}

// `-o`, for a verb that prints one report.
#[derive(clap::Args)]
pub struct Form {
    /// How to print it
    #[arg(short, long, value_parser = ["text", "json"], default_value = "text")]
    output: String,
}

impl Form {
    pub fn print(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        match self.output.as_str() {
            "json" => json(value),
            _ => print(
                text()
                    .lines()
                    .flat_map(|line| [line, "\n"])
                    .collect::<String>(),
            ),
        }
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Rows in columns, as kubectl lays them out.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Goes on only if the operator says so, here or with `--yes`.
pub fn confirm(question: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    } else if !io::stdin().is_terminal() {
        bail!("{question} Nothing was changed; to go ahead, pass --yes");
    }
    eprint!("{question} Go ahead? [y/N] ");
    let answer = io::stdin()
        .lock()
        .lines()
        .next()
        .transpose()?
        .unwrap_or_default();
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        Ok(())
    } else {
        bail!("nothing was changed")
    }
}
